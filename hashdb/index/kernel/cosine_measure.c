/* The cosine search's arithmetic, once for each instruction set. */
/* Fused multiplies and adds would round a distance differently on the paths that have them. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif
#include "cosine.h"

typedef float Four __attribute__((vector_size(16)));
typedef int32_t FourInts __attribute__((vector_size(16)));

/* As a table, so that `sift` is vectorised where lanes cannot each have their own shift. */
#define FOUR_BITS(first) 1u << (first), 2u << (first), 4u << (first), 8u << (first)
static const uint32_t ROW_BITS[SKETCH_BLOCK] = {FOUR_BITS(0),  FOUR_BITS(4),  FOUR_BITS(8),  FOUR_BITS(12),
                                                FOUR_BITS(16), FOUR_BITS(20), FOUR_BITS(24), FOUR_BITS(28)};

static void sum_tables_portable(const uint8_t *signs, const uint8_t *ahead, const uint8_t *tables, size_t padded,
                                uint16_t sums[SKETCH_BLOCK]) {
    for (size_t row = 0; row < SKETCH_BLOCK; row++) {
        unsigned sum = 0;
        __builtin_prefetch(ahead + row * padded / 8);
        for (size_t byte = 0; byte < padded / 8; byte++) {
            uint8_t bits = signs[byte * SKETCH_BLOCK + row];
            sum += tables[32 * byte + (bits & 15)] + tables[32 * byte + 16 + (bits >> 4)];
        }
        sums[row] = (uint16_t)sum;
    }
}

static void centroid_dots_portable(const int8_t *group, const int8_t *query, size_t padded, int32_t dots[ROUTE_GROUP]) {
    memset(dots, 0, 4 * ROUTE_GROUP);
    for (const int8_t *own = query; own < query + padded; own += 4)
        for (size_t c = 0; c < ROUTE_GROUP; c++, group += 4)
            dots[c] += group[0] * own[0] + group[1] * own[1] + group[2] * own[2] + group[3] * own[3];
}

INLINED int32_t four_bytes(const int8_t *bytes) {
    int32_t four;
    memcpy(&four, bytes, 4);
    return four;
}

/* Each path gives cosine_loops.h a way to load WIDTH bytes as 32-bit integers. */
INLINED FourInts widen_portable(const int8_t *bytes) { return (FourInts){bytes[0], bytes[1], bytes[2], bytes[3]}; }

#define PATH(name) name##_portable
#define TARGET
#define WIDTH 4
#include "cosine_loops.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi,avx512vnni")))
#define LOAD_64(from) _mm_loadl_epi64((const __m128i *)(from))
#define LOAD_128(from) _mm_loadu_si128((const __m128i *)(from))
#define LOAD_256(from) _mm256_loadu_si256((const __m256i *)(from))

/* Bytes are summed in 16-bit lanes: `both` has an even row plus 256 times the next, modulo 2^16, and `odd` the next. */
AVX2 static inline void store_sums(__m256i both, __m256i odd, uint16_t sums[SKETCH_BLOCK]) {
    __m256i even = _mm256_sub_epi16(both, _mm256_slli_epi16(odd, 8));
    __m256i low = _mm256_unpacklo_epi16(even, odd), high = _mm256_unpackhi_epi16(even, odd);
    _mm256_storeu_si256((__m256i *)sums, _mm256_permute2x128_si256(low, high, 0x20));
    _mm256_storeu_si256((__m256i *)(sums + 16), _mm256_permute2x128_si256(low, high, 0x31));
}

AVX2 static void sum_tables_avx2(const uint8_t *signs, const uint8_t *ahead, const uint8_t *tables, size_t padded,
                                 uint16_t sums[SKETCH_BLOCK]) {
    const __m256i nibble = _mm256_set1_epi8(15);
    __m256i both = _mm256_setzero_si256(), odd = both;
#pragma GCC unroll 4
    for (size_t at = 0; at < 4 * padded; at += 32) {
        __builtin_prefetch(ahead + at);
        __m256i bits = LOAD_256(signs + at);
        __m256i low = _mm256_broadcastsi128_si256(LOAD_128(tables + at));
        __m256i high = _mm256_broadcastsi128_si256(LOAD_128(tables + at + 16));
        low = _mm256_shuffle_epi8(low, _mm256_and_si256(bits, nibble));
        high = _mm256_shuffle_epi8(high, _mm256_and_si256(_mm256_srli_epi16(bits, 4), nibble));
        __m256i picked = _mm256_add_epi8(low, high);
        both = _mm256_add_epi16(both, picked);
        odd = _mm256_add_epi16(odd, _mm256_srli_epi16(picked, 8));
    }
    store_sums(both, odd, sums);
}

/* One side of a product has to be unsigned, so the other takes its sign. */
AVX2 static void centroid_dots_avx2(const int8_t *group, const int8_t *query, size_t padded,
                                    int32_t dots[ROUTE_GROUP]) {
    __m256i sums[8] = {0};
    for (size_t at = 0; at < padded; at += 4) {
        __m256i own = _mm256_set1_epi32(four_bytes(query + at));
        for (size_t i = 0; i < 8; i++, group += 32) {
            __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(own), _mm256_sign_epi8(LOAD_256(group), own));
            sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        }
    }
    memcpy(dots, sums, sizeof sums);
}

AVX2 INLINED __m256i widen_avx2(const int8_t *bytes) { return _mm256_cvtepi8_epi32(LOAD_64(bytes)); }

#define PATH(name) name##_avx2
#define TARGET AVX2
#define WIDTH 8
#include "cosine_loops.h"

