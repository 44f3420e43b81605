/* Puts like codes side by side, so that masks are tight. Any order gives the same results: this one gives them soon. */
#include <string.h>

#include "scan.h"

/* A split is chosen from this many codes, so that one word holds a bit of each. */
#define SAMPLE 64
/* How many bits are tried for a split. Twice as many save a search 3% of its blocks, and take a third longer. */
#define TRIED 4
/* What it costs, in the units of `gain`, to put a code on the wrong side so that a block is whole. */
#define STRAY_COST 0.075f
/* Of the table of recent cells, which is on the stack. A larger one saves more comparisons with every centre. */
#define CACHE_BITS 12

/* Baseline x86-64 has no instruction to count bits. Only Python sorts, and there Arrow needs it already. */
#ifdef __x86_64__
#define COUNTING __attribute__((target("popcnt")))
#else
#define COUNTING
#endif

COUNTING static uint16_t cell_of(uint64_t value, const uint64_t *centres, size_t count, const uint64_t bands[BANDS]) {
    size_t place = 0;
    for (size_t left = count; left > 1; left -= left / 2) place += centres[place + left / 2] <= value ? left / 2 : 0;
    if (centres[place] == value) return (uint16_t)(place * BANDS);
    uint32_t best = UINT32_MAX;
    for (uint32_t centre = 0; centre < count; centre++) {
        uint32_t key = (uint32_t)__builtin_popcountll(value ^ centres[centre]) << 16 | centre;
        if (key < best) best = key;
    }
    size_t nearest = best & 0xFFFF, band = 0;
    while (band < BANDS - 1 && (value ^ centres[nearest]) & ~bands[band]) band++;
    return (uint16_t)(nearest * BANDS + band);
}

void assign_cells(const uint64_t *values, size_t count, const uint64_t *centres, size_t centre_count,
                  const uint64_t bands[BANDS], uint16_t *cells) {
    /* Most values are one of a few, so recent answers are remembered. Every slot starts with the answer for 0. */
    uint64_t cached[1 << CACHE_BITS] = {0};
    uint16_t answers[1 << CACHE_BITS], of_zero = cell_of(0, centres, centre_count, bands);
    for (size_t slot = 0; slot < 1 << CACHE_BITS; slot++) answers[slot] = of_zero;
    for (size_t i = 0; i < count; i++) {
        uint64_t value = values[i], slot = value * 0x9E3779B97F4A7C15 >> (64 - CACHE_BITS);
        if (cached[slot] != value) {
            cached[slot] = value;
            answers[slot] = cell_of(value, centres, centre_count, bands);
        }
        cells[i] = answers[slot];
    }
}

typedef struct {
    const uint64_t *codes;
    size_t stride, words, fill;
    uint32_t *scratch, *sizes;
    size_t groups;
} Sorter;

INLINED void transpose(uint64_t rows[64]) {
    uint64_t mask = UINT32_MAX;
#pragma GCC unroll 6
    for (size_t step = 32; step; step >>= 1, mask ^= mask << step)
        for (size_t first = 0; first < 64; first += 2 * step)
            for (size_t i = first; i < first + step; i++) {
                uint64_t swapped = (rows[i] >> step ^ rows[i + step]) & mask;
                rows[i] ^= swapped << step;
                rows[i + step] ^= swapped;
            }
}

/* The bits that vary in a sample of codes. */
typedef struct {
    uint64_t columns[64 * MAX_WORDS]; /* a bit a sampled code */
    int bits[64 * MAX_WORDS], ones[64 * MAX_WORDS];
    int count, size;
} Sample;

INLINED void take_sample(const Sorter *sorter, const uint32_t *items, size_t count, Sample *sample) {
    size_t size = count < SAMPLE ? count : SAMPLE, step = (count << 8) / size;
    int varied = 0;
    for (size_t word = 0; word < sorter->words; word++) {
        uint64_t rows[SAMPLE] = {0}, varying = 0;
        for (size_t i = 0; i < size; i++) {
            rows[i] = sorter->codes[word * sorter->stride + items[i * step >> 8]];
            varying |= rows[i] ^ rows[0];
        }
        if (varying) transpose(rows);
        for (; varying; varying &= varying - 1, varied++) {
            int bit = __builtin_ctzll(varying);
            sample->columns[varied] = rows[bit];
            sample->bits[varied] = 64 * (int)word + bit;
            sample->ones[varied] = __builtin_popcountll(rows[bit]);
        }
    }
    sample->count = varied;
    sample->size = (int)size;
}

