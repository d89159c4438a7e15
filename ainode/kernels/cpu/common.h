// Tiles and small helpers, which all kernels share.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "vectors.h"

#define EXPORT __attribute__((visibility("default")))
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")

enum { CACHE_LINE = 64 };
// A tile is two vectors wide and as high as the registers allow: its sums take 28 of 32, 12 of 16, or on NEON 24 of 32.
enum { PANEL = 2 * LANES, TILE_ROWS = LANES == 16 ? 14 : 6 };

// Calls `function(rows, ...)` with `rows` as a constant, so that each tile height gets its own unrolled loop.
#define WITH_ROWS(rows, ...)                                                                          \
    switch (rows) {                                                                                   \
        HEIGHT(1, __VA_ARGS__) HEIGHT(2, __VA_ARGS__) HEIGHT(3, __VA_ARGS__) HEIGHT(4, __VA_ARGS__)    \
        HEIGHT(5, __VA_ARGS__) HEIGHT(6, __VA_ARGS__) HEIGHT(7, __VA_ARGS__) HEIGHT(8, __VA_ARGS__)    \
        HEIGHT(9, __VA_ARGS__) HEIGHT(10, __VA_ARGS__) HEIGHT(11, __VA_ARGS__) HEIGHT(12, __VA_ARGS__) \
        HEIGHT(13, __VA_ARGS__) HEIGHT(14, __VA_ARGS__)                                               \
    }
#define HEIGHT(rows, function, ...)                          \
    case rows:                                               \
        if (rows <= TILE_ROWS) function(rows, __VA_ARGS__); \
        break;

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Into the second-level cache. Any address will do, since a prefetch never faults.
INLINE void prefetch_floats(const float *at, int64_t count) {
    ROLLED for (int64_t k = 0; k < count; k += CACHE_LINE / sizeof(float)) __builtin_prefetch(at + k, 0, 2);
}

// Splits rows into tiles of about equal height. A last tile of few rows would have too few independent sums to run fast.
INLINE int64_t tile_height(int64_t rows) { return rows ? ceil_div(rows, ceil_div(rows, TILE_ROWS)) : 1; }