AVX512 static inline __m256i add_halves(__m512i sums) {
    return _mm256_add_epi16(_mm512_castsi512_si256(sums), _mm512_extracti64x4_epi64(sums, 1));
}

/* Two bytes of each row's signs at a time, one in each half of a register. */
AVX512 static void sum_tables_avx512(const uint8_t *signs, const uint8_t *ahead, const uint8_t *tables, size_t padded,
                                     uint16_t sums[SKETCH_BLOCK]) {
    const __m512i nibble = _mm512_set1_epi8(15);
    const __m512i first = _mm512_maskz_set1_epi8(~0ull << 32, 32), second = first | _mm512_set1_epi8(16);
    __m512i both = _mm512_setzero_si512(), odd = both;
#pragma GCC unroll 4
    for (size_t at = 0; at < 4 * padded; at += 64) {
        __builtin_prefetch(ahead + at);
        __m512i bits = _mm512_loadu_si512(signs + at), four = _mm512_loadu_si512(tables + at);
        __m512i low = _mm512_permutexvar_epi8((bits & nibble) | first, four);
        __m512i high = _mm512_permutexvar_epi8((_mm512_srli_epi16(bits, 4) & nibble) | second, four);
        __m512i picked = _mm512_add_epi8(low, high);
        both = _mm512_add_epi16(both, picked);
        odd = _mm512_add_epi16(odd, _mm512_srli_epi16(picked, 8));
    }
    store_sums(add_halves(both), add_halves(odd), sums);
}

/* The centroids are made unsigned by adding 128. Two sets of sums take turns, since each has to wait for its last. */
AVX512 static void centroid_dots_avx512(const int8_t *group, const int8_t *query, size_t padded,
                                        int32_t dots[ROUTE_GROUP]) {
    const __m512i top = _mm512_set1_epi8(-128);
    __m512i added = {0};
    __v16si sums[8] = {0}; /* as __m512i, GCC would copy each at every step */
    for (size_t at = 0; at < padded; at += 64) added = _mm512_dpbusd_epi32(added, top, _mm512_loadu_si512(query + at));
    for (size_t at = 0; at < padded; at += 8)
        for (size_t i = 0; i < 8; i++, group += 64)
            sums[i] = (__v16si)_mm512_dpbusd_epi32((__m512i)sums[i], _mm512_loadu_si512(group) ^ top,
                                                   _mm512_set1_epi32(four_bytes(query + at + i / 4 * 4)));
    for (size_t i = 0; i < 4; i++)
        _mm512_storeu_si512(dots + 16 * i, (__m512i)(sums[i] + sums[4 + i] - _mm512_reduce_add_epi32(added)));
}

AVX512 INLINED __m512i widen_avx512(const int8_t *bytes) { return _mm512_cvtepi8_epi32(LOAD_128(bytes)); }

#define PATH(name) name##_avx512
#define TARGET AVX512
#define WIDTH 16
#include "cosine_loops.h"
#endif

#ifdef __aarch64__
#include <arm_neon.h>

static void sum_tables_neon(const uint8_t *signs, const uint8_t *ahead, const uint8_t *tables, size_t padded,
                            uint16_t sums[SKETCH_BLOCK]) {
    uint16x8x4_t totals = {0};
    for (size_t at = 0; at < 4 * padded; at += 32) {
        __builtin_prefetch(ahead + at);
        uint8x16_t low = vld1q_u8(tables + at), high = vld1q_u8(tables + at + 16);
        for (size_t half = 0; half < 2; half++) {
            uint8x16_t bits = vld1q_u8(signs + at + 16 * half);
            uint8x16_t picked = vqtbl1q_u8(low, bits & 15) + vqtbl1q_u8(high, bits >> 4);
            totals.val[2 * half] = vaddw_u8(totals.val[2 * half], vget_low_u8(picked));
            totals.val[2 * half + 1] = vaddw_high_u8(totals.val[2 * half + 1], picked);
        }
    }
    vst1q_u16_x4(sums, totals);
}

static void centroid_dots_neon(const int8_t *group, const int8_t *query, size_t padded, int32_t dots[ROUTE_GROUP]) {
    int32x4_t sums[16] = {0};
    for (size_t at = 0; at < padded; at += 4) {
        int8x16_t own = vreinterpretq_s8_s32(vdupq_n_s32(four_bytes(query + at)));
        for (size_t i = 0; i < 16; i++, group += 16) {
            int8x16_t values = vld1q_s8(group);
            int16x8_t low = vmull_s8(vget_low_s8(values), vget_low_s8(own));
            sums[i] = vpadalq_s16(sums[i], vpaddq_s16(low, vmull_high_s8(values, own)));
        }
    }
    memcpy(dots, sums, sizeof sums);
}

INLINED int32x4_t widen_neon(const int8_t *bytes) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four_bytes(bytes))))));
}

#define PATH(name) name##_neon
#define TARGET
#define WIDTH 4
#include "cosine_loops.h"
#endif

const CosineLoops COSINE_LOOPS[] = {
    [PORTABLE] = {sum_tables_portable, sift_portable, centroid_dots_portable, squared_distance_portable},
#ifdef __x86_64__
    [VECTORISED] = {sum_tables_avx2, sift_avx2, centroid_dots_avx2, squared_distance_avx2},
    [AVX_512] = {sum_tables_avx512, sift_avx512, centroid_dots_avx512, squared_distance_avx512},
#elif defined __aarch64__
    [VECTORISED] = {sum_tables_neon, sift_neon, centroid_dots_neon, squared_distance_neon},
#endif
};
