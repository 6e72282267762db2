// Moves pixels by an affine matrix, as Pillow's `transform` does: rotations, shears and translations.

#include "image.h"
#include "vector.h"

enum {
    BORDER = 2,        // The bicubic filter reaches this many pixels outside the box.
    WEIGHT_BITS = 14,  // The weights across are integers with this many binary places.
};

typedef VECTOR(int64_t, 8) i64x8;

// Copies the box with its edges repeated all around, and with four bytes for each pixel.
static void widen(Image image, Box box, Image wide) {
    int64_t width = box.right - box.left, channels = image.pixel_bytes;
    for (int64_t y = 0; y < wide.height; y++) {
        const uint8_t *from = pixel_at(image, clamp(box.top + y - BORDER, box.top, box.bottom - 1), box.left);
        uint32_t *to = (uint32_t *)pixel_at(wide, y, BORDER);
        int64_t x = 0;
        for (; channels == 3 && x + 10 <= width; x += 8) {
            u8x32 pixels = join(LOAD(u8x16, from + 3 * x), LOAD(u8x16, from + 3 * x + 12));
            STORE(to + x,
                  SHUFFLE_HALVES(pixels, 0, 1, 2, ZERO, 3, 4, 5, ZERO, 6, 7, 8, ZERO, 9, 10, 11, ZERO));
        }
        for (; x < width; x++) {
            to[x] = 0;
            copy_pixel((uint8_t *)(to + x), from + channels * x, channels);
        }
        for (x = 0; x < BORDER; x++) {
            to[-1 - x] = to[0];
            to[width + x] = to[width - 1];
        }
    }
}

// Where the centres of eight neighbouring output pixels lie along one axis of the input.
typedef struct {
    i32x8 whole;
    i32x8 fraction;  // It has POSITION_BITS binary places.
} Positions;

INLINE Positions positions_from(int64_t first, int64_t step) {
    i64x8 positions = first + step * (i64x8){0, 1, 2, 3, 4, 5, 6, 7};
    return (Positions){CONVERT(positions >> POSITION_BITS, i32x8),
                       CONVERT(positions, i32x8) & ((1 << POSITION_BITS) - 1)};
}

INLINE Positions add(Positions a, Positions b) {
    i32x8 fraction = a.fraction + b.fraction;
    return (Positions){a.whole + b.whole + (fraction >> POSITION_BITS),
                       fraction & ((1 << POSITION_BITS) - 1)};
}

INLINE Positions all_at(int64_t position) {
    return positions_from(position, 0);
}

// Returns the weights of `taps` pixels in a row, for places that lie `fraction` past the one before the
// middle.
INLINE void find_weights(i32x8 fraction, int taps, f32x8 weights[4]) {
    f32x8 t = CONVERT(fraction, f32x8) * (1.0f / (1 << POSITION_BITS));
    if (taps == 2) {
        weights[0] = 1 - t;
        weights[1] = t;
        return;
    }
    weights[0] = ((2 - t) * t - 1) * t;
    weights[1] = (t - 2) * t * t + 1;
    weights[2] = ((1 - t) * t + 1) * t;
    weights[3] = (t - 1) * t * t;
}

// Rounds the weights to pairs of integers. They add up to exactly one, so that a flat area keeps its level.
INLINE void pair_weights(const f32x8 weights[4], int taps, i16x16 pairs[2]) {
    i32x8 rounded[4], rest = 1 << WEIGHT_BITS;
    for (int tap = 1; tap < taps; tap++) {  // Converting truncates, so the weight is made positive for it.
        rounded[tap] = CONVERT((weights[tap] + 1) * (1 << WEIGHT_BITS) + 0.5f, i32x8) - (1 << WEIGHT_BITS);
        rest -= rounded[tap];
    }
    rounded[0] = rest;
    for (int tap = 0; tap < taps; tap += 2) {
        pairs[tap / 2] = (i16x16)(((u32x8)rounded[tap] & 0xFFFF) | (u32x8)rounded[tap + 1] << 16);
    }
}

