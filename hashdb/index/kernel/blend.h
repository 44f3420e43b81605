/* The blend, and the class model behind it. blend.py and class_model.py are its twin, and say what each constant is. */
#ifndef HASHDB_BLEND_H
#define HASHDB_BLEND_H

#include "cosine.h"

/* A `Calibration` of schema.py, and then the `Tuning` of class_model.py. The index carries them here. */
typedef struct {
    double label_weight, on_score, on_root, offset, several_labels, classes;
    double neighbours, reach, ridge, least_reach, same_distance, same_ratio, same_logit, least_chance;
    double guesses, more_guesses;
} ClassModel;

/* As `nearest_by_cosine`, for `segments` that have their sets and no penalties. `labelled` are the same segments,
 * allowing every item that has a label whatever the filter. An exact search gives every item that may be a hit, in any
 * order, each with only its penalty for a distance. `vectorised` may be set if the CPU has AVX2 and FMA. */
bool nearest_by_blend(const CosineSegment *segments, const CosineSegment *labelled, size_t count,
                      const ClassModel *model, const CosineQuery *query, const CosinePath *path, bool vectorised,
                      Keys *hits);

#endif
