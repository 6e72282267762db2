// Applies each `binding.Edit` in place to a uint8 image. transforms/edits.py defines the results.

#include <math.h>

#include "image.h"
#include "vector.h"

// These are the values of `binding.Edit`, which lists each one's amounts.
typedef enum {
    NOTHING,
    MOVE_NEAREST,
    MOVE_BILINEAR,
    MOVE_BICUBIC,
    AUTO_CONTRAST,
    EQUALIZE,
    POSTERIZE,
    SOLARIZE,
    SOLARIZE_ADD,
    SCALE_ABOUT,
    CONTRAST,
    COLOR,
    SHARPNESS,
    FILL,
    BLUR,
    JITTER,
    GRAY
} EditKind;

typedef struct {
    float kind;
    float amounts[7];
} Edit;

enum { BLUR_BITS = 24, MAX_BLUR_RADIUS = 127, PILLOW_NEAREST_BITS = 16 };

// Each channel's share of gray.
static const float RED_SHARE = 0.299f, GREEN_SHARE = 0.587f, BLUE_SHARE = 0.114f;

// Converts an amount to an integer within these limits, rounding toward zero. NaN gives `low`.
static int64_t whole(double amount, int64_t low, int64_t high) {
    return amount >= (double)low ? (amount < (double)high ? (int64_t)amount : high) : low;
}

static uint8_t as_byte(float value) {
    return (uint8_t)whole(value, 0, 255);
}

// Edits that treat each value separately, through a table for each channel.

typedef uint8_t Table[256];

static void apply_tables(Image image, Table tables[MAX_EDITED_CHANNELS]) {
    uint8_t *value = image.data, *end = value + size_of(image);
    for (; image.pixel_bytes == 3 && value < end; value += 3) {
        uint8_t red = tables[0][value[0]], green = tables[1][value[1]], blue = tables[2][value[2]];
        value[0] = red;
        value[1] = green;
        value[2] = blue;
    }
    while (value < end) {
        for (int64_t channel = 0; channel < image.pixel_bytes; channel++, value++)
            *value = tables[channel][*value];
    }
}

// Writes each level's new value to `table`, given a histogram of `total` pixels.
static void fill_level_table(const int64_t counts[256], int64_t total, EditKind kind, Table table) {
    int64_t low = 0, high = 255;  // These become the darkest and brightest levels that occur.
    while (!counts[low]) low++;
    while (!counts[high]) high--;
    int64_t step = (total - counts[high]) / 255;  // Equalizing gives each new level this many pixels.
    for (int64_t level = 0, darker = 0; level < 256; darker += counts[level++]) {
        if (kind == EQUALIZE) {
            table[level] = (uint8_t)(step ? min((darker + step / 2) / step, 255) : level);
        } else {
            table[level] = (uint8_t)(high > low ? min(max(level - low, 0) * 255 / (high - low), 255) : level);
        }
    }
}

// Stretches each channel's levels from black to white, or flattens its histogram.
static void spread_levels(Image image, EditKind kind) {
    // Adding to one count twice in a row stalls, so neighbouring pixels are counted apart. Twelve values are
    // a whole number of pixels for any number of channels.
    enum { HISTOGRAMS = 12 };
    uint32_t counts[HISTOGRAMS][256] = {0};
    int64_t size = size_of(image), channels = image.pixel_bytes, at = 0;
    for (; at + HISTOGRAMS <= size; at += HISTOGRAMS) {
        for (int n = 0; n < HISTOGRAMS; n++) counts[n][image.data[at + n]]++;
    }
    for (; at < size; at++) counts[at % HISTOGRAMS][image.data[at]]++;
    Table tables[MAX_EDITED_CHANNELS];
    for (int64_t channel = 0; channel < channels; channel++) {
        int64_t joined[256] = {0};
        for (int64_t n = channel; n < HISTOGRAMS; n += channels) {
            for (int level = 0; level < 256; level++) joined[level] += counts[n][level];
        }
        fill_level_table(joined, size / channels, kind, tables[channel]);
    }
    apply_tables(image, tables);
}

// Edits that treat each pixel separately, in float32.

// Eight pixels. In an image that is not RGB, these are just 24 of its values.
typedef struct {
    f32x8 red, green, blue;
} Colors;

typedef Colors Recolor(Colors colors, const float *amounts);

INLINE f32x8 lesser(f32x8 a, f32x8 b) {
    return a < b ? a : b;
}