// Reads `taps` neighbouring pixels from each of eight places. `columns[n]` gets the nth of each.
INLINE void load_columns(const uint32_t *pixels, const uint32_t places[8], int taps, u32x8 columns[4]) {
    u32x8 rows[4];
    for (int n = 0; n < 4; n++) {
        rows[n] = (u32x8)join(LOAD(u8x16, pixels + places[n]), LOAD(u8x16, pixels + places[n + 4]));
    }
    u32x8 first = SHUFFLE(rows[0], rows[1], 0, 8, 1, 9, 4, 12, 5, 13);
    u32x8 second = SHUFFLE(rows[2], rows[3], 0, 8, 1, 9, 4, 12, 5, 13);
    columns[0] = SHUFFLE(first, second, 0, 1, 8, 9, 4, 5, 12, 13);
    columns[1] = SHUFFLE(first, second, 2, 3, 10, 11, 6, 7, 14, 15);
    if (taps == 2) return;
    first = SHUFFLE(rows[0], rows[1], 2, 10, 3, 11, 6, 14, 7, 15);
    second = SHUFFLE(rows[2], rows[3], 2, 10, 3, 11, 6, 14, 7, 15);
    columns[2] = SHUFFLE(first, second, 0, 1, 8, 9, 4, 5, 12, 13);
    columns[3] = SHUFFLE(first, second, 2, 3, 10, 11, 6, 7, 14, 15);
}

// Returns one channel of two neighbouring pixels, as a pair of 16-bit numbers in each lane.
INLINE i16x16 channel_pairs(u32x8 left, u32x8 right, int channel) {
    u16x16 both = channel < 2 ? SHUFFLE((u16x16)left, (u16x16)(right << 16), 0, 17, 2, 19, 4, 21, 6, 23, 8,
                                        25, 10, 27, 12, 29, 14, 31)
                              : SHUFFLE((u16x16)(left >> 16), (u16x16)right, 0, 17, 2, 19, 4, 21, 6, 23, 8,
                                        25, 10, 27, 12, 29, 14, 31);
    return (i16x16)(channel % 2 ? both >> 8 : both & 0xFF);
}

// Interpolates eight pixels, each from a square of `taps` by `taps` whose corner is at one of the `places`.
INLINE u32x8 interpolate(Image wide, const uint32_t places[8], i32x8 down, i32x8 across, int taps,
                         int channels) {
    f32x8 down_weights[4], across_weights[4], sums[4];
    i16x16 pairs[2];
    find_weights(down, taps, down_weights);
    find_weights(across, taps, across_weights);
    pair_weights(across_weights, taps, pairs);
    // Pillow rounds down. The nudge keeps a whole level from falling to the one below through float errors.
    for (int channel = 0; channel < 4; channel++) sums[channel] = 1 << (WEIGHT_BITS - 10);
#pragma unroll
    for (int row = 0; row < taps; row++) {
        u32x8 columns[4];
        load_columns((const uint32_t *)pixel_at(wide, row, 0), places, taps, columns);
        for (int channel = 0; channel < channels; channel++) {
            i32x8 sum = dot_pairs(channel_pairs(columns[0], columns[1], channel), pairs[0]);
            if (taps == 4) sum += dot_pairs(channel_pairs(columns[2], columns[3], channel), pairs[1]);
            sums[channel] += CONVERT(sum, f32x8) * down_weights[row];
        }
    }
    i32x8 levels[4];
    for (int channel = 0; channel < 4; channel++)
        levels[channel] = CONVERT(sums[channel], i32x8) >> WEIGHT_BITS;
    return (u32x8)SHUFFLE_HALVES(narrow_to_bytes(levels), 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11,
                                 15);
}

