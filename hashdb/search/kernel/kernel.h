/* Exact top-k search by weighted Hamming distance. Only module.c knows about Python. */
#ifndef HASHDB_KERNEL_H
#define HASHDB_KERNEL_H

#include <stddef.h>
#include <stdint.h>

/* Codes lie word by word, in blocks of LANES, so one vector load takes the same word of several codes. */
#define LANES 64
#define MAX_WORDS 8
#define MAX_PLANES 16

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

/* Writes each lane's least possible distance, given the bits that all its codes set and the bits that any sets, and
 * returns the lanes at or below `limit`. With all == any a lane is one code, and the distance is exact.
 * A lane's words are `stride` apart. `distances` is undefined for the lanes not returned. */
typedef uint64_t Measure(const uint64_t *all, const uint64_t *any, size_t stride, const Term *terms, size_t count,
                         uint64_t limit, uint64_t distances[LANES]);

typedef struct {
    const char *name;
    Measure *measure;
} Path;

#define MAX_PATHS 3
/* Fills `paths` with those this CPU can run, fastest first, and returns their number. */
size_t usable_paths(Path paths[MAX_PATHS]);

/* A group is LANES blocks. The last three arrays are NULL unless the codes are arranged for pruning. */
typedef struct {
    size_t words, blocks;
    const uint64_t *codes;         /* [word][block][lane] */
    const uint32_t *arrivals;      /* [block][lane] */
    const uint64_t *allowed;       /* [block], a bit a lane */
    const uint64_t *block_masks;   /* [all, any][word][block], padded to whole groups */
    const uint32_t *block_firsts;  /* [block], its lowest arrival */
    const uint64_t *group_masks;   /* [all, any][word][group], padded to a multiple of LANES */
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
void scan(const Segment *segment, const Query *query, Measure *measure, size_t part, size_t parts, Best *best);

#endif
