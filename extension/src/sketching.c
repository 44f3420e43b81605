/* Sketches of the vectors that the index folder lacks, as sketch_builder.py makes them for a single partition.
 * Measuring the true vectors instead would order close neighbours differently from Python. */
#include <math.h>
#include <stdlib.h>

#include "catch_up.h"

#define LEVELS 2047
#define TINY 1e-30f
#define ROUNDING 2e-6f

/* The arrays that each row has a part in. */
typedef struct {
    size_t padded;
    const float *rotated_mean;
    uint8_t *signs, *codes;
    float *biases, *scales, *worst_sine;
    Factors *factors;
} Arrays;

/* False for a zero vector, which stays zero. */
static bool scale_to_one(const float *vector, size_t width, float *unit) {
    double squares = 0;
    for (size_t i = 0; i < width; i++) squares += (double)vector[i] * vector[i];
    if (!isfinite(squares)) fail("a kept vector is not finite. Run `hashdb verify`");
    double scale = squares > 0 ? 1 / sqrt(squares) : 1;
    for (size_t i = 0; i < width; i++) unit[i] = (float)(vector[i] * scale);
    return squares > 0;
}

static const float *mean_of(Pool *pool, const float *const *vectors, size_t rows, size_t width, Pool *scratch) {
    double *sums = NEW(scratch, double, width), nonzero = 0;
    float *mean = NEW(pool, float, width), *unit = NEW(scratch, float, width);
    for (size_t row = 0; row < rows; row++) {
        nonzero += scale_to_one(vectors[row], width, unit);
        for (size_t i = 0; i < width; i++) sums[i] += unit[i];
    }
    for (size_t i = 0; i < width; i++) mean[i] = (float)(sums[i] / fmax(nonzero, 1));
    return mean;
}

static void quantise(const float *point, bool nonzero, size_t row, const Arrays *out) {
    size_t padded = out->padded, half = padded / 2;
    double squares = 0, total = 0, wrong_squares = 0, along = 0;
    float largest = TINY;
    uint8_t *signs = out->signs + row / SKETCH_BLOCK * 4 * padded + row % SKETCH_BLOCK;
    for (size_t i = 0; i < padded; i++) {
        squares += point[i] * point[i];
        total += fabsf(point[i]);
        if (fabsf(point[i]) > largest) largest = fabsf(point[i]);
        signs[i / 8 * SKETCH_BLOCK] |= (uint8_t)((point[i] > 0) << i % 8);
    }
    total = fmax(total, TINY);
    out->biases[row] = (float)(squares / 2 + (nonzero ? 0 : 0.5));
    out->scales[row] = (float)(squares / total);
    if (squares > 0)
        *out->worst_sine = fmaxf(*out->worst_sine, (float)sqrt(fmax(1 - total * total / squares / (double)padded, 0)));

    float step = largest / LEVELS;
    uint8_t *codes = out->codes + row * 3 * half;
    for (size_t i = 0; i < padded; i++) {
        float scaled = point[i] / step, level = rintf(scaled), wrong = level - scaled;
        wrong_squares += wrong * wrong;
        along += wrong * (point[i] + out->rotated_mean[i]);
        codes[i] = (uint8_t)((int)level >> 4);
        codes[padded + (i < half ? i : i - half)] |= (uint8_t)(((int)level & 15) << (i < half ? 0 : 4));
    }
    double error = step * sqrt(wrong_squares), norm = sqrt(1 + 2 * step * along + error * error);
    out->factors[row] = (Factors){step, nonzero ? (float)norm : 0, (float)error + ROUNDING};
}

