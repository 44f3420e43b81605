/* Exact top-k search by weighted Hamming distance. Only module.c knows about Python. */
#ifndef HASHDB_KERNEL_H
#define HASHDB_KERNEL_H

#include <stddef.h>
#include <stdint.h>

/* Codes lie word by word, so one vector load takes the same word of several codes. A block is the fewest codes that a
 * search can skip, and distances are taken a few blocks at a time, one code a lane. A group is LANES blocks. */
#define BLOCK 16
#define AT_ONCE 4
#define LANES (BLOCK * AT_ONCE)
#define MAX_WORDS 8
#define MAX_PLANES 16

#define INLINED static inline __attribute__((always_inline))

/* One core waits on memory's latency long before it uses up the bandwidth, so memory is asked for ahead of its use.
 * GCC drops a call to a function that only prefetches, unless it is inlined. */
INLINED void prefetch(const uint64_t *first, size_t count, size_t stride, size_t words) {
    for (size_t word = 0; word < words; word++)
        for (size_t i = 0; i < count; i += 8) __builtin_prefetch(first + word * stride + i);
}

/* One bit plane of one word's weights: popcount((code[word] ^ bits) & mask) << shift. */
typedef struct {
    uint64_t bits, mask, shift;
    size_t word;
} Term;

typedef struct {
    Term terms[MAX_WORDS * MAX_PLANES];
    size_t count;
    size_t leading; /* the terms are in word order, and this many are of word 0 */
} Query;

/* Sets of codes, each given by the bits that all of them set and the bits that any sets. With all == any each is one
 * code. An entry's words are `stride` apart. */
typedef struct {
    const uint64_t *all, *any;
    size_t stride;
} Sets;

/* Takes the BLOCK entries from each of `starts` as its lanes. Writes each lane's least possible distance, which for one
 * code is exact, and returns the lanes at or below `limit`. `distances` is undefined for the other lanes. */
typedef uint64_t Measure(const Sets *sets, const size_t starts[AT_ONCE], const Term *terms, size_t count,
                         uint64_t limit, uint64_t distances[LANES]);

/* Passes over runs of LANES codes from `at`, and returns where the first with a distance at or below `limit` starts, or
 * else where fewer than LANES are left before `end`. */
typedef size_t PassOver(const uint64_t *codes, size_t stride, size_t words, size_t at, size_t end, const Query *query,
                        uint64_t limit);

/* The dot product of float32 weights and float64 inputs, in float64. */
typedef double Dot(const float *weights, const double *inputs, size_t count);

typedef struct {
    const char *name;
    Measure *measure;
    PassOver *pass_over;
    Dot *dot;
} Path;

#define MAX_PATHS 3
/* Fills `paths` with those this CPU can run, fastest first, and returns their number. */
size_t usable_paths(Path paths[MAX_PATHS]);

/* The last three arrays are NULL unless the codes are arranged for pruning. */
typedef struct {
    size_t words, blocks;
    const uint64_t *codes;        /* [word][block][BLOCK] */
    const uint32_t *arrivals;     /* [block][BLOCK] */
    const uint16_t *allowed;      /* [block], a bit a code */
    const uint64_t *block_masks;  /* [all, any][word][block], padded to a multiple of LANES */
    const uint32_t *block_firsts; /* [block], its lowest arrival */
    const uint64_t *group_masks;  /* [all, any][word][group], padded likewise */
} Segment;

/* The k lowest keys so far. A key is distance << 32 | arrival, so its order is the order of results. */
typedef struct {
    uint64_t *keys;
    size_t count, room, k;
    uint64_t worst; /* only a lower key can enter */
    size_t blocks_read;
    int out_of_memory;
} Best;

/* weights[b] > 0 asks for a 1 in bit b, and a code that differs there pays |weights[b]|. */
void prepare_query(Query *query, const int16_t *weights, size_t bits);

/* Offers `best` the codes of one of `parts` shares of the segment. */
void scan(const Segment *segment, const Query *query, const Path *path, size_t part, size_t parts, Best *best);

#endif
