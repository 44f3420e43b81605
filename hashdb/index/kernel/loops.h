/* The CodeLoops of a path. measure.c includes this once for each, with PATH and TARGET defined. */
#define Vector PATH(Vector)
#define WIDTH (sizeof(Vector) / sizeof(uint64_t))
#define VECTORS (BLOCK / WIDTH)
#define EACH_VECTOR _Pragma("GCC unroll 16") for (size_t i = 0; i < VECTORS; i++)

/* How many of a term's bits must differ, for the i-th vector of entries from `first`. */
TARGET INLINED Vector PATH(differing)(Sets sets, int single_codes, size_t first, size_t i, Term term) {
    size_t at = term.word * sets.stride + first + i * WIDTH;
    Vector all = *(const Vector *)(sets.all + at), any = *(const Vector *)(sets.any + at);
    return PATH(count)(single_codes ? all ^ term.bits : (all ^ term.bits) & (any ^ term.bits), term.mask);
}

/* Adds terms to the sums of the BLOCK entries from `first`. */
TARGET INLINED void PATH(add)(Vector sums[VECTORS], Sets sets, int single_codes, size_t first, const Term *terms,
                              size_t count) {
    for (size_t t = 0; t < count; t++) {
        const Term term = terms[t];
        const Vector shift = (Vector){0} + term.shift;
        EACH_VECTOR sums[i] += PATH(differing)(sets, single_codes, first, i, term) << shift;
    }
}

TARGET INLINED uint64_t PATH(within)(const Vector sums[VECTORS], int64_t limit) {
    uint64_t lanes = 0;
    EACH_VECTOR lanes |= PATH(below)(sums[i], limit + 1) << i * WIDTH;
    return lanes;
}

/* Whether the terms add up to at most `limit` for an allowed code of a block. */
TARGET INLINED int PATH(reaches)(const CodeBlocks *segment, size_t block, const Term *terms, size_t count,
                                 int64_t limit) {
    Vector sums[VECTORS] = {0};
    PATH(add)(sums, codes_of(segment), 1, block * BLOCK, terms, count);
    Vector least = sums[0];
    EACH_VECTOR least = PATH(min)(least, sums[i]);
    return __builtin_expect(PATH(below)(least, limit + 1) != 0, 0) &&
           PATH(within)(sums, limit) & segment->allowed[block];
}

TARGET INLINED uint64_t PATH(measure_with)(const Term *terms, size_t term_count, size_t leading, Sets sets,
                                           size_t first, size_t count, uint64_t limit, Bounds *bounds) {
    uint64_t near = 0;
    for (size_t run = 0; run < count; run += BLOCK) {
        /* The last run overlaps the one before it, so that it loads nothing that was not asked for. */
        size_t at = run && run + BLOCK > count ? count - BLOCK : run;
        Vector sums[VECTORS] = {0};
        PATH(add)(sums, sets, 0, first + at, terms, leading);
        EACH_VECTOR((Vector *)(bounds->leading + at))[i] = sums[i];
        PATH(add)(sums, sets, 0, first + at, terms + leading, term_count - leading);
        EACH_VECTOR((Vector *)(bounds->total + at))[i] = sums[i];
        near |= PATH(within)(sums, (int64_t)limit) << at;
    }
    return count < BLOCK ? near & ((1u << count) - 1) : near;
}

TARGET static uint64_t PATH(measure)(const Sets *sets, size_t first, size_t count, const Query *query, size_t skipped,
                                     uint64_t limit, Bounds *bounds) {
    const Term *terms = query->terms + skipped;
    size_t term_count = query->count - skipped, leading = query->leading - skipped;
    if (is_plain(terms, term_count, 1))
        return PATH(measure_with)(PLAIN_1(terms), 0, *sets, first, count, limit, bounds);
    if (is_plain(terms, term_count, 2) && leading == 1)
        return PATH(measure_with)(PLAIN_2(terms), 1, *sets, first, count, limit, bounds);
    return PATH(measure_with)(terms, term_count, leading, *sets, first, count, limit, bounds);
}

TARGET INLINED size_t PATH(sift_with)(const Term *terms, size_t term_count, size_t first_word, size_t words,
                                      CodeBlocks segment, const Candidate *candidates, size_t count, uint64_t limit,
                                      Candidate *kept) {
    size_t found = 0, stride = segment.blocks * BLOCK;
    for (size_t at = 0; at < count; at++) {
        size_t coming = candidates[at + BLOCKS_AHEAD].block;
        prefetch(segment.codes + first_word * stride + coming * BLOCK, BLOCK, stride, words);
        if (PATH(reaches)(&segment, candidates[at].block, terms, term_count, (int64_t)limit - candidates[at].leading))
            kept[found++] = candidates[at];
    }
    return found;
}

TARGET static size_t PATH(sift)(const CodeBlocks *segment, const Candidate *candidates, size_t count,
                                const Query *query, uint64_t limit, Candidate *kept) {
    const Term *terms = query->terms + query->leading;
    size_t term_count = query->count - query->leading, first_word = query->leading > 0;
    if (is_plain(terms, term_count, 1))
        return PATH(sift_with)(PLAIN_1(terms), terms->word, 1, *segment, candidates, count, limit, kept);
    return PATH(sift_with)(terms, term_count, first_word, segment->words - first_word, *segment, candidates, count,
                           limit, kept);
}

TARGET INLINED size_t PATH(pass_over_with)(const Term *terms, size_t term_count, size_t words, CodeBlocks segment,
                                           size_t block, size_t end, uint64_t limit) {
    for (; block < end; block++) {
        if (block + STREAM_AHEAD < segment.blocks)
            prefetch(segment.codes + (block + STREAM_AHEAD) * BLOCK, BLOCK, segment.blocks * BLOCK, words);
        if (PATH(reaches)(&segment, block, terms, term_count, (int64_t)limit)) break;
    }
    return block;
}

TARGET static size_t PATH(pass_over)(const CodeBlocks *segment, size_t block, size_t end, const Query *query,
                                     uint64_t limit) {
    const Term *terms = query->terms;
    if (is_plain(terms, query->count, 1) && segment->words == 1)
        return PATH(pass_over_with)(PLAIN_1(terms), 1, *segment, block, end, limit);
    if (is_plain(terms, query->count, 2) && segment->words == 2)
        return PATH(pass_over_with)(PLAIN_2(terms), 2, *segment, block, end, limit);
    return PATH(pass_over_with)(terms, query->count, segment->words, *segment, block, end, limit);
}

#undef Vector
#undef WIDTH
#undef VECTORS
#undef EACH_VECTOR
#undef PATH
#undef TARGET
