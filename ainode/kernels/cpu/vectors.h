// Vectors of floats and integers for AVX-512, AVX2 and NEON. On NEON, each takes two registers.
#pragma once

#include <stdint.h>

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

#ifdef __AVX512BW__
#define LANES 16
#else
#define LANES 8
#endif

// These types need no alignment, and may alias memory of any type.
#define VECTOR_OF(type, count) type __attribute__((vector_size(count * sizeof(type)), aligned(1), may_alias))
typedef VECTOR_OF(float, LANES) Floats;
typedef VECTOR_OF(_Float16, LANES) Halves;
typedef VECTOR_OF(int32_t, LANES) Ints;
typedef VECTOR_OF(int16_t, LANES) Shorts;
typedef VECTOR_OF(int16_t, 2 * LANES) ShortPairs;
typedef VECTOR_OF(float, 4) FourFloats;

INLINE Floats load(const float *at) { return *(const Floats *)at; }
INLINE void store(float *at, Floats v) { *(Floats *)at = v; }
INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats absolute(Floats v) { return (Floats)((Ints)v & INT32_MAX); }

// `LANE_LIST(i)` is 0 ^ i, 1 ^ i, ... for all lanes. `SWAPPED` exchanges the lanes that are `distance` apart.
#define EIGHT_LANES(i) 0 ^ (i), 1 ^ (i), 2 ^ (i), 3 ^ (i), 4 ^ (i), 5 ^ (i), 6 ^ (i), 7 ^ (i)
#if LANES == 16
#define LANE_LIST(i) EIGHT_LANES(i), EIGHT_LANES(8 ^ (i))
#else
#define LANE_LIST(i) EIGHT_LANES(i)
#endif
#define SWAPPED(v, distance) __builtin_shufflevector(v, v, LANE_LIST(distance))

// In each 16 bytes, `zip_low` pairs the first four 16-bit numbers of `a` with those of `b`, and `zip_high` the last four.
#define ZIP_FOUR(i) i, i + 2 * LANES, i + 1, i + 1 + 2 * LANES, i + 2, i + 2 + 2 * LANES, i + 3, i + 3 + 2 * LANES
#if LANES == 16
#define ZIP_LIST(i) ZIP_FOUR(i), ZIP_FOUR(i + 8), ZIP_FOUR(i + 16), ZIP_FOUR(i + 24)
#else
#define ZIP_LIST(i) ZIP_FOUR(i), ZIP_FOUR(i + 8)
#endif
INLINE Ints zip_low(Ints a, Ints b) { return (Ints)__builtin_shufflevector((ShortPairs)a, (ShortPairs)b, ZIP_LIST(0)); }
INLINE Ints zip_high(Ints a, Ints b) { return (Ints)__builtin_shufflevector((ShortPairs)a, (ShortPairs)b, ZIP_LIST(4)); }

// `larger` and `smaller` return NaN if their second argument is NaN. `nonzero_lanes` has a bit for each lane.
// `load_first` reads only the first `count` lanes, which may be none or more than there are, and gives zeros in the others.
#if defined(__aarch64__)
INLINE Floats larger(Floats a, Floats b) { return __builtin_elementwise_maximum(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return __builtin_elementwise_minimum(a, b); }
INLINE uint64_t nonzero_lanes(Floats v) { return __builtin_reduce_add((v != 0) & (1 << (Ints){LANE_LIST(0)})); }

INLINE Ints rounded(Floats v) {
    int32x4_t low = vcvtnq_s32_f32(__builtin_shufflevector(v, v, 0, 1, 2, 3));
    int32x4_t high = vcvtnq_s32_f32(__builtin_shufflevector(v, v, 4, 5, 6, 7));
    return __builtin_shufflevector(low, high, LANE_LIST(0));
}

INLINE Floats load_first(const float *at, int64_t count) {
    if (count >= LANES) return load(at);
    Floats v = {0};
    for (int i = 0; i < count; i++) v[i] = at[i];
    return v;
}
#elif LANES == 16
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE uint64_t nonzero_lanes(Floats v) { return _mm512_cmpneq_ps_mask(v, splat(0)); }
INLINE Ints rounded(Floats v) { return (Ints)_mm512_cvtps_epi32(v); }

INLINE Floats load_first(const float *at, int64_t count) {
    return _mm512_maskz_loadu_ps(count <= 0 ? 0 : count >= LANES ? 0xFFFF : (1 << count) - 1, at);
}
#else
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE uint64_t nonzero_lanes(Floats v) { return _mm256_movemask_ps((Floats)(v != 0)); }
INLINE Ints rounded(Floats v) { return (Ints)_mm256_cvtps_epi32(v); }

INLINE Floats load_first(const float *at, int64_t count) {
    return _mm256_maskload_ps(at, (__m256i)((Ints){LANE_LIST(0)} < (int32_t)count));
}
#endif

// Zeros in all lanes but the first `count`.
INLINE Floats keep_first(Floats v, int64_t count) { return (Floats)((Ints)v & ((Ints){LANE_LIST(0)} < (int32_t)count)); }

INLINE void store_first(float *at, Floats v, int64_t count) {
    if (count >= LANES) store(at, v);
    else for (int i = 0; i < count; i++) at[i] = v[i];
}

INLINE float sum_lanes(Floats v) {
    if (LANES == 16) v += SWAPPED(v, LANES / 2);
    v += SWAPPED(v, 4), v += SWAPPED(v, 2);
    return v[0] + v[1];
}

INLINE float max_lanes(Floats v) {
    if (LANES == 16) v = larger(v, SWAPPED(v, LANES / 2));
    v = larger(v, SWAPPED(v, 4)), v = larger(v, SWAPPED(v, 2));
    return larger(v, SWAPPED(v, 1))[0];
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, where seven terms of the series reach float32's precision. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    x = smaller(splat(80), larger(splat(-60), x));  // The lower bound avoids subnormal numbers, which are slow.
    Ints whole = rounded(x * 1.44269504f);
    Floats n = to_floats(whole), r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return series * (Floats)((whole + 127) << 23);
}

INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }
