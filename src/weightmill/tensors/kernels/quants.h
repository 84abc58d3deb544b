/* What quants.c offers, and what it chooses between. */
#ifndef WEIGHTMILL_QUANTS_H
#define WEIGHTMILL_QUANTS_H

#include "kernels.h"

/* The numbers of ggml's `enum ggml_type`. */
enum encoding { Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q2_K = 10, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL = 20, IQ4_XS = 23 };

typedef struct {
    size_t values, bytes;
} Block;

typedef struct {
    enum encoding encoding;
    enum kind kind;
    size_t rows, columns;
    const byte *values;
    const byte *importance; /* An F32 for each column, or NULL. */
    byte *out;
} Matrix;

/* Zeros for a number that is no `enum encoding`. */
Block block_of(int encoding);
enum fault quantize(Matrix matrix);
enum fault quantize_avx2(Matrix matrix);
enum fault quantize_avx512(Matrix matrix);

#endif
