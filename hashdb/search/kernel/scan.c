/* Which blocks to read, and what to keep from them. */
#include <stdlib.h>

#include "kernel.h"

#define BUCKETS 256
/* How many blocks ahead to ask for memory. One core waits on latency long before it uses up the bandwidth. */
#define AHEAD 4

/* One query on one segment. */
typedef struct {
    const Segment *segment;
    const Query *query;
    Measure *measure;
    Best *best;
    uint64_t shared_word, shared_distance; /* the last word 0 that a whole block had in common, and its distance */
} Search;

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
        if (word == 0) query->leading = query->count;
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

static size_t in_lanes(size_t count) { return (count + LANES - 1) / LANES; }

static inline void prefetch(const uint64_t *lanes, size_t stride, size_t first_word, size_t words) {
    for (size_t word = first_word; word < words; word++)
        for (size_t lane = 0; lane < LANES; lane += 8) __builtin_prefetch(lanes + word * stride + lane);
}

/* Reads the terms from `skipped` on. The ones before it are known to add up to `known` in every lane. */
static inline void scan_block(const Search *search, size_t block, size_t skipped, uint64_t known) {
    const Segment *segment = search->segment;
    Best *best = search->best;
    if (!segment->allowed[block]) return;
    uint64_t distances[LANES];
    const uint64_t *codes = segment->codes + block * LANES;
    uint64_t near = search->measure(codes, codes, segment->blocks * LANES, search->query->terms + skipped,
                                    search->query->count - skipped, (best->worst >> 32) - known, distances);
    best->blocks_read++;
    for (near &= segment->allowed[block]; near; near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near);
        uint64_t key = (known + distances[lane]) << 32 | segment->arrivals[block * LANES + lane];
        if (key < best->worst) keep(best, key);
    }
}

static uint64_t leading_distance(const Query *query, uint64_t word) {
    uint64_t distance = 0;
    for (const Term *term = query->terms; term < query->terms + query->leading; term++)
        distance += (uint64_t)__builtin_popcountll((word ^ term->bits) & term->mask) << term->shift;
    return distance;
}

static void scan_group(Search *search, size_t group) {
    const Segment *segment = search->segment;
    const Query *query = search->query;
    const Best *best = search->best;
    size_t stride = in_lanes(segment->blocks) * LANES, first = group * LANES, open[LANES], count = 0;
    const uint64_t *all = segment->block_masks + first, *any = all + segment->words * stride;
    uint64_t bounds[LANES];
    for (uint64_t near = search->measure(all, any, stride, query->terms, query->count, best->worst >> 32, bounds); near;
         near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near);
        if (first + lane < segment->blocks) open[count++] = lane;
    }
    for (size_t i = 0, asked = 0; i < count; i++) {
        for (; asked < count && asked <= i + AHEAD; asked++)
            prefetch(segment->codes + (first + open[asked]) * LANES, segment->blocks * LANES,
                     all[open[asked]] == any[open[asked]], segment->words);
        size_t lane = open[i], block = first + lane;
        /* A block that can only tie is skipped too, unless it holds an earlier arrival. */
        if (bounds[lane] >= best->worst >> 32 && (bounds[lane] << 32 | segment->block_firsts[block]) >= best->worst)
            continue;
        if (all[lane] != any[lane]) {
            scan_block(search, block, 0, 0);
            continue;
        }
        /* Items of one class share word 0, so it need not be read. */
        if (all[lane] != search->shared_word)
            search->shared_distance = leading_distance(query, search->shared_word = all[lane]);
        scan_block(search, block, query->leading, search->shared_distance);
    }
}

/* Visits groups roughly from the lowest bound up, so that the limit falls before the far ones are reached. */
static void scan_pruned(Search *search, size_t part, size_t parts) {
    const Segment *segment = search->segment;
    const Query *query = search->query;
    size_t groups = in_lanes(segment->blocks), stride = in_lanes(groups) * LANES;
    uint64_t *bounds = malloc((stride + groups) * sizeof *bounds);
    if (!bounds) {
        search->best->out_of_memory = 1;
        return;
    }
    uint64_t *order = bounds + stride, highest = 0;
    const uint64_t *all = segment->group_masks, *any = all + segment->words * stride;
    for (size_t at = 0; at < stride; at += LANES)
        search->measure(all + at, any + at, stride, query->terms, query->count, UINT32_MAX, bounds + at);
    for (size_t group = 0; group < groups; group++) highest |= bounds[group];
    int coarse = 0;
    while (highest >> coarse >= BUCKETS) coarse++;

    size_t starts[BUCKETS + 1] = {0};
    for (size_t group = part; group < groups; group += parts) starts[(bounds[group] >> coarse) + 1]++;
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) starts[bucket + 1] += starts[bucket];
    for (size_t group = part; group < groups; group += parts) order[starts[bounds[group] >> coarse]++] = group;
    for (size_t i = 0; i < starts[BUCKETS]; i++) {
        if (bounds[order[i]] > search->best->worst >> 32) continue;
        if (i + 1 < starts[BUCKETS])
            prefetch(segment->block_masks + order[i + 1] * LANES, groups * LANES, 0, 2 * segment->words);
        scan_group(search, order[i]);
    }
    free(bounds);
}

void scan(const Segment *segment, const Query *query, Measure *measure, size_t part, size_t parts, Best *best) {
    Search search = {segment, query, measure, best, 0, leading_distance(query, 0)};
    if (segment->block_masks) {
        scan_pruned(&search, part, parts);
        return;
    }
    for (size_t block = segment->blocks * part / parts, end = segment->blocks * (part + 1) / parts; block < end; block++) {
        if (block + AHEAD < end)
            prefetch(segment->codes + (block + AHEAD) * LANES, segment->blocks * LANES, 0, segment->words);
        scan_block(&search, block, 0, 0);
    }
}
