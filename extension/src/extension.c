/* What DuckDB calls: the entry point, and each function's batches. */
#include <stdio.h>

#include "calls.h"

typedef struct {
    const char *name;
    void (*of_row)(Call *call);
    const char *takes; /* for `spelled_type` */
    char ids;          /* of the hits that it gives, or 0 if it gives a text */
} Definition;

/* None is volatile, or a lateral join would run the query of `plan_query` for each of its rows. */
static const Definition DEFINITIONS[] = {
    {"hashdb_nearest (LOAD the hashdb extension, or call hashdb.register)", plan_query, "ssbi", 0},
    {"hashdb_internal_state", open_state, "ssssi", 0},
    {"hashdb_internal_hits_BIGINT", hits_with_integer_ids, "ssDdsbIdbss", 'i'},
    {"hashdb_internal_hits_VARCHAR", hits_with_text_ids, "ssDdsbSdbss", 's'},
};

static void run_rows(void *argument) {
    Call *call = argument;
    for (size_t rows = duckdb_data_chunk_get_size(call->input); call->row < rows; call->row++) call->of_row(call);
}

static void run_batch(duckdb_function_info info, duckdb_data_chunk input, duckdb_vector output) {
    Call call = *(const Call *)duckdb_scalar_function_get_extra_info(info);
    call.input = input, call.output = output;
    char reason[MESSAGE_SIZE], message[MESSAGE_SIZE + 32];
    if (!attempt(run_rows, &call, reason)) {
        snprintf(message, sizeof message, "hashdb_nearest: %s", reason);
        duckdb_scalar_function_set_error(info, message);
    }
    free_pool(&call.of_target);
    free_pool(&call.scratch);
    free(call.hits.keys);
    release(call.snapshot);
}

static void free_blank(void *blank) {
    release_stores(((Call *)blank)->stores);
    free(blank);
}

static duckdb_logical_type list_of(duckdb_logical_type item) {
    duckdb_logical_type list = duckdb_create_list_type(item);
    duckdb_destroy_logical_type(&item);
    return list;
}

/* A capital stands for a list of its letter's type. */
static duckdb_logical_type spelled_type(int letter) {
    static const duckdb_type types[] = {['b'] = DUCKDB_TYPE_BOOLEAN,
                                        ['d'] = DUCKDB_TYPE_DOUBLE,
                                        ['i'] = DUCKDB_TYPE_BIGINT,
                                        ['s'] = DUCKDB_TYPE_VARCHAR};
    return letter < 'a' ? list_of(spelled_type(letter - 'A' + 'a')) : duckdb_create_logical_type(types[letter]);
}

static duckdb_logical_type hits_type(char ids) {
    duckdb_logical_type fields[] = {spelled_type(ids), spelled_type('d'), spelled_type('i')};
    duckdb_logical_type hit = duckdb_create_struct_type(fields, (const char *[]){"id", "distance", "arrival"}, 3);
    for (size_t i = 0; i < 3; i++) duckdb_destroy_logical_type(fields + i);
    return list_of(hit);
}

static bool add_function(duckdb_connection connection, const Definition *definition, Stores *stores) {
    Call *blank = malloc(sizeof *blank); /* each batch starts as a copy */
    if (!blank) return false;
    *blank = (Call){.of_row = definition->of_row, .stores = retain_stores(stores)};
    duckdb_scalar_function function = duckdb_create_scalar_function();
    duckdb_scalar_function_set_name(function, definition->name);
    duckdb_scalar_function_set_extra_info(function, blank, free_blank);
    duckdb_scalar_function_set_function(function, run_batch);
    duckdb_scalar_function_set_special_handling(function); /* or a NULL would give no hits, and no error */
    for (const char *letter = definition->takes; *letter; letter++) {
        duckdb_logical_type type = spelled_type(*letter);
        duckdb_scalar_function_add_parameter(function, type);
        duckdb_destroy_logical_type(&type);
    }
    duckdb_logical_type type = definition->ids ? hits_type(definition->ids) : spelled_type('s');
    duckdb_scalar_function_set_return_type(function, type);
    duckdb_destroy_logical_type(&type);
    bool added = duckdb_register_scalar_function(connection, function) == DuckDBSuccess;
    duckdb_destroy_scalar_function(&function);
    return added;
}

/* Whether hashdb.register came first. Its functions and these could not be mixed. */
static bool is_registered(duckdb_connection connection) {
    duckdb_prepared_statement statement;
    const char *query = "SELECT hashdb_internal_hits_BIGINT(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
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
