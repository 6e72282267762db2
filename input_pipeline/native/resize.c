// Resizes a box of an image, with the same integer roundings as the libraries that define each filter.
//
// A tap is an input pixel that contributes to an output pixel. Only the warp's window is computed.

#include <math.h>

#include "image.h"
#include "vector.h"

// A span of an axis's input pixels, counted from the start of its box.
typedef struct {
    int64_t start, stop;
} Span;

static int64_t count_of(const Axis *axis) {
    return axis->stop - axis->first;
}

// Returns the output pixel that comes `n`th when the window is taken in the input's order.
static int64_t in_input_order(const Axis *axis, int64_t n) {
    return axis->sign > 0 ? axis->first + n : axis->stop - 1 - n;
}

// Returns where `size` bytes of a row start, such that `slack` more bytes may be read after them. Near the
// end of the image, that takes a copy in `spare`.
static const uint8_t *readable(Image image, int64_t y, int64_t x, int64_t size, int64_t slack,
                               uint8_t *spare) {
    const uint8_t *start = pixel_at(image, y, x);
    if (image.data + size_of(image) - start >= size + slack) return start;
    return memcpy(spare, start, size);
}

// Tells the scaler that the output's rows up to `y` are finished. After a vertical flip it must wait for all.
static void finish_row(Scaler *scaler, const Axis *down, int64_t y, Image out) {
    if (down->sign > 0) scale_ready(scaler, (y + 1) * row_bytes_of(out));
}

// The bilinear filter of OpenCV's `resize`, for RGB.

enum { OPENCV_ONE = 2048 };

typedef struct {
    int64_t before;  // The input pixel before the output pixel's centre, which may be -1.
    float share;     // The share of the pixel after it.
} TwoTaps;

static TwoTaps two_taps(const Axis *axis, int64_t output_pixel) {
    double scale = 1 / ((double)axis->resized_length / axis->box_length);
    float centre = (float)(((double)resized_pixel(axis, output_pixel) + 0.5) * scale - 0.5);
    float before = floorf(centre);
    return (TwoTaps){(int64_t)before, centre - before};
}

static int16_t opencv_weight(float share) {
    return (int16_t)rintf(share * OPENCV_ONE);
}

static bool is_like_opencv(const Warp *warp, Filter filter, int64_t channels) {
    bool only_grows = warp->down.resized_length >= warp->down.box_length &&
                      warp->across.resized_length >= warp->across.box_length;
    return channels == 3 && (filter == BILINEAR || (filter == ANTIALIASED && only_grows));
}

static Span used_by_opencv(const Axis *axis) {
    int64_t first = two_taps(axis, in_input_order(axis, 0)).before;
    int64_t last = two_taps(axis, in_input_order(axis, count_of(axis) - 1)).before;
    return (Span){clamp(first, 0, axis->box_length - 1), clamp(last + 2, 1, axis->box_length)};
}

// A row that has been resized across has two vectors of 16-bit values for each group of eight pixels. Each
// half of a vector has two pixels and two spare lanes, which keeps every write aligned.
static const int GROUP_ORDER[8] = {0, 1, 4, 5, 2, 3, 6, 7};

// What makes one of those vectors.
typedef struct {
    i16x16 first_weights;  // These are pairs, for the first four lanes of each half.
    i16x16 last_weights;   // These are for the other lanes.
    uint32_t offsets[4];   // Where each pixel's two taps start in the input row.
} FourPixels;

static FourPixels find_four_pixels(const Axis *across, int64_t vector) {
    FourPixels pixels;
    uint32_t pairs[4];
    int64_t width = across->box_length;
    for (int n = 0; n < 4; n++) {
        int64_t x = 8 * (vector / 2) + GROUP_ORDER[4 * (vector % 2) + n];
        TwoTaps taps = two_taps(across, min(across->first + x, across->stop - 1));
        float share = taps.before >= 0 && taps.before < width - 1 ? taps.share : 0;
        pixels.offsets[n] = (uint32_t)(3 * clamp(taps.before, 0, width - 1));
        pairs[n] = pair_bits(opencv_weight(1 - share), opencv_weight(share));
    }
    pixels.first_weights =
        (i16x16)(u32x8){pairs[0], pairs[0], pairs[0], pairs[1], pairs[2], pairs[2], pairs[2], pairs[3]};
    pixels.last_weights = (i16x16)(u32x8){pairs[1], pairs[1], 0, 0, pairs[3], pairs[3], 0, 0};
    return pixels;
}

