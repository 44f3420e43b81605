#include "snapshot.h"

#include <stdlib.h>
#include <string.h>

#include "blending.h"

Snapshot *new_snapshot(void) {
    Snapshot *new = calloc(1, sizeof *new);
    if (!new) fail("out of memory");
    pthread_mutex_init(&new->lock, NULL);
    return retain(new);
}

Snapshot *retain(Snapshot *snapshot) {
    if (snapshot) snapshot->users++;
    return snapshot;
}

void release(Snapshot *snapshot) {
    if (!snapshot || --snapshot->users) return;
    free_blends(snapshot->blends);
    free_pool(&snapshot->pool);
    release(snapshot->base);
    pthread_mutex_destroy(&snapshot->lock);
    free(snapshot);
}

void set_bits(Snapshot *snapshot, int64_t bits, int64_t detail_bits) {
    if (bits < 1 || bits > 64 * MAX_WORDS || detail_bits < 0 || detail_bits > bits) fail("the settings are damaged");
    snapshot->bits = (size_t)bits;
    snapshot->class_bits = (size_t)(bits > detail_bits ? bits - detail_bits : bits);
}

int compare_texts(Text a, Text b) {
    int order = a.size && b.size ? memcmp(a.bytes, b.bytes, a.size < b.size ? a.size : b.size) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

Text text_of(const char *string) { return (Text){string, strlen(string)}; }

int compare_ids(Id a, Id b) {
    return a.number == b.number ? compare_texts(a.text, b.text) : a.number > b.number ? 1 : -1;
}

Id id_of(const Segment *segment, size_t row) {
    if (row >= segment->keys.rows) fail_as_damaged();
    if (segment->keys.ids) return (Id){.number = segment->keys.ids[row]};
    uint64_t start = (uint64_t)segment->id_starts[row], end = (uint64_t)segment->id_starts[row + 1];
    if (start > end || end > segment->id_text.size) fail_as_damaged();
    return (Id){.text = {segment->id_text.bytes + start, end - start}};
}

size_t row_with_id(const Segment *segment, Id id) {
    for (size_t low = 0, high = segment->keys.rows; low < high;) {
        size_t middle = low + (high - low) / 2;
        int order = compare_ids(id_of(segment, segment->id_order[middle]), id);
        if (!order) return segment->id_order[middle];
        if (order < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return SIZE_MAX;
}

size_t row_with_arrival(const Segment *segment, int64_t arrival) {
    int64_t row, id;
    return locate(&segment->keys, 1, arrival, &row, &id) ? (size_t)row : SIZE_MAX;
}

size_t code_position(const Segment *segment, size_t row) {
    if (row >= segment->keys.rows || segment->code_positions[row] >= segment->codes.blocks * BLOCK) fail_as_damaged();
    return segment->code_positions[row];
}

bool is_live(const Segment *segment, size_t row) {
    size_t position = code_position(segment, row);
    return segment->codes.allowed[position / BLOCK] >> position % BLOCK & 1;
}

const Vectors *vectors_of(const Segment *segment, const char *modality) {
    for (size_t i = 0; i < segment->vectors_count; i++)
        if (!strcmp(segment->vectors[i].modality, modality)) return segment->vectors + i;
    return NULL;
}

static void remove_vectors(Pool *pool, const Segment *segment, Vectors *vectors) {
    size_t words = (vectors->sketches.rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK;
    uint32_t *live = memset(NEW(pool, uint32_t, words), 0xFF, 4 * words);
    for (size_t i = 0; i < segment->removed_count; i++) {
        size_t position = position_of(&vectors->sketches, segment->keys.arrivals[segment->removed[i]]);
        if (position != SIZE_MAX) live[position / SKETCH_BLOCK] &= ~(1u << position % SKETCH_BLOCK);
    }
    vectors->live = live;
}

void remove_rows(Pool *pool, Segment *segment, const int64_t *rows, size_t count) {
    if (!count) return;
    uint16_t *live = duplicate(pool, segment->codes.allowed, segment->codes.blocks, sizeof *live);
    int64_t *removed = NEW(pool, int64_t, segment->removed_count + count);
    for (size_t i = 0; i < segment->removed_count; i++) removed[i] = segment->removed[i];
    segment->codes.allowed = live;
    segment->removed = removed;
    for (const int64_t *row = rows; row < rows + count; row++) {
        size_t position = code_position(segment, (size_t)*row);
        if (is_live(segment, (size_t)*row)) removed[segment->removed_count++] = *row;
        live[position / BLOCK] &= (uint16_t) ~(1u << position % BLOCK);
    }
    segment->vectors = duplicate(pool, segment->vectors, segment->vectors_count, sizeof(Vectors));
    for (size_t i = 0; i < segment->vectors_count; i++) remove_vectors(pool, segment, segment->vectors + i);
}

void fail_as_damaged(void) {
    fail("the index beside the store is damaged. Close this database, and run `hashdb verify`, which removes it");
}
