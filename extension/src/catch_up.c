#include "catch_up.h"

#include <stdlib.h>
#include <string.h>

static _Noreturn void fail_as_inconsistent(void) { fail("the store's tables do not agree. Run `hashdb verify`"); }

typedef struct {
    Id id;
    uint32_t row;
} RowId;

static int by_id(const void *a, const void *b) { return compare_ids(((const RowId *)a)->id, ((const RowId *)b)->id); }

static void copy_text_ids(Pool *pool, Segment *segment, List items) {
    int64_t *starts = NEW(pool, int64_t, items.count + 1);
    for (size_t row = 0; row < items.count; row++)
        starts[row + 1] = starts[row] + (int64_t)text_at(field(items, ITEM_TEXT), items.first + row).size;
    char *bytes = NEW(pool, char, (size_t)starts[items.count]);
    for (size_t row = 0; row < items.count; row++) {
        Text id = text_at(field(items, ITEM_TEXT), items.first + row);
        memcpy(bytes + starts[row], id.bytes, id.size);
    }
    segment->id_starts = starts;
    segment->id_text = (Text){bytes, (size_t)starts[items.count]};
}

static void copy_ids(Pool *pool, Segment *segment, List items, Pool *scratch) {
    if (is_null(field(items, ITEM_TEXT), items.first)) {
        List numbers = {field(items, ITEM_NUMBER), items.first, items.count};
        segment->keys.ids = duplicate(pool, numbers_of(numbers, 8, items.count), items.count, 8);
    } else {
        copy_text_ids(pool, segment, items);
    }
    RowId *sorted = NEW(scratch, RowId, items.count);
    for (size_t row = 0; row < items.count; row++) sorted[row] = (RowId){id_of(segment, row), (uint32_t)row};
    qsort(sorted, items.count, sizeof *sorted, by_id);
    uint32_t *order = NEW(pool, uint32_t, items.count);
    for (size_t i = 0; i < items.count; i++) order[i] = sorted[i].row;
    segment->id_order = order;
}

/* In order of arrival, which a scan reads from end to end. */
static void copy_codes(Pool *pool, Segment *segment, List items, size_t words) {
    size_t blocks = (items.count + BLOCK - 1) / BLOCK;
    uint64_t *codes = NEW(pool, uint64_t, words * blocks * BLOCK);
    uint32_t *arrivals = NEW(pool, uint32_t, blocks * BLOCK), *positions = NEW(pool, uint32_t, items.count);
    uint16_t *present = NEW(pool, uint16_t, blocks);
    for (size_t row = 0; row < items.count; row++) {
        int64_t arrival = integer_at(field(items, ITEM_ARRIVAL), items.first + row);
        if (arrival < (row ? arrivals[row - 1] + INT64_C(1) : 0) || arrival > UINT32_MAX) fail_as_inconsistent();
        const uint64_t *code = numbers_of(list_at(field(items, ITEM_CODE), items.first + row), 8, words);
        for (size_t word = 0; word < words; word++) codes[word * blocks * BLOCK + row] = code[word];
        arrivals[row] = (uint32_t)arrival;
        positions[row] = (uint32_t)row;
        present[row / BLOCK] |= (uint16_t)(1u << row % BLOCK);
    }
    segment->keys = (RowKeys){.rows = items.count, .arrivals = arrivals};
    segment->codes =
        (CodeBlocks){.words = words, .blocks = blocks, .codes = codes, .arrivals = arrivals, .allowed = present};
    segment->code_positions = positions;
}

/* Each class's label as an id, and its number as the row. */
static const RowId *sorted_classes(Pool *pool, List classes) {
    RowId *sorted = NEW(pool, RowId, classes.count);
    for (size_t i = 0; i < classes.count; i++) {
        int64_t number = integer_at(field(classes, CLASS_NUMBER), classes.first + i);
        if (number < 0 || number >= MAX_CLASSES) fail_as_inconsistent();
        sorted[i] = (RowId){{.text = text_at(field(classes, CLASS_LABEL), classes.first + i)}, (uint32_t)number};
    }
    qsort(sorted, classes.count, sizeof *sorted, by_id);
    return sorted;
}

