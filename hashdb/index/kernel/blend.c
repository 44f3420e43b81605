#include "blend.h"

#include <math.h>
#include <stdlib.h>

#define MAX_CLASSES 1000000 /* far past the limit, but small enough that no size overflows */

bool read_class_sums(ArrayFile *file, ClassSums *sums) {
    const int64_t *sizes = take_array(file, "class_sizes", 8, 3, 1);
    if (!sizes) return false;
    size_t classes = (size_t)sizes[1], bits = (size_t)sizes[2], listed = array_length(file, "class_present", 8);
    *sums = (ClassSums){.classes = classes,
                        .bits = bits,
                        .listed = listed,
                        .rows = sizes[0],
                        .present = take_array(file, "class_present", 8, listed, 1),
                        .counts = take_array(file, "class_counts", 8, listed, 1),
                        .ones = take_array(file, "class_ones", 8, listed, bits),
                        .tuning = take_array(file, "tuning", sizeof(Tuning), 1, 1)};
    return is_sound(file) && classes <= MAX_CLASSES && bits <= 512 && sums->tuning->voters >= 1 &&
           sums->tuning->voters <= 1000;
}

static void add_sums(const ClassSums *sums, ClassModel *model, double *counts, double *ones) {
    for (size_t i = 0; sums->bits == model->bits && i < sums->listed; i++) {
        size_t number = (size_t)sums->present[i];
        if (number >= model->classes) continue;
        counts[number] += (double)sums->counts[i];
        for (size_t bit = 0; bit < sums->bits; bit++)
            ones[number * sums->bits + bit] += (double)sums->ones[i * sums->bits + bit];
    }
}

/* `means` is the class's mean code, and `common` the part of it that every class has. */
static void model_class(ClassModel *model, size_t number, double count, double rows, const double *means,
                        const double *common) {
    double squares = 0, along_common = 0;
    for (size_t bit = 0; bit < model->bits; bit++) squares += (means[bit] - common[bit]) * (means[bit] - common[bit]);
    double scale = model->tuning.sharpness / fmax(sqrt(squares), 1e-9);
    for (size_t bit = 0; bit < model->bits; bit++) {
        double direction = scale * (means[bit] - common[bit]);
        model->directions[number * model->bits + bit] = (float)direction;
        along_common += direction * common[bit];
    }
    model->prior_odds[number] = log((count + 0.5) / (rows - count + 0.5));
    double offset = model->prior_odds[number] - model->tuning.caution - along_common / sqrt((double)model->bits);
    model->offsets[number] = count <= 0 ? -INFINITY : model->several_labels ? offset : 0;
}

ClassModel *model_classes(const ClassSums *base, const ClassSums *tail) {
    size_t classes = base->classes, bits = base->bits;
    ClassModel *model = calloc(1, sizeof *model + 16 * classes + 4 * classes * bits);
    double *counts = calloc(classes + bits + classes * bits + 1, 8), labels = 0;
    if (!model || !counts) return free(model), free(counts), NULL;
    double *common = counts + classes, *means = common + bits, *own = (double *)(model + 1);
    double rows = (double)base->rows + (double)tail->rows;
    *model = (ClassModel){*base->tuning, classes, bits, false, own, own + classes, (float *)(own + 2 * classes)};
    add_sums(base, model, counts, means);
    add_sums(tail, model, counts, means);
    for (size_t number = 0; number < classes; number++) labels += counts[number];
    model->several_labels = labels >= model->tuning.several_labels * rows;
    for (size_t number = 0; number < classes; number++) {
        double *mean = means + number * bits, count = counts[number], scale = 1 / fmax(count, 1);
        double share = model->several_labels * count / fmax(labels, 1);
        for (size_t bit = 0; bit < bits; bit++) common[bit] += share * (mean[bit] = (2 * mean[bit] - count) * scale);
    }
    for (size_t number = 0; number < classes; number++)
        model_class(model, number, counts[number], rows, means + number * bits, common);
    free(counts);
    return model;
}

double default_label_weight(const ClassModel *model) {
    return model->several_labels ? model->tuning.several_labels_weight : model->tuning.label_weight;
}

/* How many classes a row has, and where they start. A row whose bounds are damaged has none. */
static size_t classes_of(const Labels *labels, size_t row, const uint32_t **classes) {
    size_t start = labels->starts[row], end = labels->starts[row + 1];
    bool sound = start <= end && end <= labels->listed;
    *classes = labels->classes + (sound ? start : 0);
    return sound ? end - start : 0;
}

static double largest(const double *values, size_t count) {
    double most = -INFINITY;
    for (size_t i = 0; i < count; i++) most = values[i] > most ? values[i] : most;
    return most;
}

static void logits_by_scores(const ClassModel *model, const double *scores, size_t count, double *logits) {
    double untrained = model->tuning.untrained;
    for (size_t number = 0; number < model->classes; number++)
        logits[number] = number < count ? scores[number] : untrained;
    /* The function knows nothing against a class that came after it, so that class's rows must not be buried. */
    double most = largest(logits, model->classes);
    for (size_t number = 0; number < model->classes; number++)
        if (logits[number] <= untrained) logits[number] = model->several_labels ? model->prior_odds[number] : most;
}

