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

static void free_model(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, "class model")); }

PyObject *py_model_classes(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *first, *second;
    if (!PyArg_ParseTuple(args, "OO", &first, &second)) return NULL;
    const ClassSums *base = part_of(first, CLASS_SUMS), *tail = base ? part_of(second, CLASS_SUMS) : NULL;
    if (!tail) return NULL;
    ClassModel *model = model_classes(base, tail);
    PyObject *result = model ? PyCapsule_New(model, "class model", free_model) : PyErr_NoMemory();
    if (!result) free(model);
    return result;
}

/* A weight below 0 stands for the default. */
PyObject *py_blend_penalties(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *model, *features, *function, *given, *result = NULL;
    Py_buffer vector;
    Py_ssize_t path;
    float effort;
    double weight;
    int exact;
    if (!PyArg_ParseTuple(args, "nO(OO)O!y*fpd", &path, &model, &features, &function, &PyTuple_Type, &given, &vector,
                          &effort, &exact, &weight))
        return NULL;
    const CosineQuery query = {.vector = vector.buf, .width = (size_t)vector.len / 4, .effort = effort, .exact = exact};
    CosineSegment *voters = room_for(given, sizeof *voters);
    Blend blend = {.voters = voters, .count = (size_t)PyTuple_Size(given)};
    bool ok = voters && (size_t)path < path_count && effort >= 0 &&
              (blend.model = PyCapsule_GetPointer(model, "class model")) &&
              (blend.version.features = part_of(features, FEATURE_MAP)) &&
              (blend.version.function = part_of(function, FUNCTION)) &&
              versions_fit(&blend.version, 1, query.width, blend.version.function->projection.outputs) &&
              blend.model->bits <= blend.version.function->projection.outputs;
    size_t sets = 0;
    for (size_t s = 0; ok && s < blend.count; s++)
        if ((ok = read_segment(PyTuple_GetItem(given, (Py_ssize_t)s), query.width, voters + s) && voters[s].sets))
            sets += voters[s].sets->count;
    if (ok) {
        if (weight < 0) weight = default_label_weight(blend.model);
        float *penalties = malloc(4 * sets + 1);
        Py_BEGIN_ALLOW_THREADS
        ok = penalties &&
             blend_penalties(&blend, &query, weight, path_named(paths[path].name), paths[path].vectorised, penalties);
        Py_END_ALLOW_THREADS
        result = !ok ? PyErr_NoMemory() : all_sound(voters, blend.count) ? as_bytes(penalties, 4 * sets) : NULL;
        free(penalties);
    }
    free(voters);
    return finish(result, &vector, NULL);
}
