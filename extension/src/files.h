/* What the file system says of a file. None of these opens it, which would cost DuckDB its lock. */
#ifndef HASHDB_FILES_H
#define HASHDB_FILES_H

#include <stdbool.h>
#include <stdint.h>

/* All zero unless it is a regular file. Times are in nanoseconds since 1970. */
typedef struct {
    int64_t device, inode, owner, size, written, changed;
} FileState;

FileState state_of_path(const char *path);
FileState state_of_descriptor(int descriptor);
bool same_file(FileState a, FileState b);

/* A descriptor by which this process already has the file open, or -1. */
int descriptor_of(const char *path);

/* -1 unless it is a folder. */
int64_t folder_owner(const char *path);

#endif
