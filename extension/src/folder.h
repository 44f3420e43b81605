/* Reads the index folder that parts.py and manifest.py write. */
#ifndef HASHDB_FOLDER_H
#define HASHDB_FOLDER_H

#include "snapshot.h"

/* What is left to read of a manifest's outline. */
typedef struct {
    const char *folder, *next, *end;
} Outline;

/* Of a collection of the store at this real path. Gives the token of the commit that the folder is of. */
const char *open_manifest(Pool *pool, const char *store, const char *collection, Outline *outline);

/* Fills a new snapshot, which does not need the manifest's pool afterwards. */
void read_folder(Snapshot *snapshot, const char *token, Outline outline);

#endif
