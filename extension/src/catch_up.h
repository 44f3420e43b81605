/* A snapshot from the rows that the statement has read for it, which are those that the index folder lacks. */
#ifndef HASHDB_CATCH_UP_H
#define HASHDB_CATCH_UP_H

#include "values.h"

/* The rows are all in memory at once, so they may come to this many values: so many a row, and each kept number. */
#define MOST_VALUES 67108864
#define VALUES_A_ROW 64
/* A store may have this many rows and no folder, as in indexer.py, so that many are never refused. */
#define FOLDER_ITEMS 10000

/* Each list's type, and the numbers of its fields. `plan.c` has the query that gives them. */
#define SETTINGS "[{bits i detail_bits i keep_features b}]"
enum { SETTING_BITS, SETTING_DETAIL_BITS, SETTING_KEEP_FEATURES };

#define VERSIONS "[{modality s round i lift_round i classes i root b unit b normalize b center [f]}]"
enum {
    VERSION_MODALITY,
    VERSION_ROUND,
    VERSION_LIFT_ROUND,
    VERSION_CLASSES,
    VERSION_ROOT,
    VERSION_UNIT,
    VERSION_NORMALIZE,
    VERSION_CENTER
};

#define WEIGHTS "[{modality s round i layer s output i bias d weights [f]}]"
enum { WEIGHT_MODALITY, WEIGHT_ROUND, WEIGHT_LAYER, WEIGHT_OUTPUT, WEIGHT_BIAS, WEIGHT_VALUES };

#define ITEMS "[{arrival i number i text s code [i] labels [s]}]"
enum { ITEM_ARRIVAL, ITEM_NUMBER, ITEM_TEXT, ITEM_CODE, ITEM_LABELS };

#define CLASSES "[{label s class i}]"
enum { CLASS_LABEL, CLASS_NUMBER };

#define VECTORS "[{arrival i modality s fingerprint i vector [f]}]"
enum { VECTOR_ARRIVAL, VECTOR_MODALITY, VECTOR_FINGERPRINT, VECTOR_VALUES };

typedef struct {
    List settings;
    List versions, weights; /* none if the base has the newest. Versions are by modality and then round */
    List items;             /* by arrival */
    List classes, vectors;
    List deleted; /* arrivals */
} Changes;

/* Fills a new snapshot, which has its token and change, and its base if there is one. */
void catch_up(Snapshot *snapshot, const Changes *changes, Pool *scratch);

/* Its parts, in `functions.c` and `sketching.c`. */
void read_functions(Snapshot *snapshot, List versions, List weights);
void sketch_vectors(Snapshot *snapshot, Segment *segment, List vectors, Pool *scratch);

#endif
