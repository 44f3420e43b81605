/* Memory and mapped files that are given back together, and the failure that ends the work they are for. */
#ifndef HASHDB_POOL_H
#define HASHDB_POOL_H

#include "array_file.h"

#define MESSAGE_SIZE 1024

/* Runs `work`. False, with the reason in `message`, if that called `fail`. */
bool attempt(void (*work)(void *), void *argument, char message[MESSAGE_SIZE]);

/* Leaves the innermost `attempt` at once. So work keeps all it owns in a pool, and does not fail with a lock held. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Start it at zero, and end with `free_pool`. */
typedef struct {
    struct Allocation *allocations;
    struct Mapping *mappings;
} Pool;

/* Zeroed, and aligned for vector loads. */
void *allocate(Pool *pool, size_t count, size_t size);
#define NEW(pool, type, count) ((type *)allocate(pool, count, sizeof(type)))

void *duplicate(Pool *pool, const void *items, size_t count, size_t size);
char *formatted(Pool *pool, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Fails unless it is a regular file with a sound header. */
ArrayFile map_file(Pool *pool, const char *path);

/* hashdb only ever unlinks a part. If something else has written to one, reading it could end the process. */
bool files_unchanged(const Pool *pool);

void free_pool(Pool *pool);

#endif
