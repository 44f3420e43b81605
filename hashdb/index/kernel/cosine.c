/* Reads a segment's partitions, nearest first, as far as its reach. In each, a scan of the rows' signs picks those
 * that may be near, and their 12-bit codes give their distances.
 *
 * For unit vectors, 1 - cosine is half the squared distance. That is called a `chord` here. It is computed about the
 * segment's mean, so float32 is enough even when all vectors share a huge offset. The other metrics follow from it and
 * the two lengths. */
#include "cosine.h"

#include <float.h>
#include <math.h>

/* A row is rescored if its estimate is within this many standard errors of a hit. More miss fewer, and cost time. */
#define CONFIDENCE 2.3f
/* A small segment has time to miss next to none. */
#define SMALL_ROWS 32768
#define SMALL_CONFIDENCE 3.6f
/* Reach is measured from the mean of this many nearest partitions, as in partitions.py. */
#define REFERENCE 8
/* A query unlike the rows shows itself by hits far out. The search goes on to this multiple of the furthest's gap. */
#define BEYOND_HITS 2
/* At least this many nearest are looked for, since that is what a segment's reach was measured on. */
#define WATCHED 10
/* A row does not contend if its penalty is this far above its partition's lowest, or if its length leaves it less
 * than this share of the chord that the best length would. */
#define CONTENDING_PENALTY 0.05f
#define CONTENDING_CHORD 0.9f
/* Of the angle between a Gaussian vector and its signs: sqrt(1 - 2 / pi). */
#define TYPICAL_SINE 0.6f
/* Covers the relative rounding of float32 sums. */
#define ROUNDING 2e-5f
/* Rounding alone can put a copy of the query this far away. */
#define COPY_CHORD 1e-11f
/* Candidates are rescored once there are this many after a partition, or within one. More wait less for memory, and
 * leave the limit loose for longer. */
#define FEW_CANDIDATES 32
#define MANY_CANDIDATES 256
#define ROWS_AHEAD 7
#define BLOCKS_AHEAD 4
#define ROUTED_ROWS 8
#define GROUP 64
#define ROUNDS 3

typedef struct {
    uint32_t position, partition;
    float remoteness; /* the partition's, by which they are ordered */
} Row;

typedef struct {
    const CosineQuery *query;
    const CosineLoops *loops;
    size_t padded, k;
    double length; /* of the query */
    Keys best;     /* a heap of the k lowest keys. In an exact search, their distances are upper bounds */
    Keys possible; /* in an exact search, every row that could be a hit when it was read, by its lower bound */
    float limit;   /* no greater distance can be a hit */
    bool exact;

    /* The query as the current segment sees it. */
    float *point; /* [padded]: scaled, centred and rotated */
    int8_t *rounded;
    uint8_t *tables; /* point . signs is about table_step * (the sum of their entries) + table_offset */
    float table_step, table_offset;
    float chord;     /* no row with a greater one can be a hit */
    float furthest;  /* the greatest remoteness of a hit */
    uint64_t *order; /* a heap of inverted keys, so the lowest is on top */
    uint32_t *blocks;

    size_t waiting;
    uint64_t candidates[MANY_CANDIDATES + SKETCH_BLOCK]; /* inverted keys of places in `rows` */
    Row rows[MANY_CANDIDATES + SKETCH_BLOCK];
} Search;

/* Keys */

/* So that keys compare in order, a distance's sign is flipped, and the rest of a negative one, until the end. */
static uint64_t key_of(float distance, size_t index) {
    uint32_t bits;
    memcpy(&bits, &(float){distance + 0.0f}, 4);
    return (uint64_t)(bits ^ (-(bits >> 31) | 1u << 31)) << 32 | index;
}

static uint64_t unflipped(uint64_t key) { return key ^ (key >> 63 ? 1ull << 63 : ~0ull << 32); }
static float value_of(uint64_t key) { return distance_of(unflipped(key)); }

