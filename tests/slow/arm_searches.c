/* For test_arm.py: arm_searches PATH KIND PART QUERIES prints each query's hits, as arrivals and distances. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cosine.h"
#include "scan.h"

static void *contents(const char *name, size_t *size) {
    FILE *file = fopen(name, "rb");
    void *bytes = aligned_alloc(64, 1 << 24);
    *size = fread(bytes, 1, 1 << 24, file);
    fclose(file);
    return bytes;
}

/* The queries are float32 vectors. Each is searched by every metric. */
static bool by_sketches(Path path, ArrayFile *file, const float *queries, size_t size) {
    Sketches sketches;
    if (!read_sketches(file, &sketches)) return false;
    for (size_t at = 0; at < size / 4; at += sketches.width)
        for (Metric metric = BY_COSINE; metric <= BY_DOT; metric++) {
            const CosineQuery query = {queries + at, sketches.width, 10, INFINITY, 1, false, metric};
            Keys hits;
            nearest_by_cosine(&(CosineSegment){.sketches = &sketches}, 1, &query, path, &hits);
            for (size_t i = 0; i < hits.count; i++)
                printf("%u %.9g\n", (uint32_t)hits.keys[i], distance_of(hits.keys[i]));
        }
    return true;
}

/* The queries are int16 weights. */
static bool by_codes(Path path, ArrayFile *file, const int16_t *weights, size_t size) {
    CodeBlocks blocks;
    if (!read_code_blocks(file, &blocks)) return false;
    for (size_t bits = 64 * blocks.words, at = 0; at < size / 2; at += bits) {
        Keys hits;
        nearest_codes(&blocks, 1, &(CodeQuery){weights + at, 0, bits, 10, INT32_MAX, 0, 1}, path, &hits);
        for (size_t i = 0; i < hits.count; i++) printf("%u %lu\n", (uint32_t)hits.keys[i], hits.keys[i] >> 32);
    }
    return true;
}

int main(int count, char **arguments) {
    size_t size;
    ArrayFile file;
    const void *part = contents(arguments[count - 2], &size);
    if (!open_array_file(&file, part, size)) return 1;
    const void *queries = contents(arguments[count - 1], &size);
    Path path = strcmp(arguments[1], "neon") ? PORTABLE : VECTORISED;
    if (path > fastest_path()) return 1;
    return !(strcmp(arguments[2], "codes") ? by_sketches(path, &file, queries, size)
                                           : by_codes(path, &file, queries, size));
}
