// From a network's quantiles to those that were asked for, in the series' own units.
// `plain_read_out` in models/chronos2/read_out.py is its reference.
#include <math.h>

#include "common.h"

enum { MAX_LEVELS = 64 };  // As in quantiles.py.

// Sorts the levels of a vector of neighbouring points. Each new level sinks through those before it, with no branch. NaN goes last.
INLINE void sort_levels(const float *x, int64_t levels, int64_t stride, int64_t count, Floats *sorted) {
    for (int64_t level = 0; level < levels; level++) {
        Floats sinking = load_first(x + level * stride, count);
        for (int64_t place = level; place > 0; place--) {
            Floats before = sorted[place - 1];
            Ints swapped = ((before > sinking) | (before != before)) & ((Ints)before ^ (Ints)sinking);
            sorted[place] = (Floats)((Ints)sinking ^ swapped);
            sinking = (Floats)((Ints)before ^ swapped);
        }
        sorted[0] = sinking;
    }
}

// Libm's sinh takes several times as long, for digits near zero that a float32 input does not have.
INLINE double unsquashed(float value, int64_t squashed) {
    if (!squashed) return value;
    double grown = exp(value);
    return (grown - 1 / grown) / 2;
}

// `x` is [lines, patches, levels, patch], and `y` is [lines, wanted, patches * patch]. `places` says where each wanted
// level lies among the given ones, from 0 to `levels` - 1.
EXPORT void read_quantiles(const float *x, double *y, const double *centres, const double *spreads, const double *places,
                           int64_t wanted, int64_t lines, int64_t patches, int64_t levels, int64_t patch, int64_t squashed) {
    Floats sorted[MAX_LEVELS];
    for (int64_t item = 0; item < lines * patches; item++)
        for (int64_t k = 0, line = item / patches; k < patch; k += LANES) {
            sort_levels(x + item * levels * patch + k, levels, patch, patch - k, sorted);
            for (int64_t w = 0; w < wanted; w++) {
                const int64_t below = places[w];
                const double fraction = places[w] - below;
                double *out = y + ((line * wanted + w) * patches + item % patches) * patch + k;
                for (int64_t i = 0; i < min(LANES, patch - k); i++) {
                    double value = unsquashed(sorted[below][i], squashed);
                    if (fraction > 0) value += fraction * (unsquashed(sorted[below + 1][i], squashed) - value);
                    out[i] = value * spreads[line] + centres[line];
                }
            }
        }
}
