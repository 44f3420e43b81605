/* The stores that one DuckDB instance has been asked about, and their latest snapshots. Any thread may call these. */
#ifndef HASHDB_STORES_H
#define HASHDB_STORES_H

#include "snapshot.h"

typedef struct Stores Stores;

/* A collection under one name. It lasts as long as its `Stores`, and these fields do not change. */
typedef struct {
    int64_t number;
    const char *database, *schema;
    bool external_access;
} Store;

/* NULL if memory ran out. Each user ends with `release_stores`. */
Stores *new_stores(void);
Stores *retain_stores(Stores *stores);
void release_stores(void *stores);

Store *store_named(Stores *stores, const char *database, const char *schema, bool external_access);
Store *store_numbered(Stores *stores, int64_t number);

/* The caller releases it. NULL if it is not kept. */
Snapshot *snapshot_at(Store *store, Text token);
void keep(Store *store, Snapshot *snapshot);

/* With its zero, a token fits in this. */
#define TOKEN_SIZE 40

/* A commit to catch up from, and the arrival after its last. No token stands for the empty store. */
typedef struct {
    char token[TOKEN_SIZE];
    int64_t change, arrival, round;
} Base;

/* A statement asks for its base several times, and the folder may change in between. So each statement gets a ticket,
 * and the first base that is `proposed` for it holds. False if there is none, or the ticket is too old. */
int64_t new_ticket(Store *store);
bool agreed_base(Store *store, int64_t ticket, Text commit, const Base *proposed, Base *agreed);

/* Notes that a transaction, which began at this time, saw the commit with this token in the open file. */
void note_commit(Store *store, Text token, int descriptor, const char *path, int64_t began);
void forget_commit(Store *store);

/* The noted commit's snapshot, if a transaction that began at this time will see that commit too. */
Snapshot *expected_snapshot(Store *store, int64_t began);

#endif
