#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "kernels.h"

/* Returns how many rows were read whole. It stops at any fault, for the caller to meet again. */
size_t read_columns(int descriptor, byte *out, size_t rows, size_t width, int64_t offset,
                    int64_t stride) {
    size_t row = 0;
    while (row < rows &&
           pread(descriptor, out + row * width, width, offset + (int64_t)row * stride) == (ssize_t)width)
        row++;
    return row;
}
