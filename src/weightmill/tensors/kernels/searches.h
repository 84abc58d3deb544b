/* The searches of searches.py, with a group of weights in each lane.
 *
 * x[i] holds value i of LANES groups, and w[i] its weight. So every sum keeps its order, and a
 * branch becomes a `pick`. Each addition waits for the one before it, which is why a loop works on
 * PAIR groups at once, the second `size` vectors after the first. */
#ifndef WEIGHTMILL_SEARCHES_H
#define WEIGHTMILL_SEARCHES_H

#include "lanes.h"

#define SPAN 256 /* The values of one lane that are encoded together. */
#define MOST_GROUPS 16
#define NEGLIGIBLE 1e-15f
#define SWEEPS 5
#define PAIR 2

/* Codes are not copied from trial to trial. Those of the best are `inverse * (x - origin)`,
 * rounded, in the lanes that are `used`, and zero in the others. */
typedef struct {
    Floats step, offset, inverse, origin;
    Ints used;
} Fit;

typedef struct {
    float first, stride;
    int count;
    bool squared;
} Trials;

LANEWISE Ints rounded(Floats values) { return ((Ints)(values + ROUNDER) & 0x7fffff) - 0x400000; }
LANEWISE Ints coded(Floats values, int low, int high) { return within_ints(rounded(values), low, high); }
LANEWISE Floats reciprocal(Floats values) { return or_zero(values != 0, 1 / values); }

/* Values that are not `wild`, that is, beyond 2^22 or NaN, take half the instructions. */
LANEWISE Floats codes_of(bool wild, Floats values, int depth, int high) {
    if (wild) return floats_of(coded(values, -depth, high));
    return at_least(at_most(whole(values), all((float)high)), -all((float)depth));
}

LANEWISE Floats total(const Floats *terms, int count) {
    Floats sum = ZEROS;
    EACH(i, count) sum += terms[i];
    return sum;
}

LANEWISE Floats peak_of(const Floats *values, int count) {
    Floats peak = ZEROS, magnitude = ZEROS;
    BY_FOUR EACH(i, count) {
        peak = pick(absolute(values[i]) > magnitude, values[i], peak);
        magnitude = greater(absolute(values[i]), magnitude);
    }
    return peak;
}

LANEWISE void extremes(const Floats *x, int count, Floats *low, Floats *high) {
    Floats least = x[0], greatest = x[0];
    BY_FOUR EACH(i, count) least = lesser(x[i], least), greatest = greater(x[i], greatest);
    *low = least, *high = greatest;
}

/* Codes from `-depth` to `high`, moved up to start at zero. */
SHARED void searched_codes(const Floats *x, int size, const Fit *fit, int depth, int high,
                           Ints *restrict codes) {
    BY_FOUR EACH(i, size)
        codes[i] = (coded(fit->inverse * (x[i] - fit->origin), -depth, high) + depth) & fit->used;
}

/* ---- x = step * code + offset */

typedef struct {
    Floats low, high, sum_w, sum_x, least;
    Fit best, tried;
    Ints solved;
} Search;

/* A loop of its own: joined to that of `solve`, it makes a chain too long to overlap well. */
LANEWISE void code_group(const Floats *x, int size, int top, const Search *search, Floats *restrict codes) {
    Floats inverse = search->tried.inverse, origin = search->tried.origin;
    /* The greatest value scales to about `top`, so the least tells whether any is wild. */
    if (any(~(absolute(inverse * (search->low - origin)) < 0x1p21f) & search->best.used))
        BY_FOUR EACH(i, size) codes[i] = codes_of(true, inverse * (x[i] - origin), 0, top);
    else
        BY_EIGHT EACH(i, size) codes[i] = codes_of(false, inverse * (x[i] - origin), 0, top);
}

