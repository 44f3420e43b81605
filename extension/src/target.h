/* What a query is measured against: one modality of a snapshot, by one rank, with the rows that its filter allows. */
#ifndef HASHDB_TARGET_H
#define HASHDB_TARGET_H

#include "values.h"

typedef enum { HAMMING, SOFT, COSINE, BLEND, RANKS } Rank;

typedef struct Target {
    /* As they were given, in DuckDB's memory. Neighbouring rows that have the same share a target. */
    Text state, modality_name, rank_name;
    bool filtered;
    List among;

    Pool pool;
    const Snapshot *snapshot;
    const Modality *modality;
    Rank rank;
    size_t width;
    float *vector; /* room for a query */

    size_t count; /* of the segments that are searched */
    CodeBlocks *codes;
    CosineSegment *sketches;
    const Vectors **vectors;
    const Blend *blend;
    float *penalties;
} Target;

/* Fills the rest of a target that has what was given. */
void aim(Target *target, Snapshot *snapshot, bool text_ids);

/* Of a list with no NULL there. */
Id id_at(List ids, size_t place, bool text_ids);

#endif
