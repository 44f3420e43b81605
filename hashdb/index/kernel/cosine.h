/* Top-k search by cosine or Euclidean distance, by dot product or by the blend, over the arrays that sketches.py and
 * row_labels.py describe. */
#pragma once

#include <string.h>

#include "array_file.h"
#include "cpu.h"
#include "keys.h"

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

typedef struct {
    size_t count, rows, partitions, listed;
    const uint32_t *class_starts, *classes; /* the classes that each set has, of which there are `listed` in all */
    const uint32_t *of_rows;                /* [position] */
    const uint32_t *starts, *in_partitions; /* the sets that each partition's rows have */
    const uint32_t *labelled;               /* a bit a position */
} LabelSets;

/* Both check every length and offset. Other contents may be anything: the hits are then wrong, but nothing else. */
bool read_sketches(ArrayFile *file, Sketches *sketches);
bool read_label_sets(ArrayFile *file, LabelSets *sets);

/* Whether they can be searched together. */
static inline bool sets_fit(const LabelSets *sets, const Sketches *sketches) {
    return sets->rows == sketches->rows && sets->partitions == sketches->partitions;
}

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
    /* A blend is given these two, */
    const LabelSets *sets; /* that fit the sketches */
    const uint32_t *live;  /* what `allowed` is without the filter */
    /* and sets these two for its own searches. */
    const uint32_t *required; /* a second `allowed` */
    const float *penalties;   /* [sets->count], none negative, each added to the distances of its set's rows */
} CosineSegment;

static inline uint32_t allowed_in(const CosineSegment *segment, size_t block) {
    return (segment->allowed ? segment->allowed[block] : ~0u) & (segment->required ? segment->required[block] : ~0u);
}

static inline bool allows(const CosineSegment *segment, size_t position) {
    return allowed_in(segment, position / SKETCH_BLOCK) >> position % SKETCH_BLOCK & 1;
}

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

double length_of(const CosineQuery *query);

/* Writes the query as a segment sees it: scaled, centred and rotated. Both arrays have `padded` values. */
void place_query(const CosineQuery *query, double length, const Sketches *sketches, float *point, float *scratch);

/* Of a hit. Its bits are a float32's. */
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
    SumTables *sum_tables;
    SiftRows *sift;
    CentroidDots *centroid_dots;
    SquaredDistance *squared_distance;
} CosineLoops;

extern const CosineLoops COSINE_LOOPS[]; /* [path] */

/* For each of `rows` points, the centroid that points most nearly its way. `chosen` starts as zeros. */
void route(const float *points, size_t rows, size_t padded, const int8_t *routes, const float *units, size_t groups,
           Path path, uint32_t *chosen);

/* Sets `hits` to the nearest rows, in order. Segments are searched as given, and largest first is quickest. */
void nearest_by_cosine(const CosineSegment *segments, size_t count, const CosineQuery *query, Path path, Keys *hits);

/* A `Calibration` of schema.py, and then the `Tuning` of class_model.py. The index carries them here. */
typedef struct {
    double label_weight, on_score, on_root, offset, several_labels, classes;
    double neighbours, reach, ridge, least_reach, same_distance, same_ratio, same_logit, least_chance;
    double guesses, more_guesses;
} ClassModel;

/* The same by the blend. An exact search gives every item that may be a hit, in any order, each with only its penalty
 * for a distance. */
void nearest_by_blend(const CosineSegment *segments, size_t count, const ClassModel *model, const CosineQuery *query,
                      Path path, Keys *hits);
