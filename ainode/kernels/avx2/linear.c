// y = activation(W norm(x) + bias) + residual, with the product in integers. `linear.py` explains the two number
// formats and lays out the weights. Each row is scaled and summed on its own, so its result is the same, bit for bit,
// in any batch and on any number of threads.
#include "common.h"

enum { NORM_NONE, NORM_RMS, NORM_LAYER };
enum { ACTIVATION_NONE, ACTIVATION_RELU, ACTIVATION_SILU, ACTIVATION_SWIGLU };
enum { BLOCK = 64, CACHE_LINE = 64, AHEAD = 2048, BAND_BYTES = 256 * 1024 };
// The rows of a tile are interleaved, a cache line at a time, so that its loop finds them at constant offsets.
enum { STRIPE = TILE_ROWS * CACHE_LINE };

typedef struct {
    const char *panels;  // Each holds all weights of 16 columns, in the order in which a tile reads them.
    const float *column_scales, *bias, *gains;
    int64_t inputs, padded_inputs, outputs, num_panels, panel_bytes, bits, norm, activation;
    double eps, max_length;  // The longest that a quantised row (16 bits) or lane (8 bits) may be.
} Linear;

typedef struct {
    const Linear *map;
    const float *x, *residual;
    float *y;
    int64_t rows, tile_bytes;
    char *quantised;  // For each tile: its stripes, then its rows' scales, once (16 bits) or for each block (8 bits).
    float *scratch;
} Call;

typedef __m256 Tile[TILE_ROWS][2];

INLINE int64_t stripes_bytes(const Linear *map) { return TILE_ROWS * map->padded_inputs * (map->bits / 8); }

// Writes the row, centred and times the gains, and returns the factor that completes its norm.
static float normalise(const Linear *map, const float *x, float *out) {
    int64_t n = map->inputs, whole = n / 8 * 8;
    __m256i tail = first_lanes(n - whole);
    __m256 last = _mm256_maskload_ps(x + whole, tail), mean = {0};
    if (map->norm == NORM_LAYER) {
        __m256 sum = last;
        for (int64_t k = 0; k < whole; k += 8) sum += _mm256_loadu_ps(x + k);
        mean = _mm256_set1_ps(sum_lanes(sum) / n);
    }
    last = _mm256_and_ps(last - mean, _mm256_castsi256_ps(tail));
    __m256 squares = last * last;
    for (int64_t k = 0; k < whole; k += 8) {
        __m256 v = _mm256_loadu_ps(x + k) - mean;
        squares += v * v;
        _mm256_store_ps(out + k, v * _mm256_loadu_ps(map->gains + k));
    }
    for (int64_t k = whole; k < map->padded_inputs; k += 8, last = _mm256_setzero_ps())
        _mm256_store_ps(out + k, last * _mm256_loadu_ps(map->gains + k));
    return map->norm == NORM_NONE ? 1 : 1 / __builtin_sqrtf(sum_lanes(squares) / n + (float)map->eps);
}

// The step between integers at which values keep within both bounds. It is NaN if a value is.
INLINE float step_for(float length, float max_length, float peak, float max_integer) {
    float by_length = length / max_length, by_peak = peak / max_integer;
    return (by_peak > by_length ? by_peak : by_length) + 1e-30f;
}

INLINE __m256i rounded(const float *values, float factor) {
    return _mm256_cvtps_epi32(_mm256_load_ps(values) * factor);
}

static void quantise16(const Linear *map, const float *row, float norm, char *out, float *scales) {
    __m256 squares[2] = {0}, peak = {0};
    for (int64_t k = 0; k < map->padded_inputs; k += 16) {
        __m256 a = _mm256_load_ps(row + k), b = _mm256_load_ps(row + k + 8);
        squares[0] += a * a, squares[1] += b * b;
        peak = _mm256_max_ps(peak, _mm256_max_ps(absolute(a), absolute(b)));
    }
    float step = step_for(__builtin_sqrtf(sum_lanes(squares[0] + squares[1])), map->max_length, max_lanes(peak), 32767);
    for (int64_t k = 0; k < map->padded_inputs; k += 16) {
        __m256i packed = _mm256_packs_epi32(rounded(row + k, 1 / step), rounded(row + k + 8, 1 / step));
        _mm256_store_si256((__m256i *)(out + k / 32 * STRIPE + 2 * (k % 32)), _mm256_permute4x64_epi64(packed, 0xD8));
    }
    *scales = step * norm;
}

