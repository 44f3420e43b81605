/* Which blocks to read, and what to keep from them. */
#include "scan.h"

#include <string.h>

/* Groups are visited by their bounds, rounded to this many levels. More cost time to clear and walk. */
#define BUCKETS 256
#define NONE UINT32_MAX
/* How many groups before its use memory is asked for. */
#define GROUPS_AHEAD 4
/* Blocks are sifted once this many wait. More make fewer calls, but the limit that lets them in is staler. */
#define BATCH 192
/* The limit falls fastest in the first groups, so the blocks of this many do not wait. */
#define EAGER_GROUPS 2
/* After this many full groups' worth of blocks, pruning is given up if it saved nothing. Fewer judge less surely. */
#define TRIAL_GROUPS 32

/* A group's bounds, and the next group in its bucket. */
typedef struct {
    uint32_t leading, total, next;
} Entry;

/* The groups to visit, in lists by bound. A group of mixed classes has a low bound because its masks are loose, not
 * because it is near, so those have buckets of their own, after the rest. */
typedef struct {
    Entry *groups;
    uint32_t heads[2 * BUCKETS];
    int coarse;       /* a bound's bucket is bound >> coarse */
    uint64_t highest; /* of the bounds */
} Queue;

/* One query, on one share of each segment in turn. */
typedef struct {
    const Query *query;
    const CodeLoops *loops;
    size_t k, part, parts;
    Keys *best;     /* the k lowest so far, without the query's base */
    uint64_t worst; /* only a lower key can enter */
    size_t blocks_read;

    const CodeBlocks *segment;
    Sets codes, blocks, groups; /* the last two are masks, if the segment is sorted */
    Candidate waiting[BATCH + GROUP + 2 * BLOCKS_AHEAD];
    size_t waiting_count;
    size_t opened; /* groups */
    /* Since pruning was last judged: the blocks bounded, and how many a plain scan reads in the time spent on them. */
    size_t bounded, spent;
} Search;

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

static void prepare_query(Query *query, const int16_t *weights, size_t bits) {
    query->count = query->farthest = 0;
    for (size_t word = 0; word * 64 < bits; word++) {
        uint64_t wanted = 0, planes[MAX_PLANES] = {0};
        for (size_t b = 0; b < 64 && word * 64 + b < bits; b++) {
            int weight = weights[word * 64 + b];
            query->farthest += (uint64_t)abs(weight);
            wanted |= (uint64_t)(weight > 0) << b;
            for (unsigned size = (unsigned)abs(weight), plane = 0; size; size >>= 1, plane++)
                planes[plane] |= (uint64_t)(size & 1) << b;
        }
        for (size_t plane = 0; plane < MAX_PLANES; plane++)
            if (planes[plane]) query->terms[query->count++] = (Term){wanted, planes[plane], plane, word};
        if (word == 0) query->leading = query->count;
    }
    if (query->leading == query->count) query->leading = 0;
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static uint64_t limit_of(const Search *search) { return search->worst >> 32; }

static void read_block(Search *search, size_t block) {
    const CodeBlocks *segment = search->segment;
    Bounds distances;
    uint64_t near =
        search->loops->measure(&search->codes, block * BLOCK, BLOCK, search->query, 0, limit_of(search), &distances);
    for (near &= segment->allowed[block]; near; near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near);
        uint64_t key = distances.total[lane] << 32 | segment->arrivals[block * BLOCK + lane];
        if (key < search->worst && keep_lowest(search->best, search->k, key)) search->worst = search->best->keys[0];
    }
}

static void scan_in_order(Search *search, size_t first, size_t end) {
    for (size_t block = first; block < end; block++) {
        block = search->loops->pass_over(search->segment, block, end, search->query, limit_of(search));
        if (block < end) read_block(search, block);
    }
    search->blocks_read += end - first;
}

/* Reads all but the last `left` waiting blocks. Few get past the sift, so word 0 of most is never loaded. */
static void read_waiting(Search *search, size_t left) {
    const CodeBlocks *segment = search->segment;
    Candidate *waiting = search->waiting, kept[BATCH + GROUP + BLOCKS_AHEAD];
    size_t count = search->waiting_count - left;
    for (size_t i = left; i < BLOCKS_AHEAD; i++) waiting[count + i] = (Candidate){0, 0};
    size_t found = search->loops->sift(segment, waiting, count, search->query, limit_of(search), kept);
    for (size_t i = 0; i < found; i++) {
        prefetch(segment->codes + (size_t)kept[i].block * BLOCK, BLOCK, 0, 1);
        __builtin_prefetch(segment->arrivals + (size_t)kept[i].block * BLOCK);
    }
    for (size_t i = 0; i < found; i++) read_block(search, kept[i].block);
    for (size_t i = 0; i < left; i++) waiting[i] = waiting[count + i];
    search->waiting_count = left;
    search->spent += 2 * found; /* such a block is read again, and breaks the stream */
    search->blocks_read += count;
}