/* The step and offset that suit the codes of a pair of groups. */
LANEWISE void solve(const Floats *x, const Floats *w, int size, Search *restrict search, const Floats *codes) {
    Floats sum_c[PAIR] = {0}, sum_cc[PAIR] = {0}, sum_cx[PAIR] = {0};
    BY_FOUR EACH(i, size) UNROLLED EACH(g, PAIR) {
        Floats code = codes[g * size + i], weighted = w[g * size + i] * code;
        sum_c[g] += weighted, sum_cc[g] += weighted * code, sum_cx[g] += weighted * x[g * size + i];
    }
    UNROLLED EACH(g, PAIR) {
        Search *s = &search[g];
        Floats determinant = s->sum_w * sum_cc[g] - sum_c[g] * sum_c[g];
        Floats step = (s->sum_w * sum_cx[g] - s->sum_x * sum_c[g]) / determinant;
        Floats offset = (sum_cc[g] * s->sum_x - sum_c[g] * sum_cx[g]) / determinant;
        s->tried.step = pick(offset > 0, sum_cx[g] / sum_cc[g], step);
        s->tried.offset = lesser(ZEROS, offset);
        s->solved = determinant > 0;
    }
}

LANEWISE void measure(bool squared, const Floats *x, const Floats *w, int size, const Search *search,
                      const Floats *codes, Floats errors[PAIR]) {
    UNROLLED EACH(g, PAIR) errors[g] = ZEROS;
    BY_FOUR EACH(i, size) UNROLLED EACH(g, PAIR) {
        const Fit *tried = &search[g].tried;
        Floats miss = tried->step * codes[g * size + i] + tried->offset - x[g * size + i];
        errors[g] += w[g * size + i] * (squared ? miss * miss : absolute(miss));
    }
}

/* Two pairs take turns, so that one has work while the other waits for its divisions. */
#define IN_FLIGHT (2 * PAIR)

LANEWISE void fit_four(const Floats *x, const Floats *w, int size, int top, Trials trials, Fit *fits) {
    Search search[IN_FLIGHT];
    Floats codes[IN_FLIGHT * 32], errors[PAIR];
    EACH(g, IN_FLIGHT) {
        const Floats *values = x + g * size, *weights = w + g * size;
        Floats low, high, sum_w = weights[0], sum_x = weights[0] * values[0];
        extremes(values, size, &low, &high);
        BY_FOUR for (int i = 1; i < size; i++) sum_w += weights[i], sum_x += weights[i] * values[i];
        low = lesser(ZEROS, low);
        Floats inverse = (float)top / (high - low);
        Fit plain = {1 / inverse, low, inverse, low, high != low};
        search[g] = (Search){low, high, sum_w, sum_x, .best = plain, .tried = plain};
    }
    /* The plain division of the range comes first, as trial -1. It is measured but not solved. */
    for (int trial = -1; trial < trials.count; trial++) {
        EACH(g, IN_FLIGHT) code_group(x + g * size, size, top, search + g, codes + g * size);
        for (int p = 0; trial >= 0 && p < IN_FLIGHT; p += PAIR)
            solve(x + p * size, w + p * size, size, search + p, codes + p * size);
        float next = trials.first + trials.stride * (float)(trial + 1) + (float)top;
        for (int p = 0; p < IN_FLIGHT; p += PAIR) {
            if (trials.squared)
                measure(true, x + p * size, w + p * size, size, search + p, codes + p * size, errors);
            else
                measure(false, x + p * size, w + p * size, size, search + p, codes + p * size, errors);
            UNROLLED EACH(g, PAIR) {
                Search *s = &search[p + g];
                Ints better = trial < 0 ? all_ints(-1) : s->solved & (errors[g] < s->least);
                s->least = pick(better, errors[g], s->least);
                s->best.step = pick(better, s->tried.step, s->best.step);
                s->best.offset = pick(better, s->tried.offset, s->best.offset);
                s->best.inverse = pick(better, s->tried.inverse, s->best.inverse);
                s->best.origin = pick(better, s->tried.origin, s->best.origin);
                s->tried.origin = s->best.offset;
                s->tried.inverse = next / (s->high - s->best.offset);
            }
        }
    }
    EACH(g, IN_FLIGHT) {
        fits[g] = search[g].best;
        fits[g].step = or_zero(fits[g].used, fits[g].step);
        fits[g].offset = pick(fits[g].used, fits[g].offset, search[g].low);
    }
}

