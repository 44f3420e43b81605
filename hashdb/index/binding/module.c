/* hashdb.index._kernel: checks the buffers' sizes, releases the GIL, and calls the core. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "../kernel/cosine.h"
#include "../kernel/encode.h"
#include "../kernel/row_keys.h"
#include "../kernel/scan.h"

static PyObject *damaged_error;

/* Arguments and results */

/* Releases the buffers, up to a NULL, and gives `result`. If that is NULL, it makes sure that an exception is set. */
static PyObject *finish(PyObject *result, ...) {
    va_list buffers;
    va_start(buffers, result);
    for (Py_buffer *buffer; (buffer = va_arg(buffers, Py_buffer *));) PyBuffer_Release(buffer);
    va_end(buffers);
    if (!result && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the arguments do not fit together");
    return result;
}

/* Not Py_RETURN_NONE: built on Python 3.12 or later it takes no reference, and then aborts 3.11. */
static PyObject *none(void) { return Py_BuildValue(""); }

static PyObject *as_bytes(const void *items, size_t size) { return PyBytes_FromStringAndSize(items, (Py_ssize_t)size); }

static PyObject *keys_as_bytes(const Keys *list) {
    return list->out_of_memory ? PyErr_NoMemory() : as_bytes(list->keys, 8 * list->count);
}

/* Room for a struct for each item of a tuple. */
static void *room_for(PyObject *tuple, size_t size) {
    void *room = calloc((size_t)PyTuple_Size(tuple) + 1, size);
    return room ? room : PyErr_NoMemory();
}

/* The memory of an array with exactly so many items, or NULL. Whoever holds the array keeps it alive. */
static const void *items_of(PyObject *array, size_t count, size_t size) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_SIMPLE)) return NULL;
    const void *items = (size_t)buffer.len == size * count && (uintptr_t)buffer.buf % size == 0 ? buffer.buf : NULL;
    PyBuffer_Release(&buffer);
    return items;
}

/* Files */

typedef enum { UNREAD, KEYS, CODES, FEATURE_MAP, FUNCTION, SKETCHES, LABEL_SETS } Kind;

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

/* To be asked of each file after a search. If not, `Damaged` is raised. */
static bool still_sound(ArrayFile *file) {
    if (is_sound(file)) return true;
    PyErr_SetString(damaged_error, "a file does not match its checksums");
    return false;
}

