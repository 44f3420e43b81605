/* The instruction sets that the core has loops for. */
#pragma once

#include <stdbool.h>

#define INLINED static inline __attribute__((always_inline))

/* A CPU that can run one can run those before it. VECTORISED is AVX2 with FMA, or NEON. */
typedef enum { PORTABLE, VECTORISED, AVX_512 } Path;

#ifdef __x86_64__
#define FOR_VECTORISED __attribute__((target("avx2,fma")))
#else
#define FOR_VECTORISED
#endif

static inline Path fastest_path(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return PORTABLE;
    bool has_bytes = __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni");
    return has_bytes && __builtin_cpu_supports("avx512vpopcntdq") ? AVX_512 : VECTORISED;
#elif defined __aarch64__
    return VECTORISED;
#else
    return PORTABLE;
#endif
}
