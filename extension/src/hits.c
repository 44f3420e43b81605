/* One row's search, from its arguments to its list of hits. */
#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

/* Of a name, in a message. */
#define SHOWN(text) (int)((text).size < MESSAGE_SIZE ? (text).size : MESSAGE_SIZE), (text).bytes

enum { STATE, MODALITY, VECTOR, K, RANK, FILTERED, AMONG, RADIUS, EXACT, WORDS, KEYWORDS };

typedef enum { HAMMING, SOFT, COSINE, BLEND, L2, DOT, RANKS } Rank;
static const char *const RANK_NAMES[RANKS] = {"hamming", "soft", "cosine", "blend", "l2", "dot"};

/* What a query is measured against: one modality of a snapshot, by one rank, with the rows that its filter allows. */
typedef struct Target {
    /* As they were given, in DuckDB's memory. Neighbouring rows that have the same share a target. */
    Text state, modality_name, rank_name;
    bool filtered;
    List among;

    const Modality *modality;
    Rank rank;
    float *vector; /* room for a query */
    size_t count;  /* of the segments that are searched */
    CodeBlocks *codes;
    CosineSegment *sketches;
    const Vectors **vectors;
    const double *lengths;   /* between which a query must be */
    const ClassModel *model; /* NULL unless labels count */
    CosineSegment *labelled;
} Target;

/* The fastest that this CPU can run. */
static Path paths[MAX_PATHS];
static CosinePath cosine_paths[MAX_COSINE_PATHS];

static void choose_paths(void) {
    usable_paths(paths);
    usable_cosine_paths(cosine_paths);
}

/* The target */

static bool same_text(Text a, Text b) { return a.size == b.size && (!a.size || !memcmp(a.bytes, b.bytes, a.size)); }
static bool is_named(Text text, const char *name) { return same_text(text, (Text){name, strlen(name)}); }

static Rank rank_named(Text name) {
    for (Rank rank = 0; rank < RANKS; rank++)
        if (is_named(name, RANK_NAMES[rank])) return rank;
    fail("rank must be one of hamming, soft, cosine, blend, l2, dot, not '%.*s'", SHOWN(name));
}

static size_t modality_named(Pool *pool, const Manifest *manifest, Text name) {
    const char *others = "";
    for (size_t m = 0; m < manifest->modality_count; m++) {
        if (is_named(name, manifest->modalities[m].name)) return m;
        others = formatted(pool, "%s%s%s", others, m ? ", " : "", manifest->modalities[m].name);
    }
    fail("this store has no modality '%.*s'. It has %s", SHOWN(name), others);
}

/* Of a list with no NULL there. */
static Id id_at(List ids, size_t place, bool text_ids) {
    size_t row = ids.first + place;
    return text_ids ? (Id){.text = text_at(ids.items, row)} : (Id){.number = integer_at(ids.items, row)};
}

/* SIZE_MAX unless the segment has a live row with the id at this place in the filter. */
static size_t allowed_row(const Segment *segment, List among, size_t place) {
    if (is_null(among.items, among.first + place)) return SIZE_MAX;
    size_t row = row_with_id(&segment->keys, id_at(among, place, !segment->keys.ids));
    if (row == SIZE_MAX) return row;
    size_t position = code_position(segment, row);
    return segment->codes.allowed[position / BLOCK] >> position % BLOCK & 1 ? row : SIZE_MAX;
}

static void add_codes(Pool *pool, Target *target, const Segment *segment) {
    CodeBlocks *codes = target->codes + target->count++;
    *codes = segment->codes;
    if (!target->filtered) return;
    uint16_t *allowed = NEW(pool, uint16_t, codes->blocks);
    for (size_t place = 0; place < target->among.count; place++) {
        size_t row = allowed_row(segment, target->among, place);
        if (row == SIZE_MAX) continue;
        size_t position = code_position(segment, row);
        allowed[position / BLOCK] |= (uint16_t)(1u << position % BLOCK);
    }
    codes->allowed = allowed;
}

