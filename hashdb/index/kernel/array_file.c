#include "array_file.h"

#include <stdlib.h>
#include <string.h>

#define MAGIC "hashdbi\x03"
#define ALIGNMENT 64

typedef struct {
    char name[24];
    uint64_t offset, size;
    char type[8];
} Entry;

#define MIXED(i) (((i) + 1) * 0x9E3779B1u)
#define KEY(i) ((MIXED(i) ^ MIXED(i) >> 15) * 0x85EBCA6Bu | 1)
#define KEYS_4(i) KEY(i), KEY(i + 1), KEY(i + 2), KEY(i + 3)
#define KEYS_16(i) KEYS_4(i), KEYS_4(i + 4), KEYS_4(i + 8), KEYS_4(i + 12)
#define KEYS_64(i) KEYS_16(i), KEYS_16(i + 16), KEYS_16(i + 32), KEYS_16(i + 48)
static const uint32_t KEYS[PAGE / 4] = {KEYS_64(0), KEYS_64(64), KEYS_64(128), KEYS_64(192)};

uint32_t checksum_of(const void *page, size_t number) {
    uint64_t sum = number + 1;
    for (size_t i = 0; i < PAGE / 4; i++) {
        uint32_t word;
        memcpy(&word, (const char *)page + 4 * i, 4);
        sum += (uint64_t)word * KEYS[i];
    }
    return (uint32_t)(sum * 0x9E3779B97F4A7C15u >> 32);
}

bool check_page(ArrayFile *file, size_t page) {
    const uint32_t *checksums = (const uint32_t *)(file->bytes + file->pages * PAGE);
    if (checksum_of(file->bytes + page * PAGE, page) != checksums[page]) return !(file->damaged = true);
    atomic_store_explicit(file->checked + page, 1, memory_order_relaxed);
    return true;
}

/* The last 8 bytes of the pages count the entries, which lie just before them. */
static const Entry *table_end(const ArrayFile *file) { return (const Entry *)(file->bytes + file->pages * PAGE - 8); }

static bool read_table(ArrayFile *file, size_t size) {
    size_t body = file->pages * PAGE;
    if ((uintptr_t)file->bytes % 8 || !body || size % (PAGE + 4) || memcmp(file->bytes, MAGIC, 8)) return false;
    const Entry *end = table_end(file);
    uint64_t count = *(const uint64_t *)end;
    if (count > (body - 8) / sizeof *end || !intact(file, end - count, count * sizeof *end + 8)) return false;
    for (const Entry *entry = end - count; entry < end; entry++)
        if (entry->offset % ALIGNMENT || entry->offset > body || entry->size > body - entry->offset) return false;
    file->count = count;
    return true;
}

bool open_array_file(ArrayFile *file, const void *bytes, size_t size) {
    *file = (ArrayFile){.bytes = bytes, .pages = size / (PAGE + 4)};
    file->checked = calloc(file->pages + 1, 1);
    file->damaged = !file->checked || !read_table(file, size);
    return file->checked;
}

void close_array_file(ArrayFile *file) {
    free(file->checked);
    free(file->runs);
}

bool count_runs(ArrayFile *file, size_t count) { return file->runs || (file->runs = calloc(count + 1, 1)); }

static const Entry *find(const ArrayFile *file, const char *name) {
    for (size_t back = file->count; back; back--)
        if (!strncmp((table_end(file) - back)->name, name, sizeof(Entry){0}.name)) return table_end(file) - back;
    return NULL;
}

size_t array_length(const ArrayFile *file, const char *name, size_t item_size) {
    const Entry *entry = find(file, name);
    return entry ? entry->size / item_size : 0;
}

const void *take_unchecked(ArrayFile *file, const char *name, size_t item_size, size_t rows, size_t columns) {
    const Entry *entry = find(file, name);
    size_t size;
    if (entry && !__builtin_mul_overflow(rows, columns, &size) && !__builtin_mul_overflow(size, item_size, &size) &&
        entry->size == size)
        return file->bytes + entry->offset;
    file->damaged = true;
    return NULL;
}

const void *take_array(ArrayFile *file, const char *name, size_t item_size, size_t rows, size_t columns) {
    const void *array = take_unchecked(file, name, item_size, rows, columns);
    return array && intact(file, array, item_size * rows * columns) ? array : NULL;
}
