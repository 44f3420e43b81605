/* The scalar functions behind the macro hashdb_nearest. hashdb/storage/sql/nearest.sql has the macro. */
#pragma once

#include "duckdb_extension.h"
#include "snapshot.h"

DUCKDB_EXTENSION_EXTERN

/* The stores that one DuckDB instance has been asked about. Any thread may use it. */
typedef struct Stores Stores;

/* NULL if memory ran out. Each user ends with `release_stores`. */
Stores *new_stores(void);
Stores *retain_stores(Stores *stores);
void release_stores(Stores *stores);

/* One batch of a function's rows. What it holds is given back however the call ends. */
typedef struct Call {
    void (*of_row)(struct Call *call);
    Stores *stores;
    duckdb_data_chunk input;
    duckdb_vector output;
    size_t row;

    Snapshot *snapshot;
    Pool scratch;
    /* For a search, and kept from row to row. */
    struct Target *target;
    Pool of_target;
    Keys hits;
} Call;

/* Each writes the value of `call->row`. A statement calls them in this order. */
void plan_query(Call *call);
void open_state(Call *call);
void hits_with_integer_ids(Call *call);
void hits_with_text_ids(Call *call);

/* Sets `call->snapshot` to that of a state, as `open_state` wrote it. */
void hold_state(Call *call, char *state);

/* A row of one of DuckDB's vectors. Each reader fails at a NULL. */
typedef struct {
    duckdb_vector vector;
    size_t row;
} Value;

#define MISUSED "this function is for the macro hashdb_nearest alone to call"

static inline Value argument(const Call *call, size_t number) {
    return (Value){duckdb_data_chunk_get_vector(call->input, number), call->row};
}

static inline bool is_null(Value value) {
    const uint64_t *valid = duckdb_vector_get_validity(value.vector);
    return valid && !has_bit(valid, value.row);
}

static inline void *bytes_of(Value value, size_t size) {
    if (is_null(value)) fail(MISUSED);
    return (char *)duckdb_vector_get_data(value.vector) + value.row * size;
}

#define READ(type, value) (*(type *)bytes_of(value, sizeof(type)))

static inline Text text_of(Value value) {
    duckdb_string_t *string = &READ(duckdb_string_t, value);
    return (Text){duckdb_string_t_data(string), duckdb_string_t_length(*string)};
}

static inline char *string_argument(Call *call, size_t number) {
    return terminated(&call->scratch, text_of(argument(call, number)));
}
