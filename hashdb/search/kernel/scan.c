/* Which blocks to read, and what to keep from them. */
#include <stdlib.h>

#include "kernel.h"

#define BUCKETS 256

void prepare_query(Query *query, const int16_t *weights, size_t bits) {
    query->count = 0;
    for (size_t word = 0; word * 64 < bits; word++) {
        uint64_t wanted = 0, planes[MAX_PLANES] = {0};
        for (size_t b = 0; b < 64 && word * 64 + b < bits; b++) {
            int weight = weights[word * 64 + b];
            wanted |= (uint64_t)(weight > 0) << b;
            for (unsigned size = (unsigned)abs(weight), plane = 0; size; size >>= 1, plane++)
                planes[plane] |= (uint64_t)(size & 1) << b;
        }
        for (size_t plane = 0; plane < MAX_PLANES; plane++)
            if (planes[plane]) query->terms[query->count++] = (Term){wanted, planes[plane], plane, word};
    }
}

static void sift_down(uint64_t *heap, size_t count, size_t at) {
    uint64_t key = heap[at];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] > heap[child];
        if (heap[child] <= key) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

/* The keys are a plain list that grows until it holds k, so a huge k costs only the rows found. Then a max-heap. */
static void keep(Best *best, uint64_t key) {
    if (best->count == best->k) {
        best->keys[0] = key;
        sift_down(best->keys, best->count, 0);
    } else {
        if (best->count == best->room) {
            size_t room = 2 * best->room + LANES;
            uint64_t *keys = realloc(best->keys, room * sizeof *keys);
            if (!keys) {
                best->out_of_memory = 1;
                return;
            }
            best->keys = keys;
            best->room = room;
        }
        best->keys[best->count++] = key;
        if (best->count < best->k) return;
        for (size_t at = best->count / 2; at-- > 0;) sift_down(best->keys, best->count, at);
    }
    best->worst = best->keys[0];
}

static inline void scan_block(const Segment *segment, size_t block, const Query *query, Measure *measure, Best *best) {
    if (!segment->allowed[block]) return;
    uint64_t distances[LANES];
    const uint64_t *codes = segment->codes + block * segment->words * LANES;
    uint64_t near = measure(codes, codes, query, best->worst >> 32, distances) & segment->allowed[block];
    best->blocks_read++;
    for (; near; near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near);
        uint64_t key = distances[lane] << 32 | segment->arrivals[block * LANES + lane];
        if (key < best->worst) keep(best, key);
    }
}

static uint64_t measure_masks(const uint64_t *masks, size_t at, size_t words, const Query *query, Measure *measure,
                              uint64_t limit, uint64_t bounds[LANES]) {
    const uint64_t *all = masks + at * 2 * words * LANES;
    return measure(all, all + words * LANES, query, limit, bounds);
}

static void scan_group(const Segment *segment, size_t group, const Query *query, Measure *measure, Best *best) {
    uint64_t bounds[LANES];
    uint64_t open = measure_masks(segment->block_masks, group, segment->words, query, measure, best->worst >> 32, bounds);
    for (; open; open &= open - 1) {
        size_t lane = (size_t)__builtin_ctzll(open), block = group * LANES + lane;
        if (block >= segment->blocks) break;
        /* A block that can only tie is skipped too, unless it holds an earlier arrival. */
        if (bounds[lane] < best->worst >> 32 || (bounds[lane] << 32 | segment->block_firsts[block]) < best->worst)
            scan_block(segment, block, query, measure, best);
    }
}

/* Visits groups roughly from the lowest bound up, so that the limit falls before the far ones are reached. */
static void scan_pruned(const Segment *segment, const Query *query, Measure *measure, size_t part, size_t parts,
                        Best *best) {
    size_t groups = (segment->blocks + LANES - 1) / LANES, tops = (groups + LANES - 1) / LANES;
    uint64_t *bounds = malloc((tops * LANES + groups) * sizeof *bounds);
    if (!bounds) {
        best->out_of_memory = 1;
        return;
    }
    uint64_t *order = bounds + tops * LANES, highest = 0;
    for (size_t top = 0; top < tops; top++)
        measure_masks(segment->group_masks, top, segment->words, query, measure, UINT32_MAX, bounds + top * LANES);
    for (size_t group = 0; group < groups; group++) highest |= bounds[group];
    int coarse = 0;
    while (highest >> coarse >= BUCKETS) coarse++;

    size_t starts[BUCKETS + 1] = {0};
    for (size_t group = part; group < groups; group += parts) starts[(bounds[group] >> coarse) + 1]++;
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) starts[bucket + 1] += starts[bucket];
    for (size_t group = part; group < groups; group += parts) order[starts[bounds[group] >> coarse]++] = group;
    for (size_t i = 0; i < starts[BUCKETS]; i++)
        if (bounds[order[i]] <= best->worst >> 32) scan_group(segment, order[i], query, measure, best);
    free(bounds);
}

void scan(const Segment *segment, const Query *query, Measure *measure, size_t part, size_t parts, Best *best) {
    if (segment->block_masks) {
        scan_pruned(segment, query, measure, part, parts, best);
        return;
    }
    for (size_t first = part * LANES; first < segment->blocks; first += parts * LANES)
        for (size_t block = first; block < first + LANES && block < segment->blocks; block++)
            scan_block(segment, block, query, measure, best);
}
