/* One commit of a store, as the C core searches it. It is read from the folder that hashdb/index/folder.py writes. */
#pragma once

#include "cosine.h"
#include "encode.h"
#include "pool.h"
#include "scan.h"

/* One modality's vectors in one segment. sketches.py describes the arrays. */
typedef struct {
    Sketches sketches; /* of no rows if the segment lacks the modality */
    const uint32_t *live; /* a bit a position. NULL if no row is removed */
    LabelSets sets;
} Vectors;

/* `codes.allowed` has the live rows. */
typedef struct {
    RowKeys keys;
    CodeBlocks codes;
    const uint32_t *code_positions; /* [row] */
    Vectors *vectors;               /* [modality] */
} Segment;

typedef struct {
    const char *name;
    const Version *versions; /* those that a search sums over, oldest first */
    size_t count, width;
} Modality;

/* The snapshots between two folds share it. */
typedef struct {
    size_t bits, modality_count, segment_count;
    Modality *modalities;
    Segment *segments;
    const ClassModel *models; /* [modality]. NULL unless features are kept */
    const double *lengths;    /* [modality][2], between which a query must be for the codes */
    Pool pool;
    atomic_size_t users;
} Manifest;

typedef struct {
    ArrayFile *tail;
    const char *manifest_name, *token;
    int64_t change;

    Manifest *manifest;
    Segment *segments; /* the manifest's without the rows that have gone since, and then the tail's own */
    size_t segment_count;
    const char *ranks; /* each modality's own, with a space between them */
    Pool pool;
    atomic_size_t users;
} Snapshot;

/* With one user. */
Snapshot *new_snapshot(void);
void release(Snapshot *snapshot);

/* Of a collection of the store at this real path. Fails unless it is there, and has the store's owner. */
const char *index_folder(Pool *pool, const char *store, const char *collection);

/* The first sets a new snapshot's first four fields. The second sets the rest, and uses any `manifest` that it has. */
void read_tail(Snapshot *snapshot, const char *folder);
void read_parts(Snapshot *snapshot, const char *folder);

/* A row's place among these sketches, or SIZE_MAX if it has no such vector. With NULL, its place among the codes. */
size_t position_in(const Segment *segment, const Sketches *sketches, size_t row);

/* The bytes of a mask with a bit for each such place. */
size_t mask_size(const Segment *segment, const Sketches *sketches);

static inline bool has_bit(const void *mask, size_t place) {
    return ((const uint8_t *)mask)[place / 8] >> place % 8 & 1;
}