SHARED void fit_offset(const Floats *x, const Floats *w, int size, int top, Trials trials, Fit *fits) {
    for (int g = 0; g < SPAN / size; g += IN_FLIGHT) {
        if (size == 32)
            fit_four(x + g * 32, w + g * 32, 32, top, trials, fits + g);
        else
            fit_four(x + g * 16, w + g * 16, 16, top, trials, fits + g);
    }
}

/* ---- x = step * code, where the code is an integer or one of LEVELS */

/* The last level is repeated, and has no boundary above it. */
static const float LEVELS[17] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113, 113};
static const float BOUNDARIES[16] = {-115.5f, -93.5f, -74,   -57,   -42, -28.5f, -16, -4.5f,
                                     7,       19,     31.5f, 45.5f, 61,  79,     101, INFINITY};

/* The index of the nearest level, for values that an integer holds. A straight line comes within
 * one of it, with an eighth to spare at each boundary, and one comparison settles the rest. */
LANEWISE Ints level_codes(Floats values) {
    Ints near = within_ints(truncated(values * (1 / 14.f) + 7.875f), 0, 14);
    return near - (values >= look_up(BOUNDARIES, near));
}

/* Keeps a trial if its step explains more of the weighted squares than any before it. */
LANEWISE void judge(Floats sum_cx, Floats sum_cc, Floats inverse, Fit *fit, Floats *merit) {
    Ints better = (sum_cc > 0) & (sum_cx * sum_cx > *merit * sum_cc);
    Floats step = sum_cx / sum_cc;
    fit->step = pick(better, step, fit->step);
    fit->inverse = pick(better, inverse, fit->inverse);
    *merit = pick(better, step * sum_cx, *merit);
}

/* No trial depends on another, so here several trials share a loop, and its loads. */
LANEWISE Fit centred(bool wild, const Floats *x, const Floats *w, int size, int half) {
    enum { COUNT = 19, AT_ONCE = 3 };
    static const float tenths[COUNT] = {0, -9, -8, -7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8, 9};
    Floats peak = peak_of(x, size), wx[32], inverses[COUNT], sum_cx = ZEROS, sum_cc = ZEROS;
    EACH(t, COUNT) inverses[t] = -((float)half + 0.1f * tenths[t]) / peak;
    BY_FOUR EACH(i, size) {
        Floats code = codes_of(wild, inverses[0] * x[i], half, half - 1);
        wx[i] = w[i] * x[i];
        sum_cx += wx[i] * code, sum_cc += w[i] * code * code;
    }
    Fit fit = {.step = or_zero(sum_cc != 0, sum_cx / sum_cc), .inverse = inverses[0]};
    Floats merit = fit.step * sum_cx;
    UNROLLED for (int first = 1; first < COUNT; first += AT_ONCE) {
        /* The peak scales to `half` and so many tenths, and no value to more. Rounding cannot take
         * a code too low before five tenths above, nor too high before five below. */
        bool floored = tenths[first + AT_ONCE - 1] >= 5, capped = tenths[first + AT_ONCE - 1] >= -5;
        Floats sums_cx[AT_ONCE] = {0}, sums_cc[AT_ONCE] = {0};
        BY_TWO EACH(i, size) UNROLLED EACH(t, AT_ONCE) {
            Floats scaled = inverses[first + t] * x[i];
            Floats code = wild || floored ? codes_of(wild, scaled, half, half - 1)
                          : capped        ? at_most(whole(scaled), all((float)half - 1))
                                          : whole(scaled);
            sums_cx[t] += wx[i] * code, sums_cc[t] += w[i] * code * code;
        }
        UNROLLED EACH(t, AT_ONCE) judge(sums_cx[t], sums_cc[t], inverses[first + t], &fit, &merit);
    }
    fit.used = absolute(peak) >= NEGLIGIBLE;
    fit.step = or_zero(fit.used, fit.step);
    return fit;
}

