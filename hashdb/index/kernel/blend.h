/* The blend's penalties. blend.py and class_codes.py are its twin, and say what each constant trades. */
#ifndef HASHDB_BLEND_H
#define HASHDB_BLEND_H

#include "cosine.h"
#include "encode.h"

/* Sums over the live rows that have a label. */
typedef struct {
    size_t classes, bits;
    int64_t rows;
    int64_t *counts, *ones; /* [class], [class][bit] */
} ClassCodes;

/* What those sums say of a query. */
typedef struct {
    size_t classes, bits;
    bool several_labels;
    double *prior_odds, *offsets; /* [class] */
    float *directions;            /* [class][bit] */
} ClassModel;

/* In one allocation, for the caller to free. NULL if memory ran out. */
ClassModel *model_classes(const ClassCodes *codes);

double default_label_weight(const ClassModel *model);

typedef struct {
    const ClassModel *model;
    Version version; /* the newest, with at least `model->bits` bits */
    /* With their sets. They allow every live row, so that no filter changes a distance. */
    const CosineSegment *voters;
    size_t count;
} Blend;

/* Writes the penalties of each voter's sets, one voter after another. False if memory ran out. */
bool blend_penalties(const Blend *blend, const CosineQuery *query, double label_weight, const CosinePath *path,
                     bool vectorised, float *penalties);

/* How many classes a row has, and where they start. A row whose bounds are damaged has none. */
static inline size_t classes_of(const Labels *labels, size_t row, const uint32_t **classes) {
    size_t start = labels->starts[row], end = labels->starts[row + 1];
    bool sound = start <= end && end <= labels->listed;
    *classes = labels->classes + (sound ? start : 0);
    return sound ? end - start : 0;
}

#endif