INLINE f32x8 greater(f32x8 a, f32x8 b) {
    return a > b ? a : b;
}

INLINE f32x8 clipped(f32x8 values, float cap) {
    return greater(lesser(values, (f32x8)cap), (f32x8)0);
}

INLINE f32x8 gray_of(Colors colors) {
    return RED_SHARE * colors.red + (GREEN_SHARE * colors.green + BLUE_SHARE * colors.blue);
}

// Changes 96 values. The results are rounded down and clipped.
INLINE void recolor_vectors(uint8_t *values, Recolor *change, const float *amounts, bool needs_channels) {
    Rgb bytes = needs_channels
                    ? load_rgb(values)
                    : (Rgb){LOAD(u8x32, values), LOAD(u8x32, values + 32), LOAD(u8x32, values + 64)};
    i32x8 reds[4], greens[4], blues[4];
    widen_to_ints(bytes.red, reds);
    widen_to_ints(bytes.green, greens);
    widen_to_ints(bytes.blue, blues);
#pragma unroll
    for (int n = 0; n < 4; n++) {
        Colors colors = {CONVERT(reds[n], f32x8), CONVERT(greens[n], f32x8), CONVERT(blues[n], f32x8)};
        colors = change(colors, amounts);
        reds[n] = CONVERT(colors.red, i32x8);
        greens[n] = CONVERT(colors.green, i32x8);
        blues[n] = CONVERT(colors.blue, i32x8);
    }
    bytes = (Rgb){narrow_to_bytes(reds), narrow_to_bytes(greens), narrow_to_bytes(blues)};
    if (needs_channels) {
        store_rgb(values, bytes);
    } else {
        STORE(values, bytes.red);
        STORE(values + 32, bytes.green);
        STORE(values + 64, bytes.blue);
    }
}

INLINE void recolor(Image image, Recolor *change, const float *restrict amounts, bool needs_channels) {
    int64_t size = size_of(image), rest = size % 96;
    uint8_t last[96] = {0};
    memcpy(last, image.data + size - rest, rest);
    for (int64_t at = 0; at < size; at += 96) {
        recolor_vectors(at + 96 <= size ? image.data + at : last, change, amounts, needs_channels);
    }
    memcpy(image.data + size - rest, last, rest);
}

INLINE Colors scaled_about(Colors colors, f32x8 level, float factor) {
    return (Colors){level + factor * (colors.red - level), level + factor * (colors.green - level),
                    level + factor * (colors.blue - level)};
}

// Multiplies each value's distance from the level `amounts[1]` by `amounts[0]`.
INLINE Colors scale_about_level(Colors colors, const float *amounts) {
    return scaled_about(colors, (f32x8)amounts[1], amounts[0]);
}

// Multiplies each channel's distance from the pixel's rounded gray by `amounts[0]`.
INLINE Colors scale_saturation(Colors colors, const float *amounts) {
    return scaled_about(colors, CONVERT(CONVERT(gray_of(colors) + 0.5f, i32x8), f32x8), amounts[0]);
}

// Gives every channel the gray of `tf.image.rgb_to_grayscale`, with the same roundings.
INLINE Colors make_gray(Colors colors, const float *) {
    const float level = (float)(1.0 / 255);
    f32x8 luma =
        colors.red * level * 0.2989f + colors.green * level * GREEN_SHARE + colors.blue * level * BLUE_SHARE;
    return (Colors){luma * 255.5f, luma * 255.5f, luma * 255.5f};
}

// Returns the mean gray that the image would have if it were multiplied by `brightness` and clipped. The loop
// stays in integers: it sums the values that would not be clipped, and counts the others.
static double mean_gray(Image image, float brightness) {
    enum { SUMS = 96, ROUNDS = 255 };  // 96 sums keep each to one channel of RGB, and 255 counts fit a byte.
    uint8_t most_unclipped = brightness > 1 ? (uint8_t)(255 / (double)brightness) : 255;
    int64_t size = size_of(image), sums[3] = {0}, clipped_counts[3] = {0};
    for (int64_t start = 0; start < size; start += SUMS * ROUNDS) {
        uint16_t part_sums[SUMS] = {0};
        uint8_t part_counts[SUMS] = {0}, last[SUMS] = {0};
        for (int64_t at = start; at < min(start + SUMS * ROUNDS, size); at += SUMS) {
            const uint8_t *values =
                at + SUMS <= size ? image.data + at : memcpy(last, image.data + at, size - at);
#pragma clang loop vectorize_width(32)
            for (int x = 0; x < SUMS; x++) {
                part_sums[x] += values[x] <= most_unclipped ? values[x] : 0;
                part_counts[x] += values[x] > most_unclipped;
            }
        }
        for (int x = 0; x < SUMS; x++) {
            sums[x % 3] += part_sums[x];
            clipped_counts[x % 3] += part_counts[x];
        }
    }
    const double shares[3] = {RED_SHARE, GREEN_SHARE, BLUE_SHARE};
    double total = 0;
    for (int n = 0; n < 3; n++) {
        double sum = brightness * (double)sums[n] + 255 * (double)clipped_counts[n];
        total += image.pixel_bytes == 3 ? 3 * shares[n] * sum : sum;
    }
    return total / (double)size;
}

