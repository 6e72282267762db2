// Turns a JPEG's coefficients into RGB: the inverse DCT, stretching the chroma, and converting the colours.
//
// Each step has the integer constants and the roundings of libjpeg's defaults, so the pixels are the same.

#include "jpeg.h"
#include "vector.h"

// A block is four vectors. Each holds two rows, whose coefficients alternate, so that `dot_pairs` can weigh
// both at once. Rows and columns are in the order 0, 4, 2, 6, 1, 3, 5, 7, which parts the even ones from the
// odd.
int coefficient_place(int n) {
    static const uint8_t zigzag[BLOCK_LENGTH] = {
        0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
        41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
        30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
    static const uint8_t rank[8] = {0, 4, 2, 5, 1, 6, 3, 7};
    int row = rank[zigzag[n] / 8], column = rank[zigzag[n] % 8];
    return 16 * (row / 2) + 2 * column + row % 2;
}

// The sums are unsigned, because those of a damaged JPEG may overflow.
INLINE u32x8 weigh(i16x16 pairs, int first, int second) {
    return (u32x8)dot_pairs(pairs, repeat_pair(first, second));
}

INLINE u32x8 weigh_odd(const i16x16 in[4], int first, int third, int fifth, int seventh) {
    return weigh(in[2], first, third) + weigh(in[3], fifth, seventh);
}

// Does the inverse DCT along one axis, for eight lines at once. It gives `side` samples, each the mean of
// 8 / side at full size. The weights have 13 binary places, and one more for each halving of the size.
INLINE void inverse_dct(const i16x16 in[4], int side, int shift, int level, i32x8 out[8]) {
    u32x8 even[4], odd[4];
    shift += side == 8 ? 0 : side == 4 ? 1 : 2;
    uint32_t offset = (level << shift) + (1 << (shift - 1));
    if (side == 8) {
        u32x8 sum = weigh(in[0], 8192, 8192) + offset, difference = weigh(in[0], 8192, -8192) + offset;
        u32x8 outer = weigh(in[1], 10703, 4433), inner = weigh(in[1], 4433, -10704);
        even[0] = sum + outer;
        even[1] = difference + inner;
        even[2] = difference - inner;
        even[3] = sum - outer;
        odd[0] = weigh_odd(in, 11363, 9633, 6437, 2260);
        odd[1] = weigh_odd(in, 9633, -2259, -11362, -6436);
        odd[2] = weigh_odd(in, 6437, -11362, 2261, 9633);
        odd[3] = weigh_odd(in, 2260, -6436, 9633, -11363);
    } else if (side == 4) {
        u32x8 mean = weigh(in[0], 16384, 0) + offset, outer = weigh(in[1], 15137, -6270);
        even[0] = mean + outer;
        even[1] = mean - outer;
        odd[0] = weigh_odd(in, 20995, 7373, -4926, -4176);
        odd[1] = weigh_odd(in, 8697, -17799, 11893, -1730);
    } else {
        even[0] = offset - weigh(in[0], -32768, 0);
        odd[0] = weigh_odd(in, 29692, -10426, 6967, -5906);
    }
    for (int n = 0; n < 8; n++) out[n] = 0;
    for (int n = 0; n < side / 2; n++) {
        out[n] = (i32x8)(even[n] + odd[n]) >> shift;
        out[side - 1 - n] = (i32x8)(even[n] - odd[n]) >> shift;
    }
}

// Turns the rows that the first pass made into the layout of a block, with rows and columns exchanged.
INLINE void transpose(const i32x8 rows[8], i16x16 columns[4]) {
    i32x8 packed[4];
    for (int n = 0; n < 4; n++) packed[n] = (i32x8)pack_shorts(rows[2 * n], rows[2 * n + 1]);
    for (int is_odd = 0; is_odd < 2; is_odd++) {
        i32x8 halves[2];
        for (int n = 0; n < 2; n++) {
            halves[n] = is_odd ? SHUFFLE(packed[2 * n], packed[2 * n + 1], 1, 3, 9, 11, 5, 7, 13, 15)
                               : SHUFFLE(packed[2 * n], packed[2 * n + 1], 0, 2, 8, 10, 4, 6, 12, 14);
        }
        columns[is_odd] = (i16x16)SHUFFLE(halves[0], halves[1], 0, 1, 2, 3, 8, 9, 10, 11);
        columns[2 + is_odd] = (i16x16)SHUFFLE(halves[0], halves[1], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

// Packs four columns to bytes, such that each 32-bit lane has one row of them.
INLINE u32x8 rows_of(const i32x8 columns[4]) {
    return (u32x8)SHUFFLE_HALVES(narrow_to_bytes(columns), 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11,
                                 15);
}

INLINE void transform_block(int16_t *block, const int16_t *quantization, int side, uint8_t *out,
                            int64_t stride) {
    enum { FIRST_SHIFT = 11, SECOND_SHIFT = 18, MIDDLE_LEVEL = 128 };
    i16x16 in[4];
    for (int n = 0; n < 4; n++)
        in[n] = (i16x16)(LOAD(u16x16, block + 16 * n) * LOAD(u16x16, quantization + 16 * n));
    memset(block, 0, BLOCK_LENGTH * sizeof(int16_t));
    if (side == 1) {
        *out = (uint8_t)clamp(((in[0][0] + 4) >> 3) + MIDDLE_LEVEL, 0, 255);
        return;
    }
    i32x8 lines[8];
    inverse_dct(in, side, FIRST_SHIFT, 0, lines);
    transpose(lines, in);
    inverse_dct(in, side, SECOND_SHIFT, MIDDLE_LEVEL, lines);
    u32x8 left = rows_of(lines);
    if (side < 8) {
        for (int y = 0; y < side; y++) memcpy(out + y * stride, &(uint32_t){left[y]}, side);
        return;
    }
    u32x8 right = rows_of(lines + 4);
    u64x4 first = (u64x4)SHUFFLE(left, right, 0, 8, 1, 9, 4, 12, 5, 13);
    u64x4 second = (u64x4)SHUFFLE(left, right, 2, 10, 3, 11, 6, 14, 7, 15);
#pragma unroll
    for (int n = 0; n < 4; n++) {
        STORE(out + (n / 2 * 4 + n % 2) * stride, first[n]);
        STORE(out + (n / 2 * 4 + n % 2 + 2) * stride, second[n]);
    }
}

// Returns the address of a sample, by its place in the whole image.
static uint8_t *sample_at(const Plane *plane, int64_t y, int64_t x) {
    return plane->ring + (uint32_t)y % (uint32_t)plane->ring_height * plane->stride + (x - plane->left);
}

// Transforms the block that has one place in each of `count` MCUs.
INLINE void transform_blocks(int16_t *blocks, int64_t count, int64_t block_step, const Plane *plane, int side,
                             uint8_t *out, int64_t out_step) {
    int64_t stride = plane->stride;
    for (int64_t n = 0; n < count; n++) {
        transform_block(blocks + n * block_step, plane->quantization, side, out + n * out_step, stride);
    }
}

void transform_mcus(const Renderer *renderer, int16_t *blocks, int64_t row, int64_t column, int64_t count) {
    const Jpeg *jpeg = renderer->jpeg;
    int64_t block_step = jpeg->blocks_per_mcu * BLOCK_LENGTH;
    for (int number = 0; number < jpeg->channel_count; number++) {
        const Channel *channel = &jpeg->channels[number];
        const Plane *plane = &renderer->planes[number];
        int64_t side = plane->block_side, step = channel->across * side;
        for (int64_t y = 0; y < channel->down; y++) {
            for (int64_t x = 0; x < channel->across; x++, blocks += BLOCK_LENGTH) {
                uint8_t *out = sample_at(plane, (row * channel->down + y) * side, column * step + x * side);
                if (side == 8) transform_blocks(blocks, count, block_step, plane, 8, out, step);
                if (side == 4) transform_blocks(blocks, count, block_step, plane, 4, out, step);
                if (side == 2) transform_blocks(blocks, count, block_step, plane, 2, out, step);
                if (side == 1) transform_blocks(blocks, count, block_step, plane, 1, out, step);
            }
        }
    }
}

Status start_renderer(const Jpeg *jpeg, int64_t factor, int64_t left, int64_t right, Renderer *renderer,
                      Scratch *scratch) {
    int64_t mcu_height = jpeg->mcu_height / factor, mcu_width = jpeg->mcu_width / factor;
    int64_t pixels = (right - left) * mcu_width;
    renderer->jpeg = jpeg;
    renderer->column_sums = TAKE(scratch, int16_t, pixels + 32);
    for (int number = 0; number < jpeg->channel_count; number++) {
        const Channel *channel = &jpeg->channels[number];
        int64_t side = 8 / factor, down = channel->down, across = channel->across;
        // Where it can, a channel with fewer samples is shrunk less instead of being stretched afterwards.
        while (side < 8 && mcu_height % (2 * side * down) == 0 && mcu_width % (2 * side * across) == 0)
            side *= 2;
        if (mcu_height % (side * down) || mcu_width % (side * across)) return REFUSED;
        Plane *plane = &renderer->planes[number];
        *plane = (Plane){.block_side = side,
                         .stretch_down = mcu_height / (side * down),
                         .stretch_across = mcu_width / (side * across),
                         .height = divide_up(jpeg->height * side * down, jpeg->mcu_height),
                         .width = divide_up(jpeg->width * side * across, jpeg->mcu_width),
                         .left = left * side * across,
                         .ring_height = RING_ROWS * side * down,
                         .stride = (divide_up((right - left) * side * across, CACHE_LINE) | 1) * CACHE_LINE};
        plane->is_smoothed = factor < 8 && max(plane->stretch_down, plane->stretch_across) == 2 &&
                             (plane->stretch_across == 1 || plane->width > 2);
        plane->ring = take(scratch, plane->ring_height * plane->stride);
        plane->stretched = take(scratch, pixels);
        const uint8_t *values = channel->quantization + 1;
        bool is_wide = channel->quantization[0] >> 4;
        for (int n = 0; n < BLOCK_LENGTH; n++) {
            int value = is_wide ? values[2 * n] << 8 | values[2 * n + 1] : values[n];
            plane->quantization[coefficient_place(n)] = (int16_t)value;
        }
    }
    return check_scratch(*scratch);
}

// Doubles a plane's size. Each new sample is three quarters of the nearest old one and a quarter of the next,
// along each axis that is doubled. Roundings alternate, so that they add no bias.
static const uint8_t *smoothed_row(const Plane *plane, int64_t y, int64_t left, int64_t right,
                                   int16_t *sums) {
    bool doubles_down = plane->stretch_down == 2, doubles_across = plane->stretch_across == 2;
    int64_t near_row = y >> doubles_down;
    int64_t far_row = doubles_down ? clamp(near_row + (y % 2 ? 1 : -1), 0, plane->height - 1) : near_row;
    uint8_t *out = plane->stretched;
    if (!doubles_across) {
        const uint8_t *near = sample_at(plane, near_row, left), *far = sample_at(plane, far_row, left);
        for (int64_t x = 0; x < right - left; x++)
            out[x] = (uint8_t)((3 * near[x] + far[x] + 1 + y % 2) >> 2);
        return out;
    }
    // `sums` gets the columns from `first - 1` to `last + 1`, with the image's edges repeated.
    int64_t first = left / 2, last = (right - 1) / 2;
    int64_t start = max(first - 1, plane->left), stop = min(last + 2, plane->width);
    const uint8_t *near = sample_at(plane, near_row, start), *far = sample_at(plane, far_row, start);
    int16_t *found = sums + 1 + (start - first);
    for (int64_t x = 0; x < stop - start; x += 16) {
        STORE(found + x, 3 * CONVERT(LOAD(u8x16, near + x), i16x16) + CONVERT(LOAD(u8x16, far + x), i16x16));
    }
    if (start == first) sums[0] = sums[1];
    found[stop - start] = found[stop - start - 1];
    u16x16 even_bias = doubles_down ? 8 : 4, odd_bias = doubles_down ? 7 : 8;
    for (int64_t x = 0; x <= last - first; x += 16) {
        u16x16 own = 3 * LOAD(u16x16, sums + x + 1);
        u16x16 even = (own + LOAD(u16x16, sums + x) + even_bias) >> 4,
               odd = (own + LOAD(u16x16, sums + x + 2) + odd_bias) >> 4;
        STORE(out + 2 * x, even | odd << 8);
    }
    return out + left % 2;
}

// Returns a channel's samples for the pixels of row `y` from `left` up to `right`.
static const uint8_t *channel_row(const Renderer *renderer, int number, int64_t y, int64_t left,
                                  int64_t right) {
    const Plane *plane = &renderer->planes[number];
    if (plane->is_smoothed) return smoothed_row(plane, y, left, right, renderer->column_sums);
    uint32_t stretch = (uint32_t)plane->stretch_across;
    const uint8_t *row = sample_at(plane, (uint32_t)y / (uint32_t)plane->stretch_down, plane->left);
    if (stretch == 1) return row + (left - plane->left);
    for (int64_t x = left; x < right; x++)
        plane->stretched[x - left] = row[(uint32_t)x / stretch - plane->left];
    return plane->stretched;
}

// Converts 16 pixels from YCbCr. The factors are 1.402, -0.34414 and -0.71414, and 1.772.
INLINE void convert_colors(i16x16 luma, i16x16 cb, i16x16 cr, i16x16 rgb[3]) {
    cb -= 128;
    cr -= 128;
    i32x8 first = (i32x8)(weigh(zip_first_shorts(cb, cr), -22554, 18734) + (1 << 15)) >> 16;
    i32x8 last = (i32x8)(weigh(zip_last_shorts(cb, cr), -22554, 18734) + (1 << 15)) >> 16;
    rgb[0] = luma + cr + multiply_rounded(cr, (i16x16)13173);
    rgb[1] = luma - cr + pack_shorts(first, last);
    rgb[2] = luma + 2 * cb + multiply_rounded(cb, (i16x16)-7471);
}

void render_row(const Renderer *renderer, int64_t y, int64_t left, int64_t right, uint8_t *out) {
    bool is_gray = renderer->jpeg->channel_count == 1, is_ycbcr = !is_gray && !renderer->jpeg->is_rgb;
    const uint8_t *rows[3];
    for (int n = 0; n < 3; n++) rows[n] = is_gray && n ? rows[0] : channel_row(renderer, n, y, left, right);
    for (int64_t x = 0; x < right - left; x += 32) {
        u8x32 a = LOAD(u8x32, rows[0] + x), b = LOAD(u8x32, rows[1] + x), c = LOAD(u8x32, rows[2] + x);
        Rgb rgb = {a, b, c};
        if (is_ycbcr) {
            i16x16 first[3], last[3];
            convert_colors(widen_first(a), widen_first(b), widen_first(c), first);
            convert_colors(widen_last(a), widen_last(b), widen_last(c), last);
            rgb = (Rgb){pack_bytes(first[0], last[0]), pack_bytes(first[1], last[1]),
                        pack_bytes(first[2], last[2])};
        }
        store_rgb(out + 3 * x, rgb);
    }
}
