/* From the commit that a statement sees to its snapshot.
 *
 * An extension cannot read the database by itself: a connection of its own would see another state than the statement,
 * and would keep the file open for good. So it gives the macro a query, which passes it the newest commit's token. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include "calls.h"

/* The store's format, which the macro passes. */
#define FORMAT 3
/* Snapshots of each store. More let a long transaction outlast more writes, and keep more memory and old parts. */
#define KEPT 4
/* A statement waits for a writer in so many pauses, each of so many microseconds. Nothing can interrupt it. */
#define PAUSES 15000
#define PAUSE 2000

/* Where a store's last statement found it. Looking that up again would add a fifth to a statement's time. */
typedef struct {
    char path[PATH_MAX]; /* empty if it is not known */
    int descriptor;      /* DuckDB's own */
    struct stat status;
} Place;

/* A collection under one name. */
typedef struct Store {
    struct Store *next;
    Place place;
    Snapshot *kept[KEPT]; /* the last used first, and then NULLs */
    char name[];          /* as a statement spells it */
} Store;

struct Stores {
    atomic_size_t users;
    Store *newest;
};

/* Of every `newest`, `place` and `kept`. It is held only to copy them. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

Stores *new_stores(void) {
    Stores *new = calloc(1, sizeof *new);
    return new ? retain_stores(new) : NULL;
}

Stores *retain_stores(Stores *stores) {
    stores->users++;
    return stores;
}

void release_stores(Stores *stores) {
    if (--stores->users) return;
    for (Store *store; (store = stores->newest); free(store)) {
        stores->newest = store->next;
        for (size_t i = 0; i < KEPT; i++) release(store->kept[i]);
    }
    free(stores);
}

static Store *store_named(Stores *stores, const char *name) {
    pthread_mutex_lock(&lock);
    Store *store = stores->newest;
    while (store && strcmp(store->name, name)) store = store->next;
    if (!store && (store = calloc(1, sizeof *store + strlen(name) + 1))) {
        store->next = stores->newest;
        strcpy(store->name, name);
        stores->newest = store;
    }
    pthread_mutex_unlock(&lock);
    if (!store) fail("out of memory");
    return store;
}

/* Puts it first among those kept. */
static void keep(Store *store, Snapshot *snapshot) {
    snapshot->users++;
    pthread_mutex_lock(&lock);
    size_t place = 0;
    while (place < KEPT - 1 && store->kept[place] != snapshot) place++;
    Snapshot *dropped = store->kept[place];
    memmove(store->kept + 1, store->kept, place * sizeof *store->kept);
    store->kept[0] = snapshot;
    pthread_mutex_unlock(&lock);
    release(dropped);
}

/* The last used with this manifest and token, or with any where NULL is given. The caller releases it. */
static Snapshot *kept_snapshot(Store *store, const char *manifest, const char *token) {
    Snapshot *found = NULL;
    pthread_mutex_lock(&lock);
    for (Snapshot **at = store->kept; !found && at < store->kept + KEPT && *at; at++)
        if ((!manifest || !strcmp((*at)->manifest_name, manifest)) && (!token || !strcmp((*at)->token, token)))
            (found = *at)->users++;
    pthread_mutex_unlock(&lock);
    if (found && files_sound(&found->manifest->pool) && files_unchanged(&found->manifest->pool)) return found;
    release(found);
    return NULL;
}

static Snapshot *hold(Call *call, Snapshot *snapshot) {
    release(call->snapshot);
    return call->snapshot = snapshot;
}

/* Neither this nor the next opens the file, which would cost DuckDB its lock. */
static bool is_open_as(const char *path, int descriptor) {
    struct stat named, opened;
    return !stat(path, &named) && !fstat(descriptor, &opened) && same_file(&named, &opened);
}

/* One of this process's, or -1. */
static int descriptor_of(const char *path) {
    DIR *descriptors = opendir("/dev/fd");
    int found = -1;
    for (struct dirent *entry; descriptors && found < 0 && (entry = readdir(descriptors));)
        if (entry->d_name[0] != '.' && is_open_as(path, atoi(entry->d_name))) found = atoi(entry->d_name);
    if (descriptors) closedir(descriptors);
    return found;
}

