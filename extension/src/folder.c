/* Reads the layouts that manifest.py and snapshot.py describe. */
#include <stdio.h>

#include "snapshot.h"

#define LETTERS "abcdefghijklmnopqrstuvwxyz"
/* The tail starts with the stamp of the store's file, which a statement's token makes needless. */
#define STAMP_SIZE 64

Snapshot *new_snapshot(void) {
    Snapshot *new = calloc(1, sizeof *new);
    if (!new) fail("out of memory");
    new->users = 1;
    return new;
}

void release(Snapshot *snapshot) {
    if (!snapshot || --snapshot->users) return;
    if (snapshot->manifest && !--snapshot->manifest->users) {
        free_pool(&snapshot->manifest->pool);
        free(snapshot->manifest);
    }
    free_pool(&snapshot->pool);
    free(snapshot);
}

const char *index_folder(Pool *pool, const char *store, const char *collection) {
    char *name = NEW(pool, char, 3 * strlen(collection) + 1), *end = name;
    for (const unsigned char *at = (const unsigned char *)collection; *at; at++) {
        int lower = *at >= 'A' && *at <= 'Z' ? *at - 'A' + 'a' : *at;
        end += snprintf(end, 4, strchr(LETTERS "0123456789_-~", lower) ? "%c" : "%%%02X", lower);
    }
    const char *parent = formatted(pool, "%s.index", store), *folder = formatted(pool, "%s/%s", parent, name);
    struct stat of_store, of_parent, of_folder;
    if (stat(store, &of_store) || stat(parent, &of_parent) || stat(folder, &of_folder)) fail_to_read(folder);
    /* In a shared directory, anyone could have made a folder of this name. */
    if (of_parent.st_uid != of_store.st_uid || of_folder.st_uid != of_store.st_uid)
        fail("%s does not have the store's owner. Remove it, " CURE, parent);
    return folder;
}

/* Segments */

/* Where a segment's parts are: nested in the tail, or else in the folder's files. */
typedef struct {
    ArrayFile *tail;
    const char *folder, **roles, **names;
    size_t count;
} Parts;

static const char *text_in(Pool *pool, ArrayFile *file, const char *name) {
    size_t size = array_length(file, name, 1);
    const char *text = take_array(file, name, 1, size, 1);
    require_sound(text);
    return terminated(pool, (Text){text, size});
}

/* A part holds its own name, so that one file cannot pass for another. */
static ArrayFile *open_part(Pool *pool, const char *folder, const char *name) {
    require_sound(strspn(name, LETTERS "0123456789-") == strlen(name));
    ArrayFile *file = map_file(pool, formatted(pool, "%s/%s", folder, name));
    require_sound(!strcmp(text_in(pool, file, "name"), name));
    return file;
}

/* NULL if there is none. */
static ArrayFile *part_for(Pool *pool, const Parts *parts, const char *role) {
    for (size_t i = 0; i < parts->count; i++)
        if (!strcmp(parts->roles[i], role)) return open_part(pool, parts->folder, parts->names[i]);
    size_t size = parts->tail ? array_length(parts->tail, role, 1) : 0;
    return size ? open_bytes(pool, take_array(parts->tail, role, 1, size, 1), size) : NULL;
}

size_t position_in(const Segment *segment, const Sketches *sketches, size_t row) {
    const uint32_t *by_row = sketches ? segment->keys.arrivals : segment->code_positions;
    ArrayFile *file = sketches ? segment->keys.file : segment->codes.file;
    require_sound(row < segment->keys.rows && INTACT(file, by_row + row, 1));
    require_sound(sketches || by_row[row] < segment->codes.blocks * BLOCK);
    return sketches ? position_of(sketches, by_row[row]) : by_row[row];
}

