// Cuts scaled lines into Chronos-2's tokens. `Tokenizer.plain_cut` in models/chronos2/tokens.py is its reference.
#include "common.h"

typedef struct {
    const float *blank;  // [max_past + 1 + max_future, 3 * patch]: the tokens of the past, the separator and the future, with no values.
    int64_t patch, max_past, max_future, squashed;
} Format;

// Puts a known value, and its flag, into a token.
INLINE int put_value(float *token, int64_t patch, int64_t place, float value) {
    if (value == value) token[patch + place] = value, token[2 * patch + place] = 1;
    return value == value;
}

// asinh(x) = log(1 + u), and 1 + u = 2^n (1 + s) / (1 - s) with |s| < 0.172, where five terms of the logarithm's series
// reach float32's precision. It holds for |x| up to 1e19, far beyond any scaled value.
INLINE Floats arcsinh(Floats x) {
    const Floats u = absolute(x) + x * x / (1 + __builtin_elementwise_sqrt(1 + x * x));
    const Ints n = ((Ints)(1 + u) - (Ints)splat(0.70710678f)) >> 23;
    const Floats reduced = (Floats)((Ints)(1 + u) - (n << 23)) - 1;
    const Floats f = (Floats)(((Ints)u & (n == 0)) | ((Ints)reduced & (n != 0)));  // A small `u` keeps the digits that `1 + u` loses.
    const Floats s = f / (2 + f), z = s * s;
    const Floats logarithm = to_floats(n) * 0.69314718f + 2 * s * (1 + z * (1 / 3.f + z * (1 / 5.f + z * (1 / 7.f + z * (1 / 9.f)))));
    return (Floats)((Ints)logarithm | ((Ints)x & INT32_MIN));
}

static void squash(float *values, int64_t count) {
    ROLLED for (int64_t k = 0; k < count; k += LANES) store_first(values + k, arcsinh(load_first(values + k, count - k)), count - k);
}

// `ahead` has the known future, already squashed, unless its `ahead_lengths` are null. Writes the tokens, each one's
// position and each line's number of them. Returns their total, or -1 if the lengths do not fit the sizes or the format.
EXPORT int64_t cut_patches(const Format *format, const double *past, const int64_t *lengths, const int64_t *num_future,
                           float *tokens, int64_t *positions, int64_t *counts, const float *ahead, const int64_t *ahead_lengths,
                           int64_t lines, int64_t past_size, int64_t ahead_size, int64_t room) {
    const int64_t patch = format->patch, width = 3 * patch;
    int64_t total = 0;
    for (int64_t line = 0; line < lines; line++) {
        const int64_t length = lengths[line], known = ahead_lengths ? ahead_lengths[line] : 0, first = total;
        if (length < 0 || length > min(past_size, format->max_past * patch)) return -1;
        if (num_future[line] < 0 || num_future[line] > format->max_future) return -1;
        if (known < 0 || known > min(ahead_size, num_future[line] * patch)) return -1;
        const int64_t num_past = ceil_div(length, patch);
        if (total + num_past + 1 + num_future[line] > room) return -1;

        // Patches are counted from the separator: those of the past are negative.
        for (int64_t index = -num_past; index <= num_future[line]; index++) {
            float *token = memcpy(tokens + total * width, format->blank + (format->max_past + index) * width, width * sizeof(float));
            int kept = index >= 0;  // A patch of the past with no value is hidden from all attention, so it need not run.
            for (int64_t i = 0; index < 0 && i < patch; i++) {
                const int64_t at = length + index * patch + i;
                if (at >= 0) kept |= put_value(token, patch, i, past[at]);
            }
            if (index < 0 && format->squashed) squash(token + patch, patch);
            for (int64_t i = 0, at = (index - 1) * patch; index > 0 && i < patch && at + i < known; i++) put_value(token, patch, i, ahead[at + i]);
            positions[total] = num_past + index;
            total += kept;
        }
        counts[line] = total - first;
        past += length, past_size -= length, ahead += known, ahead_size -= known;
    }
    return total;
}
