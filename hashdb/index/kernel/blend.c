/* The blend, and the class model behind it. blend.py and class_model.py are its twin, and say what each constant is. */
#include <math.h>

#include "cosine.h"

#define MOST_NEIGHBOURS 256
/* Far past the limit. A damaged class number beyond it is taken for no class. */
#define MOST_CLASSES 65536
/* Twice the most that a sketch's distance is off. */
#define SKETCH_MARGIN 0.002f
#define LANES 8

typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4)));

/* Of one vector with each of the rows, whose number is padded to a multiple of 4. */
INLINED void dots_of(const float *one, const float *rows, size_t count, size_t padded, float *dots) {
    for (size_t row = 0; row < count; row += 4) {
        Lanes sums[4] = {{0}};
        for (size_t at = 0; at < padded; at += LANES)
            for (size_t i = 0; i < 4; i++)
                sums[i] += *(const Lanes *)(one + at) * *(const Lanes *)(rows + (row + i) * padded + at);
        for (size_t i = 0; i < 4; i++) {
            dots[row + i] = 0;
            for (size_t lane = 0; lane < LANES; lane++) dots[row + i] += sums[i][lane];
        }
    }
}

static void dots_portable(const float *one, const float *rows, size_t count, size_t padded, float *dots) {
    dots_of(one, rows, count, padded, dots);
}

FOR_VECTORISED static void dots_vectorised(const float *one, const float *rows, size_t count, size_t padded,
                                           float *dots) {
    dots_of(one, rows, count, padded, dots);
}

static float dot(const float *a, const float *b, size_t count) {
    Lanes sums = {0};
    float total = 0;
    size_t at = 0;
    for (; at + LANES <= count; at += LANES) sums += *(const Lanes *)(a + at) * *(const Lanes *)(b + at);
    for (; at < count; at++) total += a[at] * b[at];
    for (size_t lane = 0; lane < LANES; lane++) total += sums[lane];
    return total;
}

/* An item's row, and its set with the `count` classes that it has. */
typedef struct {
    size_t segment, position, set, count;
    const uint32_t *classes;
} Place;

/* One query's regression. Vectors are kept as offsets from the query, or float32 would lose the small distances. */
typedef struct {
    const ClassModel *model;
    Path path;
    CosineSegment *segments; /* as the search in hand sees them */
    size_t segment_count;
    size_t padded, count, classes, known; /* `known` is one more than the highest class of any neighbour */
    float *points;                        /* [segment][padded]: the query, as each sees it */
    float *offsets, *own;                 /* [count][padded] of the neighbours, and [padded] of the item in hand */
    float squares[MOST_NEIGHBOURS], kernel[MOST_NEIGHBOURS], reach, same;
    uint32_t *columns; /* [known]: each class's place among `classes`, plus 1; or 0 */
    float *weights;    /* [classes][count] */
    double *chances;   /* [classes + 1] of the query, and then as many of the item in hand */
    double best;
} Regression;

/* A set whose bounds are damaged has no classes. */
static Place place_of(const Regression *this, size_t segment, size_t position, size_t set) {
    const LabelSets *sets = this->segments[segment].sets;
    size_t start = sets->class_starts[set], end = sets->class_starts[set + 1];
    bool sound = start <= end && end <= sets->listed;
    return (Place){segment, position, set, sound ? end - start : 0, sets->classes + (sound ? start : 0)};
}

/* An item that was written again is in two segments, and allowed in one. */
static bool find(const Regression *this, uint32_t arrival, Place *place) {
    for (size_t s = this->segment_count; s--;) {
        const CosineSegment *segment = this->segments + s;
        size_t position = position_of(segment->sketches, arrival);
        if (position == SIZE_MAX || !allows(segment, position)) continue;
        if (segment->sets->of_rows[position] >= segment->sets->count) return false;
        *place = place_of(this, s, position, segment->sets->of_rows[position]);
        return true;
    }
    return false;
}

/* The item's place among the regression's classes, or `classes` for one that no neighbour has. */
static size_t column_of(const Regression *this, uint32_t class) {
    return class < this->known && this->columns[class] ? this->columns[class] - 1 : this->classes;
}

