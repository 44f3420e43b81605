/* Hash functions from the store's tables, in the layout of layers.py. */
#include "catch_up.h"

static _Noreturn void fail_as_unfit(void) { fail("the store's hash functions are damaged. Run `hashdb verify`"); }

static bool is_of_layer(List weights, size_t row, const char *modality, int64_t round, const char *name) {
    return integer_at(field(weights, WEIGHT_ROUND), row) == round &&
           !compare_texts(text_at(field(weights, WEIGHT_LAYER), row), text_of(name)) &&
           !compare_texts(text_at(field(weights, WEIGHT_MODALITY), row), text_of(modality));
}

static size_t place_of(size_t output, size_t input, size_t inputs) {
    return (output / OUTPUTS * inputs + input) * OUTPUTS + output % OUTPUTS;
}

static Layer read_layer(Pool *pool, List weights, const char *modality, int64_t round, const char *name,
                        size_t inputs) {
    size_t end = weights.first + weights.count, outputs = 0;
    for (size_t row = weights.first; row < end; row++) {
        if (!is_of_layer(weights, row, modality, round, name)) continue;
        if (list_at(field(weights, WEIGHT_VALUES), row).count != inputs) fail_as_unfit();
        outputs++;
    }
    size_t blocks = (outputs + OUTPUTS - 1) / OUTPUTS;
    float *laid_out = NEW(pool, float, blocks *OUTPUTS *inputs), *bias = NEW(pool, float, outputs);
    uint32_t *inputs_read = NEW(pool, uint32_t, blocks);
    for (size_t row = weights.first; row < end; row++) {
        if (!is_of_layer(weights, row, modality, round, name)) continue;
        size_t output = (size_t)integer_at(field(weights, WEIGHT_OUTPUT), row), block = output / OUTPUTS;
        if (output >= outputs) fail_as_unfit();
        const float *values = numbers_of(list_at(field(weights, WEIGHT_VALUES), row), sizeof(float), inputs);
        for (size_t input = 0; input < inputs; input++) {
            laid_out[place_of(output, input, inputs)] = values[input];
            if (values[input] != 0 && input >= inputs_read[block]) inputs_read[block] = (uint32_t)input + 1;
        }
        bias[output] = (float)double_at(field(weights, WEIGHT_BIAS), row);
    }
    return (Layer){.inputs = inputs, .outputs = outputs, .weights = laid_out, .bias = bias, .inputs_read = inputs_read};
}

static const FeatureMap *read_features(Pool *pool, List versions, size_t row, List weights, const char *modality) {
    List center = list_at(field(versions, VERSION_CENTER), row);
    if (center.count > MAX_WIDTH) fail_as_unfit();
    int64_t round = integer_at(field(versions, VERSION_LIFT_ROUND), row);
    FeatureMap *features = NEW(pool, FeatureMap, 1);
    features->width = center.count;
    features->center = duplicate(pool, numbers_of(center, sizeof(float), center.count), center.count, sizeof(float));
    features->root = flag_at(field(versions, VERSION_ROOT), row);
    features->unit = flag_at(field(versions, VERSION_UNIT), row);
    features->normalize = flag_at(field(versions, VERSION_NORMALIZE), row);
    features->hidden = read_layer(pool, weights, modality, round, "hidden", center.count);
    return features;
}

static Layer transposed(Pool *pool, Layer layer) {
    size_t inputs = layer.outputs, outputs = layer.inputs, blocks = (outputs + OUTPUTS - 1) / OUTPUTS;
    float *laid_out = NEW(pool, float, blocks *OUTPUTS *inputs);
    uint32_t *inputs_read = NEW(pool, uint32_t, blocks);
    for (size_t block = 0; block < blocks; block++) inputs_read[block] = (uint32_t)inputs;
    for (size_t output = 0; output < outputs; output++)
        for (size_t input = 0; input < inputs; input++)
            laid_out[place_of(output, input, inputs)] = layer.weights[place_of(input, output, outputs)];
    return (Layer){inputs, outputs, laid_out, NEW(pool, float, outputs), inputs_read};
}

static const Function *read_own_layers(Pool *pool, List weights, const char *modality, int64_t round,
                                       const FeatureMap *features) {
    size_t inputs = features->width + features->hidden.outputs;
    Function *function = NEW(pool, Function, 1);
    function->projection = read_layer(pool, weights, modality, round, "projection", inputs);
    function->scores = read_layer(pool, weights, modality, round, "scores", inputs);
    function->decoder = read_layer(pool, weights, modality, round, "decoder", function->scores.outputs);
    if (!function->scores.outputs &&
        (function->scores = read_layer(pool, weights, modality, round, "prototypes", features->width)).outputs) {
        Layer words = read_layer(pool, weights, modality, round, "codewords", function->projection.outputs);
        if (words.outputs != function->scores.outputs) fail_as_unfit();
        function->decoder = transposed(pool, words);
    }
    if (function->decoder.outputs != (function->scores.outputs ? function->projection.outputs : 0)) fail_as_unfit();
    return function;
}

void read_functions(Snapshot *snapshot, List versions, List weights) {
    Pool *pool = &snapshot->pool;
    duckdb_vector names = field(versions, VERSION_MODALITY), lift_rounds = field(versions, VERSION_LIFT_ROUND);
    snapshot->modalities = NEW(pool, Modality, versions.count);
    Modality *modality = NULL;
    Version *version = NEW(pool, Version, versions.count);
    for (size_t row = versions.first; row < versions.first + versions.count; row++, version++) {
        if (!modality || compare_texts(text_at(names, row), text_at(names, row - 1))) {
            modality = snapshot->modalities + snapshot->modality_count++;
            *modality = (Modality){.name = string_at(pool, names, row), .versions = version};
        }
        bool shared = modality->count++ && integer_at(lift_rounds, row) == integer_at(lift_rounds, row - 1);
        version->features = shared ? version[-1].features : read_features(pool, versions, row, weights, modality->name);
        int64_t round = integer_at(field(versions, VERSION_ROUND), row);
        version->function = read_own_layers(pool, weights, modality->name, round, version->features);
        modality->classes = (size_t)integer_at(field(versions, VERSION_CLASSES), row);
        if (!versions_fit(modality->versions, modality->count, version->features->width, snapshot->bits))
            fail_as_unfit();
    }
}