static Sketches sketched(Pool *pool, const float *const *vectors, const uint32_t *arrivals, size_t rows, size_t width,
                         Pool *scratch) {
    size_t padded = (width + 63) / 64 * 64, lanes = (rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK * SKETCH_BLOCK;
    const float *mean = mean_of(pool, vectors, rows, width, scratch);
    float *point = NEW(scratch, float, 3 * padded), *spare = point + padded, *rotated_mean = spare + padded;
    for (size_t i = 0; i < width; i++) rotated_mean[i] = mean[i];
    rotate(rotated_mean, spare, padded);
    const Arrays out = {.padded = padded,
                        .rotated_mean = rotated_mean,
                        .signs = NEW(pool, uint8_t, lanes * padded / 8),
                        .codes = NEW(pool, uint8_t, rows * padded * 3 / 2),
                        .biases = NEW(pool, float, lanes),
                        .scales = NEW(pool, float, lanes),
                        .worst_sine = NEW(pool, float, 1),
                        .factors = NEW(pool, Factors, rows)};
    uint32_t *positions = NEW(pool, uint32_t, rows), *starts = NEW(pool, uint32_t, 2);
    starts[1] = (uint32_t)rows;
    for (size_t row = 0; row < rows; row++) {
        bool nonzero = scale_to_one(vectors[row], width, point);
        for (size_t i = 0; i < padded; i++) point[i] = i < width ? point[i] - mean[i] : 0;
        rotate(point, spare, padded);
        quantise(point, nonzero, row, &out);
        positions[row] = (uint32_t)row;
    }
    const float *zero = NEW(pool, float, 1);
    return (Sketches){.width = width,
                      .padded = padded,
                      .rows = rows,
                      .partitions = 1,
                      .largest = rows,
                      .mean = mean,
                      .centroids = NEW(pool, int8_t, padded),
                      .centroid_steps = zero,
                      .centroid_squares = zero,
                      .starts = starts,
                      .arrivals = arrivals,
                      .row_arrivals = arrivals,
                      .positions = positions,
                      .signs = out.signs,
                      .biases = out.biases,
                      .scales = out.scales,
                      .worst_sine = out.worst_sine,
                      .codes = out.codes,
                      .factors = out.factors};
}

static int ascending(const void *a, const void *b) {
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

/* Each key is a fingerprint << 32 | a position. */
static void sort_fingerprints(Pool *pool, uint64_t *keys, size_t count, Vectors *own) {
    qsort(keys, count, sizeof *keys, ascending);
    uint32_t *fingerprints = NEW(pool, uint32_t, count), *positions = NEW(pool, uint32_t, count);
    for (size_t i = 0; i < count; i++) {
        fingerprints[i] = (uint32_t)(keys[i] >> 32);
        positions[i] = (uint32_t)keys[i];
    }
    own->fingerprints = fingerprints;
    own->fingerprinted = positions;
}

static void sketch_modality(Pool *pool, Segment *segment, const Modality *modality, List given, Pool *scratch) {
    size_t rows = segment->keys.rows, width = modality->versions->features->width, count = 0;
    const float **vectors = NEW(scratch, const float *, rows);
    uint64_t *prints = NEW(scratch, uint64_t, rows);
    for (size_t at = given.first; at < given.first + given.count; at++) {
        size_t row = row_with_arrival(segment, integer_at(field(given, VECTOR_ARRIVAL), at));
        if (row == SIZE_MAX || compare_texts(text_at(field(given, VECTOR_MODALITY), at), text_of(modality->name)))
            continue;
        vectors[row] = numbers_of(list_at(field(given, VECTOR_VALUES), at), sizeof(float), width);
        prints[row] = (uint64_t)integer_at(field(given, VECTOR_FINGERPRINT), at);
    }
    uint32_t *arrivals = NEW(pool, uint32_t, rows);
    for (size_t row = 0; row < rows; row++) {
        if (!vectors[row]) continue;
        vectors[count] = vectors[row];
        prints[count] = prints[row] << 32 | count;
        arrivals[count++] = segment->keys.arrivals[row];
    }
    if (!count) return;
    Vectors *own = segment->vectors + segment->vectors_count++;
    own->modality = modality->name;
    own->sketches = sketched(pool, vectors, arrivals, count, width, scratch);
    sort_fingerprints(pool, prints, count, own);
}

void sketch_vectors(Snapshot *snapshot, Segment *segment, List vectors, Pool *scratch) {
    segment->vectors = NEW(&snapshot->pool, Vectors, snapshot->modality_count);
    for (size_t i = 0; vectors.count && i < snapshot->modality_count; i++)
        sketch_modality(&snapshot->pool, segment, snapshot->modalities + i, vectors, scratch);
}
