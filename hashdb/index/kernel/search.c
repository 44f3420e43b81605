#include "search.h"

#include <stdlib.h>

bool read_row_keys(ArrayFile *file, RowKeys *keys) {
    size_t rows = array_length(file, "arrivals", 4);
    *keys = (RowKeys){rows, take_array(file, "arrivals", 4, rows, 1),
                      array_length(file, "ids", 8) ? take_array(file, "ids", 8, rows, 1) : NULL};
    return rows > 0 && file->sound;
}

bool read_code_blocks(ArrayFile *file, CodeBlocks *blocks) {
    size_t count = array_length(file, "present", 2), starts = array_length(file, "group_starts", 4);
    size_t words = count ? array_length(file, "codes", 8) / (count * BLOCK) : 0;
    if (!words || words > MAX_WORDS || count > UINT32_MAX) return false;
    *blocks = (CodeBlocks){.words = words,
                           .blocks = count,
                           .codes = take_array(file, "codes", 8, words * count, BLOCK),
                           .arrivals = take_array(file, "arrivals", 4, count, BLOCK),
                           .present = take_array(file, "present", 2, count, 1)};
    blocks->allowed = blocks->present;
    if (starts > 1) {
        blocks->groups = starts - 1;
        blocks->block_masks = take_array(file, "block_masks", 8, 2 * words, count + BLOCK);
        blocks->block_firsts = take_array(file, "block_firsts", 4, count, 1);
        blocks->group_masks = take_array(file, "group_masks", 8, 2 * words, blocks->groups + BLOCK);
        blocks->group_starts = take_array(file, "group_starts", 4, starts, 1);
    }
    return file->sound;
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

/* Arrivals rise by at least one a row, so the gaps among them bound the row. With none, it is found at once. */
static size_t row_of(const RowKeys *keys, int64_t arrival) {
    int64_t last = (int64_t)keys->rows - 1;
    int64_t low = last - (keys->arrivals[last] - arrival), high = arrival - keys->arrivals[0];
    low = low < 0 ? 0 : low;
    high = high > last ? last : high;
    while (low <= high) {
        int64_t middle = low + (high - low) / 2;
        if (keys->arrivals[middle] == arrival) return (size_t)middle;
        if (keys->arrivals[middle] < arrival)
            low = middle + 1;
        else
            high = middle - 1;
    }
    return SIZE_MAX;
}

bool locate(const RowKeys *segments, size_t count, int64_t arrival, int64_t *row, int64_t *id) {
    if (arrival < 0 || arrival > UINT32_MAX) return false;
    while (count--) {
        size_t found = row_of(segments + count, arrival);
        if (found == SIZE_MAX) continue;
        *id = segments[count].ids ? segments[count].ids[found] : 0;
        while (count--) found += segments[count].rows;
        *row = (int64_t)found;
        return true;
    }
    return false;
}
