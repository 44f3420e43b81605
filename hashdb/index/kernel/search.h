/* A search of an index's segments, from their files to the hits. Nothing in this folder knows about Python. */
#ifndef HASHDB_SEARCH_H
#define HASHDB_SEARCH_H

#include "array_file.h"
#include "scan.h"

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

/* Both check every length. Other contents may be anything: the hits are then wrong, but nothing else. */
bool read_row_keys(ArrayFile *file, RowKeys *keys);
bool read_code_blocks(ArrayFile *file, CodeBlocks *blocks);

typedef struct {
    const int16_t *weights; /* [query][bit], and `bases`, as `weigh` gives them */
    const int64_t *bases;
    size_t queries, bits, k;
    int32_t radius;
    size_t part, parts; /* each segment is searched in this one of so many shares */
} CodeSearch;

/* By query, then distance, then arrival. Start it at zero, and end with `free_hits`. */
typedef struct {
    int64_t *queries, *arrivals;
    int32_t *distances;
    size_t count, room, blocks_read;
} Hits;

/* The segments must have codes of `bits` bits. Queries are numbered from `first_query`. False if memory ran out. */
bool nearest_codes(const CodeBlocks *segments, size_t count, const CodeSearch *search, int64_t first_query,
                   const Path *path, Hits *hits);
void free_hits(Hits *hits);

Id id_of(const RowKeys *keys, size_t row);

/* These two give SIZE_MAX if there is no such row. */
size_t row_with_arrival(const RowKeys *keys, int64_t arrival);
size_t row_with_id(const RowKeys *keys, Id id);

#endif
