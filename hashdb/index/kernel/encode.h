/* From a query's vector to the weights of its search, by the hash functions that layers.py lays out. */
#pragma once

#include "array_file.h"
#include "cpu.h"

#define OUTPUTS 32 /* in a block */

/* With no outputs, there is no such layer. */
typedef struct {
    size_t inputs, outputs;
    const float *weights, *bias; /* [block][input][OUTPUTS], [output] */
    const uint32_t *inputs_read; /* [block]: its weights on the inputs after these are zero */
} Layer;

typedef struct {
    size_t width;
    const float *center;
    bool root, unit;
    Layer hidden;
    bool normalize;
} FeatureMap;

typedef struct {
    Layer projection, scores, decoder;
} Function;

typedef struct {
    const FeatureMap *features;
    const Function *function;
} Version;

bool read_feature_map(ArrayFile *file, FeatureMap *features);
bool read_function(ArrayFile *file, Function *function);

/* Whether every version takes vectors of this width to codes of this length. */
bool versions_fit(const Version *versions, size_t count, size_t width, size_t bits);

/* For versions that fit: each query's sum of Hamming distances, or its soft distance, as weights. A code pays `base`,
 * and |weights[b]| for each bit b in which it differs from weights[b] > 0. False if memory ran out. */
bool weigh(const Version *versions, size_t count, const float *vectors, size_t queries, bool soft, Path path,
           int16_t *weights, int64_t *bases);
