#include "pool.h"

#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "files.h"

#define ALIGNMENT 64

typedef struct {
    jmp_buf place;
    char *message;
} Attempt;

static _Thread_local Attempt *innermost;

bool attempt(void (*work)(void *), void *argument, char message[MESSAGE_SIZE]) {
    Attempt this = {.message = message}, *volatile outer = innermost;
    if (setjmp(this.place)) {
        innermost = outer;
        return false;
    }
    innermost = &this;
    work(argument);
    innermost = outer;
    return true;
}

void fail(const char *format, ...) {
    char *message = innermost->message;
    va_list values;
    va_start(values, format);
    if (vsnprintf(message, MESSAGE_SIZE, format, values) >= MESSAGE_SIZE) {
        size_t end = MESSAGE_SIZE - 2;
        while ((message[end] & 0xC0) == 0x80) end--; /* or half a character would be left */
        message[end] = 0;
    }
    va_end(values);
    longjmp(innermost->place, 1);
}

struct Allocation {
    struct Allocation *next;
};

struct Mapping {
    struct Mapping *next;
    const char *path;
    void *bytes;
    FileState state;
};

void *allocate(Pool *pool, size_t count, size_t size) {
    size_t total;
    bool too_large = __builtin_mul_overflow(count, size, &total) || total > SIZE_MAX / 2;
    struct Allocation *new = too_large ? NULL : calloc(1, total + ALIGNMENT);
    if (!new) fail("out of memory");
    new->next = pool->allocations;
    pool->allocations = new;
    return (char *)new + ALIGNMENT - (uintptr_t) new % ALIGNMENT;
}

void *duplicate(Pool *pool, const void *items, size_t count, size_t size) {
    void *copy = allocate(pool, count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

char *formatted(Pool *pool, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int length = vsnprintf(NULL, 0, format, values);
    va_end(values);
    if (length < 0) fail("a name is too long");
    char *text = NEW(pool, char, (size_t)length + 1);
    va_start(values, format);
    vsnprintf(text, (size_t)length + 1, format, values);
    va_end(values);
    return text;
}

ArrayFile map_file(Pool *pool, const char *path) {
    struct Mapping *new = NEW(pool, struct Mapping, 1);
    *new = (struct Mapping){pool->mappings, formatted(pool, "%s", path), MAP_FAILED, {0}};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor >= 0) {
        new->state = state_of_descriptor(descriptor);
        if (new->state.size) new->bytes = mmap(NULL, (size_t) new->state.size, PROT_READ, MAP_SHARED, descriptor, 0);
        close(descriptor);
    }
    if (new->bytes == MAP_FAILED) fail("cannot read %s", path);
    pool->mappings = new;
#ifdef MADV_HUGEPAGE
    madvise(new->bytes, (size_t) new->state.size, MADV_HUGEPAGE);
#endif
    ArrayFile file = open_array_file(new->bytes, (size_t) new->state.size);
    if (!file.sound) fail("%s is damaged", path);
    return file;
}

bool files_unchanged(const Pool *pool) {
    for (const struct Mapping *file = pool->mappings; file; file = file->next) {
        FileState now = state_of_path(file->path);
        if (same_file(now, file->state) && (now.size != file->state.size || now.written != file->state.written))
            return false;
    }
    return true;
}

void free_pool(Pool *pool) {
    for (; pool->mappings; pool->mappings = pool->mappings->next)
        munmap(pool->mappings->bytes, (size_t)pool->mappings->state.size);
    for (struct Allocation *first; (first = pool->allocations); free(first)) pool->allocations = first->next;
}
