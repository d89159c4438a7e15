// Replays a network's kernel calls, which tape.py has recorded and checked.
#define _GNU_SOURCE
#include <sys/mman.h>

#include "attention.h"
#include "linear.h"
#include "norm.h"

enum { LINEAR, SPARSE_LINEAR, ATTENTION, LAYER_NORM, TAKE_WANTED, FILL_BLANK };
// A buffer is named by the floats that lie before it for each token, or by one of these.
enum { NONE = -1, INPUT = -2, OUTPUT = -3 };
enum { HUGE_PAGE = 2 << 20, LARGE_BLOCK = 32 << 20 };  // `keep_freed_memory` has glibc map blocks from this size on afresh.

typedef struct {
    int64_t kind, x, other, y;  // `other` is a map's residual, or the tokens that may be blank.
    int64_t only_wanted;        // Whether `y` has a row for each wanted token, or else for each token.
    int64_t width, other_width, layer;
    const void *constants[2];  // A map and the one that it prefetches, a norm's scale and shift, or the vector for blank tokens.
    double eps;
} Operation;

typedef struct {
    const Layout *layout;
    const int64_t *wanted;
    float *input, *output, *buffers;
    int64_t num_tokens, num_wanted;
    int threads;
} Pass;

static float *buffer(const Pass *pass, int64_t name) {
    return name == NONE ? NULL : name == INPUT ? pass->input : name == OUTPUT ? pass->output : pass->buffers + name * pass->num_tokens;
}

static int is_blank(const float *token, int64_t width) {
    for (int64_t k = 0; k < width; k++)
        if (token[k] != 0) return 0;
    return 1;
}

static int perform(const Pass *pass, const Operation *op) {
    const float *x = buffer(pass, op->x), *other = buffer(pass, op->other);
    const int64_t rows = op->only_wanted ? pass->num_wanted : pass->num_tokens, width = op->width;
    float *y = buffer(pass, op->y);
    switch (op->kind) {
    case LINEAR:
        return linear_before(op->constants[0], op->constants[1], x, other, y, rows, pass->threads);
    case SPARSE_LINEAR:
        return sparse_linear(op->constants[0], x, other, y, rows, pass->threads);
    case ATTENTION:
        return attention(pass->layout, x, y, op->layer, op->only_wanted, pass->threads);
    case LAYER_NORM:
        return layer_norm(x, op->constants[0], op->constants[1], y, rows, width, rows, 0, op->eps, pass->threads);
    case TAKE_WANTED:
        for (int64_t r = 0; r < rows; r++) memcpy(y + r * width, x + pass->wanted[r] * width, width * sizeof *y);
        break;
    case FILL_BLANK:
        for (int64_t r = 0; r < rows; r++) {
            const float *source = is_blank(other + r * op->other_width, op->other_width) ? op->constants[0] : x + r * width;
            if (source != y + r * width) memcpy(y + r * width, source, width * sizeof *y);
        }
    }
    return 1;
}

// The allocator keeps smaller blocks for reuse. A large one is mapped afresh, and huge pages spare it most of its page faults.
static float *allocate(int64_t bytes) {
    if (bytes < LARGE_BLOCK) return aligned_alloc(CACHE_LINE, bytes + CACHE_LINE);  // A request for no bytes may give NULL.
    float *block = aligned_alloc(HUGE_PAGE, round_up(bytes, HUGE_PAGE));
    if (block) madvise(block, bytes, MADV_HUGEPAGE);
    return block;
}

// `floats` is what all buffers take for one token. Returns 0 if there was no memory.
EXPORT int replay(const Operation *operations, int64_t count, int64_t floats, const Layout *layout, const int64_t *wanted,
                  float *input, float *output, int64_t num_tokens, int64_t num_wanted, int threads) {
    float *buffers = allocate(num_tokens * floats * sizeof(float));
    const Pass pass = {layout, wanted, input, output, buffers, num_tokens, num_wanted, threads};
    int begun = begin_own_threads(threads), done = buffers != NULL;
    for (int64_t i = 0; done && i < count; i++) done = perform(&pass, operations + i);
    if (begun) end_own_threads(threads);
    free(buffers);
    return done;
}
