/* What feedback.c offers, and what it chooses between. feedback.py describes each buffer. */
#ifndef WEIGHTMILL_FEEDBACK_H
#define WEIGHTMILL_FEEDBACK_H

#include "kernels.h"

enum { PANEL = 256, TILE_ROWS = 16, LARGEST_GROUP = 128, TRIALS_AT_ONCE = 4 };
/* Where each result lies in a tile of `out`, after the codes. */
enum { SCALES = PANEL, OFFSETS = SCALES + 16, UNITS = OFFSETS + 16, COST = UNITS + 2, RESULTS };
enum levels { EVEN, CURVED, EXACT };

typedef struct {
    int32_t levels, group, low, high, has_offset, least_scale, most_scale, scale_kind;
    float step_unit, offset_unit;
} Rounding;

typedef struct {
    Rounding rounding;
    size_t trial_count, tiles, earlier; /* panels before this one */
    const byte *trials, *values, *factor, *weights;
    byte *errors, *out;
} Panel;

/* Whether the buffers, in the order of Panel's fields, fit each other. */
bool read_panel(Panel *panel, const void *const buffers[7], const size_t sizes[7]);
void round_panel(const Panel *panel);
void round_panel_avx2(const Panel *panel);
void round_panel_avx512(const Panel *panel);

#endif
