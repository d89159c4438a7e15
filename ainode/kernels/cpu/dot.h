// The integer multiply-adds of each instruction set.
//
// A step takes four bytes of one row at `x`: two 16-bit inputs or four 8-bit ones. Each lane of `left` and `right` has
// the matching weights of one column, and the same lane of `a` and `b` has that column's sum.
#pragma once

#include "vectors.h"

// With WIDE_SUMS, 8-bit products are summed in 32 bits. Without, each lane holds two sums of 16 bits.
// The x86 instructions take one side unsigned, so WEIGHT_OFFSET is added to every 8-bit weight.
#if defined(__aarch64__)
enum { WIDE_SUMS = 1, WEIGHT_OFFSET = 0 };

#define LOW(v) __builtin_shufflevector(v, v, 0, 1, 2, 3)
#define HIGH(v) __builtin_shufflevector(v, v, 4, 5, 6, 7)

INLINE Ints dot16(Ints sums, Ints weights, const char *x) {
    int16x8_t low = (int16x8_t)LOW(weights), high = (int16x8_t)HIGH(weights);
    int16x8_t first = vuzp1q_s16(low, high), second = vuzp2q_s16(low, high);
    int16x4_t pair = (int16x4_t)vld1_dup_s32((const int32_t *)x);
    int32x4_t a = vmlal_lane_s16(vmlal_lane_s16(LOW(sums), vget_low_s16(first), pair, 0), vget_low_s16(second), pair, 1);
    int32x4_t b = vmlal_high_lane_s16(vmlal_high_lane_s16(HIGH(sums), first, pair, 0), second, pair, 1);
    return __builtin_shufflevector(a, b, LANE_LIST(0));
}

INLINE Ints dot8(Ints sums, Ints weights, const char *x) {
    int8x16_t four = (int8x16_t)vld1q_dup_s32((const int32_t *)x);
    int32x4_t a = vdotq_s32(LOW(sums), (int8x16_t)LOW(weights), four), b = vdotq_s32(HIGH(sums), (int8x16_t)HIGH(weights), four);
    return __builtin_shufflevector(a, b, LANE_LIST(0));
}

INLINE void step16(Ints *a, Ints *b, Ints left, Ints right, const char *x) { *a = dot16(*a, left, x), *b = dot16(*b, right, x); }
INLINE void step8(Ints *a, Ints *b, Ints left, Ints right, const char *x) { *a = dot8(*a, left, x), *b = dot8(*b, right, x); }
INLINE Ints widened(Ints sums, int32_t multipliers) { return sums; }
#else
// In assembly, since compilers reorder the additions and then run out of registers.
#define STEP(name, code)                                                            \
    INLINE void name(Ints *a, Ints *b, Ints left, Ints right, const char *x) {      \
        Ints spare, inputs;                                                         \
        __asm__ volatile("vbroadcastss %[x], %[inputs]\n" code                      \
            : [a] "+v"(*a), [b] "+v"(*b), [spare] "=&v"(spare), [inputs] "=&v"(inputs) \
            : [x] "m"(*(const int32_t *)x), [left] "v"(left), [right] "v"(right));  \
    }

#ifdef __AVX512VNNI__
enum { WIDE_SUMS = 1, WEIGHT_OFFSET = 128 };

#define FUSED(instruction) instruction " %[inputs], %[left], %[a]\n" instruction " %[inputs], %[right], %[b]"
STEP(step16, FUSED("vpdpwssd"))
STEP(step8, FUSED("vpdpbusd"))
INLINE Ints widened(Ints sums, int32_t multipliers) { return sums; }
#else
enum { WIDE_SUMS = 0, WEIGHT_OFFSET = 96 };

#define APART(multiply, add)                                                                  \
    multiply " %[inputs], %[left], %[spare]\n" multiply " %[inputs], %[right], %[inputs]\n"   \
    add " %[spare], %[a], %[a]\n" add " %[inputs], %[b], %[b]"
STEP(step16, APART("vpmaddwd", "vpaddd"))
STEP(step8, APART("vpmaddubsw", "vpaddw"))

// Adds each lane's two 16-bit sums, each times its own 16-bit multiplier.
INLINE Ints widened(Ints sums, int32_t multipliers) {
#if LANES == 16
    return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi32(multipliers));
#else
    return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi32(multipliers));
#endif
}
#endif
#endif
