/* What the blend needs of a snapshot, as blending.py prepares it: its classes, and each segment's label sets. */
#ifndef HASHDB_BLENDING_H
#define HASHDB_BLENDING_H

#include "snapshot.h"

/* Its voters are the segments that have the modality, in order. NULL until a round has trained on a label in use. */
const Blend *blend_for(Snapshot *snapshot, const Modality *modality);

void free_blends(struct PreparedBlend *first);

#endif
