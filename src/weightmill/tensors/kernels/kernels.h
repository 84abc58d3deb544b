/* What the kernels share. Each is defined, bit for bit, by the NumPy twin of the same name.
 *
 * A kernel has a portable loop, written so that compilers vectorise it for the baseline of the
 * machine (SSE2, NEON), and an AVX2 loop that leaves ragged ends to the portable one. Buffers may
 * have any alignment, so they are bytes, and are read and written through memcpy. */
#ifndef WEIGHTMILL_KERNELS_H
#define WEIGHTMILL_KERNELS_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || \
    defined(__FAST_MATH__)
#error "The kernels need little-endian, exact single-precision arithmetic."
#endif

#define INLINE static inline __attribute__((always_inline))

typedef uint8_t byte;
enum kind { F32, F16, BF16 };
enum fault { FINE, NOT_FINITE, TOO_LARGE };

/* Calls an inlined function with a constant first argument, so that each kind gets its own loop. */
#define FOR_KIND(kind, function, ...)               \
    ((kind) == F32   ? function(F32, __VA_ARGS__)   \
     : (kind) == F16 ? function(F16, __VA_ARGS__)   \
                     : function(BF16, __VA_ARGS__))

/* Magnitudes are compared as their bits, which order as the values do and put NaN on top. */
#define MAGNITUDE 0x7fffffff
#define INFINITE 0x7f800000
#define TOO_LARGE_FOR_F16 0x477ff000
#define TOO_LARGE_FOR_BF16 0x7f7f8000

extern bool use_avx2, use_avx512;

INLINE size_t width_of(enum kind kind) { return kind == F32 ? 4 : 2; }
INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE int32_t magnitude_of(float value) { return (int32_t)(bits_of(value) & MAGNITUDE); }

/* To nearest even, below 2^22. Baseline x86-64 has no instruction for rintf. */
INLINE float nearest(float value) { return (value + 0x1.8p23f) - 0x1.8p23f; }

INLINE float from_f16(uint16_t half) {
    int32_t rest = half & 0x7fff;
    uint32_t normal = ((uint32_t)rest << 13) + (rest >= 0x7c00 ? 0x70000000 : 0x38000000);
    uint32_t subnormal = bits_of((float)rest * 0x1p-24f);
    return float_of((rest < 0x400 ? subnormal : normal) | (uint32_t)(half & 0x8000) << 16);
}

/* For values that fit. */
INLINE uint16_t to_f16(float value) {
    uint32_t rest = (uint32_t)magnitude_of(value);
    uint32_t normal = (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
    /* The last place of 0.5 is 2^-24, the step of subnormal halves, so the addition rounds. */
    uint32_t subnormal = bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);
    return (uint16_t)((rest < 0x38800000 ? subnormal : normal) | (bits_of(value) >> 16 & 0x8000));
}

/* For all but NaN. */
INLINE uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE float load(enum kind kind, const byte *values, size_t index) {
    if (kind == F32) {
        float value;
        memcpy(&value, values + 4 * index, 4);
        return value;
    }
    uint16_t half;
    memcpy(&half, values + 2 * index, 2);
    return kind == F16 ? from_f16(half) : float_of((uint32_t)half << 16);
}

INLINE void store(enum kind kind, byte *values, size_t index, float value) {
    if (kind == F32) {
        memcpy(values + 4 * index, &value, 4);
    } else {
        uint16_t half = kind == F16 ? to_f16(value) : to_bf16(value);
        memcpy(values + 2 * index, &half, 2);
    }
}

/* Widens `count` values into `block`, and returns the largest magnitude. */
INLINE int32_t load_block(enum kind kind, const byte *values, size_t count, float *restrict block) {
    int32_t peak = 0;
#pragma GCC unroll 1 /* Unrolled whole, the loop is no longer vectorised. */
    for (size_t i = 0; i < count; i++) {
        block[i] = load(kind, values, i);
        peak = larger(peak, magnitude_of(block[i]));
    }
    return peak;
}

INLINE enum fault fault_of(int32_t peak, int32_t limit) {
    return peak >= INFINITE ? NOT_FINITE : peak >= limit ? TOO_LARGE : FINE;
}

#endif
