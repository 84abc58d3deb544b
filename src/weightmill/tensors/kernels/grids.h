/* The grids of grids.py: each run of 8 or 4 values takes a point, one of a few hundred.
 *
 * A point is the levels of its values, 2 or 3 bits each, with the first lowest. */
#ifndef WEIGHTMILL_GRIDS_H
#define WEIGHTMILL_GRIDS_H

#include "quants.h"
#include "searches.h"

LANEWISE int level_bits(int run) { return run == 8 ? 2 : 3; }
LANEWISE Ints level_of(int run, Ints points, int i) {
    return points >> level_bits(run) * i & ((1 << level_bits(run)) - 1);
}

LANEWISE Ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

/* Level l stands for `step * (lowest + apart * l)`. */
typedef struct {
    Floats step, lowest;
    float apart;
} Levels;

/* An entry has a point's place in its list above the point, so that the lesser wins a tie. */
typedef struct {
    Floats error;
    Ints entry;
} Choice;

LANEWISE Floats error_of(const Levels *levels, int lane, Ints level, float x, float w) {
    Floats miss = levels->step[lane] * (floats_of(level) * levels->apart + levels->lowest[lane]) - x;
    return w * miss * miss;
}

/* Searches the list of one lane's run. Here each lane has a neighbour. */
LANEWISE Choice try_neighbours(int run, const Grid *grid, const Floats *x, const Floats *w,
                               const Levels *levels, int lane, int32_t wanted) {
    uint32_t span = grid->spans[wanted];
    const uint16_t *list = grid->neighbours + (span >> SPAN_COUNT_BITS) * LIST_PADDING;
    const uint16_t *end = list + (span & ((1 << SPAN_COUNT_BITS) - 1));
#if LANES > 4
    /* Each value's error at every level, repeated so that an index needs no mask. */
    Floats errors[8];
    UNROLLED EACH(i, run)
        errors[i] = error_of(levels, lane, level_of(run, lane_numbers(), 0), x[i][lane], w[i][lane]);
#endif
    Choice best = {all(INFINITY), all_ints(list[0])};
    Ints places = lane_numbers() << 16;
    do {
        Ints points = load_shorts(list);
        Floats error = ZEROS;
        UNROLLED EACH(i, run) {
#if LANES > 4
            Floats term = permuted(errors[i], points >> level_bits(run) * i);
#else
            Floats term = error_of(levels, lane, level_of(run, points, i), x[i][lane], w[i][lane]);
#endif
            error = i ? error + term : term;
        }
        best.entry = (Ints)if_less(error, best.error, (Floats)(places | points), (Floats)best.entry);
        best.error = lesser(error, best.error);
        places += LANES << 16, list += LANES;
    } while (list < end);
    return best;
}

/* Halves the candidates of two searches, which then share a vector. */
LANEWISE Choice merged(Choice a, Choice b) {
    Floats error[2] = {ZIP(a.error, b.error, 0), ZIP(a.error, b.error, LANES / 2)};
    Ints entry[2] = {ZIP(a.entry, b.entry, 0), ZIP(a.entry, b.entry, LANES / 2)};
    Floats tied = (Floats)lesser_ints(entry[0], entry[1]);
    Floats chosen = if_less(error[0], error[1], (Floats)entry[0], tied);
    return (Choice){lesser(error[0], error[1]), (Ints)if_less(error[1], error[0], (Floats)entry[1], chosen)};
}

LANEWISE Ints nearest_of(int run, const Grid *grid, const Floats *x, const Floats *w,
                         const Levels *levels, const Ints *wanted) {
    Choice found[LANES];
    EACH(lane, LANES) found[lane] = try_neighbours(run, grid, x, w, levels, lane, (*wanted)[lane]);
    UNROLLED for (int left = LANES / 2; left; left /= 2)
        UNROLLED EACH(i, left) found[i] = merged(found[i], found[i + left]);
    return found[0].entry & 0xffff;
}

