/* What DuckDB calls: the entry point, and each function's batches. */
#include <stdio.h>
#include <stdlib.h>

#include "calls.h"
#include "catch_up.h"
#include "target.h"

typedef struct {
    const char *name;
    void (*of_row)(Call *call);
    const char *takes, *gives; /* for `spelled_type` */
} Definition;

/* None is volatile, or a lateral join would run the whole query of plan.c for each of its rows. */
static const Definition DEFINITIONS[] = {
    {"hashdb_nearest (LOAD the hashdb extension, or call hashdb.register)", plan_query, "ssbi", "s"},
    {"hashdb_internal_base", find_base, "iis[s]i", "{token s change i arrival i round i}"},
    {"hashdb_internal_load", load_changes, "isis" SETTINGS VERSIONS WEIGHTS ITEMS CLASSES VECTORS "[i]", "s"},
    {"hashdb_internal_hits_BIGINT", hits_with_integer_ids, "ss[d]dsb[i]", "[{id i distance d}]"},
    {"hashdb_internal_hits_VARCHAR", hits_with_text_ids, "ss[d]dsb[s]", "[{id s distance d}]"},
};

typedef struct {
    const Definition *definition;
    Stores *stores;
} Registered;

typedef struct {
    const Definition *definition;
    Call call;
} Batch;

static void run_rows(void *argument) {
    Batch *batch = argument;
    size_t rows = duckdb_data_chunk_get_size(batch->call.input);
    for (; batch->call.row < rows; batch->call.row++) batch->definition->of_row(&batch->call);
}

static void run_batch(duckdb_function_info info, duckdb_data_chunk input, duckdb_vector output) {
    const Registered *function = duckdb_scalar_function_get_extra_info(info);
    Batch batch = {function->definition, {.stores = function->stores, .input = input, .output = output}};
    char reason[MESSAGE_SIZE], message[MESSAGE_SIZE + 32];
    if (!attempt(run_rows, &batch, reason)) {
        snprintf(message, sizeof message, "hashdb_nearest: %s", reason);
        duckdb_scalar_function_set_error(info, message);
    }
    if (batch.call.target) free_pool(&batch.call.target->pool);
    free_pool(&batch.call.scratch);
    free_hits(&batch.call.by_codes);
    free(batch.call.by_cosine.keys);
    release(batch.call.snapshot);
}

static void free_registered(void *function) {
    release_stores(((Registered *)function)->stores);
    free(function);
}

static bool add_function(duckdb_connection connection, const Definition *definition, Stores *stores) {
    Registered *own = malloc(sizeof *own);
    if (!own) return false;
    *own = (Registered){definition, retain_stores(stores)};
    duckdb_scalar_function function = duckdb_create_scalar_function();
    duckdb_scalar_function_set_name(function, definition->name);
    duckdb_scalar_function_set_extra_info(function, own, free_registered);
    duckdb_scalar_function_set_function(function, run_batch);
    duckdb_scalar_function_set_special_handling(function); /* or a NULL would give no hits, and no error */
    for (const char *spelling = definition->takes; *spelling;) {
        duckdb_logical_type type = spelled_type(&spelling);
        duckdb_scalar_function_add_parameter(function, type);
        duckdb_destroy_logical_type(&type);
    }
    const char *spelling = definition->gives;
    duckdb_logical_type type = spelled_type(&spelling);
    duckdb_scalar_function_set_return_type(function, type);
    duckdb_destroy_logical_type(&type);
    bool added = duckdb_register_scalar_function(connection, function) == DuckDBSuccess;
    duckdb_destroy_scalar_function(&function);
    return added;
}

/* Whether hashdb.register came first. Its functions and these could not be mixed. */
static bool is_registered(duckdb_connection connection) {
    duckdb_prepared_statement statement;
    const char *query = "SELECT hashdb_internal_hits_BIGINT(?, ?, ?, ?, ?, ?, ?)";
    bool found = duckdb_prepare(connection, query, &statement) == DuckDBSuccess;
    duckdb_destroy_prepare(&statement);
    return found;
}

DUCKDB_EXTENSION_ENTRYPOINT(duckdb_connection connection, duckdb_extension_info info,
                            struct duckdb_extension_access *access) {
    if (is_registered(connection)) return true;
    Stores *stores = new_stores();
    bool added = stores;
    for (size_t i = 0; added && i < sizeof DEFINITIONS / sizeof *DEFINITIONS; i++)
        added = add_function(connection, DEFINITIONS + i, stores);
    if (stores) release_stores(stores);
    if (!added) access->set_error(info, "its functions could not be registered");
    return added;
}
