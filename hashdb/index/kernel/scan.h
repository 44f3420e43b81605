/* Exact top-k search by weighted Hamming distance. Nothing in this folder knows about Python. */
#pragma once

#include "array_file.h"
#include "cpu.h"
#include "keys.h"

/* Codes lie word by word, so one vector load takes the same word of several codes, one code a lane. A block is the
 * fewest codes that a search can skip. A group is up to GROUP blocks of like codes. */
#define BLOCK 16
#define GROUP 64
#define MAX_WORDS 8
#define MAX_PLANES 16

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
    size_t leading;    /* the terms are in word order, and this many are of word 0; none if no other word has any */
    uint64_t farthest; /* the sum of the weights */
} Query;

/* A segment that is not sorted has no groups, and the last four arrays are not read. The scan trusts the arrays' sizes,
 * but nothing in them. */
typedef struct {
    ArrayFile *file;
    size_t words, blocks, groups;
    const uint64_t *codes;        /* [word][block][BLOCK] */
    const uint32_t *arrivals;     /* [block][BLOCK] */
    const uint16_t *allowed;      /* [block], a bit a code */
    const uint16_t *present;      /* what `allowed` is without a filter or a removed row; no block's is 0 */
    const uint64_t *block_masks;  /* [all, any][word][blocks + BLOCK]: the spare entries let a Measure overrun */
    const uint32_t *block_firsts; /* [block], its lowest arrival */
    const uint64_t *group_masks;  /* [all, any][word][groups + BLOCK] */
    const uint32_t *group_starts; /* [groups + 1], in blocks */
} CodeBlocks;

bool read_code_blocks(ArrayFile *file, CodeBlocks *blocks);

/* Sets of codes, each given by the bits that all of them set and the bits that any sets. With all == any each is one
 * code. An entry's words are `stride` apart. */
typedef struct {
    const uint64_t *all, *any;
    size_t stride;
} Sets;

INLINED Sets codes_of(const CodeBlocks *segment) {
    return (Sets){segment->codes, segment->codes, segment->blocks * BLOCK};
}

/* Least possible distances, which for one code are exact: over the leading terms, and over all terms. */
typedef struct {
    uint64_t leading[GROUP], total[GROUP];
} Bounds;

/* Bounds `count` entries from `first`, at most GROUP, and returns those at or below `limit`, a bit each. It leaves out
 * the terms before `skipped`, which is 0 or `query->leading`. It reads at least BLOCK entries. */
typedef uint64_t Measure(const Sets *sets, size_t first, size_t count, const Query *query, size_t skipped,
                         uint64_t limit, Bounds *bounds);

/* A block that may hold a hit, and the least that the leading terms add to the distance of any of its codes. */
typedef struct {
    uint32_t block, leading;
} Candidate;

/* How many blocks before its use memory is asked for: more hide its latency better, but the first so many of
 * a search get no warning. */
#define BLOCKS_AHEAD 32

/* Copies to `kept` the candidates with an allowed code that may still reach `limit` given their other terms, and
 * returns their number. Word 0 is not read if it leads. BLOCKS_AHEAD more candidates must follow the `count`, and are
 * only prefetched. */
typedef size_t Sift(const CodeBlocks *segment, const Candidate *candidates, size_t count, const Query *query,
                    uint64_t limit, Candidate *kept);

/* Returns the first block from `block` with an allowed code at or below `limit`, or else `end`. */
typedef size_t PassOver(const CodeBlocks *segment, size_t block, size_t end, const Query *query, uint64_t limit);

typedef struct {
    Measure *measure;
    Sift *sift;
    PassOver *pass_over;
} CodeLoops;

extern const CodeLoops CODE_LOOPS[]; /* [path] */

typedef struct {
    const int16_t *weights; /* [bits], and `base`, as `weigh` gives them */
    int64_t base;
    size_t bits, k;
    int32_t radius;
    size_t part, parts; /* each segment is searched in this one of so many shares */
} CodeQuery;

/* Sets `hits` to the nearest codes, in order, and gives how many blocks it read. The segments have `bits` bits. */
size_t nearest_codes(const CodeBlocks *segments, size_t count, const CodeQuery *asked, Path path, Keys *hits);

/* A value's cell is BANDS times the number of its nearest centre, plus the number of the first of `bands` that holds
 * every bit in which they differ. The first band is 0, the last is taken to hold all, and the centres ascend. */
#define BANDS 8
void assign_cells(const uint64_t *values, size_t count, const uint64_t *centres, size_t centre_count,
                  const uint64_t bands[BANDS], uint16_t *cells);

/* Orders `count` codes, laid out as [word][count], for blocks of `fill`. Writes their numbers to `order` and the size
 * of each group to `sizes`, both with room for `count`. Returns the number of groups, or 0 if memory ran out. */
size_t split_into_groups(const uint64_t *codes, size_t words, size_t count, size_t fill, uint32_t *order,
                         uint32_t *sizes);
