/* One commit of a store, as the C core searches it: the index folder's segments, and one in memory for later rows. */
#ifndef HASHDB_SNAPSHOT_H
#define HASHDB_SNAPSHOT_H

#include <pthread.h>
#include <stdatomic.h>

#include "blend.h"
#include "pool.h"
#include "search.h"

/* As limits.py. */
#define MAX_CLASSES 20000

/* Not ended by a zero. */
typedef struct {
    const char *bytes;
    size_t size;
} Text;

/* One modality's vectors in one segment. sketches.py describes the arrays. */
typedef struct {
    const char *modality;
    Sketches sketches;
    const uint32_t *fingerprints, *fingerprinted;
    const uint32_t *live; /* a bit a position. NULL if no row is removed */
    LabelSets sets;       /* of no count unless they were saved */
} Vectors;

/* segment.py and row_classes.py describe the arrays. `codes.allowed` has the live rows. */
typedef struct {
    RowKeys keys;
    const uint32_t *id_order;
    const int64_t *id_starts; /* with `id_text`, if `keys` has no ids */
    Text id_text;
    CodeBlocks codes;
    const uint32_t *code_positions;
    const int64_t *removed; /* rows */
    size_t removed_count;

    /* Where features are kept. */
    Vectors *vectors;
    size_t vectors_count;
    Labels labels;
    ArrayFile class_sums; /* empty in memory */
} Segment;

typedef struct {
    const char *name;
    const Version *versions; /* those that a search sums over, oldest first */
    size_t count;
    size_t classes; /* how many had arrived by the newest */
} Modality;

typedef struct Snapshot {
    const char *token;
    int64_t change, end, round; /* `end` is the arrival after its last */
    size_t bits, class_bits;
    bool keeps_features;
    Modality *modalities;
    size_t modality_count;
    Segment *segments;
    size_t segment_count;

    Pool pool;
    struct Snapshot *base; /* whose arrays it shares, or NULL */
    atomic_size_t users;
    pthread_mutex_t lock;         /* of `blends` */
    struct PreparedBlend *blends; /* made by the first search that needs each */
} Snapshot;

/* With one user. */
Snapshot *new_snapshot(void);
Snapshot *retain(Snapshot *snapshot);
void release(Snapshot *snapshot);

/* Fails if they are out of range. */
void set_bits(Snapshot *snapshot, int64_t bits, int64_t detail_bits);

int compare_texts(Text a, Text b);
Text text_of(const char *string);

/* An id, which is one of the two. */
typedef struct {
    int64_t number;
    Text text;
} Id;

int compare_ids(Id a, Id b);
Id id_of(const Segment *segment, size_t row);

/* These two give SIZE_MAX if the segment has no such row. */
size_t row_with_id(const Segment *segment, Id id);
size_t row_with_arrival(const Segment *segment, int64_t arrival);

/* A row's place among the codes. */
size_t code_position(const Segment *segment, size_t row);
bool is_live(const Segment *segment, size_t row);

/* NULL if no row of the segment has this modality. */
const Vectors *vectors_of(const Segment *segment, const char *modality);

/* Gives the segment masks of its own, without these rows. */
void remove_rows(Pool *pool, Segment *segment, const int64_t *rows, size_t count);

_Noreturn void fail_as_damaged(void);

#endif