/* The wanted point if the grid has it, and otherwise the neighbour with the least error. */
SHARED Ints nearest_point(int run, const Grid *grid, const Floats *x, const Floats *w,
                          const Levels *levels, Ints wanted) {
    return run == 8 ? nearest_of(8, grid, x, w, levels, &wanted) : nearest_of(4, grid, x, w, levels, &wanted);
}

/* What a block stores for each point. */
SHARED void number_points(const Grid *grid, Ints *points, int count) {
    EACH(k, count) EACH(lane, LANES) points[k][lane] = grid->numbers[points[k][lane]];
}

/* ---- Magnitudes on a grid of odd levels, with the signs apart */

typedef struct {
    int size, run;    /* So many values share a step, and a point. */
    int reach;        /* The trials go so many strides either way. */
    float stride, negligible;
    bool even_signs;  /* Of eight signs, seven are stored. */
} Signed;

/* Returns the signs of eight values, and leaves in `out` what their point must match. */
LANEWISE Ints take_signs(bool even, const Floats *x, const Floats *w, Floats *restrict out) {
    Ints signs = {0}, odd = {0}, cheapest = {0};
    Floats least = w[0] * x[0] * x[0];
    EACH(i, 8) {
        Floats cost = w[i] * x[i] * x[i];
        signs |= (x[i] < 0) & 1 << i, odd ^= x[i] < 0;
        cheapest = pick_ints(cost < least, all_ints(i), cheapest), least = lesser(cost, least);
    }
    EACH(i, 8) {
        if (even) signs ^= odd & (cheapest == i) & 1 << i;
        out[i] = pick((signs & 1 << i) != 0, -x[i], x[i]);
    }
    return signs;
}

LANEWISE Ints wanted_point(int run, const Floats *x, Floats inverse) {
    Ints point = {0};
    UNROLLED EACH(i, run)
        point |= coded(0.5f * (inverse * x[i] - 1), 0, run == 8 ? 2 : 7) << level_bits(run) * i;
    return point;
}

LANEWISE void odd_sums(int run, int size, const Floats *x, const Floats *w, const Ints *points,
                       Floats *sum_cx, Floats *sum_cc) {
    Floats cx = ZEROS, cc = ZEROS;
    EACH(k, size / run) UNROLLED EACH(i, run) {
        Floats code = floats_of(2 * level_of(run, points[k], i) + 1);
        cx += w[k * run + i] * x[k * run + i] * code, cc += w[k * run + i] * code * code;
    }
    *sum_cx = cx, *sum_cc = cc;
}

/* Which runs look for a point again, once the best step is known. */
enum again { EVERY_RUN, STRAYS, ALL_IF_ANY_STRAYS };

LANEWISE Floats fit_runs(int run, Signed kind, enum again again, const Grid *grid, const Floats *x,
                         const Floats *w, Floats peak, Floats step, Ints *restrict points) {
    int runs = kind.size / run;
    Floats roots[32], merit = ZEROS, sum_cx, sum_cc;
    Ints tried[8], strays = all_ints(again == STRAYS ? 0 : 0xff); /* A bit for each run. */
    EACH(i, kind.size) roots[i] = root(w[i]);
    EACH(k, runs) points[k] = (Ints){0};
    for (int trial = -kind.reach; trial <= kind.reach; trial++) {
        Floats inverse = ((run == 8 ? 5 : 15) + (float)trial * kind.stride) / peak;
        Levels levels = {1 / inverse, all(1), 2};
        Ints moved = {0};
        EACH(k, runs) {
            Ints wanted = wanted_point(run, x + k * run, inverse);
            tried[k] = nearest_point(run, grid, x + k * run, roots + k * run, &levels, wanted);
            moved |= (tried[k] != wanted) & 1 << k;
        }
        odd_sums(run, kind.size, x, w, tried, &sum_cx, &sum_cc);
        Ints better = (sum_cc > 0) & (sum_cx * sum_cx > merit * sum_cc);
        step = pick(better, sum_cx / sum_cc, step), merit = pick(better, step * sum_cx, merit);
        strays = pick_ints(better, moved, strays);
        EACH(k, runs) points[k] = pick_ints(better, tried[k], points[k]);
    }
    if (again != STRAYS) strays = again == EVERY_RUN ? all_ints(-1) : strays != 0;
    strays &= step > 0;
    Levels levels = {step, all(1), 2};
    EACH(k, runs) {
        Ints wanted = wanted_point(run, x + k * run, 1 / step);
        Ints found = nearest_point(run, grid, x + k * run, roots + k * run, &levels, wanted);
        points[k] = pick_ints((strays & 1 << k) != 0, found, points[k]);
    }
    odd_sums(run, kind.size, x, w, points, &sum_cx, &sum_cc);
    return pick((strays != 0) & (sum_cc > 0), sum_cx / sum_cc, step);
}

