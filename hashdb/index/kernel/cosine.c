/* Reads a segment's partitions, nearest first, until they stop giving hits. In each, a scan of the rows' signs picks
 * those that may be near, and their 12-bit codes give their distances.
 *
 * For unit vectors, 1 - cosine is half the squared distance. Everything is computed that way, about the segment's mean,
 * so float32 is enough even when all vectors share a huge offset. */
#include "cosine.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A row is rescored if its estimate is within this many standard errors of a hit. More miss fewer, and cost time. */
#define CONFIDENCE 2.3f
/* A segment is left after this many rows without a hit, plus this multiple of the rows read up to the last hit.
 * More of either trades time for recall. The second matters most where partitions say little, as in pure noise. */
#define PATIENCE 2500
#define PATIENCE_GROWTH 2
/* A partition counts for at most this many rows, since a few large ones without a hit say little about the rest. */
#define MOST_COUNTED 128
/* Hits are counted among at least this many nearest. With fewer, a run without any says too little. */
#define WATCHED 10
/* In a blend, rows whose penalty is this far above their partition's lowest do not use up patience. */
#define CONTENDING 0.05f
/* Of the angle between a Gaussian vector and its signs: sqrt(1 - 2 / pi). */
#define TYPICAL_SINE 0.6f
/* Covers the relative rounding of float32 sums. */
#define ROUNDING 2e-5f
#define RESCORED_AT_ONCE 8
#define BLOCKS_AHEAD 2
#define INLINED static inline __attribute__((always_inline))
#define GROUP 64
#define ROUNDS 3

typedef struct {
    const CosineQuery *query;
    const CosinePath *path;
    size_t padded, k;
    double length;  /* of the query */
    Keys best;      /* a heap of the k lowest keys. In an exact search, their distances are upper bounds */
    Keys possible;  /* in an exact search, every row that could be a hit when it was read, by its lower bound */
    float limit;    /* no greater distance can be a hit */
    size_t entered; /* how many keys `best` has taken */
    bool exact, out_of_memory;

    /* The query as the current segment sees it. */
    float *point;    /* [padded]: scaled, centred and rotated */
    float *residual; /* [padded]: less the current partition's centroid */
    int16_t *rounded;
    uint8_t *tables; /* point . signs is about table_step * (the sum of their entries) + table_offset */
    float table_step, table_offset;
    uint64_t *order, *candidates; /* heaps of inverted keys, so the lowest is on top */
    int32_t *dots;
} Search;

/* Keys and heaps */

static uint64_t key_of(float distance, size_t index) {
    uint32_t bits = 0;
    if (distance > 0) memcpy(&bits, &distance, 4);
    return (uint64_t)bits << 32 | index;
}

static void sift_down(uint64_t *heap, size_t count, size_t at, uint64_t key) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] > heap[child];
        if (heap[child] <= key) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

static void make_heap(uint64_t *heap, size_t count) {
    for (size_t at = count / 2; at--;) sift_down(heap, count, at, heap[at]);
}

static uint64_t pop(uint64_t *heap, size_t *count) {
    uint64_t top = heap[0];
    --*count;
    sift_down(heap, *count, 0, heap[*count]);
    return top;
}

static bool append(Search *search, Keys *keys, uint64_t key) {
    if (keys->count == keys->room) {
        uint64_t *grown = realloc(keys->keys, (2 * keys->room + 64) * sizeof *grown);
        if (!grown) return !(search->out_of_memory = true);
        keys->keys = grown, keys->room = 2 * keys->room + 64;
    }
    keys->keys[keys->count++] = key;
    return true;
}

/* `error` is 0 unless the search is exact. */
static void offer(Search *search, float distance, float error, uint32_t arrival) {
    Keys *best = &search->best;
    if (!(distance - error <= search->limit)) return;
    if (search->exact) append(search, &search->possible, key_of(distance - error, arrival));
    uint64_t key = key_of(distance + error, arrival);
    if (best->count < search->k) {
        if (append(search, best, key) && best->count == search->k) make_heap(best->keys, best->count);
    } else if (key < best->keys[0]) {
        sift_down(best->keys, best->count, 0, key);
    } else {
        return;
    }
    search->entered++;
    if (best->count == search->k && distance_of(best->keys[0]) < search->limit)
        search->limit = distance_of(best->keys[0]);
}