static void blend_across(const uint8_t *row, const FourPixels *pixels, int64_t vectors, i16x16 *out) {
    for (const i16x16 *end = out + vectors; out < end; out++, pixels++) {
        const uint32_t *offsets = pixels->offsets;
        u64x4 taps = {LOAD(uint64_t, row + offsets[0]), LOAD(uint64_t, row + offsets[1]),
                      LOAD(uint64_t, row + offsets[2]), LOAD(uint64_t, row + offsets[3])};
        u8x32 first =
            SHUFFLE_HALVES(taps, 0, ZERO, 3, ZERO, 1, ZERO, 4, ZERO, 2, ZERO, 5, ZERO, 8, ZERO, 11, ZERO);
        u8x32 last = SHUFFLE_HALVES(taps, 9, ZERO, 12, ZERO, 10, ZERO, 13, ZERO, ZERO, ZERO, ZERO, ZERO, ZERO,
                                    ZERO, ZERO, ZERO);
        *out = pack_shorts(dot_pairs((i16x16)first, pixels->first_weights) >> 4,
                           dot_pairs((i16x16)last, pixels->last_weights) >> 4);
    }
}

// Blends a group of eight pixels, and writes 28 bytes, of which the first 24 are theirs.
INLINE void blend_group(const i16x16 *upper, const i16x16 *lower, i16x16 near, i16x16 far, uint8_t *out) {
    i16x16 levels[2];
    for (int n = 0; n < 2; n++)
        levels[n] = (multiply_high(upper[n], near) + multiply_high(lower[n], far) + 2) >> 2;
    u8x32 bytes = SHUFFLE_HALVES(pack_bytes(levels[0], levels[1]), 0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13, 6,
                                 7, 14, 15);
    STORE(out, low_half(bytes));
    STORE(out + 12, high_half(bytes));
}

// Blends two rows from `blend_across` into `size` bytes.
static void blend_down(const i16x16 *upper, const i16x16 *lower, float share, uint8_t *out, int64_t size) {
    i16x16 near = opencv_weight(1 - share), far = opencv_weight(share);
    for (; size >= 28; size -= 24, out += 24, upper += 2, lower += 2)
        blend_group(upper, lower, near, far, out);
    uint8_t last[2 * 28];
    for (int64_t at = 0; at < size; at += 24)
        blend_group(upper + at / 12, lower + at / 12, near, far, last + at);
    memcpy(out, last, size);
}

// Each input row that is needed is resized across once, into `wide`, which holds the latest even row and the
// latest odd one. Each output row is then a blend of those two.
static Status resize_like_opencv(Image image, const Warp *warp, Image out, Scaler *scaler, Scratch scratch) {
    const Axis *down = &warp->down, *across = &warp->across;
    int64_t count = count_of(across), vectors = 2 * divide_up(count, 8), width = across->box_length;
    FourPixels *taps_across = TAKE(&scratch, FourPixels, vectors);
    i16x16 *wide[2] = {TAKE(&scratch, i16x16, vectors), TAKE(&scratch, i16x16, vectors)};
    uint8_t *spare = take(&scratch, 3 * width);
    TRY(check_scratch(scratch));
    for (int64_t vector = 0; vector < vectors; vector++)
        taps_across[vector] = find_four_pixels(across, vector);
    int64_t held[2] = {-1, -1};  // These are the input rows that `wide` holds.
    for (int64_t y = down->first; y < down->stop; y++) {
        TwoTaps taps = two_taps(down, y);
        int64_t above = clamp(taps.before, 0, down->box_length - 1);
        int64_t below = clamp(taps.before + 1, 0, down->box_length - 1);
        for (int64_t row = above; row <= below; row++) {
            if (held[row & 1] == row) continue;
            held[row & 1] = row;
            const uint8_t *pixels =
                readable(image, down->box_start + row, across->box_start, 3 * width, 8, spare);
            blend_across(pixels, taps_across, vectors, wide[row & 1]);
        }
        blend_down(wide[above & 1], wide[below & 1], taps.share, pixel_at(out, y, across->first), 3 * count);
        finish_row(scaler, down, y, out);
    }
    return DONE;
}

