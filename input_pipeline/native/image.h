// Images, and the operations on them that one file offers to another.

#pragma once

#include "kernel.h"

enum { MAX_SIDE = 1 << 30, MAX_EDITED_CHANNELS = 4 };

// Pixels that lie in one block of memory, row after row. Only filters that interpolate need them to be uint8.
typedef struct {
    uint8_t *data;
    int64_t height, width;
    int64_t pixel_bytes;
} Image;

static inline int64_t row_bytes_of(Image image) {
    return image.width * image.pixel_bytes;
}

static inline int64_t size_of(Image image) {
    return image.height * row_bytes_of(image);
}

static inline uint8_t *pixel_at(Image image, int64_t y, int64_t x) {
    return image.data + (y * image.width + x) * image.pixel_bytes;
}

static inline Image take_image(Scratch *scratch, int64_t height, int64_t width, int64_t pixel_bytes) {
    return (Image){take(scratch, height * width * pixel_bytes), height, width, pixel_bytes};
}

// Finds row `n` of a batch of images. Returns false if there is none, or if it has another size.
static inline bool find_image(Array batch, int64_t n, int64_t height, int64_t width, int64_t pixel_bytes,
                              Image *image) {
    if (n < 0 || n >= batch.count || min(min(height, width), pixel_bytes) < 1) return false;
    if (max(height, width) > MAX_SIDE || pixel_bytes > batch.row_bytes / (height * width)) return false;
    *image = (Image){row_of(batch, n), height, width, pixel_bytes};
    return size_of(*image) == batch.row_bytes;
}

// Copies a pixel. With a constant size, the copy is an instruction or two instead of a call.
INLINE void copy_pixel(uint8_t *to, const uint8_t *from, int64_t size) {
    if (size == 3) {
        memcpy(to, from, 3);
    } else if (size == 4) {
        memcpy(to, from, 4);
    } else if (size == 1) {
        *to = *from;
    } else {
        memcpy(to, from, size);
    }
}

// The pixels from `top` and `left` up to, but not including, `bottom` and `right`.
typedef struct {
    int64_t top, left, bottom, right;
} Box;

static inline bool is_empty(Box box) {
    return box.top >= box.bottom || box.left >= box.right;
}

// Returns the smallest box that holds both.
static inline Box box_around(Box a, Box b) {
    if (is_empty(a) || is_empty(b)) return is_empty(a) ? b : a;
    return (Box){min(a.top, b.top), min(a.left, b.left), max(a.bottom, b.bottom), max(a.right, b.right)};
}

// A photo's form, as `forms_of` in images/photo.py gives it.
typedef struct {
    int32_t height, width, orientation;
    int32_t index_at;  // It is 0 for a JPEG that has no index, and negative for what is not a JPEG.
} Form;

// normalize.c

// Turns an image's bytes into a batch's numbers, as `(byte - centre) * scale`, while the image is being made.
typedef struct {
    const float *centres, *scales;  // Each has `period` values, for every channel of some whole pixels.
    int64_t period;
    const uint8_t *bytes;
    void *numbers;  // These are float32, unless `gives_integers` makes them int32.
    bool gives_integers;
    bool streams;        // Whether floats are written past the cache.
    Bytes upcoming;      // These are prefetched meanwhile, one for each value.
    int64_t size, done;  // How many values there are, and how many have been scaled.
} Scaler;

// Starts a scaler from a float32 array of the shape (2, period), for a row of `batch`. Returns false if the
// array has another form.
bool start_scaler(Scaler *scaler, Array scaling, int64_t pixel_bytes, Array batch);

// Scales what it can of the first `ready` values. It does nothing if `scaler` is NULL.
void scale_ready(Scaler *scaler, int64_t ready);

// Returns the image that follows `images[picks[n]]`, and starts to find the pages of the next few.
Bytes look_ahead(Array images, Array picks, int64_t n);

// warp.c

// These are the values of `binding.Filter`, which describes them.
typedef enum {
    NO_FILTER,
    NEAREST,
    BILINEAR,
    ANTIALIASED,
    BICUBIC,
    AREA,
    EXACT,
    EXACT_BICUBIC,
    ROTATED_NEAREST,
    ROTATED_BILINEAR
} Filter;

static inline bool is_exact(int64_t filter) {
    return filter == EXACT || filter == EXACT_BICUBIC;
}

// One axis of a warp. This is `binding.AXIS`, which describes it.
typedef struct {
    int32_t box_start, box_length, resized_length, length, first, stop, is_mirrored;
    int32_t offset, sign, fraction, per_row, per_column;
} Axis;

typedef struct {
    Axis down, across;
} Warp;

// Returns the box of input pixels that a warp may read.
static inline Box box_of(const Warp *warp) {
    int64_t top = warp->down.box_start, left = warp->across.box_start;
    return (Box){top, left, top + warp->down.box_length, left + warp->across.box_length};
}

// Returns the box of output pixels that are not padding.
static inline Box window_of(const Warp *warp) {
    return (Box){warp->down.first, warp->across.first, warp->down.stop, warp->across.stop};
}

// Returns the pixel of the resized box that an output pixel shows, in a warp that does not rotate.
static inline int64_t resized_pixel(const Axis *axis, int64_t output_pixel) {
    return axis->offset + axis->sign * output_pixel;
}

// Warps that are applied one after the other, and where their result goes.
typedef struct {
    const Warp *warps;
    const int64_t *filters;
    int64_t count;
    const uint8_t *fill;  // The bytes of a pixel in a gap.
    Array scaling;        // Unless its rows are empty, the result is scaled to float32.
    Bytes upcoming;       // What will be read next, if that is known.
    Array batch;
    int64_t row;  // The row of `batch` that gets the result.
} WarpList;

// Returns whether a warp is consistent, and reads only inside an image of this size.
bool is_valid_warp(const Warp *warp, int64_t filter, int64_t height, int64_t width);

// Returns about how much scratch `warp_image` needs. It counts the images, and not the small tables.
int64_t scratch_to_warp(WarpList list, int64_t pixel_bytes);

Status warp_image(Image image, WarpList list, Scratch scratch);

// resize.c

// Returns the part of a valid warp's box that its output depends on.
Box box_used(const Warp *warp, Filter filter, int64_t channels);

// Writes the warp's window of `out`, and tells `scaler` as rows are finished.
Status resize(Image image, const Warp *warp, Filter filter, Image out, Scaler *scaler, Scratch scratch);

// Resizes in float32 with no rounding, and writes all of `scaler->numbers`.
Status resize_exactly(Image image, const Warp *warp, Filter filter, const Scaler *scaler, Scratch scratch);

// affine.c

enum { POSITION_BITS = 30 };  // A position in the input has this many binary places.

// One row of an affine matrix, which gives the position in the input of an output pixel's centre.
typedef struct {
    int64_t per_row, per_column, origin;
} MatrixRow;

// Moves the pixels of `box` into the part `window` of `out`, which may be `image` itself. Positions count
// from the box's corner, and those outside it get `fill`.
typedef struct {
    Box box, window;
    MatrixRow down, across;
    Filter filter;  // This is NEAREST, BILINEAR or BICUBIC.
    const uint8_t *fill;
} Move;

Status move_pixels(Image image, const Move *move, Image out, Scratch scratch);