/* Writes the item's offset from the query, and gives its squared length. */
static float offset_of(const Regression *this, Place place, float *offset) {
    const float *point = this->points + place.segment * this->padded;
    decode_row(this->segments[place.segment].sketches, place.position, offset);
    for (size_t i = 0; i < this->padded; i++) offset[i] -= point[i];
    return dot(offset, offset, this->padded);
}

/* With the first `count` neighbours. */
static void fill_kernel(Regression *this, const float *offset, float square, size_t count, float *kernel) {
    (this->path == PORTABLE ? dots_portable : dots_vectorised)(offset, this->offsets, count, this->padded, kernel);
    for (size_t i = 0; i < count; i++)
        kernel[i] = expf(fminf(2 * kernel[i] - square - this->squares[i], 0) / this->reach);
}

/* From each class's 0 and 1 to its weights, by a Cholesky factor. `lower` has room for count rows of count + 3. */
static void solve(Regression *this, float *lower) {
    size_t count = this->count, stride = count + 3;
    for (size_t i = 0; i < count; i++) {
        float *row = lower + i * stride;
        fill_kernel(this, this->offsets + i * this->padded, this->squares[i], i, row);
        for (size_t j = 0; j < i; j++) row[j] = (row[j] - dot(row, lower + j * stride, j)) / lower[j * stride + j];
        row[i] = sqrtf(fmaxf(1 + (float)this->model->ridge - dot(row, row, i), 1e-6f));
    }
    for (float *x = this->weights; x < this->weights + this->classes * count; x += count) {
        for (size_t i = 0; i < count; i++) x[i] = (x[i] - dot(lower + i * stride, x, i)) / lower[i * stride + i];
        for (size_t i = count; i--;) {
            float solved = x[i] /= lower[i * stride + i];
            for (size_t j = 0; j < i; j++) x[j] -= solved * lower[i * stride + j];
        }
    }
}

/* From `this->kernel`. Gives the largest. */
static double fill_logits(const Regression *this, double *logits) {
    const ClassModel *model = this->model;
    double most = logits[this->classes] = model->offset;
    for (size_t c = 0; c < this->classes; c++) {
        double score = fmin(fmax(dot(this->kernel, this->weights + c * this->count, this->count), 0), 1);
        most = fmax(most, logits[c] = model->on_score * score + model->on_root * sqrt(score) + model->offset);
    }
    return most;
}

static void to_chances(const Regression *this, double *values, double most) {
    size_t classes = this->classes;
    if (this->model->several_labels) {
        for (size_t c = 0; c <= classes; c++) values[c] = 1 / (1 + exp(-values[c]));
        return;
    }
    double total = fmax(this->model->classes - (double)classes, 0) * (values[classes] = exp(values[classes] - most));
    for (size_t c = 0; c < classes; c++) total += values[c] = exp(values[c] - most);
    for (size_t c = 0; c <= classes; c++) values[c] /= total;
}

/* The chance that the query shares a class with an item of these chances, or with one of every class if NULL. */
static double shared(const Regression *this, const double *others) {
    double sum = 0, none = 1;
    for (size_t c = 0; c < this->classes; c++) {
        double both = this->chances[c] * (others ? others[c] : 1);
        sum += both, none *= 1 - both;
    }
    return this->model->several_labels ? 1 - none : sum;
}

static float penalty_of(const Regression *this, double chance) {
    double least = this->model->least_chance, penalty = log(fmax(this->best, least) / fmax(chance, least));
    return penalty > 1e-6 ? (float)(this->model->label_weight * penalty) : 0;
}

static void fill_chances(Regression *this, const Place *places) {
    for (size_t i = 0; i < this->count; i++) this->kernel[i] = expf(-this->squares[i] / this->reach);
    double most = fill_logits(this, this->chances), sure = most + this->model->same_logit;
    for (size_t i = 0; i < this->count; i++)
        for (size_t c = 0; this->squares[i] / 2 <= this->same && c < places[i].count; c++)
            this->chances[column_of(this, places[i].classes[c])] = most = sure;
    to_chances(this, this->chances, most);
    for (size_t c = 0; c <= this->classes; c++) this->best = fmax(this->best, this->chances[c]);
    if (this->model->several_labels) this->best = shared(this, NULL);
}

