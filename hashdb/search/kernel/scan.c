/* Which blocks to read, and what to keep from them. */
#include <stdlib.h>

#include "kernel.h"

#define BUCKETS 256
/* One core waits on memory's latency long before it uses up the bandwidth, so memory is asked for ahead of its use. */
#define BLOCKS_AHEAD 16
/* If the masks skip next to nothing in this many groups, reading them is waste, and the rest is scanned in order. */
#define TRIAL_GROUPS 256

/* One query on one segment. */
typedef struct {
    const Segment *segment;
    const Query *query;
    Measure *measure;
    Best *best;
} Search;

/* Blocks to read. The terms before `skipped` are known to add up to `known` for all of their codes. */
typedef struct {
    size_t starts[LANES], count, skipped;
    uint64_t known;
} Blocks;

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

static Sets masks_of(const uint64_t *masks, size_t words, size_t count) {
    size_t stride = in_lanes(count) * LANES;
    return (Sets){masks, masks + words * stride, stride};
}

static inline void prefetch(const uint64_t *first, size_t count, size_t stride, size_t words) {
    for (size_t word = 0; word < words; word++)
        for (size_t i = 0; i < count; i += 8) __builtin_prefetch(first + word * stride + i);
}

/* The LANES entries from `first`. */
static inline uint64_t measure_run(const Search *search, const Sets *sets, size_t first, uint64_t limit,
                                   uint64_t distances[LANES]) {
    const size_t starts[AT_ONCE] = {first, first + BLOCK, first + 2 * BLOCK, first + 3 * BLOCK};
    return search->measure(sets, starts, search->query->terms, search->query->count, limit, distances);
}

/* Up to AT_ONCE blocks. */
static inline void scan_blocks(const Search *search, const size_t *given, size_t count, size_t skipped, uint64_t known) {
    const Segment *segment = search->segment;
    const Sets codes = {segment->codes, segment->codes, segment->blocks * BLOCK};
    Best *best = search->best;
    if (known > best->worst >> 32) return;
    size_t starts[AT_ONCE];
    for (size_t i = 0; i < AT_ONCE; i++) starts[i] = given[i < count ? i : 0];
    uint64_t distances[LANES], near = search->measure(&codes, starts, search->query->terms + skipped,
                                                      search->query->count - skipped, (best->worst >> 32) - known, distances);
    best->blocks_read += count;
    if (!near) return;
    uint64_t allowed = 0;
    for (size_t i = 0; i < count; i++) allowed |= (uint64_t)segment->allowed[starts[i] / BLOCK] << i * BLOCK;
    for (near &= allowed; near; near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near);
        uint64_t key = (known + distances[lane]) << 32 | segment->arrivals[starts[lane / BLOCK] + lane % BLOCK];
        if (key < best->worst) keep(best, key);
    }
}

static void scan_in_order(const Search *search, size_t block, size_t end) {
    const Segment *segment = search->segment;
    for (; block < end; block += AT_ONCE) {
        const size_t at = block * BLOCK, starts[AT_ONCE] = {at, at + BLOCK, at + 2 * BLOCK, at + 3 * BLOCK};
        if (block + BLOCKS_AHEAD + AT_ONCE <= segment->blocks)
            prefetch(segment->codes + at + BLOCKS_AHEAD * BLOCK, LANES, segment->blocks * BLOCK, segment->words);
        if (end - block >= AT_ONCE) scan_blocks(search, starts, AT_ONCE, 0, 0);
        else scan_blocks(search, starts, end - block, 0, 0);
    }
}

