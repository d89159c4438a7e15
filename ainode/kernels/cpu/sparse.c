// y = W x + bias + residual, for rows that are mostly zeros, as after a ReLU. Only the weights of the other inputs are
// read. The product is in 16-bit integers, and each row is scaled and summed on its own.
#include "dot.h"
#include "linear.h"
#include "processor.h"

// A line holds one input's weights for all columns of a panel.
enum { VECTORS = 8, WIDTH = VECTORS * LANES, LINE_BYTES = WIDTH * sizeof(int16_t), ROWS_PER_TASK = 2, SCAN_AHEAD = 512 };
// The rows of a band go through a panel together, CHUNK inputs at a time, and meanwhile the next chunk is prefetched.
enum { SMALLEST_BAND = 8, LARGEST_BAND = 48, CHUNK = 512, SMALL_CHUNK = 128, AHEAD = 24, PREFETCHES = 2 * LINE_BYTES / CACHE_LINE };

// Two inputs that are not zero, and where their lines are in a panel.
typedef struct {
    uint32_t offsets[2];
    int16_t values[2];
} Pair;

typedef struct {
    float scale;
    int32_t num_pairs;
    // AHEAD more follow, which point into the next panel. Those feed the prefetch, and the first of them ends the
    // row's loop, since its offsets are beyond every chunk.
    Pair pairs[];
} Row;

typedef struct {
    const Linear *map;
    const float *x, *residual;
    float *y;
    int64_t rows, num_bands, row_bytes;
    char *listed;
} Call;

INLINE Row *row_at(const Call *call, int64_t index) { return (Row *)(call->listed + index * call->row_bytes); }

// Writes the places of the inputs that are not zero, and those inputs times their gains. Returns their number.
static int64_t find_inputs(const Linear *map, const float *x, uint32_t *places, float *values) {
    int64_t count = 0;
    for (int64_t k = 0, inputs = map->inputs; k < inputs; k += 64) {
        uint64_t found = 0;
        prefetch_floats(x + k + SCAN_AHEAD, 64);
        UNROLL for (int i = 0; i < 64; i += LANES)
            found |= nonzero_lanes(k + 64 <= inputs ? load(x + k + i) : load_first(x + k + i, inputs - k - i)) << i;
        for (; found; found &= found - 1) {
            int64_t input = k + __builtin_ctzll(found);
            places[count] = input, values[count++] = x[input] * map->gains[input];
        }
    }
    return count;
}

static void list_pairs(const void *argument, int64_t task, void *scratch) {
    const Call *call = argument;
    const Linear *map = call->map;
    float *values = scratch;
    uint32_t *places = (uint32_t *)(values + map->inputs + LANES);
    for (int64_t r = task * ROWS_PER_TASK; r < min(call->rows, (task + 1) * ROWS_PER_TASK); r++) {
        int64_t count = find_inputs(map, call->x + r * map->inputs, places, values), num_pairs = ceil_div(count, 2);
        // Zeros fill the last vector, and so the last pair.
        store(values + count, splat(0));
        *(Ints *)(places + count) = (Ints){0};

        Floats squares = {0}, peak = {0};
        for (int64_t k = 0; k < count; k += LANES) {
            Floats v = load(values + k);
            squares += v * v, peak = larger(peak, absolute(v));
        }
        float step = step_for16(map, squares, peak);
        *row_at(call, r) = (Row){step, num_pairs};
        Pair *pairs = row_at(call, r)->pairs;
        for (int64_t k = 0; k < count; k += LANES) {
            Shorts whole = __builtin_convertvector(rounded(load(values + k) * (1 / step)), Shorts);
            UNROLL for (int i = 0; i < LANES; i += 2)
                pairs[(k + i) / 2] = (Pair){{places[k + i] * LINE_BYTES, places[k + i + 1] * LINE_BYTES}, {whole[i], whole[i + 1]}};
        }
        for (int64_t i = 0; i < AHEAD; i++)
            for (int j = 0; j < 2; j++) pairs[num_pairs + i].offsets[j] = map->panel_bytes + (i < num_pairs ? pairs[i].offsets[j] : 0);
    }
}

// What is prefetched: the lines of a row's own later pairs, or the whole panel at an even pace. STREAM has no branches,
// and so asks for most lines several times. The first Zen processors stall on a line that is already on its way.
enum { OWN_LINES, STREAM, STREAM_ONCE };

INLINE void prefetch_for(const int way, const Pair *pair, const char *weights, const char **ahead, int64_t pace) {
    if (way == STREAM_ONCE) {
        uintptr_t line = ((uintptr_t)*ahead + CACHE_LINE - 1) & -CACHE_LINE;
        ROLLED for (*ahead += PREFETCHES * pace; line < (uintptr_t)*ahead; line += CACHE_LINE) __builtin_prefetch((void *)line, 0, 2);
        return;
    }
    UNROLL for (int i = 0; i < PREFETCHES; i++) {
        __builtin_prefetch(way == STREAM ? *ahead : weights + pair[AHEAD].offsets[i % 2] + i / 2 * CACHE_LINE, 0, 2);
        if (way == STREAM) *ahead += pace;
    }
}