static void quantise8(const Linear *map, const float *row, float norm, char *out, float *scales) {
    for (int64_t k = 0; k < map->padded_inputs; k += BLOCK) {
        __m256 squares = {0}, peak = {0};
        for (int i = 0; i < BLOCK; i += 8) {
            __m256 v = _mm256_load_ps(row + k + i);
            squares += v * v, peak = _mm256_max_ps(peak, absolute(v));
        }
        // Of every four inputs, the first two are summed in one 16-bit lane and the last two in another.
        __m128 four = _mm256_castps256_ps128(squares) + _mm256_extractf128_ps(squares, 1);
        float low = four[0] + four[1], high = four[2] + four[3];
        float length = __builtin_sqrtf(low > high ? low : high) + 0 * (low + high);
        float step = step_for(length, map->max_length, max_lanes(peak), 127);
        for (int i = 0; i < BLOCK; i += 32) {
            const float *at = row + k + i;
            __m256i a = _mm256_packs_epi32(rounded(at, 1 / step), rounded(at + 8, 1 / step));
            __m256i b = _mm256_packs_epi32(rounded(at + 16, 1 / step), rounded(at + 24, 1 / step));
            __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(a, b), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            _mm256_store_si256((__m256i *)(out + k / BLOCK * STRIPE + i), _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)));
        }
        scales[k / BLOCK * TILE_ROWS] = step * norm;
    }
}

// Adds one stripe times 16 cache lines of weights to a tile's sums. In assembly, since compilers reorder the additions
// and then run out of registers. Meanwhile `ahead` walks through weights that are needed later, `pace` bytes for each
// line: with few rows, that is what lets the arithmetic hide the wait for memory.
#define ACCUMULATE(multiply, add)                                                                          \
    UNROLL for (int i = 0; i < 16; i++, w += CACHE_LINE) {                                                 \
        __m256i left = ((const __m256i *)w)[0], right = ((const __m256i *)w)[1], first, second;            \
        if (rows < TILE_ROWS || i % 2) {                                                                   \
            __builtin_prefetch(ahead, 0, 2);                                                               \
            ahead += rows < TILE_ROWS ? pace : 2 * pace;                                                   \
            __asm__("" : "+r"(ahead));                                                                     \
        }                                                                                                  \
        UNROLL for (int r = 0; r < rows; r++) __asm__ volatile(                                            \
            "vbroadcastss %[x], %[second]\n"                                                               \
            multiply " %[left], %[second], %[first]\n"                                                     \
            multiply " %[right], %[second], %[second]\n"                                                   \
            add " %[first], %[a], %[a]\n"                                                                  \
            add " %[second], %[b], %[b]"                                                                   \
            : [a] "+x"(sums[r][0]), [b] "+x"(sums[r][1]), [first] "=&x"(first), [second] "=&x"(second)     \
            : [x] "m"(*(const int32_t *)(x + r * CACHE_LINE + 4 * i)), [left] "x"(left), [right] "x"(right)); \
    }

INLINE void tile16(const int rows, const char *x, const char *end, const char *w, const char *ahead, int64_t pace, Tile out) {
    __m256i sums[TILE_ROWS][2] = {0};
    for (; x < end; x += STRIPE) ACCUMULATE("vpmaddwd", "vpaddd")
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < 2; c++)
        out[r][c] = _mm256_cvtepi32_ps(sums[r][c]) * ((const float *)end)[r];
}

INLINE void tile8(const int rows, const char *x, const char *end, const char *w, const char *ahead, int64_t pace, Tile out) {
    UNROLL for (int r = 0; r < rows; r++) out[r][0] = out[r][1] = _mm256_setzero_ps();
    for (const float *scales = (const float *)end; x < end; x += STRIPE, scales += TILE_ROWS) {
        __m256i sums[TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < 2; c++) sums[r][c] = ((const __m256i *)w)[c];
        w += CACHE_LINE;
        ACCUMULATE("vpmaddubsw", "vpaddw")
        __m256i multipliers[2] = {((const __m256i *)w)[0], ((const __m256i *)w)[1]};
        UNROLL for (int r = 0; r < rows; r++) {
            float scale = scales[r];
            UNROLL for (int c = 0; c < 2; c++)  // Volatile keeps these in memory, and the sums in registers.
                *(volatile __m256 *)&out[r][c] += _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[r][c], multipliers[c])) * scale;
        }
        w += CACHE_LINE, ahead += 2 * pace;
    }
}

INLINE __m256 silu(__m256 x) { return x / (1 + exponential(-x)); }

