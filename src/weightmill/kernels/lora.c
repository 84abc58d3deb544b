#include "avx2.h"

/* Eight independent sums fill the pipeline, while each still runs over the rank in order. */
#define ROWS 4

struct job {
    const byte *base, *b, *a;
    byte *out;
    size_t rows, columns, rank;
    float scale;
};

/* Defines a function that merges as many columns from `left` on as fill pairs of `vector`, and
 * returns the first column that it left. */
#define DEFINE_COLUMNS(name, vector)                                                            \
    static size_t name(struct job job, size_t left) {                                           \
        const size_t lanes = sizeof(vector) / 4;                                                \
        const size_t right = job.columns - (job.columns - left) % (2 * lanes);                  \
        for (size_t top = 0; top < job.rows; top += ROWS) {                                     \
            size_t row[ROWS]; /* Past the end, the last row is done again. */                   \
            for (size_t i = 0; i < ROWS; i++) row[i] = smaller(top + i, job.rows - 1);          \
            for (size_t column = left; column < right; column += 2 * lanes) {                   \
                vector sums[ROWS][2], value;                                                    \
                for (size_t i = 0; i < ROWS; i++) sums[i][0] = sums[i][1] = (vector){0};        \
                for (size_t k = 0; k < job.rank; k++) {                                         \
                    for (size_t j = 0; j < 2; j++) {                                            \
                        size_t at = k * job.columns + column + j * lanes;                       \
                        memcpy(&value, job.a + 4 * at, sizeof value);                           \
                        for (size_t i = 0; i < ROWS; i++)                                       \
                            sums[i][j] += load(F32, job.b, row[i] * job.rank + k) * value;      \
                    }                                                                           \
                }                                                                               \
                for (size_t i = 0; i < ROWS; i++) {                                             \
                    for (size_t j = 0; j < 2; j++) {                                            \
                        size_t at = row[i] * job.columns + column + j * lanes;                  \
                        memcpy(&value, job.base + 4 * at, sizeof value);                        \
                        value += job.scale * sums[i][j];                                        \
                        memcpy(job.out + 4 * at, &value, sizeof value);                         \
                    }                                                                           \
                }                                                                               \
            }                                                                                   \
        }                                                                                       \
        return right;                                                                           \
    }

typedef float four __attribute__((vector_size(16)));
DEFINE_COLUMNS(by_fours, four)

#ifdef AVX2
typedef float eight __attribute__((vector_size(32)));
AVX2 DEFINE_COLUMNS(by_eights, eight)
#endif

void add_low_rank(const byte *base, const byte *b, const byte *a, byte *out, size_t rows,
                  size_t columns, size_t rank, float scale) {
    struct job job = {base, b, a, out, rows, columns, rank, scale};
    size_t done = 0;
#ifdef AVX2
    if (use_avx2) done = by_eights(job, done);
#endif
    done = by_fours(job, done);
    for (size_t row = 0; row < rows; row++) {
        for (size_t column = done; column < columns; column++) {
            float sum = 0;
            for (size_t k = 0; k < rank; k++)
                sum += load(F32, b, row * rank + k) * load(F32, a, k * columns + column);
            size_t at = row * columns + column;
            store(F32, out, at, load(F32, base, at) + scale * sum);
        }
    }
}