static void add_sketches(Pool *pool, Target *target, const Segment *segment, const Vectors *own) {
    target->vectors[target->count] = own;
    CosineSegment *searched = target->sketches + target->count++;
    *searched = (CosineSegment){.sketches = &own->sketches, .allowed = own->live};
    if (!target->filtered) return;
    uint32_t *allowed = NEW(pool, uint32_t, (own->sketches.rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK);
    for (size_t place = 0; place < target->among.count; place++) {
        size_t row = allowed_row(segment, target->among, place);
        size_t position = row == SIZE_MAX ? row : sketch_position(segment, own, row);
        if (position != SIZE_MAX) allowed[position / SKETCH_BLOCK] |= 1u << position % SKETCH_BLOCK;
    }
    searched->allowed = allowed;
}

static void add_blend(Pool *pool, Target *target, const ClassModel *model) {
    target->model = model;
    target->labelled = NEW(pool, CosineSegment, target->count);
    for (size_t s = 0; s < target->count; s++) {
        const Vectors *own = target->vectors[s];
        size_t words = (own->sketches.rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK;
        uint32_t *both = own->live ? duplicate(pool, own->live, words, sizeof *both) : NULL;
        for (size_t word = 0; both && word < words; word++) both[word] &= own->sets.labelled[word];
        target->labelled[s] =
            (CosineSegment){.sketches = &own->sketches, .allowed = both ? both : own->sets.labelled, .sets = &own->sets};
        target->sketches[s].sets = &own->sets;
    }
}

static Text own_rank(const Snapshot *snapshot, size_t modality) {
    const char *name = snapshot->ranks;
    for (; modality && strchr(name, ' '); modality--) name = strchr(name, ' ') + 1;
    return (Text){name, strcspn(name, " ")};
}

/* Fills the rest of a target that has what was given. */
static void aim(Pool *pool, Target *target, const Snapshot *snapshot, bool text_ids) {
    size_t m = modality_named(pool, snapshot->manifest, target->modality_name);
    target->modality = snapshot->manifest->modalities + m;
    target->rank = rank_named(target->rank_name.bytes ? target->rank_name : own_rank(snapshot, m));
    target->lengths = snapshot->manifest->lengths + 2 * m;
    const ClassModel *models = snapshot->manifest->models;
    if (target->rank >= COSINE && !models)
        fail("rank := '%s' needs kept features, and this store was made without them", RANK_NAMES[target->rank]);
    target->vector = NEW(pool, float, target->modality->width);
    target->codes = NEW(pool, CodeBlocks, snapshot->segment_count);
    target->sketches = NEW(pool, CosineSegment, snapshot->segment_count);
    target->vectors = NEW(pool, const Vectors *, snapshot->segment_count);
    for (size_t s = 0; s < snapshot->segment_count; s++) {
        const Segment *segment = snapshot->segments + s;
        require_sound(text_ids == !segment->keys.ids);
        if (target->rank < COSINE)
            add_codes(pool, target, segment);
        else if (segment->vectors[m].sketches.rows)
            add_sketches(pool, target, segment, segment->vectors + m);
    }
    if (target->rank == BLEND && models[m].label_weight > 0) add_blend(pool, target, models + m);
}

/* The arguments */

static bool has(const Call *call, size_t number) { return !is_null(argument(call, number), call->row); }

static duckdb_vector given(const Call *call, size_t number, const char *name) {
    if (!has(call, number)) fail("%s is NULL", name);
    return argument(call, number);
}

static bool same_ids(List a, List b, bool text_ids) {
    if (a.count != b.count) return false;
    if (a.first == b.first) return true;
    if (has_null(a) || has_null(b)) return false;
    for (size_t place = 0; place < a.count; place++) {
        const Id one = id_at(a, place, text_ids), other = id_at(b, place, text_ids);
        if (one.number != other.number || !same_text(one.text, other.text)) return false;
    }
    return true;
}

static const Target *target_of_row(Call *call, bool text_ids) {
    if (!call->target) call->target = NEW(&call->scratch, Target, 1);
    Target *last = call->target;
    const Target wanted = {.state = text_at(argument(call, STATE), call->row),
                           .modality_name = text_at(given(call, MODALITY, "the modality"), call->row),
                           .rank_name = has(call, RANK) ? text_at(argument(call, RANK), call->row) : (Text){0},
                           .filtered = flag_at(argument(call, FILTERED), call->row),
                           .among = list_at(argument(call, AMONG), call->row)};
    if (!call->snapshot || !same_text(wanted.state, last->state))
        hold_state(call, string_at(&call->scratch, argument(call, STATE), call->row));
    else if (same_text(wanted.modality_name, last->modality_name) && same_text(wanted.rank_name, last->rank_name) &&
             !wanted.rank_name.bytes == !last->rank_name.bytes &&
             wanted.filtered == last->filtered && same_ids(wanted.among, last->among, text_ids))
        return last;
    free_pool(&call->of_target);
    *last = wanted;
    aim(&call->of_target, last, call->snapshot, text_ids);
    return last;
}

static void read_vector(const Call *call, const Target *target) {
    List list = list_at(argument(call, VECTOR), call->row);
    if (list.count != target->modality->width)
        fail("the query has %zu values, but the modality '%s' needs %zu", list.count, target->modality->name,
             target->modality->width);
    if (has_null(list)) fail("the query holds a NULL");
    const double *values = (const double *)duckdb_vector_get_data(list.items) + list.first;
    double squares = 0;
    for (size_t i = 0; i < list.count; i++) {
        if (isnan(values[i])) fail("the query holds a NaN");
        if (isinf(target->vector[i] = (float)values[i]))
            fail("the query holds %g, not a finite float32 number", values[i]);
        squares += values[i] * values[i];
    }
    if (target->rank < COSINE && squares > 0 && (sqrt(squares) < target->lengths[0] || sqrt(squares) > target->lengths[1]))
        fail("the query is on another scale than the stored vectors. Scale it as they were");
}

static size_t read_k(const Call *call) {
    double k = double_at(given(call, K, "k"), call->row);
    if (!(k >= 1 && k <= DBL_MAX && k == floor(k))) fail("k must be a whole number, 1 or more, not %g", k);
    return (size_t)fmin(k, UINT32_MAX);
}

/* As `Request.ranked`, it refuses one that can only be meant for another rank than the store's. */
static double read_radius(const Call *call, const Target *target) {
    double radius = has(call, RADIUS) ? double_at(argument(call, RADIUS), call->row) : INFINITY;
    if (isnan(radius) || (radius < 0 && target->rank != DOT)) fail("radius must be a number, 0 or more, not %g", radius);
    bool is_odd = target->rank < COSINE ? radius > 0 && radius < 1 : target->rank <= BLEND && radius > 2 && !isinf(radius);
    if (is_odd && !target->rank_name.bytes)
        fail("the radius %g is no distance of %s, by which this store ranks. If it is meant for another rank, name that",
             radius, RANK_NAMES[target->rank]);
    return radius;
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

/* An item that was written again has its live row in the later segment. */
static void put_hit(const Call *call, size_t place, int64_t arrival, double distance) {
    const Segment *first = call->snapshot->segments, *segment = first + call->snapshot->segment_count;
    size_t row = SIZE_MAX;
    while (row == SIZE_MAX && segment > first) row = row_with_arrival(&(--segment)->keys, arrival);
    Id id = id_of(&segment->keys, row);
    duckdb_vector hits = duckdb_list_vector_get_child(call->output), ids = duckdb_struct_vector_get_child(hits, 0);
    if (segment->keys.ids)
        ((int64_t *)duckdb_vector_get_data(ids))[place] = id.number;
    else
        duckdb_vector_assign_string_element_len(ids, place, id.text.bytes ? id.text.bytes : "", id.text.size);
    ((double *)duckdb_vector_get_data(duckdb_struct_vector_get_child(hits, 1)))[place] = distance;
    ((int64_t *)duckdb_vector_get_data(duckdb_struct_vector_get_child(hits, 2)))[place] = arrival;
}

static void search_codes(Call *call, const Target *target, size_t k, double radius, bool exact) {
    if (exact) fail("exact does not apply to rank := '%s', which misses nothing", RANK_NAMES[target->rank]);
    int16_t weights[64 * MAX_WORDS];
    int64_t base;
    const CodeSearch search = {.weights = weights,
                               .bases = &base,
                               .queries = 1,
                               .bits = call->snapshot->manifest->bits,
                               .k = k,
                               .radius = (int32_t)fmin(radius, INT32_MAX),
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

/* For an exact search, the macro adds each item's own distance to the penalty that is given here. That also
 * tells it the metric. */
static void search_sketches(Call *call, const Target *target, size_t k, double radius, bool exact) {
    const CosineQuery query = {.vector = target->vector,
                               .width = target->modality->width,
                               .k = k,
                               .radius = (float)fmax(fmin(radius, FLT_MAX), -FLT_MAX),
                               .effort = 1,
                               .exact = exact,
                               .metric = target->rank == L2 ? BY_L2 : target->rank == DOT ? BY_DOT : BY_COSINE};
    Keys *hits = &call->by_cosine;
    free(hits->keys);
    if (!(target->model ? nearest_by_blend(target->sketches, target->labelled, target->count, target->model, &query,
                                           cosine_paths, paths->vectorised, hits)
                        : nearest_by_cosine(target->sketches, target->count, &query, cosine_paths, hits)))
        fail("out of memory");
    while (!exact && hits->count && distance_of(hits->keys[hits->count - 1]) > radius) hits->count--;
    size_t first = add_list(call, hits->count);
    for (size_t i = 0; i < hits->count; i++)
        put_hit(call, first + i, (uint32_t)hits->keys[i],
                exact && !target->model ? -(int)query.metric : distance_of(hits->keys[i]));
}

static void find_hits(Call *call, bool text_ids) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_paths);
    const Target *target = target_of_row(call, text_ids);
    if (has(call, KEYWORDS) || (has(call, WORDS) && !has(call, VECTOR)))
        fail("the extension takes only vectors. For words and keywords, use hashdb.register in Python, or hashdb sql");
    if (!has(call, VECTOR)) {
        add_list(call, 0);
        return;
    }
    read_vector(call, target);
    bool exact = has(call, EXACT) && flag_at(argument(call, EXACT), call->row);
    (target->rank >= COSINE ? search_sketches : search_codes)(call, target, read_k(call), read_radius(call, target), exact);
    require_sound(files_sound(&call->snapshot->manifest->pool) && files_sound(&call->snapshot->pool));
}

void hits_with_integer_ids(Call *call) { find_hits(call, false); }
void hits_with_text_ids(Call *call) { find_hits(call, true); }
