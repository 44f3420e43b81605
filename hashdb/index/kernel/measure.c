/* The arithmetic, once for each instruction set. */
#include "kernel.h"

typedef double Doubles __attribute__((vector_size(32), aligned(8), may_alias));
#define PRODUCTS(at) \
    ((Doubles){weights[at], weights[at + 1], weights[at + 2], weights[at + 3]} * *(const Doubles *)(inputs + at))

INLINED double dot(const float *weights, const double *inputs, size_t count) {
    Doubles a = {0}, b = {0}, c = {0}, d = {0};
    size_t i = 0;
    for (; i + 16 <= count; i += 16)
        a += PRODUCTS(i), b += PRODUCTS(i + 4), c += PRODUCTS(i + 8), d += PRODUCTS(i + 12);
    a = (a + b) + (c + d);
    double total = (a[0] + a[1]) + (a[2] + a[3]);
    for (; i < count; i++) total += weights[i] * inputs[i];
    return total;
}

#define CODES_AHEAD 1536

/* A loop around an inlined Measure, in which the compiler knows that the lanes are single codes, side by side. */
#define PASS_OVER(name, measure)                                                                                      \
    static size_t name(const uint64_t *codes, size_t stride, size_t words, size_t at, size_t end, const Query *query, \
                       uint64_t limit) {                                                                              \
        const size_t starts[AT_ONCE] = {0, BLOCK, 2 * BLOCK, 3 * BLOCK};                                              \
        uint64_t distances[LANES];                                                                                    \
        for (; at + LANES <= end; at += LANES) {                                                                      \
            if (at + CODES_AHEAD + LANES <= stride) prefetch(codes + at + CODES_AHEAD, LANES, stride, words);         \
            const Sets run = {codes + at, codes + at, stride};                                                        \
            if (measure(&run, starts, query->terms, query->count, limit, distances)) break;                           \
        }                                                                                                             \
        return at;                                                                                                    \
    }

static double dot_portable(const float *weights, const double *inputs, size_t count) {
    return dot(weights, inputs, count);
}

INLINED uint64_t measure_portable(const Sets *sets, const size_t starts[AT_ONCE], const Term *terms, size_t count,
                                  uint64_t limit, uint64_t distances[LANES]) {
    uint64_t near = 0;
    for (size_t lane = 0; lane < LANES; lane++) distances[lane] = 0;
    for (size_t t = 0; t < count; t++)
        for (size_t block = 0; block < AT_ONCE; block++) {
            const Term term = terms[t];
            size_t at = term.word * sets->stride + starts[block];
            const uint64_t *all = sets->all + at, *any = sets->any + at;
            for (size_t i = 0; i < BLOCK; i++) {
                uint64_t differ = (all[i] & ~term.bits) | (~any[i] & term.bits);
                distances[block * BLOCK + i] += (uint64_t)__builtin_popcountll(differ & term.mask) << term.shift;
            }
        }
    for (size_t lane = 0; lane < LANES; lane++) near |= (uint64_t)(distances[lane] <= limit) << lane;
    return near;
}

PASS_OVER(pass_over_portable, measure_portable)

#ifdef __x86_64__
#include <immintrin.h>

__attribute__((target("avx2"))) static double dot_avx2(const float *weights, const double *inputs, size_t count) {
    return dot(weights, inputs, count);
}

