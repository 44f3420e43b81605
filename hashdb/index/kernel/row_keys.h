/* A segment's arrivals and ids, as `Keys` in segment.py has them. */
#pragma once

#include "array_file.h"

/* Not ended by a zero. */
typedef struct {
    const char *bytes;
    size_t size;
} Text;

/* One of the two. */
typedef struct {
    int64_t number;
    Text text;
} Id;

/* A segment's rows, in order of arrival. */
typedef struct {
    ArrayFile *file;
    size_t rows;
    const uint32_t *arrivals, *id_order;
    const int64_t *ids;       /* NULL if they are strings, */
    const int64_t *id_starts; /* which these cut out of `id_text` */
    Text id_text;
} RowKeys;

/* Checks every length. Other contents may be anything: the hits are then wrong, but nothing else. */
bool read_row_keys(ArrayFile *file, RowKeys *keys);

Id id_of(const RowKeys *keys, size_t row);

/* These two give SIZE_MAX if there is no such row. */
size_t row_with_arrival(const RowKeys *keys, int64_t arrival);
size_t row_with_id(const RowKeys *keys, Id id);