/* As class numbers. A label that is no class's is left out. */
static void copy_labels(Pool *pool, Segment *segment, List items, List classes, Pool *scratch) {
    const RowId *known = sorted_classes(scratch, classes);
    size_t room = 0, taken = 0;
    for (size_t row = 0; row < items.count; row++) room += list_at(field(items, ITEM_LABELS), items.first + row).count;
    uint32_t *starts = NEW(pool, uint32_t, items.count + 1), *numbers = NEW(pool, uint32_t, room);
    for (size_t row = 0; row < items.count; row++) {
        List labels = list_at(field(items, ITEM_LABELS), items.first + row);
        for (size_t i = 0; i < labels.count; i++) {
            const RowId label = {.id.text = text_at(labels.items, labels.first + i)};
            const RowId *found = bsearch(&label, known, classes.count, sizeof *known, by_id);
            if (found) numbers[taken++] = found->row;
        }
        starts[row + 1] = (uint32_t)taken;
    }
    segment->labels = (Labels){starts, numbers, taken};
}

static void refuse_too_many(const Snapshot *snapshot, size_t rows) {
    size_t values = VALUES_A_ROW;
    for (size_t i = 0; snapshot->keeps_features && i < snapshot->modality_count; i++)
        values += snapshot->modalities[i].versions->features->width;
    if (rows > FOLDER_ITEMS && rows > MOST_VALUES / values)
        fail(
            "too many of the store's items are not in an index folder that can be read. Close this database and search "
            "it "
            "once with `hashdb query`, which makes the folder. For a database in memory, or without "
            "enable_external_access, use hashdb.register or hashdb_search");
}

static void remove_deleted(Pool *pool, Segment *segment, List deleted, Pool *scratch) {
    int64_t *rows = NEW(scratch, int64_t, deleted.count);
    size_t count = 0;
    for (size_t i = 0; i < deleted.count; i++) {
        size_t row = row_with_arrival(segment, integer_at(deleted.items, deleted.first + i));
        if (row != SIZE_MAX) rows[count++] = (int64_t)row;
    }
    remove_rows(pool, segment, rows, count);
}

void catch_up(Snapshot *snapshot, const Changes *changes, Pool *scratch) {
    const Snapshot *base = snapshot->base;
    const List settings = changes->settings;
    Pool *pool = &snapshot->pool;
    if (settings.count != 1) fail_as_inconsistent();
    snapshot->keeps_features = flag_at(field(settings, SETTING_KEEP_FEATURES), settings.first);
    set_bits(snapshot, integer_at(field(settings, SETTING_BITS), settings.first),
             integer_at(field(settings, SETTING_DETAIL_BITS), settings.first));
    if (base && (base->bits != snapshot->bits || base->keeps_features != snapshot->keeps_features))
        fail_as_inconsistent();

    if (base && !changes->versions.count) {
        snapshot->modalities = base->modalities;
        snapshot->modality_count = base->modality_count;
    } else {
        read_functions(snapshot, changes->versions, changes->weights);
    }

    snapshot->segments = NEW(pool, Segment, (base ? base->segment_count : 0) + 1);
    for (size_t s = 0; base && s < base->segment_count; s++) {
        snapshot->segments[snapshot->segment_count++] = base->segments[s];
        remove_deleted(pool, snapshot->segments + s, changes->deleted, scratch);
    }
    if (!changes->items.count) return;
    refuse_too_many(snapshot, changes->items.count);
    Segment *arriving = snapshot->segments + snapshot->segment_count++;
    copy_codes(pool, arriving, changes->items, (snapshot->bits + 63) / 64);
    copy_ids(pool, arriving, changes->items, scratch);
    copy_labels(pool, arriving, changes->items, changes->classes, scratch);
    sketch_vectors(snapshot, arriving, changes->vectors, scratch);
}
