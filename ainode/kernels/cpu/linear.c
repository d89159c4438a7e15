// y = activation(W norm(x) + bias) + residual, with the product in integers. Each row is scaled and summed on its own,
// so its result is the same, bit for bit, in any batch and on any number of threads.
#include "processor.h"
#include "tiles.h"

// A band of tiles stays in the second-level cache while the panels stream past it.
enum { BAND_BYTES = LANES * 24 * 1024, AHEAD = LANES == 16 ? 8192 : 2048, ROWS_PER_TASK = 2, FEWEST_TILES = 5 };

typedef struct {
    const Linear *map;
    const float *x, *residual;
    float *y;
    int64_t rows, height, num_tiles, num_bands;
    int64_t stripes_bytes, tile_bytes;
    Prefetch later;   // The weights of a later map. Its pace is 0 if there is none to fetch.
    int64_t share;    // How many of their bytes fall to each tile of each panel.
    char *quantised;  // For each tile: its stripes and then, unless they are 8-bit, its rows' scales.
} Call;

static void quantise_rows(const void *argument, int64_t task, void *scratch) {
    const Call *call = argument;
    const Linear *map = call->map;
    float *row = scratch;
    for (int64_t r = task * ROWS_PER_TASK; r < min(call->rows, (task + 1) * ROWS_PER_TASK); r++) {
        char *tile = call->quantised + r / call->height * call->tile_bytes;
        int64_t place = r % call->height;
        float norm = normalise(map, call->x + r * map->inputs, row);
        if (map->offsets) {
            for (int64_t k = 0; k < map->padded_inputs; k += LANES) store(row + k, load(row + k) * norm - load(map->offsets + k));
            norm = 1;
        }
        for (int64_t k = 0; map->bits < 16 && k < map->padded_inputs; k += GROUP) {
            prefetch_floats(call->x + (r + 1) * map->inputs + k, GROUP);
            rotate(row + k);
            if (map->bits == 8) quantise8(map, row + k, norm, (Group *)tile + k / GROUP * TILE_ROWS + place);
        }
        if (map->bits > 8) quantise16(map, row, norm, tile + place * CACHE_LINE, (float *)(tile + call->stripes_bytes) + place);
    }
}

// A tile's results lie a whole row apart. The hardware prefetcher does not follow that stride, so they are prefetched here.
INLINE void fetch_results(const Call *call, int64_t first_row, int rows, int64_t panel) {
    int64_t width = call->map->activation == ACTIVATION_SWIGLU ? LANES : PANEL;
    for (int64_t r = first_row; r < first_row + rows; r++)
        for (int64_t c = 0; c < width; c += CACHE_LINE / sizeof(float)) {
            int64_t at = r * call->map->outputs + panel * width + c;
            __builtin_prefetch(call->y + at, 1, 2);
            if (call->residual) __builtin_prefetch(call->residual + at, 0, 2);
        }
}

static void finish(const Call *call, int64_t first_row, int rows, int64_t panel, Tile tile) {
    const Linear map = *call->map;  // Copies, which the compiler need not read again after every store.
    const float *scales = map.column_scales + panel * PANEL, *bias = map.bias + panel * PANEL, *residual = call->residual;
    float *y = call->y;
    for (int r = 0; r < rows; r++) {
        Floats a = tile[r][0] * load(scales) + load(bias), b = tile[r][1] * load(scales + LANES) + load(bias + LANES);
        if (map.activation == ACTIVATION_SWIGLU) {  // The panel is a vector of gates and one of their values.
            put(&map, residual, y, first_row + r, panel * LANES, silu(a) * b);
            continue;
        }
        if (map.activation == ACTIVATION_RELU) a = larger(splat(0), a), b = larger(splat(0), b);
        if (map.activation == ACTIVATION_SILU) a = silu(a), b = silu(b);
        put(&map, residual, y, first_row + r, panel * PANEL, a);
        put(&map, residual, y, first_row + r, panel * PANEL + LANES, b);
    }
}

