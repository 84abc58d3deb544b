/* The encoders of grid_encoders.py. */
#ifndef WEIGHTMILL_GRID_ENCODERS_H
#define WEIGHTMILL_GRID_ENCODERS_H

#include "encoders.h"
#include "grids.h"

LANEWISE void put_number(Tile *tile, Ints number, int bytes) {
    EACH(i, bytes) *tile->end++ = number >> 8 * i;
}

/* Each step as an odd multiple, up to `2 * top + 1`, of the block's, which is returned. */
LANEWISE Floats odd_scales(const Floats *steps, int count, int top, Ints *scales, Ints *used) {
    Floats high = ZEROS;
    EACH(g, count) high = greater(high, steps[g]);
    Floats d = high / (float)(2 * top + 1);
    EACH(g, count) scales[g] = coded(0.5f * (1 / d * steps[g] - 1), 0, top);
    *used = high != 0;
    return d;
}

/* Four sets of seven signs, and a scale above them. */
LANEWISE void put_signs_and_scale(Tile *tile, const Ints *signs, Ints scale) {
    put_number(tile, signs[0] | signs[1] << 7 | signs[2] << 14 | signs[3] << 21 | (Ints)((Words)scale << 28), 4);
}

/* The IQ2 and IQ3 types. */
SHARED void encode_signed(Tile *tile, enum encoding encoding, const Grid *grid) {
    static const struct { Signed search; enum again again; float variance, correction; } kinds[] = {
        [IQ2_XXS] = {{32, 8, 6, 0.1f, NEGLIGIBLE, true}, EVERY_RUN, 1, 1},
        [IQ2_XS] = {{16, 8, 9, 0.1f, NEGLIGIBLE, true}, STRAYS, 1, 1},
        [IQ2_S] = {{16, 8, 9, 0.1f, 1e-8f, false}, STRAYS, 2, 0.9875f},
        [IQ3_XXS] = {{32, 4, 15, 0.2f, 1e-8f, true}, STRAYS, 2, 1.0125f},
        [IQ3_S] = {{32, 4, 9, 0.2f, FLT_TRUE_MIN, false}, ALL_IF_ANY_STRAYS, 2, 1.033f}};
    Signed kind = kinds[encoding].search;
    int groups = SPAN / kind.size, runs = SPAN / kind.run;
    Floats steps[MOST_GROUPS];
    Ints *points = tile->codes, signs[32], scales[MOST_GROUPS], used;
    weigh(tile, SPAN, kinds[encoding].variance);
    if (encoding == IQ2_S && !tile->weighted) {
        Floats variance = 2 * sum_of_squares(ZEROS, tile->x, SPAN) / SPAN;
        EACH(i, SPAN) tile->w[i] += 0.25f * variance;
    }
    fit_signed(kind, kinds[encoding].again, grid, tile->x, tile->w, steps, points, signs);
    number_points(grid, points, runs);
    put_half(tile, odd_scales(steps, groups, 15, scales, &used) * kinds[encoding].correction);
    if (kind.even_signs) {
        EACH(k, runs) points[k] &= used;
        EACH(k, 32) signs[k] &= used;
    }
    if (encoding == IQ2_XXS) EACH(g, 8) {
        put_packed(tile, points + 4 * g, 4, 0, 8, 1);
        put_signs_and_scale(tile, signs + 4 * g, scales[g]);
    } else if (encoding == IQ2_XS) {
        EACH(k, 32) put_number(tile, points[k] | signs[k] << 9, 2);
    } else {
        put_packed(tile, points, runs, 0, 8, 1);
    }
    if (encoding == IQ3_XXS) EACH(g, 8) put_signs_and_scale(tile, signs + 4 * g, scales[g]);
    if (encoding == IQ3_S) put_packed(tile, points, 64, 8, 1, 1);
    if (!kind.even_signs) put_packed(tile, signs, 32, 0, 8, 1);
    if (encoding == IQ2_S) put_packed(tile, points, 32, 8, 2, 1);
    if (encoding != IQ2_XXS && encoding != IQ3_XXS) put_packed(tile, scales, groups, 0, 4, 1);
}

/* IQ1_S for groups of 32, and IQ1_M for groups of 16. */
SHARED void encode_shifted(Tile *tile, int size, const Grid *grid) {
    int groups = SPAN / size, runs = size / 8;
    Floats steps[MOST_GROUPS], sum_cx = ZEROS, sum_cc = ZEROS;
    Ints points[32], down[32], scales[MOST_GROUPS], used;
    weigh(tile, SPAN, 2);
    EACH(g, groups)
        steps[g] = fit_shifted(grid, tile->x + g * size, tile->w + g * size, size, size == 32 ? 1e-12f : 1e-7f,
                               points + g * runs, down + g * runs);
    Floats d = odd_scales(steps, groups, 7, scales, &used);
    EACH(k, 32) down[k] &= used;
    if (size == 16) EACH(k, 32) {
        Floats times = floats_of(2 * scales[k / 2] + 1);
        shifted_sums(tile->x + 8 * k, tile->w + 8 * k, points[k], down[k], times, &sum_cx, &sum_cc);
    }
    number_points(grid, points, 32);
    if (size == 32) put_half(tile, d * 1.125f);
    put_packed(tile, points, 32, 0, 8, 1);
    if (size == 32) {
        EACH(g, 8) {
            Ints high = scales[g] << 12 | down[4 * g] << 15;
            EACH(k, 4) high |= points[4 * g + k] >> 8 << 3 * k;
            put_number(tile, high, 2);
        }
        return;
    }
    EACH(k, 32) points[k] = points[k] >> 8 | down[k] << 3;
    put_packed(tile, points, 32, 0, 4, 1);
    /* The block's step is fitted again, and its half lies in the top bits of the scales. */
    d = pick(used & (sum_cc > 0), sum_cx / sum_cc, d) * 1.1125f;
    tile->overflowed |= (Ints)absolute(d) >= TOO_LARGE_FOR_F16;
    EACH(part, 4) {
        Ints word = (Ints)to_halves(d) >> 4 * part << 12;
        EACH(g, 4) word |= scales[4 * part + g] << 3 * g;
        put_number(tile, word, 2);
    }
}

LANEWISE void encode_on_grid(Tile *tile, enum encoding encoding, const Grid *grid) {
    tile->end = tile->bytes;
    if (encoding == IQ1_S || encoding == IQ1_M)
        encode_shifted(tile, encoding == IQ1_S ? 32 : 16, grid);
    else
        encode_signed(tile, encoding, grid);
}

#endif
