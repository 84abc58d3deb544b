/* The encoders of encoders.py. Each lane has SPAN values in a row: one large block, or eight small
 * ones. An encoder appends the fields of its blocks to the tile's bytes. */
#ifndef WEIGHTMILL_ENCODERS_H
#define WEIGHTMILL_ENCODERS_H

#include "quants.h"
#include "searches.h"

typedef struct {
    Floats x[SPAN];
    Floats w[SPAN];                   /* The importance if `weighted`, and then the weights. */
    Floats row_variances[SPAN / 32];  /* For each small block, if its encoder needs them. */
    Ints codes[SPAN];
    Ints bytes[SPAN], *end;           /* One in the low 8 bits of each lane. */
    Ints overflowed;
    bool weighted;
} Tile;

static const Trials WITH_IMPORTANCE = {-0.9f, 0.05f, 37, true};
static const Trials WITHOUT[] = {
    [2] = {-0.5f, 0.1f, 16, false}, [4] = {-1, 0.1f, 21, true}, [5] = {-0.5f, 0.1f, 16, true}};

/* Appends `bits` of each code, from bit `skip` up. Those that share a byte are `apart`. */
LANEWISE void put_packed(Tile *tile, const Ints *codes, int count, int skip, int bits, int apart) {
    Ints *end = tile->end;
    for (int start = 0; start < count; start += 8 / bits * apart) EACH(i, apart) {
        Ints packed = {0};
        UNROLLED EACH(place, 8 / bits)
            packed |= (codes[start + place * apart + i] >> skip & ((1 << bits) - 1)) << bits * place;
        *end++ = packed;
    }
    tile->end = end;
}

LANEWISE void put_half(Tile *tile, Floats values) {
    Ints halves = (Ints)to_halves(values);
    tile->overflowed |= (Ints)absolute(values) >= TOO_LARGE_FOR_F16;
    *tile->end++ = halves;
    *tile->end++ = halves >> 8;
}

LANEWISE Floats as_stored(Floats values) { return from_halves(to_halves(values)); }

LANEWISE Floats sum_of_squares(Floats sum, const Floats *x, int count) {
    BY_FOUR EACH(i, count) sum += x[i] * x[i];
    return sum;
}

LANEWISE void raise_importance(Tile *tile, int start, int count, Floats variance) {
    BY_FOUR for (int i = start; i < start + count; i++)
        tile->w[i] *= root(variance + tile->x[i] * tile->x[i]);
}

/* `span` values share a variance. Without importance, a value weighs its square. */
SHARED void weigh(Tile *tile, int span, float factor) {
    if (!tile->weighted) {
        BY_FOUR EACH(i, SPAN) tile->w[i] = tile->x[i] * tile->x[i];
        return;
    }
    for (int start = 0; start < SPAN; start += span) {
        Floats variance = factor * sum_of_squares(ZEROS, tile->x + start, span) / (float)span;
        raise_importance(tile, start, span, variance);
    }
}

/* The codes of group g for its step and minimum as they are stored. Where the step is zero, those
 * of the search stay: from `fit`, or already in the tile if there is none. */
SHARED void final_codes(Tile *tile, int g, int size, const Fit *fit, Floats step, Floats min,
                        int depth, int high) {
    const Floats *x = tile->x + g * size;
    Ints *codes = tile->codes + g * size, zero = step == 0;
    if (!any(zero)) {
        BY_FOUR EACH(i, size) codes[i] = coded((x[i] + min) / step, -depth, high) + depth;
        return;
    }
    if (fit) searched_codes(x, size, fit, depth, high, codes);
    EACH(i, size) codes[i] = pick_ints(zero, codes[i], coded((x[i] + min) / step, -depth, high) + depth);
}

