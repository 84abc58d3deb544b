/* weightmill.tensors.kernels._native. Each binding checks that its buffers have the sizes that the kernel
 * will touch, runs it without the GIL, and returns an `enum fault`. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "avx2.h"
#include "feedback.h"
#include "quants.h"

#ifdef AVX2
#include <cpuid.h>
#endif

enum fault cast(enum kind from, enum kind to, const byte *values, byte *out, size_t count);
void transpose(const byte *matrix, byte *out, size_t rows, size_t columns, size_t size);
enum fault quantize_q8(enum kind kind, const byte *values, byte *out, size_t count);
void dequantize_q8(const byte *data, byte *out, size_t count);
enum fault quantize_ggml(enum kind kind, int bits, const byte *values, byte *out, size_t blocks);
void widen_fp8(int type, const byte *codes, const byte *scales, byte *out, size_t rows,
               size_t columns, size_t block_rows, size_t block_columns);
enum fault quantize_affine(enum kind kind, const byte *values, byte *weight, byte *scales, byte *biases,
                           size_t groups, int bits, size_t group);
void add_low_rank(enum kind kind, const byte *base, const byte *b, const byte *panels, byte *out,
                  size_t rows, size_t columns, size_t rank, float scale);
enum fault group_peaks(enum kind kind, const byte *values, byte *out, size_t rows, size_t columns,
                       size_t group);
int compressed_codes(enum kind kind, int format, const byte *values, const byte *steps, byte *out,
                     size_t rows, size_t columns, size_t group);
size_t read_columns(int descriptor, byte *out, size_t rows, size_t width, int64_t offset,
                    int64_t stride);

bool use_avx2, use_avx512;

#define MISFIT (-1)
#define RUN_IF(fits, statement)            \
    int fault = MISFIT;                    \
    if (fits) {                            \
        fault = FINE;                      \
        Py_BEGIN_ALLOW_THREADS statement;  \
        Py_END_ALLOW_THREADS               \
    }

static PyObject *finish(int fault, Py_buffer *buffers, int count) {
    while (count--) PyBuffer_Release(&buffers[count]);
    if (fault != MISFIT) return PyLong_FromLong(fault);
    PyErr_SetString(PyExc_ValueError, "the kernel's arguments do not fit its buffers");
    return NULL;
}

static bool holds(Py_buffer buffer, Py_ssize_t rows, Py_ssize_t columns, size_t size) {
    Py_ssize_t count, bytes;
    return rows >= 0 && columns >= 0 && !__builtin_mul_overflow(rows, columns, &count) &&
           !__builtin_mul_overflow(count, size, &bytes) && bytes == buffer.len;
}

static bool is_kind(int kind) { return kind >= F32 && kind <= BF16; }
static Py_ssize_t count_of(Py_buffer buffer, int kind) { return buffer.len / width_of(kind); }
static Py_ssize_t blocks_of(Py_ssize_t count, Py_ssize_t block) { return count / block + !!(count % block); }
static Py_ssize_t q8_bytes(Py_ssize_t count) { return count + 2 * blocks_of(count, 32); }

static PyObject *py_cast(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    int from, to;
    if (!PyArg_ParseTuple(args, "y*iw*i", &b[0], &from, &b[1], &to)) return NULL;
    Py_ssize_t count = count_of(b[0], from);
    RUN_IF(is_kind(from) && is_kind(to) && holds(b[1], from != to, count, width_of(to)),
           fault = cast(from, to, b[0].buf, b[1].buf, count));
    return finish(fault, b, 2);
}

static PyObject *py_transpose(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    Py_ssize_t rows, columns, size;
    if (!PyArg_ParseTuple(args, "y*w*nnn", &b[0], &b[1], &rows, &columns, &size)) return NULL;
    RUN_IF((size == 1 || size == 2 || size == 4) && holds(b[0], rows, columns, size) &&
               b[1].len == b[0].len,
           transpose(b[0].buf, b[1].buf, rows, columns, size));
    return finish(fault, b, 2);
}

static PyObject *py_quantize_q8(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    int kind;
    if (!PyArg_ParseTuple(args, "y*iw*", &b[0], &kind, &b[1])) return NULL;
    Py_ssize_t count = count_of(b[0], kind);
    RUN_IF(is_kind(kind) && b[1].len == q8_bytes(count),
           fault = quantize_q8(kind, b[0].buf, b[1].buf, count));
    return finish(fault, b, 2);
}

static PyObject *py_dequantize_q8(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    if (!PyArg_ParseTuple(args, "y*w*", &b[0], &b[1])) return NULL;
    Py_ssize_t count = count_of(b[1], F32);
    RUN_IF(b[0].len == q8_bytes(count), dequantize_q8(b[0].buf, b[1].buf, count));
    return finish(fault, b, 2);
}

static PyObject *py_quantize_ggml(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    int kind, bits;
    if (!PyArg_ParseTuple(args, "y*iw*i", &b[0], &kind, &b[1], &bits)) return NULL;
    Py_ssize_t blocks = count_of(b[0], kind) / 32;
    RUN_IF(is_kind(kind) && (bits == 4 || bits == 8) && holds(b[0], blocks, 32, width_of(kind)) &&
               holds(b[1], blocks, 2 + 4 * bits, 1),
           fault = quantize_ggml(kind, bits, b[0].buf, b[1].buf, blocks));
    return finish(fault, b, 2);
}

static PyObject *py_quantize(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    int kind, encoding;
    Py_ssize_t rows, columns;
    if (!PyArg_ParseTuple(args, "y*iy*w*inny*", &b[0], &kind, &b[1], &b[2], &encoding, &rows, &columns, &b[3]))
        return NULL;
    Block block = block_of(encoding);
    Matrix matrix = {encoding, kind, rows, columns, b[0].buf, b[1].len ? b[1].buf : NULL, b[2].buf,
                     grid_in(b[3].buf, b[3].len)};
    RUN_IF(is_kind(kind) && block.values && columns > 0 && columns % block.values == 0 &&
               holds(b[0], rows, columns, width_of(kind)) && holds(b[1], b[1].len > 0, columns, 4) &&
               holds(b[2], rows, columns / block.values, block.bytes) && (matrix.grid.spans || !block.has_grid),
           fault = quantize(matrix));
    return finish(fault, b, 4);
}

static PyObject *py_round_panel(PyObject *self, PyObject *args) {
    Py_buffer b[7];
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*w*", &b[0], &b[1], &b[2], &b[3], &b[4], &b[5], &b[6])) return NULL;
    const void *buffers[7];
    size_t sizes[7];
    for (int i = 0; i < 7; i++) buffers[i] = b[i].buf, sizes[i] = b[i].len;
    Panel panel;
    RUN_IF(read_panel(&panel, buffers, sizes), round_panel(&panel));
    return finish(fault, b, 7);
}

static PyObject *py_widen_fp8(PyObject *self, PyObject *args) {
    Py_buffer b[3];
    int type;
    Py_ssize_t rows, columns, high, wide;
    if (!PyArg_ParseTuple(args, "y*iy*w*nnnn", &b[0], &type, &b[1], &b[2], &rows, &columns, &high, &wide))
        return NULL;
    RUN_IF(type >= 0 && type < 3 && high > 0 && wide > 0 && holds(b[0], rows, columns, 1) &&
               holds(b[1], blocks_of(rows, high), blocks_of(columns, wide), 4) &&
               holds(b[2], rows, columns, 2),
           widen_fp8(type, b[0].buf, b[1].buf, b[2].buf, rows, columns, high, wide));
    return finish(fault, b, 3);
}

static PyObject *py_quantize_affine(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    int bits, group, kind = BF16;
    if (!PyArg_ParseTuple(args, "y*w*w*w*ii|i", &b[0], &b[1], &b[2], &b[3], &bits, &group, &kind))
        return NULL;
    Py_ssize_t groups = count_of(b[2], kind);
    RUN_IF(is_kind(kind) && bits >= 2 && bits <= 8 && bits != 7 &&
               (group == 32 || group == 64 || group == 128) &&
               holds(b[0], groups, group, width_of(kind)) && holds(b[1], groups, group / 8, bits) &&
               b[3].len == b[2].len,
           fault = quantize_affine(kind, b[0].buf, b[1].buf, b[2].buf, b[3].buf, groups, bits, group));
    return finish(fault, b, 4);
}

static PyObject *py_group_peaks(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    Py_ssize_t rows, columns, group;
    int kind;
    if (!PyArg_ParseTuple(args, "y*iw*nnn", &b[0], &kind, &b[1], &rows, &columns, &group)) return NULL;
    RUN_IF(is_kind(kind) && group > 0 && holds(b[0], rows, columns, width_of(kind)) &&
               holds(b[1], rows, blocks_of(columns, group), 4),
           fault = group_peaks(kind, b[0].buf, b[1].buf, rows, columns, group));
    return finish(fault, b, 2);
}

static PyObject *py_compressed_codes(PyObject *self, PyObject *args) {
    Py_buffer b[3];
    Py_ssize_t rows, columns, group;
    int kind, format;
    if (!PyArg_ParseTuple(args, "y*iy*w*innn", &b[0], &kind, &b[1], &b[2], &format, &rows, &columns, &group))
        return NULL;
    bool has_groups = format == 0 ? group > 0 : group == (format == 1 ? 128 : 16) && columns % group == 0;
    RUN_IF(is_kind(kind) && has_groups && format >= 0 && format < 3 &&
               holds(b[0], rows, columns, width_of(kind)) && holds(b[1], rows, blocks_of(columns, group), 4) &&
               holds(b[2], rows, format ? columns / 2 : columns, 1),
           compressed_codes(kind, format, b[0].buf, b[1].buf, b[2].buf, rows, columns, group));
    return finish(fault, b, 3);
}

static PyObject *py_add_low_rank(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    Py_ssize_t rows, columns, rank;
    int kind;
    float scale;
    if (!PyArg_ParseTuple(args, "y*iy*y*w*nnnf", &b[0], &kind, &b[1], &b[2], &b[3], &rows, &columns,
                          &rank, &scale))
        return NULL;
    RUN_IF(is_kind(kind) && holds(b[0], rows, columns, width_of(kind)) && holds(b[1], rows, rank, 4) &&
               holds(b[2], rank, blocks_of(columns, 16), 16 * 4) && holds(b[3], rows, columns, 4),
           add_low_rank(kind, b[0].buf, b[1].buf, b[2].buf, b[3].buf, rows, columns, rank, scale));
    return finish(fault, b, 4);
}

static PyObject *py_read_columns(PyObject *self, PyObject *args) {
    Py_buffer b[1];
    int descriptor;
    Py_ssize_t rows, width;
    long long offset, stride;
    size_t done = 0;
    if (!PyArg_ParseTuple(args, "iw*nnLL", &descriptor, &b[0], &rows, &width, &offset, &stride))
        return NULL;
    RUN_IF(holds(b[0], rows, width, 1),
           done = read_columns(descriptor, b[0].buf, rows, width, offset, stride));
    if (fault == MISFIT) return finish(fault, b, 1);
    PyBuffer_Release(b);
    return PyLong_FromSize_t(done);
}

static bool has_avx2(void) {
#ifdef AVX2
    /* Older versions of clang cannot name F16C to __builtin_cpu_supports. */
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#else
    return false;
