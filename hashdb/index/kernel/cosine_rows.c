/* Single rows of a segment, as `Sketches.points` decodes them. */
#include "cosine.h"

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
