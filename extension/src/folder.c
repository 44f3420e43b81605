#include "folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "files.h"

#define LETTERS "abcdefghijklmnopqrstuvwxyz"

static const char *next_text(Outline *outline) {
    const char *text = outline->next, *end = memchr(text, 0, (size_t)(outline->end - text));
    if (!end) fail_as_damaged();
    outline->next = end + 1;
    return text;
}

static int64_t next_number(Outline *outline) { return strtoll(next_text(outline), NULL, 10); }

/* Each item of a list takes at least a byte. */
static size_t next_length(Outline *outline) {
    size_t length = (size_t)next_number(outline);
    if (length > (size_t)(outline->end - outline->next)) fail_as_damaged();
    return length;
}

/* As `Folder` names it. */
static const char *folder_name(Pool *pool, const char *collection) {
    char *name = NEW(pool, char, 3 * strlen(collection) + 1), *end = name;
    for (const unsigned char *at = (const unsigned char *)collection; *at; at++) {
        int lower = *at >= 'A' && *at <= 'Z' ? *at - 'A' + 'a' : *at;
        end += snprintf(end, 4, strchr(LETTERS "0123456789_-~", lower) ? "%c" : "%%%02X", lower);
    }
    return name;
}

const char *open_manifest(Pool *pool, const char *store, const char *collection, Outline *outline) {
    const char *parent = formatted(pool, "%s.index", store);
    const char *folder = formatted(pool, "%s/%s", parent, folder_name(pool, collection));
    /* In a shared directory, anyone could have made a folder of this name. */
    int64_t owner = state_of_path(store).owner;
    if (folder_owner(parent) != owner || folder_owner(folder) != owner) fail("%s is not the store's", folder);
    ArrayFile manifest = map_file(pool, formatted(pool, "%s/manifest", folder));
    size_t size = array_length(&manifest, "outline", 1);
    const char *text = take_array(&manifest, "outline", 1, size, 1);
    if (!verify_arrays(&manifest, "outline")) fail_as_damaged();
    *outline = (Outline){folder, text, text + size};
    return next_text(outline);
}

/* A part holds its own name, so that one file cannot pass for another. */
static ArrayFile open_part(Pool *pool, const Outline *outline, const char *name) {
    size_t length = strlen(name);
    if (strspn(name, LETTERS "0123456789-") != length) fail_as_damaged();
    ArrayFile file = map_file(pool, formatted(pool, "%s/%s", outline->folder, name));
    const char *own = take_array(&file, "name", 1, length, 1);
    if (!own || memcmp(own, name, length)) fail_as_damaged();
    return file;
}

static void read_modality(Snapshot *snapshot, Outline *outline, Modality *modality) {
    Pool *pool = &snapshot->pool;
    modality->name = formatted(pool, "%s", next_text(outline));
    modality->classes = (size_t)next_number(outline);
    modality->count = next_length(outline);
    Version *versions = NEW(pool, Version, modality->count);
    FeatureMap *features = NULL;
    const char *shared = NULL;
    for (size_t i = 0; i < modality->count; i++) {
        const char *name = next_text(outline);
        if (!shared || strcmp(name, shared)) {
            ArrayFile file = open_part(pool, outline, shared = name);
            features = NEW(pool, FeatureMap, 1);
            if (!verify_arrays(&file, NULL) || !read_feature_map(&file, features)) fail_as_damaged();
        }
        ArrayFile file = open_part(pool, outline, next_text(outline));
        Function *function = NEW(pool, Function, 1);
        if (!verify_arrays(&file, NULL) || !read_function(&file, function)) fail_as_damaged();
        versions[i] = (Version){features, function};
    }
    if (!features || !versions_fit(versions, modality->count, features->width, snapshot->bits)) fail_as_damaged();
    modality->versions = versions;
}

