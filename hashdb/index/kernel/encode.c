#include "encode.h"

#include <math.h>
#include <stdlib.h>

/* The weight of a query's surest bit under soft ranking, as in weights.py. */
#define SOFT_SCALE 127
/* The log-odds of the best class, where scores only compare classes, as in hash_function.py. */
#define BEST_LOG_ODDS 3.0

#define LAYER(name) name ".weights", name ".bias", name ".inputs"

static Layer read_layer(ArrayFile *file, const char *weights, const char *bias, const char *read, size_t inputs) {
    size_t outputs = array_length(file, bias, sizeof(float)), blocks = (outputs + OUTPUTS - 1) / OUTPUTS;
    if (!outputs) return (Layer){0};
    if (!inputs) inputs = array_length(file, weights, sizeof(float)) / (blocks * OUTPUTS);
    return (Layer){inputs, outputs, take_array(file, weights, sizeof(float), blocks * OUTPUTS, inputs),
                   take_array(file, bias, sizeof(float), outputs, 1),
                   take_array(file, read, sizeof(uint32_t), blocks, 1)};
}

bool read_feature_map(ArrayFile *file, FeatureMap *features) {
    size_t width = array_length(file, "center", sizeof(float));
    const uint8_t *flags = take_array(file, "flags", 1, 3, 1);
    if (!width || !flags) return false;
    const float *center = take_array(file, "center", sizeof(float), width, 1);
    *features = (FeatureMap){width, center, flags[0], flags[1], read_layer(file, LAYER("hidden"), width), flags[2]};
    return is_sound(file);
}

bool read_function(ArrayFile *file, Function *function) {
    function->projection = read_layer(file, LAYER("projection"), 0);
    if (!function->projection.inputs) return false;
    function->scores = read_layer(file, LAYER("scores"), 0);
    if (function->scores.inputs > function->projection.inputs) return false;
    function->decoder = read_layer(file, LAYER("decoder"), function->scores.outputs);
    return is_sound(file) && function->decoder.outputs == (function->scores.outputs ? function->projection.outputs : 0);
}

bool versions_fit(const Version *versions, size_t count, size_t width, size_t bits) {
    for (const Version *version = versions; version < versions + count; version++)
        if (version->features->width != width || version->function->projection.outputs != bits ||
            version->function->projection.inputs != width + version->features->hidden.outputs)
            return false;
    return count > 0 && count <= INT16_MAX;
}

/* A vector without its zeros. */
typedef struct {
    size_t count, *places;
    double *values;
} Sparse;

static void append(Sparse *sparse, const double *values, size_t count, size_t first_place) {
    for (size_t i = 0; i < count; i++) {
        sparse->places[sparse->count] = first_place + i;
        sparse->values[sparse->count] = values[i];
        sparse->count += values[i] != 0;
    }
}

typedef double Doubles __attribute__((vector_size(32)));
typedef void Apply(const Layer *layer, const Sparse *inputs, double *outputs);

/* Weights are float32 and sums float64, as in SQL, so that the two agree on a sign. */
INLINED void apply(const Layer *layer, const Sparse *inputs, double *outputs) {
    for (size_t first = 0; first < layer->outputs; first += OUTPUTS) {
        const float *block = layer->weights + first * layer->inputs;
        size_t read = layer->inputs_read[first / OUTPUTS];
        if (read > layer->inputs) read = layer->inputs;
        Doubles sums[OUTPUTS / 4] = {0};
        for (size_t i = 0; i < inputs->count && inputs->places[i] < read; i++) {
            const float *row = block + inputs->places[i] * OUTPUTS;
#pragma GCC unroll 8
            for (size_t j = 0; j < OUTPUTS; j += 4)
                sums[j / 4] += (Doubles){row[j], row[j + 1], row[j + 2], row[j + 3]} * inputs->values[i];
        }
        for (size_t j = 0; j < OUTPUTS && first + j < layer->outputs; j++)
            outputs[first + j] = sums[j / 4][j % 4] + layer->bias[first + j];
    }
}

static void apply_portable(const Layer *layer, const Sparse *inputs, double *outputs) { apply(layer, inputs, outputs); }

FOR_VECTORISED static void apply_vectorised(const Layer *layer, const Sparse *inputs, double *outputs) {
    apply(layer, inputs, outputs);
}