/* Q4_0, Q4_1, Q5_0 and Q5_1. */
SHARED void encode_small(Tile *tile, int bits, bool offset) {
    int top = (1 << bits) - 1, depth = offset ? 0 : 1 << (bits - 1);
    Fit fits[8];
    if (tile->weighted) {
        EACH(g, 8) raise_importance(tile, 32 * g, 32, tile->row_variances[g]);
        if (offset)
            fit_offset(tile->x, tile->w, 32, top, WITH_IMPORTANCE, fits);
        else
            fit_centred(tile->x, tile->w, 32, depth, fits);
    }
    EACH(g, 8) {
        const Floats *x = tile->x + 32 * g;
        Floats step, low = ZEROS, high;
        Ints codes[32];
        if (tile->weighted) {
            step = fits[g].step, low = fits[g].offset;
            searched_codes(x, 32, &fits[g], depth, top - depth, codes);
        } else {
            if (offset) extremes(x, 32, &low, &high);
            step = offset ? (high - low) / (float)top : peak_of(x, 32) / (float)-depth;
            Floats inverse = reciprocal(step);
            Ints defined = absolute(inverse) < INFINITY;
            Floats middle = or_zero(defined, all((float)depth + 0.5f));
            inverse = or_zero(defined, inverse);
            BY_FOUR EACH(i, 32)
                codes[i] = lesser_ints(truncated((x[i] - low) * inverse + middle), all_ints(top));
        }
        put_half(tile, step);
        if (offset) put_half(tile, low);
        if (bits == 5) put_packed(tile, codes, 32, 4, 1, 1);
        put_packed(tile, codes, 32, 0, 4, 16);
    }
}

LANEWISE Floats evenly(const Floats *values, int count, int top, Ints *codes) {
    Floats high = ZEROS;
    EACH(i, count) high = greater(values[i], high);
    Floats inverse = (float)top / high;
    EACH(i, count) codes[i] = rounded(inverse * values[i]) & 0xff & (high > 0);
    return high / (float)top;
}

/* Q2_K, Q4_K and Q5_K. `wanted` and `scales` have each group's scale, and then each minimum. */
SHARED void encode_with_mins(Tile *tile, int bits) {
    int size = bits == 2 ? 16 : 32, groups = SPAN / size, most = bits == 2 ? 15 : 63;
    int top = (1 << bits) - 1;
    Fit fits[MOST_GROUPS];
    Floats wanted[2 * MOST_GROUPS], weights[2 * MOST_GROUPS], d[2];
    Ints scales[2 * MOST_GROUPS], *mins = scales + groups, table[16];
    if (tile->weighted) {
        weigh(tile, SPAN, bits == 2 ? 1 : 2);
    } else EACH(g, groups) {
        const Floats *x = tile->x + g * size;
        Floats typical = bits == 2 ? ZEROS : root(sum_of_squares(ZEROS, x, 32) / 32);
        BY_FOUR EACH(i, size) tile->w[g * size + i] = typical + absolute(x[i]);
    }
    fit_offset(tile->x, tile->w, size, top, tile->weighted ? WITH_IMPORTANCE : WITHOUT[bits], fits);
    EACH(g, groups) wanted[g] = fits[g].step, wanted[groups + g] = -fits[g].offset;
    if (tile->weighted) {
        EACH(g, groups) weights[g] = weights[groups + g] = total(tile->w + g * size, size);
        fit_scales(wanted, weights, groups, most, d, scales);
    } else {
        EACH(k, 2) d[k] = evenly(wanted + k * groups, groups, most, scales + k * groups);
    }
    /* A code that wrapped spills into its neighbour's bits, so both are read back from the bytes. */
    if (bits == 2) {
        EACH(g, 16) {
            table[g] = (scales[g] | mins[g] << 4) & 0xff;
            scales[g] = table[g] & 15, mins[g] = table[g] >> 4;
        }
    } else {
        if (!tile->weighted || bits == 5) EACH(i, 16) scales[i] = lesser_ints(scales[i], all_ints(63));
        EACH(k, 2) EACH(g, 4) {
            Ints *head = scales + 8 * k + g, *tail = head + 4;
            Ints shared = table[4 * k + g] = (*head | *tail >> 4 << 6) & 0xff;
            *head = shared & 63, *tail = (*tail & 15) | shared >> 6 << 4;
        }
        EACH(g, 4) table[8 + g] = (scales[4 + g] & 15) | mins[4 + g] << 4;
    }
    Floats step = as_stored(d[0]), min = as_stored(d[1]);
    EACH(g, groups)
        final_codes(tile, g, size, &fits[g], step * floats_of(scales[g]), min * floats_of(mins[g]), 0, top);
    if (bits == 2) {
        put_packed(tile, table, 16, 0, 8, 1);
        put_packed(tile, tile->codes, SPAN, 0, 2, 32);
    }
    EACH(k, 2) put_half(tile, d[k]);
    if (bits == 2) return;
    put_packed(tile, table, 12, 0, 8, 1);
    if (bits == 5) put_packed(tile, tile->codes, SPAN, 4, 1, 32);
    put_packed(tile, tile->codes, SPAN, 0, 4, 32);
}