// The filters of Pillow's `resize`.

// Pillow's weights have 22 binary places. Vectors multiply 16 bits at a time, so each weight is split in two.
enum { PILLOW_BITS = 22, LOW_BITS = 11 };

// The taps of each output pixel in an axis's window.
typedef struct {
    Span *spans;
    int32_t *weights;  // Each pixel has `stride` of them, which end in zeros.
    int64_t stride;
    int64_t pairs;  // No pixel has more than twice this many taps.
} Taps;

static double scale_of(const Axis *axis) {
    return (double)axis->box_length / axis->resized_length;
}

// Returns how far from an output pixel's centre its taps may lie.
static double reach_of(const Axis *axis, Filter filter) {
    double reach = filter == BILINEAR ? 1 : fmax(scale_of(axis), 1);
    return filter == BICUBIC ? 2 * reach : reach;
}

static double centre_of(const Axis *axis, int64_t output_pixel, double scale) {
    return ((double)resized_pixel(axis, output_pixel) + 0.5) * scale;
}

static Span span_around(double centre, double reach, int64_t length) {
    return (Span){max((int64_t)(centre - reach + 0.5), 0), min((int64_t)(centre + reach + 0.5), length)};
}

static Span used_by_pillow(const Axis *axis, Filter filter) {
    double reach = reach_of(axis, filter), scale = scale_of(axis);
    double first = centre_of(axis, in_input_order(axis, 0), scale);
    double last = centre_of(axis, in_input_order(axis, count_of(axis) - 1), scale);
    return (Span){span_around(first, reach, axis->box_length).start,
                  span_around(last, reach, axis->box_length).stop};
}

// Returns the weight of an input pixel at this distance. `scale` input pixels make one output pixel.
static double share_at(Filter filter, double distance, double scale) {
    if (filter == AREA) return fmin(fmin(fmax((scale + 1) / 2 - distance, 0), scale), 1);
    double t = filter == BILINEAR ? distance : distance * (1 / fmax(scale, 1));
    if (filter != BICUBIC) return t < 1 ? 1 - t : 0;
    if (t < 1) return (1.5 * t - 2.5) * t * t + 1;
    return t < 2 ? (0.5 - 0.5 * t) * ((t - 2) * (t - 2)) : 0;
}

static Status find_taps(const Axis *axis, Filter filter, Taps *taps, Scratch *scratch) {
    double reach = reach_of(axis, filter), scale = scale_of(axis);
    int64_t count = count_of(axis), stride = 2 * (int64_t)ceil(reach) + 2, weight_count = count * stride;
    *taps = (Taps){TAKE(scratch, Span, count), TAKE(scratch, int32_t, weight_count), stride, 1};
    double *shares = TAKE(scratch, double, stride);
    TRY(check_scratch(*scratch));
    memset(taps->weights, 0, weight_count * sizeof(int32_t));
    for (int64_t n = 0; n < count; n++) {
        double centre = centre_of(axis, axis->first + n, scale), total = 0;
        Span span = taps->spans[n] = span_around(centre, reach, axis->box_length);
        int64_t length = span.stop - span.start;
#pragma clang loop vectorize(disable) unroll(disable)
        for (int64_t tap = 0; tap < length; tap++) {
            shares[tap] = share_at(filter, fabs((double)(span.start + tap) - centre + 0.5), scale);
            total += shares[tap];
        }
        if (!(total > 0)) return REFUSED;
#pragma clang loop vectorize(disable) unroll(disable)
        for (int64_t tap = 0; tap < length; tap++) {  // A half rounds away from zero.
            double weight = shares[tap] / total * (1 << PILLOW_BITS);
            taps->weights[n * stride + tap] = (int32_t)(copysign(0.5, weight) + weight);
        }
        taps->pairs = max(taps->pairs, divide_up(length, 2));
    }
    return DONE;
}

