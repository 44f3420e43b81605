/* Named arrays in one buffer, as array_file.py writes them. Nothing in the buffer is trusted. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Bytes under one checksum. Fewer make the first use of a row cheaper, and the table of checksums longer. */
#define PAGE 1024

/* A search goes on through damage, safely, so its caller must ask `is_sound` of every file before using the answer. */
typedef struct {
    const unsigned char *bytes;
    size_t pages, count;
    atomic_uchar *checked; /* [page]: it has matched its checksum */
    atomic_uchar *runs;    /* the same for each group or partition, if the file has those: see `count_runs` */
    atomic_bool damaged;   /* a page did not match, or an array was missing or of the wrong size */
} ArrayFile;

/* `bytes` must be aligned to 8. Checks the table, and that every array lies inside the buffer. False if memory ran out.
 * Always end with `close_array_file`. */
bool open_array_file(ArrayFile *file, const void *bytes, size_t size);
void close_array_file(ArrayFile *file);

uint32_t checksum_of(const void *page, size_t number);
bool check_page(ArrayFile *file, size_t page);

static inline bool is_set(atomic_uchar *flag) { return atomic_load_explicit(flag, memory_order_relaxed); }
static inline bool is_sound(ArrayFile *file) { return !file->damaged; }

/* Whether these bytes of one of the file's arrays are as they were written. Only their first use reads them. */
static inline bool intact(ArrayFile *file, const void *first, size_t size) {
    size_t start = (size_t)((const unsigned char *)first - file->bytes);
    for (size_t page = start / PAGE; page * PAGE < start + size; page++)
        if (!is_set(file->checked + page) && !check_page(file, page)) return false;
    return true;
}

#define INTACT(file, first, count) intact(file, first, (count) * sizeof *(first))

/* Makes room for `runs`, which spare a scan from asking about each page. False if memory ran out. */
bool count_runs(ArrayFile *file, size_t count);

/* How many items the array has. 0 if there is no such array. */
size_t array_length(const ArrayFile *file, const char *name, size_t item_size);

/* The array, if it has exactly rows x columns items. If not, NULL, and the file is damaged. The first checks it whole.
 * The second is for a large one, and leaves its reader to ask whether each piece is `intact`. */
const void *take_array(ArrayFile *file, const char *name, size_t item_size, size_t rows, size_t columns);
const void *take_unchecked(ArrayFile *file, const char *name, size_t item_size, size_t rows, size_t columns);
