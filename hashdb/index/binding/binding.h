/* hashdb.index._kernel: checks the buffers' sizes, releases the GIL, and calls the core. */
#ifndef HASHDB_BINDING_H
#define HASHDB_BINDING_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "../kernel/encode.h"
#include "../kernel/search.h"

extern Path paths[MAX_PATHS];
extern size_t path_count;

/* The struct that `read` made of a file of this kind, or NULL with an exception set. */
const void *part_of(PyObject *capsule, const char *kind);

/* Releases the buffers, up to a NULL, and gives `result`. If that is NULL, it makes sure that an exception is set. */
PyObject *finish(PyObject *result, ...);

/* Not Py_RETURN_NONE: built on Python 3.12 or later it takes no reference, and then aborts 3.11. */
static inline PyObject *none(void) { return Py_BuildValue(""); }

PyObject *py_weigh(PyObject *module, PyObject *args);
PyObject *py_nearest(PyObject *module, PyObject *args);
PyObject *py_locate(PyObject *module, PyObject *args);
PyObject *py_assign(PyObject *module, PyObject *args);
PyObject *py_split(PyObject *module, PyObject *args);

#endif