// The high and low parts of two neighbouring taps' weights, for each 32-bit lane.
typedef struct {
    i16x16 high, low;
} SplitWeights;

INLINE uint32_t high_parts(const int32_t *weights) {
    return pair_bits(weights[0] >> LOW_BITS, weights[1] >> LOW_BITS);
}

INLINE uint32_t low_parts(const int32_t *weights) {
    return pair_bits(weights[0] & ((1 << LOW_BITS) - 1), weights[1] & ((1 << LOW_BITS) - 1));
}

// Eight weighted sums, each in the same two parts.
typedef struct {
    i32x8 high, low;
} Sums;

INLINE Sums no_sums(void) {
    return (Sums){.low = 1 << (PILLOW_BITS - 1)};  // Starting from a half rounds to the nearest level.
}

INLINE void add_taps(Sums *sums, i16x16 pairs, SplitWeights weights) {
    sums->high += dot_pairs(pairs, weights.high);
    sums->low += dot_pairs(pairs, weights.low);
}

INLINE i32x8 levels_of(Sums sums) {
    return (sums.high + (sums.low >> LOW_BITS)) >> (PILLOW_BITS - LOW_BITS);
}

static uint8_t level_of(int64_t sum) {
    return (uint8_t)clamp((sum + (1 << (PILLOW_BITS - 1))) >> PILLOW_BITS, 0, 255);
}

// What resizing a row needs. For RGB, the taps are also laid out for vectors: in each group of eight output
// pixels, the halves of vector n have the pixels n and n + 4.
typedef struct {
    Taps taps;
    int64_t count, channels;
    Span used;
    uint32_t *offsets;  // Where each output pixel's taps start, in bytes from `used.start`.
    SplitWeights *weights;
    int64_t slack;  // It may read this many bytes past the end of the pixels that it uses.
} RowFilter;

static Status start_row_filter(const Axis *axis, Filter filter, int64_t channels, RowFilter *across,
                               Scratch *scratch) {
    *across =
        (RowFilter){.count = count_of(axis), .channels = channels, .used = used_by_pillow(axis, filter)};
    TRY(find_taps(axis, filter, &across->taps, scratch));
    if (channels != 3) return DONE;
    const Taps *taps = &across->taps;
    int64_t vectors = 4 * divide_up(across->count, 8);
    across->offsets = TAKE(scratch, uint32_t, 2 * vectors);
    across->weights = TAKE(scratch, SplitWeights, vectors * taps->pairs);
    across->slack = 6 * taps->pairs + 16;
    TRY(check_scratch(*scratch));
    for (int64_t vector = 0; vector < vectors; vector++) {
        const int32_t *weights[2];
        for (int64_t half = 0; half < 2; half++) {
            int64_t x = min(vector / 4 * 8 + vector % 4 + 4 * half, across->count - 1);
            across->offsets[2 * vector + half] = (uint32_t)(3 * (taps->spans[x].start - across->used.start));
            weights[half] = taps->weights + x * taps->stride;
        }
        for (int64_t pair = 0; pair < taps->pairs; pair++) {
            uint32_t a = high_parts(weights[0] + 2 * pair), b = high_parts(weights[1] + 2 * pair);
            uint32_t c = low_parts(weights[0] + 2 * pair), d = low_parts(weights[1] + 2 * pair);
            across->weights[vector * taps->pairs + pair] = (SplitWeights){
                (i16x16)(u32x8){a, a, a, a, b, b, b, b}, (i16x16)(u32x8){c, c, c, c, d, d, d, d}};
        }
    }
    return DONE;
}

