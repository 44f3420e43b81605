#include "values.h"

#include <stdio.h>
#include <string.h>

#define MAX_FIELDS 8

static _Noreturn void fail_as_misused(void) { fail("this function is for the macro hashdb_nearest alone to call"); }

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

duckdb_vector field(List list, size_t number) { return duckdb_struct_vector_get_child(list.items, number); }

bool has_null(List list) {
    const uint64_t *valid = duckdb_vector_get_validity(list.items);
    for (size_t row = list.first; valid && row < list.first + list.count; row++)
        if (!(valid[row / 64] >> row % 64 & 1)) return true;
    return false;
}

const void *numbers_of(List list, size_t size, size_t count) {
    if (!count || list.count != count || has_null(list)) fail_as_misused();
    return value_at(list.items, list.first, size);
}

static duckdb_logical_type spelled_struct(const char **spelling) {
    duckdb_logical_type types[MAX_FIELDS];
    char texts[MAX_FIELDS][16];
    const char *names[MAX_FIELDS];
    size_t count = 0;
    do {
        int length = (int)strcspn(*spelling, " ");
        snprintf(texts[count], sizeof texts[count], "%.*s", length, *spelling);
        *spelling += length + 1;
        names[count] = texts[count];
        types[count++] = spelled_type(spelling);
    } while (*(*spelling)++ != '}');
    duckdb_logical_type type = duckdb_create_struct_type(types, names, count);
    while (count) duckdb_destroy_logical_type(types + --count);
    return type;
}

duckdb_logical_type spelled_type(const char **spelling) {
    static const char letters[] = "bifds";
    static const duckdb_type plain[] = {DUCKDB_TYPE_BOOLEAN, DUCKDB_TYPE_BIGINT, DUCKDB_TYPE_FLOAT, DUCKDB_TYPE_DOUBLE,
                                        DUCKDB_TYPE_VARCHAR};
    char first = *(*spelling)++;
    if (first == '{') return spelled_struct(spelling);
    if (first != '[') return duckdb_create_logical_type(plain[strchr(letters, first) - letters]);
    duckdb_logical_type item = spelled_type(spelling), list = duckdb_create_list_type(item);
    duckdb_destroy_logical_type(&item);
    ++*spelling;
    return list;
}
