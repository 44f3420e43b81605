#include "array_file.h"

#include <string.h>

#define MAGIC "hashdbi\x02"
#define ALIGNMENT 64

typedef struct {
    char name[24];
    uint64_t offset, size;
    uint32_t checksum;
    char type[4];
} Entry;

typedef struct {
    char magic[8];
    uint32_t checksum, count;
    uint64_t size;
    Entry table[];
} Header;

/* zlib's CRC-32, a bit at a time: a table is under a kilobyte. */
static uint32_t crc32(const unsigned char *from, const unsigned char *to) {
    uint32_t sum = UINT32_MAX;
    for (; from < to; from++) {
        sum ^= *from;
        for (int bit = 0; bit < 8; bit++) sum = sum >> 1 ^ (sum & 1 ? 0xEDB88320 : 0);
    }
    return ~sum;
}

ArrayFile open_array_file(const void *bytes, size_t size) {
    const ArrayFile damaged = {0};
    const Header *header = bytes;
    if ((uintptr_t)bytes % 8 || size < sizeof *header || memcmp(header->magic, MAGIC, 8) || header->size != size ||
        header->count > (size - sizeof *header) / sizeof(Entry) ||
        header->checksum != crc32((const unsigned char *)bytes + offsetof(Header, count),
                                  (const unsigned char *)(header->table + header->count)))
        return damaged;
    for (const Entry *entry = header->table; entry < header->table + header->count; entry++)
        if (entry->offset % ALIGNMENT || entry->offset > size || entry->size > size - entry->offset) return damaged;
    return (ArrayFile){bytes, size, header->count, true};
}

static const Entry *find(const ArrayFile *file, const char *name) {
    for (size_t i = 0; i < file->count; i++) {
        const Entry *entry = ((const Header *)file->bytes)->table + i;
        if (!strncmp(entry->name, name, sizeof entry->name)) return entry;
    }
    return NULL;
}

size_t array_length(const ArrayFile *file, const char *name, size_t item_size) {
    const Entry *entry = find(file, name);
    return entry ? entry->size / item_size : 0;
}

const void *take_array(ArrayFile *file, const char *name, size_t item_size, size_t rows, size_t columns) {
    const Entry *entry = find(file, name);
    size_t size;
    if (entry && !__builtin_mul_overflow(rows, columns, &size) && !__builtin_mul_overflow(size, item_size, &size) &&
        entry->size == size)
        return file->bytes + entry->offset;
    file->sound = false;
    return NULL;
}