/* False if memory ran out. */
static bool fit(Regression *this, const Keys *near) {
    Place places[MOST_NEIGHBOURS];
    size_t count = 0;
    float total = 0;
    for (size_t i = 0; i < near->count && count < (size_t)this->model->neighbours; i++) {
        if (!find(this, (uint32_t)near->keys[i], places + count)) continue;
        total += this->squares[count] = offset_of(this, places[count], this->offsets + count * this->padded);
        for (const uint32_t *own = places[count].classes; own < places[count].classes + places[count].count; own++)
            if (*own < MOST_CLASSES && *own >= this->known) this->known = *own + 1;
        count++;
    }
    if (!(this->count = count)) return true;
    this->reach = fmaxf((float)this->model->reach * total / (float)count, (float)this->model->least_reach);
    this->same = (float)fmin(this->model->same_distance, total / 2 / (float)count / this->model->same_ratio);

    if (!(this->columns = calloc(this->known + 1, sizeof *this->columns))) return false;
    for (size_t i = 0; i < count; i++)
        for (const uint32_t *own = places[i].classes; own < places[i].classes + places[i].count; own++)
            if (*own < this->known && !this->columns[*own]) this->columns[*own] = (uint32_t)++this->classes;
    this->weights = calloc((this->classes + 1 + count + 3) * count, sizeof *this->weights);
    this->chances = calloc(2 * this->classes + 2, sizeof *this->chances);
    if (!this->weights || !this->chances) return false;
    for (size_t i = 0; i < count; i++)
        for (size_t c = 0; c < places[i].count; c++)
            this->weights[column_of(this, places[i].classes[c]) * count + i] = 1;
    solve(this, this->weights + (this->classes + 1) * count);
    fill_chances(this, places);
    return true;
}

/* A set without any class gets the least that its rows' own chances can give them, which is none. */
static float penalty_of_set(const Regression *this, Place set, bool *guesses) {
    double any = 0;
    for (size_t c = 0; this->count && c < set.count; c++)
        any += (1 - any) * this->chances[column_of(this, set.classes[c])];
    *guesses |= this->count && !set.count;
    return this->count && set.count ? penalty_of(this, any) : 0;
}

/* Of an item, by its set or else by its own chances. */
static float penalty_of_item(Regression *this, uint64_t key, bool *bare) {
    Place place;
    *bare = false;
    if (!this->count || !find(this, (uint32_t)key, &place)) return 0;
    if (place.count) return this->segments[place.segment].penalties[place.set];
    *bare = true;
    if (distance_of(key) <= this->same) return 0;
    double *chances = this->chances + this->classes + 1;
    fill_kernel(this, this->own, offset_of(this, place, this->own), this->count, this->kernel);
    to_chances(this, chances, fill_logits(this, chances));
    return penalty_of(this, shared(this, chances));
}

static uint64_t with_distance(uint64_t key, float distance) {
    uint32_t bits;
    memcpy(&bits, &distance, 4);
    return (uint64_t)bits << 32 | (uint32_t)key;
}

/* In place of the hits so far. False if memory ran out. */
static bool search(const Regression *this, const CosineQuery *query, Keys *hits) {
    free(hits->keys);
    nearest_by_cosine(this->segments, this->segment_count, query, this->path, hits);
    return !hits->out_of_memory;
}

