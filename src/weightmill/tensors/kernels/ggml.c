#include "avx2.h"

#define BLOCK 32
#define Q8_0_BYTES 34
#define Q4_0_BYTES 18
/* Adding this and truncating is roundf. Adding a whole half would round 0.49999997 up. */
#define UNDER_HALF 0x1.fffffep-2f

/* Each loop returns the largest magnitude that it read. */

INLINE float inverse_of(float step) { return step == 0 ? 0 : 1 / step; }

INLINE void block_q8_0(const float *restrict block, int32_t peak, byte *restrict out) {
    float step = float_of((uint32_t)peak) / 127, inverse = inverse_of(step);
    if (isinf(inverse)) inverse = 0;
    store(F16, out, 0, step);
    for (size_t i = 0; i < BLOCK; i++) {
        float scaled = block[i] * inverse;
        out[2 + i] = (byte)(int32_t)(scaled + copysignf(UNDER_HALF, scaled));
    }
}

INLINE void block_q4_0(const float *restrict block, int32_t peak, byte *restrict out) {
    size_t first = 0;
    while (magnitude_of(block[first]) != peak) first++;
    float step = (peak ? block[first] : 0) / -8, inverse = inverse_of(step), middle = 8.5f;
    if (isinf(inverse)) inverse = middle = 0;
    store(F16, out, 0, step);
    byte codes[BLOCK];
    for (size_t i = 0; i < BLOCK; i++) {
        int32_t code = (int32_t)(block[i] * inverse + middle);
        codes[i] = (byte)(code < 15 ? code : 15);
    }
    for (size_t i = 0; i < BLOCK / 2; i++) out[2 + i] = (byte)(codes[i] | codes[i + BLOCK / 2] << 4);
}

INLINE int32_t portable(enum kind kind, int bits, const byte *values, byte *out, size_t start,
                        size_t blocks) {
    int32_t highest = 0;
    for (size_t i = start; i < blocks; i++) {
        float block[BLOCK];
        int32_t peak = load_block(kind, values + i * BLOCK * width_of(kind), BLOCK, block);
        if (peak >= INFINITE) return peak;
        highest = larger(highest, peak);
        if (bits == 8)
            block_q8_0(block, peak, out + i * Q8_0_BYTES);
        else
            block_q4_0(block, peak, out + i * Q4_0_BYTES);
    }
    return highest;
}

#ifdef AVX2
/* Zero where the quotient is infinite, which includes a step of zero. */
AVX2 INLINE __m256 finite_inverses(__m256 steps) {
    __m256 inverses = _mm256_div_ps(_mm256_set1_ps(1), steps);
    __m256i infinite = _mm256_cmpeq_epi32(magnitudes_of(inverses), _mm256_set1_epi32(INFINITE));
    return _mm256_andnot_ps(_mm256_castsi256_ps(infinite), inverses);
}

AVX2 INLINE void eight_q8_0(enum kind kind, const byte *values, __m256 peaks, byte *out) {
    __m256 steps = _mm256_div_ps(peaks, _mm256_set1_ps(127));
    float inverses[8];
    byte stored[16];
    _mm256_storeu_ps(inverses, finite_inverses(steps));
    store16(stored, to_f16x8(steps));
    for (size_t i = 0; i < 8; i++, out += Q8_0_BYTES) {
        __m256i codes[4];
        for (size_t j = 0; j < 4; j++) {
            __m256 value = load8(kind, values, i * BLOCK + 8 * j);
            __m256 sign = _mm256_and_ps(value, _mm256_set1_ps(-0.0f));
            __m256 half = _mm256_or_ps(sign, _mm256_set1_ps(UNDER_HALF));
            value = _mm256_mul_ps(value, _mm256_set1_ps(inverses[i]));
            codes[j] = _mm256_cvttps_epi32(_mm256_add_ps(value, half));
        }
        memcpy(out, stored + 2 * i, 2);
        store32(out + 2, to_bytes(codes, true));
    }
}

