/* The rounding of feedback.py, with a row of the matrix in each lane. A tile's rows are one, two or
 * four vectors, which never meet: each is a `strand`. */
#ifndef WEIGHTMILL_FEEDBACK_LANES_H
#define WEIGHTMILL_FEEDBACK_LANES_H

#include "feedback.h"
#pragma GCC diagnostic ignored "-Wunused-function" /* Only its levels serve here. */
#include "searches.h"

#define STRANDS (TILE_ROWS / LANES)
#define STRIP 8 /* The columns whose sums stay in registers together. */
#define STRIDE (LANES == 16 ? 4 : 2) /* The same, for the trials of a group. */
#define LARGEST_HALF 65504.f
#define LEAST_STEP 1e-30f
#define WHOLE_LENGTH 32000.f

typedef float Loose __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
#define AT(vectors, column) (vectors)[(column) * STRANDS]

/* The strand's first vector, in a buffer whose tiles have `length` columns. */
LANEWISE Loose *strand_of(const byte *buffer, size_t strand, size_t length) {
    return (Loose *)buffer + strand / STRANDS * length * STRANDS + strand % STRANDS;
}

LANEWISE Loose *errors_of(const Panel *panel, size_t number, size_t strand) {
    return strand_of(panel->errors, number * panel->tiles * STRANDS + strand, PANEL);
}

LANEWISE void widen(const Panel *panel, int column, int first, int count, float *shares) {
    size_t start = (panel->earlier * PANEL + (size_t)column) * PANEL + (size_t)first;
    EACH(i, count) shares[i] = load(BF16, panel->factor, start + (size_t)i);
}

/* Adds, to the targets from `first` to `last`, their shares of this panel's errors so far. */
SHARED void carry(const Panel *panel, int first, int last) {
    for (int column = first; column < last; column += STRIP) {
        float shares[STRIP][PANEL];
        EACH(j, STRIP) widen(panel, column + j, 0, first, shares[j]);
        for (size_t strand = 0; strand < panel->tiles * STRANDS; strand++) {
            const Loose *errors = errors_of(panel, panel->earlier, strand);
            Loose *targets = &AT(strand_of(panel->out, strand, RESULTS), column);
            Floats sums[STRIP];
            UNROLLED EACH(j, STRIP) sums[j] = AT(targets, j);
            BY_TWO EACH(i, first) {
                Floats error = AT(errors, i);
                UNROLLED EACH(j, STRIP) sums[j] += error * shares[j][i];
            }
            UNROLLED EACH(j, STRIP) AT(targets, j) = sums[j];
        }
    }
}

