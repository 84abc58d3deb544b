#include "avx2.h"

/* The rows of weight matrices are often a power of two apart, and so compete for a few sets of the
 * cache. Each tile is first copied to where its rows are adjacent. */
#define TILE_ROWS 128
#define TILE_BYTES 128

typedef byte tile[TILE_ROWS][TILE_BYTES];

/* Moves the tile's rows from `top` and its columns from `left`. `stride` is that of `out`. */
INLINE void portable(size_t size, tile from, byte *restrict out, size_t stride, size_t top,
                     size_t rows, size_t left, size_t columns) {
    for (size_t column = left; column < columns; column++)
        for (size_t row = top; row < rows; row++)
            memcpy(out + column * stride + row * size, &from[row][column * size], size);
}

#ifdef AVX2
AVX2 INLINE __m256i interleave(size_t size, bool high, __m256i a, __m256i b) {
    if (size == 1) return high ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
    if (size == 2) return high ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
    return high ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
}

/* Each half of n vectors holds an n by n square, which log2(n) perfect shuffles transpose. */
AVX2 INLINE void wide(size_t size, tile from, byte *out, size_t stride, size_t rows, size_t columns) {
    const size_t n = 16 / size;
    for (size_t column = 0; column < columns; column += n) {
        for (size_t row = 0; row < rows; row += 2 * n) {
            __m256i lines[16], next[16];
            for (size_t i = 0; i < n; i++)
                lines[i] = _mm256_set_m128i(load16(&from[row + n + i][column * size]),
                                            load16(&from[row + i][column * size]));
#pragma GCC unroll 4
            for (size_t round = 1; round < n; round *= 2) {
                for (size_t i = 0; i < n; i++)
                    next[i] = interleave(size, i % 2, lines[i / 2], lines[i / 2 + n / 2]);
                for (size_t i = 0; i < n; i++) lines[i] = next[i];
            }
            for (size_t i = 0; i < n; i++) store32(out + (column + i) * stride + row * size, lines[i]);
        }
    }
}

AVX2 static void tile_avx2(size_t size, tile from, byte *out, size_t stride, size_t rows,
                           size_t columns) {
    if (size == 1) wide(1, from, out, stride, rows, columns);
    if (size == 2) wide(2, from, out, stride, rows, columns);
    if (size == 4) wide(4, from, out, stride, rows, columns);
}
#endif

INLINE void by_tiles(size_t size, const byte *matrix, byte *out, size_t rows, size_t columns) {
    _Alignas(64) tile staged;
    const size_t across = TILE_BYTES / size, stride = rows * size;
    for (size_t top = 0; top < rows; top += TILE_ROWS) {
        for (size_t left = 0; left < columns; left += across) {
            size_t height = smaller(TILE_ROWS, rows - top), width = smaller(across, columns - left);
            for (size_t row = 0; row < height; row++) {
                const byte *line = matrix + ((top + row) * columns + left) * size;
                /* The processor cannot follow this many streams by itself. */
                if (left + 3 * across <= columns) {
                    __builtin_prefetch(line + 2 * TILE_BYTES, 0, 2);
                    __builtin_prefetch(line + 2 * TILE_BYTES + 64, 0, 2);
                }
                if (width == across)
                    memcpy(staged[row], line, TILE_BYTES);
                else
                    memcpy(staged[row], line, width * size);
            }
            byte *corner = out + left * stride + top * size;
            size_t rows_done = 0, columns_done = 0;
#ifdef AVX2
            if (use_avx2) {
                rows_done = height - height % (32 / size);
                columns_done = width - width % (16 / size);
                tile_avx2(size, staged, corner, stride, rows_done, columns_done);
            }
#endif
            portable(size, staged, corner, stride, rows_done, height, 0, columns_done);
            portable(size, staged, corner, stride, 0, height, columns_done, width);
        }
    }
}

void transpose(const byte *matrix, byte *out, size_t rows, size_t columns, size_t size) {
    if (size == 1) by_tiles(1, matrix, out, rows, columns);
    if (size == 2) by_tiles(2, matrix, out, rows, columns);
    if (size == 4) by_tiles(4, matrix, out, rows, columns);
}
