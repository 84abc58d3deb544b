#include "avx2.h"

/* Each loop converts from value `start` on, and returns the largest magnitude that it read. When
 * the kinds are the same it writes nothing. */

INLINE int32_t portable(enum kind from, enum kind to, const byte *restrict values,
                        byte *restrict out, size_t start, size_t count) {
    int32_t peak = 0;
    for (size_t i = start; i < count; i++) {
        float value = load(from, values, i);
        peak = larger(peak, magnitude_of(value));
        if (from != to) store(to, out, i, value);
    }
    return peak;
}

INLINE int32_t portable_to(enum kind to, enum kind from, const byte *values, byte *out,
                           size_t start, size_t count) {
    return FOR_KIND(from, portable, to, values, out, start, count);
}

#ifdef AVX2
AVX2 INLINE int32_t wide(enum kind from, enum kind to, const byte *values, byte *out, size_t count) {
    __m256i peaks = _mm256_setzero_si256();
    for (size_t i = 0; i < count; i += 16) {
        __m256 first = load8(from, values, i), second = load8(from, values, i + 8);
        peaks = _mm256_max_epi32(peaks, _mm256_max_epi32(magnitudes_of(first), magnitudes_of(second)));
        if (from == to) continue;
        if (to == F32) {
            store32(out + 4 * i, _mm256_castps_si256(first));
            store32(out + 4 * i + 32, _mm256_castps_si256(second));
        } else if (to == F16) {
            store16(out + 2 * i, to_f16x8(first));
            store16(out + 2 * i + 16, to_f16x8(second));
        } else {
            store32(out + 2 * i, to_bf16x16(first, second));
        }
    }
    return largest_lane(peaks);
}

AVX2 INLINE int32_t wide_to(enum kind to, enum kind from, const byte *values, byte *out,
                            size_t count) {
    return FOR_KIND(from, wide, to, values, out, count);
}

AVX2 static int32_t cast_avx2(enum kind from, enum kind to, const byte *values, byte *out,
                              size_t count) {
    return FOR_KIND(to, wide_to, from, values, out, count);
}
#endif

enum fault cast(enum kind from, enum kind to, const byte *values, byte *out, size_t count) {
    size_t done = 0;
    int32_t peak = 0;
#ifdef AVX2
    if (use_avx2) peak = cast_avx2(from, to, values, out, done = count - count % 16);
#endif
    peak = larger(peak, FOR_KIND(to, portable_to, from, values, out, done, count));
    return fault_of(peak, to == F16 ? TOO_LARGE_FOR_F16 : to == BF16 ? TOO_LARGE_FOR_BF16 : INFINITE);
}