SHARED void fit_centred(const Floats *x, const Floats *w, int size, int half, Fit *fits) {
    EACH(g, SPAN / size) {
        if (size == 32)
            fits[g] = centred(false, x + g * 32, w + g * 32, 32, half);
        else
            fits[g] = centred(false, x + g * 16, w + g * 16, 16, half);
    }
}

/* For groups of 32. After the first, the trials scale the peak to -134, -133 and so on to -120.
 * Neighbouring boundaries differ by a greater ratio than those two ends. So through all the trials
 * a value has one of two levels, and the terms of both are worked out once. */
SHARED void fit_levels(const Floats *x, const Floats *w, Floats *steps) {
    enum { COUNT = 15, AT_ONCE = 5 };
    for (int g = 0; g < SPAN / 32; g++, x += 32, w += 32) {
        struct { Floats boundary, cx[2], cc[2]; } choices[32];
        Floats peak = peak_of(x, 32), inverses[COUNT], sum_cx = ZEROS, sum_cc = ZEROS;
        Ints used = absolute(peak) >= NEGLIGIBLE, lower[32];
        peak = pick(used, peak, all(1));
        EACH(t, COUNT) inverses[t] = (float)(t - 134) / peak;
        Floats inverse = 1 / (peak / 127), levels[32];
        BY_FOUR EACH(i, 32) levels[i] = look_up(LEVELS, level_codes(inverse * x[i]));
        BY_FOUR EACH(i, 32) sum_cx += w[i] * levels[i] * x[i], sum_cc += w[i] * levels[i] * levels[i];
        BY_FOUR EACH(i, 32) lower[i] = level_codes(lesser(inverses[0] * x[i], inverses[COUNT - 1] * x[i]));
        BY_FOUR EACH(i, 32) {
            choices[i].boundary = look_up(BOUNDARIES, lower[i]);
            UNROLLED EACH(up, 2) {
                Floats level = look_up(LEVELS + up, lower[i]), weighted = w[i] * level;
                choices[i].cx[up] = weighted * x[i], choices[i].cc[up] = weighted * level;
            }
        }
        Fit fit = {.step = or_zero(sum_cc > 0, sum_cx / sum_cc)};
        Floats merit = fit.step * sum_cx;
        for (int first = 0; first < COUNT; first += AT_ONCE) {
            Floats sums_cx[AT_ONCE] = {0}, sums_cc[AT_ONCE] = {0};
            EACH(i, 32) UNROLLED EACH(t, AT_ONCE) {
                Floats scaled = inverses[first + t] * x[i];
                sums_cx[t] += if_less(scaled, choices[i].boundary, choices[i].cx[0], choices[i].cx[1]);
                sums_cc[t] += if_less(scaled, choices[i].boundary, choices[i].cc[0], choices[i].cc[1]);
            }
            UNROLLED EACH(t, AT_ONCE) judge(sums_cx[t], sums_cc[t], ZEROS, &fit, &merit);
        }
        steps[g] = or_zero(used, fit.step);
    }
}

/* ---- One code at a time */

/* The codes of `scales` have no lower limit, and are kept as bytes. Others lie from -4 to 3. */
LANEWISE Floats kept(bool scales, Floats codes) {
    return scales ? floats_of(truncated(codes) & 0xff) : codes;
}