LANEWISE Ints as_signed_bytes(Ints values) { return (Ints)((Words)values << 24) >> 24; }

SHARED void encode_q3_k(Tile *tile) {
    Fit fits[16];
    Floats steps[16], weights[16], d;
    Ints scales[16];
    weigh(tile, SPAN, 2);
    if (tile->weighted) {
        fit_centred(tile->x, tile->w, 16, 4, fits);
        EACH(g, 16) steps[g] = fits[g].step, weights[g] = total(tile->w + 16 * g, 16);
        Fit fit = centred(true, steps, weights, 16, 32);
        searched_codes(steps, 16, &fit, 32, 31, scales);
        d = fit.step;
    } else {
        fit_three_bits(tile->x, tile->w, steps, tile->codes);
        Floats peak = peak_of(steps, 16), inverse = -32 / peak;
        EACH(g, 16)
            scales[g] = (within_ints(as_signed_bytes(rounded(inverse * steps[g])), -32, 31) + 32) & (peak != 0);
        d = or_zero(peak != 0, 1 / inverse);
    }
    EACH(g, 16) {
        Floats step = as_stored(d) * floats_of(scales[g] - 32);
        final_codes(tile, g, 16, tile->weighted ? &fits[g] : NULL, step, ZEROS, 4, 3);
    }
    put_packed(tile, tile->codes, SPAN, 2, 1, 32);
    put_packed(tile, tile->codes, SPAN, 0, 2, 32);
    put_packed(tile, scales, 16, 0, 4, 8);
    put_packed(tile, scales, 16, 4, 2, 4);
    put_half(tile, d);
}

SHARED void encode_q6_k(Tile *tile) {
    Fit fits[16];
    Floats steps[16];
    Ints scales[16];
    if (!tile->weighted) weigh(tile, SPAN, 1);
    fit_centred(tile->x, tile->w, 16, 32, fits);
    EACH(g, 16) steps[g] = fits[g].step;
    Floats peak = peak_of(steps, 16), inverse = -128 / peak;
    Ints used = absolute(peak) >= NEGLIGIBLE;
    Floats d = or_zero(used, 1 / inverse);
    EACH(g, 16) {
        scales[g] = as_signed_bytes(lesser_ints(rounded(inverse * steps[g]), all_ints(127))) & used;
        fits[g].used &= used;
        final_codes(tile, g, 16, &fits[g], as_stored(d) * floats_of(scales[g]), ZEROS, 32, 31);
    }
    put_packed(tile, tile->codes, SPAN, 0, 4, 64);
    put_packed(tile, tile->codes, SPAN, 4, 2, 32);
    put_packed(tile, scales, 16, 0, 8, 1);
    put_half(tile, d);
}

/* IQ4_NL for a block of 32, and IQ4_XS for one of 256. */
SHARED void encode_iq4(Tile *tile, int block) {
    Floats steps[8];
    Ints scales[8], codes[32];
    weigh(tile, block, 2);
    fit_levels(tile->x, tile->w, steps);
    if (block == SPAN) {
        Floats d = -peak_of(steps, 8) / 32, inverse = reciprocal(d);
        EACH(g, 8) {
            Ints scale = coded(inverse * steps[g], -32, 31);
            steps[g] = d * floats_of(scale), scales[g] = scale + 32;
        }
        put_half(tile, d);
        put_packed(tile, scales, 8, 4, 2, 1);
        put_packed(tile, scales, 8, 0, 4, 1);
    }
    EACH(g, 8) {
        Floats inverse = reciprocal(steps[g]);
        /* NaN takes the last level. */
        BY_FOUR EACH(i, 32)
            codes[i] = level_codes(greater(lesser(inverse * tile->x[32 * g + i], all(128)), all(-128)));
        if (block == 32) put_half(tile, steps[g]);
        put_packed(tile, codes, 32, 0, 4, 16);
    }
}

