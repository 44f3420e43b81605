#include "blending.h"

#include <stdlib.h>

typedef struct PreparedBlend {
    struct PreparedBlend *next;
    const Snapshot *snapshot;
    const Modality *modality;
    Pool pool;
    ClassModel *model;
    Blend blend;
} PreparedBlend;

/* Summing the classes' codes */

/* The bits of a row's code that describe its class. */
static void class_code(const Segment *segment, size_t row, size_t bits, uint64_t code[MAX_WORDS]) {
    size_t position = code_position(segment, row);
    for (size_t word = 0; 64 * word < bits; word++) {
        uint64_t mask = bits - 64 * word < 64 ? (UINT64_C(1) << bits % 64) - 1 : UINT64_MAX;
        code[word] = segment->codes.codes[word * segment->codes.blocks * BLOCK + position] & mask;
    }
}

static void add_row(ClassCodes *sums, const Segment *segment, size_t row, int64_t sign) {
    uint64_t code[MAX_WORDS];
    class_code(segment, row, sums->bits, code);
    const uint32_t *own;
    size_t left = classes_of(&segment->labels, row, &own);
    if (left) sums->rows += sign;
    for (; left--; own++) {
        if (*own >= sums->classes) fail_as_damaged();
        sums->counts[*own] += sign;
        for (size_t bit = 0; bit < sums->bits; bit++)
            sums->ones[*own * sums->bits + bit] += sign * (int64_t)(code[bit / 64] >> bit % 64 & 1);
    }
}

/* Those of a segment in the folder, which count its removed rows too. */
static void add_saved(ClassCodes *sums, ArrayFile file) {
    size_t count = array_length(&file, "present", 8);
    const int64_t *sizes = take_array(&file, "sizes", 8, 2, 1), *present = take_array(&file, "present", 8, count, 1);
    const int64_t *counts = take_array(&file, "counts", 8, count, 1);
    const int64_t *ones = take_array(&file, "ones", 8, count, sums->bits);
    static const char *const checked[] = {"sizes", "present", "counts", "ones"};
    for (size_t i = 0; i < 4; i++)
        if (!verify_arrays(&file, checked[i])) fail_as_damaged();
    sums->rows += sizes[0];
    for (size_t i = 0; i < count; i++) {
        size_t number = (size_t)present[i];
        if (number >= sums->classes) fail_as_damaged();
        sums->counts[number] += counts[i];
        for (size_t bit = 0; bit < sums->bits; bit++)
            sums->ones[number * sums->bits + bit] += ones[i * sums->bits + bit];
    }
}

static ClassCodes summed_classes(Pool *pool, const Snapshot *snapshot) {
    const Segment *first = snapshot->segments, *end = first + snapshot->segment_count;
    ClassCodes sums = {.bits = snapshot->class_bits};
    for (const Segment *segment = first; segment < end; segment++)
        for (size_t i = 0; i < segment->labels.listed; i++)
            if (segment->labels.classes[i] >= sums.classes) sums.classes = (size_t)segment->labels.classes[i] + 1;
    if (sums.classes > MAX_CLASSES) fail_as_damaged();
    sums.counts = NEW(pool, int64_t, sums.classes);
    sums.ones = NEW(pool, int64_t, sums.classes * sums.bits);
    for (const Segment *segment = first; segment < end; segment++) {
        if (segment->class_sums.count)
            add_saved(&sums, segment->class_sums);
        else
            for (size_t row = 0; row < segment->keys.rows; row++) add_row(&sums, segment, row, 1);
        for (size_t i = 0; i < segment->removed_count; i++) add_row(&sums, segment, (size_t)segment->removed[i], -1);
    }
    return sums;
}

/* Guessing the class of an unlabelled row */

typedef struct {
    uint32_t number;
    uint64_t code[MAX_WORDS];
} Prototype;

typedef struct {
    Prototype *prototypes;
    size_t count, bits;
} Guide;

/* The majority code of each of the first `classes` that has a row. */
static Guide guide_of(Pool *pool, const ClassCodes *sums, size_t classes) {
    Guide guide = {NEW(pool, Prototype, sums->classes), 0, sums->bits};
    for (size_t number = 0; number < classes && number < sums->classes; number++) {
        if (sums->counts[number] <= 0) continue;
        Prototype *own = guide.prototypes + guide.count++;
        own->number = (uint32_t)number;
        for (size_t bit = 0; bit < sums->bits; bit++)
            own->code[bit / 64] |= (uint64_t)(sums->ones[number * sums->bits + bit] > sums->counts[number] / 2)
                                   << bit % 64;
    }
    return guide;
}

/* As `classes_of`. A row that has none gets the class of the nearest prototype, and the lowest of equals. */
static size_t completed_classes(const Segment *segment, size_t row, const Guide *guide, const uint32_t **classes) {
    uint64_t code[MAX_WORDS];
    class_code(segment, row, guide->bits, code);
    size_t count = classes_of(&segment->labels, row, classes);
    if (count) return count;
    int least = INT32_MAX;
    for (const Prototype *other = guide->prototypes; other < guide->prototypes + guide->count; other++) {
        int apart = 0;
        for (size_t word = 0; 64 * word < guide->bits; word++)
            apart += __builtin_popcountll(code[word] ^ other->code[word]);
        if (apart < least) least = apart, *classes = &other->number;
    }
    return 1;
}

/* Label sets */

