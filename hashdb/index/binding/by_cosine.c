/* A search by cosine distance, or by the blend. */
#include <stdlib.h>
#include <string.h>

#include "binding.h"

/* The memory of an array with exactly this many 4-byte items, or NULL. Whoever holds the array keeps it alive. */
static const void *words_of(PyObject *array, size_t count) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_SIMPLE)) return NULL;
    const void *words = (size_t)buffer.len == 4 * count && (uintptr_t)buffer.buf % 4 == 0 ? buffer.buf : NULL;
    PyBuffer_Release(&buffer);
    return words;
}

/* From a tuple of the struct's four fields, any but the first of which may be None. The tuple keeps them alive. */
static bool read_segment(PyObject *given, size_t width, CosineSegment *segment) {
    PyObject *part, *allowed, *sets, *penalties;
    if (!PyArg_UnpackTuple(given, "segment", 4, 4, &part, &allowed, &sets, &penalties)) return false;
    const Sketches *sketches = segment->sketches = part_of(part, "sketches");
    if (!sketches || sketches->width != width) return false;
    size_t blocks = (sketches->rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK;
    if (allowed != Py_None && !(segment->allowed = words_of(allowed, blocks))) return false;
    return sets == Py_None ||
           ((segment->sets = part_of(sets, "label sets")) && sets_fit(segment->sets, sketches) &&
            (penalties == Py_None || (segment->penalties = words_of(penalties, segment->sets->count))));
}

/* By name, since a CPU may have the AVX-512 that this search needs and lack what the scan of codes does. */
static const CosinePath *path_named(const char *name) {
    for (size_t i = 0; i < cosine_path_count; i++)
        if (!strcmp(cosine_paths[i].name, name)) return cosine_paths + i;
    return cosine_paths + cosine_path_count - 1;
}

PyObject *py_nearest_by_cosine(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *given, *result = NULL;
    Py_buffer vector;
    Py_ssize_t path, k;
    float radius, effort;
    int exact;
    if (!PyArg_ParseTuple(args, "nO!y*nffp", &path, &PyTuple_Type, &given, &vector, &k, &radius, &effort, &exact))
        return NULL;
    const CosineQuery query = {vector.buf, (size_t)vector.len / 4, (size_t)k, radius, effort, exact};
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
        result = ok ? as_bytes(hits.keys, 8 * hits.count) : PyErr_NoMemory();
        free(hits.keys);
    }
    free(segments);
    return finish(result, &vector, NULL);
}

PyObject *py_class_outputs(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *features, *function, *result = NULL;
    Py_buffer vector, outputs;
    Py_ssize_t path;
    if (!PyArg_ParseTuple(args, "n(OO)y*w*", &path, &features, &function, &vector, &outputs)) return NULL;
    Version version;
    if ((size_t)path < path_count && (version.features = part_of(features, "feature map")) &&
        (version.function = part_of(function, "function")) &&
        versions_fit(&version, 1, (size_t)vector.len / 4, version.function->projection.outputs) &&
        (size_t)outputs.len == 8 * class_layer(version.function)->outputs) {
        bool ok;
        Py_BEGIN_ALLOW_THREADS
        ok = class_outputs(&version, vector.buf, paths[path].vectorised, outputs.buf);
        Py_END_ALLOW_THREADS
        result = ok ? none() : PyErr_NoMemory();
    }
    return finish(result, &vector, &outputs, NULL);
}

static void free_model(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, "class model")); }

PyObject *py_model_classes(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *result = NULL;
    Py_buffer counts, ones;
    long long rows;
    if (!PyArg_ParseTuple(args, "Ly*y*", &rows, &counts, &ones)) return NULL;
    if (counts.len >= 8 && ones.len >= counts.len) {
        const ClassCodes codes = {(size_t)counts.len / 8, (size_t)(ones.len / counts.len), rows, counts.buf, ones.buf};
        ClassModel *model = model_classes(&codes);
        result = model ? PyCapsule_New(model, "class model", free_model) : PyErr_NoMemory();
        if (!result) free(model);
    }
    return finish(result, &counts, &ones, NULL);
}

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
    bool ok = voters && (size_t)path < path_count && effort >= 0 && (blend.model = part_of(model, "class model")) &&
              (blend.version.features = part_of(features, "feature map")) &&
              (blend.version.function = part_of(function, "function")) &&
              versions_fit(&blend.version, 1, query.width, blend.version.function->projection.outputs) &&
              blend.model->bits <= blend.version.function->projection.outputs;
    size_t sets = 0;
    for (size_t s = 0; ok && s < blend.count; s++)
        if ((ok = read_segment(PyTuple_GetItem(given, (Py_ssize_t)s), query.width, voters + s) && voters[s].sets))
            sets += voters[s].sets->count;
    if (ok) {
        float *penalties = malloc(4 * sets + 1);
        Py_BEGIN_ALLOW_THREADS
        ok = penalties &&
             blend_penalties(&blend, &query, weight, path_named(paths[path].name), paths[path].vectorised, penalties);
        Py_END_ALLOW_THREADS
        result = ok ? as_bytes(penalties, 4 * sets) : PyErr_NoMemory();
        free(penalties);
    }
    free(voters);
    return finish(result, &vector, NULL);
}