INLINE void filter_rgb_row(const RowFilter *across, int64_t pairs, const uint8_t *row, uint8_t *out) {
    const uint32_t *offsets = across->offsets;
    const SplitWeights *weights = across->weights;
    for (uint8_t *end = out + 3 * across->count; out < end; out += 24) {
        i32x8 levels[4];
#pragma unroll
        for (int vector = 0; vector < 4; vector++, offsets += 2) {
            Sums sums = no_sums();
            for (int64_t pair = 0; pair < pairs; pair += 2) {  // Each load has the four pixels of two pairs.
                u8x32 taps =
                    join(LOAD(u8x16, row + offsets[0] + 6 * pair), LOAD(u8x16, row + offsets[1] + 6 * pair));
                u8x32 first = SHUFFLE_HALVES(taps, 0, ZERO, 3, ZERO, 1, ZERO, 4, ZERO, 2, ZERO, 5, ZERO, ZERO,
                                             ZERO, ZERO, ZERO);
                u8x32 second = SHUFFLE_HALVES(taps, 6, ZERO, 9, ZERO, 7, ZERO, 10, ZERO, 8, ZERO, 11, ZERO,
                                              ZERO, ZERO, ZERO, ZERO);
                add_taps(&sums, (i16x16)first, *weights++);
                if (pair + 1 < pairs) add_taps(&sums, (i16x16)second, *weights++);
            }
            levels[vector] = levels_of(sums);
        }
        store_without_fourth_bytes(out, narrow_to_bytes(levels));
    }
}

// Resizes a row that starts at the pixel `across->used.start`. It may write 32 bytes past the end of `out`.
static void filter_across(const RowFilter *across, const uint8_t *row, uint8_t *out) {
    const Taps *taps = &across->taps;
    int64_t channels = across->channels;
    if (channels == 3 && taps->pairs == 2) {
        filter_rgb_row(across, 2, row, out);
    } else if (channels == 3 && taps->pairs == 1) {
        filter_rgb_row(across, 1, row, out);
    } else if (channels == 3) {
        filter_rgb_row(across, taps->pairs, row, out);
    } else {
        for (int64_t x = 0; x < across->count; x++) {
            const uint8_t *pixels = row + channels * (taps->spans[x].start - across->used.start);
            const int32_t *weights = taps->weights + x * taps->stride;
            for (int64_t channel = 0; channel < channels; channel++) {
                int64_t sum = 0;
#pragma clang loop vectorize(disable) unroll(disable)
                for (int64_t tap = 0; tap < taps->spans[x].stop - taps->spans[x].start; tap++) {
                    sum += pixels[channels * tap + channel] * (int64_t)weights[tap];
                }
                *out++ = level_of(sum);
            }
        }
    }
}

INLINE void filter_pairs_down(const uint8_t *const *rows, const SplitWeights *weights, int64_t pairs,
                              uint8_t *restrict out, int64_t size) {
    for (int64_t next = 0; next < size; next += 32) {
        int64_t at = min(next, size - 32);  // The last vector overlaps the one before it.
        Sums sums[4] = {no_sums(), no_sums(), no_sums(), no_sums()};
        for (int64_t pair = 0; pair < pairs; pair++) {
            u8x32 upper = LOAD(u8x32, rows[2 * pair] + at), lower = LOAD(u8x32, rows[2 * pair + 1] + at);
            u8x32 first = zip_first_bytes(upper, lower), last = zip_last_bytes(upper, lower);
            add_taps(&sums[0], widen_first(first), weights[pair]);
            add_taps(&sums[1], widen_last(first), weights[pair]);
            add_taps(&sums[2], widen_first(last), weights[pair]);
            add_taps(&sums[3], widen_last(last), weights[pair]);
        }
        i32x8 levels[4] = {levels_of(sums[0]), levels_of(sums[1]), levels_of(sums[2]), levels_of(sums[3])};
        STORE(out + at, narrow_to_bytes(levels));
    }
}