/* Preparing the query */

static void hadamard(float values[GROUP]) {
    for (int stage = 0; stage < 6; stage++) {
        float mixed[GROUP];
        for (size_t i = 0; i < GROUP / 2; i++) {
            mixed[i] = values[2 * i] + values[2 * i + 1];
            mixed[GROUP / 2 + i] = values[2 * i] - values[2 * i + 1];
        }
        memcpy(values, mixed, sizeof mixed);
    }
}

void rotate(float *values, float *scratch, size_t padded) {
    size_t groups = padded / GROUP;
    for (uint32_t round = 0, counter = 0; round < ROUNDS; round++) {
        for (size_t group = 0; group < groups; group++) {
            for (size_t i = 0; i < GROUP; i++) {
                uint32_t mixed = ++counter * 0x9E3779B1u;
                mixed = (mixed ^ mixed >> 15) * 0x85EBCA6Bu;
                mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35u;
                scratch[group * GROUP + i] = values[i * groups + group] * (0.125f - 0.25f * (float)(mixed >> 31));
            }
            hadamard(scratch + group * GROUP);
        }
        memcpy(values, scratch, padded * sizeof *values);
    }
}

static float squared_length(const float *values, size_t padded) {
    float sums[16] = {0}, total = 0;
    for (size_t at = 0; at < padded; at += 16)
        for (size_t lane = 0; lane < 16; lane++) sums[lane] += values[at + lane] * values[at + lane];
    for (size_t lane = 0; lane < 16; lane++) total += sums[lane];
    return total;
}

/* False if the mean is damaged. */
static bool place_query(Search *search, const Sketches *sketches) {
    for (size_t i = 0; i < search->padded; i++)
        search->point[i] = i < sketches->width ? search->query->vector[i] / search->length - sketches->mean[i] : 0;
    rotate(search->point, search->residual, search->padded);
    return squared_length(search->point, search->padded) < FLT_MAX;
}

static float size_of_four(const float *values) {
    return fabsf(values[0]) + fabsf(values[1]) + fabsf(values[2]) + fabsf(values[3]);
}

static void fill_tables(Search *search) {
    size_t count = search->padded / 4;
    /* Two entries must sum within 8 bits, and all of a row's within 16. */
    size_t top = UINT16_MAX / count < 127 ? UINT16_MAX / count : 127;
    float widest = 1e-20f;
    for (size_t t = 0; t < count; t++)
        if (size_of_four(search->point + 4 * t) > widest) widest = size_of_four(search->point + 4 * t);
    search->table_step = 2 * widest / (float)top;
    search->table_offset = 0;
    for (size_t t = 0; t < count; t++) {
        const float *values = search->point + 4 * t;
        float size = size_of_four(values), entries[16] = {size - values[0] - values[1] - values[2] - values[3]};
        for (size_t bit = 0; bit < 4; bit++)
            for (size_t i = 0; i < 1u << bit; i++) entries[i + (1u << bit)] = entries[i] + 2 * values[bit];
        for (size_t i = 0; i < 16; i++) search->tables[16 * t + i] = (uint8_t)(entries[i] / search->table_step + 0.5f);
        search->table_offset -= size;
    }
}

/* Searching a segment */

static float penalty_of_set(const CosineSegment *segment, uint32_t set) {
    return segment->penalties[set < segment->sets->count ? set : 0];
}

static float penalty_of_row(const CosineSegment *segment, size_t position) {
    return segment->sets ? penalty_of_set(segment, segment->sets->of_rows[position]) : 0;
}

static float least_penalty(const CosineSegment *segment, size_t partition) {
    const LabelSets *sets = segment->sets;
    if (!sets) return 0;
    float least = INFINITY;
    for (size_t i = sets->starts[partition]; i < sets->starts[partition + 1]; i++) {
        float penalty = penalty_of_set(segment, sets->in_partitions[i]);
        least = penalty < least ? penalty : least;
    }
    return least;
}