// The amounts that `jitter` works out. Brightness and contrast make one linear function, which is capped at
// what the contrast makes of white. Hue is a rotation about the gray axis: each new channel is a weighted sum
// of itself, the channel ahead of it and the one behind it, in the cycle of red, green and blue.
enum { SLOPE, SHIFT, CAP, SATURATION, OWN_SHARE, AHEAD_SHARE, BEHIND_SHARE, JITTER_AMOUNTS };

INLINE Colors change_light(Colors colors, const float *amounts) {
    float slope = amounts[SLOPE], shift = amounts[SHIFT], cap = amounts[CAP];
    return (Colors){clipped(slope * colors.red + shift, cap), clipped(slope * colors.green + shift, cap),
                    clipped(slope * colors.blue + shift, cap)};
}

INLINE Colors jitter_light(Colors colors, const float *amounts) {
    colors = change_light(colors, amounts);
    return (Colors){colors.red + 0.5f, colors.green + 0.5f, colors.blue + 0.5f};
}

INLINE Colors jitter_colors(Colors colors, const float *amounts) {
    colors = change_light(colors, amounts);
    float saturation = amounts[SATURATION];
    f32x8 gray = (1 - saturation) * gray_of(colors);
    f32x8 r = clipped(saturation * colors.red + gray, 255);
    f32x8 g = clipped(saturation * colors.green + gray, 255);
    f32x8 b = clipped(saturation * colors.blue + gray, 255);
    float own = amounts[OWN_SHARE], ahead = amounts[AHEAD_SHARE], behind = amounts[BEHIND_SHARE];
    f32x8 red = (own * r + ahead * g) + (behind * b + 0.5f);
    f32x8 green = (own * g + ahead * b) + (behind * r + 0.5f);
    // The rotation keeps the channels' sum, which gives blue. Each channel has a half added, to round it.
    return (Colors){red, green, (r + g) + (b + 1.5f) - red - green};
}

// Changes brightness, contrast, saturation and hue in turn. It clips after each, but rounds only once. An
// image that is not RGB gets only the first two.
static void jitter(Image image, const float *changes) {
    float brightness = 1 + changes[0], contrast = 1 + changes[1];
    // Adding this keeps the mean gray in place when the contrast is scaled.
    float shift = changes[1] != 0 ? (float)((1 - contrast) * mean_gray(image, brightness)) : 0;
    double cosine = cos(changes[3]), sine = sin(changes[3]) / sqrt(3);
    const float amounts[JITTER_AMOUNTS] = {
        [SLOPE] = brightness * contrast,
        [SHIFT] = shift,
        [CAP] = fminf(fmaxf(contrast * 255 + shift, 0), 255),
        [SATURATION] = 1 + changes[2],
        [OWN_SHARE] = (float)(cosine + (1 - cosine) / 3),
        [AHEAD_SHARE] = (float)((1 - cosine) / 3 - sine),
        [BEHIND_SHARE] = (float)((1 - cosine) / 3 + sine),
    };
    if (image.pixel_bytes == 3) {
        recolor(image, jitter_colors, amounts, true);
    } else {
        recolor(image, jitter_light, amounts, false);
    }
}

// Edits that use a pixel's place or its neighbours.

static void fill_box(Image image, const float *amounts) {
    int64_t height = whole(amounts[2], 0, MAX_SIDE), width = whole(amounts[3], 0, MAX_SIDE);
    int64_t top = whole(amounts[0], -MAX_SIDE, MAX_SIDE) - height / 2;
    int64_t left = whole(amounts[1], -MAX_SIDE, MAX_SIDE) - width / 2;
    Box box = {max(top, 0), max(left, 0), min(top + height, image.height), min(left + width, image.width)};
    for (int64_t y = box.top; !is_empty(box) && y < box.bottom; y++) {
        memset(pixel_at(image, y, box.left), as_byte(amounts[4]), image.pixel_bytes * (box.right - box.left));
    }
}