/* Returns how many blocks a group has, from `first`. They lie in the segment, whatever `group_starts` holds. */
static inline size_t blocks_of(const CodeBlocks *segment, size_t group, size_t *first) {
    size_t end = smaller(segment->group_starts[group + 1], segment->blocks);
    *first = smaller(segment->group_starts[group], end);
    return smaller(end - *first, GROUP);
}

/* Checks all that a scan reads of a group's blocks. Damage is noted in the file. */
static void check_group(const Search *search, size_t group, size_t first, size_t count) {
    const CodeBlocks *segment = search->segment;
    ArrayFile *file = segment->file;
    if (is_set(file->runs + group)) return;
    INTACT(file, segment->arrivals + first * BLOCK, count * BLOCK);
    INTACT(file, segment->block_firsts + first, count);
    for (size_t word = 0; word < segment->words; word++) {
        INTACT(file, segment->codes + word * search->codes.stride + first * BLOCK, count * BLOCK);
        INTACT(file, search->blocks.all + word * search->blocks.stride + first, count);
        INTACT(file, search->blocks.any + word * search->blocks.stride + first, count);
    }
    file->runs[group] = is_sound(file);
}

/* Items of one class share word 0, so in most groups its masks need not be read. */
static inline int shares_word_0(const Search *search, size_t group) {
    return search->groups.all[group] == search->groups.any[group];
}

INLINED void prefetch_group(const Search *search, size_t group) {
    const Sets *masks = &search->blocks;
    size_t first, count = blocks_of(search->segment, group, &first);
    size_t shared = search->query->leading && shares_word_0(search, group), words = search->segment->words - shared;
    /* A group starts anywhere in a cache line, so it may reach into one more. */
    prefetch(masks->all + shared * masks->stride + first, count + 7, masks->stride, words);
    prefetch(masks->any + shared * masks->stride + first, count + 7, masks->stride, words);
    if (search->segment->allowed == search->segment->present) return;
    __builtin_prefetch(search->segment->allowed + first);
    __builtin_prefetch(search->segment->allowed + first + count);
}

/* Adds a group's blocks that may hold a hit to those waiting. */
static void open_group(Search *search, Entry *groups, size_t group) {
    const CodeBlocks *segment = search->segment;
    Entry *entry = groups + group;
    uint64_t limit = limit_of(search);
    if (entry->total > limit) return;
    size_t first, count = blocks_of(segment, group, &first), waiting = search->waiting_count;
    check_group(search, group, first, count);
    int shared = shares_word_0(search, group);
    uint64_t known = shared ? entry->leading : 0;
    Bounds bounds;
    uint64_t near = search->loops->measure(&search->blocks, first, count, search->query,
                                          shared ? search->query->leading : 0, limit - known, &bounds);
    /* A block that can only tie is skipped unless it has an earlier arrival. Looking pays only where ties abound. */
    if (shared && (entry->total == limit || (count && near == UINT64_MAX >> (GROUP - count))))
        for (uint64_t lanes = near; lanes; lanes &= lanes - 1) {
            size_t lane = (size_t)__builtin_ctzll(lanes);
            if (known + bounds.total[lane] == limit &&
                segment->block_firsts[first + lane] >= (uint32_t)search->worst)
                near ^= (uint64_t)1 << lane;
        }
    bool unfiltered = segment->allowed == segment->present;
    for (; near; near &= near - 1) {
        size_t lane = (size_t)__builtin_ctzll(near);
        search->waiting[waiting] = (Candidate){(uint32_t)(first + lane), (uint32_t)(known + bounds.leading[lane])};
        waiting += unfiltered || segment->allowed[first + lane];
    }
    entry->total = UINT32_MAX; /* so that it is not read again if pruning is given up */
    search->bounded += count;
    search->spent += waiting - search->waiting_count;
    search->waiting_count = waiting;
    if (search->opened++ < EAGER_GROUPS)
        read_waiting(search, 0);
    else if (waiting >= BATCH + BLOCKS_AHEAD)
        read_waiting(search, BLOCKS_AHEAD);
}

