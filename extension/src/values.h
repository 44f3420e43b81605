/* The values in DuckDB's vectors. Each reader fails at a NULL. */
#ifndef HASHDB_VALUES_H
#define HASHDB_VALUES_H

#include "duckdb_extension.h"
#include "pool.h"
#include "search.h"

DUCKDB_EXTENSION_EXTERN

_Noreturn void fail_as_misused(void);

bool is_null(duckdb_vector vector, size_t row);
bool flag_at(duckdb_vector vector, size_t row);
int64_t integer_at(duckdb_vector vector, size_t row);
double double_at(duckdb_vector vector, size_t row);
Text text_at(duckdb_vector vector, size_t row);
char *string_at(Pool *pool, duckdb_vector vector, size_t row);

/* Rows of a vector, from `first`. */
typedef struct {
    duckdb_vector items;
    size_t first, count;
} List;

/* A NULL list is empty, as list() of no rows is. */
List list_at(duckdb_vector vector, size_t row);
bool has_null(List list);

#endif