// Adds a row's pairs to its totals until one begins at `end` or later, and returns that one.
INLINE const Pair *add_pairs(const int way, const Pair *pair, uint32_t end, const char *weights, Ints *totals,
                             const char **ahead, int64_t pace) {
    Ints sums[VECTORS];
    UNROLL for (int i = 0; i < VECTORS; i++) sums[i] = totals[i];
    for (; pair->offsets[0] < end; pair++) {
        prefetch_for(way, pair, weights, ahead, pace);
        const Ints *a = (const Ints *)(weights + pair->offsets[0]), *b = (const Ints *)(weights + pair->offsets[1]);
        UNROLL for (int i = 0; i < VECTORS / 2; i++)
            step16(&sums[2 * i], &sums[2 * i + 1], zip_low(a[i], b[i]), zip_high(a[i], b[i]), (const char *)pair->values);
    }
    UNROLL for (int i = 0; i < VECTORS; i++) totals[i] = sums[i];
    return pair;
}

// A task is one panel times one band. Neighbouring tasks share the panel, which stays in the second-level cache.
static void multiply(const void *argument, int64_t task, void *scratch) {
    const Call *call = argument;
    const Linear *map = call->map;
    const int64_t panel = task / call->num_bands, band = task % call->num_bands;
    const int64_t first = call->rows * band / call->num_bands, rows = call->rows * (band + 1) / call->num_bands - first;
    const char *weights = map->panels + panel * map->panel_bytes, *ahead = weights + CHUNK * LINE_BYTES;
    Ints totals[LARGEST_BAND][VECTORS] __attribute__((aligned(CACHE_LINE)));
    const Pair *next[LARGEST_BAND];
    int64_t num_pairs = 0;
    memset(totals, 0, rows * sizeof *totals);
    for (int64_t r = 0; r < rows; r++) next[r] = row_at(call, first + r)->pairs, num_pairs += row_at(call, first + r)->num_pairs;

    // Later bands find the panel in the cache, and chunks would only shorten their loops. But if over a quarter of the
    // inputs are not zero, the rows share enough lines to gain from chunks that fit in the first-level cache.
    const int64_t chunk = 8 * num_pairs > rows * map->inputs ? SMALL_CHUNK : band ? map->inputs : CHUNK;
    // If the rows read much of the panel between them, all of it comes sooner from memory than those scattered lines.
    const int64_t pace = !band && 2 * num_pairs >= map->inputs ? ceil_div(map->panel_bytes, PREFETCHES * num_pairs) : 0;
    for (int64_t k = 0; k < map->inputs; k += chunk)
        for (int64_t r = 0, end = min(k + chunk, map->inputs) * LINE_BYTES; r < rows; r++)
            if (!pace) next[r] = add_pairs(OWN_LINES, next[r], end, weights, totals[r], NULL, 0);
            else if (LANES == 8 && is_early_zen) next[r] = add_pairs(STREAM_ONCE, next[r], end, weights, totals[r], &ahead, pace);
            else next[r] = add_pairs(STREAM, next[r], end, weights, totals[r], &ahead, pace);

    for (int64_t r = 0; r < rows; r++)
        UNROLL for (int i = 0; i < VECTORS; i++) {
            int64_t column = panel * WIDTH + i * LANES;
            Floats product = to_floats(totals[r][i]) * row_at(call, first + r)->scale * load(map->column_scales + column);
            put(map, call->residual, call->y, first + r, column, product + load(map->bias + column));
        }
}

EXPORT int sparse_linear(const Linear *map, const float *x, const float *residual, float *y, int64_t rows, int threads) {
    if (!rows) return 1;
    // Bands are as large as they can be while each thread still gets two tasks.
    const int64_t wanted = min(ceil_div(2 * most_threads(threads), map->num_panels), ceil_div(rows, SMALLEST_BAND));
    const int64_t bands = max(wanted, ceil_div(rows, LARGEST_BAND)), room = map->inputs + LANES;
    const int64_t row_bytes = sizeof(Row) + (room / 2 + AHEAD) * sizeof(Pair);
    Call call = {map, x, residual, y, rows, bands, row_bytes, malloc(rows * row_bytes)};
    if (!call.listed) return 0;
    Job first = {list_pairs, &call, ceil_div(rows, ROWS_PER_TASK), 20 * rows * map->inputs, 2 * room * sizeof(float)};
    Job second = {multiply, &call, bands * map->num_panels, (rows + 4) * map->inputs * map->outputs / 4};
    int done = run_job(&first, threads) && run_job(&second, threads);
    free(call.listed);
    return done;
}
