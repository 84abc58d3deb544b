#ifdef __x86_64__
#define LANES 8
#include "feedback_lanes.h"

TARGET void round_panel_avx2(const Panel *panel) { round_strands(panel); }
#endif
