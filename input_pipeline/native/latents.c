// Draws latents from their cached moments. It gives what `sample_latents` does in JAX, to within rounding.
//
// The loops are plain, and the compiler turns them into vector code.

#include "kernel.h"

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } FloatFormat;

enum { BLOCK = 256 };  // Each stage handles this many values before the next, so that its loop is short.

// These are least-squares fits at Chebyshev nodes, with the highest power first. The first is log2(m), in
// powers of m - 1.5, for m from 1 to 2. The second is sqrt(2) * erfinv(x) / x, in powers of t - 3.37, where
// t = sqrt(3 - log2(1 - x * x)).
static const float LOG2_FIT[] = {1.47788938e-02f, -2.51234869e-02f, 3.74628726e-02f, -7.05895870e-02f,
                                 1.42526377e-01f, -3.20632339e-01f, 9.61795972e-01f, 5.84962765e-01f};
static const float QUANTILE_FIT[] = {-1.97466828e-05f, 2.60161333e-05f,  2.18352197e-04f,  -4.22773041e-04f,
                                     -7.98691305e-04f, 2.95736696e-03f,  -1.17521693e-03f, -9.23720333e-03f,
                                     2.44982856e-02f,  -2.74399927e-02f, -1.14416114e-02f, 1.33803106e+00f,
                                     3.17449216e+00f};

#define POLYNOMIAL(fit, x) polynomial(fit, sizeof(fit) / sizeof(float), x)

INLINE float polynomial(const float *coefficients, int count, float x) {
    float sum = coefficients[0];
#pragma clang loop unroll(full)
    for (int n = 1; n < count; n++) sum = sum * x + coefficients[n];
    return sum;
}

// This is `mix` in hashing.py.
INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
}

INLINE float float_of(uint32_t bits) {
    return (union {
               uint32_t bits;
               float value;
           }){.bits = bits}
        .value;
}

INLINE uint32_t bits_of(float value) {
    return (union {
               float value;
               uint32_t bits;
           }){.value = value}
        .bits;
}

// Writes a block of what `Rng.normal` draws with this key, from the position `start`.
static void draw_normal(const uint32_t key[2], uint32_t start, float *restrict noise) {
    float uniform[BLOCK];  // It lies strictly between -1 and 1.
    for (uint32_t n = 0; n < BLOCK; n++) {
        uint32_t bits = mix(mix(key[0] + (start + n) * 0x9E3779B9u) ^ key[1]);
        uniform[n] = (float)((int32_t)(bits >> 8 | 1) - (1 << 23)) * 0x1p-23f;
    }
#pragma clang loop interleave_count(4)
    for (int n = 0; n < BLOCK; n++) {
        uint32_t bits = bits_of((1 - uniform[n]) * (1 + uniform[n]));
        float mantissa = float_of((bits & 0x7FFFFF) | 0x3F800000);
        float squared = (float)(3 + 127 - (int32_t)(bits >> 23)) - POLYNOMIAL(LOG2_FIT, mantissa - 1.5f);
        noise[n] = __builtin_sqrtf(squared) - 3.37f;
    }
#pragma clang loop interleave_count(4)
    for (int n = 0; n < BLOCK; n++) noise[n] = POLYNOMIAL(QUANTILE_FIT, noise[n]) * uniform[n];
}

INLINE float from_float16(uint32_t half) {
    uint32_t size = half & 0x7FFF;
    uint32_t usual = (size << 13) + (size < 0x7C00 ? 112u << 23 : 224u << 23);  // The others are not finite.
    uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
    return float_of((size < 0x400 ? subnormal : usual) | (half & 0x8000) << 16);
}

typedef struct {
    Array rows;  // Where each row's `Bytes` lie. A row has the image's values, and then any of its mirror's.
    int64_t format;
} Moment;

static int64_t bytes_per_value(Moment moment) {
    return moment.format == FLOAT32 ? 4 : 2;
}

static Bytes row_at(Moment moment, int64_t row) {
    return *(const Bytes *)row_of(moment.rows, row);
}

static bool is_valid(Moment moment, int64_t rows) {
    return moment.format >= FLOAT32 && moment.format <= BFLOAT16 &&
           has_shape(moment.rows, rows, sizeof(Bytes));
}

static bool holds(Moment moment, int64_t row, int64_t values) {
    return row_at(moment, row).size >= values * bytes_per_value(moment);
}

// Asks for a block of a row, so that it arrives while the noise is drawn.
static void prefetch_values(Moment moment, int64_t row, int64_t start, int64_t count) {
    prefetch(row_at(moment, row).data + start * bytes_per_value(moment), count * bytes_per_value(moment));
}

// Converts `count` values of a row to float32.
static void read_values(Moment moment, int64_t row, int64_t start, int64_t count, float *restrict values) {
    typedef uint16_t __attribute__((aligned(1), may_alias)) Half;
    const void *from = row_at(moment, row).data + start * bytes_per_value(moment);
    const Half *halves = from;
    if (moment.format == FLOAT32) {
        memcpy(values, from, count * sizeof(float));
    } else if (moment.format == FLOAT16) {
        for (int64_t n = 0; n < count; n++) values[n] = from_float16(halves[n]);
    } else {
        for (int64_t n = 0; n < count; n++) values[n] = float_of((uint32_t)halves[n] << 16);
    }
}

typedef struct {
    Moment mean, std;
    Array sides;    // The side that each row takes, as int32.
    Array keys;     // The two uint32 words that key each row's noise.
    Array scaling;  // The shift and the scale, as float32.
    Array out;      // float32.
} LatentsJob;

// Writes `(mean + std * noise - shift) * scale` to every row of `out`.
EXPORT Status sample_latents(const void *arguments, int64_t, Scratch) {
    const LatentsJob *job = arguments;
    int64_t rows = job->out.count, length = job->out.row_bytes / (int64_t)sizeof(float);
    if (!has_shape(job->sides, rows, 4) || !has_shape(job->keys, rows, 8)) return REFUSED;
    if (!has_shape(job->scaling, 2, 4) || !is_valid(job->mean, rows) || !is_valid(job->std, rows))
        return REFUSED;
    float shift = *(const float *)row_of(job->scaling, 0), scale = *(const float *)row_of(job->scaling, 1);
    for (int64_t row = 0; row < rows; row++) {
        int64_t side = *(const int32_t *)row_of(job->sides, row), first = side * length;
        if (side < 0 || side > 1) return REFUSED;
        if (!holds(job->mean, row, first + length) || !holds(job->std, row, first + length)) return REFUSED;
        for (int64_t start = 0; start < length; start += BLOCK) {
            float mean[BLOCK], std[BLOCK], noise[BLOCK], *out = (float *)row_of(job->out, row) + start;
            int64_t count = min(BLOCK, length - start);
            prefetch_values(job->mean, row, first + start, count);
            prefetch_values(job->std, row, first + start, count);
            draw_normal(row_of(job->keys, row), (uint32_t)start, noise);
            read_values(job->mean, row, first + start, count, mean);
            read_values(job->std, row, first + start, count, std);
            for (int64_t n = 0; n < count; n++) out[n] = (mean[n] + std[n] * noise[n] - shift) * scale;
        }
    }
    return DONE;
}