static void logits_by_codes(const ClassModel *model, const double *margins, double *logits) {
    double squares = 0;
    for (size_t bit = 0; bit < model->bits; bit++) squares += margins[bit] * margins[bit];
    double length = squares > 0 ? sqrt(squares) : 1;
    for (size_t number = 0; number < model->classes; number++) {
        const float *direction = model->directions + number * model->bits;
        double sums[4] = {0}; /* so that an addition need not wait for the one before */
        size_t bit = 0;
        for (; bit + 4 <= model->bits; bit += 4)
            for (size_t lane = 0; lane < 4; lane++) sums[lane] += direction[bit + lane] * margins[bit + lane];
        for (; bit < model->bits; bit++) sums[0] += direction[bit] * margins[bit];
        logits[number] = (sums[0] + sums[1] + sums[2] + sums[3]) / length + model->offsets[number];
    }
}

static void count_vote(const CosineSegment *segment, uint32_t arrival, double vote, double *votes, size_t classes) {
    size_t position = position_of(segment->sketches, arrival);
    if (position == SIZE_MAX || segment->sets->of_rows[position] >= segment->sets->count) return;
    if (segment->allowed && !(segment->allowed[position / SKETCH_BLOCK] >> position % SKETCH_BLOCK & 1)) return;
    const uint32_t *own;
    for (size_t left = classes_of(&segment->sets->table, segment->sets->of_rows[position], &own); left--; own++)
        if (*own < classes) votes[*own] += vote;
}

static bool count_votes(const Blend *blend, const CosineQuery *query, const CosinePath *path, double *votes) {
    CosineSegment *plain = calloc(blend->count + 1, sizeof *plain);
    if (!plain) return false;
    for (size_t s = 0; s < blend->count; s++)
        plain[s] = (CosineSegment){.sketches = blend->voters[s].sketches, .allowed = blend->voters[s].allowed};
    const Tuning *tuning = &blend->model->tuning;
    float effort = (float)(tuning->voting_effort * query->effort), same = (float)tuning->same_distance;
    float radius = blend->model->several_labels ? same : INFINITY;
    const CosineQuery voting = {query->vector, query->width, (size_t)tuning->voters, radius, effort, query->exact, 0};
    Keys hits;
    bool found = nearest_by_cosine(plain, blend->count, &voting, path, &hits);
    for (size_t rank = 0; rank < hits.count && rank < voting.k; rank++) {
        double vote = distance_of(hits.keys[rank]) <= same ? tuning->same_votes : 1.0 / (rank + 1);
        for (size_t s = 0; s < blend->count; s++)
            count_vote(blend->voters + s, (uint32_t)hits.keys[rank], vote, votes, blend->model->classes);
    }
    free(hits.keys);
    free(plain);
    return found;
}

/* Turns each class's logit into log(1 - p), for the chance p that the query has it. */
static void log_misses(const ClassModel *model, double *values, const double *votes) {
    size_t classes = model->classes;
    if (model->several_labels) {
        for (size_t i = 0; i < classes; i++) {
            double logit = values[i] + log1p(votes[i]);
            values[i] = -fmax(logit, 0) - log1p(exp(-fabs(logit)));
        }
        return;
    }
    double most = largest(values, classes), total = 0, prior = model->tuning.prior_votes;
    for (size_t i = 0; i < classes; i++) total += values[i] = exp(values[i] - most) * (prior + votes[i]);
    for (size_t i = 0; i < classes; i++) values[i] = log1p(-fmin(values[i] / total, 1 - model->tuning.least_chance));
}

static double penalty(const ClassModel *model, const LabelSets *sets, size_t set, const double *misses) {
    const uint32_t *own;
    double sum = 0;
    for (size_t left = classes_of(&sets->table, set, &own); left--; own++)
        sum += *own < model->classes ? misses[*own] : 0;
    return fabs(log(fmax(-expm1(sum), model->tuning.least_chance)));
}

bool blend_penalties(const Blend *blend, const CosineQuery *query, double label_weight, const CosinePath *path,
                     bool vectorised, float *penalties) {
    const ClassModel *model = blend->model;
    size_t classes = model->classes, count = class_layer(blend->version.function)->outputs;
    double *misses = calloc(2 * classes + count, sizeof *misses);
    if (!misses) return false;
    double *votes = misses + classes, *outputs = misses + 2 * classes;
    bool done =
        class_outputs(&blend->version, query->vector, vectorised, outputs) && count_votes(blend, query, path, votes);
    if (blend->version.function->scores.outputs)
        logits_by_scores(model, outputs, count, misses);
    else
        logits_by_codes(model, outputs, misses);
    log_misses(model, misses, votes);
    for (const CosineSegment *voter = blend->voters; voter < blend->voters + blend->count; voter++)
        for (size_t set = 0; set < voter->sets->count; set++)
            *penalties++ = (float)(label_weight * penalty(model, voter->sets, set, misses));
    free(misses);
    return done;
}
