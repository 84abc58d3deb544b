/* The AVX2 forms of what kernels.h has. Only functions marked AVX2 may use them. */
#ifndef WEIGHTMILL_AVX2_H
#define WEIGHTMILL_AVX2_H

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c")))

AVX2 INLINE __m128i load16(const byte *from) { return _mm_loadu_si128((const void *)from); }
AVX2 INLINE __m256i load32(const byte *from) { return _mm256_loadu_si256((const void *)from); }
AVX2 INLINE void store16(byte *to, __m128i value) { _mm_storeu_si128((void *)to, value); }
AVX2 INLINE void store32(byte *to, __m256i value) { _mm256_storeu_si256((void *)to, value); }

AVX2 INLINE __m256 load8(enum kind kind, const byte *values, size_t index) {
    if (kind == F32) return _mm256_castsi256_ps(load32(values + 4 * index));
    __m128i halves = load16(values + 2 * index);
    if (kind == F16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

AVX2 INLINE __m256i magnitudes_of(__m256 values) {
    return _mm256_and_si256(_mm256_castps_si256(values), _mm256_set1_epi32(MAGNITUDE));
}

AVX2 INLINE __m128i to_f16x8(__m256 values) {
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

AVX2 INLINE __m256i to_bf16_lanes(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    return _mm256_srli_epi32(bits, 16);
}

AVX2 INLINE __m256i to_bf16x16(__m256 first, __m256 second) {
    __m256i packed = _mm256_packus_epi32(to_bf16_lanes(first), to_bf16_lanes(second));
    return _mm256_permute4x64_epi64(packed, 0xd8);
}

/* 32 integers as saturated bytes, in order. */
AVX2 INLINE __m256i to_bytes(const __m256i lanes[4], bool is_signed) {
    __m256i low = _mm256_packs_epi32(lanes[0], lanes[1]);
    __m256i high = _mm256_packs_epi32(lanes[2], lanes[3]);
    __m256i packed = is_signed ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Lane i of the result is the largest lane of vectors[i]. */
AVX2 INLINE __m256i largest_of_each(const __m256i vectors[8]) {
    __m256i pairs[4], quads[2];
    for (int i = 0; i < 4; i++) {
        __m256i a = vectors[2 * i], b = vectors[2 * i + 1];
        pairs[i] = _mm256_max_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    }
    for (int i = 0; i < 2; i++) {
        __m256i a = pairs[2 * i], b = pairs[2 * i + 1];
        quads[i] = _mm256_max_epi32(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    }
    return _mm256_max_epi32(_mm256_permute2x128_si256(quads[0], quads[1], 0x20),
                            _mm256_permute2x128_si256(quads[0], quads[1], 0x31));
}

AVX2 INLINE int32_t largest_lane(__m256i vector) {
    int32_t lanes[8], largest = INT32_MIN;
    memcpy(lanes, &vector, sizeof lanes);
    for (int i = 0; i < 8; i++) largest = larger(largest, lanes[i]);
    return largest;
}

/* The largest magnitude in each of eight blocks of 32 values. */
AVX2 INLINE __m256i block_peaks(enum kind kind, const byte *values) {
    __m256i peaks[8];
    for (size_t i = 0; i < 8; i++) {
        if (kind == F32) {
            peaks[i] = magnitudes_of(load8(F32, values, 32 * i));
            for (size_t j = 8; j < 32; j += 8)
                peaks[i] = _mm256_max_epi32(peaks[i], magnitudes_of(load8(F32, values, 32 * i + j)));
        } else {
            /* Sixteen at a time, unwidened. The upper half of each lane takes the larger. */
            __m256i mask = _mm256_set1_epi16(0x7fff);
            __m256i peak = _mm256_max_epi16(_mm256_and_si256(load32(values + 64 * i), mask),
                                            _mm256_and_si256(load32(values + 64 * i + 32), mask));
            peaks[i] = _mm256_max_epi16(peak, _mm256_slli_epi32(peak, 16));
        }
    }
    __m256i all = largest_of_each(peaks);
    if (kind == F32) return all;
    all = _mm256_srli_epi32(all, 16);
    if (kind == BF16) return _mm256_slli_epi32(all, 16);
    __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    return _mm256_castps_si256(_mm256_cvtph_ps(halves));
}

#endif
#endif
