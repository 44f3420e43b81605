/* hashdb.index._kernel: checks the buffers' sizes, releases the GIL, and calls the core. */
#ifndef HASHDB_BINDING_H
#define HASHDB_BINDING_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>

#include "../kernel/blend.h"
#include "../kernel/encode.h"
#include "../kernel/search.h"

extern Path paths[MAX_PATHS];
extern CosinePath cosine_paths[MAX_COSINE_PATHS];
extern size_t path_count, cosine_path_count;

typedef enum { UNREAD, KEYS, CODES, FEATURE_MAP, FUNCTION, SKETCHES, LABEL_SETS } Kind;

/* The struct of an opened file of this kind, which its first use reads. NULL, with an exception set, if it cannot. */
const void *part_of(PyObject *capsule, Kind kind);

/* To be asked of each file after a search. If not, `Damaged` is raised. */
bool still_sound(ArrayFile *file);

/* Releases the buffers, up to a NULL, and gives `result`. If that is NULL, it makes sure that an exception is set. */
PyObject *finish(PyObject *result, ...);

/* Not Py_RETURN_NONE: built on Python 3.12 or later it takes no reference, and then aborts 3.11. */
static inline PyObject *none(void) { return Py_BuildValue(""); }

/* Room for a struct for each item of a tuple. */
static inline void *room_for(PyObject *tuple, size_t size) {
    void *room = calloc((size_t)PyTuple_Size(tuple) + 1, size);
    return room ? room : PyErr_NoMemory();
}

/* The memory of an array with exactly so many items, or NULL. Whoever holds the array keeps it alive. */
static inline const void *items_of(PyObject *array, size_t count, size_t size) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_SIMPLE)) return NULL;
    const void *items = (size_t)buffer.len == size * count && (uintptr_t)buffer.buf % size == 0 ? buffer.buf : NULL;
    PyBuffer_Release(&buffer);
    return items;
}

static inline PyObject *as_bytes(const void *items, size_t size) {
    return PyBytes_FromStringAndSize(items, (Py_ssize_t)size);
}

PyObject *py_weigh(PyObject *module, PyObject *args);
PyObject *py_nearest(PyObject *module, PyObject *args);
PyObject *py_locate(PyObject *module, PyObject *args);
PyObject *py_find(PyObject *module, PyObject *args);
PyObject *py_rotate(PyObject *module, PyObject *args);
PyObject *py_route(PyObject *module, PyObject *args);
PyObject *py_nearest_by_cosine(PyObject *module, PyObject *args);
PyObject *py_nearest_by_blend(PyObject *module, PyObject *args);
PyObject *py_assign(PyObject *module, PyObject *args);
PyObject *py_split(PyObject *module, PyObject *args);

#endif
