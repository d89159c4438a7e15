// Standard normal numbers, bit for bit those of numpy's `default_rng((a, b)).standard_normal(dtype=float32)`.
// That is O'Neill's seed sequence and PCG64 generator, feeding Marsaglia and Tsang's ziggurat.
#include <math.h>

#include "common.h"

// A fused multiply-add would round otherwise than numpy does.
#pragma STDC FP_CONTRACT OFF

enum { LAYERS = 256, POOL = 4, BUFFER = 512 };
typedef unsigned __int128 Wide;
typedef VECTOR_OF(uint64_t, LANES) Longs;

typedef union {
    struct {
        float step;   // From one place to the next.
        float inner;  // Places below this lie wholly under the curve.
    };
    uint64_t both;
} Layer;

// As `ziggurat` in normal.py makes it. A word's low 9 bits choose a layer and a sign, and the other 23 a place in the layer.
typedef struct {
    Layer layers[2 * LAYERS];  // The second half has negative steps.
    float height[LAYERS];
    float tail;  // Where the layers end.
} Ziggurat;

// Each lane has one of the next states, and goes on by `LANES` states at a time: it is multiplied by `factor`, and `offset` is added.
typedef struct {
    Longs low, high;
    Wide factor, offset;
    int64_t used;
    uint32_t words[BUFFER];
} Generator;

static const Wide MULTIPLIER = (Wide)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645;

INLINE uint32_t fold(uint32_t x) { return x ^ x >> 16; }

INLINE uint32_t hash(uint32_t x, uint32_t *salt, uint32_t factor) {
    x ^= *salt;
    return fold(x * (*salt *= factor));
}

static void seed(Generator *random, uint32_t a, uint64_t b) {
    uint32_t pool[POOL] = {a, b, b >> 32, 0}, salt = 0x43B0D7E5;
    for (int i = 0; i < POOL; i++) pool[i] = hash(pool[i], &salt, 0x931E8875);
    for (int from = 0; from < POOL; from++)
        for (int to = 0; to < POOL; to++)
            if (from != to) pool[to] = fold(0xCA01F9DD * pool[to] - 0x4973F715 * hash(pool[from], &salt, 0x931E8875));

    uint64_t parts[4] = {0};
    salt = 0x8B51F9DD;
    for (int i = 0; i < 8; i++) parts[i / 2] |= (uint64_t)hash(pool[i % POOL], &salt, 0x58F38DED) << i % 2 * 32;
    const Wide increment = ((Wide)parts[2] << 64 | parts[3]) << 1 | 1;
    Wide state = (((Wide)parts[0] << 64 | parts[1]) + increment) * MULTIPLIER + increment;
    random->factor = 1, random->offset = 0, random->used = BUFFER;
    ROLLED for (int i = 0; i < LANES; i++) {
        state = state * MULTIPLIER + increment;
        random->low[i] = state, random->high[i] = state >> 64;
        random->factor *= MULTIPLIER, random->offset = random->offset * MULTIPLIER + increment;
    }
}

// Vectors multiply 32 bits by 32, so the carry from the low 64 bits is worked out by long multiplication.
static void refill(Generator *random) {
    const uint64_t HALF = UINT32_MAX, factor = random->factor, offset = random->offset;
    const uint64_t high_factor = random->factor >> 64, high_offset = random->offset >> 64;
    Longs low = random->low, high = random->high;
    ROLLED for (int i = 0; i < BUFFER; i += 2 * LANES) {
        const Longs bits = high ^ low, turn = high >> 58;
        *(Longs *)(random->words + i) = bits >> turn | bits << (-turn & 63);
        const Longs first = (low & HALF) * (factor & HALF) + (offset & HALF);
        const Longs second = (low >> 32) * (factor & HALF) + (first >> 32) + (offset >> 32);
        const Longs third = (low & HALF) * (factor >> 32) + (second & HALF);
        high = high * factor + low * high_factor + (low >> 32) * (factor >> 32) + (second >> 32) + (third >> 32) + high_offset;
        low = (first & HALF) | third << 32;
    }
    random->low = low, random->high = high, random->used = 0;
}

INLINE uint32_t next_word(Generator *random) {
    if (random->used == BUFFER) refill(random);
    return random->words[random->used++];
}

INLINE float uniform(Generator *random) { return (next_word(random) >> 8) * 0x1p-24f; }

// For the one word in 70 that falls at the outer end of its layer. Returns whether it gave a number.
static int settle(const Ziggurat *table, Generator *random, uint32_t word, float *x) {
    int layer = word % LAYERS;
    if (layer) {
        float y = (table->height[layer - 1] - table->height[layer]) * uniform(random) + table->height[layer];
        return y < exp(-0.5 * *x * *x);
    }
    float beyond, y;
    do {
        beyond = -0.27366123732975828f * log1pf(-uniform(random));  // The factor is 1 / tail.
        y = -log1pf(-uniform(random));
    } while (y + y <= beyond * beyond);
    *x = word >> 17 & 1 ? -(table->tail + beyond) : table->tail + beyond;
    return 1;
}

// Both return how many of their words gave a number at once. The next word's number is written too, but has yet to be settled.
INLINE int64_t draw_one(const Ziggurat *table, const uint32_t *words, float *out) {
    const Layer layer = table->layers[*words % (2 * LAYERS)];
    const float place = (int32_t)(*words >> 9);
    *out = place * layer.step;
    return place < layer.inner;
}

INLINE int64_t draw_vector(const Ziggurat *table, const uint32_t *words, float *out) {
    // `volatile` has each word read from memory, which is quicker than taking it out of a vector.
    Longs layers;
    UNROLL for (int i = 0; i < LANES; i++) layers[i] = table->layers[((volatile uint32_t *)words)[i] % (2 * LAYERS)].both;
    const Floats step = (Floats)__builtin_convertvector(layers, Ints), inner = (Floats)__builtin_convertvector(layers >> 32, Ints);
    const Floats place = to_floats(*(const Ints *)words >> 9 & (1 << 23) - 1);
    store(out, place * step);
    const uint64_t outer = nonzero_lanes((Floats)(place >= inner));
    return __builtin_expect(!outer, 1) ? LANES : __builtin_ctzll(outer);
}

static void draw(const Ziggurat *table, Generator *random, float *restrict out, int64_t size) {
    for (float *end = out + size; out < end;) {
        if (random->used == BUFFER) refill(random);
        const uint32_t *words = random->words + random->used;
        int64_t count = min(end - out, BUFFER - random->used), i = 0, drawn = LANES;
        while (i + LANES <= count && (drawn = draw_vector(table, words + i, out + i)) == LANES) i += LANES;
        if (drawn < LANES) i += drawn;
        else ROLLED while (i < count && draw_one(table, words + i, out + i)) i++;
        out += i;
        random->used += min(i + 1, count);
        if (i < count) out += settle(table, random, words[i], out);
    }
}

// `keys` is [count, 2], and each first key is below 2^32. `out` is [count, size].
EXPORT int normals(const Ziggurat *table, const uint64_t *keys, float *out, int64_t count, int64_t size) {
    Generator random;
    for (int64_t row = 0; row < count; row++) {
        seed(&random, keys[2 * row], keys[2 * row + 1]);
        draw(table, &random, out + row * size, size);
    }
    return 1;
}
