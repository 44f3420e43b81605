/* The steps of a search by codes. */
#include <stdlib.h>

#include "binding.h"

PyObject *py_weigh(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *pairs, *result = NULL;
    Py_buffer vectors, weights, bases;
    Py_ssize_t path;
    int soft;
    if (!PyArg_ParseTuple(args, "nO!y*pw*w*", &path, &PyTuple_Type, &pairs, &vectors, &soft, &weights, &bases))
        return NULL;
    size_t count = (size_t)PyTuple_Size(pairs), queries = (size_t)bases.len / 8;
    Version *versions = room_for(pairs, sizeof *versions);
    bool ok = versions && (size_t)path < path_count;
    for (size_t i = 0; ok && i < count; i++) {
        PyObject *pair = PyTuple_GetItem(pairs, (Py_ssize_t)i);
        ok = (versions[i].features = part_of(PyTuple_GetItem(pair, 0), FEATURE_MAP)) &&
             (versions[i].function = part_of(PyTuple_GetItem(pair, 1), FUNCTION));
    }
    if (ok && !queries) {
        result = none();
    } else if (ok &&
               versions_fit(versions, count, (size_t)vectors.len / 4 / queries, (size_t)weights.len / 2 / queries)) {
        Py_BEGIN_ALLOW_THREADS
        ok = weigh(versions, count, vectors.buf, queries, soft, paths[path].vectorised, weights.buf, bases.buf);
        Py_END_ALLOW_THREADS
        result = ok ? none() : PyErr_NoMemory();
    }
    free(versions);
    return finish(result, &vectors, &weights, &bases, NULL);
}

/* From a pair of the blocks and the positions that are allowed, or None for all. The pair keeps both alive. */
static bool searched_blocks(PyObject *searched, size_t bits, CodeBlocks *blocks) {
    const CodeBlocks *whole = part_of(PyTuple_GetItem(searched, 0), CODES);
    PyObject *bitmap = whole ? PyTuple_GetItem(searched, 1) : NULL;
    if (!bitmap || whole->words != (bits + 63) / 64) return false;
    *blocks = *whole;
    return bitmap == Py_None || (blocks->allowed = items_of(bitmap, whole->blocks, 2));
}

PyObject *py_nearest(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *searched, *result = NULL;
    Py_buffer weights, bases;
    Py_ssize_t path, k, first_query, part, parts;
    int radius;
    if (!PyArg_ParseTuple(args, "nO!y*y*ninnn", &path, &PyTuple_Type, &searched, &weights, &bases, &k, &radius,
                          &first_query, &part, &parts))
        return NULL;
    size_t queries = (size_t)bases.len / 8, bits = queries ? (size_t)weights.len / 2 / queries : 0;
    size_t count = queries ? (size_t)PyTuple_Size(searched) : 0;
    CodeBlocks *segments = room_for(searched, sizeof *segments);
    bool ok = segments && (size_t)path < path_count && bits <= 64 * MAX_WORDS && k > 0 && 0 <= part && part < parts;
    for (size_t s = 0; ok && s < count; s++)
        ok = searched_blocks(PyTuple_GetItem(searched, (Py_ssize_t)s), bits, segments + s);
    if (ok) {
        const CodeSearch search = {weights.buf, bases.buf, queries,      bits,
                                   (size_t)k,   radius,    (size_t)part, (size_t)parts};
        Hits hits = {0};
        Py_BEGIN_ALLOW_THREADS
        ok = nearest_codes(segments, count, &search, first_query, paths + path, &hits);
        Py_END_ALLOW_THREADS
        if (!ok) PyErr_NoMemory();
        for (size_t s = 0; ok && s < count; s++) ok = still_sound(segments[s].file);
        if (ok)
            result =
                Py_BuildValue("NNNn", as_bytes(hits.queries, 8 * hits.count), as_bytes(hits.arrivals, 8 * hits.count),
                              as_bytes(hits.distances, 4 * hits.count), (Py_ssize_t)hits.blocks_read);
        free_hits(&hits);
    }
    free(segments);
    return finish(result, &weights, &bases, NULL);
}

/* Each item's row, numbered through the segments in turn, and its id if that is an integer. An item that was written
 * again has its live row in the later segment. */
PyObject *py_locate(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *parts;
    Py_buffer arrivals, rows, ids;
    if (!PyArg_ParseTuple(args, "O!y*w*w*", &PyTuple_Type, &parts, &arrivals, &rows, &ids)) return NULL;
    bool ok = rows.len == arrivals.len && ids.len == arrivals.len;
    for (size_t s = 0, start = 0; ok && s < (size_t)PyTuple_Size(parts); s++) {
        const RowKeys *keys = part_of(PyTuple_GetItem(parts, (Py_ssize_t)s), KEYS);
        for (size_t i = 0; keys && i < (size_t)arrivals.len / 8; i++) {
            size_t row = row_with_arrival(keys, ((const int64_t *)arrivals.buf)[i]);
            if (row == SIZE_MAX) continue;
            ((int64_t *)rows.buf)[i] = (int64_t)(start + row);
            ((int64_t *)ids.buf)[i] = keys->ids ? id_of(keys, row).number : 0;
        }
        if ((ok = keys && still_sound(keys->file))) start += keys->rows;
    }
    return finish(ok ? none() : NULL, &arrivals, &rows, &ids, NULL);
}

/* The row with an id, which is a number or else UTF-8. None if there is none. */
PyObject *py_find(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *part, *wanted;
    if (!PyArg_ParseTuple(args, "OO", &part, &wanted)) return NULL;
    Id id = PyBytes_Check(wanted) ? (Id){.text = {PyBytes_AsString(wanted), (size_t)PyBytes_Size(wanted)}}
                                  : (Id){.number = PyLong_AsLongLong(wanted)};
    const RowKeys *keys = PyErr_Occurred() ? NULL : part_of(part, KEYS);
    size_t row = keys ? row_with_id(keys, id) : 0;
    return !keys || !still_sound(keys->file) ? NULL : row == SIZE_MAX ? none() : PyLong_FromSize_t(row);
}