/* Lists a group's blocks that may hold a hit, and asks memory for them. */
static void open_group(const Search *search, size_t group, Blocks *open) {
    const Segment *segment = search->segment;
    const Query *query = search->query;
    const Sets blocks = masks_of(segment->block_masks, segment->words, segment->blocks);
    const Sets groups = masks_of(segment->group_masks, segment->words, in_lanes(segment->blocks));
    uint64_t worst = search->best->worst, bounds[LANES];
    uint64_t near = measure_run(search, &blocks, group * LANES, worst >> 32, bounds);
    open->count = open->skipped = open->known = 0;
    if (!near) return;

    /* Items of one class share word 0, which then need not be read. */
    size_t shared = groups.all[group] == groups.any[group], stride = segment->blocks * BLOCK;
    for (const Term *term = query->terms; shared && open->skipped < query->leading; term++, open->skipped++)
        open->known += (uint64_t)__builtin_popcountll((groups.all[group] ^ term->bits) & term->mask) << term->shift;
    for (; near; near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near), block = group * LANES + lane;
        if (block >= segment->blocks) break;
        /* A block that can only tie is skipped too, unless it holds an earlier arrival. */
        if (bounds[lane] == worst >> 32 && segment->block_firsts[block] >= (uint32_t)worst) continue;
        if (!segment->allowed[block]) continue;
        open->starts[open->count++] = block * BLOCK;
        prefetch(segment->codes + shared * stride + block * BLOCK, BLOCK, stride, segment->words - shared);
    }
}

static void scan_open(const Search *search, const Blocks *open) {
    for (size_t i = 0; i < open->count; i += AT_ONCE)
        scan_blocks(search, open->starts + i, open->count - i < AT_ONCE ? open->count - i : AT_ONCE, open->skipped, open->known);
}

/* Fills in each group's bound, and lists this part's groups roughly from the lowest bound up. */
static size_t order_groups(const Search *search, size_t part, size_t parts, uint64_t *bounds, uint32_t *order) {
    size_t groups = in_lanes(search->segment->blocks);
    const Sets masks = masks_of(search->segment->group_masks, search->segment->words, groups);
    uint64_t highest = 0;
    for (size_t first = 0; first < groups; first += LANES) measure_run(search, &masks, first, UINT32_MAX, bounds + first);
    for (size_t group = 0; group < groups; group++) highest |= bounds[group];
    int coarse = 0;
    while (highest >> coarse >= BUCKETS) coarse++;

    uint32_t starts[BUCKETS + 1] = {0};
    for (size_t group = part; group < groups; group += parts) starts[(bounds[group] >> coarse) + 1]++;
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) starts[bucket + 1] += starts[bucket];
    for (size_t group = part; group < groups; group += parts) order[starts[bounds[group] >> coarse]++] = (uint32_t)group;
    return starts[BUCKETS];
}

/* Near groups go first, so that the limit has fallen before the far ones are reached. Each group's blocks are read
 * only after the next group has been opened, which gives memory time to answer. */
static void scan_pruned(const Search *search, size_t part, size_t parts) {
    const Segment *segment = search->segment;
    Best *best = search->best;
    size_t groups = in_lanes(segment->blocks), padded = in_lanes(groups) * LANES;
    uint64_t *bounds = malloc(padded * (sizeof *bounds + sizeof(uint32_t)));
    if (!bounds) {
        best->out_of_memory = 1;
        return;
    }
    uint32_t *order = (uint32_t *)(bounds + padded);
    size_t count = order_groups(search, part, parts, bounds, order), opened = 0, offered = 0, i = 0;
    Blocks open[2];
    open[0].count = open[1].count = 0;
    for (; i < count; i++) {
        uint64_t limit = best->worst >> 32;
        if (bounds[order[i]] > limit) continue;
        if (opened == TRIAL_GROUPS && offered > TRIAL_GROUPS * LANES * 9 / 10 && bounds[order[count - 1]] < limit) break;
        if (i + 1 < count) prefetch(segment->block_masks + order[i + 1] * LANES, LANES, groups * LANES, 2 * segment->words);
        open_group(search, order[i], &open[opened % 2]);
        offered += open[opened++ % 2].count;
        scan_open(search, &open[opened % 2]);
        bounds[order[i]] = UINT64_MAX;
    }
    scan_open(search, &open[(opened + 1) % 2]);
    for (size_t group = part; i < count && group < groups; group += parts)
        if (bounds[group] <= best->worst >> 32)
            scan_in_order(search, group * LANES, group + 1 < groups ? (group + 1) * LANES : segment->blocks);
    free(bounds);
}

void scan(const Segment *segment, const Query *query, Measure *measure, size_t part, size_t parts, Best *best) {
    const Search search = {segment, query, measure, best};
    if (segment->block_masks) scan_pruned(&search, part, parts);
    else scan_in_order(&search, segment->blocks * part / parts, segment->blocks * (part + 1) / parts);
}