/* Whether another has an exclusive `flock` on it. */
static bool is_locked(const char *folder) {
    int descriptor = open(folder, O_RDONLY | O_CLOEXEC | O_DIRECTORY);
    if (descriptor < 0) return false;
    bool locked = flock(descriptor, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
    flock(descriptor, LOCK_UN); /* closing is not enough if a child has just got a copy */
    close(descriptor);
    return locked;
}

static const char *quoted(Pool *pool, const char *text, char quote) {
    char *start = NEW(pool, char, 2 * strlen(text) + 3), *end = start;
    for (*end++ = quote; *text; *end++ = *text++)
        if (*text == quote) *end++ = quote;
    *end = quote;
    return start;
}

void plan_query(Call *call) {
    Pool *pool = &call->scratch;
    const char *database = string_argument(call, 0);
    const char *schema = string_argument(call, 1);
    if (READ(int64_t, argument(call, 3)) != FORMAT)
        fail("the store is not in format %d, which this extension reads. If it is older, " CURE, FORMAT);
    if (!READ(bool, argument(call, 2)))
        fail("enable_external_access is off, so the index folder is not read. " WITHOUT_FOLDER);
    const char *name = formatted(pool, "%s.%s", quoted(pool, database, '"'), quoted(pool, schema, '"'));

    Store *store = store_named(call->stores, name);
    int64_t earliest = INT64_MAX; /* no commit before those kept can be answered, so none is read */
    pthread_mutex_lock(&lock);
    const Place place = store->place;
    for (size_t i = 0; i < KEPT && store->kept[i]; i++)
        if (store->kept[i]->change < earliest) earliest = store->kept[i]->change;
    pthread_mutex_unlock(&lock);

    const char *path = quoted(pool, place.path, '\'');
    struct stat now;
    if (!is_open_as(place.path, place.descriptor) || stat(place.path, &now) || !same_state(&now, &place.status)) {
        const char *lookup = "SELECT min(d.path) FROM duckdb_databases() d WHERE d.database_name";
        path = formatted(pool, "(%s = %s COLLATE C)", lookup, quoted(pool, database, '\''));
        earliest = INT64_MIN;
    }
    const char *query = formatted(pool,
                                  "SELECT hashdb_internal_state(%s, %s, %s, arg_max(token, change)::VARCHAR,"
                                  " max(change)) AS hashdb_state FROM %s.hashdb_commits WHERE change >= %" PRId64,
                                  quoted(pool, name, '\''), quoted(pool, schema, '\''), path, name, earliest);
    duckdb_vector_assign_string_element(call->output, call->row, query);
}

typedef struct {
    Call *call;
    Store *store;
    const char *token;
    int64_t change;
    Place place;
    const char *folder;
    bool overtaken; /* the folder is of a later commit, so waiting would not help */
} Opening;

/* The statement says where its database is, and any statement can say anything. So the path counts only if the process
 * already has that file open, and the folder only if the statement knows the random token that it is of. */
static void find_folder(Opening *this) {
    Call *call = this->call;
    const char *path = is_null(argument(call, 2)) ? "" : string_argument(call, 2);
    if (!is_open_as(path, this->place.descriptor)) this->place.descriptor = descriptor_of(path);
    if (this->place.descriptor < 0 || !realpath(path, this->place.path) || stat(path, &this->place.status))
        fail("this database is not in a file on this machine, so it has no index folder. " WITHOUT_FOLDER);
    this->folder = index_folder(&call->scratch, this->place.path, string_argument(call, 1));
}

static void read_folder(void *argument) {
    Opening *this = argument;
    find_folder(this);
    Snapshot *new = hold(this->call, new_snapshot()), *kept;
    read_tail(new, this->folder);
    if ((this->overtaken = new->change > this->change))
        fail(
            "the index folder is of a later commit than this statement sees. End the transaction, and repeat the "
            "statement. If that does not help, " CURE);
    if (strcmp(new->token, this->token)) fail("the index folder is out of date, or another store's. Please " CURE);
    if ((kept = kept_snapshot(this->store, new->manifest_name, new->token))) {
        hold(this->call, kept);
        return;
    }
    if ((kept = kept_snapshot(this->store, new->manifest_name, NULL))) (new->manifest = kept->manifest)->users++;
    release(kept);
    read_parts(new, this->folder);
}

/* A writer has the folder locked from before its commit until it has published, and overwrites the tail meanwhile. */
static bool find_snapshot(Opening *this, char reason[MESSAGE_SIZE]) {
    for (int pauses = 0, idle = 0; idle < 2; pauses++) {
        if (attempt(read_folder, this, reason) || hold(this->call, kept_snapshot(this->store, NULL, this->token)))
            return true;
        if (this->overtaken || !this->folder) break;
        if (pauses == PAUSES) fail("a writer is still updating the index folder. Repeat the statement");
        idle = is_locked(this->folder) ? 0 : idle + 1; /* one more try, since a writer may just have finished */
        usleep(idle ? 0 : PAUSE);
    }
    return false;
}

/* A state is a commit's token, a space, and a store's name. */
void open_state(Call *call) {
    Store *store = store_named(call->stores, string_argument(call, 0));
    Opening opening = {.call = call, .store = store, .token = "", .change = INT64_MIN};
    if (!is_null(argument(call, 3))) { /* as it is for a commit before all those kept */
        opening.token = string_argument(call, 3);
        opening.change = READ(int64_t, argument(call, 4));
    }
    pthread_mutex_lock(&lock);
    opening.place.descriptor = store->place.descriptor;
    pthread_mutex_unlock(&lock);

    char reason[MESSAGE_SIZE];
    bool found = find_snapshot(&opening, reason);
    if (found) keep(store, call->snapshot);
    pthread_mutex_lock(&lock);
    store->place = found ? opening.place : (Place){0}; /* its name may have gone to another file */
    pthread_mutex_unlock(&lock);
    if (!found) fail("%s", reason);
    const char *state = formatted(&call->scratch, "%s %s", opening.token, store->name);
    duckdb_vector_assign_string_element(call->output, call->row, state);
}

void hold_state(Call *call, char *state) {
    char *name = strchr(state, ' ');
    if (!name) fail(MISUSED);
    *name++ = 0;
    Store *store = store_named(call->stores, name);
    if (!hold(call, kept_snapshot(store, NULL, state)))
        fail("the index has changed since this statement began. Repeat the statement");
    keep(store, call->snapshot);
}
