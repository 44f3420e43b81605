/* Which blocks to read, and what to keep from them. */
#include <stdlib.h>

#include "kernel.h"

#define BUCKETS 256
/* How many groups before its use memory is asked for. */
#define GROUPS_AHEAD 4
/* If the masks skip next to nothing in this many groups, reading them is waste, and the rest is scanned in order. */
#define TRIAL_GROUPS 64

/* One query on one segment. */
typedef struct {
    const Segment *segment;
    const Query *query;
    const Path *path;
    Best *best;
    Sets blocks, groups; /* their masks, if the segment is arranged */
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

/* The LANES entries from `first`. */
static inline uint64_t measure_run(const Search *search, const Sets *sets, size_t first, size_t skipped, uint64_t limit,
                                   uint64_t distances[LANES]) {
    const size_t starts[AT_ONCE] = {first, first + BLOCK, first + 2 * BLOCK, first + 3 * BLOCK};
    return search->path->measure(sets, starts, search->query->terms + skipped, search->query->count - skipped, limit,
                                 distances);
}

/* Up to AT_ONCE blocks. */
static inline void scan_blocks(const Search *search, const size_t *given, size_t count, size_t skipped,
                               uint64_t known) {
    const Segment *segment = search->segment;
    const Sets codes = {segment->codes, segment->codes, segment->blocks * BLOCK};
    Best *best = search->best;
    if (known > best->worst >> 32) return;
    size_t starts[AT_ONCE];
    for (size_t i = 0; i < AT_ONCE; i++) starts[i] = given[i < count ? i : 0];
    uint64_t distances[LANES],
        near = search->path->measure(&codes, starts, search->query->terms + skipped, search->query->count - skipped,
                                     (best->worst >> 32) - known, distances);
    if (!near) return;
    uint64_t allowed = 0;
    for (size_t i = 0; i < count; i++) allowed |= (uint64_t)segment->allowed[starts[i] / BLOCK] << i * BLOCK;
    for (near &= allowed; near; near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near);
        uint64_t key = (known + distances[lane]) << 32 | segment->arrivals[starts[lane / BLOCK] + lane % BLOCK];
        if (key < best->worst) keep(best, key);
    }
}

static void scan_in_order(const Search *search, size_t first_block, size_t end_block) {
    const Segment *segment = search->segment;
    for (size_t at = first_block * BLOCK, end = end_block * BLOCK; at < end; at += LANES) {
        at = search->path->pass_over(segment->codes, segment->blocks * BLOCK, segment->words, at, end, search->query,
                                     search->best->worst >> 32);
        const size_t starts[AT_ONCE] = {at, at + BLOCK, at + 2 * BLOCK, at + 3 * BLOCK};
        if (at < end) scan_blocks(search, starts, end - at < LANES ? (end - at) / BLOCK : AT_ONCE, 0, 0);
    }
    search->best->blocks_read += end_block - first_block;
}

/* Items of one class share word 0, so in most groups neither it nor its masks need be read. */
static inline size_t shared_words(const Search *search, size_t group) {
    return search->groups.all[group] == search->groups.any[group];
}

INLINED void prefetch_group(const Search *search, size_t group) {
    size_t shared = shared_words(search, group), words = search->segment->words - shared, first = group * LANES;
    const Sets *masks = &search->blocks;
    prefetch(masks->all + shared * masks->stride + first, LANES, masks->stride, words);
    prefetch(masks->any + shared * masks->stride + first, LANES, masks->stride, words);
    __builtin_prefetch(search->segment->allowed + first);
    if (first + LANES <= search->segment->blocks) __builtin_prefetch(search->segment->allowed + first + LANES - 1);
}

/* Lists a group's blocks that may hold a hit, and asks memory for them. */
static void open_group(const Search *search, size_t group, Blocks *open) {
    const Segment *segment = search->segment;
    const Query *query = search->query;
    size_t shared = shared_words(search, group), stride = segment->blocks * BLOCK;
    open->count = open->skipped = open->known = 0;
    for (const Term *term = query->terms; shared && open->skipped < query->leading; term++, open->skipped++)
        open->known += (uint64_t)__builtin_popcountll((search->groups.all[group] ^ term->bits) & term->mask)
                       << term->shift;

    uint64_t worst = search->best->worst, limit = (worst >> 32) - open->known, bounds[LANES];
    uint64_t near = measure_run(search, &search->blocks, group * LANES, open->skipped, limit, bounds);
    /* A block that can only tie is skipped unless it has an earlier arrival. Looking pays only where ties abound. */
    int many_ties = near == UINT64_MAX || open->known == worst >> 32;
    for (; near; near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near), block = group * LANES + lane;
        if (block >= segment->blocks) break;
        if (!segment->allowed[block]) continue;
        if (many_ties && bounds[lane] == limit && segment->block_firsts[block] >= (uint32_t)worst) continue;
        open->starts[open->count++] = block * BLOCK;
        prefetch(segment->codes + shared * stride + block * BLOCK, BLOCK, stride, segment->words - shared);
    }
}