// Writes one row of the window to `line`, with four bytes for each pixel. One tap means the nearest pixel.
INLINE void move_row(Image wide, const Move *move, int64_t y, int taps, int channels, uint32_t fill,
                     uint32_t *line) {
    int64_t left = move->window.left, count = move->window.right - left;
    uint32_t height = (uint32_t)(wide.height - 2 * BORDER), width = (uint32_t)(wide.width - 2 * BORDER);
    const MatrixRow *down = &move->down, *across = &move->across;
    Positions row =
        positions_from(down->origin + down->per_row * y + down->per_column * left, down->per_column);
    Positions column =
        positions_from(across->origin + across->per_row * y + across->per_column * left, across->per_column);
    Positions row_step = all_at(8 * down->per_column), column_step = all_at(8 * across->per_column);
    // This goes from a position in the box to the first of its taps in `wide`.
    Positions to_taps = all_at((2 * BORDER + 1 - taps) * ((int64_t)1 << (POSITION_BITS - 1)));
    for (int64_t x = 0; x < count; x += 8, row = add(row, row_step), column = add(column, column_step)) {
        u32x8 is_inside = (u32x8)(((u32x8)row.whole < height) & ((u32x8)column.whole < width)), pixels;
        Positions top = add(row, to_taps), start = add(column, to_taps);
        uint32_t places[8];
        STORE(places, ((u32x8)top.whole * (uint32_t)wide.width + (u32x8)start.whole) & is_inside);
        if (taps == 1) {
            for (int n = 0; n < 8; n++) pixels[n] = ((const uint32_t *)wide.data)[places[n]];
        } else if (__builtin_reduce_or(is_inside)) {
            pixels = interpolate(wide, places, top.fraction, start.fraction, taps, channels);
        } else {
            pixels = 0;
        }
        STORE(line + x, (pixels & is_inside) | (fill & ~is_inside));
    }
}

// Moves pixels of any size, one at a time. `out` must not be `image`.
static void move_large_pixels(Image image, const Move *move, Image out) {
    Box box = move->box;
    const MatrixRow *down = &move->down, *across = &move->across;
    for (int64_t y = move->window.top; y < move->window.bottom; y++) {
        for (int64_t x = move->window.left; x < move->window.right; x++) {
            int64_t row =
                box.top + ((down->origin + down->per_row * y + down->per_column * x) >> POSITION_BITS);
            int64_t column =
                box.left + ((across->origin + across->per_row * y + across->per_column * x) >> POSITION_BITS);
            bool is_inside = row >= box.top && row < box.bottom && column >= box.left && column < box.right;
            memcpy(pixel_at(out, y, x), is_inside ? pixel_at(image, row, column) : move->fill,
                   out.pixel_bytes);
        }
    }
}

Status move_pixels(Image image, const Move *move, Image out, Scratch scratch) {
    Box box = move->box, window = move->window;
    int64_t channels = image.pixel_bytes, count = window.right - window.left;
    if (channels > 4) {
        if (move->filter != NEAREST) return REFUSED;
        Image copy = image;
        if (out.data == image.data) copy.data = take(&scratch, size_of(image));
        TRY(check_scratch(scratch));
        if (copy.data != image.data) memcpy(copy.data, image.data, size_of(image));
        move_large_pixels(copy, move, out);
        return DONE;
    }
    Image wide =
        take_image(&scratch, box.bottom - box.top + 2 * BORDER, box.right - box.left + 2 * BORDER, 4);
    uint32_t *line = TAKE(&scratch, uint32_t, count), fill = 0;
    if (wide.height * wide.width > UINT32_MAX) return REFUSED;
    TRY(check_scratch(scratch));
    widen(image, box, wide);
    memcpy(&fill, move->fill, channels);
    for (int64_t y = window.top; y < window.bottom; y++) {
        if (move->filter == NEAREST) {
            move_row(wide, move, y, 1, 4, fill, line);
        } else if (channels == 4) {
            move->filter == BILINEAR ? move_row(wide, move, y, 2, 4, fill, line)
                                     : move_row(wide, move, y, 4, 4, fill, line);
        } else {
            move->filter == BILINEAR ? move_row(wide, move, y, 2, 3, fill, line)
                                     : move_row(wide, move, y, 4, 3, fill, line);
        }
        uint8_t *to = pixel_at(out, y, window.left);
        int64_t x = 0;
        for (; channels == 3 && x + 10 <= count; x += 8)
            store_without_fourth_bytes(to + 3 * x, LOAD(u8x32, line + x));
        for (; x < count; x++) copy_pixel(to + channels * x, (const uint8_t *)(line + x), channels);
    }
    return DONE;
}
