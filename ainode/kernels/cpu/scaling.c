// Centres and scales packed lines in float64. `plain_standardise` in models/layers/line_scaling.py is its reference.
#include <math.h>

#include "common.h"

enum { SUMS = 8 };  // Independent sums, which the compiler puts in vectors.

// The sum of `(value - centre) ^ power` over the values that are not NaN.
INLINE double moment(const double *x, int64_t length, double centre, const int power) {
    double sums[SUMS] = {0}, total = 0;
    for (int64_t k = 0; k < length; k += SUMS)
        UNROLL for (int i = 0; i < SUMS; i++) {
            double value = k + i < length ? x[k + i] : NAN, offset = value - centre;
            sums[i] += value != value ? 0 : power == 0 ? 1 : power == 1 ? offset : offset * offset;
        }
    for (int i = 0; i < SUMS; i++) total += sums[i];
    return total;
}

// `moments` gets each line's centre, and then each line's spread, which is NaN unless the line is ordinary.
// Returns the number of lines that are not, or -1 if the lengths do not add up to `size`.
EXPORT int64_t standardise(const double *x, const int64_t *lengths, double *y, double *moments, int64_t lines, int64_t size,
                           int64_t ddof, double epsilon) {
    int64_t unusual = 0;
    for (int64_t line = 0; line < lines; line++) {
        const int64_t length = lengths[line];
        if (length < 0 || length > size) return -1;
        const double count = moment(x, length, 0, 0), centre = moment(x, length, 0, 1) / count;
        double spread = sqrt(moment(x, length, centre, 2) / (count - ddof));
        const int ordinary = 1e-100 + 1e-10 * fabs(centre) < spread && spread < 1e100;
        moments[line] = centre, moments[lines + line] = spread = ordinary ? spread + epsilon : NAN;
        for (int64_t k = 0; k < length; k++) y[k] = (x[k] - centre) / spread;
        x += length, y += length, size -= length, unusual += !ordinary;
    }
    return size ? -1 : unusual;
}