/* For a block: each group's step, each run's point, and the signs of each eight values. */
SHARED void fit_signed(Signed kind, enum again again, const Grid *grid, const Floats *values,
                       const Floats *w, Floats *steps, Ints *points, Ints *signs) {
    Floats x[SPAN];
    Ints unused_codes[PAIR * 32];
    int size = kind.size, runs = size / kind.run;
    EACH(k, SPAN / 8) signs[k] = take_signs(kind.even_signs, values + 8 * k, w + 8 * k, x + 8 * k);
    for (int g = 0; again == EVERY_RUN && g < SPAN / size; g += PAIR)
        fit_scales(x + g * size, w + g * size, size, 4, steps + g, unused_codes);
    EACH(g, SPAN / size) {
        Floats low, peak, step;
        extremes(x + g * size, size, &low, &peak);
        Ints used = peak >= kind.negligible;
        if (again == EVERY_RUN)
            step = steps[g], peak = step * 3, used &= peak > 0;
        else
            step = peak / (kind.run == 8 ? 5.f : 15.f);
        step = kind.run == 8
                   ? fit_runs(8, kind, again, grid, x + g * size, w + g * size, peak, step, points + g * runs)
                   : fit_runs(4, kind, again, grid, x + g * size, w + g * size, peak, step, points + g * runs);
        steps[g] = or_zero(used, absolute(step));
        EACH(k, runs) points[g * runs + k] &= used;
        for (int k = g * size / 8; k < (g + 1) * size / 8; k++)
            signs[k] = (signs[k] ^ (step < 0)) & used & (kind.even_signs ? 0x7f : 0xff);
    }
}

/* ---- Values on a grid of -1, 0 and 1, all shifted up or down by an eighth */

#define SHIFT 0.125f

/* The best way found to cut the sorted values into three. */
typedef struct {
    Floats step, merit;
    Ints cuts; /* The two places, and above them a bit for each half that is shifted down. */
} Split;

LANEWISE void judge_split(Floats sum_cx, Floats sum_cc, int first, int second, int down, Split *best) {
    Ints better = (sum_cc > 0) & (sum_cx * sum_cx > best->merit * sum_cc);
    Floats step = sum_cx / sum_cc;
    best->step = pick(better, step, best->step);
    best->merit = pick(better, step * sum_cx, best->merit);
    best->cuts = pick_ints(better, all_ints(first | second << 8 | down << 16), best->cuts);
}

/* For 32 sorted values, which are shifted together. */
LANEWISE void split_together(const Floats *x, const Floats *w, Split *best) {
    Floats wx[33] = {0}, ws[33] = {0};
    EACH(i, 32) wx[i + 1] = wx[i] + w[i] * x[i], ws[i + 1] = ws[i] + w[i];
    EACH(first, 33) for (int second = first; second <= 32; second++) UNROLLED EACH(down, 2) {
        float middle = down ? -SHIFT : SHIFT, low = middle - 1, high = middle + 1;
        Floats cx = wx[first] * low + (wx[second] - wx[first]) * middle + (wx[32] - wx[second]) * high;
        Floats cc = ws[first] * low * low + (ws[second] - ws[first]) * middle * middle +
                    (ws[32] - ws[second]) * high * high;
        judge_split(cx, cc, first, second, 3 * down, best);
    }
}

typedef struct {
    Floats cx[4], cc[4];
} FourSums;