INLINE void store(const Call *call, int64_t row, int64_t column, __m256 value) {
    int64_t outputs = call->map->outputs, at = row * outputs + column;
    if (column + 8 <= outputs) {
        _mm256_storeu_ps(call->y + at, call->residual ? value + _mm256_loadu_ps(call->residual + at) : value);
        return;
    }
    for (int i = 0; column + i < outputs; i++) call->y[at + i] = value[i] + (call->residual ? call->residual[at + i] : 0);
}

static void finish(const Call *call, int64_t first_row, int rows, int64_t panel, Tile tile) {
    const Linear *map = call->map;
    const float *scales = map->column_scales + panel * PANEL, *bias = map->bias + panel * PANEL;
    for (int r = 0; r < rows; r++) {
        __m256 a = tile[r][0] * _mm256_loadu_ps(scales) + _mm256_loadu_ps(bias);
        __m256 b = tile[r][1] * _mm256_loadu_ps(scales + 8) + _mm256_loadu_ps(bias + 8);
        if (map->activation == ACTIVATION_SWIGLU) {  // The panel is 8 gates and their 8 values.
            store(call, first_row + r, panel * 8, silu(a) * b);
            continue;
        }
        if (map->activation == ACTIVATION_RELU) a = _mm256_max_ps((__m256){0}, a), b = _mm256_max_ps((__m256){0}, b);
        if (map->activation == ACTIVATION_SILU) a = silu(a), b = silu(b);
        store(call, first_row + r, panel * PANEL, a);
        store(call, first_row + r, panel * PANEL + 8, b);
    }
}

static void multiply(const Call *call, int64_t first_tile, int64_t tiles, int64_t panel) {
    const Linear *map = call->map;
    const char *w = map->panels + panel * map->panel_bytes;
    const int64_t pace = ceil_div(CACHE_LINE, tiles), share = map->panel_bytes / tiles;
    for (int64_t t = 0; t < tiles; t++) {
        int64_t row = (first_tile + t) * TILE_ROWS;
        int height = (int)min(TILE_ROWS, call->rows - row);
        const char *x = call->quantised + (first_tile + t) * call->tile_bytes, *end = x + stripes_bytes(map);
        const char *ahead = tiles == 1 ? w + AHEAD : w + map->panel_bytes + share * t;
        Tile tile;
        if (map->bits == 16) {
            WITH_ROWS(height, tile16, x, end, w, ahead, pace, tile)
        } else {
            WITH_ROWS(height, tile8, x, end, w, ahead, pace, tile)
        }
        finish(call, row, height, panel, tile);
    }
}

static void run(void *argument) {
    const Call *call = argument;
    const Linear *map = call->map;
    int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    float *row = call->scratch + thread * map->padded_inputs;
    for (int64_t r = call->rows * thread / threads; r < call->rows * (thread + 1) / threads; r++) {
        char *tile = call->quantised + r / TILE_ROWS * call->tile_bytes;
        float norm = normalise(map, call->x + r * map->inputs, row), *scales = (float *)(tile + stripes_bytes(map));
        (map->bits == 16 ? quantise16 : quantise8)(map, row, norm, tile + r % TILE_ROWS * CACHE_LINE, scales + r % TILE_ROWS);
    }
    if (threads > 1) GOMP_barrier();

    // A band of tiles stays in the second-level cache while the panels stream past it.
    int64_t tiles = ceil_div(call->rows, TILE_ROWS), bands = min(tiles, ceil_div(tiles * call->tile_bytes, BAND_BYTES));
    for (int64_t band = 0; band < bands; band++) {
        int64_t first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
        for (int64_t p = map->num_panels * thread / threads; p < map->num_panels * (thread + 1) / threads; p++)
            multiply(call, first, count, p);
    }
}

// Returns 0 if there was no memory.
EXPORT int linear(const Linear *map, const float *x, const float *residual, float *y, int64_t rows, int threads) {
    if (!rows) return 1;
    threads = threads_for((rows + 4) * map->padded_inputs * map->num_panels * PANEL, threads);
    int64_t scales_bytes = map->padded_inputs / BLOCK * TILE_ROWS * sizeof(float);
    int64_t tile_bytes = round_up(stripes_bytes(map) + scales_bytes, CACHE_LINE);
    int64_t quantised_bytes = ceil_div(rows, TILE_ROWS) * tile_bytes;
    char *memory = aligned_alloc(CACHE_LINE, quantised_bytes + threads * map->padded_inputs * sizeof(float));
    if (!memory) return 0;
    Call call = {map, x, residual, y, rows, tile_bytes, memory, (float *)(memory + quantised_bytes)};
    GOMP_parallel(run, &call, threads, 0);
    free(memory);
    return 1;
}