// Blends `count` rows into one. `rows` must have room for one more, and `split` for each pair's weights.
static void filter_down(const uint8_t **rows, const int32_t *weights, int64_t count, SplitWeights *split,
                        uint8_t *out, int64_t size) {
    if (size < 32) {
        for (int64_t x = 0; x < size; x++) {
            int64_t sum = 0;
            for (int64_t tap = 0; tap < count; tap++) sum += rows[tap][x] * (int64_t)weights[tap];
            out[x] = level_of(sum);
        }
        return;
    }
    int64_t pairs = divide_up(count, 2);
    rows[count] = rows[0];  // An odd row is paired with this, which has no weight.
    for (int64_t pair = 0; pair < pairs; pair++) {
        split[pair].high = (i16x16)(u32x8)high_parts(weights + 2 * pair);
        split[pair].low = (i16x16)(u32x8)low_parts(weights + 2 * pair);
    }
    if (pairs == 1) {
        filter_pairs_down(rows, split, 1, out, size);
    } else if (pairs == 2) {
        filter_pairs_down(rows, split, 2, out, size);
    } else {
        filter_pairs_down(rows, split, pairs, out, size);
    }
}

// Resizes one axis after the other, in Pillow's order, and rounds in between. When rows are resized first,
// `ring` holds the latest few of them.
static Status resize_like_pillow(Image image, const Warp *warp, Filter filter, Image out, Scaler *scaler,
                                 Scratch scratch) {
    const Axis *down = &warp->down;
    RowFilter across;
    Taps taps;
    TRY(start_row_filter(&warp->across, filter, image.pixel_bytes, &across, &scratch));
    TRY(find_taps(down, filter, &taps, &scratch));
    int64_t columns_lost = (int64_t)warp->across.box_length - warp->across.resized_length;
    bool is_down_first = down->box_length - down->resized_length > max(2 * columns_lost, 0);
    int64_t left = warp->across.box_start + across.used.start;
    int64_t old_size = across.channels * (across.used.stop - across.used.start);
    int64_t new_size = across.channels * across.count;
    int64_t ring_stride = divide_up(new_size + 32, CACHE_LINE) * CACHE_LINE, ring_rows = 1;
    while (!is_down_first && ring_rows < 2 * taps.pairs) ring_rows *= 2;
    uint8_t *ring = take(&scratch, ring_rows * ring_stride), *line = take(&scratch, old_size + across.slack);
    const uint8_t **rows = TAKE(&scratch, const uint8_t *, 2 * taps.pairs + 1);
    SplitWeights *split = TAKE(&scratch, SplitWeights, taps.pairs);
    TRY(check_scratch(scratch));
    int64_t rows_resized = 0;
    for (int64_t n = 0; n < count_of(down); n++) {
        int64_t y = in_input_order(down, n);
        Span span = taps.spans[y - down->first];
        const int32_t *weights = taps.weights + (y - down->first) * taps.stride;
        uint8_t *to = pixel_at(out, y, warp->across.first);
        for (int64_t row = span.start; row < span.stop; row++) {
            uint8_t *slot = ring + (row & (ring_rows - 1)) * ring_stride;
            rows[row - span.start] = is_down_first ? pixel_at(image, down->box_start + row, left) : slot;
            if (!is_down_first && row >= rows_resized) {
                filter_across(&across,
                              readable(image, down->box_start + row, left, old_size, across.slack, line),
                              slot);
                rows_resized = row + 1;
            }
        }
        if (is_down_first) {
            filter_down(rows, weights, span.stop - span.start, split, line, old_size);
            filter_across(&across, line, ring);
            memcpy(to, ring, new_size);
        } else {
            filter_down(rows, weights, span.stop - span.start, split, to, new_size);
        }
        finish_row(scaler, down, y, out);
    }
    return DONE;
}

Status resize(Image image, const Warp *warp, Filter filter, Image out, Scaler *scaler, Scratch scratch) {
    if (is_like_opencv(warp, filter, image.pixel_bytes))
        return resize_like_opencv(image, warp, out, scaler, scratch);
    return resize_like_pillow(image, warp, filter, out, scaler, scratch);
}

Box box_used(const Warp *warp, Filter filter, int64_t channels) {
    Box box = box_of(warp);
    if (filter < BILINEAR || filter > AREA || is_empty(window_of(warp))) return box;
    bool like_opencv = is_like_opencv(warp, filter, channels);
    Span rows = like_opencv ? used_by_opencv(&warp->down) : used_by_pillow(&warp->down, filter);
    Span columns = like_opencv ? used_by_opencv(&warp->across) : used_by_pillow(&warp->across, filter);
    return (Box){box.top + rows.start, box.left + columns.start, box.top + rows.stop,
                 box.left + columns.stop};
}