LANEWISE void add_four(FourSums *sums, const FourSums *terms) {
    UNROLLED EACH(down, 4) sums->cx[down] += terms->cx[down], sums->cc[down] += terms->cc[down];
}

/* For 16 sorted values. Those from the `later` eight have a shift of their own. */
LANEWISE void split_halves(const Floats *x, const Floats *w, const Ints *later, Split *best) {
    FourSums terms[3][16], low = {0};
    EACH(level, 3) EACH(i, 16) EACH(down, 4) {
        Floats shift = pick(later[i], all(down & 1 ? -SHIFT : SHIFT), all(down & 2 ? -SHIFT : SHIFT));
        Floats code = (float)(level - 1) + shift;
        terms[level][i].cx[down] = w[i] * code * x[i], terms[level][i].cc[down] = w[i] * code * code;
    }
    EACH(first, 17) {
        FourSums middle = low;
        for (int second = first; second <= 16; second++) {
            FourSums sums = middle;
            for (int i = second; i < 16; i++) add_four(&sums, &terms[2][i]);
            UNROLLED EACH(down, 4) judge_split(sums.cx[down], sums.cc[down], first, second, down, best);
            if (second < 16) add_four(&middle, &terms[1][second]);
        }
        if (first < 16) add_four(&low, &terms[0][first]);
    }
}

LANEWISE Floats lowest_level(Ints down) { return pick(down != 0, all(-1 - SHIFT), all(-1 + SHIFT)); }

/* Adds a run's terms, with its codes `times` as large. */
LANEWISE void shifted_sums(const Floats *x, const Floats *w, Ints point, Ints down, Floats times,
                           Floats *sum_cx, Floats *sum_cc) {
    EACH(i, 8) {
        Floats code = (floats_of(level_of(8, point, i)) + lowest_level(down)) * times;
        *sum_cx += w[i] * code * x[i], *sum_cc += w[i] * code * code;
    }
}

/* For a group of 32 or 16: its step, and each run's point and whether it is shifted down. */
SHARED Floats fit_shifted(const Grid *grid, const Floats *x, const Floats *w, int size, float negligible,
                          Ints *points, Ints *down) {
    Floats sorted_x[32], sorted_w[32];
    Ints ranks[32], later[32];
    EACH(i, size) {
        Ints rank = {0};
        EACH(j, i) rank -= x[j] <= x[i];
        for (int j = i + 1; j < size; j++) rank -= x[j] < x[i];
        ranks[i] = rank;
        EACH(lane, LANES) {
            int at = ranks[i][lane];
            sorted_x[at][lane] = x[i][lane], sorted_w[at][lane] = w[i][lane], later[at][lane] = -(i >= 8);
        }
    }
    Split best = {ZEROS, all(-FLT_MAX), all_ints(-1)};
    if (size == 32)
        split_together(sorted_x, sorted_w, &best);
    else
        split_halves(sorted_x, sorted_w, later, &best);
    Ints used = (best.cuts >= 0) & (absolute(peak_of(x, size)) >= negligible);
    Ints mirrored = best.step < 0, strays = {0};
    Floats step = absolute(best.step), sum_cx = ZEROS, sum_cc = ZEROS;
    EACH(k, size / 8) {
        Ints wanted = {0};
        EACH(i, 8) {
            Ints rank = ranks[8 * k + i];
            Ints level = -(rank >= (best.cuts & 0xff)) - (rank >= (best.cuts >> 8 & 0xff));
            wanted |= pick_ints(mirrored, 2 - level, level) << 2 * i;
        }
        down[k] = (best.cuts >> (k ? 16 : 17) ^ mirrored) & used & 1;
        Levels levels = {step, lowest_level(down[k]), 1};
        points[k] = nearest_point(8, grid, x + 8 * k, w + 8 * k, &levels, wanted) & used;
        strays |= points[k] != wanted;
        shifted_sums(x + 8 * k, w + 8 * k, points[k], down[k], all(1), &sum_cx, &sum_cc);
    }
    return or_zero(used, pick(strays & (sum_cx > 0) & (sum_cc > 0), sum_cx / sum_cc, step));
}

#endif
