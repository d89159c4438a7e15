// Attention over packed rows, in float32: rotation, the KV cache, softmax and both products in one pass over each head.
#include "attention.h"

#include "threads.h"

// One sequence. It begins at `start` among the new tokens, `wanted_start` among the wanted ones and `key_start` in the slots.
typedef struct {
    int64_t start, length, num_past, num_wanted, wanted_start, key_start;
} Span;

struct Layout {
    const int64_t *arrays;  // The arrays of `Spans`, end to end: lengths, num_wanted, num_past, positions, slots.
    Span *spans;            // Filled by `plan_attention`.
    int64_t *wanted;        // Filled by `plan_attention`.
    float *slab;            // [layers, num_slots, 2 * width], or null if no state is read or kept.
    int64_t num_spans, num_tokens, num_keys, num_slots, num_heads, head_dim, causal;
    double scale;
    int64_t num_wanted, max_keys, max_position, work;  // Set by `plan_attention`.
    const float *rotation;                             // [positions, head_dim]: cosines, then sines. May be null.
};

enum { NO_SLOT = -1 };

INLINE const int64_t *positions_of(const Layout *layout) { return layout->arrays + 3 * layout->num_spans; }
INLINE const int64_t *slots_of(const Layout *layout) { return positions_of(layout) + layout->num_tokens; }

typedef struct {
    const Layout *layout;
    const float *qkv;
    float *out;
    int64_t layer, only_wanted;
} Call;

INLINE void rotate(const Layout *layout, int64_t token, const float *restrict x, float *restrict out) {
    int64_t half = layout->head_dim / 2;
    if (!layout->rotation) {
        memcpy(out, x, layout->head_dim * sizeof(float));
        return;
    }
    const float *cos = layout->rotation + positions_of(layout)[token] * layout->head_dim, *sin = cos + half;
    for (int64_t j = 0; j < half; j++) {
        out[j] = x[j] * cos[j] - x[j + half] * sin[j];
        out[j + half] = x[j + half] * cos[j] + x[j] * sin[j];
    }
}

// c[rows, PANEL] = a[rows, depth] b[depth, PANEL]
INLINE void product(const int rows, const float *a, int64_t a_stride, const float *b, int64_t depth, float *c, int64_t c_stride) {
    Floats sums[TILE_ROWS][2] = {0};
    for (int64_t k = 0; k < depth; k++, b += PANEL) {
        Floats left = load(b), right = load(b + LANES);
        UNROLL for (int r = 0; r < rows; r++) sums[r][0] += a[r * a_stride + k] * left, sums[r][1] += a[r * a_stride + k] * right;
    }
    UNROLL for (int r = 0; r < rows; r++) store(c + r * c_stride, sums[r][0]), store(c + r * c_stride + LANES, sums[r][1]);
}

// Softmax without the division: turns the first `count` scores into weights, and the others up to `padded` into zeros.
// Returns the weights' sum.
static float softmax_weights(float *scores, int64_t count, int64_t padded, float scale) {
    Floats first = splat(scores[0]), peak = {0}, sum = {0};
    for (int64_t k = 0; k < count; k += LANES) peak = larger(peak, keep_first(load(scores + k) - first, count - k));
    float top = scores[0] + max_lanes(peak);
    for (int64_t k = 0; k < padded; k += LANES) {
        Floats weights = keep_first(exponential((load(scores + k) - top) * scale), count - k);
        store(scores + k, weights);
        sum += weights;
    }
    return sum_lanes(sum);
}

// Transposes rows[8][stride] into the first 8 lanes of columns[count][PANEL].
INLINE void transpose(const float *rows, int64_t stride, int64_t count, float *columns) {
    for (int64_t j = 0; j < count; j += 4) {
        typedef VECTOR_OF(float, 8) EightFloats;
        EightFloats v[4];
        UNROLL for (int i = 0; i < 4; i++) {
            FourFloats low = *(const FourFloats *)(rows + i * stride + j), high = *(const FourFloats *)(rows + (i + 4) * stride + j);
            v[i] = __builtin_shufflevector(low, high, EIGHT_LANES(0));
        }
        UNROLL for (int round = 0; round < 2; round++) {  // Interleaving twice transposes each half's four by four.
            EightFloats before[4] = {v[0], v[1], v[2], v[3]};
            UNROLL for (int i = 0; i < 2; i++) {
                v[2 * i] = __builtin_shufflevector(before[i], before[i + 2], 0, 8, 1, 9, 4, 12, 5, 13);
                v[2 * i + 1] = __builtin_shufflevector(before[i], before[i + 2], 2, 10, 3, 11, 6, 14, 7, 15);
            }
        }
        UNROLL for (int i = 0; i < 4; i++) *(EightFloats *)(columns + (j + i) * PANEL) = v[i];
    }
}

