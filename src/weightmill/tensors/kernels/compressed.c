#include "avx2.h"

enum format { FP8, INT4, FP4 };
#define SHORT_GROUP 16
#define MOST_PAIRED 128 /* The longest group of codes that share bytes. */

INLINE int32_t peak_bits(enum kind kind, const byte *values, size_t count) {
    if (kind == F32) {
        int32_t peak = 0;
        for (size_t i = 0; i < count; i++) peak = larger(peak, magnitude_of(load(F32, values, i)));
        return peak;
    }
    int16_t peak = 0;
#pragma GCC unroll 1
    for (size_t i = 0; i < count; i++) {
        int16_t half;
        memcpy(&half, values + 2 * i, 2);
        half &= 0x7fff;
        peak = half > peak ? half : peak;
    }
    return magnitude_of(load(kind, (const byte *)&peak, 0));
}

INLINE int32_t peaks_of(enum kind kind, const byte *values, byte *out, size_t rows, size_t columns,
                        size_t group) {
    int32_t highest = 0;
    for (size_t row = 0; row < rows; row++)
        for (size_t start = 0; start < columns; start += group, out += 4) {
            size_t count = smaller(group, columns - start);
            int32_t peak = count == SHORT_GROUP ? peak_bits(kind, values, SHORT_GROUP) : peak_bits(kind, values, count);
            memcpy(out, &peak, 4);
            highest = larger(highest, peak), values += count * width_of(kind);
        }
    return highest;
}

INLINE float within(float value, float low, float high) {
    value = value < high ? value : high;
    return value > low ? value : low;
}

INLINE float rounded_to(enum kind kind, float value) {
    if (kind == F32) return value;
    return kind == F16 ? from_f16(to_f16(value)) : float_of((uint32_t)to_bf16(value) << 16);
}

INLINE byte code_of(enum kind kind, enum format format, float quotient) {
    if (format == INT4) return (byte)(int32_t)(nearest(rounded_to(kind, within(quotient, -8, 7))) + 8);
    if (format == FP4) {
        /* Ties go to the even code. */
        float size = fabsf(quotient);
        return (byte)((size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
                      (size >= 3.5f) + (size > 5) + (quotient < 0 ? 8 : 0));
    }
    uint32_t rest = bits_of(rounded_to(kind, within(fabsf(quotient), 0, 448)));
    uint32_t normal = (rest - 0x3c000000 + 0x7ffff + (rest >> 20 & 1)) >> 20;
    /* The last place of 2^14 is 2^-9, the step of subnormal codes, so the addition rounds. */
    uint32_t subnormal = bits_of(float_of(rest) + 0x1p14f) - bits_of(0x1p14f);
    return (byte)(((int32_t)rest < 0x3c800000 ? subnormal : normal) | (bits_of(quotient) >> 24 & 0x80));
}

INLINE void code_group(enum kind kind, enum format format, const byte *restrict values, float step,
                       byte *restrict out, size_t count) {
    byte unpaired[MOST_PAIRED];
    byte *codes = format == FP8 ? out : unpaired;
#pragma GCC unroll 1
    for (size_t i = 0; i < count; i++) codes[i] = code_of(kind, format, load(kind, values, i) / step);
    if (format == FP8) return;
#pragma GCC unroll 1
    for (size_t i = 0; i < count / 2; i++) out[i] = (byte)(codes[2 * i] | codes[2 * i + 1] << 4);
}

INLINE int codes_of(enum kind kind, enum format format, const byte *values, const byte *steps, byte *out,
                    size_t rows, size_t columns, size_t group) {
    for (size_t row = 0; row < rows; row++)
        for (size_t start = 0; start < columns; start += group, steps += 4) {
            size_t count = format == FP8 ? smaller(group, columns - start) : format == FP4 ? SHORT_GROUP : MOST_PAIRED;
            code_group(kind, format, values, load(F32, steps, 0), out, count);
            values += count * width_of(kind), out += format == FP8 ? count : count / 2;
        }
    return 0;
}

INLINE int any_codes(enum kind kind, int format, const byte *values, const byte *steps, byte *out,
                     size_t rows, size_t columns, size_t group) {
    if (format == FP8) return FOR_KIND(kind, codes_of, FP8, values, steps, out, rows, columns, group);
    if (format == FP4) return FOR_KIND(kind, codes_of, FP4, values, steps, out, rows, columns, group);
    return FOR_KIND(kind, codes_of, INT4, values, steps, out, rows, columns, group);
}

/* The same loops, which the compiler vectorises twice as wide. */
#ifdef AVX2
AVX2 static int32_t wide_peaks(enum kind kind, const byte *values, byte *out, size_t rows, size_t columns,
                               size_t group) {
    return FOR_KIND(kind, peaks_of, values, out, rows, columns, group);
}

AVX2 static int wide_codes(enum kind kind, int format, const byte *values, const byte *steps, byte *out,
                           size_t rows, size_t columns, size_t group) {
    return any_codes(kind, format, values, steps, out, rows, columns, group);
}
#endif

enum fault group_peaks(enum kind kind, const byte *values, byte *out, size_t rows, size_t columns,
                       size_t group) {
#ifdef AVX2
    if (use_avx2) return fault_of(wide_peaks(kind, values, out, rows, columns, group), INFINITE);
#endif
    return fault_of(FOR_KIND(kind, peaks_of, values, out, rows, columns, group), INFINITE);
}

/* The group is 128 for INT4 and 16 for FP4, and divides their rows. */
int compressed_codes(enum kind kind, int format, const byte *values, const byte *steps, byte *out,
                     size_t rows, size_t columns, size_t group) {
#ifdef AVX2
    if (use_avx2) return wide_codes(kind, format, values, steps, out, rows, columns, group);
#endif
    return any_codes(kind, format, values, steps, out, rows, columns, group);
}
