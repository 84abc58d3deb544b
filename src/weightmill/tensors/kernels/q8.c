#include "avx2.h"

#define BLOCK 32
#define BLOCK_BYTES 34
#define LEAST_SCALE 1e-12f

/* Each loop returns the largest magnitude that it read. */

INLINE int32_t one_block(enum kind kind, const byte *values, byte *restrict out, size_t count) {
    float block[BLOCK];
    int32_t peak = larger(load_block(kind, values, count, block), magnitude_of(LEAST_SCALE));
    if (peak >= INFINITE) return peak;
    float scale = float_of((uint32_t)peak);
    store(F16, out, 0, scale);
    for (size_t i = 0; i < count; i++) out[2 + i] = (byte)(int32_t)nearest(block[i] / scale * 127);
    return peak;
}

INLINE int32_t portable(enum kind kind, const byte *values, byte *out, size_t start, size_t count) {
    int32_t peak = 0;
    for (size_t i = start; i < count; i += BLOCK) {
        const byte *from = values + i * width_of(kind);
        byte *to = out + i / BLOCK * BLOCK_BYTES;
        peak = larger(peak, count - i >= BLOCK ? one_block(kind, from, to, BLOCK)
                                               : one_block(kind, from, to, count - i));
    }
    return peak;
}

#ifdef AVX2
AVX2 INLINE int32_t wide(enum kind kind, const byte *values, byte *out, size_t count) {
    const __m256i least = _mm256_set1_epi32(magnitude_of(LEAST_SCALE));
    __m256i highest = least;
    for (size_t start = 0; start < count; start += 8 * BLOCK) {
        __m256i peaks = _mm256_max_epi32(block_peaks(kind, values + start * width_of(kind)), least);
        highest = _mm256_max_epi32(highest, peaks);
        float scales[8];
        byte stored[16];
        _mm256_storeu_ps(scales, _mm256_castsi256_ps(peaks));
        store16(stored, to_f16x8(_mm256_castsi256_ps(peaks)));
        for (size_t i = 0; i < 8; i++, out += BLOCK_BYTES) {
            __m256i codes[4];
            for (size_t j = 0; j < 4; j++) {
                __m256 value = load8(kind, values, start + i * BLOCK + 8 * j);
                value = _mm256_div_ps(value, _mm256_set1_ps(scales[i]));
                codes[j] = _mm256_cvtps_epi32(_mm256_mul_ps(value, _mm256_set1_ps(127)));
            }
            memcpy(out, stored + 2 * i, 2);
            store32(out + 2, to_bytes(codes, true));
        }
    }
    return largest_lane(highest);
}

AVX2 static int32_t quantize_avx2(enum kind kind, const byte *values, byte *out, size_t count) {
    return FOR_KIND(kind, wide, values, out, count);
}
#endif

enum fault quantize_q8(enum kind kind, const byte *values, byte *out, size_t count) {
    size_t done = 0;
    int32_t peak = 0;
#ifdef AVX2
    if (use_avx2) peak = quantize_avx2(kind, values, out, done = count - count % (8 * BLOCK));
#endif
    peak = larger(peak, FOR_KIND(kind, portable, values, out, done, count));
    return fault_of(peak, TOO_LARGE_FOR_F16);
}

INLINE void read_block(const byte *restrict data, byte *restrict out, size_t count) {
    float step = load(F16, data, 0) / 127;
    for (size_t i = 0; i < count; i++) store(F32, out, i, (float)(int8_t)data[2 + i] * step);
}

#ifdef AVX2
AVX2 static void dequantize_avx2(const byte *data, byte *out, size_t count) {
    for (size_t i = 0; i < count; i += BLOCK, data += BLOCK_BYTES) {
        __m256 step = _mm256_set1_ps(_mm_cvtss_f32(_mm_cvtph_ps(load16(data))) / 127);
        for (size_t j = 0; j < BLOCK; j += 8) {
            __m256i codes = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(data + 2 + j)));
            __m256 values = _mm256_mul_ps(_mm256_cvtepi32_ps(codes), step);
            store32(out + 4 * (i + j), _mm256_castps_si256(values));
        }
    }
}
#endif

void dequantize_q8(const byte *data, byte *out, size_t count) {
    size_t done = 0, whole = count - count % BLOCK;
#ifdef AVX2
    if (use_avx2) dequantize_avx2(data, out, done = whole);
#endif
    for (size_t i = done; i < whole; i += BLOCK)
        read_block(data + i / BLOCK * BLOCK_BYTES, out + 4 * i, BLOCK);
    if (whole < count) read_block(data + whole / BLOCK * BLOCK_BYTES, out + 4 * whole, count - whole);
}
