#include "blend.h"

#include <math.h>
#include <stdlib.h>

#define SEVERAL_LABELS 1.25
#define SHARPNESS 6.0
#define CAUTION 2.0
#define LABEL_WEIGHT 0.1
#define SEVERAL_LABELS_WEIGHT 5.0
#define VOTERS 10
#define SAME_DISTANCE 1e-4f
#define SAME_VOTES 1e6
#define VOTING_EFFORT 0.4
#define PRIOR_VOTES 0.2
#define UNTRAINED -49.0
#define LEAST_CHANCE 1e-12

/* From -1 to 1. */
static double mean_bit(const ClassCodes *codes, size_t number, size_t bit) {
    double count = (double)codes->counts[number];
    return (2 * (double)codes->ones[number * codes->bits + bit] - count) / fmax(count, 1);
}

/* `common` is the part of its mean code that every class has. */
static void model_class(const ClassCodes *codes, const double *common, size_t number, ClassModel *model) {
    double count = (double)codes->counts[number], squares = 0, along_common = 0;
    for (size_t bit = 0; bit < codes->bits; bit++) squares += pow(mean_bit(codes, number, bit) - common[bit], 2);
    double scale = SHARPNESS / fmax(sqrt(squares), 1e-9);
    for (size_t bit = 0; bit < codes->bits; bit++) {
        double direction = scale * (mean_bit(codes, number, bit) - common[bit]);
        model->directions[number * codes->bits + bit] = (float)direction;
        along_common += direction * common[bit];
    }
    model->prior_odds[number] = log((count + 0.5) / ((double)codes->rows - count + 0.5));
    double offset = model->prior_odds[number] - CAUTION - along_common / sqrt((double)codes->bits);
    model->offsets[number] = count <= 0 ? -INFINITY : model->several_labels ? offset : 0;
}

ClassModel *model_classes(const ClassCodes *codes) {
    size_t classes = codes->classes, bits = codes->bits;
    ClassModel *model = calloc(1, sizeof *model + 8 * (bits + 2 * classes) + 4 * classes * bits);
    if (!model) return NULL;
    double *common = (double *)(model + 1), labels = 0;
    for (size_t number = 0; number < classes; number++) labels += (double)codes->counts[number];
    *model = (ClassModel){.classes = classes,
                          .bits = bits,
                          .several_labels = labels >= SEVERAL_LABELS * (double)codes->rows,
                          .prior_odds = common + bits,
                          .offsets = common + bits + classes,
                          .directions = (float *)(common + bits + 2 * classes)};
    for (size_t number = 0; model->several_labels && number < classes; number++)
        for (size_t bit = 0; bit < bits; bit++)
            common[bit] += (double)codes->counts[number] * mean_bit(codes, number, bit) / fmax(labels, 1);
    for (size_t number = 0; number < classes; number++) model_class(codes, common, number, model);
    return model;
}

double default_label_weight(const ClassModel *model) {
    return model->several_labels ? SEVERAL_LABELS_WEIGHT : LABEL_WEIGHT;
}

static double largest(const double *values, size_t count) {
    double most = -INFINITY;
    for (size_t i = 0; i < count; i++) most = values[i] > most ? values[i] : most;
    return most;
}

static void logits_by_scores(const ClassModel *model, const double *scores, size_t count, double *logits) {
    for (size_t number = 0; number < model->classes; number++)
        logits[number] = number < count ? scores[number] : UNTRAINED;
    /* The function knows nothing against a class that came after it, so that class's rows must not be buried. */
    double most = largest(logits, model->classes);
    for (size_t number = 0; number < model->classes; number++)
        if (logits[number] <= UNTRAINED) logits[number] = model->several_labels ? model->prior_odds[number] : most;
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
    float effort = (float)(VOTING_EFFORT * query->effort),
          radius = blend->model->several_labels ? SAME_DISTANCE : INFINITY;
    const CosineQuery voting = {query->vector, query->width, VOTERS, radius, effort, query->exact};
    Keys hits;
    bool found = nearest_by_cosine(plain, blend->count, &voting, path, &hits);
    for (size_t rank = 0; rank < hits.count && rank < VOTERS; rank++) {
        double vote = distance_of(hits.keys[rank]) <= SAME_DISTANCE ? SAME_VOTES : 1.0 / (rank + 1);
        for (size_t s = 0; s < blend->count; s++)
            count_vote(blend->voters + s, (uint32_t)hits.keys[rank], vote, votes, blend->model->classes);
    }
    free(hits.keys);
    free(plain);
    return found;
}

/* Turns each class's logit into log(1 - p), for the chance p that the query has it. */
static void log_misses(double *values, const double *votes, size_t classes, bool several_labels) {
    if (several_labels) {
        for (size_t i = 0; i < classes; i++) {
            double logit = values[i] + log1p(votes[i]);
            values[i] = -fmax(logit, 0) - log1p(exp(-fabs(logit)));
        }
        return;
    }
    double most = largest(values, classes), total = 0;
    for (size_t i = 0; i < classes; i++) total += values[i] = exp(values[i] - most) * (PRIOR_VOTES + votes[i]);
    for (size_t i = 0; i < classes; i++) values[i] = log1p(-fmin(values[i] / total, 1 - LEAST_CHANCE));
}

static float penalty(const LabelSets *sets, size_t set, const double *misses, size_t classes, double label_weight) {
    const uint32_t *own;
    double sum = 0;
    for (size_t left = classes_of(&sets->table, set, &own); left--; own++) sum += *own < classes ? misses[*own] : 0;
    return (float)(label_weight * fabs(log(fmax(-expm1(sum), LEAST_CHANCE))));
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
    log_misses(misses, votes, classes, model->several_labels);
    for (const CosineSegment *voter = blend->voters; voter < blend->voters + blend->count; voter++)
        for (size_t set = 0; set < voter->sets->count; set++)
            *penalties++ = penalty(voter->sets, set, misses, classes, label_weight);
    free(misses);
    return done;
}
