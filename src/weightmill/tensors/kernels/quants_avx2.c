#ifdef __x86_64__
#define LANES 8
#include "tiles.h"

TARGET enum fault quantize_avx2(Matrix matrix) { return quantize_tiles(matrix); }
#endif
