// A flow-matching head with its sampling loop, in one call. `FlowHead.plain` in models/sundial/flow.py is its reference.
#include "linear.h"
#include "norm.h"

enum { ROWS_PER_TASK = 8 };

typedef struct {
    const Linear *modulate, *project, *read_out;
    const Linear *const *loop;          // The two maps of each block, and then the one that feeds the result back.
    const float *times, *project_bias;  // [steps, width] and [width]
    int64_t num_blocks, num_steps;
    double eps;
} Head;

typedef struct {
    const float *times, *conditions;
    float *contexts;  // [steps, lines, width]
    int64_t lines, width;
} Contexts;

typedef struct {
    const float *modulations;  // This step's [lines, parts, width]: each block's shift, scale and gate, then a shift and a scale.
    const float *drift;
    float *state, *total, *stream, *normal, *change;  // Like `drift`, each is [rows, width].
    int64_t num_blocks, num_samples, rows, width;
    float eps;
    int64_t block;  // The one that the rows are about to enter. After the last comes the final norm.
} Call;

// Adds the previous block's gated change to the residual stream, and normalises the sum.
static void enter_block(const void *argument, int64_t task, void *scratch) {
    const Call call = *(const Call *)argument;
    const int64_t n = call.width, parts = 3 * call.num_blocks + 2;
    for (int64_t r = task * ROWS_PER_TASK; r < min(call.rows, (task + 1) * ROWS_PER_TASK); r++) {
        const float *shift = call.modulations + (r / call.num_samples * parts + 3 * call.block) * n, *scale = shift + n;
        const float *change = call.change + r * n, *drift = call.drift + r * n;
        float *state = call.state + r * n, *total = call.total + r * n, *stream = call.stream + r * n, *normal = call.normal + r * n;
        if (call.block == 0) {
            memcpy(stream, state, n * sizeof(float));
        } else {
            const float *gate = shift - n;
            for (int64_t k = 0; k < n; k++) stream[k] += gate[k] * change[k];
        }
        layer_norm_row(stream, scale, shift, normal, n, call.eps);
        if (call.block == call.num_blocks)
            for (int64_t k = 0; k < n; k++) total[k] += normal[k], state[k] -= drift[k];
    }
}

// Returns 0 if there was no memory.
static int step(Call *call, const Linear *const *maps, float *hidden, int threads) {
    const Job enter = {enter_block, call, ceil_div(call->rows, ROWS_PER_TASK), 10 * call->rows * call->width};
    for (call->block = 0; call->block < call->num_blocks; call->block++, maps += 2) {
        int done = run_job(&enter, threads) && linear(maps[0], call->normal, NULL, hidden, call->rows, threads);
        if (!done || !linear(maps[1], hidden, NULL, call->change, call->rows, threads)) return 0;
    }
    return run_job(&enter, threads) && linear(maps[0], call->normal, call->state, call->state, call->rows, threads);
}

// A task is one step of one line.
static void make_context(const void *argument, int64_t task, void *scratch) {
    const Contexts call = *(const Contexts *)argument;
    const int64_t n = call.width;
    const float *time = call.times + task / call.lines * n, *condition = call.conditions + task % call.lines * n;
    for (int64_t k = 0; k < n; k += LANES)
        store_first(call.contexts + task * n + k, silu(load_first(time + k, n - k) + load_first(condition + k, n - k)), n - k);
}

// `conditions` is [lines, width], and `noise` and `samples` are [lines * num_samples, points]. Returns 0 if there was no memory.
EXPORT int flow_head(const Head *head, const float *conditions, const float *noise, float *samples, int64_t lines,
                     int64_t num_samples, int threads) {
    const int64_t width = head->project->outputs, rows = lines * num_samples, size = round_up(rows * width + 1, CACHE_LINE);
    const int64_t num_contexts = head->num_steps * lines, contexts_size = round_up(num_contexts * width, CACHE_LINE);
    const int64_t parts = 3 * head->num_blocks + 2;
    float *memory = aligned_alloc(CACHE_LINE, (7 * size + (1 + parts) * contexts_size) * sizeof(float));
    if (!memory) return 0;
    float *drift = memory, *state = drift + size, *total = state + size, *hidden = total + size, *work = hidden + size;
    float *contexts = work + 3 * size, *modulations = contexts + contexts_size;

    const Contexts making = {head->times, conditions, contexts, lines, width};
    const Job job = {make_context, &making, num_contexts, 20 * num_contexts * width};
    int done = run_job(&job, threads) && linear(head->modulate, contexts, NULL, modulations, num_contexts, threads)
        && linear(head->project, noise, NULL, drift, rows, threads);
    for (int64_t at = 0; done && at < rows * width; at += width)
        for (int64_t k = 0; k < width; k++) state[at + k] = drift[at + k] + head->project_bias[k], drift[at + k] /= head->num_steps, total[at + k] = 0;

    Call call = {modulations, drift, state, total, work, work + size, work + 2 * size, head->num_blocks, num_samples, rows, width, head->eps};
    for (int64_t k = 0; done && k < head->num_steps; k++, call.modulations += lines * parts * width) done = step(&call, head->loop, hidden, threads);
    done = done && linear(head->read_out, total, NULL, samples, rows, threads);
    free(memory);
    return done;
}