/* The two bounds are the same unless the search is exact. Says whether the row is a hit for now. */
static bool offer(Search *search, float lowest, float highest, uint32_t arrival) {
    if (search->exact) lowest -= fabsf(lowest) * FLT_EPSILON, highest += fabsf(highest) * FLT_EPSILON;
    if (!(lowest <= search->limit)) return false;
    if (search->exact) add_key(&search->possible, key_of(lowest, arrival));
    if (keep_lowest(&search->best, search->k, key_of(highest, arrival)) && value_of(*search->best.keys) < search->limit)
        search->limit = value_of(*search->best.keys);
    return true;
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

static float flips[ROUNDS * MAX_WIDTH];

__attribute__((constructor)) static void draw_flips(void) {
    for (uint32_t i = 0; i < ROUNDS * MAX_WIDTH; i++) {
        uint32_t mixed = (i + 1) * 0x9E3779B1u;
        mixed = (mixed ^ mixed >> 15) * 0x85EBCA6Bu;
        flips[i] = (mixed ^ mixed >> 13) * 0xC2B2AE35u >> 31 ? -0.125f : 0.125f;
    }
}

void rotate(float *values, float *scratch, size_t padded) {
    size_t groups = padded / GROUP;
    for (const float *flip = flips; flip < flips + ROUNDS * padded;) {
        for (size_t group = 0; group < groups; group++) {
            for (size_t i = 0; i < GROUP; i++) scratch[group * GROUP + i] = values[i * groups + group] * *flip++;
            hadamard(scratch + group * GROUP);
        }
        memcpy(values, scratch, padded * sizeof *values);
    }
}

double length_of(const CosineQuery *query) {
    double squares = 0;
    for (size_t i = 0; i < query->width; i++) squares += (double)query->vector[i] * query->vector[i];
    return sqrt(squares);
}

void place_query(const CosineQuery *query, double length, const Sketches *sketches, float *point, float *scratch) {
    for (size_t i = 0; i < sketches->padded; i++)
        point[i] = i < sketches->width ? (float)(query->vector[i] / length - sketches->mean[i]) : 0;
    rotate(point, scratch, sketches->padded);
}

/* Gives the step, or NaN for what cannot be a point. */
static float round_point(const float *point, size_t padded, int8_t *rounded) {
    int32_t top = 0, bits;
    for (size_t i = 0; i < padded; i++) { /* compared as integers, which vectorises, and lets a NaN win */
        memcpy(&bits, point + i, 4);
        top = (bits & INT32_MAX) > top ? bits & INT32_MAX : top;
    }
    float largest;
    memcpy(&largest, &top, 4);
    if (!(largest < 1e6f)) return NAN;
    float step = (largest + 1e-20f) / 127, inverse = 1 / step;
    for (size_t i = 0; i < padded; i++) rounded[i] = (int8_t)((int32_t)(point[i] * inverse + 128.5f) - 128);
    return step;
}

/* The bits of the highest score, or 0 if none is above that. As integers they can be compared a vector at a time. */
static int32_t best_score(const int32_t *dots, const float *units, size_t count) {
    int32_t best = 0, bits;
    for (size_t c = 0; c < count; c++) {
        memcpy(&bits, &(float){(float)dots[c] * units[c]}, 4);
        best = bits > best ? bits : best;
    }
    return best;
}

/* A few rows at a time, which then find each group in the nearest cache. */
void route(const float *points, size_t rows, size_t padded, const int8_t *routes, const float *units, size_t groups,
           Path path, uint32_t *chosen) {
    int8_t rounded[ROUTED_ROWS * MAX_WIDTH] __attribute__((aligned(64))) = {0};
    for (size_t done = 0, some; done < rows; done += some) {
        int32_t best[ROUTED_ROWS] = {0}, dots[ROUTE_GROUP];
        some = rows - done < ROUTED_ROWS ? rows - done : ROUTED_ROWS;
        for (size_t row = 0; row < some; row++)
            round_point(points + (done + row) * padded, padded, rounded + row * padded);
        for (size_t first = 0; first < groups * ROUTE_GROUP; first += ROUTE_GROUP)
            for (size_t row = 0, c; row < some; row++) {
                COSINE_LOOPS[path].centroid_dots(routes + first * padded, rounded + row * padded, padded, dots);
                int32_t score = best_score(dots, units + first, ROUTE_GROUP);
                if (score <= best[row]) continue;
                for (c = 0; best_score(dots + c, units + first + c, 1) != score;) c++;
                best[row] = score, chosen[done + row] = (uint32_t)(first + c);
            }
    }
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
    float inverse = (float)top / (2 * widest);
    search->table_step = 1 / inverse;
    search->table_offset = 0;
    for (size_t t = 0; t < count; t++) {
        const float *values = search->point + 4 * t;
        float size = size_of_four(values), least = size - values[0] - values[1] - values[2] - values[3];
        const float lows[4] = {0, values[0], values[1], values[0] + values[1]};
        const float highs[4] = {0, values[2], values[3], values[2] + values[3]};
        int32_t entries[16];
        for (size_t i = 0; i < 16; i++)
            entries[i] = (int32_t)((least + 2 * (lows[i % 4] + highs[i / 4])) * inverse + 0.5f);
        for (size_t i = 0; i < 16; i++) search->tables[16 * t + i] = (uint8_t)entries[i];
        search->table_offset -= size;
    }
}

/* Between chords and distances */

/* The greatest chord at which a row of this length is within the limit. */
static float chord_for(const Search *search, double length) {
    double own = search->length, limit = search->limit + 2 * ROUNDING * fabs(search->limit);
    length = length > 1e-100 ? length : 1e-100;
    double dot = search->query->metric == BY_DOT ? -limit : ((own - limit) * (own + limit) + length * length) / 2;
    double chord = 1 - dot / (own * length);
    return chord < -1 ? -1 : chord < 4 ? (float)chord : 4;
}

/* The same, for whichever length in a range does best. */
static float widest_chord(const Search *search, double shortest, double longest) {
    double limit = search->limit, own = search->length;
    if (search->query->metric == BY_COSINE) return search->limit;
    double best = search->query->metric == BY_DOT ? (limit < 0 ? INFINITY : 0)
                  : own > limit                   ? sqrt(own * own - limit * limit)
                                                  : 0;
    return chord_for(search, best < shortest ? shortest : best > longest ? longest : best);
}

/* Searching a segment */

static float penalty_of_set(const CosineSegment *segment, uint32_t set) {
    return segment->penalties[set < segment->sets->count ? set : 0];
}

static float penalty_of_row(const CosineSegment *segment, size_t position) {
    return segment->penalties ? penalty_of_set(segment, segment->sets->of_rows[position]) : 0;
}

/* It never falls as the chord grows. */
static float distance_at(const Search *search, const CosineSegment *segment, size_t position, float chord) {
    chord = chord > 0 ? chord : 0;
    if (search->query->metric == BY_COSINE) return chord + penalty_of_row(segment, position);
    double own = search->length, length = segment->sketches->lengths[position];
    double gap = fabs(own - length) > 1e-12 * own ? own - length : 0; /* a copy's length was summed in another order */
    double distance =
        search->query->metric == BY_DOT ? own * length * (chord - 1.0) : sqrt(gap * gap + 2 * own * length * chord);
    return distance < -FLT_MAX ? -FLT_MAX : distance < FLT_MAX ? (float)distance : FLT_MAX;
}

static float least_penalty(const CosineSegment *segment, size_t partition) {
    const LabelSets *sets = segment->sets;
    if (!segment->penalties) return 0;
    float least = INFINITY;
    for (size_t i = sets->starts[partition]; i < sets->starts[partition + 1]; i++) {
        float penalty = penalty_of_set(segment, sets->in_partitions[i]);
        least = penalty < least ? penalty : least;
    }
    return least;
}

/* By how far the point reaches along each centroid, less any penalty. `step` is that of the rounded point. */
static void order_partitions(Search *search, const CosineSegment *segment, float step) {
    const Sketches *sketches = segment->sketches;
    size_t count = sketches->partitions;
    int32_t dots[ROUTE_GROUP];
    for (size_t p = 0; p < count; p++) {
        if (count > 1 && p % ROUTE_GROUP == 0)
            search->loops->centroid_dots(sketches->routes + p * search->padded, search->rounded, search->padded, dots);
        float along = count > 1 ? step * sketches->route_units[p] * (float)dots[p % ROUTE_GROUP] : 0;
        search->order[p] = ~key_of(least_penalty(segment, p) - along, p);
    }
    make_heap(search->order, count);
}

/* The block's rows that lie from `start` to `end`, and are allowed. */
static uint32_t rows_of(const CosineSegment *segment, size_t block, size_t start, size_t end) {
    size_t first = block * SKETCH_BLOCK;
    if (first >= end) return 0;
    uint32_t rows = allowed_in(segment, block);
    if (start > first) rows &= UINT32_MAX << (start - first);
    if (end - first < SKETCH_BLOCK) rows &= (1u << (end - first)) - 1;
    return rows;
}

/* GCC drops a call to a function that only prefetches, unless it is inlined. */
INLINED void prefetch_bytes(const void *first, size_t size) {
    for (size_t at = 0; at < size; at += 64) __builtin_prefetch((const char *)first + at);
}

INLINED void prefetch_factors(const CosineSegment *segment, size_t block) {
    const Sketches *sketches = segment->sketches;
    if (segment->penalties) prefetch_bytes(segment->sets->of_rows + block * SKETCH_BLOCK, 4 * SKETCH_BLOCK);
    prefetch_bytes(sketches->biases + block * SKETCH_BLOCK, 4 * SKETCH_BLOCK);
    prefetch_bytes(sketches->scales + block * SKETCH_BLOCK, 4 * SKETCH_BLOCK);
}

static Coded coded(const Sketches *sketches, size_t partition, const void *codes, float step) {
    return (Coded){sketches->centroids + partition * sketches->padded, codes, sketches->centroid_steps[partition],
                   step};
}

static void rescore_row(Search *search, const CosineSegment *segment, Row candidate) {
    const Sketches *sketches = segment->sketches;
    size_t position = candidate.position, partition = candidate.partition;
    const Factors row = sketches->factors[position];
    float chord = 1, error = 0;
    if (row.norm > 0) {
        const uint8_t *codes = sketches->codes + position * (search->padded * 3 / 2);
        INTACT(sketches->file, codes, search->padded * 3 / 2);
        float square =
            search->loops->squared_distance(search->point, coded(sketches, partition, codes, row.step), search->padded);
        /* The decoded vector's length is not quite one. Its error is taken off, so a copy of the query is at 0. */
        chord = (square - row.error * row.error) / (2 * row.norm);
        chord = chord < 0 ? 0 : chord > 2 ? 2 : chord;
    }
    if (search->exact) error = row.error * (fminf(1, sqrtf(2 * chord)) + 3 * row.error) + ROUNDING * chord;
    float lowest = distance_at(search, segment, position, chord - error), highest = lowest;
    if (search->exact) highest = distance_at(search, segment, position, chord + error);
    if (lowest <= search->limit && offer(search, lowest, highest, sketches->arrivals[position]))
        search->furthest = fmaxf(search->furthest, candidate.remoteness);
}

/* The most promising first, since each hit may lower the limit for the rest. An exact search needs nearly all. */
static void rescore(Search *search, const CosineSegment *segment) {
    size_t size = search->padded * 3 / 2, left = search->waiting, taken = 0;
    uint64_t *heap = search->candidates;
    uint32_t queue[ROWS_AHEAD + 1];
    if (!search->exact) make_heap(heap, left);
    for (size_t done = 0;; done++) {
        while (taken - done <= ROWS_AHEAD && left && (search->exact || value_of(~heap[0]) <= search->limit)) {
            uint32_t place = queue[taken++ % (ROWS_AHEAD + 1)] =
                (uint32_t)~(search->exact ? heap[--left] : pop_key(heap, &left));
            size_t position = search->rows[place].position;
            prefetch_bytes(segment->sketches->codes + position * size, size + 32);
            __builtin_prefetch(segment->sketches->factors + position);
        }
        if (done == taken) break;
        rescore_row(search, segment, search->rows[queue[done % (ROWS_AHEAD + 1)]]);
    }
    search->waiting = 0;
    search->chord = widest_chord(search, segment->sketches->length_range[0], segment->sketches->length_range[1]);
}

/* How far a row's estimate may be too high, in units of its scale. `square` is the query's squared residual. */
static float margin(const Search *search, const Sketches *sketches, float square) {
    float tables = (float)search->padded / 4, step = search->table_step;
    if (search->exact) /* by Cauchy-Schwarz, and with every table entry rounded the wrong way */
        return (*sketches->worst_sine + 0.01f) * sqrtf(square * (float)search->padded) + 0.6f * tables * step;
    /* The tables' rounding counts twice, since it is all that could hide a copy of the query. */
    float variance = TYPICAL_SINE * TYPICAL_SINE * square + 4 * tables * step * step / 12;
    float confidence = sketches->rows > SMALL_ROWS ? CONFIDENCE : SMALL_CONFIDENCE;
    return confidence * sqrtf(sqrtf(fminf(search->query->effort, 100)) * variance);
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
    INTACT(file, sketches->lengths + start, rows);
    file->runs[partition] = is_sound(file);
}

/* `next` is the partition that is likely to follow. */
static void scan_partition(Search *search, const CosineSegment *segment, uint64_t key, size_t next) {
    const Sketches *sketches = segment->sketches;
    uint32_t partition = (uint32_t)key;
    size_t start = sketches->starts[partition], end = sketches->starts[partition + 1], padded = search->padded,
           count = 0;
    for (size_t block = start / SKETCH_BLOCK; block * SKETCH_BLOCK < end; block++)
        if (rows_of(segment, block, start, end)) search->blocks[count++] = (uint32_t)block;
    float least = count ? least_penalty(segment, partition) : 0;
    if (!count || least > search->chord + 2 * ROUNDING * (1 + least)) return;
    check_partition(sketches, partition);
    for (size_t i = 0; i < BLOCKS_AHEAD; i++) {
        size_t position = sketches->starts[next] + i * SKETCH_BLOCK;
        search->blocks[count + i] = (uint32_t)((position < sketches->rows ? position : 0) / SKETCH_BLOCK);
    }

    /* With a step of 0, any bytes will do for codes. */
    float square =
        search->loops->squared_distance(search->point, coded(sketches, partition, search->tables, 0), padded);
    float offset = search->table_offset + margin(search, sketches, square);
    float base = square / 2 * (1 - ROUNDING) - (search->exact ? ROUNDING : COPY_CHORD);
    for (const uint32_t *block = search->blocks; block < search->blocks + count; block++) {
        size_t first = (size_t)*block * SKETCH_BLOCK;
        uint16_t sums[SKETCH_BLOCK];
        float lowest[SKETCH_BLOCK];
        prefetch_factors(segment, block[BLOCKS_AHEAD]);
        uint32_t rows = rows_of(segment, *block, start, end);
        float chord = search->chord;
        if (search->query->metric != BY_COSINE) { /* a partition's rows are in order of length */
            const double *lengths = sketches->lengths + first;
            prefetch_bytes(sketches->lengths + (size_t)block[BLOCKS_AHEAD] * SKETCH_BLOCK, 8 * SKETCH_BLOCK);
            chord = widest_chord(search, lengths[__builtin_ctz(rows)], lengths[31 - __builtin_clz(rows)]);
            if (chord < -ROUNDING) continue;
        }
        search->loops->sum_tables(sketches->signs + *block * 4ull * padded,
                                  sketches->signs + block[BLOCKS_AHEAD] * 4ull * padded, search->tables, padded, sums);
        uint32_t near = search->loops->sift(sums, sketches->biases + first, sketches->scales + first,
                                            search->table_step, offset, chord - base - least, lowest);
        for (near &= rows; near; near &= near - 1) {
            size_t row = (size_t)__builtin_ctz(near), place = search->waiting;
            float distance = distance_at(search, segment, first + row, base + lowest[row]);
            search->candidates[place] = ~key_of(distance, place);
            search->rows[place] = (Row){(uint32_t)(first + row), partition, value_of(key)};
            search->waiting += distance <= search->limit;
        }
        if (search->waiting >= MANY_CANDIDATES) rescore(search, segment);
    }
    if (search->waiting >= FEW_CANDIDATES || search->best.count < search->k) rescore(search, segment);
}

/* The share of a partition's rows that have a fair chance to be hits. One row of each block speaks for it. */
static float contending(const Search *search, const CosineSegment *segment, size_t partition) {
    const Sketches *sketches = segment->sketches;
    size_t start = sketches->starts[partition], end = sketches->starts[partition + 1], count = 0;
    float penalty = least_penalty(segment, partition) + CONTENDING_PENALTY, chord = CONTENDING_CHORD * search->chord;
    for (size_t block = start / SKETCH_BLOCK; block * SKETCH_BLOCK < end; block++) {
        uint32_t rows = rows_of(segment, block, start, end);
        if (!rows) continue;
        size_t position = block * SKETCH_BLOCK + (size_t)__builtin_ctz(rows);
        if (search->query->metric == BY_COSINE ? penalty_of_row(segment, position) <= penalty
                                               : chord_for(search, sketches->lengths[position]) >= chord)
            count += (size_t)__builtin_popcount(rows);
    }
    return count ? (float)count / (float)(end - start) : 0;
}

/* A partition counts towards the reference by its share of contenders, so a narrow filter reads further. */
static void search_segment(Search *search, const CosineSegment *segment) {
    const Sketches *sketches = segment->sketches;
    place_query(search->query, search->length, sketches, search->point, (float *)search->tables);
    float step = round_point(search->point, search->padded, search->rounded);
    if (isnan(step)) return; /* the mean is damaged */
    fill_tables(search);
    order_partitions(search, segment, step);
    search->chord = widest_chord(search, sketches->length_range[0], sketches->length_range[1]);
    search->furthest = -INFINITY;
    float effort = sqrtf(search->query->effort), reach = *sketches->reach * sqrtf(effort), weight = 0, sum = 0;
    float beyond = BEYOND_HITS * sqrtf(effort);
    for (size_t left = sketches->partitions; left;) {
        uint64_t key = ~pop_key(search->order, &left);
        bool measured =
            !search->exact && weight >= REFERENCE * effort * sqrtf(fmaxf((float)search->best.count / WATCHED, 1));
        /* A step covers the rounding of the point. */
        float gap = value_of(key) - sum / weight - step;
        if (measured && gap > reach * sqrtf(fmaxf(search->chord, 0)) &&
            gap > beyond * (search->furthest - sum / weight))
            break;
        scan_partition(search, segment, key, (uint32_t)~search->order[0]);
        float share = measured || search->exact || !left ? 0 : contending(search, segment, (uint32_t)key);
        if (share > 0) weight += share, sum += share * value_of(key);
    }
    rescore(search, segment);
}

/* A zero vector is at a right angle to everything. */
static void search_with_zero(Search *search, const CosineSegment *segment) {
    const Sketches *sketches = segment->sketches;
    INTACT(sketches->file, sketches->arrivals, sketches->rows);
    INTACT(sketches->file, sketches->lengths, sketches->rows);
    for (size_t position = 0; position < sketches->rows; position++) {
        float distance = distance_at(search, segment, position, 1);
        if (allows(segment, position)) offer(search, distance, distance, sketches->arrivals[position]);
    }
}

static Keys sorted_hits(Search *search) {
    Keys hits = search->exact ? search->possible : search->best;
    hits.out_of_memory |= search->best.out_of_memory;
    free(search->exact ? search->best.keys : search->possible.keys);
    size_t count = 0;
    for (size_t i = 0; i < hits.count; i++)
        if (value_of(hits.keys[i]) <= search->limit) hits.keys[count++] = hits.keys[i];
    hits.count = count;
    sort_keys(&hits);
    if (!search->exact && count > search->query->k) hits.count = search->query->k;
    for (size_t i = 0; i < hits.count; i++) hits.keys[i] = unflipped(hits.keys[i]);
    return hits;
}

void nearest_by_cosine(const CosineSegment *segments, size_t count, const CosineQuery *query, Path path, Keys *hits) {
    *hits = (Keys){0};
    if (!count || !query->k) return;
    size_t padded = segments->sketches->padded, partitions = 0, largest = 0;
    for (const CosineSegment *segment = segments; segment < segments + count; segment++) {
        if (segment->sketches->partitions > partitions) partitions = segment->sketches->partitions;
        if (segment->sketches->largest > largest) largest = segment->sketches->largest;
    }
    Search search = {.query = query, .loops = COSINE_LOOPS + path, .padded = padded, .limit = query->radius};
    search.length = length_of(query);
    /* But for their lengths, all rows tie for a zero query. */
    search.exact = query->exact && (search.length > 0 || query->metric == BY_L2);
    search.k = search.exact || query->k > WATCHED ? query->k : WATCHED;

    /* One allocation, with the arrays that vector loads read first, so that they are aligned. */
    size_t blocks = largest / SKETCH_BLOCK + 2 + BLOCKS_AHEAD;
    search.point = aligned_alloc(64, (9 * padded + 8 * partitions + 4 * blocks + 63) / 64 * 64);
    if ((hits->out_of_memory = !search.point)) return;
    search.rounded = (int8_t *)(search.point + padded);
    search.tables = (uint8_t *)(search.rounded + padded);
    search.order = (uint64_t *)(search.tables + 4 * padded);
    search.blocks = (uint32_t *)(search.order + partitions);

    for (size_t s = 0; s < count; s++) (search.length > 0 ? search_segment : search_with_zero)(&search, segments + s);
    free(search.point);
    *hits = sorted_hits(&search);
}
