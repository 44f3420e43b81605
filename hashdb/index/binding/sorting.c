/* The steps of code_order.py that NumPy would be slow at. */
#include "binding.h"

PyObject *py_assign(PyObject *module, PyObject *args) {
    (void)module;
    Py_buffer values, centres, bands, cells;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &values, &centres, &bands, &cells)) return NULL;
    size_t count = (size_t)values.len / 8, centre_count = (size_t)centres.len / 8;
    bool fits = (size_t)cells.len == count * 2 && centre_count > 0 && centre_count <= UINT16_MAX / BANDS &&
                bands.len == BANDS * 8;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        assign_cells(values.buf, count, centres.buf, centre_count, bands.buf, cells.buf);
        Py_END_ALLOW_THREADS
    }
    return finish(fits ? none() : NULL, &values, &centres, &bands, &cells, NULL);
}

PyObject *py_split(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *result = NULL;
    Py_buffer codes, order, sizes;
    Py_ssize_t fill;
    if (!PyArg_ParseTuple(args, "y*nw*w*", &codes, &fill, &order, &sizes)) return NULL;
    size_t count = (size_t)order.len / 4, words = count ? (size_t)codes.len / 8 / count : 0, groups;
    if (words > 0 && words <= MAX_WORDS && fill > 0 && fill <= BLOCK && sizes.len >= order.len) {
        Py_BEGIN_ALLOW_THREADS
        groups = split_into_groups(codes.buf, words, count, (size_t)fill, order.buf, sizes.buf);
        Py_END_ALLOW_THREADS
        result = groups ? PyLong_FromSize_t(groups) : PyErr_NoMemory();
    }
    return finish(result, &codes, &order, &sizes, NULL);
}