/* Each move waits on a division, so all groups take a turn before any takes its next. */
LANEWISE void descend(bool scales, const Floats *x, const Floats *w, int groups, int size, int top,
                      Floats *restrict codes, Floats *restrict steps) {
    Floats sum_cx[MOST_GROUPS], sum_cc[MOST_GROUPS];
    Ints moved[MOST_GROUPS];
    int moving[MOST_GROUPS], count = groups;
    EACH(g, groups) {
        Floats cx = ZEROS, cc = ZEROS;
        for (int at = g * size; at < (g + 1) * size; at++) {
            cx += w[at] * x[at] * codes[at], cc += w[at] * codes[at] * codes[at];
            codes[at] = kept(scales, codes[at]);
        }
        sum_cx[g] = cx, sum_cc[g] = cc, moving[g] = g;
    }
    for (int sweep = 0; sweep < SWEEPS && count; sweep++) {
        EACH(k, count) moved[k] = (Ints){0};
        EACH(i, size) EACH(k, count) {
            int g = moving[k], at = g * size + i;
            Floats wx = w[at] * x[at], old = codes[at], cx = sum_cx[g], cc = sum_cc[g];
            Floats rest_cx = cx - wx * old, rest_cc = cc - w[at] * old * old;
            Floats code = codes_of(true, x[at] * rest_cc / rest_cx, scales ? 1 << 22 : 4, top);
            Ints better = (rest_cx > 0) & (code != old);
            Floats new_cx = rest_cx + wx * code, new_cc = rest_cc + w[at] * code * code;
            better &= ((scales ? rest_cc : new_cc) > 0) & (new_cx * new_cx * cc > cx * cx * new_cc);
            codes[at] = pick(better, kept(scales, code), old);
            sum_cx[g] = pick(better, new_cx, cx), sum_cc[g] = pick(better, new_cc, cc);
            moved[k] |= better;
        }
        int left = 0;
        EACH(k, count) moving[left] = moving[k], left += any(moved[k]);
        count = left;
    }
    EACH(g, groups) steps[g] = or_zero(sum_cc[g] > 0, sum_cx[g] / sum_cc[g]);
}

/* For groups of 16. */
SHARED void fit_three_bits(const Floats *x, const Floats *w, Floats *steps, Ints *codes) {
    Floats moving[SPAN];
    Ints used[16];
    EACH(g, 16) {
        Floats peak = peak_of(x + 16 * g, 16), inverse = -4 / peak;
        used[g] = absolute(peak) >= NEGLIGIBLE;
        EACH(i, 16) moving[16 * g + i] = codes_of(true, inverse * x[16 * g + i], 4, 3);
    }
    descend(false, x, w, 16, 16, 3, moving, steps);
    EACH(g, 16) {
        steps[g] = or_zero(used[g], steps[g]);
        EACH(i, 16) codes[16 * g + i] = (truncated(moving[16 * g + i]) + 4) & used[g];
    }
}

/* For a pair of groups, such as the scales of a block and its minimums. */
SHARED void fit_scales(const Floats *x, const Floats *w, int size, int top, Floats *steps, Ints *codes) {
    Floats moving[PAIR * 32];
    Ints empty[PAIR];
    EACH(g, PAIR) {
        const Floats *values = x + g * size;
        Floats high = ZEROS, best = ZEROS, least = ZEROS;
        EACH(i, size) high = greater(high, values[i]);
        EACH(trial, 9) {
            int tenths = trial == 0 ? 0 : trial < 5 ? trial - 5 : trial - 4;
            Floats inverse = (0.1f * (float)tenths + (float)top) / high, step = 1 / inverse;
            Floats error = ZEROS;
            EACH(i, size) {
                Ints code = rounded(inverse * values[i]);
                code = trial == 0 ? code & 0xff : lesser_ints(code, all_ints(top));
                Floats miss = values[i] - step * floats_of(code);
                error += w[g * size + i] * miss * miss;
            }
            Ints better = trial == 0 ? all_ints(-1) : error < least;
            best = pick(better, inverse, best), least = pick(better, error, least);
        }
        EACH(i, size) moving[g * size + i] = codes_of(true, best * values[i], 1 << 22, top);
        empty[g] = high < NEGLIGIBLE;
    }
    descend(true, x, w, PAIR, size, top, moving, steps);
    EACH(g, PAIR) {
        steps[g] = or_zero(~empty[g], steps[g]);
        EACH(i, size) codes[g * size + i] = truncated(moving[g * size + i]) & ~empty[g];
    }
}

#endif