static void order_partitions(Search *search, const CosineSegment *segment) {
    const Sketches *sketches = segment->sketches;
    float largest = 1e-20f, square = squared_length(search->point, search->padded);
    for (size_t i = 0; i < search->padded; i++)
        if (fabsf(search->point[i]) > largest) largest = fabsf(search->point[i]);
    /* With 12 bits a value, a dot product of the greatest width just fits in 32. */
    float step = largest / 2047;
    for (size_t i = 0; i < search->padded; i++) search->rounded[i] = (int16_t)(search->point[i] / step);
    search->path->centroid_dots(sketches->centroids, sketches->partitions, search->rounded, search->padded,
                                search->dots);
    for (size_t p = 0; p < sketches->partitions; p++) {
        float dot = step * sketches->centroid_steps[p] * (float)search->dots[p];
        search->order[p] = ~key_of((square + sketches->centroid_squares[p]) / 2 - dot + least_penalty(segment, p), p);
    }
    make_heap(search->order, sketches->partitions);
}

/* The block's rows that lie from `start` to `end`, and are allowed. */
static uint32_t rows_of(const CosineSegment *segment, size_t block, size_t start, size_t end) {
    size_t first = block * SKETCH_BLOCK;
    if (first >= end) return 0;
    uint32_t rows = segment->allowed ? segment->allowed[block] : UINT32_MAX;
    if (start > first) rows &= UINT32_MAX << (start - first);
    if (end - first < SKETCH_BLOCK) rows &= (1u << (end - first)) - 1;
    return rows;
}

/* The first block from `block` on that has such rows, or else the first past `end`. */
static size_t next_block(const CosineSegment *segment, size_t block, size_t start, size_t end) {
    while (block * SKETCH_BLOCK < end && !rows_of(segment, block, start, end)) block++;
    return block;
}

/* GCC drops a call to a function that only prefetches, unless it is inlined. */
INLINED void prefetch_bytes(const void *first, size_t size) {
    for (size_t at = 0; at < size; at += 64) __builtin_prefetch((const char *)first + at);
}

INLINED void prefetch_factors(const CosineSegment *segment, size_t block) {
    const Sketches *sketches = segment->sketches;
    if (segment->sets) prefetch_bytes(segment->sets->of_rows + block * SKETCH_BLOCK, 4 * SKETCH_BLOCK);
    prefetch_bytes(sketches->biases + block * SKETCH_BLOCK, 4 * SKETCH_BLOCK);
    prefetch_bytes(sketches->scales + block * SKETCH_BLOCK, 4 * SKETCH_BLOCK);
}

static void rescore_row(Search *search, const CosineSegment *segment, size_t position) {
    const Sketches *sketches = segment->sketches;
    const Factors row = sketches->factors[position];
    float distance = 1, error = 0;
    if (row.norm > 0) {
        const uint8_t *codes = sketches->codes + position * (search->padded * 3 / 2);
        INTACT(sketches->file, codes, search->padded * 3 / 2);
        float square = search->path->squared_distance(search->residual, codes, row.step, search->padded);
        /* The cosine with the decoded vector, whose length is not quite one. */
        distance = (square - (row.norm - 1) * (row.norm - 1)) / (2 * row.norm);
        distance = distance < 0 ? 0 : distance > 2 ? 2 : distance;
    }
    if (search->exact) error = row.error * fminf(1, sqrtf(2 * distance) + 2 * row.error);
    distance += penalty_of_row(segment, position);
    if (search->exact) error += ROUNDING * distance;
    if (distance - error <= search->limit) offer(search, distance, error, sketches->arrivals[position]);
}

/* The most promising first, since each hit may lower the limit for the rest. */
static void rescore(Search *search, const CosineSegment *segment, size_t count) {
    size_t size = search->padded * 3 / 2;
    if (search->exact) { /* its candidates are most of the rows, which are read fastest in order */
        for (size_t i = 0; i < count; i++) {
            if (i + 4 < count)
                prefetch_bytes(segment->sketches->codes + (uint32_t)~search->candidates[i + 4] * size, size);
            rescore_row(search, segment, (uint32_t)~search->candidates[i]);
        }
        return;
    }
    make_heap(search->candidates, count);
    while (count && distance_of(~search->candidates[0]) <= search->limit) {
        uint32_t positions[RESCORED_AT_ONCE];
        size_t taken = 0;
        for (; taken < RESCORED_AT_ONCE && count; taken++) {
            positions[taken] = (uint32_t)~pop(search->candidates, &count);
            prefetch_bytes(segment->sketches->codes + positions[taken] * size, size);
            __builtin_prefetch(segment->sketches->factors + positions[taken]);
        }
        for (size_t i = 0; i < taken; i++) rescore_row(search, segment, positions[i]);
    }
}

