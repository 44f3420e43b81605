/* The arithmetic, once for each instruction set. */
#include "scan.h"

/* How many blocks ahead a plain scan asks for memory. It uses blocks up faster than a sift does. */
#define STREAM_AHEAD 96

/* Plain Hamming distance on one or two words gets its own copies of the loops, with no shifts and with the terms in
 * registers. PLAIN_n gives such a loop its terms and their number, in a form that the compiler can see through. */
INLINED int is_plain(const Term *terms, size_t count, size_t n) {
    return count == n && !terms[0].shift && !terms[n - 1].shift;
}
#define UNSHIFTED(term) {(term).bits, (term).mask, 0, (term).word}
#define PLAIN_1(terms) (const Term[]){UNSHIFTED(terms[0])}, 1
#define PLAIN_2(terms) (const Term[]){UNSHIFTED(terms[0]), UNSHIFTED(terms[1])}, 2

/* Each path gives loops.h a vector of 64-bit lanes, a count of the bits under a mask, a comparison that returns a bit a
 * lane, and a minimum. Distances are under 2^31. */
typedef uint64_t Vector_portable __attribute__((vector_size(8), aligned(8), may_alias));

INLINED Vector_portable count_portable(Vector_portable bits, uint64_t mask) {
    return (Vector_portable){(uint64_t)__builtin_popcountll(bits[0] & mask)};
}

INLINED uint64_t below_portable(Vector_portable values, int64_t bound) { return (int64_t)values[0] < bound; }

INLINED Vector_portable min_portable(Vector_portable a, Vector_portable b) { return a[0] < b[0] ? a : b; }

#define PATH(name) name##_portable
#define TARGET
#include "loops.h"

#ifdef __x86_64__
#include <immintrin.h>

#define PATH(name) name##_avx2
#define TARGET __attribute__((target("avx2")))
typedef uint64_t Vector_avx2 __attribute__((vector_size(32), aligned(8), may_alias));

/* A table look-up for each half of a byte. One table counts up from 4 and the other down, so that the sum of their
 * absolute differences adds the halves as well as the bytes. */
TARGET INLINED Vector_avx2 count_avx2(Vector_avx2 bits, uint64_t mask) {
    const __m256i up = _mm256_broadcastsi128_si256(_mm_setr_epi8(4, 5, 5, 6, 5, 6, 6, 7, 5, 6, 6, 7, 6, 7, 7, 8));
    const __m256i down = _mm256_broadcastsi128_si256(_mm_setr_epi8(4, 3, 3, 2, 3, 2, 2, 1, 3, 2, 2, 1, 2, 1, 1, 0));
    const Vector_avx2 masks = {mask, mask, mask, mask};
    const uint64_t halves = 0x0F0F0F0F0F0F0F0F;
    return (Vector_avx2)_mm256_sad_epu8(_mm256_shuffle_epi8(up, (__m256i)(bits & (masks & halves))),
                                        _mm256_shuffle_epi8(down, (__m256i)(bits >> 4 & (masks >> 4 & halves))));
}

TARGET INLINED uint64_t below_avx2(Vector_avx2 values, int64_t bound) {
    return (uint64_t)_mm256_movemask_pd((__m256d)_mm256_cmpgt_epi64(_mm256_set1_epi64x(bound), (__m256i)values));
}

TARGET INLINED Vector_avx2 min_avx2(Vector_avx2 a, Vector_avx2 b) {
    return (Vector_avx2)_mm256_min_epu32((__m256i)a, (__m256i)b);
}

#include "loops.h"

#define PATH(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512vpopcntdq")))
typedef uint64_t Vector_avx512 __attribute__((vector_size(64), aligned(8), may_alias));

TARGET INLINED Vector_avx512 count_avx512(Vector_avx512 bits, uint64_t mask) {
    return (Vector_avx512)_mm512_popcnt_epi64((__m512i)(bits & mask));
}

TARGET INLINED uint64_t below_avx512(Vector_avx512 values, int64_t bound) {
    return _mm512_cmpgt_epi64_mask(_mm512_set1_epi64(bound), (__m512i)values);
}

TARGET INLINED Vector_avx512 min_avx512(Vector_avx512 a, Vector_avx512 b) {
    return (Vector_avx512)_mm512_min_epu32((__m512i)a, (__m512i)b);
}

#include "loops.h"
#endif

#ifdef __aarch64__
#include <arm_neon.h>

#define PATH(name) name##_neon
#define TARGET
typedef uint64_t Vector_neon __attribute__((vector_size(16), aligned(8), may_alias));

INLINED Vector_neon count_neon(Vector_neon bits, uint64_t mask) {
    return (Vector_neon)vpaddlq_u32(vpaddlq_u16(vpaddlq_u8(vcntq_u8((uint8x16_t)(bits & mask)))));
}

INLINED uint64_t below_neon(Vector_neon values, int64_t bound) {
    return vaddvq_u64(vcltq_s64((int64x2_t)values, vdupq_n_s64(bound)) & (uint64x2_t){1, 2});
}

INLINED Vector_neon min_neon(Vector_neon a, Vector_neon b) {
    return (Vector_neon)vminq_u32((uint32x4_t)a, (uint32x4_t)b);
}

#include "loops.h"
#endif

const CodeLoops CODE_LOOPS[] = {
    [PORTABLE] = {measure_portable, sift_portable, pass_over_portable},
#ifdef __x86_64__
    [VECTORISED] = {measure_avx2, sift_avx2, pass_over_avx2},
    [AVX_512] = {measure_avx512, sift_avx512, pass_over_avx512},
#elif defined __aarch64__
    [VECTORISED] = {measure_neon, sift_neon, pass_over_neon},
#endif
};