__attribute__((target("avx2"))) INLINED uint64_t measure_avx2(const Sets *sets, const size_t starts[AT_ONCE],
                                                              const Term *terms, size_t count, uint64_t limit,
                                                              uint64_t distances[LANES]) {
    const __m256i counts = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    const __m256i nibble = _mm256_set1_epi8(15), zero = _mm256_setzero_si256();
    const __m256i above = _mm256_set1_epi64x((long long)limit + 1);
    uint64_t near = 0;
    /* Two blocks at a time: their eight sums stay in registers. */
    for (size_t block = 0; block < AT_ONCE; block += 2) {
        __m256i sums[8] = {zero, zero, zero, zero, zero, zero, zero, zero};
        for (const Term *term = terms; term < terms + count; term++) {
            const uint64_t *all = sets->all + term->word * sets->stride, *any = sets->any + term->word * sets->stride;
            const __m256i wants_0 = _mm256_set1_epi64x((long long)(~term->bits & term->mask));
            const __m256i wants_1 = _mm256_set1_epi64x((long long)(term->bits & term->mask));
            const __m256i shift = _mm256_set1_epi64x((long long)term->shift);
#pragma GCC unroll 8
            for (size_t i = 0; i < 8; i++) {
                size_t at = starts[block + i / 4] + 4 * (i % 4);
                __m256i differ =
                    _mm256_or_si256(_mm256_and_si256(_mm256_loadu_si256((const __m256i *)(all + at)), wants_0),
                                    _mm256_andnot_si256(_mm256_loadu_si256((const __m256i *)(any + at)), wants_1));
                __m256i low = _mm256_shuffle_epi8(counts, _mm256_and_si256(differ, nibble));
                __m256i high = _mm256_shuffle_epi8(counts, _mm256_and_si256(_mm256_srli_epi16(differ, 4), nibble));
                __m256i differing = _mm256_sad_epu8(_mm256_add_epi8(low, high), zero);
                sums[i] = _mm256_add_epi64(sums[i], _mm256_sllv_epi64(differing, shift));
            }
        }
        __m256i least = sums[0];
#pragma GCC unroll 8
        for (size_t i = 1; i < 8; i++) least = _mm256_min_epu32(least, sums[i]);
        if (!_mm256_movemask_epi8(_mm256_cmpgt_epi64(above, least))) continue;
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; i++) {
            size_t lane = block * BLOCK + 4 * i;
            _mm256_storeu_si256((__m256i *)(distances + lane), sums[i]);
            near |= (uint64_t)_mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpgt_epi64(above, sums[i]))) << lane;
        }
    }
    return near;
}

__attribute__((target("avx512f,avx512vpopcntdq"))) INLINED uint64_t measure_avx512(const Sets *sets,
                                                                                   const size_t starts[AT_ONCE],
                                                                                   const Term *terms, size_t count,
                                                                                   uint64_t limit,
                                                                                   uint64_t distances[LANES]) {
    const __m512i zero = _mm512_setzero_si512(), most = _mm512_set1_epi64((long long)limit);
    __m512i sums[8] = {zero, zero, zero, zero, zero, zero, zero, zero};
    for (const Term *term = terms; term < terms + count; term++) {
        const uint64_t *all = sets->all + term->word * sets->stride, *any = sets->any + term->word * sets->stride;
        const __m512i bits = _mm512_set1_epi64((long long)term->bits), mask = _mm512_set1_epi64((long long)term->mask);
        const __m512i shift = _mm512_set1_epi64((long long)term->shift);
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; i++) {
            size_t at = starts[i / 2] + 8 * (i % 2);
            __m512i nearest = _mm512_loadu_si512(all + at);
            /* 0xD8 is bits ? any : all, the closest code the masks allow; 0x28 is (nearest ^ bits) & mask. */
            if (all != any) nearest = _mm512_ternarylogic_epi64(nearest, _mm512_loadu_si512(any + at), bits, 0xD8);
            __m512i differing = _mm512_popcnt_epi64(_mm512_ternarylogic_epi64(nearest, bits, mask, 0x28));
            sums[i] = _mm512_add_epi64(sums[i], _mm512_sllv_epi64(differing, shift));
        }
    }
    __m512i least = sums[0];
#pragma GCC unroll 8
    for (size_t i = 1; i < 8; i++) least = _mm512_min_epu64(least, sums[i]);
    if (!_mm512_cmple_epu64_mask(least, most)) return 0;
    uint64_t near = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; i++) {
        _mm512_storeu_si512(distances + 8 * i, sums[i]);
        near |= (uint64_t)_mm512_cmple_epu64_mask(sums[i], most) << 8 * i;
    }
    return near;
}

__attribute__((target("avx2"))) PASS_OVER(pass_over_avx2, measure_avx2)
__attribute__((target("avx512f,avx512vpopcntdq"))) PASS_OVER(pass_over_avx512, measure_avx512)
#endif

size_t usable_paths(Path paths[MAX_PATHS]) {
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vpopcntdq"))
        paths[count++] = (Path){"avx512", measure_avx512, pass_over_avx512, dot_avx2};
    if (__builtin_cpu_supports("avx2")) paths[count++] = (Path){"avx2", measure_avx2, pass_over_avx2, dot_avx2};
#endif
    paths[count++] = (Path){"portable", measure_portable, pass_over_portable, dot_portable};
    return count;
}
