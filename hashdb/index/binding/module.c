/* The module, and the parts of an index as Python holds them. */
#include <stdarg.h>
#include <stdlib.h>

#include "binding.h"

Path paths[MAX_PATHS];
CosinePath cosine_paths[MAX_COSINE_PATHS];
size_t path_count, cosine_path_count;

static PyObject *damaged_error;

/* What a capsule holds. It keeps its file's memory alive. */
typedef struct {
    Kind kind;
    union {
        RowKeys keys;
        CodeBlocks codes;
        FeatureMap features;
        Function function;
        Sketches sketches;
        LabelSets sets;
    } as;
    ArrayFile file;
    Py_buffer memory;
} Part;

static void close_part(Part *part) {
    close_array_file(&part->file);
    PyBuffer_Release(&part->memory);
    free(part);
}

static void free_capsule(PyObject *capsule) { close_part(PyCapsule_GetPointer(capsule, "part")); }

bool still_sound(ArrayFile *file) {
    if (is_sound(file)) return true;
    PyErr_SetString(damaged_error, "a file does not match its checksums");
    return false;
}

static PyObject *py_open(PyObject *module, PyObject *memory) {
    (void)module;
    Part *part = calloc(1, sizeof *part);
    if (!part) return PyErr_NoMemory();
    PyObject *capsule = NULL;
    if (!PyObject_GetBuffer(memory, &part->memory, PyBUF_SIMPLE)) {
        if (!open_array_file(&part->file, part->memory.buf, (size_t)part->memory.len))
            PyErr_NoMemory();
        else if (still_sound(&part->file))
            capsule = PyCapsule_New(part, "part", free_capsule);
    }
    if (!capsule) close_part(part);
    return capsule;
}

static bool read_part(Part *part, Kind kind) {
    switch (kind) {
    case KEYS: return read_row_keys(&part->file, &part->as.keys);
    case CODES: return read_code_blocks(&part->file, &part->as.codes);
    case FEATURE_MAP: return read_feature_map(&part->file, &part->as.features);
    case FUNCTION: return read_function(&part->file, &part->as.function);
    case SKETCHES: return read_sketches(&part->file, &part->as.sketches);
    default: return read_label_sets(&part->file, &part->as.sets);
    }
}

const void *part_of(PyObject *capsule, Kind kind) {
    Part *part = capsule ? PyCapsule_GetPointer(capsule, "part") : NULL;
    if (!part) return NULL;
    if (part->kind == UNREAD && read_part(part, kind)) part->kind = kind;
    if (part->kind == kind) return &part->as;
    PyErr_SetString(damaged_error, "a file's arrays do not fit together, or do not match their checksums");
    return NULL;
}

/* Checks the `size` bytes at each of the offsets. */
static PyObject *py_check(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule;
    Py_buffer offsets;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "Oy*n", &capsule, &offsets, &size)) return NULL;
    Part *part = PyCapsule_GetPointer(capsule, "part");
    size_t body = part ? part->file.pages * PAGE : 0;
    bool fits = part && (size_t)size <= body;
    for (size_t i = 0; fits && i < (size_t)offsets.len / 8; i++) {
        uint64_t offset = ((const uint64_t *)offsets.buf)[i];
        if ((fits = offset <= body - (size_t)size)) intact(&part->file, part->file.bytes + offset, (size_t)size);
    }
    return finish(fits && still_sound(&part->file) ? none() : NULL, &offsets, NULL);
}

static PyObject *py_checksums(PyObject *module, PyObject *args) {
    (void)module;
    Py_buffer pages;
    Py_ssize_t first;
    if (!PyArg_ParseTuple(args, "y*n", &pages, &first)) return NULL;
    size_t count = (size_t)pages.len / PAGE;
    PyObject *result = as_bytes(NULL, 4 * count);
    for (size_t i = 0; result && i < count; i++)
        ((uint32_t *)PyBytes_AsString(result))[i] = checksum_of((char *)pages.buf + i * PAGE, (size_t)first + i);
    return finish(result, &pages, NULL);
}

PyObject *finish(PyObject *result, ...) {
    va_list buffers;
    va_start(buffers, result);
    for (Py_buffer *buffer; (buffer = va_arg(buffers, Py_buffer *));) PyBuffer_Release(buffer);
    va_end(buffers);
    if (!result && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the arguments do not fit together");
    return result;
}

static PyObject *py_paths(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyList_New((Py_ssize_t)path_count);
    for (size_t i = 0; names && i < path_count; i++)
        PyList_SetItem(names, (Py_ssize_t)i, PyUnicode_FromString(paths[i].name));
    return names;
}

static PyMethodDef methods[] = {
    {"paths", py_paths, METH_NOARGS, NULL},
    {"open", py_open, METH_O, NULL},
    {"check", py_check, METH_VARARGS, NULL},
    {"checksums", py_checksums, METH_VARARGS, NULL},
    {"weigh", py_weigh, METH_VARARGS, NULL},
    {"nearest", py_nearest, METH_VARARGS, NULL},
    {"locate", py_locate, METH_VARARGS, NULL},
    {"find", py_find, METH_VARARGS, NULL},
    {"assign", py_assign, METH_VARARGS, NULL},
    {"split", py_split, METH_VARARGS, NULL},
    {"rotate", py_rotate, METH_VARARGS, NULL},
    {"route", py_route, METH_VARARGS, NULL},
    {"nearest_by_cosine", py_nearest_by_cosine, METH_VARARGS, NULL},
    {"nearest_by_blend", py_nearest_by_blend, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    path_count = usable_paths(paths);
    cosine_path_count = usable_cosine_paths(cosine_paths);
    PyObject *errors = PyImport_ImportModule("hashdb.errors");
    damaged_error = errors ? PyObject_GetAttrString(errors, "Damaged") : NULL;
    Py_XDECREF(errors);
    return damaged_error ? PyModule_Create(&definition) : NULL;
}
