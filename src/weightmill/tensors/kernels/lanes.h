/* Vectors of LANES values, and what C's operators cannot do to them. The file that includes this
 * sets LANES: 16 for AVX-512, 8 for AVX2, and 4 for NEON and every other processor. */
#ifndef WEIGHTMILL_LANES_H
#define WEIGHTMILL_LANES_H

#include "kernels.h"

#if LANES == 16
#include <immintrin.h>
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl")))
#elif LANES == 8
#include <immintrin.h>
#define TARGET __attribute__((target("avx2")))
#else
#define TARGET
#ifdef __aarch64__
#include <arm_neon.h>
#define NEON
#endif
#endif

#define LANEWISE TARGET INLINE
/* Compiled once, whatever calls it. That keeps the build short. */
#define SHARED TARGET static __attribute__((noinline))
#define EACH(index, count) for (int index = 0; index < (count); index++)
#define BY_TWO _Pragma("GCC unroll 2")
#define BY_FOUR _Pragma("GCC unroll 4")
#define BY_EIGHT _Pragma("GCC unroll 8")
#define UNROLLED _Pragma("GCC unroll 16") /* No loop that has this is longer. */

/* A comparison gives Ints, with every bit set in the lanes where it holds. */
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

#define ZEROS ((Floats){0})
#define ROUNDER 0x1.8p23f

LANEWISE Floats all(float value) { return value - ZEROS; }
LANEWISE Ints all_ints(int32_t value) { return value - (Ints){0}; }
LANEWISE Floats floats_of(Ints values) { return __builtin_convertvector(values, Floats); }
LANEWISE Ints truncated(Floats values) { return __builtin_convertvector(values, Ints); }
LANEWISE Floats absolute(Floats values) { return (Floats)((Ints)values & MAGNITUDE); }
LANEWISE Ints pick_ints(Ints where, Ints yes, Ints no) { return (where & yes) | (~where & no); }
LANEWISE Floats or_zero(Ints where, Floats values) { return (Floats)(where & (Ints)values); }

LANEWISE Floats pick(Ints where, Floats yes, Floats no) {
    return (Floats)pick_ints(where, (Ints)yes, (Ints)no);
}

/* any           whether a comparison holds in some lane
 * lesser        a < b ? a : b, also for NaN and for zeros. `greater` is its mirror.
 * if_less       a < b ? yes : no
 * whole         rounded to nearest even, for magnitudes below 2^22
 * look_up       table[index], for a table of 16
 * permuted      values[index % LANES], above 4 lanes
 * load_shorts   LANES of them, widened */
#if LANES == 16

#define INTEGERS(operation, a, b) (Ints) _mm512_##operation((__m512i)(a), (__m512i)(b))
LANEWISE bool any(Ints where) { return _mm512_movepi32_mask((__m512i)where); }
LANEWISE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
LANEWISE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
LANEWISE Floats root(Floats values) { return _mm512_sqrt_ps(values); }
LANEWISE Floats whole(Floats values) { return _mm512_roundscale_ps(values, _MM_FROUND_NO_EXC); }

LANEWISE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}

LANEWISE Floats look_up(const float *table, Ints index) {
    return _mm512_permutexvar_ps((__m512i)index, _mm512_loadu_ps(table));
}

LANEWISE Floats permuted(Floats values, Ints index) { return _mm512_permutexvar_ps((__m512i)index, values); }
LANEWISE Ints load_shorts(const uint16_t *at) { return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)at)); }

#elif LANES == 8

#define INTEGERS(operation, a, b) (Ints) _mm256_##operation((__m256i)(a), (__m256i)(b))
LANEWISE bool any(Ints where) { return _mm256_movemask_ps((Floats)where); }
LANEWISE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
LANEWISE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
LANEWISE Floats root(Floats values) { return _mm256_sqrt_ps(values); }
LANEWISE Floats whole(Floats values) { return _mm256_round_ps(values, _MM_FROUND_NO_EXC); }

LANEWISE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
    return _mm256_blendv_ps(no, yes, (Floats)(a < b));
}

LANEWISE Floats look_up(const float *table, Ints index) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)index),
                            (Floats)((Words)index << 28));
}

LANEWISE Floats permuted(Floats values, Ints index) { return _mm256_permutevar8x32_ps(values, (__m256i)index); }
LANEWISE Ints load_shorts(const uint16_t *at) { return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)at)); }

#else

LANEWISE Ints load_shorts(const uint16_t *at) { return (Ints){at[0], at[1], at[2], at[3]}; }
LANEWISE Floats lesser(Floats a, Floats b) { return pick(a < b, a, b); }
LANEWISE Floats greater(Floats a, Floats b) { return pick(a > b, a, b); }
LANEWISE Floats if_less(Floats a, Floats b, Floats yes, Floats no) { return pick(a < b, yes, no); }

