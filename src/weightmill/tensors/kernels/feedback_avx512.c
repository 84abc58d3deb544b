#ifdef __x86_64__
#define LANES 16
#include "feedback_lanes.h"

TARGET void round_panel_avx512(const Panel *panel) { round_strands(panel); }
#endif
