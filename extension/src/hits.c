/* One row's search, from its arguments to its list of hits. */
#include <float.h>
#include <math.h>

#include "calls.h"

/* Of a name, in a message. */
#define SHOWN(text) (int)((text).size < MESSAGE_SIZE ? (text).size : MESSAGE_SIZE), (text).bytes

enum { STATE, MODALITY, VECTOR, K, RANK, FILTERED, AMONG, RADIUS, EXACT, WORDS, KEYWORDS };

typedef enum { HAMMING, SOFT, COSINE, BLEND, L2, DOT, RANKS } Rank;
static const char *const RANK_NAMES[RANKS] = {"hamming", "soft", "cosine", "blend", "l2", "dot"};

/* Rows of a vector, from `first`. */
typedef struct {
    duckdb_vector items;
    size_t first, count;
} List;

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
    const double *lengths;   /* between which a query must be */
    const ClassModel *model; /* NULL unless labels count */
} Target;

/* A NULL list is empty, as list() of no rows is. */
static List list_of(Value value) {
    duckdb_list_entry entry = is_null(value) ? (duckdb_list_entry){0} : READ(duckdb_list_entry, value);
    return (List){duckdb_list_vector_get_child(value.vector), entry.offset, entry.length};
}

static Value item(List list, size_t place) { return (Value){list.items, list.first + place}; }

static bool has_null(List list) {
    const uint64_t *valid = duckdb_vector_get_validity(list.items);
    for (size_t row = list.first; valid && row < list.first + list.count; row++)
        if (!has_bit(valid, row)) return true;
    return false;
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

static Id id_in(Value value, bool text_ids) {
    return text_ids ? (Id){.text = text_of(value)} : (Id){.number = READ(int64_t, value)};
}

/* The mask of the live rows that have these ids. */
static const void *mask_of(Pool *pool, List among, const Segment *segment, const Sketches *sketches) {
    uint8_t *mask = NEW(pool, uint8_t, mask_size(segment, sketches));
    for (size_t place = 0; place < among.count; place++) {
        if (is_null(item(among, place))) continue;
        size_t row = row_with_id(&segment->keys, id_in(item(among, place), !segment->keys.ids));
        if (row == SIZE_MAX || !has_bit(segment->codes.allowed, position_in(segment, NULL, row))) continue;
        size_t position = position_in(segment, sketches, row);
        if (position != SIZE_MAX) mask[position / 8] |= (uint8_t)(1u << position % 8);
    }
    return mask;
}

static void add_segment(Pool *pool, Target *target, const Segment *segment, const Vectors *own) {
    const Sketches *sketches = target->rank < COSINE ? NULL : &own->sketches;
    if (sketches && !sketches->rows) return;
    const void *mask = target->filtered ? mask_of(pool, target->among, segment, sketches) : NULL;
    target->codes[target->count] = segment->codes;
    if (mask && !sketches) target->codes[target->count].allowed = mask;
    target->sketches[target->count++] =
        (CosineSegment){sketches, mask ? mask : own->live, &own->sets, .live = own->live};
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
    for (size_t s = 0; s < snapshot->segment_count; s++) {
        const Segment *segment = snapshot->segments + s;
        require_sound(text_ids == !segment->keys.ids);
        add_segment(pool, target, segment, segment->vectors + m);
    }
    if (target->rank == BLEND && models[m].label_weight > 0) target->model = models + m;
}

/* The arguments */

static bool has(const Call *call, size_t number) { return !is_null(argument(call, number)); }

static Value given(const Call *call, size_t number, const char *name) {
    if (!has(call, number)) fail("%s is NULL", name);
    return argument(call, number);
}

static bool same_ids(List a, List b, bool text_ids) {
    if (a.count != b.count) return false;
    if (a.first == b.first) return true;
    if (has_null(a) || has_null(b)) return false;
    for (size_t place = 0; place < a.count; place++) {
        const Id one = id_in(item(a, place), text_ids), other = id_in(item(b, place), text_ids);
        if (one.number != other.number || !same_text(one.text, other.text)) return false;
    }
    return true;
}

static const Target *target_of_row(Call *call, bool text_ids) {
    if (!call->target) call->target = NEW(&call->scratch, Target, 1);
    Target *last = call->target;
    const Target wanted = {.state = text_of(argument(call, STATE)),
                           .modality_name = text_of(given(call, MODALITY, "the modality")),
                           .rank_name = has(call, RANK) ? text_of(argument(call, RANK)) : (Text){0},
                           .filtered = READ(bool, argument(call, FILTERED)),
                           .among = list_of(argument(call, AMONG))};
    if (!call->snapshot || !same_text(wanted.state, last->state))
        hold_state(call, string_argument(call, STATE));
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
    List list = list_of(argument(call, VECTOR));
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
    double k = READ(double, given(call, K, "k"));
    if (!(k >= 1 && k <= DBL_MAX && k == floor(k))) fail("k must be a whole number, 1 or more, not %g", k);
    return (size_t)fmin(k, UINT32_MAX);
}

/* As `Request.ranked`, it refuses one that can only be meant for another rank than the store's. */
static double read_radius(const Call *call, const Target *target) {
    double radius = has(call, RADIUS) ? READ(double, argument(call, RADIUS)) : INFINITY;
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
    CodeQuery query = {weights, 0, call->snapshot->manifest->bits, k, (int32_t)fmin(radius, INT32_MAX), .parts = 1};
    if (!weigh(target->modality->versions, target->modality->count, target->vector, 1, target->rank == SOFT,
               fastest_path(), weights, &query.base))
        fail("out of memory");
    nearest_codes(target->codes, target->count, &query, fastest_path(), &call->hits);
    size_t first = add_list(call, call->hits.count);
    for (size_t i = 0; i < call->hits.count; i++)
        put_hit(call, first + i, (uint32_t)call->hits.keys[i], (double)(call->hits.keys[i] >> 32));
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
    Keys *hits = &call->hits;
    if (target->model)
        nearest_by_blend(target->sketches, target->count, target->model, &query, fastest_path(), hits);
    else
        nearest_by_cosine(target->sketches, target->count, &query, fastest_path(), hits);
    while (!exact && hits->count && distance_of(hits->keys[hits->count - 1]) > radius) hits->count--;
    size_t first = add_list(call, hits->count);
    for (size_t i = 0; i < hits->count; i++)
        put_hit(call, first + i, (uint32_t)hits->keys[i],
                exact && !target->model ? -(int)query.metric : distance_of(hits->keys[i]));
}

static void find_hits(Call *call, bool text_ids) {
    const Target *target = target_of_row(call, text_ids);
    if (has(call, KEYWORDS) || (has(call, WORDS) && !has(call, VECTOR)))
        fail("the extension takes only vectors. For words and keywords, use hashdb.register in Python, or hashdb sql");
    if (!has(call, VECTOR)) {
        add_list(call, 0);
        return;
    }
    read_vector(call, target);
    bool exact = has(call, EXACT) && READ(bool, argument(call, EXACT));
    free(call->hits.keys);
    call->hits = (Keys){0};
    size_t k = read_k(call);
    (target->rank >= COSINE ? search_sketches : search_codes)(call, target, k, read_radius(call, target), exact);
    if (call->hits.out_of_memory) fail("out of memory");
    require_sound(files_sound(&call->snapshot->manifest->pool) && files_sound(&call->snapshot->pool));
}

void hits_with_integer_ids(Call *call) { find_hits(call, false); }
void hits_with_text_ids(Call *call) { find_hits(call, true); }