size_t mask_size(const Segment *segment, const Sketches *sketches) {
    return sketches ? (sketches->rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK * 4 : segment->codes.blocks * 2;
}

/* Sorted rows, in whose numbering the segment's first is `first`. */
typedef struct {
    const int64_t *rows;
    size_t count, first;
} Removed;

/* A copy of a mask, for which NULL allows all, without these rows. */
static void *without(Pool *pool, const Segment *segment, const Sketches *sketches, const void *mask, Removed removed) {
    size_t size = mask_size(segment, sketches);
    uint8_t *live = mask ? duplicate(pool, mask, size, 1) : memset(NEW(pool, char, size), 0xFF, size);
    for (size_t i = 0; size && i < removed.count; i++) {
        size_t position = position_in(segment, sketches, (size_t)removed.rows[i] - removed.first);
        if (position != SIZE_MAX) live[position / 8] &= (uint8_t)~(1u << position % 8);
    }
    return live;
}

/* Gives the segment masks of its own. */
static void remove_rows(Pool *pool, Segment *segment, size_t modalities, Removed removed) {
    if (!removed.count) return;
    segment->codes.allowed = without(pool, segment, NULL, segment->codes.allowed, removed);
    segment->vectors = duplicate(pool, segment->vectors, modalities, sizeof(Vectors));
    for (Vectors *own = segment->vectors; own < segment->vectors + modalities; own++)
        own->live = without(pool, segment, &own->sketches, own->live, removed);
}

static void read_segment(Pool *pool, const Manifest *manifest, const Parts *parts, Segment *segment) {
    ArrayFile *keys = part_for(pool, parts, "keys"), *codes = part_for(pool, parts, "codes");
    require_sound(keys && codes && read_row_keys(keys, &segment->keys));
    segment->code_positions = take_unchecked(codes, "positions", 4, segment->keys.rows, 1);
    require_sound(read_code_blocks(codes, &segment->codes) && segment->codes.words == (manifest->bits + 63) / 64);
    segment->vectors = NEW(pool, Vectors, manifest->modality_count);
    for (size_t m = 0; m < manifest->modality_count; m++) {
        ArrayFile *sketches = part_for(pool, parts, formatted(pool, "sketches %zu", m));
        if (!sketches) continue;
        ArrayFile *sets = part_for(pool, parts, formatted(pool, "sets %zu", m));
        Vectors *own = segment->vectors + m;
        require_sound(read_sketches(sketches, &own->sketches) && own->sketches.width == manifest->modalities[m].width);
        require_sound(sets && read_label_sets(sets, &own->sets) && sets_fit(&own->sets, &own->sketches));
    }
}

/* The manifest */

/* What is left to read of its outline. */
typedef struct {
    const char *folder, *next, *end;
} Outline;

static const char *next_text(Outline *outline) {
    require_sound(outline->next < outline->end);
    const char *text = outline->next;
    outline->next += strlen(text) + 1;
    return text;
}

/* Each item of a list takes at least a byte. */
static size_t next_length(Outline *outline) {
    size_t length = strtoul(next_text(outline), NULL, 10);
    require_sound(outline->next <= outline->end && length <= (size_t)(outline->end - outline->next));
    return length;
}

static void read_modality(Pool *pool, Outline *outline, size_t bits, Modality *modality) {
    modality->name = next_text(outline);
    modality->count = next_length(outline);
    Version *versions = NEW(pool, Version, modality->count);
    FeatureMap *features = NULL;
    const char *shared = NULL;
    for (size_t i = 0; i < modality->count; i++) {
        const char *name = next_text(outline);
        if (!shared || strcmp(name, shared)) {
            features = NEW(pool, FeatureMap, 1);
            require_sound(read_feature_map(open_part(pool, outline->folder, shared = name), features));
        }
        Function *function = NEW(pool, Function, 1);
        require_sound(read_function(open_part(pool, outline->folder, next_text(outline)), function));
        versions[i] = (Version){features, function};
    }
    require_sound(features && versions_fit(versions, modality->count, features->width, bits));
    modality->versions = versions;
    modality->width = features->width;
}

static void read_saved_segment(Manifest *manifest, Outline *outline, Segment *segment) {
    Pool *pool = &manifest->pool;
    next_text(outline), next_text(outline); /* its first commit, and how many rows it has */
    size_t count = next_length(outline);
    Parts parts = {NULL, outline->folder, NEW(pool, const char *, count), NEW(pool, const char *, count), count};
    for (size_t i = 0; i < count; i++) {
        parts.roles[i] = next_text(outline);
        parts.names[i] = next_text(outline);
    }
    read_segment(pool, manifest, &parts, segment);
    ArrayFile *removed = part_for(pool, &parts, "removed");
    if (!removed) return;
    const int64_t *rows = take_array(removed, "rows", 8, count = array_length(removed, "rows", 8), 1);
    require_sound(rows);
    remove_rows(pool, segment, manifest->modality_count, (Removed){rows, count, 0});
}

static void read_manifest(Manifest *manifest, const char *folder, const char *name) {
    Pool *pool = &manifest->pool;
    ArrayFile *file = map_file(pool, formatted(pool, "%s/manifest", folder));
    const char *text = text_in(pool, file, "outline");
    Outline outline = {folder, text, text + array_length(file, "outline", 1)};
    require_sound(!strcmp(next_text(&outline), name));
    manifest->bits = strtoul(next_text(&outline), NULL, 10);
    require_sound(manifest->bits <= 64 * MAX_WORDS);
    manifest->modality_count = next_length(&outline);
    manifest->modalities = NEW(pool, Modality, manifest->modality_count);
    for (size_t m = 0; m < manifest->modality_count; m++)
        read_modality(pool, &outline, manifest->bits, manifest->modalities + m);
    size_t models = array_length(file, "models", sizeof(ClassModel)) ? manifest->modality_count : 0;
    manifest->models = models ? take_array(file, "models", sizeof(ClassModel), models, 1) : NULL;
    manifest->lengths = take_array(file, "lengths", 8, manifest->modality_count, 2);
    require_sound(is_sound(file));
    manifest->segment_count = next_length(&outline);
    manifest->segments = NEW(pool, Segment, manifest->segment_count);
    for (size_t s = 0; s < manifest->segment_count; s++) read_saved_segment(manifest, &outline, manifest->segments + s);
}

/* The tail */

void read_tail(Snapshot *snapshot, const char *folder) {
    Pool *pool = &snapshot->pool;
    ArrayFile *tail = snapshot->tail = copy_file(pool, formatted(pool, "%s/tail", folder), STAMP_SIZE);
    require_sound(intact(tail, tail->bytes, tail->pages * PAGE));
    snapshot->manifest_name = text_in(pool, tail, "manifest");
    snapshot->token = text_in(pool, tail, "token");
    const char *state = text_in(pool, tail, "state"); /* a list in JSON, which starts with the change */
    snapshot->change = strtoll(state + (*state == '['), NULL, 10);
}

void read_parts(Snapshot *snapshot, const char *folder) {
    if (!snapshot->manifest) {
        if (!(snapshot->manifest = calloc(1, sizeof(Manifest)))) fail("out of memory");
        snapshot->manifest->users = 1;
        read_manifest(snapshot->manifest, folder, snapshot->manifest_name);
    }
    const Manifest *manifest = snapshot->manifest;
    Pool *pool = &snapshot->pool;
    const Parts own = {.tail = snapshot->tail};
    size_t left = array_length(own.tail, "removed", 8), first = 0;
    const int64_t *removed = take_array(own.tail, "removed", 8, left, 1);
    snapshot->ranks = text_in(pool, own.tail, "ranks");
    require_sound(is_sound(own.tail));

    snapshot->segments = NEW(pool, Segment, manifest->segment_count + 1);
    for (size_t s = 0; s < manifest->segment_count; s++) {
        Segment *segment = snapshot->segments + snapshot->segment_count++;
        *segment = manifest->segments[s];
        size_t count = 0, end = first + segment->keys.rows;
        while (count < left && (size_t)removed[count] < end) count++;
        remove_rows(pool, segment, manifest->modality_count, (Removed){removed, count, first});
        removed += count, left -= count, first = end;
    }
    if (array_length(own.tail, "keys", 1))
        read_segment(pool, manifest, &own, snapshot->segments + snapshot->segment_count++);
}
