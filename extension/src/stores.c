#include "stores.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "files.h"

/* Snapshots of each store. More let a long statement outlast more writes, and keep more memory and old parts. */
#define KEPT 4
/* So many statements can be starting at once. */
#define TICKETS 256
/* A commit is in the file before other transactions see it. This allows for the gap, in microseconds. */
#define QUIET 1000000

/* It differs after any write. */
typedef struct {
    FileState file, log;
} Stamp;

typedef struct {
    int descriptor;
    char log[PATH_MAX + 4], token[TOKEN_SIZE];
    Stamp stamp;
} Noted;

typedef struct {
    int64_t ticket;
    char commit[TOKEN_SIZE]; /* a prepared statement may use its ticket again, for a later one */
    Base base;
} Agreement;

typedef struct Entry {
    Store store;
    struct Entry *next;
    pthread_mutex_t lock; /* of the rest */
    Snapshot *kept[KEPT]; /* the last used first, and then NULLs */
    Noted noted;
    int64_t last_ticket;
    Agreement agreements[TICKETS];
    char names[];
} Entry;

struct Stores {
    atomic_size_t users;
    pthread_mutex_t lock;
    Entry *newest;
};

Stores *new_stores(void) {
    Stores *new = calloc(1, sizeof *new);
    return new && !pthread_mutex_init(&new->lock, NULL) ? retain_stores(new) : NULL;
}

Stores *retain_stores(Stores *stores) {
    stores->users++;
    return stores;
}

void release_stores(void *given) {
    Stores *stores = given;
    if (--stores->users) return;
    for (Entry *entry; (entry = stores->newest); free(entry)) {
        stores->newest = entry->next;
        for (size_t i = 0; i < KEPT; i++) release(entry->kept[i]);
        pthread_mutex_destroy(&entry->lock);
    }
    pthread_mutex_destroy(&stores->lock);
    free(stores);
}

static Entry *added(Stores *stores, const char *database, const char *schema, bool external_access) {
    Entry *new = calloc(1, sizeof *new + strlen(database) + strlen(schema) + 2);
    if (!new) return NULL;
    int64_t number = stores->newest ? stores->newest->store.number + 1 : 0;
    char *second = new->names + strlen(database) + 1;
    new->store = (Store){number, strcpy(new->names, database), strcpy(second, schema), external_access};
    pthread_mutex_init(&new->lock, NULL);
    new->next = stores->newest;
    return stores->newest = new;
}

Store *store_named(Stores *stores, const char *database, const char *schema, bool external_access) {
    pthread_mutex_lock(&stores->lock);
    Entry *entry = stores->newest;
    while (entry && (strcmp(entry->store.database, database) || strcmp(entry->store.schema, schema) ||
                     entry->store.external_access != external_access))
        entry = entry->next;
    if (!entry) entry = added(stores, database, schema, external_access);
    pthread_mutex_unlock(&stores->lock);
    if (!entry) fail("out of memory");
    return &entry->store;
}

Store *store_numbered(Stores *stores, int64_t number) {
    pthread_mutex_lock(&stores->lock);
    Entry *entry = stores->newest;
    while (entry && entry->store.number != number) entry = entry->next;
    pthread_mutex_unlock(&stores->lock);
    if (!entry) fail("this function is for the macro hashdb_nearest alone to call");
    return &entry->store;
}

/* With the entry locked. Gives the snapshot that was in that place. */
static Snapshot *put_first(Entry *entry, size_t place, Snapshot *snapshot) {
    Snapshot *replaced = entry->kept[place];
    memmove(entry->kept + 1, entry->kept, place * sizeof *entry->kept);
    entry->kept[0] = snapshot;
    return replaced;
}

static bool is_usable(const Snapshot *snapshot) {
    return !snapshot || (files_unchanged(&snapshot->pool) && is_usable(snapshot->base));
}

Snapshot *snapshot_at(Store *store, Text token) {
    Entry *entry = (Entry *)store;
    Snapshot *found = NULL;
    pthread_mutex_lock(&entry->lock);
    for (size_t i = 0; !found && i < KEPT && entry->kept[i]; i++)
        if (!compare_texts(text_of(entry->kept[i]->token), token)) found = retain(put_first(entry, i, entry->kept[i]));
    pthread_mutex_unlock(&entry->lock);
    if (is_usable(found)) return found;
    release(found);
    return NULL;
}

void keep(Store *store, Snapshot *snapshot) {
    Entry *entry = (Entry *)store;
    pthread_mutex_lock(&entry->lock);
    Snapshot *dropped = put_first(entry, KEPT - 1, retain(snapshot));
    pthread_mutex_unlock(&entry->lock);
    release(dropped);
}

int64_t new_ticket(Store *store) {
    Entry *entry = (Entry *)store;
    pthread_mutex_lock(&entry->lock);
    int64_t ticket = ++entry->last_ticket;
    pthread_mutex_unlock(&entry->lock);
    return ticket;
}

bool agreed_base(Store *store, int64_t ticket, Text commit, const Base *proposed, Base *agreed) {
    Entry *entry = (Entry *)store;
    Agreement *own = entry->agreements + (uint64_t)ticket % TICKETS;
    pthread_mutex_lock(&entry->lock);
    bool found = own->ticket == ticket && !compare_texts(text_of(own->commit), commit);
    if (!found && proposed && own->ticket <= ticket && ticket <= entry->last_ticket && commit.size < TOKEN_SIZE) {
        *own = (Agreement){.ticket = ticket, .base = *proposed};
        memcpy(own->commit, commit.bytes, commit.size);
        found = true;
    }
    if (found) *agreed = own->base;
    pthread_mutex_unlock(&entry->lock);
    return found;
}

static Stamp stamp_of(const Noted *noted) {
    return (Stamp){state_of_descriptor(noted->descriptor), state_of_path(noted->log)};
}

/* If so, the transaction sees every commit that is in the file. */
static bool was_quiet(Stamp stamp, int64_t began) {
    return stamp.file.changed / 1000 + QUIET < began && stamp.log.changed / 1000 + QUIET < began;
}

void note_commit(Store *store, Text token, int descriptor, const char *path, int64_t began) {
    Noted noted = {.descriptor = descriptor};
    snprintf(noted.log, sizeof noted.log, "%s.wal", path);
    noted.stamp = stamp_of(&noted);
    if (!was_quiet(noted.stamp, began) || token.size >= sizeof noted.token) return;
    memcpy(noted.token, token.bytes, token.size);
    Entry *entry = (Entry *)store;
    pthread_mutex_lock(&entry->lock);
    entry->noted = noted;
    pthread_mutex_unlock(&entry->lock);
}

void forget_commit(Store *store) {
    Entry *entry = (Entry *)store;
    pthread_mutex_lock(&entry->lock);
    entry->noted.token[0] = 0;
    pthread_mutex_unlock(&entry->lock);
}

Snapshot *expected_snapshot(Store *store, int64_t began) {
    Entry *entry = (Entry *)store;
    pthread_mutex_lock(&entry->lock);
    const Noted noted = entry->noted;
    pthread_mutex_unlock(&entry->lock);
    if (!noted.token[0]) return NULL;
    const Stamp now = stamp_of(&noted);
    bool unchanged = !memcmp(&now, &noted.stamp, sizeof now) && was_quiet(now, began);
    return unchanged ? snapshot_at(store, text_of(noted.token)) : NULL;
}
