/* Finds a cosine search's arrays in a file, checks that they fit together, and reads single rows of them. */
#include "cosine.h"
#include "row_keys.h"

/* Whether `count` ranges run in order from 0 to `total`. */
static bool covers(const uint32_t *starts, size_t count, size_t total) {
    for (size_t i = 0; i < count; i++)
        if (starts[i] > starts[i + 1]) return false;
    return starts[0] == 0 && starts[count] == total;
}

bool read_sketches(ArrayFile *file, Sketches *sketches) {
    size_t width = array_length(file, "mean", 4), padded = (width + 63) / 64 * 64;
    size_t rows = array_length(file, "arrivals", 4), blocks = (rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK;
    size_t partitions = array_length(file, "centroid_steps", 4);
    *sketches = (Sketches){.file = file, .width = width, .padded = padded, .rows = rows, .partitions = partitions};
    sketches->mean = take_array(file, "mean", 4, width, 1);
    sketches->centroids = take_array(file, "centroids", 1, partitions, padded);
    sketches->centroid_steps = take_array(file, "centroid_steps", 4, partitions, 1);
    size_t groups = partitions > 1 ? (partitions + ROUTE_GROUP - 1) / ROUTE_GROUP : 0;
    sketches->routes = take_array(file, "routes", ROUTE_GROUP, groups, padded);
    sketches->route_units = take_array(file, "route_units", 4, groups, ROUTE_GROUP);
    sketches->reach = take_array(file, "reach", 4, 1, 1);
    sketches->starts = take_array(file, "starts", 4, partitions + 1, 1);
    sketches->arrivals = take_unchecked(file, "arrivals", 4, rows, 1);
    sketches->row_arrivals = take_unchecked(file, "row_arrivals", 4, rows, 1);
    sketches->positions = take_unchecked(file, "positions", 4, rows, 1);
    sketches->signs = take_unchecked(file, "signs", SKETCH_BLOCK, blocks, padded / 8);
    sketches->biases = take_unchecked(file, "biases", 4, blocks, SKETCH_BLOCK);
    sketches->scales = take_unchecked(file, "scales", 4, blocks, SKETCH_BLOCK);
    sketches->worst_sine = take_array(file, "worst_sine", 4, 1, 1);
    sketches->codes = take_unchecked(file, "codes", 1, rows, padded * 3 / 2);
    sketches->factors = take_unchecked(file, "factors", sizeof(Factors), rows, 1);
    sketches->lengths = take_unchecked(file, "lengths", 8, rows, 1);
    sketches->length_range = take_array(file, "length_range", 8, 2, 1);
    if (!is_sound(file) || !width || width > MAX_WIDTH || !partitions || partitions > rows ||
        !covers(sketches->starts, partitions, rows))
        return false;
    for (size_t p = 0; p < partitions; p++) {
        size_t size = sketches->starts[p + 1] - sketches->starts[p];
        if (size > sketches->largest) sketches->largest = size;
    }
    return count_runs(file, partitions);
}

bool read_label_sets(ArrayFile *file, LabelSets *sets) {
    size_t pairs = array_length(file, "partition_sets", 4), bounds = array_length(file, "set_starts", 4);
    size_t rows = array_length(file, "row_sets", 4), starts = array_length(file, "partition_set_starts", 4);
    *sets = (LabelSets){.count = bounds - 1, .rows = rows, .partitions = starts - 1};
    sets->listed = array_length(file, "set_classes", 4);
    sets->class_starts = take_array(file, "set_starts", 4, bounds, 1);
    sets->classes = take_array(file, "set_classes", 4, sets->listed, 1);
    sets->of_rows = take_array(file, "row_sets", 4, rows, 1);
    sets->starts = take_array(file, "partition_set_starts", 4, starts, 1);
    sets->in_partitions = take_array(file, "partition_sets", 4, pairs, 1);
    sets->labelled = take_array(file, "labelled", 4, (rows + SKETCH_BLOCK - 1) / SKETCH_BLOCK, 1);
    return is_sound(file) && bounds > 1 && starts > 1 && covers(sets->starts, sets->partitions, pairs);
}

size_t position_of(const Sketches *sketches, int64_t arrival) {
    const RowKeys keys = {.file = sketches->file, .rows = sketches->rows, .arrivals = sketches->row_arrivals};
    size_t row = row_with_arrival(&keys, arrival);
    bool found = row != SIZE_MAX && INTACT(sketches->file, sketches->positions + row, 1);
    return found && sketches->positions[row] < sketches->rows ? sketches->positions[row] : SIZE_MAX;
}

/* As `Sketches.points`. */
void decode_row(const Sketches *sketches, size_t position, float *point) {
    size_t padded = sketches->padded, low = 0, high = sketches->partitions;
    while (high - low > 1) *(sketches->starts[(low + high) / 2] <= position ? &low : &high) = (low + high) / 2;
    const uint8_t *codes = sketches->codes + position * (padded * 3 / 2), *halves = codes + padded;
    INTACT(sketches->file, codes, padded * 3 / 2);
    INTACT(sketches->file, sketches->factors + position, 1);
    const int8_t *centroid = sketches->centroids + low * padded;
    float step = sketches->factors[position].step, centroid_step = sketches->centroid_steps[low];
    for (size_t i = 0, j = padded / 2; i < padded / 2; i++, j++) {
        point[i] = step * (float)(16 * (int8_t)codes[i] + (halves[i] & 15)) + centroid_step * centroid[i];
        point[j] = step * (float)(16 * (int8_t)codes[j] + (halves[i] >> 4)) + centroid_step * centroid[j];
    }
}
