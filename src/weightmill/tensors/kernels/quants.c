#define LANES 4
#include "tiles.h"

Block block_of(int encoding) {
    static const Block blocks[] = {
        [Q4_0] = {32, 18},   [Q4_1] = {32, 20},   [Q5_0] = {32, 22},    [Q5_1] = {32, 24},
        [Q2_K] = {256, 84},  [Q3_K] = {256, 110}, [Q4_K] = {256, 144},  [Q5_K] = {256, 176},
        [Q6_K] = {256, 210}, [IQ4_NL] = {32, 18}, [IQ4_XS] = {256, 136}, [MXFP4] = {32, 17},
        [TQ1_0] = {256, 54}, [TQ2_0] = {256, 66},
        [IQ1_S] = {256, 50, true},   [IQ1_M] = {256, 56, true}, [IQ2_XXS] = {256, 66, true},
        [IQ2_XS] = {256, 74, true},  [IQ2_S] = {256, 82, true}, [IQ3_XXS] = {256, 98, true},
        [IQ3_S] = {256, 110, true}};
    return blocks[encoding >= 0 && encoding <= MXFP4 ? encoding : 0];
}

Grid grid_in(const byte *data, size_t size) {
    if ((uintptr_t)data % 4 || size < 6 * POINTS) return (Grid){0};
    Grid grid = {(const void *)data, (const void *)(data + 4 * POINTS), (const void *)(data + 6 * POINTS)};
    uint32_t furthest = 0;
    EACH(point, POINTS) {
        uint32_t span = grid.spans[point], count = span & ((1 << SPAN_COUNT_BITS) - 1);
        uint32_t end = (span >> SPAN_COUNT_BITS) + (count + !count + LIST_PADDING - 1) / LIST_PADDING;
        furthest = end > furthest ? end : furthest;
    }
    return (size_t)furthest * LIST_PADDING * 2 <= size - 6 * POINTS ? grid : (Grid){0};
}

enum fault quantize(Matrix matrix) {
#ifdef __x86_64__
    if (use_avx512) return quantize_avx512(matrix);
    if (use_avx2) return quantize_avx2(matrix);
#endif
    return quantize_tiles(matrix);
}