static void scan_open(const Search *search, Blocks *open) {
    for (size_t i = 0; i < open->count; i += AT_ONCE)
        scan_blocks(search, open->starts + i, open->count - i < AT_ONCE ? open->count - i : AT_ONCE, open->skipped,
                    open->known);
    search->best->blocks_read += open->count;
    open->count = 0;
}

/* A group of mixed classes has a low bound because its masks are loose, not because it is near, so those go last. */
static inline size_t bucket_of(const Search *search, size_t group, const uint64_t *bounds, int coarse) {
    return (bounds[group] >> coarse) + BUCKETS * (1 - shared_words(search, group));
}

/* Fills in each group's bound, and lists this part's groups roughly from the nearest up. */
static size_t order_groups(const Search *search, size_t part, size_t parts, uint64_t *bounds, uint32_t *order) {
    size_t groups = in_lanes(search->segment->blocks);
    uint64_t highest = 0;
    for (size_t first = 0; first < groups; first += LANES)
        measure_run(search, &search->groups, first, 0, UINT32_MAX, bounds + first);
    for (size_t group = 0; group < groups; group++) highest |= bounds[group];
    int coarse = 0;
    while (highest >> coarse >= BUCKETS) coarse++;

    uint32_t starts[2 * BUCKETS + 1] = {0};
    for (size_t group = part; group < groups; group += parts) starts[bucket_of(search, group, bounds, coarse) + 1]++;
    for (size_t bucket = 0; bucket < 2 * BUCKETS; bucket++) starts[bucket + 1] += starts[bucket];
    for (size_t group = part; group < groups; group += parts)
        order[starts[bucket_of(search, group, bounds, coarse)]++] = (uint32_t)group;
    return starts[2 * BUCKETS];
}

/* Near groups go first, so that the limit has fallen before the far ones are reached. Each group's blocks are read
 * only after the next few groups have been opened, which gives memory time to answer. */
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
    Blocks open[GROUPS_AHEAD];
    for (size_t at = 0; at < GROUPS_AHEAD; at++) open[at].count = 0;
    for (; i < count; i++) {
        if (i + GROUPS_AHEAD < count && bounds[order[i + GROUPS_AHEAD]] <= best->worst >> 32)
            prefetch_group(search, order[i + GROUPS_AHEAD]);
        if (bounds[order[i]] > best->worst >> 32) continue;
        if (opened == TRIAL_GROUPS && offered > TRIAL_GROUPS * LANES * 9 / 10 &&
            bounds[order[count - 1]] < best->worst >> 32)
            break;
        open_group(search, order[i], &open[opened % GROUPS_AHEAD]);
        bounds[order[i]] = UINT64_MAX;
        offered += open[opened % GROUPS_AHEAD].count;
        scan_open(search, &open[++opened % GROUPS_AHEAD]);
    }
    for (size_t at = 0; at < GROUPS_AHEAD; at++) scan_open(search, &open[at]);
    for (size_t group = part; i < count && group < groups; group += parts)
        if (bounds[group] <= best->worst >> 32)
            scan_in_order(search, group * LANES, group + 1 < groups ? (group + 1) * LANES : segment->blocks);
    free(bounds);
}

void scan(const Segment *segment, const Query *query, const Path *path, size_t part, size_t parts, Best *best) {
    Search search = {.segment = segment, .query = query, .path = path, .best = best};
    if (!segment->block_masks) {
        scan_in_order(&search, segment->blocks * part / parts, segment->blocks * (part + 1) / parts);
        return;
    }
    search.blocks = masks_of(segment->block_masks, segment->words, segment->blocks);
    search.groups = masks_of(segment->group_masks, segment->words, in_lanes(segment->blocks));
    scan_pruned(&search, part, parts);
}