/* How far a split on one column lowers the variances of all, summed: a decision tree's Gini gain. */
INLINED float gain(const Sample *sample, int column) {
    int size = sample->size, ones = sample->ones[column], squares = 0;
    for (int other = 0; other < sample->count; other++) {
        int both = __builtin_popcountll(sample->columns[column] & sample->columns[other]);
        int covariance = size * both - ones * sample->ones[other];
        squares += covariance * covariance;
    }
    return (float)squares / (float)(size * size * ones * (size - ones));
}

/* The bit that says most about the others, of the few that cut most evenly; or -1 if the sampled codes are all one.
 * Where the sample is all the codes, an even cut is one that falls between two blocks.
 * It is not inlined, so that a Sample is not on the stack at every depth. */
COUNTING __attribute__((noinline)) static int choose_bit(const Sorter *sorter, const uint32_t *items, size_t count) {
    Sample sample;
    take_sample(sorter, items, count, &sample);
    int whole = count <= SAMPLE, fill = (int)sorter->fill, unevenness[SAMPLE], keys[64 * MAX_WORDS], best = -1;
    for (int ones = 0, cut = fill; ones < sample.size; ones++) {
        if (ones > cut + fill / 2 && cut + fill < sample.size) cut += fill;
        unevenness[sample.size - 1 - ones] = abs(ones + 1 - (whole ? cut : SAMPLE / 2));
    }
    for (int column = 0; column < sample.count; column++) keys[column] = unevenness[sample.ones[column]] << 16 | column;
    float best_score = 0;
    for (int tried = 0; tried < TRIED && tried < sample.count; tried++) {
        int key = INT32_MAX;
        for (int column = 0; column < sample.count; column++) key = keys[column] < key ? keys[column] : key;
        int column = key & 0xFFFF;
        keys[column] = INT32_MAX;
        float score = gain(&sample, column) - (whole ? STRAY_COST * (float)(key >> 16) : 0);
        if (best < 0 || score > best_score) best = sample.bits[column], best_score = score;
    }
    return best;
}

/* Moves the codes that lack the best bit to the front, and returns their number; or 0 if no bit was found. It is
 * stable, so equal codes stay in order of arrival, and a search can skip the later ones. */
static size_t partition(const Sorter *sorter, uint32_t *items, size_t count) {
    int bit = choose_bit(sorter, items, count);
    if (bit < 0) return 0;
    const uint64_t *word = sorter->codes + (size_t)bit / 64 * sorter->stride;
    size_t zeros = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t item = items[i];
        items[zeros] = sorter->scratch[i - zeros] = item;
        zeros += ~word[item] >> bit % 64 & 1;
    }
    memcpy(items + zeros, sorter->scratch, (count - zeros) * sizeof *items);
    return zeros;
}

/* Each cut moves to the nearest edge of a block. The few codes that this puts on the wrong side cost their blocks one
 * bit, where a block that lay across the cut would lose most. */
static void split_group(const Sorter *sorter, uint32_t *items, size_t count) {
    size_t fill = sorter->fill, zeros = count > fill ? partition(sorter, items, count) : 0;
    if (!zeros) return;
    size_t cut = (zeros + fill / 2) / fill * fill;
    cut = cut == 0 ? fill : cut >= count ? cut - fill : cut;
    split_group(sorter, items, cut);
    split_group(sorter, items + cut, count - cut);
}

/* Each level fixes a bit or halves the codes, which bounds the depth. */
static void split(Sorter *sorter, uint32_t *items, size_t count) {
    size_t most = GROUP * sorter->fill;
    if (count <= most) {
        split_group(sorter, items, count);
        sorter->sizes[sorter->groups++] = (uint32_t)count;
        return;
    }
    size_t cut = partition(sorter, items, count);
    if (!cut) cut = (count + most - 1) / most / 2 * most;
    split(sorter, items, cut);
    split(sorter, items + cut, count - cut);
}

size_t split_into_groups(const uint64_t *codes, size_t words, size_t count, size_t fill, uint32_t *order,
                         uint32_t *sizes) {
    Sorter sorter = {codes, count, words, fill, malloc(count * sizeof *order), sizes, 0};
    if (!sorter.scratch) return 0;
    for (size_t i = 0; i < count; i++) order[i] = (uint32_t)i;
    split(&sorter, order, count);
    free(sorter.scratch);
    return sorter.groups;
}
