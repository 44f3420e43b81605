/* The module, and the parts of an index as Python holds them. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "binding.h"

Path paths[MAX_PATHS];
CosinePath cosine_paths[MAX_COSINE_PATHS];
size_t path_count, cosine_path_count;

/* What a capsule holds. It keeps its file's memory alive, and is named after its kind. */
typedef struct {
    union {
        RowKeys keys;
        CodeBlocks codes;
        FeatureMap features;
        Function function;
        Sketches sketches;
        LabelSets sets;
    } as;
    Py_buffer file;
} Part;

static void free_part(PyObject *capsule) {
    Part *part = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule));
    PyBuffer_Release(&part->file);
    free(part);
}

/* Gives the kind as a string that outlives the call, or NULL if the file is not a sound one of that kind. */
static const char *read_part(const char *kind, Part *part) {
    ArrayFile file = open_array_file(part->file.buf, (size_t)part->file.len);
#define READ(name, reader, field) \
    if (!strcmp(kind, name)) return reader(&file, &part->as.field) ? name : NULL
    READ("keys", read_row_keys, keys);
    READ("codes", read_code_blocks, codes);
    READ("feature map", read_feature_map, features);
    READ("function", read_function, function);
    READ("sketches", read_sketches, sketches);
    READ("label sets", read_label_sets, sets);
    return NULL;
}

static PyObject *py_read(PyObject *module, PyObject *args) {
    (void)module;
    const char *kind, *name;
    Part *part = calloc(1, sizeof *part);
    if (!part) return PyErr_NoMemory();
    PyObject *capsule = NULL;
    if (PyArg_ParseTuple(args, "sy*", &kind, &part->file)) {
        capsule = (name = read_part(kind, part))
                      ? PyCapsule_New(part, name, free_part)
                      : PyErr_Format(PyExc_ValueError, "the arrays of its %s do not fit", kind);
        if (!capsule) PyBuffer_Release(&part->file);
    }
    if (!capsule) free(part);
    return capsule;
}

const void *part_of(PyObject *capsule, const char *kind) {
    return capsule ? PyCapsule_GetPointer(capsule, kind) : NULL;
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
    {"read", py_read, METH_VARARGS, NULL},
    {"weigh", py_weigh, METH_VARARGS, NULL},
    {"nearest", py_nearest, METH_VARARGS, NULL},
    {"locate", py_locate, METH_VARARGS, NULL},
    {"assign", py_assign, METH_VARARGS, NULL},
    {"split", py_split, METH_VARARGS, NULL},
    {"nearest_by_cosine", py_nearest_by_cosine, METH_VARARGS, NULL},
    {"class_outputs", py_class_outputs, METH_VARARGS, NULL},
    {"model_classes", py_model_classes, METH_VARARGS, NULL},
    {"blend_penalties", py_blend_penalties, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    path_count = usable_paths(paths);
    cosine_path_count = usable_cosine_paths(cosine_paths);
    return PyModule_Create(&definition);
}