// A task is one head of one sequence.
static void attend(const void *argument, int64_t task, void *scratch) {
    const Call *call = argument;
    const Layout *layout = call->layout;
    const Span *span = layout->spans + task / layout->num_heads;
    const int64_t head = task % layout->num_heads;
    const int64_t dim = layout->head_dim, width = layout->num_heads * dim, padded_dim = round_up(dim, PANEL);
    const int64_t num_keys = span->num_past + span->length, padded_keys = round_up(num_keys, PANEL);
    float *keys = scratch;                           // [padded_keys / PANEL][padded_dim][PANEL]
    float *values = keys + padded_keys * padded_dim;  // [padded_dim / PANEL][padded_keys][PANEL]
    float *rows = values + padded_keys * padded_dim;  // [PANEL][padded_dim]: holds keys until they are transposed, then queries, then results.
    float *scores = rows + PANEL * padded_dim;        // [TILE_ROWS][padded_keys]

    float *state = layout->slab ? layout->slab + call->layer * layout->num_slots * 2 * width + head * dim : NULL;
    const float *qkv = call->qkv + head * dim;
    for (int64_t k = 0; k < num_keys; k++) {
        int64_t token = span->start + k - span->num_past, slot = state ? slots_of(layout)[span->key_start + k] : NO_SLOT;
        float *key = rows + k % 8 * padded_dim, *kept = slot == NO_SLOT ? NULL : state + slot * 2 * width;
        const float *value = k < span->num_past ? kept + width : qkv + (3 * token + 2) * width;
        if (k < span->num_past) {
            memcpy(key, kept, dim * sizeof(float));
        } else {
            rotate(layout, token, qkv + (3 * token + 1) * width, key);
            if (kept) memcpy(kept, key, dim * sizeof(float)), memcpy(kept + width, value, dim * sizeof(float));
        }
        for (int64_t j = 0; j < dim; j += LANES)
            store(values + (j / PANEL * padded_keys + k) * PANEL + j % PANEL, load_first(value + j, dim - j));
        if (k % 8 == 7 || k == num_keys - 1) transpose(rows, padded_dim, dim, keys + k / PANEL * PANEL * padded_dim + k % PANEL / 8 * 8);
    }

    const int64_t first = call->only_wanted ? span->length - span->num_wanted : 0;
    float *out = call->out + ((call->only_wanted ? span->wanted_start : span->start) - first) * width + head * dim;
    // A head's inputs lie too far apart for the hardware prefetcher, so those of the next task are fetched during this one.
    const float *next = head + 1 < layout->num_heads ? qkv + 3 * span->start * width + dim : call->qkv + 3 * (span->start + span->length) * width;
    for (int64_t q = first, most = tile_height(span->length - first); q < span->length; q += most) {
        int height = (int)min(most, span->length - q);
        int64_t visible = layout->causal ? span->num_past + q + height : num_keys;
        float sums[TILE_ROWS];
        for (int r = 0; r < height; r++) rotate(layout, span->start + q + r, qkv + 3 * (span->start + q + r) * width, rows + r * padded_dim);
        for (int64_t k = 0; k < visible; k += PANEL) WITH_ROWS(height, product, rows, padded_dim, keys + k * padded_dim, dim, scores + k, padded_keys)
        for (int r = 0; r < height; r++) {
            for (int part = 0; part < 3; part++) prefetch_floats(next + (3 * (q + r) + part) * width, dim);
            prefetch_floats(out + (q + r) * width, dim);
            sums[r] = softmax_weights(scores + r * padded_keys, layout->causal ? span->num_past + q + r + 1 : num_keys, visible, layout->scale);
        }
        for (int64_t j = 0; j < dim; j += PANEL) WITH_ROWS(height, product, scores, padded_keys, values + j * padded_keys, visible, rows + j, padded_dim)
        for (int r = 0; r < height; r++) {
            float factor = 1 / sums[r];
            for (int64_t j = 0; j < dim; j++) out[(q + r) * width + j] = rows[r * padded_dim + j] * factor;
        }
    }
}

// Lays out the spans once for all layers. Returns 0 if they would make `attention` read or write out of bounds.
EXPORT int plan_attention(Layout *layout) {
    const int64_t count = layout->num_spans, *positions = positions_of(layout), *slots = slots_of(layout);
    int64_t start = 0, wanted_start = 0, key_start = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t length = layout->arrays[i], num_wanted = layout->arrays[count + i], num_past = layout->arrays[2 * count + i];
        if (length < 1 || length > layout->num_tokens - start || num_wanted < 0 || num_wanted > length) return 0;
        if (num_past < 0 || num_past > (layout->slab ? layout->num_keys - key_start - length : 0)) return 0;
        int64_t num_keys = num_past + length;
        for (int64_t k = 0; layout->slab && k < num_keys; k++)
            if (slots[key_start + k] < (k < num_past ? 0 : NO_SLOT) || slots[key_start + k] >= layout->num_slots) return 0;
        layout->spans[i] = (Span){start, length, num_past, num_wanted, wanted_start, key_start};
        start += length, key_start += num_keys;
        for (int64_t token = start - num_wanted; token < start; token++) layout->wanted[wanted_start++] = token;
        if (num_keys > layout->max_keys) layout->max_keys = num_keys;
        layout->work += 4 * (length + 8) * num_keys * layout->num_heads * layout->head_dim;
    }
    for (int64_t token = 0; token < layout->num_tokens; token++) {
        if (positions[token] < 0) return 0;
        if (positions[token] > layout->max_position) layout->max_position = positions[token];
    }
    layout->num_wanted = wanted_start;
    return start == layout->num_tokens && (!layout->slab || key_start == layout->num_keys);
}

EXPORT int attention(const Layout *layout, const float *qkv, float *out, int64_t layer, int64_t only_wanted, int threads) {
    int64_t dim = round_up(layout->head_dim, PANEL), keys = round_up(layout->max_keys, PANEL);
    int64_t floats = (2 * keys + PANEL) * dim + TILE_ROWS * keys;
    Call call = {layout, qkv, out, layer, only_wanted};
    // Padding lanes reach no result, but they are multiplied too, and leftover subnormal numbers would make that slow.
    Job job = {attend, &call, layout->num_spans * layout->num_heads, layout->work, floats * sizeof(float), .zeroed = 1};
    return run_job(&job, threads);
}