/* Items without a label are found as if they had no penalty, so more than k are found, and then given their own. */
static bool search_with_guesses(Regression *this, CosineQuery query, Keys *hits) {
    size_t k = query.k;
    query.k = (size_t)fmin(fmax((double)k * 2, this->model->guesses * fmax(query.effort, 1)), UINT32_MAX);
    for (int round = 0; round < 2; round++, query.k *= (size_t)this->model->more_guesses) {
        if (!search(this, &query, hits)) return false;
        if (!hits->count) break;
        bool bare, is_all = hits->count < query.k;
        float reached = distance_of(hits->keys[hits->count - 1]);
        for (uint64_t *key = hits->keys; key < hits->keys + hits->count; key++) {
            float penalty = penalty_of_item(this, *key, &bare);
            if (bare) *key = with_distance(*key, distance_of(*key) + penalty);
        }
        sort_keys(hits);
        hits->count = hits->count < k ? hits->count : k;
        while (hits->count && distance_of(hits->keys[hits->count - 1]) > query.radius) hits->count--;
        if (is_all || (hits->count == k && distance_of(hits->keys[k - 1]) <= reached)) break;
    }
    return true;
}

/* From k hits, which bound the true ones, to every item that may be among those. */
static bool search_exactly(Regression *this, CosineQuery query, Keys *hits) {
    if (hits->count == query.k) query.radius = distance_of(hits->keys[hits->count - 1]) * 1.001f + SKETCH_MARGIN;
    query.k = UINT32_MAX;
    if (!search(this, &query, hits)) return false;
    bool bare;
    size_t kept = 0;
    for (size_t i = 0; i < hits->count; i++) {
        float penalty = penalty_of_item(this, hits->keys[i], &bare);
        if (!bare || distance_of(hits->keys[i]) + penalty <= query.radius)
            hits->keys[kept++] = with_distance(hits->keys[i], penalty);
    }
    hits->count = kept;
    return true;
}

/* The model learns from every live item that has a label, whatever the filter. A zero query has no neighbours. */
static bool learn(Regression *this, const CosineSegment *given, const CosineQuery *query, Keys *near) {
    double length = length_of(query);
    if (!(length > 0)) return true;
    for (size_t s = 0; s < this->segment_count; s++) {
        const CosineSegment *own = given + s;
        this->segments[s] = (CosineSegment){own->sketches, own->live, own->sets, .required = own->sets->labelled};
        place_query(query, length, own->sketches, this->points + s * this->padded, this->own);
    }
    size_t wanted = (size_t)this->model->neighbours;
    const CosineQuery asked = {query->vector, query->width, wanted, INFINITY, .effort = 1, .exact = query->exact};
    return search(this, &asked, near) && fit(this, near);
}

static bool rank(Regression *this, const CosineSegment *given, const CosineQuery *query, float *penalties, Keys *hits) {
    bool guesses = false;
    for (size_t s = 0; s < this->segment_count; s++) {
        this->segments[s] = (CosineSegment){given[s].sketches, given[s].allowed, given[s].sets, .penalties = penalties};
        for (size_t set = 0; set < given[s].sets->count; set++)
            *penalties++ = penalty_of_set(this, place_of(this, s, 0, set), &guesses);
    }
    CosineQuery asked = *query;
    asked.exact = false;
    if (!(guesses ? search_with_guesses(this, asked, hits) : search(this, &asked, hits))) return false;
    return !query->exact || search_exactly(this, *query, hits);
}

void nearest_by_blend(const CosineSegment *segments, size_t count, const ClassModel *model, const CosineQuery *query,
                      Path path, Keys *hits) {
    *hits = (Keys){0};
    if (!count || !query->k) return;
    bool fits = model->neighbours >= 1 && model->neighbours <= MOST_NEIGHBOURS - 4 && model->more_guesses >= 1 &&
                model->more_guesses <= 100;
    size_t padded = segments->sketches->padded, rows = count + 1 + (fits ? (size_t)model->neighbours + 3 : 0), sets = 0;
    for (size_t s = 0; s < count; s++) sets += segments[s].sets->count;
    float *floats = calloc(rows * padded + sets, sizeof *floats);
    Regression this = {model, path, calloc(count, sizeof *segments), count, .padded = padded, .points = floats};
    bool done = fits && floats && this.segments;
    if (done) {
        this.own = floats + count * padded, this.offsets = this.own + padded;
        done = learn(&this, segments, query, hits) && rank(&this, segments, query, floats + rows * padded, hits);
    }
    hits->out_of_memory = !done;
    free(floats), free(this.segments), free(this.columns), free(this.weights), free(this.chances);
}
