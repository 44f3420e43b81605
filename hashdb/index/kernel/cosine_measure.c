/* The cosine search's arithmetic, once for each instruction set. */
#include "cosine.h"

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

static uint32_t sift_portable(const uint16_t sums[SKETCH_BLOCK], const float *biases, const float *scales, float step,
                              float offset, float limit, float lowest[SKETCH_BLOCK]) {
    uint32_t near = 0;
    for (size_t row = 0; row < SKETCH_BLOCK; row++) {
        lowest[row] = biases[row] - scales[row] * (step * sums[row] + offset);
        near |= (uint32_t)(lowest[row] <= limit) << row;
    }
    return near;
}

static void centroid_dots_portable(const int8_t *centroids, size_t count, const int16_t *query, size_t padded,
                                   int32_t *dots) {
    for (size_t c = 0; c < count; c++, centroids += padded) {
        int32_t dot = 0;
        for (size_t i = 0; i < padded; i++) dot += centroids[i] * query[i];
        dots[c] = dot;
    }
}

/* Sums in the order that the vector paths do, so that a distance is the same on each. */
static float squared_distance_portable(const float *residual, const uint8_t *codes, float step, size_t padded) {
    const int8_t *high = (const int8_t *)codes;
    const uint8_t *low = codes + padded;
    size_t half = padded / 2;
    float first[8] = {0}, second[8] = {0}, total = 0;
    for (size_t at = 0; at < half; at += 8)
        for (size_t lane = 0; lane < 8; lane++) {
            size_t i = at + lane;
            float a = residual[i] - step * (float)(16 * high[i] + (low[i] & 15));
            float b = residual[half + i] - step * (float)(16 * high[half + i] + (low[i] >> 4));
            first[lane] += a * a, second[lane] += b * b;
        }
    for (size_t lane = 0; lane < 8; lane++) total += first[lane] + second[lane];
    return total;
}

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512f,avx512bw")))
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

AVX2 static uint32_t sift_avx2(const uint16_t sums[SKETCH_BLOCK], const float *biases, const float *scales, float step,
                               float offset, float limit, float lowest[SKETCH_BLOCK]) {
    uint32_t near = 0;
    for (size_t row = 0; row < SKETCH_BLOCK; row += 8) {
        __m256 sum = _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(LOAD_128(sums + row)));
        __m256 low = _mm256_loadu_ps(biases + row) - _mm256_loadu_ps(scales + row) * (step * sum + offset);
        _mm256_storeu_ps(lowest + row, low);
        near |= (uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(low, _mm256_set1_ps(limit), _CMP_LE_OQ)) << row;
    }
    return near;
}

AVX2 static void centroid_dots_avx2(const int8_t *centroids, size_t count, const int16_t *query, size_t padded,
                                    int32_t *dots) {
    for (size_t c = 0; c < count; c++, centroids += padded) {
        __m256i sum = _mm256_setzero_si256();
        for (size_t at = 0; at < padded; at += 64) {
            __builtin_prefetch(centroids + at + 2048);
            for (size_t i = at; i < at + 64; i += 16) {
                __m256i values = _mm256_cvtepi8_epi16(LOAD_128(centroids + i));
                sum = _mm256_add_epi32(sum, _mm256_madd_epi16(values, LOAD_256(query + i)));
            }
        }
        __m128i four = _mm_add_epi32(_mm256_castsi256_si128(sum), _mm256_extracti128_si256(sum, 1));
        __m128i two = _mm_add_epi32(four, _mm_srli_si128(four, 8));
        dots[c] = _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_srli_si128(two, 4)));
    }
}

AVX2 static inline __m256 squared_gaps(const float *residual, const uint8_t *high, __m256i low, float step) {
    __m256i levels = _mm256_or_si256(_mm256_slli_epi32(_mm256_cvtepi8_epi32(LOAD_64(high)), 4), low);
    __m256 gaps = _mm256_loadu_ps(residual) - step * _mm256_cvtepi32_ps(levels);
    return gaps * gaps;
}

AVX2 static float squared_distance_avx2(const float *residual, const uint8_t *codes, float step, size_t padded) {
    size_t half = padded / 2;
    __m256 first = _mm256_setzero_ps(), second = first;
    for (size_t i = 0; i < half; i += 8) {
        __m256i low = _mm256_cvtepu8_epi32(LOAD_64(codes + padded + i));
        first += squared_gaps(residual + i, codes + i, _mm256_and_si256(low, _mm256_set1_epi32(15)), step);
        second += squared_gaps(residual + half + i, codes + half + i, _mm256_srli_epi32(low, 4), step);
    }
    float total = 0;
    for (size_t lane = 0; lane < 8; lane++) total += first[lane] + second[lane];
    return total;
}

AVX512 static inline __m256i add_halves(__m512i sums) {
    return _mm256_add_epi16(_mm512_castsi512_si256(sums), _mm512_extracti64x4_epi64(sums, 1));
}

/* Two bytes of each row's signs at a time, one in each half of a register. */
AVX512 static void sum_tables_avx512(const uint8_t *signs, const uint8_t *ahead, const uint8_t *tables, size_t padded,
                                     uint16_t sums[SKETCH_BLOCK]) {
    const __m512i nibble = _mm512_set1_epi8(15);
    __m512i both = _mm512_setzero_si512(), odd = both;
    for (size_t at = 0; at < 4 * padded; at += 64) {
        __builtin_prefetch(ahead + at);
        __m512i bits = _mm512_loadu_si512(signs + at), four = _mm512_loadu_si512(tables + at);
        __m512i low = _mm512_shuffle_i32x4(four, four, 0xA0);  /* tables 0, 0, 2, 2 */
        __m512i high = _mm512_shuffle_i32x4(four, four, 0xF5); /* tables 1, 1, 3, 3 */
        low = _mm512_shuffle_epi8(low, _mm512_and_si512(bits, nibble));
        high = _mm512_shuffle_epi8(high, _mm512_and_si512(_mm512_srli_epi16(bits, 4), nibble));
        __m512i picked = _mm512_add_epi8(low, high);
        both = _mm512_add_epi16(both, picked);
        odd = _mm512_add_epi16(odd, _mm512_srli_epi16(picked, 8));
    }
    store_sums(add_halves(both), add_halves(odd), sums);
}

AVX512 static void centroid_dots_avx512(const int8_t *centroids, size_t count, const int16_t *query, size_t padded,
                                        int32_t *dots) {
    for (size_t c = 0; c < count; c++, centroids += padded) {
        __m512i sum = _mm512_setzero_si512();
        for (size_t i = 0; i < padded; i += 32) {
            __m512i values = _mm512_cvtepi8_epi16(LOAD_256(centroids + i));
            sum = _mm512_add_epi32(sum, _mm512_madd_epi16(values, _mm512_loadu_si512(query + i)));
        }
        dots[c] = _mm512_reduce_add_epi32(sum);
    }
}
#endif

size_t usable_cosine_paths(CosinePath paths[MAX_COSINE_PATHS]) {
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
        paths[count++] =
            (CosinePath){"avx512", sum_tables_avx512, sift_avx2, centroid_dots_avx512, squared_distance_avx2};
    if (__builtin_cpu_supports("avx2"))
        paths[count++] = (CosinePath){"avx2", sum_tables_avx2, sift_avx2, centroid_dots_avx2, squared_distance_avx2};
#endif
    paths[count++] =
        (CosinePath){"portable", sum_tables_portable, sift_portable, centroid_dots_portable, squared_distance_portable};
    return count;
}
