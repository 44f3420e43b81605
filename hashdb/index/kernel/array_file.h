/* Named arrays in one buffer, as array_file.py writes them. Nothing in the buffer is trusted. */
#ifndef HASHDB_ARRAY_FILE_H
#define HASHDB_ARRAY_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const unsigned char *bytes;
    size_t size, count;
    bool sound; /* false once anything asked of it was missing or of the wrong size */
} ArrayFile;

/* `bytes` must be aligned to 8. Checks the header's checksum, and that every array lies inside the buffer. */
ArrayFile open_array_file(const void *bytes, size_t size);

/* zlib's CRC-32. */
uint32_t checksum_of(const void *bytes, size_t size);

/* Whether the array of this name, or with NULL every array, matches its checksum. */
bool verify_arrays(const ArrayFile *file, const char *name);

/* How many items the array has. 0 if there is no such array. */
size_t array_length(const ArrayFile *file, const char *name, size_t item_size);

/* The array, if it has exactly rows x columns items. If not, NULL, and the file is no longer sound. */
const void *take_array(ArrayFile *file, const char *name, size_t item_size, size_t rows, size_t columns);

#endif
