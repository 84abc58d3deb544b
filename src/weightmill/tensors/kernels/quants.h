/* What quants.c offers, and what it chooses between. */
#ifndef WEIGHTMILL_QUANTS_H
#define WEIGHTMILL_QUANTS_H

#include "kernels.h"

/* The numbers of ggml's `enum ggml_type`. */
enum encoding {
    Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q2_K = 10, Q3_K, Q4_K, Q5_K, Q6_K,
    IQ2_XXS = 16, IQ2_XS, IQ3_XXS, IQ1_S, IQ4_NL, IQ3_S, IQ2_S, IQ4_XS,
    IQ1_M = 29, TQ1_0 = 34, TQ2_0, MXFP4 = 39
};

typedef struct {
    size_t values, bytes;
    bool has_grid;
} Block;

/* The tables of grids.py. `spans` and `numbers` have an item for each of POINTS. */
#define POINTS (1 << 16)
#define LIST_PADDING 16
#define SPAN_COUNT_BITS 12
typedef struct {
    const uint32_t *spans;
    const uint16_t *numbers, *neighbours;
} Grid;

typedef struct {
    enum encoding encoding;
    enum kind kind;
    size_t rows, columns;
    const byte *values;
    const byte *importance; /* An F32 for each column, or NULL. */
    byte *out;
    Grid grid; /* If the block has one. */
} Matrix;

/* Zeros for a number that is no `enum encoding`. */
Block block_of(int encoding);
/* The tables that `data` holds, one after another. All NULL unless every span lies within them. */
Grid grid_in(const byte *data, size_t size);
enum fault quantize(Matrix matrix);
enum fault quantize_avx2(Matrix matrix);
enum fault quantize_avx512(Matrix matrix);

#endif
