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

/* A bit at a time, since it is used on small arrays alone. */
uint32_t checksum_of(const void *bytes, size_t size) {
    uint32_t sum = UINT32_MAX;
    for (const unsigned char *from = bytes; size--; from++) {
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
        header->checksum != checksum_of((const unsigned char *)bytes + offsetof(Header, count),
                                        sizeof *header - offsetof(Header, count) + header->count * sizeof(Entry)))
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

bool verify_arrays(const ArrayFile *file, const char *name) {
    for (size_t i = 0; i < file->count; i++) {
        const Entry *entry = ((const Header *)file->bytes)->table + i;
        bool wanted = !name || !strncmp(entry->name, name, sizeof entry->name);
        if (wanted && checksum_of(file->bytes + entry->offset, entry->size) != entry->checksum) return false;
    }
    return file->sound;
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
