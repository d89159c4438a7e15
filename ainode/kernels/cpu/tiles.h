// The inner loops: a few quantised rows times one panel of weights.
#pragma once

#include "quantise.h"

// One step multiplies four bytes of each row with two vectors of weights.
enum { STEP_BYTES = 2 * sizeof(Ints) };

typedef Floats Tile[TILE_ROWS][2];

// Later weights are fetched while a tile is computed, so that the wait for memory overlaps the arithmetic.
typedef struct {
    const char *at;
    int64_t pace;  // How far it moves for each cache line of steps.
} Prefetch;

// With `passing`, the weights are marked as needed only once.
INLINE void prefetch_step(const int rows, const int step, const int passing, Prefetch *ahead) {
    // Full AVX2 tiles already use most of the processor's load ports, so they prefetch half as often.
    const int sparing = LANES == 8 && rows == TILE_ROWS;
    UNROLL for (int line = 0; line < (sparing ? step % 2 : STEP_BYTES / CACHE_LINE); line++) {
        if (passing) __builtin_prefetch(ahead->at, 0, 0);
        else __builtin_prefetch(ahead->at, 0, 2);
        ahead->at += sparing ? 2 * ahead->pace : ahead->pace;
        __asm__("" : "+r"(ahead->at));  // Or the compiler computes every address beforehand, and spills them.
    }
}

// A tile also fetches a few lines of a later map for every 32 inputs, unless `later->pace` is 0. See `linear_before`.
enum { LATER_LINES = 2 };

INLINE void prefetch_later(Prefetch *later) {
    if (LANES > 8 || !later->pace) return;
    UNROLL for (int line = 0; line < LATER_LINES; line++, later->at += later->pace) __builtin_prefetch(later->at, 0, 1);
}

// Three vectors hold four of 12-bit weights: their own in the upper bits, and the fourth's in the lowest four bits.
INLINE Ints unpacked12(const char *three, const int index) {
    const ShortPairs *v = (const ShortPairs *)three;
    return (Ints)(index < 3 ? v[index] >> 4 : v[0] << 12 >> 4 | (v[1] & 15) << 4 | (v[2] & 15));
}

// What becomes of the weights: they are just read, also written to `kept` in 16 bits, or kept out of the last-level cache.
enum { READ, KEPT, PASSED };

// The rows' scales follow their stripes, at `end`.
INLINE void tile16(const int rows, const int bits, const int fate, const char *x, const char *end, const char *w, Ints *kept,
                   Prefetch ahead, Prefetch later, Tile out) {
    Ints sums[TILE_ROWS][2] = {0};
    for (; x < end; x += STRIPE, prefetch_later(&later))
        ROLLED for (const char *at = x; at < x + CACHE_LINE; at += 8, w += 2 * STEP_BYTES * bits / 16)
            UNROLL for (int i = 0; i < 2; i++) {
                Ints left = bits == 12 ? unpacked12(w, 2 * i) : ((const Ints *)w)[2 * i];
                Ints right = bits == 12 ? unpacked12(w, 2 * i + 1) : ((const Ints *)w)[2 * i + 1];
                if (fate == KEPT) *kept++ = left, *kept++ = right;
                prefetch_step(rows, i, fate == PASSED, &ahead);
                UNROLL for (int r = 0; r < rows; r++) step16(&sums[r][0], &sums[r][1], left, right, at + r * CACHE_LINE + 4 * i);
            }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < 2; c++) out[r][c] = to_floats(sums[r][c]) * ((const float *)end)[r];
}

INLINE void tile8(const int rows, const Group *x, const Group *end, const char *w, Prefetch ahead, Prefetch later, Tile out) {
    enum { RUN = WIDE_SUMS ? BLOCKS : 1 };  // The blocks that share a sum.
    // Volatile keeps the totals and the results in memory, and the sums in registers.
    volatile Ints totals[TILE_ROWS][2] __attribute__((aligned(CACHE_LINE)));
    UNROLL for (int r = 0; r < rows; r++) out[r][0] = out[r][1] = splat(0);
    for (; x < end; x += TILE_ROWS) {
        Ints sums[TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows * !WIDE_SUMS; r++) totals[r][0] = (Ints){0}, totals[r][1] = (Ints){0};
        ROLLED for (int first = 0; first < BLOCKS; first += RUN) {
            UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = x[r].starts[first] + (Ints){0};
            ROLLED for (int block = first; block < first + RUN; block++, prefetch_later(&later))
                ROLLED for (const char *at = (const char *)x->inputs[0][block], *stop = at + GROUP; at < stop; at += 2 * sizeof *x->inputs)
                    UNROLL for (int i = 0; i < 2; i++, w += STEP_BYTES) {
                        Ints left = ((const Ints *)w)[0], right = ((const Ints *)w)[1];
                        prefetch_step(rows, i, 0, &ahead);
                        UNROLL for (int r = 0; r < rows; r++)
                            step8(&sums[r][0], &sums[r][1], left, right, at + r * sizeof(Group) + i * sizeof *x->inputs);
                    }
            UNROLL for (int r = 0; r < rows * !WIDE_SUMS; r++) {
                const int32_t multipliers = x[r].multipliers[first];
                UNROLL for (int c = 0; c < 2; c++) totals[r][c] += widened(sums[r][c], multipliers);
            }
        }
        const Floats *steps = (const Floats *)w;
        UNROLL for (int r = 0; r < rows; r++) {
            const float scale = x[r].scale;
            UNROLL for (int c = 0; c < 2; c++)
                *(volatile Floats *)&out[r][c] += (WIDE_SUMS ? to_floats(sums[r][c]) : to_floats(totals[r][c]) * steps[c]) * scale;
        }
        if (!WIDE_SUMS) w += STEP_BYTES, prefetch_step(1, 0, 0, &ahead);
    }
}
