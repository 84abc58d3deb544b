#include "avx2.h"

#define NAN_BITS 0xffff

/* A code moved into the fields of an f16 is its value over `gain`, subnormals included. Codes with
 * `code & mask == special` are NaN, or in E5M2 what the f16 says they are. */
struct format {
    int shift;
    float gain;
    byte mask, special;
};

/* In the order of TYPES in fp8.py. */
static const struct format FORMATS[] = {
    {7, 256, 0x7f, 0x7f}, /* E4M3 */
    {7, 128, 0xff, 0x80}, /* E4M3FNUZ */
    {8, 1, 0x7c, 0x7c},   /* E5M2 */
};

INLINE void portable(const float *restrict values, const byte *restrict codes, float scale,
                     byte *restrict out, size_t start, size_t count) {
    for (size_t i = start; i < count; i++) {
        float product = values[codes[i]] * scale;
        uint16_t bits = magnitude_of(product) > INFINITE ? NAN_BITS : to_bf16(product);
        memcpy(out + 2 * i, &bits, 2);
    }
}

#ifdef AVX2
/* Returns how many codes it widened: none if it met one that is not finite. */
AVX2 INLINE size_t wide(struct format format, const byte *codes, float scale, byte *out, size_t count) {
    /* The gain is a power of two, so moving it to the scale leaves the product as it was. */
    float factor = scale * format.gain;
    if (magnitude_of(factor) >= INFINITE) return 0;
    const __m256 factors = _mm256_set1_ps(factor);
    const __m256i fields = _mm256_set1_epi16((short)(0x8000 | 0x7f << format.shift));
    __m128i special = _mm_setzero_si128();
    count -= count % 16;
    for (size_t i = 0; i < count; i += 16) {
        __m128i sixteen = load16(codes + i);
        __m128i masked = _mm_and_si128(sixteen, _mm_set1_epi8((char)format.mask));
        special = _mm_or_si128(special, _mm_cmpeq_epi8(masked, _mm_set1_epi8((char)format.special)));
        __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(sixteen), format.shift);
        halves = _mm256_and_si256(halves, fields);
        __m256 first = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
        __m256 second = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
        store32(out + 2 * i, to_bf16x16(_mm256_mul_ps(first, factors), _mm256_mul_ps(second, factors)));
    }
    return _mm_movemask_epi8(special) ? 0 : count;
}

AVX2 static size_t run_avx2(int type, const byte *codes, float scale, byte *out, size_t count) {
    if (type == 0) return wide(FORMATS[0], codes, scale, out, count);
    if (type == 1) return wide(FORMATS[1], codes, scale, out, count);
    return wide(FORMATS[2], codes, scale, out, count);
}
#endif

void widen_fp8(int type, const byte *codes, const byte *scales, byte *out, size_t rows,
               size_t columns, size_t block_rows, size_t block_columns) {
    const struct format format = FORMATS[type];
    float values[256];
    for (int code = 0; code < 256; code++) {
        float value = from_f16((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << format.shift));
        bool is_nan = (code & format.mask) == format.special && !isinf(value);
        values[code] = is_nan ? NAN : value * format.gain;
    }
    const size_t across = (columns + block_columns - 1) / block_columns;
    for (size_t row = 0; row < rows; row++) {
        size_t block = row / block_rows * across;
        for (size_t left = 0; left < columns; left += block_columns) {
            size_t at = row * columns + left, count = smaller(block_columns, columns - left), done = 0;
            float scale = load(F32, scales, block++);
#ifdef AVX2
            if (use_avx2) done = run_avx2(type, codes + at, scale, out + 2 * at, count);
#endif
            portable(values, codes + at, scale, out + 2 * at, done, count);
        }
    }
}
