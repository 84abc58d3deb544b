/* Takes a matrix through the encoders, a tile at a time. Lane k of a tile has the k-th SPAN of its
 * values, whatever rows they lie in. */
#ifndef WEIGHTMILL_TILES_H
#define WEIGHTMILL_TILES_H

#include "grid_encoders.h"

#define PIECE 32  /* Every row is whole pieces. */
#define BAND 256  /* So many rows are whole tiles. */
#define BEYOND_ALL 0x4e000000 /* 2^29 */

/* Reads a piece into each lane, and returns the largest magnitudes. */
LANEWISE Ints gather_kind(enum kind kind, const byte *const starts[LANES], Floats *restrict x) {
    int parts = kind == F32 ? 1 : 2;
    Ints peaks = {0};
    for (size_t offset = 0; offset < PIECE * width_of(kind); offset += sizeof(Words)) {
        Words square[LANES];
        UNROLLED EACH(lane, LANES) memcpy(&square[lane], starts[lane] + offset, sizeof(Words));
        transpose_lanes(square);
        UNROLLED EACH(i, LANES) UNROLLED EACH(part, parts) {
            Words word = square[i];
            Floats value = kind == F32   ? (Floats)word
                           : kind == F16 ? from_halves(word >> 16 * part)
                                         : (Floats)(part ? word & 0xffff0000 : word << 16);
            peaks = greater_ints(peaks, (Ints)absolute(value));
            *x++ = value;
        }
    }
    return peaks;
}

SHARED Ints gather(enum kind kind, const byte *const starts[LANES], Floats *x) {
    return FOR_KIND(kind, gather_kind, starts, x);
}

/* Each row's mean square. Here a lane has a row. */
SHARED void measure_rows(const Matrix *matrix, float variances[BAND]) {
    size_t width = width_of(matrix->kind);
    for (size_t first = 0; first < matrix->rows; first += LANES) {
        const byte *starts[LANES];
        Floats sum = ZEROS, x[PIECE];
        EACH(lane, LANES)
            starts[lane] = matrix->values + smaller(first + lane, matrix->rows - 1) * matrix->columns * width;
        for (size_t column = 0; column < matrix->columns; column += PIECE) {
            gather(matrix->kind, starts, x);
            sum = sum_of_squares(sum, x, PIECE);
            EACH(lane, LANES) starts[lane] += PIECE * width;
        }
        sum /= (float)matrix->columns;
        memcpy(variances + first, &sum, sizeof sum);
    }
}

/* Past the end of the matrix, a tile has zeros. */
LANEWISE Ints load_values(const Matrix *matrix, size_t start, Tile *tile) {
    static const byte nothing[PIECE * 4];
    size_t count = matrix->rows * matrix->columns, width = width_of(matrix->kind);
    Ints peaks = {0};
    for (int piece = 0; piece < SPAN; piece += PIECE) {
        const byte *starts[LANES];
        EACH(lane, LANES) {
            size_t at = start + (size_t)(lane * SPAN + piece);
            starts[lane] = at < count ? matrix->values + at * width : nothing;
        }
        peaks = greater_ints(peaks, gather(matrix->kind, starts, tile->x + piece));
    }
    return peaks;
}

/* `variances` may be NULL. */
LANEWISE void load_importance(const Matrix *matrix, size_t start, const float *variances, Tile *tile) {
    const byte *starts[SPAN / PIECE][LANES];
    size_t row = start / matrix->columns, column = start % matrix->columns;
    EACH(lane, LANES) EACH(piece, SPAN / PIECE) {
        starts[piece][lane] = matrix->importance + 4 * column;
        if (variances) tile->row_variances[piece][lane] = row < matrix->rows ? variances[row] : 0;
        column += PIECE;
        if (column == matrix->columns) column = 0, row++;
    }
    EACH(piece, SPAN / PIECE) gather(F32, starts[piece], tile->w + piece * PIECE);
}

/* Writes each lane's bytes after those of the lane before, and no more than `room` in all. */
LANEWISE size_t scatter(const Tile *tile, byte *out, size_t room) {
    size_t length = (size_t)(tile->end - tile->bytes);
    Words lanes[LANES][SPAN / sizeof(Words)];
    for (size_t part = 0; part * sizeof(Words) < length; part++) {
        Words square[LANES];
        UNROLLED EACH(i, LANES) {
            const Words *four = (const Words *)tile->bytes + part * sizeof(Words) + 4 * i;
            square[i] = (four[0] & 0xff) | (four[1] & 0xff) << 8 | (four[2] & 0xff) << 16 | four[3] << 24;
        }
        transpose_lanes(square);
        UNROLLED EACH(lane, LANES) lanes[lane][part] = square[lane];
    }
    size_t written = 0;
    EACH(lane, LANES) {
        size_t count = smaller(length, room - written);
        memcpy(out + written, lanes[lane], count);
        written += count;
    }
    return written;
}

LANEWISE enum fault quantize_tiles(Matrix matrix) {
    Block block = block_of(matrix.encoding);
    bool by_row = matrix.importance && matrix.encoding <= Q5_1;
    Tile tile = {.weighted = matrix.importance != NULL};
    Ints peaks = {0};
    for (size_t left = matrix.rows; left; left -= matrix.rows) {
        matrix.rows = smaller(left, BAND);
        size_t count = matrix.rows * matrix.columns, room = count / block.values * block.bytes;
        float variances[BAND];
        if (by_row) measure_rows(&matrix, variances);
        for (size_t start = 0; start < count; start += LANES * SPAN) {
            peaks = greater_ints(peaks, load_values(&matrix, start, &tile));
            /* The encoders never see NaN, nor what would not fit an integer. */
            if (any(peaks >= BEYOND_ALL)) continue;
            if (tile.weighted) load_importance(&matrix, start, by_row ? variances : NULL, &tile);
            if (block.has_grid)
                encode_on_grid(&tile, matrix.encoding, &matrix.grid);
            else
                encode(&tile, matrix.encoding);
            size_t written = scatter(&tile, matrix.out, room);
            matrix.out += written, room -= written;
        }
        matrix.values += count * width_of(matrix.kind);
    }
    if (any(peaks >= INFINITE)) return NOT_FINITE;
    return any(tile.overflowed | (peaks >= BEYOND_ALL)) ? TOO_LARGE : FINE;
}

#endif
