/* Top-k search by cosine or Euclidean distance or by dot product, over the arrays that sketches.py and
 * row_labels.py describe. */
#ifndef HASHDB_COSINE_H
#define HASHDB_COSINE_H

#include <string.h>

#include "array_file.h"

#define SKETCH_BLOCK 32
#define ROUTE_GROUP 64
#define MAX_WIDTH 8192

typedef struct {
    float step, norm, error;
} Factors;

typedef struct {
    ArrayFile *file;
    size_t width, padded, rows, partitions;
    size_t largest; /* the most rows in a partition */
    const float *mean;
    const int8_t *centroids, *routes;
    const float *centroid_steps, *route_units, *reach;
    const uint32_t *starts, *arrivals, *row_arrivals, *positions;
    const uint8_t *signs;
    const float *biases, *scales, *worst_sine;
    const uint8_t *codes;
    const Factors *factors;
    const double *lengths, *length_range;
} Sketches;

/* Row r has the classes from starts[r] up to starts[r + 1]. There are `listed` in all. */
typedef struct {
    const uint32_t *starts, *classes;
    size_t listed;
} Labels;

typedef struct {
    size_t count, rows, partitions;
    Labels table;                           /* a row for each set */
    const uint32_t *of_rows;                /* [position] */
    const uint32_t *starts, *in_partitions; /* the sets that each partition's rows have */
    const uint32_t *labelled;               /* a bit a position */
} LabelSets;

/* Both check every length and offset. Other contents may be anything: the hits are then wrong, but nothing else. */
bool read_sketches(ArrayFile *file, Sketches *sketches);
bool read_label_sets(ArrayFile *file, LabelSets *sets);

/* Whether they can be searched together. */
bool sets_fit(const LabelSets *sets, const Sketches *sketches);

/* The position of the row with this arrival, or SIZE_MAX. */
size_t position_of(const Sketches *sketches, int64_t arrival);

/* Writes the row's unit vector less the segment's mean, rotated: `padded` values. */
void decode_row(const Sketches *sketches, size_t position, float *point);

/* The fixed rotation of rotation.py, in place. Both arrays have `padded` values. */
void rotate(float *values, float *scratch, size_t padded);

/* One segment's part in one search. */
typedef struct {
    const Sketches *sketches;
    const uint32_t *allowed; /* a bit a position, in (rows + 31) / 32 words. NULL allows all */
    const LabelSets *sets;   /* that fit the sketches. NULL unless the search is a blend */
    const float *penalties;  /* [sets->count], none negative, each added to the distances of its set's rows */
} CosineSegment;

/* The distance BY_DOT is minus the dot product. Penalties go only with BY_COSINE. */
typedef enum { BY_COSINE, BY_L2, BY_DOT } Metric;

typedef struct {
    const float *vector; /* finite, and as wide as every segment */
    size_t width, k;
    float radius; /* INFINITY for none */
    float effort; /* above 0. At 1, recall is about 0.99 */
    bool exact;   /* return every row that may be in the true top k, which can be more than k */
    Metric metric;
} CosineQuery;

/* A key is a distance's float32 bits << 32 | an arrival. */
typedef struct {
    uint64_t *keys;
    size_t count, room;
} Keys;

static inline float distance_of(uint64_t key) {
    uint32_t bits = (uint32_t)(key >> 32);
    float distance;
    memcpy(&distance, &bits, 4);
    return distance;
}

/* For each of a block's rows, the sum of the table entries that its signs pick: a table of 16 for every 4 signs.
 * A later block's signs, `ahead`, are prefetched along the way: asked for all at once, they would stall the core. */
typedef void SumTables(const uint8_t *signs, const uint8_t *ahead, const uint8_t *tables, size_t padded,
                       uint16_t sums[SKETCH_BLOCK]);

/* A row's lowest likely distance, less what its partition adds, is bias - scale * (step * sum + offset). Writes those,
 * and returns the rows at or below `limit`. */
typedef uint32_t SiftRows(const uint16_t sums[SKETCH_BLOCK], const float *biases, const float *scales, float step,
                          float offset, float limit, float lowest[SKETCH_BLOCK]);

/* The dot product of the query with each centroid of a group of `routes`. No value of the query is -128. */
typedef void CentroidDots(const int8_t *group, const int8_t *query, size_t padded, int32_t dots[ROUTE_GROUP]);

/* A row's point is centroid_step * centroid + step * its 12-bit codes. */
typedef struct {
    const int8_t *centroid, *codes;
    float centroid_step, step;
} Coded;

typedef float SquaredDistance(const float *point, Coded row, size_t padded);

typedef struct {
    const char *name;
    SumTables *sum_tables;
    SiftRows *sift;
    CentroidDots *centroid_dots;
    SquaredDistance *squared_distance;
} CosinePath;

#define MAX_COSINE_PATHS 3
/* Fills `paths` with those this CPU can run, fastest first, and returns their number. */
size_t usable_cosine_paths(CosinePath paths[MAX_COSINE_PATHS]);

/* For each of `rows` points, the centroid that points most nearly its way. `chosen` starts as zeros. */
void route(const float *points, size_t rows, size_t padded, const int8_t *routes, const float *units, size_t groups,
           const CosinePath *path, uint32_t *chosen);

/* Sets `hits` to the nearest rows, in order, for the caller to free. False, with no hits, if memory ran out or a width
 * differs. Segments are searched in the order given, and largest first is quickest. */
bool nearest_by_cosine(const CosineSegment *segments, size_t count, const CosineQuery *query, const CosinePath *path,
                       Keys *hits);

#endif