// Multiplies each pixel's distance from a smoothed copy by `factor`. The border stays as it is. Smoothing
// gives a pixel the weight 5 / 13, and each of its eight neighbours 1 / 13.
static Status sharpen(Image image, float factor, Scratch scratch) {
    int64_t size = row_bytes_of(image), channels = image.pixel_bytes, inner = size - 2 * channels;
    Image old = take_image(&scratch, image.height, image.width, channels);
    uint8_t *line = take(&scratch, size);
    TRY(check_scratch(scratch));
    memcpy(old.data, image.data, size_of(image));
    for (int64_t y = 1; inner > 0 && y < image.height - 1; y++) {
        for (int64_t x = 0; x < inner; x += 32) {
            const uint8_t *centre = pixel_at(old, y, 1) + x;
            i16x16 own[2] = {widen_first(LOAD(u8x32, centre)), widen_last(LOAD(u8x32, centre))};
            i16x16 totals[2] = {4 * own[0], 4 * own[1]}, zero = 0;
#pragma unroll
            for (int n = 0; n < 9; n++) {
                u8x32 neighbours = LOAD(u8x32, centre + (n / 3 - 1) * size + (n % 3 - 1) * channels);
                totals[0] += widen_first(neighbours);
                totals[1] += widen_last(neighbours);
            }
            i32x8 levels[4];
#pragma unroll
            for (int n = 0; n < 4; n++) {
                i16x16 smooth = multiply_high(totals[n / 2] + 6, (i16x16)5042);  // It divides by 13 exactly.
                i16x16 base = n % 2 ? zip_last_shorts(smooth, zero) : zip_first_shorts(smooth, zero);
                i16x16 value = n % 2 ? zip_last_shorts(own[n / 2], zero) : zip_first_shorts(own[n / 2], zero);
                f32x8 distance = CONVERT((i32x8)value - (i32x8)base, f32x8);
                levels[n] = CONVERT(CONVERT((i32x8)base, f32x8) + factor * distance, i32x8);
            }
            STORE(line + x, narrow_to_bytes(levels));
        }
        memcpy(pixel_at(image, y, 1), line, inner);
    }
    return DONE;
}

// A box filter. It gives one weight to the pixels within `radius`, and another to the two just beyond.
typedef struct {
    int64_t radius;
    uint32_t inner_weight, outer_weight;
} BoxFilter;

INLINE i16x16 weigh_sums(i16x16 inner, i16x16 outer, BoxFilter filter) {
    // A sum may need all 16 bits, so it is widened as unsigned.
    u32x8 even =
        ((u32x8)inner & 0xFFFF) * filter.inner_weight + ((u32x8)outer & 0xFFFF) * filter.outer_weight;
    u32x8 odd = ((u32x8)inner >> 16) * filter.inner_weight + ((u32x8)outer >> 16) * filter.outer_weight;
    const uint32_t half = 1 << (BLUR_BITS - 1);
    return (i16x16)((even + half) >> BLUR_BITS | ((odd + half) >> BLUR_BITS) << 16);
}

INLINE void filter_taps(const uint8_t *const *taps, int64_t radius, BoxFilter filter, uint8_t *restrict out,
                        int64_t size) {
    for (int64_t x = 0; x < size; x += 32) {
        u16x16 inner[2] = {0, 0};  // These are for the even bytes and the odd ones.
        for (int64_t tap = 1; tap <= 2 * radius + 1; tap++) {
            inner[0] += LOAD(u16x16, taps[tap] + x) & 0xFF;
            inner[1] += LOAD(u16x16, taps[tap] + x) >> 8;
        }
        u16x16 before = LOAD(u16x16, taps[0] + x), after = LOAD(u16x16, taps[2 * radius + 2] + x);
        i16x16 even = weigh_sums((i16x16)inner[0], (i16x16)((before & 0xFF) + (after & 0xFF)), filter);
        i16x16 odd = weigh_sums((i16x16)inner[1], (i16x16)((before >> 8) + (after >> 8)), filter);
        STORE(out + x, (u16x16)even | (u16x16)odd << 8);
    }
}

