/* hashdb.index._kernel: checks the buffers' sizes, releases the GIL, and calls the kernel. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { CODES, ARRIVALS, ALLOWED, BLOCK_MASKS, BLOCK_FIRSTS, GROUP_MASKS, GROUP_STARTS, ARRAYS };

static Path paths[MAX_PATHS];
static size_t path_count;

static int read_segment(PyObject *arrays, size_t words, Py_buffer views[ARRAYS], Segment *segment) {
    if (!PyArg_ParseTuple(arrays, "y*y*y*y*y*y*y*", views, views + 1, views + 2, views + 3, views + 4, views + 5,
                          views + 6))
        return 0;
    size_t blocks = (size_t)views[ALLOWED].len / 2, starts = (size_t)views[GROUP_STARTS].len / 4;
    size_t sorted = starts > 1, groups = sorted ? starts - 1 : 0;
    const size_t sizes[ARRAYS] = {
        [CODES] = words * blocks * BLOCK * 8,
        [ARRIVALS] = blocks * BLOCK * 4,
        [ALLOWED] = blocks * 2,
        [BLOCK_MASKS] = sorted * 2 * words * (blocks + BLOCK) * 8,
        [BLOCK_FIRSTS] = sorted * blocks * 4,
        [GROUP_MASKS] = sorted * 2 * words * (groups + BLOCK) * 8,
        [GROUP_STARTS] = sorted * (groups + 1) * 4,
    };
    for (int i = 0; i < ARRAYS; i++)
        if ((size_t)views[i].len != sizes[i]) {
            PyErr_SetString(PyExc_ValueError, "a segment's arrays do not fit together");
            return 0;
        }
    *segment = (Segment){words,
                         blocks,
                         groups,
                         views[CODES].buf,
                         views[ARRIVALS].buf,
                         views[ALLOWED].buf,
                         views[BLOCK_MASKS].buf,
                         views[BLOCK_FIRSTS].buf,
                         views[GROUP_MASKS].buf,
                         views[GROUP_STARTS].buf};
    return 1;
}

static PyObject *nearest(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *arrays, *found = NULL, *result = NULL;
    Py_buffer weights, limits;
    Py_ssize_t path, bits, k, part, parts;
    if (!PyArg_ParseTuple(args, "nO!y*ny*nnn", &path, &PyTuple_Type, &arrays, &weights, &bits, &limits, &k, &part,
                          &parts))
        return NULL;
    size_t count = (size_t)PyTuple_Size(arrays), queries = (size_t)limits.len / 4, blocks_read = 0;
    Py_buffer *views = calloc(count * ARRAYS + 1, sizeof *views);
    Segment *segments = calloc(count + 1, sizeof *segments);
    Best *bests = calloc(queries + 1, sizeof *bests);
    if (!views || !segments || !bests) {
        PyErr_NoMemory();
        goto done;
    }
    if ((size_t)path >= path_count || bits < 1 || bits > 64 * MAX_WORDS || k < 1 || part < 0 || part >= parts ||
        (size_t)weights.len != queries * (size_t)bits * 2) {
        PyErr_SetString(PyExc_ValueError, "an argument is out of range");
        goto done;
    }
    for (size_t s = 0; s < count; s++)
        if (!read_segment(PyTuple_GetItem(arrays, (Py_ssize_t)s), ((size_t)bits + 63) / 64, views + s * ARRAYS,
                          segments + s))
            goto done;

    Py_BEGIN_ALLOW_THREADS
    for (size_t q = 0; q < queries; q++) {
        Query query;
        int32_t limit = ((const int32_t *)limits.buf)[q];
        if (limit < 0) continue;
        prepare_query(&query, (const int16_t *)weights.buf + q * (size_t)bits, (size_t)bits);
        bests[q] = (Best){.k = (size_t)k, .worst = (uint64_t)limit << 32 | UINT32_MAX};
        for (size_t s = 0; s < count; s++)
            scan(segments + s, &query, paths + path, (size_t)part, (size_t)parts, bests + q);
    }
    Py_END_ALLOW_THREADS

    if (!(found = PyList_New((Py_ssize_t)queries))) goto done;
    for (size_t q = 0; q < queries; q++) {
        Best *best = bests + q;
        PyObject *keys = best->out_of_memory
                             ? PyErr_NoMemory()
                             : PyBytes_FromStringAndSize((char *)best->keys, (Py_ssize_t)best->count * 8);
        if (!keys) goto done;
        PyList_SetItem(found, (Py_ssize_t)q, keys);
        blocks_read += best->blocks_read;
    }
    result = Py_BuildValue("On", found, (Py_ssize_t)blocks_read);

done:
    Py_XDECREF(found);
    for (size_t q = 0; bests && q < queries; q++) free(bests[q].keys);
    for (size_t i = 0; views && i < count * ARRAYS; i++) PyBuffer_Release(views + i);
    free(bests);
    free(segments);
    free(views);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&limits);
    return result;
}

/* outputs[i] += weights[i, :lengths[i]] . inputs */
static PyObject *project(PyObject *module, PyObject *args) {
    (void)module;
    Py_buffer weights, lengths, inputs, outputs;
    Py_ssize_t path;
    if (!PyArg_ParseTuple(args, "ny*y*y*w*", &path, &weights, &lengths, &inputs, &outputs)) return NULL;
    size_t width = (size_t)inputs.len / 8, count = (size_t)outputs.len / 8;
    int fits =
        (size_t)path < path_count && (size_t)weights.len == count * width * 4 && (size_t)lengths.len == count * 4;
    for (size_t i = 0; fits && i < count; i++) {
        size_t length = ((const uint32_t *)lengths.buf)[i];
        if ((fits = length <= width))
            ((double *)outputs.buf)[i] += paths[path].dot((const float *)weights.buf + i * width, inputs.buf, length);
    }
    PyBuffer_Release(&weights);
    PyBuffer_Release(&lengths);
    PyBuffer_Release(&inputs);
    PyBuffer_Release(&outputs);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the weights do not fit the inputs and outputs");
    Py_RETURN_NONE;
}

