/* The two calls of the long query in plan.c. One says which rows are lacking, and the other takes them. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "calls.h"
#include "catch_up.h"
#include "files.h"
#include "folder.h"

typedef struct {
    Call *call;
    Store *store;
    const char *path;
    List history; /* the tokens of the store's last commits, the newest first */
} Opening;

static _Noreturn void fail_as_outrun(void) {
    fail("the index changed while this statement was starting. Run it again");
}

static bool has_token(List history, const char *token) {
    for (size_t i = 0; i < history.count; i++)
        if (!compare_texts(text_at(history.items, history.first + i), text_of(token))) return true;
    return false;
}

static void open_folder(void *argument) {
    const Opening *this = argument;
    Call *call = this->call;
    Outline outline;
    const char *token = open_manifest(&call->scratch, this->path, this->store->schema, &outline);
    if (!has_token(this->history, token)) fail("the folder is not of this store's history");
    hold(call, snapshot_at(this->store, text_of(token)));
    if (call->snapshot && call->snapshot->end) return; /* one that caught up to the same commit has no `end` */
    hold(call, new_snapshot());
    read_folder(call->snapshot, token, outline);
    keep(this->store, call->snapshot);
}

/* The statement says where its database is, and any statement can say anything. So the path counts only if the process
 * already has that file open, and the folder only if the statement knows the random token that it is of. */
static Base chosen_base(Call *call, Store *store, List history) {
    const Text newest = text_at(history.items, history.first);
    bool has_file = store->external_access && !is_null(argument(call, 2), call->row);
    const char *path = has_file ? string_at(&call->scratch, argument(call, 2), call->row) : NULL;
    int descriptor = path ? descriptor_of(path) : -1;
    if (descriptor >= 0) note_commit(store, newest, descriptor, path, integer_at(argument(call, 4), call->row));

    Base base = {.change = INT64_MAX};
    char real_path[PATH_MAX], ignored[MESSAGE_SIZE];
    Opening opening = {call, store, real_path, history};
    hold(call, snapshot_at(store, newest));
    if (call->snapshot)
        base = (Base){.change = INT64_MAX, .arrival = INT64_MAX, .round = INT64_MAX};
    else if (descriptor >= 0 && realpath(path, real_path) && attempt(open_folder, &opening, ignored))
        base = (Base){.change = call->snapshot->change, .arrival = call->snapshot->end, .round = call->snapshot->round};
    else
        return base;
    snprintf(base.token, sizeof base.token, "%s", call->snapshot->token);
    return base;
}

void find_base(Call *call) {
    Store *store = store_numbered(call->stores, integer_at(argument(call, 0), call->row));
    int64_t ticket = integer_at(argument(call, 1), call->row);
    const List history = list_at(argument(call, 3), call->row);
    if (!history.count) fail("the store has no record of its commits. Run `hashdb verify`");
    const Text newest = text_at(history.items, history.first);
    Base base;
    if (!agreed_base(store, ticket, newest, NULL, &base)) {
        const Base chosen = chosen_base(call, store, history);
        if (!agreed_base(store, ticket, newest, &chosen, &base)) fail_as_outrun();
    }
    duckdb_vector_assign_string_element(duckdb_struct_vector_get_child(call->output, 0), call->row, base.token);
    const int64_t numbers[] = {base.change, base.arrival, base.round};
    for (size_t i = 0; i < 3; i++)
        ((int64_t *)duckdb_vector_get_data(duckdb_struct_vector_get_child(call->output, i + 1)))[call->row] =
            numbers[i];
}

void load_changes(Call *call) {
    Store *store = store_numbered(call->stores, integer_at(argument(call, 0), call->row));
    const char *token = string_at(&call->scratch, argument(call, 1), call->row);
    const Text base = text_at(argument(call, 3), call->row);
    hold(call, snapshot_at(store, text_of(token)));
    if (!call->snapshot) {
        hold(call, new_snapshot());
        Snapshot *new = call->snapshot;
        new->token = formatted(&new->pool, "%s", token);
        new->change = integer_at(argument(call, 2), call->row);
        if (base.size && !((new->base = snapshot_at(store, base)) && new->base->end)) fail_as_outrun();
        Changes changes;
        List *lists[] = {&changes.settings, &changes.versions, &changes.weights, &changes.items,
                         &changes.classes,  &changes.vectors,  &changes.deleted};
        for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) *lists[i] = list_at(argument(call, 4 + i), call->row);
        catch_up(new, &changes, &call->scratch);
        keep(store, new);
    }
    const char *state = formatted(&call->scratch, "%" PRId64 " %s", store->number, token);
    duckdb_vector_assign_string_element(call->output, call->row, state);
}