static void read_keys(ArrayFile file, Segment *segment) {
    if (!read_row_keys(&file, &segment->keys)) fail_as_damaged();
    segment->id_order = take_array(&file, "id_order", 4, segment->keys.rows, 1);
    if (!segment->keys.ids) {
        size_t size = array_length(&file, "id_text", 1);
        segment->id_text = (Text){take_array(&file, "id_text", 1, size, 1), size};
        segment->id_starts = take_array(&file, "id_starts", 8, segment->keys.rows + 1, 1);
    }
    if (!file.sound) fail_as_damaged();
}

static void read_codes(ArrayFile file, size_t bits, Segment *segment) {
    segment->code_positions = take_array(&file, "positions", 4, segment->keys.rows, 1);
    if (!read_code_blocks(&file, &segment->codes) || segment->codes.words != (bits + 63) / 64) fail_as_damaged();
}

static void read_labels(ArrayFile file, Segment *segment) {
    segment->labels.listed = array_length(&file, "classes", 4);
    segment->labels.starts = take_array(&file, "starts", 4, segment->keys.rows + 1, 1);
    segment->labels.classes = take_array(&file, "classes", 4, segment->labels.listed, 1);
    segment->class_sums = file;
    if (!file.sound) fail_as_damaged();
}

static void read_vectors(ArrayFile file, Vectors *vectors) {
    if (!read_sketches(&file, &vectors->sketches)) fail_as_damaged();
    vectors->fingerprints = take_array(&file, "fingerprints", 4, vectors->sketches.rows, 1);
    vectors->fingerprinted = take_array(&file, "fingerprinted", 4, vectors->sketches.rows, 1);
    if (!file.sound) fail_as_damaged();
    if (array_length(&file, "row_sets", 4) &&
        !(verify_arrays(&file, "set_starts") && verify_arrays(&file, "set_classes") &&
          read_label_sets(&file, &vectors->sets) && sets_fit(&vectors->sets, &vectors->sketches)))
        fail_as_damaged();
}

static void read_segment(Snapshot *snapshot, Outline *outline, Segment *segment) {
    Pool *pool = &snapshot->pool;
    read_keys(open_part(pool, outline, next_text(outline)), segment);
    read_codes(open_part(pool, outline, next_text(outline)), snapshot->bits, segment);
    const char *removed = next_text(outline), *labels = next_text(outline);
    if (snapshot->keeps_features) read_labels(open_part(pool, outline, labels), segment);
    segment->vectors_count = next_length(outline);
    segment->vectors = NEW(pool, Vectors, segment->vectors_count);
    for (Vectors *own = segment->vectors; own < segment->vectors + segment->vectors_count; own++) {
        own->modality = formatted(pool, "%s", next_text(outline));
        read_vectors(open_part(pool, outline, next_text(outline)), own);
    }
    if (*removed) {
        ArrayFile file = open_part(pool, outline, removed);
        size_t count = array_length(&file, "rows", 8);
        const int64_t *rows = take_array(&file, "rows", 8, count, 1);
        if (!verify_arrays(&file, NULL)) fail_as_damaged();
        remove_rows(pool, segment, rows, count);
    }
}

void read_folder(Snapshot *snapshot, const char *token, Outline outline) {
    snapshot->token = formatted(&snapshot->pool, "%s", token);
    snapshot->change = next_number(&outline);
    snapshot->end = next_number(&outline);
    snapshot->round = next_number(&outline);
    int64_t bits = next_number(&outline);
    set_bits(snapshot, bits, next_number(&outline));
    snapshot->keeps_features = next_number(&outline);

    snapshot->modality_count = next_length(&outline);
    snapshot->modalities = NEW(&snapshot->pool, Modality, snapshot->modality_count);
    for (size_t i = 0; i < snapshot->modality_count; i++) read_modality(snapshot, &outline, snapshot->modalities + i);
    snapshot->segment_count = next_length(&outline);
    snapshot->segments = NEW(&snapshot->pool, Segment, snapshot->segment_count);
    for (size_t i = 0; i < snapshot->segment_count; i++) read_segment(snapshot, &outline, snapshot->segments + i);
}