typedef struct {
    uint64_t name; /* the same for the same classes, in any order */
    const uint32_t *classes;
    uint32_t count, position;
} NamedRow;

static int by_name(const void *a, const void *b) {
    uint64_t first = ((const NamedRow *)a)->name, second = ((const NamedRow *)b)->name;
    return (first > second) - (first < second);
}

/* SplitMix64. */
static uint64_t hashed(uint64_t number) {
    uint64_t mixed = (number + 1) * UINT64_C(0x9E3779B97F4A7C15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94D049BB133111EB);
    return mixed ^ mixed >> 31;
}

static void list_partitions_sets(Pool *pool, const Sketches *sketches, LabelSets *sets, Pool *scratch) {
    uint32_t *starts = NEW(pool, uint32_t, sketches->partitions + 1), *listed = NEW(pool, uint32_t, sketches->rows);
    size_t *last_seen = NEW(scratch, size_t, sets->count), count = 0;
    for (size_t p = 0; p < sketches->partitions; p++) {
        for (size_t position = sketches->starts[p]; position < sketches->starts[p + 1]; position++) {
            uint32_t set = sets->of_rows[position];
            if (last_seen[set] != p + 1) listed[count++] = set;
            last_seen[set] = p + 1;
        }
        starts[p + 1] = (uint32_t)count;
    }
    sets->starts = starts;
    sets->in_partitions = listed;
}

static const LabelSets *label_sets(Pool *pool, const Segment *segment, const Sketches *sketches, const Guide *guide,
                                   Pool *scratch) {
    size_t rows = sketches->rows;
    NamedRow *named = NEW(scratch, NamedRow, rows);
    for (size_t position = 0; position < rows; position++) {
        NamedRow *own = named + position;
        size_t row = row_with_arrival(segment, sketches->arrivals[position]);
        own->position = (uint32_t)position;
        own->count = (uint32_t)completed_classes(segment, row, guide, &own->classes);
        for (size_t i = 0; i < own->count; i++) own->name += hashed(own->classes[i]);
    }
    qsort(named, rows, sizeof *named, by_name);

    size_t count = 0, listed = 0;
    for (size_t i = 0; i < rows; i++)
        if (!i || named[i].name != named[i - 1].name) count++, listed += named[i].count;
    uint32_t *starts = NEW(pool, uint32_t, count + 1), *classes = NEW(pool, uint32_t, listed);
    uint32_t *of_rows = NEW(pool, uint32_t, rows), done = 0;
    for (size_t i = 0; i < rows; i++) {
        if (!i || named[i].name != named[i - 1].name) {
            for (size_t j = 0; j < named[i].count; j++) classes[starts[done] + j] = named[i].classes[j];
            starts[done + 1] = starts[done] + named[i].count;
            done++;
        }
        of_rows[named[i].position] = done - 1;
    }
    LabelSets *sets = NEW(pool, LabelSets, 1);
    *sets = (LabelSets){count, rows, sketches->partitions, {starts, classes, listed}, .of_rows = of_rows};
    list_partitions_sets(pool, sketches, sets, scratch);
    return sets;
}

/* Preparing */

typedef struct {
    PreparedBlend *prepared;
    Pool scratch;
} Work;

static void prepare(void *argument) {
    PreparedBlend *this = ((Work *)argument)->prepared;
    Pool *scratch = &((Work *)argument)->scratch;
    const Snapshot *snapshot = this->snapshot;
    const ClassCodes sums = summed_classes(scratch, snapshot);
    const Guide guide = guide_of(scratch, &sums, this->modality->classes);
    if (!guide.count) return;
    if (!(this->model = model_classes(&sums))) fail("out of memory");
    CosineSegment *voters = NEW(&this->pool, CosineSegment, snapshot->segment_count);
    this->blend = (Blend){this->model, this->modality->versions[this->modality->count - 1], voters, 0};
    for (const Segment *segment = snapshot->segments; segment < snapshot->segments + snapshot->segment_count;
         segment++) {
        const Vectors *own = vectors_of(segment, this->modality->name);
        if (!own) continue;
        const LabelSets *sets =
            own->sets.count ? &own->sets : label_sets(&this->pool, segment, &own->sketches, &guide, scratch);
        voters[this->blend.count++] = (CosineSegment){.sketches = &own->sketches, .allowed = own->live, .sets = sets};
    }
}

const Blend *blend_for(Snapshot *snapshot, const Modality *modality) {
    char message[MESSAGE_SIZE] = "out of memory";
    pthread_mutex_lock(&snapshot->lock);
    PreparedBlend *found = snapshot->blends;
    while (found && found->modality != modality) found = found->next;
    if (!found && (found = calloc(1, sizeof *found))) {
        *found = (PreparedBlend){.snapshot = snapshot, .modality = modality};
        Work work = {.prepared = found};
        if (attempt(prepare, &work, message)) {
            found->next = snapshot->blends;
            snapshot->blends = found;
        } else {
            free_blends(found);
            found = NULL;
        }
        free_pool(&work.scratch);
    }
    pthread_mutex_unlock(&snapshot->lock);
    if (!found) fail("%s", message);
    return found->model ? &found->blend : NULL;
}

void free_blends(PreparedBlend *first) {
    for (PreparedBlend *next; first; first = next) {
        next = first->next;
        free_pool(&first->pool);
        free(first->model);
        free(first);
    }
}
