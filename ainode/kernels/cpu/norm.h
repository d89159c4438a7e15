// LayerNorm of many rows, and of one.
#pragma once

#include "common.h"

// Returns 0 if there was no memory.
EXPORT int layer_norm(const float *x, const float *scale, const float *shift, float *y, int64_t rows, int64_t width, int64_t run,
                      int64_t stride, float eps, int threads);

INLINE void layer_norm_row(const float *x, const float *scale, const float *shift, float *y, int64_t n, float eps) {
    Floats sum = {0}, squares = {0};
    for (int64_t k = 0; k < n; k += LANES) sum += load_first(x + k, n - k);
    float mean = sum_lanes(sum) / n;
    for (int64_t k = 0; k < n; k += LANES) {
        Floats centred = keep_first(load_first(x + k, n - k) - mean, n - k);
        squares += centred * centred;
    }
    float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / n + eps);
    for (int64_t k = 0; k < n; k += LANES) {
        Floats normal = (load_first(x + k, n - k) - mean) * factor;
        store_first(y + k, normal * load_first(scale + k, n - k) + load_first(shift + k, n - k), n - k);
    }
}
