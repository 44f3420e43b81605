/* A search by cosine distance, or by the blend. */
#include <stdlib.h>
#include <string.h>

#include "binding.h"

/* From a tuple of the struct's four fields, any but the first of which may be None. The tuple keeps them alive. */
static bool read_segment(PyObject *given, size_t width, CosineSegment *segment) {
    PyObject *part, *allowed, *sets, *penalties;
    if (!PyArg_UnpackTuple(given, "segment", 4, 4, &part, &allowed, &sets, &penalties)) return false;
    const Sketches *sketches = segment->sketches = part_of(part, SKETCHES);
    if (!sketches || sketches->width != width) return false;
    size_t blocks = (sketches->rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK;
    if (allowed != Py_None && !(segment->allowed = items_of(allowed, blocks, 4))) return false;
    return sets == Py_None ||
           ((segment->sets = part_of(sets, LABEL_SETS)) && sets_fit(segment->sets, sketches) &&
            (penalties == Py_None || (segment->penalties = items_of(penalties, segment->sets->count, 4))));
}

static bool all_sound(const CosineSegment *segments, size_t count) {
    for (size_t s = 0; s < count; s++)
        if (!still_sound(segments[s].sketches->file)) return false;
    return true;
}

/* By name, since a CPU may have the AVX-512 that this search needs and lack what the scan of codes does. */
static const CosinePath *path_named(const char *name) {
    for (size_t i = 0; i < cosine_path_count; i++)
        if (!strcmp(cosine_paths[i].name, name)) return cosine_paths + i;
    return cosine_paths + cosine_path_count - 1;
}

PyObject *py_rotate(PyObject *module, PyObject *args) {
    (void)module;
    Py_buffer points;
    Py_ssize_t padded;
    if (!PyArg_ParseTuple(args, "w*n", &points, &padded)) return NULL;
    float scratch[MAX_WIDTH];
    bool ok = padded > 0 && padded <= MAX_WIDTH && padded % 64 == 0;
    for (Py_ssize_t at = 0; ok && at + padded <= points.len / 4; at += padded)
        rotate((float *)points.buf + at, scratch, (size_t)padded);
    return finish(ok ? none() : NULL, &points, NULL);
}

PyObject *py_route(PyObject *module, PyObject *args) {
    (void)module;
    Py_buffer points, routes, units, chosen;
    Py_ssize_t path;
    if (!PyArg_ParseTuple(args, "ny*y*y*w*", &path, &points, &routes, &units, &chosen)) return NULL;
    size_t count = (size_t)units.len / 4, padded = count ? (size_t)routes.len / count : 0,
           rows = (size_t)chosen.len / 4;
    bool fits = (size_t)path < path_count && padded && padded <= MAX_WIDTH && padded % 64 == 0 &&
                (size_t)points.len == 4 * rows * padded;
    Py_BEGIN_ALLOW_THREADS
    if (fits)
        route(points.buf, rows, padded, routes.buf, units.buf, count / ROUTE_GROUP, path_named(paths[path].name),
              chosen.buf);
    Py_END_ALLOW_THREADS
    return finish(fits ? none() : NULL, &points, &routes, &units, &chosen, NULL);
}

PyObject *py_nearest_by_cosine(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *given, *result = NULL;
    Py_buffer vector;
    Py_ssize_t path, k;
    float radius, effort;
    int exact, metric;
    if (!PyArg_ParseTuple(args, "nO!y*nffpi", &path, &PyTuple_Type, &given, &vector, &k, &radius, &effort, &exact,
                          &metric))
        return NULL;
    const CosineQuery query = {vector.buf, (size_t)vector.len / 4, (size_t)k, radius, effort, exact, (Metric)metric};
    size_t count = (size_t)PyTuple_Size(given);
    CosineSegment *segments = room_for(given, sizeof *segments);
    bool ok = segments && (size_t)path < path_count && k >= 0 && effort >= 0;
    for (size_t s = 0; ok && s < count; s++)
        ok = read_segment(PyTuple_GetItem(given, (Py_ssize_t)s), query.width, segments + s) &&
             (!segments[s].sets || segments[s].penalties);
    if (ok) {
        Keys hits;
        Py_BEGIN_ALLOW_THREADS
        ok = nearest_by_cosine(segments, count, &query, path_named(paths[path].name), &hits);
        Py_END_ALLOW_THREADS
        result = !ok ? PyErr_NoMemory() : all_sound(segments, count) ? as_bytes(hits.keys, 8 * hits.count) : NULL;
        free(hits.keys);
    }
    free(segments);
    return finish(result, &vector, NULL);
}

PyObject *py_nearest_by_blend(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *given, *given_labelled, *constants, *result = NULL;
    Py_buffer vector;
    Py_ssize_t path, k;
    float radius, effort;
    int exact;
    if (!PyArg_ParseTuple(args, "nO!O!Oy*nffp", &path, &PyTuple_Type, &given, &PyTuple_Type, &given_labelled, &constants,
                          &vector, &k, &radius, &effort, &exact))
        return NULL;
    const CosineQuery query = {vector.buf, (size_t)vector.len / 4, (size_t)k, radius, effort, .exact = exact};
    size_t count = (size_t)PyTuple_Size(given);
    const ClassModel *model = items_of(constants, sizeof *model / 8, 8);
    CosineSegment *segments = room_for(given, 2 * sizeof *segments), *labelled = segments ? segments + count : NULL;
    bool ok = model && segments && PyTuple_Size(given_labelled) == (Py_ssize_t)count && (size_t)path < path_count &&
              k >= 0 && effort >= 0;
    for (size_t s = 0; ok && s < count; s++)
        ok = read_segment(PyTuple_GetItem(given, (Py_ssize_t)s), query.width, segments + s) && segments[s].sets &&
             read_segment(PyTuple_GetItem(given_labelled, (Py_ssize_t)s), query.width, labelled + s) &&
             labelled[s].sets == segments[s].sets && labelled[s].sketches == segments[s].sketches;
    if (ok) {
        Keys hits;
        Py_BEGIN_ALLOW_THREADS
        ok = nearest_by_blend(segments, labelled, count, model, &query, path_named(paths[path].name),
                              paths[path].vectorised, &hits);
        Py_END_ALLOW_THREADS
        result = !ok ? PyErr_NoMemory() : all_sound(segments, count) ? as_bytes(hits.keys, 8 * hits.count) : NULL;
        free(hits.keys);
    }
    free(segments);
    return finish(result, &vector, NULL);
}