// A task is one band times one panel. The first tile unpacks 12-bit weights, and leaves them in `scratch` for the others.
static void multiply(const void *argument, int64_t task, void *scratch) {
    const Call *call = argument;
    const Linear *map = call->map;
    const int64_t band = task / map->num_panels, panel = task % map->num_panels;
    const int64_t first = call->num_tiles * band / call->num_bands, tiles = call->num_tiles * (band + 1) / call->num_bands - first;
    const char *w = map->panels + panel * map->panel_bytes;

    // A lone tile fetches a little ahead of itself. Several tiles each fetch a part of the next panel.
    Prefetch ahead = {w + AHEAD, ceil_div(map->bits == 12 ? CACHE_LINE * 3 / 4 : CACHE_LINE, tiles)};
    for (int64_t t = 0; t < tiles; t++) {
        int64_t row = (first + t) * call->height;
        int height = (int)min(call->height, call->rows - row);
        const char *x = call->quantised + (first + t) * call->tile_bytes, *end = x + call->stripes_bytes;
        if (tiles > 1) ahead.at = w + map->panel_bytes + map->panel_bytes / tiles * t;
        Prefetch later = {call->later.at + (panel * tiles + t) * call->share, call->later.pace};
        Tile tile __attribute__((aligned(CACHE_LINE)));
        fetch_results(call, row, height, panel);
        if (map->bits == 8) {
            WITH_ROWS(height, tile8, (const Group *)x, (const Group *)end, w, ahead, later, tile)
        } else if (map->bits == 16 || t > 0) {
            WITH_ROWS(height, tile16, 16, READ, x, end, map->bits == 16 ? w : scratch, NULL, ahead, later, tile)
        } else if (tiles > 1) {
            WITH_ROWS(height, tile16, 12, KEPT, x, end, w, scratch, ahead, later, tile)
        } else if (LANES == 8 && is_amd) {
            // 12-bit weights are those of a model that is too large for the last-level cache, and a single call reads them once.
            // They would only push out the node's code, and a database's data. AMD's processors let a prefetch bypass that cache
            // at no cost, whereas on Intel's it also bypasses the second level, which can slow the stream.
            WITH_ROWS(height, tile16, 12, PASSED, x, end, w, NULL, ahead, later, tile)
        } else {
            WITH_ROWS(height, tile16, 12, READ, x, end, w, NULL, ahead, later, tile)
        }
        finish(call, row, height, panel, tile);
    }
}

int linear_before(const Linear *map, const Linear *later, const float *x, const float *residual, float *y, int64_t rows, int threads) {
    if (!rows) return 1;
    const int64_t inputs = map->padded_inputs, tiles = ceil_div(rows, TILE_ROWS);
    const int64_t stripes_bytes = TILE_ROWS * (map->bits == 8 ? inputs / GROUP * sizeof(Group) : inputs * sizeof(int16_t));
    const int64_t tile_bytes = round_up(stripes_bytes, CACHE_LINE) + CACHE_LINE, bands = min(tiles, ceil_div(tiles * tile_bytes, BAND_BYTES));
    char *quantised = aligned_alloc(CACHE_LINE, tiles * tile_bytes);
    if (!quantised) return 0;

    Call call = {map, x, residual, y, rows, tile_height(rows), tiles, bands, stripes_bytes, tile_bytes, .quantised = quantised};
    // With few tiles this product waits for memory itself, and with several bands the later one does not.
    if (later && tiles >= FEWEST_TILES && bands == 1) {
        call.share = later->num_panels * later->panel_bytes / (map->num_panels * tiles);
        call.later = (Prefetch){later->panels, min(CACHE_LINE, ceil_div(call.share, LATER_LINES * inputs / 32))};
    }
    Job first = {quantise_rows, &call, ceil_div(rows, ROWS_PER_TASK), 20 * rows * inputs, inputs * sizeof(float)};
    Job second = {multiply, &call, bands * map->num_panels, (rows + 4) * inputs * map->num_panels * PANEL};
    if (map->bits == 12 && tiles > 1) second.scratch_bytes = inputs * PANEL * sizeof(int16_t);
    int done = run_job(&first, threads) && run_job(&second, threads);
    free(quantised);
    return done;
}

EXPORT int linear(const Linear *map, const float *x, const float *residual, float *y, int64_t rows, int threads) {
    return linear_before(map, NULL, x, residual, y, rows, threads);
}
