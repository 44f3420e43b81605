/* The values in DuckDB's vectors. Each reader fails at a NULL. */
#ifndef HASHDB_VALUES_H
#define HASHDB_VALUES_H

#include "duckdb_extension.h"
#include "snapshot.h"

DUCKDB_EXTENSION_EXTERN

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

/* Of a list of structs. */
duckdb_vector field(List list, size_t number);

bool has_null(List list);

/* A list's numbers, each of `size` bytes, if it has exactly `count`. */
const void *numbers_of(List list, size_t size, size_t count);

/* Reads one type from `spelling`, and moves past it. A letter is BOOLEAN, BIGINT (i), FLOAT, DOUBLE or VARCHAR (s).
 * [T] is a list, and {name T name T ...} a struct. */
duckdb_logical_type spelled_type(const char **spelling);

#endif
