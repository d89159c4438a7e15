// Shared by the AVX2 kernels.
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")

// Both kernels work on tiles of 6 rows by 16 columns: 12 of the 16 registers hold sums.
enum { TILE_ROWS = 6, PANEL = 16 };

// Calls `function(rows, ...)` with `rows` as a constant, so that each tile height gets its own unrolled loop.
#define WITH_ROWS(rows, function, ...)          \
    switch (rows) {                             \
        case 1: function(1, __VA_ARGS__); break; \
        case 2: function(2, __VA_ARGS__); break; \
        case 3: function(3, __VA_ARGS__); break; \
        case 4: function(4, __VA_ARGS__); break; \
        case 5: function(5, __VA_ARGS__); break; \
        default: function(6, __VA_ARGS__);      \
    }

// The OpenMP runtime that torch has loaded. A second pool of spinning threads would fight torch's for the cores.
void GOMP_parallel(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
void GOMP_barrier(void);
int omp_get_thread_num(void);
int omp_get_num_threads(void);

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Waking a thread costs about as much as this many multiply-adds.
INLINE int threads_for(int64_t work, int threads) { return (int)min(threads, 1 + work / 200000); }

INLINE float sum_lanes(__m256 v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE float max_lanes(__m256 v) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
}

INLINE __m256 absolute(__m256 v) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), v); }

// All bits set in the first `count` lanes.
INLINE __m256i first_lanes(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)min(count, 8)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, where seven terms of the series reach float32's precision. NaN stays NaN.
INLINE __m256 exponential(__m256 x) {
    x = _mm256_min_ps(_mm256_set1_ps(80), _mm256_max_ps(_mm256_set1_ps(-60), x));  // Clear of slow subnormals.
    __m256 n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    __m256 series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    __m256i power = _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127)), 23);
    return series * _mm256_castsi256_ps(power);
}
