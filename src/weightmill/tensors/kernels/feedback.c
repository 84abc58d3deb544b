#define LANES 4
#include "feedback_lanes.h"

bool read_panel(Panel *panel, const void *const buffers[7], const size_t sizes[7]) {
    size_t trial = 3 * 4, column = 4 * TILE_ROWS, square = 2 * PANEL * PANEL;
    if (sizes[0] != sizeof(Rounding) || sizes[2] == 0 || sizes[3] == 0) return false;
    *panel = (Panel){
        .trial_count = sizes[1] / trial,
        .tiles = sizes[2] / (PANEL * column),
        .earlier = sizes[3] / square - 1,
        .trials = buffers[1],
        .values = buffers[2],
        .factor = buffers[3],
        .weights = buffers[4],
        .errors = (byte *)buffers[5],
        .out = (byte *)buffers[6],
    };
    memcpy(&panel->rounding, buffers[0], sizeof(Rounding));
    int group = panel->rounding.group;
    return (group == 16 || group == 32 || group == 64 || group == LARGEST_GROUP) &&
           sizes[1] % (trial * TRIALS_AT_ONCE) == 0 && sizes[2] % (PANEL * column) == 0 &&
           sizes[3] % square == 0 && sizes[4] == 4 * PANEL && sizes[5] % sizes[2] == 0 &&
           sizes[5] / sizes[2] == panel->earlier + 1 && sizes[6] == panel->tiles * RESULTS * column;
}

void round_panel(const Panel *panel) {
#ifdef __x86_64__
    if (use_avx512 || use_avx2) {
        (use_avx512 ? round_panel_avx512 : round_panel_avx2)(panel);
        return;
    }
#endif
    round_strands(panel);
}
