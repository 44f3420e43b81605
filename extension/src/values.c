#include "values.h"

#include <string.h>

void fail_as_misused(void) { fail("this function is for the macro hashdb_nearest alone to call"); }

bool is_null(duckdb_vector vector, size_t row) {
    const uint64_t *valid = duckdb_vector_get_validity(vector);
    return valid && !(valid[row / 64] >> row % 64 & 1);
}

static const void *value_at(duckdb_vector vector, size_t row, size_t size) {
    if (is_null(vector, row)) fail_as_misused();
    return (const char *)duckdb_vector_get_data(vector) + row * size;
}

bool flag_at(duckdb_vector vector, size_t row) { return *(const bool *)value_at(vector, row, sizeof(bool)); }
int64_t integer_at(duckdb_vector vector, size_t row) { return *(const int64_t *)value_at(vector, row, 8); }
double double_at(duckdb_vector vector, size_t row) { return *(const double *)value_at(vector, row, 8); }

Text text_at(duckdb_vector vector, size_t row) {
    duckdb_string_t *string = (duckdb_string_t *)value_at(vector, row, sizeof *string);
    return (Text){duckdb_string_t_data(string), duckdb_string_t_length(*string)};
}

char *string_at(Pool *pool, duckdb_vector vector, size_t row) {
    Text text = text_at(vector, row);
    return memcpy(NEW(pool, char, text.size + 1), text.bytes, text.size);
}

List list_at(duckdb_vector vector, size_t row) {
    List list = {.items = duckdb_list_vector_get_child(vector)};
    if (is_null(vector, row)) return list;
    const duckdb_list_entry *entry = value_at(vector, row, sizeof *entry);
    return (List){list.items, entry->offset, entry->length};
}

bool has_null(List list) {
    const uint64_t *valid = duckdb_vector_get_validity(list.items);
    for (size_t row = list.first; valid && row < list.first + list.count; row++)
        if (!(valid[row / 64] >> row % 64 & 1)) return true;
    return false;
}
