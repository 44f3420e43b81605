#include "search.h"

#include <stdlib.h>
#include <string.h>

bool read_row_keys(ArrayFile *file, RowKeys *keys) {
    size_t rows = array_length(file, "arrivals", 4), size = array_length(file, "id_text", 1);
    *keys = (RowKeys){.file = file,
                      .rows = rows,
                      .arrivals = take_unchecked(file, "arrivals", 4, rows, 1),
                      .id_order = take_unchecked(file, "id_order", 4, rows, 1)};
    if (array_length(file, "ids", 8)) {
        keys->ids = take_unchecked(file, "ids", 8, rows, 1);
    } else {
        keys->id_starts = take_unchecked(file, "id_starts", 8, rows + 1, 1);
        keys->id_text = (Text){take_unchecked(file, "id_text", 1, size, 1), size};
    }
    return rows > 0 && is_sound(file);
}

bool read_code_blocks(ArrayFile *file, CodeBlocks *blocks) {
    size_t count = array_length(file, "present", 2), starts = array_length(file, "group_starts", 4);
    size_t words = count ? array_length(file, "codes", 8) / (count * BLOCK) : 0;
    if (!words || words > MAX_WORDS || count > UINT32_MAX) return false;
    *blocks = (CodeBlocks){.file = file,
                           .words = words,
                           .blocks = count,
                           .codes = take_unchecked(file, "codes", 8, words * count, BLOCK),
                           .arrivals = take_unchecked(file, "arrivals", 4, count, BLOCK),
                           .present = take_array(file, "present", 2, count, 1)};
    blocks->allowed = blocks->present;
    if (starts < 2) /* every search reads it all */
        return is_sound(file) && INTACT(file, blocks->codes, words * count * BLOCK) &&
               INTACT(file, blocks->arrivals, count * BLOCK);
    blocks->groups = starts - 1;
    blocks->block_masks = take_unchecked(file, "block_masks", 8, 2 * words, count + BLOCK);
    blocks->block_firsts = take_unchecked(file, "block_firsts", 4, count, 1);
    blocks->group_masks = take_array(file, "group_masks", 8, 2 * words, blocks->groups + BLOCK);
    blocks->group_starts = take_array(file, "group_starts", 4, starts, 1);
    return is_sound(file) && count_runs(file, blocks->groups);
}

static bool make_room(Hits *hits, size_t more) {
    if (hits->count + more <= hits->room) return true;
    size_t room = 2 * hits->room + more;
    void *queries = realloc(hits->queries, room * sizeof *hits->queries);
    if (queries) hits->queries = queries;
    void *arrivals = realloc(hits->arrivals, room * sizeof *hits->arrivals);
    if (arrivals) hits->arrivals = arrivals;
    void *distances = realloc(hits->distances, room * sizeof *hits->distances);
    if (distances) hits->distances = distances;
    if (!queries || !arrivals || !distances) return false;
    hits->room = room;
    return true;
}

static int ascending(const void *a, const void *b) {
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

bool nearest_codes(const CodeBlocks *segments, size_t count, const CodeSearch *search, int64_t first_query,
                   const Path *path, Hits *hits) {
    for (size_t q = 0; q < search->queries; q++) {
        int64_t base = search->bases[q];
        if (base < 0 || base > search->radius) continue;
        Query query;
        prepare_query(&query, search->weights + q * search->bits, search->bits);
        Best best = {.k = search->k, .worst = (uint64_t)(search->radius - base) << 32 | UINT32_MAX};
        for (size_t s = 0; s < count; s++) scan(segments + s, &query, path, search->part, search->parts, &best);
        bool kept = !best.out_of_memory && make_room(hits, best.count);
        if (kept && best.count) qsort(best.keys, best.count, sizeof *best.keys, ascending);
        for (size_t i = 0; kept && i < best.count; i++, hits->count++) {
            hits->queries[hits->count] = first_query + (int64_t)q;
            hits->arrivals[hits->count] = (uint32_t)best.keys[i];
            hits->distances[hits->count] = (int32_t)(base + (int64_t)(best.keys[i] >> 32));
        }
        hits->blocks_read += best.blocks_read;
        free(best.keys);
        if (!kept) return false;
    }
    return true;
}

void free_hits(Hits *hits) {
    free(hits->queries);
    free(hits->arrivals);
    free(hits->distances);
}

static int64_t checked(const RowKeys *keys, const uint32_t *item) { return INTACT(keys->file, item, 1) ? *item : 0; }

/* Arrivals rise by at least one a row, so the gaps among them bound the row. With none, it is found at once. */
size_t row_with_arrival(const RowKeys *keys, int64_t arrival) {
    if (arrival < 0 || arrival > UINT32_MAX) return SIZE_MAX;
    int64_t last = (int64_t)keys->rows - 1;
    int64_t low = last - (checked(keys, keys->arrivals + last) - arrival);
    int64_t high = arrival - checked(keys, keys->arrivals);
    low = low < 0 ? 0 : low;
    high = high > last ? last : high;
    while (low <= high) {
        int64_t middle = low + (high - low) / 2, found = checked(keys, keys->arrivals + middle);
        if (found == arrival) return (size_t)middle;
        if (found < arrival)
            low = middle + 1;
        else
            high = middle - 1;
    }
    return SIZE_MAX;
}

Id id_of(const RowKeys *keys, size_t row) {
    if (row < keys->rows && keys->ids && INTACT(keys->file, keys->ids + row, 1)) return (Id){.number = keys->ids[row]};
    if (row < keys->rows && !keys->ids && INTACT(keys->file, keys->id_starts + row, 2)) {
        uint64_t start = (uint64_t)keys->id_starts[row], end = (uint64_t)keys->id_starts[row + 1];
        if (start <= end && end <= keys->id_text.size && intact(keys->file, keys->id_text.bytes + start, end - start))
            return (Id){.text = {keys->id_text.bytes + start, end - start}};
    }
    keys->file->damaged = true;
    return (Id){0};
}

static int compare_ids(Id a, Id b) {
    if (a.number != b.number) return a.number > b.number ? 1 : -1;
    size_t shared = a.text.size < b.text.size ? a.text.size : b.text.size;
    int order = shared ? memcmp(a.text.bytes, b.text.bytes, shared) : 0;
    return order ? order : (a.text.size > b.text.size) - (a.text.size < b.text.size);
}

size_t row_with_id(const RowKeys *keys, Id id) {
    for (size_t low = 0, high = keys->rows; low < high;) {
        size_t middle = low + (high - low) / 2, row = (size_t)checked(keys, keys->id_order + middle);
        int order = compare_ids(id_of(keys, row), id);
        if (!order) return row < keys->rows ? row : SIZE_MAX;
        if (order < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return SIZE_MAX;
}
