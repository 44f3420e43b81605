/* The CosineLoops that paths share. cosine_measure.c includes this for each, with PATH, TARGET and WIDTH defined. */
#define Ints PATH(Ints)
#define Floats PATH(Floats)
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));
typedef float Floats __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

TARGET static uint32_t PATH(sift)(const uint16_t sums[SKETCH_BLOCK], const float *biases, const float *scales,
                                  float step, float offset, float limit, float *restrict lowest) {
    uint32_t near = 0;
    for (size_t row = 0; row < SKETCH_BLOCK; row++) {
        lowest[row] = biases[row] - scales[row] * (step * sums[row] + offset);
        near |= ROW_BITS[row] & -(uint32_t)(lowest[row] <= limit);
    }
    return near;
}

TARGET INLINED Floats PATH(squared_gaps)(const float *point, Coded row, size_t at, Ints low) {
    Ints levels = 16 * (Ints)PATH(widen)(row.codes + at) + (low & 15), centroid = (Ints)PATH(widen)(row.centroid + at);
    Floats residual = *(const Floats *)(point + at) - row.centroid_step * __builtin_convertvector(centroid, Floats);
    Floats gaps = residual - row.step * __builtin_convertvector(levels, Floats);
    return gaps * gaps;
}

/* Every path sums in the same 16 lanes, so that a distance is the same on each. */
TARGET static float PATH(squared_distance)(const float *point, Coded row, size_t padded) {
    Floats sums[16 / WIDTH] = {0};
    for (size_t first = 0; first < padded / 2; first += 16)
        for (size_t i = 0, at = first; i < 16 / WIDTH; i++, at += WIDTH) {
            Ints low = (Ints)PATH(widen)(row.codes + padded + at);
            sums[i] +=
                PATH(squared_gaps)(point, row, at, low) + PATH(squared_gaps)(point, row, padded / 2 + at, low >> 4);
        }
    Four fours[4];
    memcpy(fours, sums, sizeof fours);
    Four total = (fours[0] + fours[2]) + (fours[1] + fours[3]);
    return (total[0] + total[2]) + (total[1] + total[3]);
}

#undef Ints
#undef Floats
#undef PATH
#undef TARGET
#undef WIDTH
