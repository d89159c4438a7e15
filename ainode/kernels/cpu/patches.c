// Cuts scaled lines into Chronos-2's tokens. `Tokenizer.plain_cut` in models/chronos2/tokens.py is its reference.
#include <math.h>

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
                if (at >= 0) kept |= put_value(token, patch, i, format->squashed ? asinhf(past[at]) : past[at]);
            }
            for (int64_t i = 0, at = (index - 1) * patch; index > 0 && i < patch && at + i < known; i++) put_value(token, patch, i, ahead[at + i]);
            positions[total] = num_past + index;
            total += kept;
        }
        counts[line] = total - first;
        past += length, past_size -= length, ahead += known, ahead_size -= known;
    }
    return total;
}