// The filters of `tf.image.resize`, which never widen or round.

enum { MOST_EXACT_TAPS = 4, CUBIC_STEPS = 1024 };  // transforms/resample.py describes CUBIC_STEPS.

// The consecutive input pixels that make up an output pixel. Those outside the box have no weight, and nor
// has any in a gap.
typedef struct {
    int64_t start;  // It is counted from the start of the box.
    float weights[MOST_EXACT_TAPS];
} ExactTaps;

INLINE int tap_count_of(Filter filter) {
    return filter == EXACT_BICUBIC ? MOST_EXACT_TAPS : 2;
}

INLINE ExactTaps exact_taps(const Axis *axis, Filter filter, int64_t output_pixel) {
    ExactTaps taps = {0};
    if (output_pixel < axis->first || output_pixel >= axis->stop) return taps;
    // The centre is counted in 1 / unit of a pixel, as in transforms/resample.py. Adding one pixel keeps it
    // positive, so that the division rounds down.
    int64_t length = axis->box_length, unit = 2 * (int64_t)axis->resized_length;
    int64_t centre = (2 * resized_pixel(axis, output_pixel) + 1) * length + unit / 2;
    int64_t before = centre / unit - 1;
    double fraction = (double)(centre % unit) / (double)unit, shares[MOST_EXACT_TAPS] = {0}, total = 0;
    bool is_cubic = filter == EXACT_BICUBIC;
    if (is_cubic) fraction = rint(fraction * CUBIC_STEPS) / CUBIC_STEPS;
    taps.start = max(before - is_cubic, 0);
    for (int tap = 0; tap < tap_count_of(filter) && taps.start + tap < length; tap++) {
        double distance = fabs((double)(taps.start + tap - before) - fraction);
        total += shares[tap] = share_at(is_cubic ? BICUBIC : BILINEAR, distance, 1);
    }
    for (int tap = 0; tap < MOST_EXACT_TAPS; tap++) taps.weights[tap] = (float)(shares[tap] * (1 / total));
    return taps;
}

// What resizing a row to floats needs.
typedef struct {
    ExactTaps *taps;  // They are for `count` output pixels, which is even.
    f32x8 *weights;   // For RGB, each tap's weight for two output pixels, one in each half.
    int64_t count, channels;
} ExactRowFilter;

INLINE Status start_exact_row_filter(const Axis *axis, Filter filter, int64_t channels,
                                     ExactRowFilter *across, Scratch *scratch) {
    int64_t count = 2 * divide_up(axis->length, 2), vectors = channels == 3 ? count / 2 * MOST_EXACT_TAPS : 0;
    *across =
        (ExactRowFilter){TAKE(scratch, ExactTaps, count), TAKE(scratch, f32x8, vectors), count, channels};
    TRY(check_scratch(*scratch));
    for (int64_t x = 0; x < count; x++) across->taps[x] = exact_taps(axis, filter, x);
    for (int64_t vector = 0; vector < vectors; vector++) {
        const ExactTaps *pair = across->taps + vector / MOST_EXACT_TAPS * 2;
        float a = pair[0].weights[vector % MOST_EXACT_TAPS], b = pair[1].weights[vector % MOST_EXACT_TAPS];
        across->weights[vector] = (f32x8){a, a, a, a, b, b, b, b};
    }
    return DONE;
}

// Converts pixel n of each half of some RGB bytes to floats. The fourth lane of each half is spare.
#define PIXEL_AS_FLOATS(bytes, n)                                                                         \
    CONVERT((i32x8)SHUFFLE_HALVES(bytes, 3 * n, ZERO, ZERO, ZERO, 3 * n + 1, ZERO, ZERO, ZERO, 3 * n + 2, \
                                  ZERO, ZERO, ZERO, ZERO, ZERO, ZERO, ZERO),                              \
            f32x8)

