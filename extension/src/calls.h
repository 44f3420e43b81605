/* The scalar functions behind the macro hashdb_nearest. hashdb/storage/sql/nearest.sql has the macro. */
#ifndef HASHDB_CALLS_H
#define HASHDB_CALLS_H

#include "stores.h"
#include "values.h"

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
    Hits by_codes;
    Keys by_cosine;
} Call;

static inline duckdb_vector argument(const Call *call, size_t number) {
    return duckdb_data_chunk_get_vector(call->input, number);
}

static inline void hold(Call *call, Snapshot *snapshot) {
    release(call->snapshot);
    call->snapshot = snapshot;
}

/* Each writes the value of `call->row`. */
void plan_query(Call *call);
void find_base(Call *call);
void load_changes(Call *call);
void hits_with_integer_ids(Call *call);
void hits_with_text_ids(Call *call);

#endif
