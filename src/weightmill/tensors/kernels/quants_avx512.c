#ifdef __x86_64__
#define LANES 16
#include "tiles.h"

TARGET enum fault quantize_avx512(Matrix matrix) { return quantize_tiles(matrix); }
#endif