/* TQ1_0 and TQ2_0: -1, 0 or 1 times the block's largest magnitude. */
SHARED void encode_ternary(Tile *tile, bool in_trits) {
    Floats d = absolute(peak_of(tile->x, SPAN)), inverse = 1 / d;
    inverse = or_zero(inverse < INFINITY, inverse);
    Ints *codes = tile->codes;
    EACH(i, SPAN) codes[i] = 1 + (tile->x[i] * inverse <= -0.5f) - (tile->x[i] * inverse >= 0.5f);
    static const struct { int start, bytes, trits; } parts[] = {{0, 32, 5}, {160, 16, 5}, {240, 4, 4}};
    if (in_trits) EACH(p, 3) EACH(i, parts[p].bytes) {
        /* Five digits in base 3, as a fraction of 256 that is rounded up. */
        Ints number = {0};
        EACH(n, 5) number = 3 * number + (n < parts[p].trits ? codes[parts[p].start + i + n * parts[p].bytes] : (Ints){0});
        *tile->end++ = (number * 256 + 242) / 243;
    }
    if (!in_trits) put_packed(tile, codes, SPAN, 0, 2, 32);
    put_half(tile, d);
}

SHARED void encode_mxfp4(Tile *tile) {
    static const float doubled[8] = {0, 1, 2, 3, 4, 6, 8, 12};
    EACH(g, 8) {
        const Floats *x = tile->x + 32 * g;
        Ints peak = (Ints)(absolute(peak_of(x, 32)) * 0x1p64f), codes[32];
        /* ggml floors log2f, which rounds up to a whole number from just below a power of two. */
        Floats above = floats_of((peak >> 23) - 190), gap = 1 - (Floats)((peak & 0x7fffff) | 0x3f000000);
        Ints exponent = ((peak >> 23) - 66 - (above - gap * 1.442695f == above)) & (peak != 0) & 0xff;
        exponent = lesser_ints(exponent, all_ints(254));
        Floats step = (Floats)pick_ints(exponent < 2, 0x200000 + (exponent << 21), (exponent - 1) << 23);
        EACH(i, 32) {
            Floats least = absolute(x[i]);
            Ints code = {0};
            UNROLLED for (int level = 1; level < 8; level++) {
                Floats miss = absolute(doubled[level] * step - absolute(x[i]));
                code = pick_ints(miss < least, all_ints(level), code), least = lesser(miss, least);
            }
            codes[i] = code | ((code != 0) & (x[i] < 0) & 8);
        }
        *tile->end++ = exponent;
        put_packed(tile, codes, 32, 0, 4, 16);
    }
}

LANEWISE void encode(Tile *tile, enum encoding encoding) {
    tile->end = tile->bytes;
    switch (encoding) {
    case Q4_0: encode_small(tile, 4, false); break;
    case Q4_1: encode_small(tile, 4, true); break;
    case Q5_0: encode_small(tile, 5, false); break;
    case Q5_1: encode_small(tile, 5, true); break;
    case Q2_K: encode_with_mins(tile, 2); break;
    case Q3_K: encode_q3_k(tile); break;
    case Q4_K: encode_with_mins(tile, 4); break;
    case Q5_K: encode_with_mins(tile, 5); break;
    case Q6_K: encode_q6_k(tile); break;
    case IQ4_NL: encode_iq4(tile, 32); break;
    case IQ4_XS: encode_iq4(tile, SPAN); break;
    case TQ1_0: encode_ternary(tile, true); break;
    case TQ2_0: encode_ternary(tile, false); break;
    case MXFP4: encode_mxfp4(tile); break;
    default: break;
    }
}

#endif
