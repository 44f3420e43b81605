/* Memory and files that are given back together, and the failure that ends the work they are for. */
#pragma once

#include <sys/stat.h>

#include "row_keys.h"

#define MESSAGE_SIZE 1024
/* How messages about the index folder end. */
#define WITHOUT_FOLDER "hashdb_search needs no folder"
#define CURE "close this database, and run `hashdb upgrade`. " WITHOUT_FOLDER

/* Runs `work`. False, with the reason in `message`, if that called `fail`. */
bool attempt(void (*work)(void *), void *argument, char message[MESSAGE_SIZE]);

/* Leaves the innermost `attempt` at once. So work keeps all it owns in a pool, and does not fail with a lock held. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* With the reason that `errno` has. */
_Noreturn void fail_to_read(const char *path);

/* Fails, as the index is damaged, unless this holds. */
void require_sound(bool holds);

/* Start it at zero, and end with `free_pool`. */
typedef struct {
    struct Allocation *allocations;
    struct File *files;
} Pool;

/* Zeroed, and aligned for vector loads. */
void *allocate(Pool *pool, size_t count, size_t size);
#define NEW(pool, type, count) ((type *)allocate(pool, count, sizeof(type)))

void *duplicate(Pool *pool, const void *items, size_t count, size_t size);
char *terminated(Pool *pool, Text text); /* with a zero after it */
char *formatted(Pool *pool, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Each fails unless it finds a sound table of arrays. A file that may be overwritten is copied, less its start. */
ArrayFile *open_bytes(Pool *pool, const void *bytes, size_t size);
ArrayFile *map_file(Pool *pool, const char *path);
ArrayFile *copy_file(Pool *pool, const char *path, size_t skipped);

/* Whether no damage has been met in any. */
bool files_sound(const Pool *pool);

/* hashdb only ever unlinks a part. If something else has written to one, reading it could end the process. */
bool files_unchanged(const Pool *pool);

void free_pool(Pool *pool);

/* The second also asks that it was not written in between. */
bool same_file(const struct stat *a, const struct stat *b);
bool same_state(const struct stat *a, const struct stat *b);