#ifdef NEON
LANEWISE bool any(Ints where) { return vmaxvq_u32((uint32x4_t)where); }
LANEWISE Floats root(Floats values) { return (Floats)vsqrtq_f32((float32x4_t)values); }
LANEWISE Floats whole(Floats values) { return (Floats)vrndnq_f32((float32x4_t)values); }

LANEWISE Floats look_up(const float *table, Ints index) {
    uint8x16x4_t bytes;
    memcpy(&bytes, table, sizeof bytes);
    return (Floats)vqtbl4q_u8(bytes, (uint8x16_t)((Words)index * 0x04040404 + 0x03020100));
}
#else
LANEWISE bool any(Ints where) { return where[0] | where[1] | where[2] | where[3]; }
LANEWISE Floats root(Floats v) { return (Floats){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])}; }
LANEWISE Floats whole(Floats values) { return (values + ROUNDER) - ROUNDER; }

LANEWISE Floats look_up(const float *table, Ints index) {
    return (Floats){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}
#endif

#endif

/* `at_most` and `at_least` take no NaN. `high` must be positive, and `low` negative or -0. */
#ifdef INTEGERS
LANEWISE Ints lesser_ints(Ints a, Ints b) { return INTEGERS(min_epi32, a, b); }
LANEWISE Ints greater_ints(Ints a, Ints b) { return INTEGERS(max_epi32, a, b); }
/* The searches keep the floating-point adders full, and integer instructions can run elsewhere.
 * Positive floats order as their bits do, and so do the magnitudes of negative ones, unsigned. */
LANEWISE Floats at_most(Floats v, Floats high) { return (Floats)INTEGERS(min_epi32, v, high); }
LANEWISE Floats at_least(Floats v, Floats low) { return (Floats)INTEGERS(min_epu32, v, low); }
#elif defined(NEON)
LANEWISE Ints lesser_ints(Ints a, Ints b) { return vminq_s32(a, b); }
LANEWISE Ints greater_ints(Ints a, Ints b) { return vmaxq_s32(a, b); }
LANEWISE Floats at_most(Floats v, Floats high) { return vminq_f32(v, high); }
LANEWISE Floats at_least(Floats v, Floats low) { return vmaxq_f32(v, low); }
#else
LANEWISE Ints lesser_ints(Ints a, Ints b) { return pick_ints(a < b, a, b); }
LANEWISE Ints greater_ints(Ints a, Ints b) { return pick_ints(a > b, a, b); }
LANEWISE Floats at_most(Floats v, Floats high) { return lesser(v, high); }
LANEWISE Floats at_least(Floats v, Floats low) { return greater(v, low); }
#endif

LANEWISE Ints within_ints(Ints values, int low, int high) {
    return greater_ints(lesser_ints(values, all_ints(high)), all_ints(low));
}

/* The low 16 bits of each lane, as f16. */
LANEWISE Floats from_halves(Words halves) {
    Ints rest = (Ints)halves & 0x7fff;
    Ints normal = (rest << 13) + 0x38000000 + ((rest >= 0x7c00) & 0x38000000);
    Ints magnitude = pick_ints(rest < 0x400, (Ints)(floats_of(rest) * 0x1p-24f), normal);
    return (Floats)((Words)magnitude | (halves & 0x8000) << 16);
}

/* For values that fit, as to_f16 in kernels.h. */
LANEWISE Words to_halves(Floats values) {
    Words rest = (Words)absolute(values);
    Words normal = (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
    Words subnormal = (Words)((Floats)rest + 0.5f) - bits_of(0.5f);
    Ints magnitude = pick_ints((Ints)rest < 0x38800000, (Ints)subnormal, (Ints)normal);
    return (Words)magnitude | ((Words)values >> 16 & 0x8000);
}

#define ZIP_2(i) i, LANES + i, i + 1, LANES + i + 1
#if LANES == 16
#define ZIP_ORDER(i) ZIP_2(i), ZIP_2(i + 2), ZIP_2(i + 4), ZIP_2(i + 6)
#elif LANES == 8
#define ZIP_ORDER(i) ZIP_2(i), ZIP_2(i + 2)
#else
#define ZIP_ORDER(i) ZIP_2(i)
#endif
/* Alternate lanes of a and b, from lane `first` on. */
#ifdef __clang__
#define ZIP(a, b, first) __builtin_shufflevector(a, b, ZIP_ORDER(first))
#else
#define ZIP(a, b, first) __builtin_shuffle(a, b, (Words){ZIP_ORDER(first)})
#endif

LANEWISE void transpose_lanes(Words square[LANES]) {
    UNROLLED EACH(round, __builtin_ctz(LANES)) {
        Words zipped[LANES];
        UNROLLED EACH(i, LANES / 2) {
            zipped[2 * i] = ZIP(square[i], square[i + LANES / 2], 0);
            zipped[2 * i + 1] = ZIP(square[i], square[i + LANES / 2], LANES / 2);
        }
        UNROLLED EACH(i, LANES) square[i] = zipped[i];
    }
}

#endif