#endif
}

static bool has_avx512(void) {
#ifdef AVX2
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#else
    return false;
#endif
}

static long limit_vectors(long bits) {
    use_avx2 = bits >= 256 && has_avx2();
    use_avx512 = bits >= 512 && has_avx512();
    return use_avx512 ? 512 : use_avx2 ? 256 : 128;
}

static PyObject *py_limit_vectors(PyObject *self, PyObject *args) {
    long bits;
    return PyArg_ParseTuple(args, "l", &bits) ? PyLong_FromLong(limit_vectors(bits)) : NULL;
}

static PyMethodDef methods[] = {
    {"cast", py_cast, METH_VARARGS, NULL},
    {"transpose", py_transpose, METH_VARARGS, NULL},
    {"quantize_q8", py_quantize_q8, METH_VARARGS, NULL},
    {"dequantize_q8", py_dequantize_q8, METH_VARARGS, NULL},
    {"quantize_ggml", py_quantize_ggml, METH_VARARGS, NULL},
    {"quantize", py_quantize, METH_VARARGS, NULL},
    {"round_panel", py_round_panel, METH_VARARGS, NULL},
    {"widen_fp8", py_widen_fp8, METH_VARARGS, NULL},
    {"quantize_affine", py_quantize_affine, METH_VARARGS, NULL},
    {"group_peaks", py_group_peaks, METH_VARARGS, NULL},
    {"compressed_codes", py_compressed_codes, METH_VARARGS, NULL},
    {"add_low_rank", py_add_low_rank, METH_VARARGS, NULL},
    {"read_columns", py_read_columns, METH_VARARGS, NULL},
    {"limit_vectors", py_limit_vectors, METH_VARARGS,
     "For tests and benchmarks: use vectors of at most so many bits. Returns the width now in use."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    limit_vectors(512);
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "SOURCE_DIGEST", SOURCE_DIGEST) < 0)
        Py_CLEAR(module);
    return module;
}
