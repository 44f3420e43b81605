#include "target.h"

#include "blending.h"

/* Of a name, in a message. */
#define SHOWN(text) (int)((text).size < MESSAGE_SIZE ? (text).size : MESSAGE_SIZE), (text).bytes

static const char *const RANK_NAMES[RANKS] = {"hamming", "soft", "cosine", "blend"};

static Rank rank_named(Text name) {
    for (Rank rank = 0; rank < RANKS; rank++)
        if (!compare_texts(name, text_of(RANK_NAMES[rank]))) return rank;
    fail("rank must be one of hamming, soft, cosine, blend, not '%.*s'", SHOWN(name));
}

static const Modality *modality_named(Pool *pool, const Snapshot *snapshot, Text name) {
    const char *others = "";
    for (size_t i = 0; i < snapshot->modality_count; i++) {
        if (!compare_texts(name, text_of(snapshot->modalities[i].name))) return snapshot->modalities + i;
        others = formatted(pool, "%s%s%s", others, i ? ", " : "", snapshot->modalities[i].name);
    }
    fail("this store has no modality '%.*s'. It has %s", SHOWN(name), others);
}

Id id_at(List ids, size_t place, bool text_ids) {
    size_t row = ids.first + place;
    return text_ids ? (Id){.text = text_at(ids.items, row)} : (Id){.number = integer_at(ids.items, row)};
}

/* SIZE_MAX unless the segment has a live row with the id at this place in the filter. */
static size_t allowed_row(const Segment *segment, List among, size_t place) {
    if (is_null(among.items, among.first + place)) return SIZE_MAX;
    size_t row = row_with_id(segment, id_at(among, place, !segment->keys.ids));
    return row != SIZE_MAX && is_live(segment, row) ? row : SIZE_MAX;
}

static void add_codes(Target *target, const Segment *segment) {
    CodeBlocks *codes = target->codes + target->count++;
    *codes = segment->codes;
    if (!target->filtered) return;
    uint16_t *allowed = NEW(&target->pool, uint16_t, codes->blocks);
    for (size_t place = 0; place < target->among.count; place++) {
        size_t row = allowed_row(segment, target->among, place);
        if (row == SIZE_MAX) continue;
        size_t position = code_position(segment, row);
        allowed[position / BLOCK] |= (uint16_t)(1u << position % BLOCK);
    }
    codes->allowed = allowed;
}

static void add_sketches(Target *target, const Segment *segment) {
    const Vectors *own = vectors_of(segment, target->modality->name);
    if (!own) return;
    if (own->sketches.width != target->width) fail_as_damaged();
    target->vectors[target->count] = own;
    CosineSegment *searched = target->sketches + target->count++;
    *searched = (CosineSegment){.sketches = &own->sketches, .allowed = own->live};
    if (!target->filtered) return;
    uint32_t *allowed = NEW(&target->pool, uint32_t, (own->sketches.rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK);
    for (size_t place = 0; place < target->among.count; place++) {
        size_t row = allowed_row(segment, target->among, place);
        size_t position = row == SIZE_MAX ? row : position_of(&own->sketches, segment->keys.arrivals[row]);
        if (position != SIZE_MAX) allowed[position / SKETCH_BLOCK] |= 1u << position % SKETCH_BLOCK;
    }
    searched->allowed = allowed;
}

static void add_penalties(Target *target) {
    size_t sets = 0;
    for (size_t s = 0; s < target->count; s++) sets += target->blend->voters[s].sets->count;
    float *next = target->penalties = NEW(&target->pool, float, sets);
    for (size_t s = 0; s < target->count; s++) {
        target->sketches[s].sets = target->blend->voters[s].sets;
        target->sketches[s].penalties = next;
        next += target->sketches[s].sets->count;
    }
}

void aim(Target *target, Snapshot *snapshot, bool text_ids) {
    Pool *pool = &target->pool;
    target->snapshot = snapshot;
    target->modality = modality_named(pool, snapshot, target->modality_name);
    target->rank = rank_named(target->rank_name);
    if (target->rank >= COSINE && !snapshot->keeps_features)
        fail("rank := '%s' needs kept features, and this store was made without them", RANK_NAMES[target->rank]);
    target->width = target->modality->versions->features->width;
    target->vector = NEW(pool, float, target->width);
    target->codes = NEW(pool, CodeBlocks, snapshot->segment_count);
    target->sketches = NEW(pool, CosineSegment, snapshot->segment_count);
    target->vectors = NEW(pool, const Vectors *, snapshot->segment_count);
    for (size_t s = 0; s < snapshot->segment_count; s++) {
        if (text_ids != !snapshot->segments[s].keys.ids)
            fail("this macro is another store's. First run USE on that store's database");
        (target->rank >= COSINE ? add_sketches : add_codes)(target, snapshot->segments + s);
    }
    if (target->rank == BLEND && (target->blend = blend_for(snapshot, target->modality))) add_penalties(target);
}