/* The first value of the block that has the peak's magnitude. Zeros give +0, as in ggml. */
AVX2 INLINE float signed_peak(enum kind kind, const byte *block, float peak) {
    if (peak == 0) return 0;
    uint32_t found = 1u << (BLOCK - 1);
    for (size_t j = 0; j < BLOCK; j += 8) {
        __m256i same = _mm256_cmpeq_epi32(magnitudes_of(load8(kind, block, j)),
                                          _mm256_set1_epi32(magnitude_of(peak)));
        found |= (uint32_t)_mm256_movemask_ps(_mm256_castsi256_ps(same)) << j;
    }
    size_t last_byte = ((size_t)__builtin_ctz(found) + 1) * width_of(kind) - 1;
    return float_of(bits_of(peak) | (uint32_t)(block[last_byte] & 0x80) << 24);
}

AVX2 INLINE void eight_q4_0(enum kind kind, const byte *values, __m256 peaks, byte *out) {
    float edges[8], inverses[8], middles[8];
    byte stored[16];
    _mm256_storeu_ps(edges, peaks);
    for (size_t i = 0; i < 8; i++)
        edges[i] = signed_peak(kind, values + i * BLOCK * width_of(kind), edges[i]);
    const __m256 zero = _mm256_setzero_ps();
    __m256 steps = _mm256_mul_ps(_mm256_loadu_ps(edges), _mm256_set1_ps(-0.125f));
    __m256 finite = finite_inverses(steps);
    __m256 defined = _mm256_or_ps(_mm256_cmp_ps(steps, zero, _CMP_EQ_OQ),
                                  _mm256_cmp_ps(finite, zero, _CMP_NEQ_OQ));
    _mm256_storeu_ps(inverses, finite);
    _mm256_storeu_ps(middles, _mm256_and_ps(defined, _mm256_set1_ps(8.5f)));
    store16(stored, to_f16x8(steps));
    for (size_t i = 0; i < 8; i++, out += Q4_0_BYTES) {
        __m256i codes[4];
        for (size_t j = 0; j < 4; j++) {
            __m256 value = load8(kind, values, i * BLOCK + 8 * j);
            value = _mm256_mul_ps(value, _mm256_set1_ps(inverses[i]));
            codes[j] = _mm256_cvttps_epi32(_mm256_add_ps(value, _mm256_set1_ps(middles[i])));
        }
        __m256i nibbles = _mm256_min_epu8(to_bytes(codes, false), _mm256_set1_epi8(15));
        __m128i high = _mm_slli_epi16(_mm256_extracti128_si256(nibbles, 1), 4);
        memcpy(out, stored + 2 * i, 2);
        store16(out + 2, _mm_or_si128(_mm256_castsi256_si128(nibbles), high));
    }
}

AVX2 INLINE int32_t wide(enum kind kind, int bits, const byte *values, byte *out, size_t blocks) {
    __m256i highest = _mm256_setzero_si256();
    for (size_t i = 0; i < blocks; i += 8, values += 8 * BLOCK * width_of(kind)) {
        __m256i peaks = block_peaks(kind, values);
        highest = _mm256_max_epi32(highest, peaks);
        if (bits == 8)
            eight_q8_0(kind, values, _mm256_castsi256_ps(peaks), out + i * Q8_0_BYTES);
        else
            eight_q4_0(kind, values, _mm256_castsi256_ps(peaks), out + i * Q4_0_BYTES);
    }
    return largest_lane(highest);
}

AVX2 static int32_t quantize_eights(enum kind kind, int bits, const byte *values, byte *out,
                                    size_t blocks) {
    if (bits == 8) return FOR_KIND(kind, wide, 8, values, out, blocks);
    return FOR_KIND(kind, wide, 4, values, out, blocks);
}
#endif

/* `bits` is 8 for Q8_0 and 4 for Q4_0. */
enum fault quantize_ggml(enum kind kind, int bits, const byte *values, byte *out, size_t blocks) {
    size_t done = 0;
    int32_t peak = 0;
#ifdef AVX2
    if (use_avx2) peak = quantize_eights(kind, bits, values, out, done = blocks - blocks % 8);
#endif
    peak = larger(peak, FOR_KIND(kind, portable, bits, values, out, done, blocks));
    float step = float_of((uint32_t)peak) / (bits == 8 ? 127 : 8);
    return fault_of(magnitude_of(step), TOO_LARGE_FOR_F16);
}
