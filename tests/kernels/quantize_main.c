/* The block encoders without Python, so that a test can run them on an emulated processor.
 * Reads jobs until the input ends: seven int64, the values, the importance and the grid.
 * Writes a byte for each job's `enum fault`, and then its blocks. */
#include <stdio.h>
#include <stdlib.h>

#include "quants.h"

static byte *read_bytes(size_t count) {
    byte *data = count ? malloc(count) : NULL;
    if (count && fread(data, 1, count, stdin) != count) exit(1);
    return data;
}

int main(void) {
    struct { int64_t encoding, kind, rows, columns, importance_bytes, out_bytes, grid_bytes; } job;
    while (fread(&job, sizeof job, 1, stdin)) {
        byte *values = read_bytes(job.rows * job.columns * width_of(job.kind));
        byte *importance = read_bytes(job.importance_bytes), *out = malloc(job.out_bytes);
        byte *tables = read_bytes(job.grid_bytes);
        Grid grid = grid_in(tables, job.grid_bytes);
        putchar(quantize((Matrix){job.encoding, job.kind, job.rows, job.columns, values, importance, out, grid}));
        fwrite(out, 1, job.out_bytes, stdout);
        free(values), free(importance), free(out), free(tables);
    }
    return 0;
}
