/* The scalar functions behind the macro hashdb_nearest. hashdb/storage/sql/nearest.sql has the macro. */
#ifndef HASHDB_CALLS_H
#define HASHDB_CALLS_H

#include "snapshot.h"
#include "values.h"

/* The stores that one DuckDB instance has been asked about. Any thread may use it. */
typedef struct Stores Stores;

/* NULL if memory ran out. Each user ends with `release_stores`. */
Stores *new_stores(void);
Stores *retain_stores(Stores *stores);
void release_stores(Stores *stores);

/* One batch of a function's rows. What it holds is given back however the call ends. */
typedef struct {
    Stores *stores;
    duckdb_data_chunk input;
    duckdb_vector output;
    size_t row;

    Snapshot *snapshot;
    Pool scratch;
    /* For a search, and kept from row to row. */
    struct Target *target;
    Pool of_target;
    Hits by_codes;
    Keys by_cosine;
} Call;

static inline duckdb_vector argument(const Call *call, size_t number) {
    return duckdb_data_chunk_get_vector(call->input, number);
}

/* Each writes the value of `call->row`. A statement calls them in this order. */
void plan_query(Call *call);
void open_state(Call *call);
void hits_with_integer_ids(Call *call);
void hits_with_text_ids(Call *call);

/* Sets `call->snapshot` to that of a state, as `open_state` wrote it. */
void hold_state(Call *call, char *state);

#endif