// Resizes a row of the box. It may read 16 bytes for each channel past the row, and write one float too many.
INLINE void filter_exactly_across(ExactRowFilter across, int tap_count, const uint8_t *row, float *out) {
    const ExactTaps *taps = across.taps, *end = taps + across.count;
    if (across.channels == 3) {
        for (const f32x8 *weights = across.weights; taps < end; taps += 2, weights += MOST_EXACT_TAPS) {
            u8x32 bytes = join(LOAD(u8x16, row + 3 * taps[0].start), LOAD(u8x16, row + 3 * taps[1].start));
            f32x8 sum = weights[0] * PIXEL_AS_FLOATS(bytes, 0) + weights[1] * PIXEL_AS_FLOATS(bytes, 1);
            if (tap_count > 2)
                sum += weights[2] * PIXEL_AS_FLOATS(bytes, 2) + weights[3] * PIXEL_AS_FLOATS(bytes, 3);
            STORE(out, sum.lo);
            STORE(out + 3, sum.hi);
            out += 6;
        }
        return;
    }
    for (int64_t channel = 0, step = across.channels; channel < step; channel++) {
#pragma clang loop vectorize(disable) unroll(disable)
        for (int64_t x = 0; x < across.count; x++) {
            const uint8_t *values = row + step * taps[x].start + channel;
            float sum = taps[x].weights[0] * values[0];
            for (int tap = 1; tap < tap_count; tap++) sum += taps[x].weights[tap] * values[step * tap];
            out[step * x + channel] = sum;
        }
    }
}

// Blends rows from `filter_exactly_across` into `size` scaled floats.
INLINE void filter_exactly_down(const float *const *rows, ExactTaps taps, int tap_count, const Scaler *scaler,
                                float *restrict out, int64_t size) {
    const float *centres = scaler->centres, *scales = scaler->scales;
    for (int64_t x = 0; x < size; x++) {
        float sum = taps.weights[0] * rows[0][x];
        for (int tap = 1; tap < tap_count; tap++) sum += taps.weights[tap] * rows[tap][x];
        out[x] = (sum - centres[x]) * scales[x];
    }
}

// Each input row that is needed is resized across once, into `ring`, which holds the latest few of them.
INLINE Status resize_with_taps(Image image, const Warp *warp, Filter filter, const Scaler *scaler,
                               Scratch scratch) {
    const Axis *down = &warp->down;
    int64_t channels = image.pixel_bytes, size = channels * warp->across.length;
    if (scaler->period < size) return REFUSED;
    int tap_count = tap_count_of(filter);
    ExactRowFilter across;
    TRY(start_exact_row_filter(&warp->across, filter, channels, &across, &scratch));
    int64_t left = warp->across.box_start, old_size = channels * warp->across.box_length;
    int64_t slack = 16 * channels, held[MOST_EXACT_TAPS];
    uint8_t *spare = take(&scratch, old_size + slack);
    float *ring[MOST_EXACT_TAPS];
    for (int slot = 0; slot < tap_count; slot++) {
        ring[slot] = TAKE(&scratch, float, channels *across.count + 1);
        held[slot] = -1;
    }
    TRY(check_scratch(scratch));
    for (int64_t y = 0; y < down->length; y++) {
        ExactTaps taps = exact_taps(down, filter, y);
        const float *rows[MOST_EXACT_TAPS];
        for (int tap = 0; tap < tap_count; tap++) {
            int64_t row = min(taps.start + tap, down->box_length - 1), slot = row % tap_count;
            rows[tap] = ring[slot];
            if (held[slot] == row) continue;
            held[slot] = row;
            const uint8_t *pixels = readable(image, down->box_start + row, left, old_size, slack, spare);
            filter_exactly_across(across, tap_count, pixels, ring[slot]);
        }
        filter_exactly_down(rows, taps, tap_count, scaler, (float *)scaler->numbers + y * size, size);
    }
    return DONE;
}

// The scaler's period must cover a whole row. A constant filter lets the compiler unroll the loops.
Status resize_exactly(Image image, const Warp *warp, Filter filter, const Scaler *scaler, Scratch scratch) {
    if (filter == EXACT) return resize_with_taps(image, warp, EXACT, scaler, scratch);
    return resize_with_taps(image, warp, EXACT_BICUBIC, scaler, scratch);
}