/* Each array has room for the widest layer. */
typedef struct {
    Apply *apply;
    Sparse features, evidence;
    double *dense, *margins, *totals;
} Work;

static void to_length_one(double *x, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += x[i] * x[i];
    double length = squares > 0 ? sqrt(squares) : 1;
    for (size_t i = 0; i < count; i++) x[i] /= length;
}

static void map_features(const FeatureMap *map, const float *vector, Work *work) {
    double *x = work->dense;
    for (size_t i = 0; i < map->width; i++) x[i] = vector[i];
    if (map->normalize) to_length_one(x, map->width);
    for (size_t i = 0; map->root && i < map->width; i++) x[i] = copysign(sqrt(fabs(x[i])), x[i]);
    for (size_t i = 0; i < map->width; i++) x[i] -= map->center[i];
    if (map->unit) to_length_one(x, map->width);
    work->features.count = 0;
    append(&work->features, x, map->width, 0);
    work->apply(&map->hidden, &work->features, x);
    for (size_t i = 0; i < map->hidden.outputs; i++) x[i] = x[i] > 0 ? x[i] : 0;
    append(&work->features, x, map->hidden.outputs, map->width);
}

/* Turns the margins into HashFunction.confidence. */
static void add_evidence(const Function *function, Work *work) {
    double *x = work->dense;
    work->apply(&function->scores, &work->features, x);
    if (function->scores.inputs < function->projection.inputs) { /* HashFunction.has_prototypes */
        double best = -INFINITY;
        for (size_t i = 0; i < function->scores.outputs; i++) best = fmax(best, x[i]);
        for (size_t i = 0; i < function->scores.outputs; i++) x[i] += BEST_LOG_ODDS - best;
    }
    for (size_t i = 0; i < function->scores.outputs; i++) x[i] = fmax(x[i], 0) + log1p(exp(-fabs(x[i])));
    work->evidence.count = 0;
    append(&work->evidence, x, function->scores.outputs, 0);
    work->apply(&function->decoder, &work->evidence, x);
    for (size_t b = 0; b < function->decoder.outputs; b++) work->margins[b] = tanh(3 * work->margins[b]) + x[b];
}

static int64_t weigh_one(const Version *versions, size_t count, const float *vector, bool soft, Work *work,
                         int16_t *weights) {
    size_t bits = versions->function->projection.outputs;
    double *totals = work->totals, surest = 0, base = 0;
    for (size_t b = 0; b < bits; b++) totals[b] = 0;
    for (const Version *version = versions; version < versions + count; version++) {
        if (version == versions || version->features != version[-1].features)
            map_features(version->features, vector, work);
        work->apply(&version->function->projection, &work->features, work->margins);
        if (soft && version->function->scores.outputs) add_evidence(version->function, work);
        for (size_t b = 0; b < bits; b++) totals[b] += soft ? work->margins[b] : 2 * (work->margins[b] > 0) - 1;
    }
    for (size_t b = 0; soft && b < bits; b++) surest = fmax(surest, fabs(totals[b]));
    for (size_t b = 0; b < bits; b++) {
        double weight = soft ? nearbyint(SOFT_SCALE * totals[b] / surest) : totals[b];
        weights[b] = isfinite(weight) ? (int16_t)weight : 0;
        base += soft ? 0 : ((double)count - fabs(weight)) / 2;
    }
    return (int64_t)base;
}

bool weigh(const Version *versions, size_t count, const float *vectors, size_t queries, bool soft, Path path,
           int16_t *weights, int64_t *bases) {
    size_t width = versions->features->width, bits = versions->function->projection.outputs, room = bits;
    for (const Version *version = versions; version < versions + count; version++) {
        if (version->function->projection.inputs > room) room = version->function->projection.inputs;
        if (version->function->scores.outputs > room) room = version->function->scores.outputs;
    }
    double *numbers = malloc(room * (5 * sizeof(double) + 2 * sizeof(size_t)));
    if (!numbers) return false;
    size_t *places = (size_t *)(numbers + 5 * room);
    Work work = {path == PORTABLE ? apply_portable : apply_vectorised,
                 {0, places, numbers},
                 {0, places + room, numbers + room},
                 numbers + 2 * room,
                 numbers + 3 * room,
                 numbers + 4 * room};
    for (size_t q = 0; q < queries; q++)
        bases[q] = weigh_one(versions, count, vectors + q * width, soft, &work, weights + q * bits);
    free(numbers);
    return true;
}
