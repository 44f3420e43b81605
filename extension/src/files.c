#include "files.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + time.tv_nsec);
}

static FileState state_of(const struct stat *status) {
    if (!S_ISREG(status->st_mode)) return (FileState){0};
    return (FileState){(int64_t)status->st_dev, (int64_t)status->st_ino,      status->st_uid,
                       status->st_size,         nanoseconds(status->st_mtim), nanoseconds(status->st_ctim)};
}

FileState state_of_path(const char *path) {
    struct stat status;
    return stat(path, &status) ? (FileState){0} : state_of(&status);
}

FileState state_of_descriptor(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) ? (FileState){0} : state_of(&status);
}

bool same_file(FileState a, FileState b) { return a.inode && a.inode == b.inode && a.device == b.device; }

int descriptor_of(const char *path) {
    FileState wanted = state_of_path(path);
    DIR *descriptors = opendir("/dev/fd");
    int found = -1;
    for (struct dirent *entry; descriptors && found < 0 && (entry = readdir(descriptors));)
        if (entry->d_name[0] != '.' && same_file(wanted, state_of_descriptor(atoi(entry->d_name))))
            found = atoi(entry->d_name);
    if (descriptors) closedir(descriptors);
    return found;
}

int64_t folder_owner(const char *path) {
    struct stat status;
    return stat(path, &status) || !S_ISDIR(status.st_mode) ? -1 : (int64_t)status.st_uid;
}
