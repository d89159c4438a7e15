// What the dense and the sparse products know of a linear map. `packing.py` explains the formats and lays out the weights.
#pragma once

#include "threads.h"

enum { NORM_NONE, NORM_RMS, NORM_LAYER };
enum { ACTIVATION_NONE, ACTIVATION_RELU, ACTIVATION_SILU, ACTIVATION_SWIGLU };

typedef struct {
    const char *panels;  // Each holds all weights of some neighbouring columns, in the order in which they are read.
    const float *column_scales, *bias, *gains;
    const float *offsets;   // If given, these are taken off the inputs once they are normalised and times their gains.
    const int32_t *places;  // If only some inputs are multiplied, where each of them is in a row.
    int64_t inputs, padded_inputs, outputs, num_panels, panel_bytes, bits, norm, activation;
    double eps;
    double max_length;  // The longest that a quantised row may be, or at 8 bits the part of it that is summed in one lane.
} Linear;

// `y` may be `residual`, and `x` too, since all of that is read before any result is written. They return 0 if there was no memory.
EXPORT int linear(const Linear *map, const float *x, const float *residual, float *y, int64_t rows, int threads);
EXPORT int sparse_linear(const Linear *map, const float *x, const float *residual, float *y, int64_t rows, int threads);
// As `linear`. While its arithmetic leaves the memory idle, it fetches the weights of `later`, which may be null, into the
// last-level cache. That is left out with AVX-512, whose faster products leave less idle.
int linear_before(const Linear *map, const Linear *later, const float *x, const float *residual, float *y, int64_t rows, int threads);

// The quantisation step that keeps a row of 16-bit inputs within the largest length and value. NaN if one is not finite.
INLINE float step_for16(const Linear *map, Floats squares, Floats peak) {
    float by_length = __builtin_sqrtf(sum_lanes(squares)) / (float)map->max_length, by_peak = max_lanes(peak) / 32767;
    return (by_peak > by_length ? by_peak : by_length) + 1e-30f + 0 * by_length;
}

// Writes a vector of one row's results, as far as the row has columns.
INLINE void put(const Linear *map, const float *residual, float *y, int64_t row, int64_t column, Floats value) {
    int64_t at = row * map->outputs + column, count = map->outputs - column;
    if (count >= LANES) store(y + at, residual ? value + load(residual + at) : value);
    else store_first(y + at, residual ? value + load_first(residual + at, count) : value, count);
}
