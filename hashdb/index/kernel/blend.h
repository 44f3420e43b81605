/* The blend's penalties. blend.py is its twin. */
#ifndef HASHDB_BLEND_H
#define HASHDB_BLEND_H

#include "cosine.h"
#include "encode.h"

/* blend.py has the values and says what each trades. The index carries them here. */
typedef struct {
    double label_weight, several_labels_weight, several_labels, sharpness, caution;
    double voters, same_distance, same_votes, voting_effort, prior_votes, untrained, least_chance;
} Tuning;

/* Sums over rows that have a label, for the `listed` classes that are `present`. A removed row counts as minus one. */
typedef struct {
    size_t classes, bits, listed;
    int64_t rows;
    const int64_t *present, *counts, *ones; /* [listed], [listed], [listed][bit] */
    const Tuning *tuning;
} ClassSums;

bool read_class_sums(ArrayFile *file, ClassSums *sums);

/* What the sums say of a query. */
typedef struct {
    Tuning tuning;
    size_t classes, bits;
    bool several_labels;
    double *prior_odds, *offsets; /* [class] */
    float *directions;            /* [class][bit] */
} ClassModel;

/* From the sums of the segments and of the tail. In one allocation, for the caller to free. NULL if memory ran out. */
ClassModel *model_classes(const ClassSums *base, const ClassSums *tail);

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

#endif