// Filters one row, given where each tap's values start. It reads and writes whole vectors.
static void box_filter_row(const uint8_t *const *taps, BoxFilter filter, uint8_t *out, int64_t size) {
    if (filter.radius == 0) {
        filter_taps(taps, 0, filter, out, size);
    } else if (filter.radius == 1) {
        filter_taps(taps, 1, filter, out, size);
    } else {
        filter_taps(taps, filter.radius, filter, out, size);
    }
}

// Applies a box filter three times across and then three times down, which approximates a Gaussian. `amounts`
// is as `blur_row` in transforms/edits.py gives it. The image's edges are repeated.
static Status blur(Image image, const float *amounts, Scratch scratch) {
    BoxFilter filter = {whole(amounts[0], 0, MAX_BLUR_RADIUS), (uint32_t)whole(amounts[1], 0, 1 << BLUR_BITS),
                        (uint32_t)whole(amounts[2], 0, 1 << BLUR_BITS)};
    int64_t size = row_bytes_of(image), channels = image.pixel_bytes, reach = filter.radius + 1;
    int64_t margin = reach * channels, stride = divide_up(size, 32) * 32;
    uint8_t *lines[2] = {take(&scratch, size + 2 * margin), take(&scratch, size + 2 * margin)};
    uint8_t *copies[2] = {take(&scratch, image.height * stride), take(&scratch, image.height * stride)};
    TRY(check_scratch(scratch));
    const uint8_t *taps[2 * MAX_BLUR_RADIUS + 3];
    for (int64_t y = 0; y < image.height; y++) {
        memcpy(lines[0] + margin, pixel_at(image, y, 0), size);
        for (int pass = 0; pass < 3; pass++) {
            uint8_t *line = lines[pass % 2];
            for (int64_t at = 0; at < margin; at += channels) {
                copy_pixel(line + at, line + margin, channels);
                copy_pixel(line + margin + size + at, line + margin + size - channels, channels);
            }
            for (int64_t tap = 0; tap <= 2 * reach; tap++) taps[tap] = line + tap * channels;
            box_filter_row(taps, filter, pass < 2 ? lines[1 - pass % 2] + margin : copies[0] + y * stride,
                           size);
        }
    }
    for (int pass = 0; pass < 3; pass++) {
        for (int64_t y = 0; y < image.height; y++) {
            for (int64_t tap = 0; tap <= 2 * reach; tap++) {
                taps[tap] = copies[pass % 2] + clamp(y + tap - reach, 0, image.height - 1) * stride;
            }
            box_filter_row(taps, filter, pass < 2 ? copies[1 - pass % 2] + y * stride : lines[0], size);
            if (pass == 2) memcpy(pixel_at(image, y, 0), lines[0], size);
        }
    }
    return DONE;
}

// Rounds to so many binary places, and converts to a position's.
static int64_t as_position(double value, int bits, int64_t most_pixels) {
    int64_t one = (int64_t)1 << bits;
    return whole(floor(value * (double)one + 0.5), -most_pixels * one, most_pixels * one) *
           ((int64_t)1 << (POSITION_BITS - bits));
}

// Converts a row of Pillow's matrix, and rounds it as Pillow does. The limits keep positions within 64 bits.
static MatrixRow pillow_matrix_row(const float *row, int bits, Image image) {
    int64_t most_per_step = 2 * (int64_t)MAX_SIDE / (max(image.height, image.width) + 8);
    double origin = row[2] + ((double)row[0] + row[1]) / 2;
    return (MatrixRow){as_position(row[1], bits, most_per_step), as_position(row[0], bits, most_per_step),
                       as_position(origin, bits, MAX_SIDE)};
}

static Status move_in_place(Image image, const float *matrix, Filter filter, const uint8_t *fill,
                            Scratch scratch) {
    int bits = filter == NEAREST ? PILLOW_NEAREST_BITS : POSITION_BITS;
    Box all = {0, 0, image.height, image.width};
    Move move = {.box = all,
                 .window = all,
                 .down = pillow_matrix_row(matrix + 3, bits, image),
                 .across = pillow_matrix_row(matrix, bits, image),
                 .filter = filter,
                 .fill = fill};
    return move_pixels(image, &move, image, scratch);
}

static EditKind kind_of(const Edit *edit) {
    return (EditKind)whole(edit->kind, NOTHING, GRAY + 1);
}

