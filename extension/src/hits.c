/* One row's search, from its arguments to its list of hits. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"
#include "target.h"

/* A sketch puts a copy of the query at most this far away, as in by_cosine.py. */
#define COPY_DISTANCE 1e-6

enum { STATE, MODALITY, VECTOR, K, RANK, FILTERED, AMONG };

/* The fastest that this CPU can run. */
static Path paths[MAX_PATHS];
static CosinePath cosine_paths[MAX_COSINE_PATHS];

static void choose_paths(void) {
    usable_paths(paths);
    usable_cosine_paths(cosine_paths);
}

/* The arguments */

static duckdb_vector given(const Call *call, size_t number, const char *name) {
    if (is_null(argument(call, number), call->row)) fail("%s is NULL", name);
    return argument(call, number);
}

static bool same_ids(List a, List b, bool text_ids) {
    if (a.count != b.count) return false;
    if (a.first == b.first) return true;
    if (has_null(a) || has_null(b)) return false;
    for (size_t place = 0; place < a.count; place++)
        if (compare_ids(id_at(a, place, text_ids), id_at(b, place, text_ids))) return false;
    return true;
}

/* A state is a store's number, a space, and a commit's token. */
static void find_snapshot(Call *call) {
    char *token;
    const char *state = string_at(&call->scratch, argument(call, STATE), call->row);
    Store *store = store_numbered(call->stores, strtoll(state, &token, 10));
    hold(call, snapshot_at(store, text_of(token + (*token == ' '))));
    if (call->snapshot) return;
    forget_commit(store);
    fail(
        "the store has changed since this statement was planned. Run it again, and if it is prepared, prepare it anew");
}

static const Target *target_of_row(Call *call, bool text_ids) {
    if (!call->target) call->target = NEW(&call->scratch, Target, 1);
    Target *last = call->target;
    const Target wanted = {.state = text_at(argument(call, STATE), call->row),
                           .modality_name = text_at(given(call, MODALITY, "the modality"), call->row),
                           .rank_name = text_at(given(call, RANK, "rank"), call->row),
                           .filtered = flag_at(argument(call, FILTERED), call->row),
                           .among = list_at(argument(call, AMONG), call->row)};
    if (!last->snapshot || compare_texts(wanted.state, last->state))
        find_snapshot(call);
    else if (!compare_texts(wanted.modality_name, last->modality_name) &&
             !compare_texts(wanted.rank_name, last->rank_name) && wanted.filtered == last->filtered &&
             same_ids(wanted.among, last->among, text_ids))
        return last;
    free_pool(&last->pool);
    *last = wanted;
    aim(last, call->snapshot, text_ids);
    return last;
}

static void read_vector(const Call *call, const Target *target) {
    List list = list_at(given(call, VECTOR, "the query"), call->row);
    if (list.count != target->width)
        fail("the query has %zu values, but the modality '%s' needs %zu", list.count, target->modality->name,
             target->width);
    if (has_null(list)) fail("the query holds a NULL");
    const double *values = numbers_of(list, sizeof *values, list.count);
    for (size_t i = 0; i < list.count; i++) {
        if (isnan(values[i])) fail("the query holds a NaN");
        if (isinf(target->vector[i] = (float)values[i]))
            fail("the query holds %g, not a finite float32 number", values[i]);
    }
}

static size_t read_k(const Call *call) {
    double k = double_at(given(call, K, "k"), call->row);
    if (!(k >= 1 && k <= DBL_MAX && k == floor(k))) fail("k must be a whole number, 1 or more, not %g", k);
    return (size_t)fmin(k, UINT32_MAX);
}

/* The hits */

/* Gives the row of the first. */
static size_t add_list(Call *call, size_t count) {
    size_t first = call->row ? duckdb_list_vector_get_size(call->output) : 0;
    if (duckdb_list_vector_reserve(call->output, first + count) ||
        duckdb_list_vector_set_size(call->output, first + count))
        fail("out of memory");
    ((duckdb_list_entry *)duckdb_vector_get_data(call->output))[call->row] = (duckdb_list_entry){first, count};
    return first;
}