static PyObject *py_open(PyObject *Py_UNUSED(module), PyObject *memory) {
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

/* The struct of an opened file of this kind, which its first use reads. NULL, with an exception set, if it cannot. */
static const void *part_of(PyObject *capsule, Kind kind) {
    Part *part = capsule ? PyCapsule_GetPointer(capsule, "part") : NULL;
    if (!part) return NULL;
    if (part->kind == UNREAD && read_part(part, kind)) part->kind = kind;
    if (part->kind == kind) return &part->as;
    PyErr_SetString(damaged_error, "a file's arrays do not fit together, or do not match their checksums");
    return NULL;
}

/* Checks the `size` bytes at each of the offsets. */
static PyObject *py_check(PyObject *Py_UNUSED(module), PyObject *args) {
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

static PyObject *py_checksums(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer pages;
    Py_ssize_t first;
    if (!PyArg_ParseTuple(args, "y*n", &pages, &first)) return NULL;
    size_t count = (size_t)pages.len / PAGE;
    PyObject *result = as_bytes(NULL, 4 * count);
    for (size_t i = 0; result && i < count; i++)
        ((uint32_t *)PyBytes_AsString(result))[i] = checksum_of((char *)pages.buf + i * PAGE, (size_t)first + i);
    return finish(result, &pages, NULL);
}

/* Searches by codes */

static PyObject *py_weigh(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *pairs, *result = NULL;
    Py_buffer vectors, weights, bases;
    Path path;
    int soft;
    if (!PyArg_ParseTuple(args, "IO!y*pw*w*", &path, &PyTuple_Type, &pairs, &vectors, &soft, &weights, &bases))
        return NULL;
    size_t count = (size_t)PyTuple_Size(pairs), queries = (size_t)bases.len / 8;
    Version *versions = room_for(pairs, sizeof *versions);
    bool ok = versions && path <= fastest_path();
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
        ok = weigh(versions, count, vectors.buf, queries, soft, path, weights.buf, bases.buf);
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

/* Gives each hit's query, numbered from `first`, and its key; and how many blocks were read. */
static PyObject *py_nearest(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *searched, *result = NULL;
    Py_buffer weights, bases;
    Path path;
    CodeQuery asked;
    size_t first, read = 0;
    if (!PyArg_ParseTuple(args, "IO!y*y*kikkk", &path, &PyTuple_Type, &searched, &weights, &bases, &asked.k,
                          &asked.radius, &first, &asked.part, &asked.parts))
        return NULL;
    size_t queries = (size_t)bases.len / 8, count = queries ? (size_t)PyTuple_Size(searched) : 0;
    asked.bits = queries ? (size_t)weights.len / 2 / queries : 0;
    CodeBlocks *segments = room_for(searched, sizeof *segments);
    bool ok = segments && path <= fastest_path() && asked.bits <= 64 * MAX_WORDS && asked.k && asked.part < asked.parts;
    for (size_t s = 0; ok && s < count; s++)
        ok = searched_blocks(PyTuple_GetItem(searched, (Py_ssize_t)s), asked.bits, segments + s);
    Keys own, numbers = {0}, hits = {0};
    Py_BEGIN_ALLOW_THREADS
    for (size_t q = 0; ok && q < queries; q++) {
        asked.weights = (const int16_t *)weights.buf + q * asked.bits;
        asked.base = ((const int64_t *)bases.buf)[q];
        read += nearest_codes(segments, count, &asked, path, &own);
        for (size_t i = 0; i < own.count; i++) add_key(&numbers, first + q), add_key(&hits, own.keys[i]);
        hits.out_of_memory |= own.out_of_memory || numbers.out_of_memory;
        free(own.keys);
    }
    Py_END_ALLOW_THREADS
    for (size_t s = 0; ok && s < count; s++) ok = still_sound(segments[s].file);
    if (ok) result = Py_BuildValue("NNk", keys_as_bytes(&numbers), keys_as_bytes(&hits), read);
    free(segments), free(numbers.keys), free(hits.keys);
    return finish(result, &weights, &bases, NULL);
}

/* Each item's row, numbered through the segments in turn, and its id if that is an integer. An item that was written
 * again has its live row in the later segment. */
static PyObject *py_locate(PyObject *Py_UNUSED(module), PyObject *args) {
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
static PyObject *py_find(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *part, *wanted;
    if (!PyArg_ParseTuple(args, "OO", &part, &wanted)) return NULL;
    Id id = PyBytes_Check(wanted) ? (Id){.text = {PyBytes_AsString(wanted), (size_t)PyBytes_Size(wanted)}}
                                  : (Id){.number = PyLong_AsLongLong(wanted)};
    const RowKeys *keys = PyErr_Occurred() ? NULL : part_of(part, KEYS);
    size_t row = keys ? row_with_id(keys, id) : 0;
    return !keys || !still_sound(keys->file) ? NULL : row == SIZE_MAX ? none() : PyLong_FromSize_t(row);
}

/* Searches by sketches */

/* From a tuple of the struct's first two fields, or for a blend four. It keeps them alive. A mask may be None. */
static bool read_segment(PyObject *given, size_t width, bool blend, CosineSegment *segment) {
    PyObject *part, *allowed, *sets, *live = Py_None;
    if (!PyArg_ParseTuple(given, blend ? "OOOO" : "OO", &part, &allowed, &sets, &live)) return false;
    const Sketches *sketches = segment->sketches = part_of(part, SKETCHES);
    if (!sketches || sketches->width != width) return false;
    size_t blocks = (sketches->rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK;
    return (allowed == Py_None || (segment->allowed = items_of(allowed, blocks, 4))) &&
           (live == Py_None || (segment->live = items_of(live, blocks, 4))) &&
           (!blend || ((segment->sets = part_of(sets, LABEL_SETS)) && sets_fit(segment->sets, sketches)));
}

/* By the blend, if it is given a `ClassModel`. */
static PyObject *py_nearest_by_cosine(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given, *constants = NULL;
    Py_buffer vector;
    Path path;
    CosineQuery query;
    int exact;
    if (!PyArg_ParseTuple(args, "IO!y*kffpI|O", &path, &PyTuple_Type, &given, &vector, &query.k, &query.radius,
                          &query.effort, &exact, &query.metric, &constants))
        return NULL;
    query.vector = vector.buf, query.width = (size_t)vector.len / 4, query.exact = exact;
    size_t count = (size_t)PyTuple_Size(given);
    const ClassModel *model = constants ? items_of(constants, sizeof *model / 8, 8) : NULL;
    CosineSegment *segments = room_for(given, sizeof *segments);
    bool ok = segments && (model || !constants) && path <= fastest_path() && query.effort >= 0;
    for (size_t s = 0; ok && s < count; s++)
        ok = read_segment(PyTuple_GetItem(given, (Py_ssize_t)s), query.width, model, segments + s);
    Keys hits = {0};
    Py_BEGIN_ALLOW_THREADS
    if (ok && model) nearest_by_blend(segments, count, model, &query, path, &hits);
    if (ok && !model) nearest_by_cosine(segments, count, &query, path, &hits);
    Py_END_ALLOW_THREADS
    for (size_t s = 0; ok && s < count; s++) ok = still_sound(segments[s].sketches->file);
    PyObject *result = ok ? keys_as_bytes(&hits) : NULL;
    free(segments), free(hits.keys);
    return finish(result, &vector, NULL);
}

/* The steps of a build that NumPy would be slow at */

static PyObject *py_rotate(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer points;
    Py_ssize_t padded;
    if (!PyArg_ParseTuple(args, "w*n", &points, &padded)) return NULL;
    float scratch[MAX_WIDTH];
    bool ok = padded > 0 && padded <= MAX_WIDTH && padded % 64 == 0;
    for (Py_ssize_t at = 0; ok && at + padded <= points.len / 4; at += padded)
        rotate((float *)points.buf + at, scratch, (size_t)padded);
    return finish(ok ? none() : NULL, &points, NULL);
}

static PyObject *py_route(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer points, routes, units, chosen;
    Path path;
    if (!PyArg_ParseTuple(args, "Iy*y*y*w*", &path, &points, &routes, &units, &chosen)) return NULL;
    size_t count = (size_t)units.len / 4, padded = count ? (size_t)routes.len / count : 0,
           rows = (size_t)chosen.len / 4;
    bool fits = path <= fastest_path() && padded && padded <= MAX_WIDTH && padded % 64 == 0 &&
                (size_t)points.len == 4 * rows * padded;
    Py_BEGIN_ALLOW_THREADS
    if (fits) route(points.buf, rows, padded, routes.buf, units.buf, count / ROUTE_GROUP, path, chosen.buf);
    Py_END_ALLOW_THREADS
    return finish(fits ? none() : NULL, &points, &routes, &units, &chosen, NULL);
}

static PyObject *py_assign(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer values, centres, bands, cells;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &values, &centres, &bands, &cells)) return NULL;
    size_t count = (size_t)values.len / 8, centre_count = (size_t)centres.len / 8;
    bool fits = (size_t)cells.len == count * 2 && centre_count > 0 && centre_count <= UINT16_MAX / BANDS &&
                bands.len == BANDS * 8;
    Py_BEGIN_ALLOW_THREADS
    if (fits) assign_cells(values.buf, count, centres.buf, centre_count, bands.buf, cells.buf);
    Py_END_ALLOW_THREADS
    return finish(fits ? none() : NULL, &values, &centres, &bands, &cells, NULL);
}

static PyObject *py_split(PyObject *Py_UNUSED(module), PyObject *args) {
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

/* The module */

static PyObject *py_fastest_path(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(fastest_path());
}

static PyMethodDef methods[] = {
    {"fastest_path", py_fastest_path, METH_NOARGS, NULL},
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
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *errors = PyImport_ImportModule("hashdb.errors");
    damaged_error = errors ? PyObject_GetAttrString(errors, "Damaged") : NULL;
    Py_XDECREF(errors);
    return damaged_error ? PyModule_Create(&definition) : NULL;
}