static PyObject *assign(PyObject *module, PyObject *args) {
    (void)module;
    Py_buffer values, centres, bands, cells;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &values, &centres, &bands, &cells)) return NULL;
    size_t count = (size_t)values.len / 8, centre_count = (size_t)centres.len / 8;
    int fits = (size_t)cells.len == count * 2 && centre_count > 0 && centre_count <= UINT16_MAX / BANDS &&
               bands.len == BANDS * 8;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        assign_cells(values.buf, count, centres.buf, centre_count, bands.buf, cells.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&centres);
    PyBuffer_Release(&bands);
    PyBuffer_Release(&cells);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the cells do not fit the values and centres");
    Py_RETURN_NONE;
}

static PyObject *split(PyObject *module, PyObject *args) {
    (void)module;
    Py_buffer codes, order, sizes;
    Py_ssize_t fill;
    if (!PyArg_ParseTuple(args, "y*nw*w*", &codes, &fill, &order, &sizes)) return NULL;
    size_t count = (size_t)order.len / 4, words = count ? (size_t)codes.len / 8 / count : 0, groups = 0;
    int fits = words > 0 && words <= MAX_WORDS && fill > 0 && fill <= BLOCK && sizes.len >= order.len;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        groups = split_into_groups(codes.buf, words, count, (size_t)fill, order.buf, sizes.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&codes);
    PyBuffer_Release(&order);
    PyBuffer_Release(&sizes);
    if (!fits) return PyErr_Format(PyExc_ValueError, "an argument is out of range");
    return groups ? PyLong_FromSize_t(groups) : PyErr_NoMemory();
}

static PyObject *path_names(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyList_New((Py_ssize_t)path_count);
    for (size_t i = 0; names && i < path_count; i++)
        PyList_SetItem(names, (Py_ssize_t)i, PyUnicode_FromString(paths[i].name));
    return names;
}

static PyMethodDef methods[] = {
    {"nearest", nearest, METH_VARARGS, NULL}, {"project", project, METH_VARARGS, NULL},
    {"assign", assign, METH_VARARGS, NULL},   {"split", split, METH_VARARGS, NULL},
    {"paths", path_names, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    path_count = usable_paths(paths);
    return PyModule_Create(&definition);
}