static void put_hit(const Call *call, size_t place, int64_t arrival, double distance) {
    const Snapshot *snapshot = call->snapshot;
    size_t s = snapshot->segment_count, row = SIZE_MAX;
    while (row == SIZE_MAX && s) row = row_with_arrival(snapshot->segments + --s, arrival);
    Id id = id_of(snapshot->segments + s, row);
    const List hits = {.items = duckdb_list_vector_get_child(call->output)};
    if (snapshot->segments[s].keys.ids)
        ((int64_t *)duckdb_vector_get_data(field(hits, 0)))[place] = id.number;
    else
        duckdb_vector_assign_string_element_len(field(hits, 0), place, id.text.bytes, id.text.size);
    ((double *)duckdb_vector_get_data(field(hits, 1)))[place] = distance;
}

static void search_codes(Call *call, const Target *target, size_t k) {
    int16_t weights[64 * MAX_WORDS];
    int64_t base;
    const CodeSearch search = {.weights = weights,
                               .bases = &base,
                               .queries = 1,
                               .bits = target->snapshot->bits,
                               .k = k,
                               .radius = INT32_MAX,
                               .parts = 1};
    Hits *hits = &call->by_codes;
    hits->count = 0;
    if (!weigh(target->modality->versions, target->modality->count, target->vector, 1, target->rank == SOFT,
               paths->vectorised, weights, &base) ||
        !nearest_codes(target->codes, target->count, &search, 0, paths, hits))
        fail("out of memory");
    size_t first = add_list(call, hits->count);
    for (size_t i = 0; i < hits->count; i++) put_hit(call, first + i, hits->arrivals[i], hits->distances[i]);
}

/* Rows of one fingerprint are in order of arrival. */
static bool has_fingerprint(const Vectors *own, uint32_t arrival, uint32_t fingerprint) {
    uint64_t wanted = (uint64_t)fingerprint << 32 | arrival;
    for (size_t low = 0, high = own->sketches.rows; low < high;) {
        size_t middle = low + (high - low) / 2, position = own->fingerprinted[middle];
        if (position >= own->sketches.rows) fail_as_damaged();
        uint64_t found = (uint64_t)own->fingerprints[middle] << 32 | own->sketches.arrivals[position];
        if (found == wanted) return true;
        if (found < wanted)
            low = middle + 1;
        else
            high = middle;
    }
    return false;
}

static int ascending(const void *a, const void *b) {
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

/* A copy of the query is at distance zero exactly. */
static void put_copies_first(const Target *target, Keys *hits) {
    size_t near = 0;
    while (near < hits->count && distance_of(hits->keys[near]) < COPY_DISTANCE) near++;
    if (!near) return;
    for (size_t i = 0; i < target->width; i++) target->vector[i] += 0.0f; /* -0.0 counts as 0.0 */
    uint32_t fingerprint = checksum_of(target->vector, target->width * sizeof(float));
    for (size_t i = 0; i < near; i++)
        for (size_t s = 0; s < target->count; s++)
            if (has_fingerprint(target->vectors[s], (uint32_t)hits->keys[i], fingerprint)) hits->keys[i] &= UINT32_MAX;
    qsort(hits->keys, near, sizeof *hits->keys, ascending);
}

static void search_sketches(Call *call, const Target *target, size_t k) {
    const CosineQuery query = {
        .vector = target->vector, .width = target->width, .k = k, .radius = FLT_MAX, .effort = 1};
    const Blend *blend = target->blend;
    if (blend && !blend_penalties(blend, &query, default_label_weight(blend->model), cosine_paths, paths->vectorised,
                                  target->penalties))
        fail("out of memory");
    Keys *hits = &call->by_cosine;
    free(hits->keys);
    if (!nearest_by_cosine(target->sketches, target->count, &query, cosine_paths, hits)) fail("out of memory");
    put_copies_first(target, hits);
    size_t first = add_list(call, hits->count);
    for (size_t i = 0; i < hits->count; i++)
        put_hit(call, first + i, (uint32_t)hits->keys[i], distance_of(hits->keys[i]));
}

static void find_hits(Call *call, bool text_ids) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_paths);
    const Target *target = target_of_row(call, text_ids);
    read_vector(call, target);
    (target->rank >= COSINE ? search_sketches : search_codes)(call, target, read_k(call));
}

void hits_with_integer_ids(Call *call) { find_hits(call, false); }
void hits_with_text_ids(Call *call) { find_hits(call, true); }
