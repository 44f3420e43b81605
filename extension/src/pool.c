#include "pool.h"

#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

#define ALIGNMENT 64

typedef struct {
    jmp_buf place;
    char *message;
} Attempt;

static _Thread_local Attempt *innermost;

bool attempt(void (*work)(void *), void *argument, char message[MESSAGE_SIZE]) {
    Attempt this = {.message = message}, *volatile outer = innermost;
    volatile bool done = false;
    innermost = &this;
    if (!setjmp(this.place)) work(argument), done = true;
    innermost = outer;
    return done;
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

void fail_to_read(const char *path) {
    if (errno == ENOENT) fail("the index folder is missing, or lacks a file: there is no %s. Please " CURE, path);
    fail("cannot read %s: %s. " WITHOUT_FOLDER, path, strerror(errno));
}

void require_sound(bool holds) {
    if (!holds) fail("the index folder is damaged. Please " CURE);
}

struct Allocation {
    struct Allocation *next;
};

struct File {
    struct File *next;
    ArrayFile arrays;
    /* If it is mapped. */
    void *mapping;
    const char *path;
    struct stat status;
};

void *allocate(Pool *pool, size_t count, size_t size) {
    size_t total;
    bool too_large = __builtin_mul_overflow(count, size, &total) || total > SIZE_MAX / 2;
    struct Allocation *new = too_large ? NULL : calloc(1, total + ALIGNMENT);
    if (!new) fail("out of memory");
    new->next = pool->allocations;
    pool->allocations = new;
    return (char *)new + ALIGNMENT - (uintptr_t)new % ALIGNMENT;
}

void *duplicate(Pool *pool, const void *items, size_t count, size_t size) {
    void *copy = allocate(pool, count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

char *terminated(Pool *pool, Text text) { return memcpy(NEW(pool, char, text.size + 1), text.bytes, text.size); }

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

static struct File *add_file(Pool *pool) {
    struct File *new = NEW(pool, struct File, 1);
    new->next = pool->files;
    return pool->files = new;
}

static ArrayFile *open_arrays(struct File *file, const void *bytes, size_t size) {
    if (!open_array_file(&file->arrays, bytes, size)) fail("out of memory");
    require_sound(is_sound(&file->arrays));
    return &file->arrays;
}

static int open_file(const char *path) { return open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK); }

ArrayFile *open_bytes(Pool *pool, const void *bytes, size_t size) { return open_arrays(add_file(pool), bytes, size); }

ArrayFile *map_file(Pool *pool, const char *path) {
    struct File *file = add_file(pool);
    file->path = formatted(pool, "%s", path);
    int descriptor = open_file(path);
    if (descriptor < 0) fail_to_read(path);
    size_t size = fstat(descriptor, &file->status) ? 0 : (size_t)file->status.st_size;
    void *bytes = size ? mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0) : NULL;
    close(descriptor);
    if (bytes == MAP_FAILED) fail_to_read(path);
#ifdef MADV_HUGEPAGE
    madvise(bytes, size, MADV_HUGEPAGE);
#endif
    return open_arrays(file, file->mapping = bytes, size);
}

ArrayFile *copy_file(Pool *pool, const char *path, size_t skipped) {
    struct stat status;
    if (stat(path, &status)) fail_to_read(path);
    char *bytes = NEW(pool, char, (size_t)status.st_size);
    int descriptor = open_file(path);
    if (descriptor < 0) fail_to_read(path);
    ssize_t size = pread(descriptor, bytes, (size_t)status.st_size, (off_t)skipped);
    close(descriptor);
    if (size < 0) fail_to_read(path);
    return open_bytes(pool, bytes, (size_t)size);
}

bool files_sound(const Pool *pool) {
    for (struct File *file = pool->files; file; file = file->next)
        if (!is_sound(&file->arrays)) return false;
    return true;
}

bool same_file(const struct stat *a, const struct stat *b) {
    return S_ISREG(a->st_mode) && a->st_ino == b->st_ino && a->st_dev == b->st_dev;
}

bool same_state(const struct stat *a, const struct stat *b) {
    return same_file(a, b) && a->st_size == b->st_size && !memcmp(&a->st_mtim, &b->st_mtim, sizeof a->st_mtim);
}

bool files_unchanged(const Pool *pool) {
    struct stat now;
    for (const struct File *file = pool->files; file; file = file->next)
        if (file->mapping && !stat(file->path, &now) && same_file(&now, &file->status) &&
            !same_state(&now, &file->status))
            return false;
    return true;
}

void free_pool(Pool *pool) {
    for (; pool->files; pool->files = pool->files->next) {
        close_array_file(&pool->files->arrays);
        if (pool->files->mapping) munmap(pool->files->mapping, (size_t)pool->files->status.st_size);
    }
    for (struct Allocation *first; (first = pool->allocations); free(first)) pool->allocations = first->next;
}