static Status apply_edit(Image image, const Edit *edit, Scratch scratch) {
    const float *amounts = edit->amounts;
    uint8_t *restrict values = image.data;
    int64_t size = size_of(image);
    EditKind kind = kind_of(edit);
    switch (kind) {
        case NOTHING:
            return DONE;
        case MOVE_NEAREST:
        case MOVE_BILINEAR:
        case MOVE_BICUBIC: {
            uint8_t fill[MAX_EDITED_CHANNELS];
            memset(fill, as_byte(amounts[6]), sizeof(fill));
            Filter filter = kind == MOVE_NEAREST ? NEAREST : kind == MOVE_BILINEAR ? BILINEAR : BICUBIC;
            return move_in_place(image, amounts, filter, fill, scratch);
        }
        case AUTO_CONTRAST:
        case EQUALIZE:
            spread_levels(image, kind);
            return DONE;
        case POSTERIZE: {
            uint8_t kept_bits = (uint8_t)(256 - whole(amounts[0], 1, 256));
            for (int64_t x = 0; x < size; x++) values[x] &= kept_bits;
            return DONE;
        }
        case SOLARIZE: {
            int16_t threshold = (int16_t)whole(ceilf(amounts[0]), 0, 256);
            for (int64_t x = 0; x < size; x++)
                values[x] = values[x] < threshold ? values[x] : 255 - values[x];
            return DONE;
        }
        case SOLARIZE_ADD: {
            uint8_t added = as_byte(amounts[0]);
            for (int64_t x = 0; x < size; x++) values[x] += values[x] < 128 ? added : 0;
            return DONE;
        }
        case SCALE_ABOUT:
        case CONTRAST: {
            const float scaling[2] = {amounts[0],
                                      kind == CONTRAST ? (float)rint(mean_gray(image, 1)) : amounts[1]};
            recolor(image, scale_about_level, scaling, false);
            return DONE;
        }
        case COLOR:
            if (image.pixel_bytes == 3) recolor(image, scale_saturation, amounts, true);
            return DONE;
        case SHARPNESS:
            return sharpen(image, amounts[0], scratch);
        case FILL:
            fill_box(image, amounts);
            return DONE;
        case BLUR:
            return blur(image, amounts, scratch);
        case JITTER:
            jitter(image, amounts);
            return DONE;
        case GRAY:
            if (image.pixel_bytes == 3) recolor(image, make_gray, amounts, true);
            return DONE;
    }
    return REFUSED;
}

typedef struct {
    Array images;
    int64_t height, width;
    Array fill;   // The bytes of a pixel in a label map's gaps. For any field, it gives the size of a pixel.
    Array edits;  // Each image's edits.
} EditJob;

// Finds an image and its edits. An edit cannot be undone, so this also checks that none will lack scratch.
static Status find_edits(const EditJob *job, int64_t n, Scratch scratch, Image *image, int64_t *count) {
    if (!find_image(job->images, n, job->height, job->width, bytes_of(job->fill).size, image)) return REFUSED;
    if (job->edits.count != job->images.count || job->edits.row_bytes % sizeof(Edit)) return REFUSED;
    *count = job->edits.row_bytes / (int64_t)sizeof(Edit);
    int64_t most_per_row = max(2 * image->pixel_bytes, 4) * (image->width + 4) + CACHE_LINE;
    scratch.used += (image->height + 6) * most_per_row + 32 * MAX_BLUR_RADIUS;
    return check_scratch(scratch);
}

// Applies its edits to image n.
EXPORT Status edit_image(const void *arguments, int64_t n, Scratch scratch) {
    const EditJob *job = arguments;
    Image image;
    int64_t count;
    TRY(find_edits(job, n, scratch, &image, &count));
    if (image.pixel_bytes > MAX_EDITED_CHANNELS) return REFUSED;
    const Edit *edits = row_of(job->edits, n);
    for (int64_t number = 0; number < count; number++) {
        if (apply_edit(image, &edits[number], scratch) != DONE) return REFUSED;
    }
    return DONE;
}

// Applies the moves among its edits to label map n.
EXPORT Status edit_label_map(const void *arguments, int64_t n, Scratch scratch) {
    const EditJob *job = arguments;
    Image map;
    int64_t count;
    TRY(find_edits(job, n, scratch, &map, &count));
    const Edit *edits = row_of(job->edits, n);
    for (const Edit *edit = edits; edit < edits + count; edit++) {
        if (kind_of(edit) < MOVE_NEAREST || kind_of(edit) > MOVE_BICUBIC) continue;
        if (move_in_place(map, edit->amounts, NEAREST, job->fill.data, scratch) != DONE) return REFUSED;
    }
    return DONE;
}