/* Each lane of both holds two int16, and gets the sum of their two products. */
LANEWISE Ints paired_products(Ints a, Ints b) {
#ifdef INTEGERS
    return INTEGERS(madd_epi16, a, b);
#else
    return ((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

/* A column's shares of a panel's errors, as whole multiples of the unit that is returned. */
LANEWISE float whole_shares(const byte *row, int32_t pairs[PANEL / 2]) {
    typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
    uint16_t halves[PANEL];
    Floats shares[PANEL / LANES], squares[STRANDS] = {{0}};
    memcpy(halves, row, sizeof halves);
    UNROLLED EACH(i, PANEL / LANES) {
        shares[i] = (Floats)((Words)load_shorts(halves + i * LANES) << 16);
        squares[i % STRANDS] += shares[i] * shares[i];
    }
    float sum = 0;
    UNROLLED EACH(i, TILE_ROWS) sum += squares[i / LANES][i % LANES];
    float unit = sqrtf(sum + LEAST_STEP) / WHOLE_LENGTH, inverse = 1 / unit;
    EACH(i, PANEL / LANES) {
        Shorts shorts = __builtin_convertvector(truncated(whole(shares[i] * inverse)), Shorts);
        memcpy(pairs + i * LANES / 2, &shorts, sizeof shorts);
    }
    return unit;
}

/* The same for a strand's errors. */
LANEWISE Floats whole_errors(const Loose *errors, Ints pairs[PANEL / 2]) {
    Floats sum = ZEROS;
    EACH(i, PANEL) sum += AT(errors, i) * AT(errors, i);
    Floats unit = root(sum + LEAST_STEP) / WHOLE_LENGTH, inverse = 1 / unit;
    EACH(i, PANEL / 2) {
        Words low = (Words)truncated(whole(AT(errors, 2 * i) * inverse));
        Words high = (Words)truncated(whole(AT(errors, 2 * i + 1) * inverse));
        pairs[i] = (Ints)((low & 0xffff) | high << 16);
    }
    return unit;
}

/* Adds to every target its share of an earlier panel's errors. */
SHARED void carry_whole(const Panel *panel, size_t number) {
    enum { COLUMNS = STRIP / STRANDS };
    int32_t shares[PANEL][PANEL / 2];
    float share_units[PANEL];
    EACH(j, PANEL) share_units[j] = whole_shares(panel->factor + 2 * (number * PANEL + (size_t)j) * PANEL, shares[j]);
    for (size_t strand = 0; strand < panel->tiles * STRANDS; strand += STRANDS) {
        Ints errors[STRANDS][PANEL / 2];
        Floats units[STRANDS];
        Loose *targets = strand_of(panel->out, strand, RESULTS);
        EACH(k, STRANDS) units[k] = whole_errors(errors_of(panel, number, strand + (size_t)k), errors[k]);
        for (int column = 0; column < PANEL; column += COLUMNS) {
            Words sums[COLUMNS][STRANDS] = {{{0}}};
            BY_TWO EACH(i, PANEL / 2) UNROLLED EACH(j, COLUMNS) UNROLLED EACH(k, STRANDS)
                sums[j][k] += (Words)paired_products(errors[k][i], all_ints(shares[column + j][i]));
            UNROLLED EACH(j, COLUMNS) UNROLLED EACH(k, STRANDS)
                AT(targets + k, column + j) += floats_of((Ints)sums[j][k]) * units[k] * share_units[column + j];
        }
    }
}

LANEWISE Floats between(Floats values, float low, float high) {
    return greater(lesser(values, all(high)), all(low));
}

LANEWISE Floats inverse_of(Floats values) { return or_zero(absolute(values) > LEAST_STEP, 1 / values); }

LANEWISE Floats stored(Floats values, int kind) {
    values = between(values, -LARGEST_HALF, LARGEST_HALF);
    if (kind == F16) return from_halves(to_halves(values));
    Words bits = (Words)values;
    return (Floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

/* From a group's least value to its greatest, or without an offset from zero to its peak. */
LANEWISE Floats span_of(const Rounding *rounding, const Loose *targets, Floats *origin) {
    Floats low = ZEROS, high = AT(targets, 0);
    EACH(i, rounding->group) low = lesser(AT(targets, i), low), high = greater(AT(targets, i), high);
    *origin = rounding->has_offset ? low : ZEROS;
    return rounding->has_offset ? high - low : if_less(high, -low, low, high);
}

/* What a block's whole scales and offsets are multiples of. */
LANEWISE void choose_units(const Rounding *rounding, Loose *out) {
    Floats widest = ZEROS, deepest = ZEROS, origin;
    for (int first = 0; first < PANEL; first += rounding->group) {
        widest = greater(absolute(span_of(rounding, &AT(out, first), &origin)), widest);
        deepest = greater(-origin, deepest);
    }
    AT(out, UNITS) = stored(widest * rounding->step_unit, F16);
    AT(out, UNITS + 1) = stored(deepest * rounding->offset_unit, F16);
}

/* A group's levels, as they are computed with and as they are stored. */
typedef struct {
    Floats step, offset, stored_step, stored_offset;
} Ladder;

typedef struct {
    Rounding rounding;
    const float *shares, *weights; /* Column j takes shares[j * group + i] of the error of column i. */
    const Loose *values;
    Loose *targets, *errors;
    Floats span, origin, units[2], inverses[2];
} Group;

/* With the span's far end at the level `top`, and its origin at `bottom`. */
LANEWISE Ladder ladder_for(const Group *group, Floats top, Floats bottom) {
    const Rounding *rounding = &group->rounding;
    Floats step = group->span / (top - bottom), offset = group->origin - bottom * step;
    if (rounding->least_scale == 0) step = absolute(step);
    if (rounding->most_scale == 0) {
        step = stored(step, rounding->scale_kind), offset = stored(offset, F16);
        return (Ladder){step, offset, step, offset};
    }
    float most = (float)rounding->most_scale;
    Floats scale = whole(between(step * group->inverses[0], (float)rounding->least_scale, most));
    Floats depth = whole(between(-offset * group->inverses[1], 0, most));
    return (Ladder){scale * group->units[0], -(depth * group->units[1]), scale, depth};
}

/* Rounds the group on each ladder. A single ladder is the chosen one, and its results are kept. */
LANEWISE void climb(enum levels levels, int count, const Group *group, const Ladder *ladders, Floats *costs) {
    Floats errors[LARGEST_GROUP][TRIALS_AT_ONCE], inverses[TRIALS_AT_ONCE], sums[TRIALS_AT_ONCE];
    int size = group->rounding.group;
    float low = (float)group->rounding.low, high = (float)group->rounding.high;
    UNROLLED EACH(k, count) inverses[k] = inverse_of(ladders[k].step), sums[k] = ZEROS;
    for (int first = 0; first < size; first += STRIDE) {
        const float *shares = group->shares + first * size;
        Floats targets[STRIDE][TRIALS_AT_ONCE];
        UNROLLED EACH(j, STRIDE) UNROLLED EACH(k, count) targets[j][k] = AT(group->targets, first + j);
        EACH(i, first) UNROLLED EACH(j, STRIDE) UNROLLED EACH(k, count)
            targets[j][k] += errors[i][k] * shares[j * size + i];
        UNROLLED EACH(j, STRIDE) UNROLLED EACH(k, count) {
            int column = first + j;
            Floats target = targets[j][k], code = target, value = target;
            if (levels != EXACT) {
                Floats scaled = between((target - ladders[k].offset) * inverses[k], low, high), level;
                if (levels == CURVED) {
                    Ints index = level_codes(scaled);
                    code = floats_of(index), level = look_up(LEVELS, index);
                } else {
                    code = level = whole(scaled);
                }
                value = level * ladders[k].step + ladders[k].offset;
            }
            Floats miss = target - value, error = AT(group->values, column) - value;
            sums[k] += miss * miss * group->weights[column];
            errors[column][k] = error;
            UNROLLED for (int later = j + 1; later < STRIDE; later++)
                targets[later][k] += error * shares[later * size + column];
            if (count == 1) AT(group->targets, column) = code, AT(group->errors, column) = error;
        }
    }
    UNROLLED EACH(k, count) costs[k] = sums[k];
}

LANEWISE Ladder round_group(enum levels levels, const Panel *panel, const Group *group, Loose *cost) {
    Floats top = all(1), bottom = ZEROS, least = all(INFINITY), costs[TRIALS_AT_ONCE];
    for (size_t first = 0; levels != EXACT && first < panel->trial_count; first += TRIALS_AT_ONCE) {
        Floats tops[TRIALS_AT_ONCE], bottoms[TRIALS_AT_ONCE];
        Ladder ladders[TRIALS_AT_ONCE];
        EACH(k, TRIALS_AT_ONCE) {
            float trial[3];
            memcpy(trial, panel->trials + (first + (size_t)k) * sizeof trial, sizeof trial);
            tops[k] = top * trial[2] + trial[0], bottoms[k] = bottom * trial[2] + trial[1];
            ladders[k] = ladder_for(group, tops[k], bottoms[k]);
        }
        climb(levels, TRIALS_AT_ONCE, group, ladders, costs);
        EACH(k, TRIALS_AT_ONCE) {
            top = if_less(costs[k], least, tops[k], top);
            bottom = if_less(costs[k], least, bottoms[k], bottom);
            least = lesser(costs[k], least);
        }
    }
    Ladder best = ladder_for(group, top, bottom);
    climb(levels, 1, group, &best, costs);
    *cost += costs[0];
    return best;
}

SHARED void round_groups(const Panel *panel, int first) {
    const Rounding *rounding = &panel->rounding;
    int size = rounding->group;
    float shares[LARGEST_GROUP * LARGEST_GROUP], weights[LARGEST_GROUP];
    EACH(j, size) widen(panel, first + j, first, size, shares + j * size);
    memcpy(weights, panel->weights + 4 * first, 4 * (size_t)size);
    for (size_t strand = 0; strand < panel->tiles * STRANDS; strand++) {
        Loose *out = strand_of(panel->out, strand, RESULTS);
        if (first == 0) choose_units(rounding, out);
        Group group = {.rounding = *rounding, .shares = shares, .weights = weights};
        group.values = &AT(strand_of(panel->values, strand, PANEL), first);
        group.targets = &AT(out, first);
        group.errors = &AT(errors_of(panel, panel->earlier, strand), first);
        group.span = span_of(rounding, group.targets, &group.origin);
        EACH(k, 2) group.units[k] = AT(out, UNITS + k), group.inverses[k] = inverse_of(group.units[k]);
        Loose *cost = &AT(out, COST);
        Ladder best = rounding->levels == EVEN     ? round_group(EVEN, panel, &group, cost)
                      : rounding->levels == CURVED ? round_group(CURVED, panel, &group, cost)
                                                   : round_group(EXACT, panel, &group, cost);
        AT(out, SCALES + first / size) = best.stored_step;
        AT(out, OFFSETS + first / size) = best.stored_offset;
    }
}

LANEWISE void round_strands(const Panel *panel) {
    size_t column = 4 * TILE_ROWS;
    for (size_t tile = 0; tile < panel->tiles; tile++)
        memcpy(panel->out + tile * RESULTS * column, panel->values + tile * PANEL * column, PANEL * column);
    for (size_t number = 0; number < panel->earlier; number++) carry_whole(panel, number);
    for (int first = 0; first < PANEL; first += panel->rounding.group) {
        carry(panel, first, first + panel->rounding.group);
        round_groups(panel, first);
    }
}

#endif
