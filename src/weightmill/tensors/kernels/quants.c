#define LANES 4
#include "tiles.h"

Block block_of(int encoding) {
    static const Block blocks[] = {
        [Q4_0] = {32, 18},   [Q4_1] = {32, 20},   [Q5_0] = {32, 22},    [Q5_1] = {32, 24},
        [Q2_K] = {256, 84},  [Q3_K] = {256, 110}, [Q4_K] = {256, 144},  [Q5_K] = {256, 176},
        [Q6_K] = {256, 210}, [IQ4_NL] = {32, 18}, [IQ4_XS] = {256, 136}};
    return blocks[encoding >= 0 && encoding <= IQ4_XS ? encoding : 0];
}

enum fault quantize(Matrix matrix) {
#ifdef __x86_64__
    if (use_avx512) return quantize_avx512(matrix);
    if (use_avx2) return quantize_avx2(matrix);
#endif
    return quantize_tiles(matrix);
}