/* Goes backwards, so that the lists run forwards: of equal codes, the earliest arrivals are then met first. */
static void fill_queue(const Search *search, Queue *queue) {
    int coarse = 0;
    while (search->query->farthest >> coarse >= BUCKETS) coarse++;
    memset(queue->heads, 0xFF, sizeof queue->heads);
    uint64_t highest = 0, limit = limit_of(search);
    for (size_t end = search->segment->groups, first; end > 0; end = first) {
        Bounds bounds;
        first = end - smaller(end, GROUP);
        search->loops->measure(&search->groups, first, end - first, search->query, 0, 0, &bounds);
        for (size_t group = end; group-- > first;) {
            if (search->parts > 1 && group % search->parts != search->part) continue;
            uint64_t total = bounds.total[group - first];
            if (total > highest) highest = total;
            queue->groups[group].total = (uint32_t)total;
            if (total > limit) continue; /* most are, once another segment has been searched */
            uint32_t *head = queue->heads + (total >> coarse) + BUCKETS * !shares_word_0(search, group);
            queue->groups[group] = (Entry){(uint32_t)bounds.leading[group - first], (uint32_t)total, *head};
            *head = (uint32_t)group;
        }
    }
    queue->coarse = coarse;
    queue->highest = highest;
}

/* The nearest groups always cost most, so the masks are kept for as long as they rule out the farthest. */
static inline int pruning_pays(Search *search, const Queue *queue) {
    if (search->bounded < TRIAL_GROUPS * GROUP) return 1;
    int pays = search->spent <= search->bounded * 9 / 10 || queue->highest >= limit_of(search);
    search->spent = search->bounded = 0;
    return pays;
}

/* Near groups go first, so that the limit has fallen before the far ones are reached. Returns 0 if it gave up. */
static int visit_groups(Search *search, Queue *queue) {
    uint32_t coming[GROUPS_AHEAD];
    size_t listed = 0, done = 0;
    for (size_t bucket = 0; bucket < 2 * BUCKETS; bucket++) {
        if ((bucket % BUCKETS) << queue->coarse > limit_of(search)) {
            bucket |= BUCKETS - 1;
            continue;
        }
        for (uint32_t group = queue->heads[bucket]; group != NONE; group = queue->groups[group].next) {
            prefetch_group(search, group);
            coming[listed++ % GROUPS_AHEAD] = group;
            if (listed - done < GROUPS_AHEAD) continue;
            open_group(search, queue->groups, coming[done++ % GROUPS_AHEAD]);
            if (!pruning_pays(search, queue)) return 0;
        }
    }
    while (done < listed) open_group(search, queue->groups, coming[done++ % GROUPS_AHEAD]);
    return 1;
}

/* Scans the groups that have not been opened, neighbours in one go. */
static void scan_rest(Search *search, const Queue *queue) {
    size_t start = 0, end = 0;
    for (size_t group = search->part; group < search->segment->groups; group += search->parts) {
        if (queue->groups[group].total > limit_of(search)) continue;
        size_t first, count = blocks_of(search->segment, group, &first);
        check_group(search, group, first, count);
        if (first != end) scan_in_order(search, start, end), start = first;
        end = first + count;
    }
    scan_in_order(search, start, end);
}

static Sets masks_of(const uint64_t *masks, size_t words, size_t count) {
    return (Sets){masks, masks + words * (count + BLOCK), count + BLOCK};
}

static void scan_pruned(Search *search) {
    const CodeBlocks *segment = search->segment;
    search->blocks = masks_of(segment->block_masks, segment->words, segment->blocks);
    search->groups = masks_of(segment->group_masks, segment->words, segment->groups);
    search->opened = search->bounded = search->spent = 0;
    Queue queue = {.groups = malloc(segment->groups * sizeof(Entry))};
    search->best->out_of_memory |= !queue.groups;
    if (!queue.groups) return;
    fill_queue(search, &queue);
    int finished = visit_groups(search, &queue);
    read_waiting(search, 0);
    if (!finished) scan_rest(search, &queue);
    free(queue.groups);
}

size_t nearest_codes(const CodeBlocks *segments, size_t count, const CodeQuery *asked, Path path, Keys *hits) {
    *hits = (Keys){0};
    if (asked->base < 0 || asked->base > asked->radius) return 0;
    Query query;
    prepare_query(&query, asked->weights, asked->bits);
    size_t part = asked->part, parts = asked->parts;
    uint64_t worst = (uint64_t)(asked->radius - asked->base) << 32 | UINT32_MAX;
    Search search = {&query, CODE_LOOPS + path, asked->k, part, parts, hits, .worst = worst};
    for (const CodeBlocks *segment = segments; segment < segments + count; segment++) {
        search.segment = segment, search.codes = codes_of(segment);
        if (segment->groups)
            scan_pruned(&search);
        else
            scan_in_order(&search, segment->blocks * part / parts, segment->blocks * (part + 1) / parts);
    }
    sort_keys(hits);
    for (size_t i = 0; i < hits->count; i++) hits->keys[i] += (uint64_t)asked->base << 32;
    return search.blocks_read;
}