/* How far a row's estimate may be too high, in units of its scale. `square` is the query's squared residual. */
static float margin(const Search *search, const Sketches *sketches, float square) {
    float tables = (float)search->padded / 4, step = search->table_step;
    if (search->exact) /* by Cauchy-Schwarz, and with every table entry rounded the wrong way */
        return (*sketches->worst_sine + 0.01f) * sqrtf(square * (float)search->padded) + 0.6f * tables * step;
    float variance = TYPICAL_SINE * TYPICAL_SINE * square + tables * step * step / 12;
    return CONFIDENCE * sqrtf(sqrtf(fminf(search->query->effort, 100)) * variance);
}

/* Checks all that a scan reads of a partition's rows, but their codes. Damage is noted in the file. */
static void check_partition(const Sketches *sketches, size_t partition) {
    ArrayFile *file = sketches->file;
    if (is_set(file->runs + partition)) return;
    size_t start = sketches->starts[partition], rows = sketches->starts[partition + 1] - start;
    size_t first = start / SKETCH_BLOCK, blocks = (start + rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK - first;
    INTACT(file, sketches->signs + first * 4 * sketches->padded, blocks * 4 * sketches->padded);
    INTACT(file, sketches->biases + start, rows);
    INTACT(file, sketches->scales + start, rows);
    INTACT(file, sketches->factors + start, rows);
    INTACT(file, sketches->arrivals + start, rows);
    file->runs[partition] = is_sound(file);
}

/* Returns how many rows had a fair chance to be hits. */
static size_t scan_partition(Search *search, const CosineSegment *segment, size_t partition) {
    const Sketches *sketches = segment->sketches;
    size_t start = sketches->starts[partition], end = sketches->starts[partition + 1], padded = search->padded;
    size_t block = next_block(segment, start / SKETCH_BLOCK, start, end), count = 0, contenders = 0;
    if (block * SKETCH_BLOCK >= end) return 0;
    float least = least_penalty(segment, partition);
    if (least > search->limit * (1 + 2 * ROUNDING)) return end - start;
    check_partition(sketches, partition);
    size_t ahead = block;
    for (size_t i = 0; i < BLOCKS_AHEAD && ahead * SKETCH_BLOCK < end; i++) {
        prefetch_bytes(sketches->signs + ahead * 4 * padded, 4 * padded);
        prefetch_factors(segment, ahead);
        ahead = next_block(segment, ahead + 1, start, end);
    }

    const int8_t *centroid = sketches->centroids + partition * padded;
    float centroid_step = sketches->centroid_steps[partition];
    for (size_t i = 0; i < padded; i++) search->residual[i] = search->point[i] - centroid_step * centroid[i];
    float square = squared_length(search->residual, padded);
    float offset = search->table_offset + margin(search, sketches, square);
    float base = square / 2 * (1 - ROUNDING) - (search->exact ? ROUNDING : 0);

    for (; block * SKETCH_BLOCK < end; block = next_block(segment, block + 1, start, end)) {
        size_t fetched = ahead * SKETCH_BLOCK < end ? ahead : block;
        ahead = next_block(segment, ahead + 1, start, end);
        prefetch_factors(segment, fetched);
        uint32_t rows = rows_of(segment, block, start, end);
        size_t first = block * SKETCH_BLOCK;
        uint16_t sums[SKETCH_BLOCK];
        float lowest[SKETCH_BLOCK];
        search->path->sum_tables(sketches->signs + block * 4 * padded, sketches->signs + fetched * 4 * padded,
                                 search->tables, padded, sums);
        uint32_t near = search->path->sift(sums, sketches->biases + first, sketches->scales + first, search->table_step,
                                           offset, search->limit - base - least, lowest);
        for (near &= rows; near; near &= near - 1) {
            size_t row = (size_t)__builtin_ctz(near);
            float distance = base + lowest[row] + penalty_of_row(segment, first + row);
            if (distance <= search->limit) search->candidates[count++] = ~key_of(distance, first + row);
        }
        if (!segment->sets) contenders += (size_t)__builtin_popcount(rows);
        for (; segment->sets && rows && contenders < MOST_COUNTED; rows &= rows - 1)
            contenders += penalty_of_row(segment, first + (size_t)__builtin_ctz(rows)) <= least + CONTENDING;
    }
    rescore(search, segment, count);
    return contenders;
}

/* Patience is counted in allowed rows, so a narrow filter reads further and loses no recall. */
static void search_segment(Search *search, const CosineSegment *segment) {
    if (!place_query(search, segment->sketches)) return;
    fill_tables(search);
    order_partitions(search, segment);
    size_t left = segment->sketches->partitions, read = 0, read_at_hit = 0;
    while (left) {
        size_t entered = search->entered;
        size_t contenders = scan_partition(search, segment, (uint32_t)~pop(search->order, &left));
        read += contenders < MOST_COUNTED ? contenders : MOST_COUNTED;
        if (search->entered > entered) read_at_hit = read;
        float patience = search->query->effort * (PATIENCE + PATIENCE_GROWTH * (float)read_at_hit);
        if (!search->exact && (float)(read - read_at_hit) > patience) break;
    }
}

/* A zero vector is at distance 1 from everything. */
static void search_with_zero(Search *search, const CosineSegment *segment) {
    INTACT(segment->sketches->file, segment->sketches->arrivals, segment->sketches->rows);
    for (size_t position = 0; position < segment->sketches->rows; position++)
        if (!segment->allowed || segment->allowed[position / SKETCH_BLOCK] >> position % SKETCH_BLOCK & 1)
            offer(search, 1 + penalty_of_row(segment, position), 0, segment->sketches->arrivals[position]);
}

static Keys sorted_hits(Search *search) {
    Keys hits = search->exact ? search->possible : search->best;
    free(search->exact ? search->best.keys : search->possible.keys);
    size_t count = 0;
    for (size_t i = 0; i < hits.count; i++)
        if (distance_of(hits.keys[i]) <= search->limit) hits.keys[count++] = hits.keys[i];
    hits.count = search->exact || count < search->query->k ? count : search->query->k;
    make_heap(hits.keys, count);
    while (count) {
        uint64_t last = pop(hits.keys, &count);
        hits.keys[count] = last;
    }
    return hits;
}

bool nearest_by_cosine(const CosineSegment *segments, size_t count, const CosineQuery *query, const CosinePath *path,
                       Keys *hits) {
    *hits = (Keys){0};
    if (!count || !query->k) return true;
    size_t padded = segments->sketches->padded, partitions = 0, largest = 0;
    for (const CosineSegment *segment = segments; segment < segments + count; segment++) {
        if (segment->sketches->width != query->width) return false;
        if (segment->sketches->partitions > partitions) partitions = segment->sketches->partitions;
        if (segment->sketches->largest > largest) largest = segment->sketches->largest;
    }
    Search search = {.query = query, .path = path, .padded = padded, .limit = query->radius};
    for (size_t i = 0; i < query->width; i++) search.length += (double)query->vector[i] * query->vector[i];
    search.length = sqrt(search.length);
    search.exact = query->exact && search.length > 0; /* a zero query's distances have no error, and all tie */
    search.k = search.exact || query->k > WATCHED ? query->k : WATCHED;

    /* One allocation, with the arrays that vector loads read first, so that they are aligned. */
    search.point = aligned_alloc(64, (14 * padded + 12 * partitions + 8 * largest + 63) / 64 * 64);
    if (!search.point) return false;
    search.residual = search.point + padded;
    search.rounded = (int16_t *)(search.residual + padded);
    search.tables = (uint8_t *)(search.rounded + padded);
    search.order = (uint64_t *)(search.tables + 4 * padded);
    search.candidates = search.order + partitions;
    search.dots = (int32_t *)(search.candidates + largest);

    for (size_t s = 0; s < count; s++) (search.length > 0 ? search_segment : search_with_zero)(&search, segments + s);
    free(search.point);
    Keys found = sorted_hits(&search);
    if (search.out_of_memory)
        free(found.keys);
    else
        *hits = found;
    return !search.out_of_memory;
}
