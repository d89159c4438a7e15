// Turns one row of inputs into integers.
#pragma once

#include "dot.h"
#include "linear.h"

// The rows of a tile are interleaved, so that its loop finds them at constant offsets. A stripe has a cache line of
// each 16-bit row, or a `Group` of each 8-bit row.
enum { STRIPE = TILE_ROWS * CACHE_LINE };
// Inputs are rotated, and quantised to 8 bits, in groups. A group is read as a square of 16 by 16. Each two
// neighbouring columns of that square are a block. Unless there are WIDE_SUMS, each column has a step of its own.
enum { GROUP = 256, SIDE = 16, BLOCKS = SIDE / 2, BLOCK_STEPS = SIDE / 2 };
// Those steps are whole multiples of the group's scale. A group's 16 sums, each times this, still fit in 32 bits.
enum { MAX_MULTIPLIER = 2048 };

typedef struct {
    int8_t inputs[BLOCK_STEPS][BLOCKS][4];
    int32_t starts[BLOCKS];       // What the sums start from, which cancels the WEIGHT_OFFSET.
    int32_t multipliers[BLOCKS];  // Two of 16 bits for each block.
    float scale;
} Group;

// Writes the row, centred and times the gains, and returns the factor that completes its norm.
static float normalise(const Linear *map, const float *x, float *out) {
    int64_t n = map->inputs, whole = n / LANES * LANES;
    Floats last = load_first(x + whole, n - whole), mean = {0};
    if (map->norm == NORM_LAYER) {
        Floats sum = last;
        for (int64_t k = 0; k < whole; k += LANES) sum += load(x + k);
        mean = splat(sum_lanes(sum) / n);
    }
    last = keep_first(last - mean, n - whole);
    Floats squares = last * last;
    for (int64_t k = 0; k < whole; k += LANES) {
        Floats v = load(x + k) - mean;
        squares += v * v;
        if (!map->places) store(out + k, v * load(map->gains + k));
    }
    if (map->places) {
        ROLLED for (int64_t k = 0; k < map->padded_inputs; k += LANES) {
            Floats v;
            UNROLL for (int i = 0; i < LANES; i++) v[i] = x[map->places[k + i]];
            store(out + k, (v - mean) * load(map->gains + k));
        }
    } else {
        for (int64_t k = whole; k < map->padded_inputs; k += LANES, last = splat(0)) store(out + k, last * load(map->gains + k));
    }
    // The last term is NaN if an input is not finite, even one that is not multiplied.
    return map->norm == NORM_NONE ? 1 : 1 / __builtin_sqrtf(sum_lanes(squares) / n + (float)map->eps) + 0 * sum_lanes(squares);
}

// Lanes that are `distance` apart become their sum and their difference.
#define BUTTERFLY(v, distance) (SWAPPED(v, distance) + v * to_floats(1 | (((Ints){LANE_LIST(0)} & (distance)) != 0)))

// Multiplies a group by the Hadamard matrix, which spreads an outlier evenly over all of it.
static void rotate(float *group) {
    enum { COUNT = GROUP / LANES };
    Floats v[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) {
        Floats one = load(group + i * LANES);
        one = BUTTERFLY(one, 1), one = BUTTERFLY(one, 2), one = BUTTERFLY(one, 4);
        v[i] = LANES == 16 ? BUTTERFLY(one, LANES / 2) : one;
    }
    UNROLL for (int stage = 0; 1 << stage < COUNT; stage++)
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (i & 1 << stage) continue;
            Floats a = v[i], b = v[i + (1 << stage)];
            v[i] = a + b, v[i + (1 << stage)] = a - b;
        }
    UNROLL for (int i = 0; i < COUNT; i++) store(group + i * LANES, v[i]);
}

// In both functions, the scale is NaN if a value is not finite.
static void quantise16(const Linear *map, const float *row, float norm, char *out, float *scale) {
    Floats squares[2] = {0}, peak = {0};
    for (int64_t k = 0; k < map->padded_inputs; k += 2 * LANES) {
        Floats a = load(row + k), b = load(row + k + LANES);
        squares[0] += a * a, squares[1] += b * b;
        peak = larger(peak, larger(absolute(a), absolute(b)));
    }
    float step = step_for16(map, squares[0] + squares[1], peak);
    for (int64_t k = 0; k < map->padded_inputs; k += CACHE_LINE / 2, out += STRIPE)
        UNROLL for (int i = 0; i < CACHE_LINE / 2; i += LANES)
            *(Shorts *)(out + 2 * i) = __builtin_convertvector(rounded(load(row + k + i) * (1 / step)), Shorts);
    *scale = step * norm;
}

static void quantise8(const Linear *map, const float *group, float norm, Group *out) {
    // The instruction that makes 16-bit sums saturates on each pair of products. Rounding may add 1 to a pair's sum.
    const float max_pair = 32767 / (WEIGHT_OFFSET + 95) - 1;
    Floats steps[SIDE / LANES], checks = {0};
    UNROLL for (int c = 0; c < SIDE / LANES; c++) {
        Floats squares = {0}, peak = {0}, pair_peak = {0};
        UNROLL for (int i = 0; i < BLOCK_STEPS; i++) {
            Floats a = load(group + 2 * i * SIDE + c * LANES), b = load(group + (2 * i + 1) * SIDE + c * LANES);
            squares += a * a + b * b;
            peak = larger(peak, larger(absolute(a), absolute(b))), pair_peak = larger(pair_peak, absolute(a + b));
        }
        Floats step = peak * (1 / 127.f), by_length = __builtin_elementwise_sqrt(squares) * (1 / (float)map->max_length);
        if (!WIDE_SUMS) step = larger(step, larger(by_length, pair_peak * (1 / max_pair)));
        steps[c] = step + 1e-30f, checks += 0 * squares;
    }
    float widest = max_lanes(larger(steps[0], steps[SIDE / LANES - 1]));
    float unit = WIDE_SUMS ? widest : widest / MAX_MULTIPLIER;
    out->scale = unit * (norm + sum_lanes(checks));

    int32_t total = 0;
    UNROLL for (int c = 0; c < SIDE / LANES; c++) {
        Floats multipliers = WIDE_SUMS ? splat(1) : __builtin_elementwise_ceil(steps[c] / unit), factor = 1 / (multipliers * unit);
        Ints sums = {0};
        UNROLL for (int i = 0; i < BLOCK_STEPS; i++) {
            Ints a = rounded(load(group + 2 * i * SIDE + c * LANES) * factor);
            Ints b = rounded(load(group + (2 * i + 1) * SIDE + c * LANES) * factor);
            ((Shorts *)out->inputs[i])[c] = __builtin_convertvector((a & 255) | b << 8, Shorts);
            sums += a + b;
        }
        if (WIDE_SUMS) total += __builtin_reduce_add(sums);
        else ((Shorts *)out->starts)[c] = __builtin_convertvector(sums * -WEIGHT_OFFSET, Shorts);  // These may wrap around.
        if (!WIDE_SUMS) ((Shorts *)out->multipliers)[c] = __builtin_convertvector(rounded(multipliers), Shorts);
    }
    if (WIDE_SUMS) out->starts[0] = total * -WEIGHT_OFFSET;
}
