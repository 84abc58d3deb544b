#include "avx2.h"

/* `a` comes in panels of this many columns, each contiguous: its rows are often a power of two
 * apart, and would evict each other from the cache. */
#define PANEL 16
/* Eight independent sums fill the pipeline, while each still runs over the rank in order. */
#define ROWS 4
#define STRIP (16 * PANEL)

typedef float strip[ROWS][STRIP];

/* Defines a function that multiplies rows of `b` by the panels of `width` columns. */
#define DEFINE_PRODUCT(name, vector)                                                           \
    static void name(const byte *b[ROWS], const byte *panels, size_t rank, size_t width,       \
                     strip out) {                                                              \
        const size_t lanes = sizeof(vector) / 4;                                               \
        for (size_t left = 0; left < width; left += 2 * lanes) {                               \
            const byte *a = panels + 4 * (left / PANEL * PANEL * rank + left % PANEL);         \
            vector sums[ROWS][2], value;                                                       \
            for (size_t i = 0; i < ROWS; i++) sums[i][0] = sums[i][1] = (vector){0};           \
            for (size_t k = 0; k < rank; k++) {                                                \
                for (size_t j = 0; j < 2; j++) {                                               \
                    memcpy(&value, a + 4 * (k * PANEL + j * lanes), sizeof value);             \
                    for (size_t i = 0; i < ROWS; i++) sums[i][j] += load(F32, b[i], k) * value; \
                }                                                                              \
            }                                                                                  \
            for (size_t i = 0; i < 2 * ROWS; i++) {                                            \
                value = sums[i / 2][i % 2];                                                    \
                memcpy(&out[i / 2][left + i % 2 * lanes], &value, sizeof value);               \
            }                                                                                  \
        }                                                                                      \
    }

typedef float four __attribute__((vector_size(16)));
DEFINE_PRODUCT(by_fours, four)

INLINE void add(enum kind kind, const byte *restrict base, const float *restrict sums, float scale,
                byte *restrict out, size_t count) {
    for (size_t i = 0; i < count; i++) store(F32, out, i, load(kind, base, i) + scale * sums[i]);
}

#define DEFINE_SUM(name)                                                                    \
    static void name(enum kind kind, const byte *base, const float *sums, float scale,      \
                     byte *out, size_t count) {                                             \
        FOR_KIND(kind, add, base, sums, scale, out, count);                                 \
    }

DEFINE_SUM(add_fours)

#ifdef AVX2
AVX2 DEFINE_SUM(add_eights)
typedef float eight __attribute__((vector_size(32)));
AVX2 DEFINE_PRODUCT(by_eights, eight)
#endif

void add_low_rank(enum kind kind, const byte *base, const byte *b, const byte *panels, byte *out,
                  size_t rows, size_t columns, size_t rank, float scale) {
    void (*product)(const byte *[ROWS], const byte *, size_t, size_t, strip) = by_fours;
    void (*sum)(enum kind, const byte *, const float *, float, byte *, size_t) = add_fours;
#ifdef AVX2
    if (use_avx2) product = by_eights, sum = add_eights;
#endif
    _Alignas(64) strip sums;
    for (size_t top = 0; top < rows; top += ROWS) {
        const byte *factors[ROWS]; /* Past the end, the last row is multiplied again. */
        for (size_t i = 0; i < ROWS; i++) factors[i] = b + 4 * rank * smaller(top + i, rows - 1);
        for (size_t left = 0; left < columns; left += STRIP) {
            size_t width = smaller(STRIP, columns - left);
            product(factors, panels + 4 * left * rank, rank, width, sums);
            for (size_t i = 0; i < smaller(ROWS, rows - top); i++) {
                size_t at = (top + i) * columns + left;
                sum(kind, base + at * width_of(kind), sums[i], scale, out + 4 * at, width);
            }
        }
    }
}
