// Takes an image or a label map through its warps. transforms/resample.py defines the pixels.

#include "image.h"
#include "vector.h"

enum { ROTATION_BITS = 17 };  // This is `binding.ROTATION_BITS`.

static bool is_rotated(int64_t filter) {
    return filter == ROTATED_NEAREST || filter == ROTATED_BILINEAR;
}

static bool is_valid_axis(const Axis *axis, int64_t filter, int64_t side) {
    if (axis->box_start < 0 || axis->box_length < 1 || axis->box_length > side - axis->box_start)
        return false;
    if (axis->length < 1 || axis->length > MAX_SIDE || axis->resized_length < 1) return false;
    if (axis->first < 0 || axis->stop > axis->length || (axis->is_mirrored & ~1)) return false;
    if (axis->first >= axis->stop) return true;
    if (is_rotated(filter)) {  // A rotation moves by at most one pixel for each pixel of the output.
        int32_t one = 1 << ROTATION_BITS;
        return axis->per_row >= -one && axis->per_row <= one && axis->per_column >= -one &&
               axis->per_column <= one;
    }
    if (axis->sign != 1 && axis->sign != -1) return false;
    if (filter == NO_FILTER && axis->resized_length != axis->box_length) return false;
    int64_t one_end = resized_pixel(axis, axis->first), other_end = resized_pixel(axis, axis->stop - 1);
    return min(one_end, other_end) >= 0 && max(one_end, other_end) < axis->resized_length;
}

bool is_valid_warp(const Warp *warp, int64_t filter, int64_t height, int64_t width) {
    if (filter < NO_FILTER || filter > ROTATED_BILINEAR || max(height, width) > MAX_SIDE) return false;
    return is_valid_axis(&warp->down, filter, height) && is_valid_axis(&warp->across, filter, width) &&
           (int64_t)warp->down.length * warp->across.length <= (int64_t)1 << 32;
}

// Fills `out` if part of it lies outside the warp's window.
static void fill_gaps(Image out, const Warp *warp, const uint8_t *fill) {
    Box window = window_of(warp);
    if (window.bottom - window.top == out.height && window.right - window.left == out.width) return;
    if (!memcmp(fill, fill + 1, out.pixel_bytes - 1)) {  // All of its bytes are the same.
        memset(out.data, fill[0], size_of(out));
        return;
    }
    for (int64_t x = 0; x < out.width; x++) copy_pixel(pixel_at(out, 0, x), fill, out.pixel_bytes);
    for (int64_t y = 1; y < out.height; y++) memcpy(pixel_at(out, y, 0), out.data, row_bytes_of(out));
}

// Copies a row. For one as short as CIFAR's, calling `memcpy` would take longer than the copy.
INLINE void copy_row(uint8_t *to, const uint8_t *from, int64_t size) {
    if (size < 32 || size > 128) {
        memcpy(to, from, size);
        return;
    }
    for (int64_t at = 0; at < size - 32; at += 32) STORE(to + at, LOAD(u8x32, from + at));
    STORE(to + size - 32, LOAD(u8x32, from + size - 32));
}

// Copies `count` RGB pixels in reverse order. There must be at least six, so that a vector fits.
INLINE void reverse_rgb(uint8_t *to, const uint8_t *from, int64_t count) {
    int64_t size = 3 * count;
    // A vector holds five pixels and one byte more, which the next vector overwrites.
    for (int64_t at = 0; at + 16 <= size; at += 15) {
        u8x16 pixels = LOAD(u8x16, from + size - 16 - at);
        STORE(to + at, SHUFFLE(pixels, pixels, 13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, 0));
    }
    uint8_t before = from[17];
    u8x16 pixels = LOAD(u8x16, from);
    STORE(to + size - 16, SHUFFLE(pixels, pixels, 0, 12, 13, 14, 9, 10, 11, 6, 7, 8, 3, 4, 5, 0, 1, 2));
    to[size - 16] = before;
}

static bool can_crop(const Warp *warp, int64_t pixel_bytes) {
    return warp->across.sign > 0 || (pixel_bytes == 3 && warp->across.stop - warp->across.first >= 6);
}

// Crops and flips.
static void crop(Image image, const Warp *warp, Image out) {
    const Axis *down = &warp->down, *across = &warp->across;
    int64_t count = across->stop - across->first, is_flipped = across->sign < 0;
    int64_t top = down->box_start + resized_pixel(down, down->first);
    int64_t left = across->box_start + resized_pixel(across, is_flipped ? across->stop - 1 : across->first);
    const uint8_t *from = pixel_at(image, top, left);
    uint8_t *to = pixel_at(out, down->first, across->first);
    int64_t from_step = down->sign * row_bytes_of(image), to_step = row_bytes_of(out);
    for (int64_t y = 0, rows = down->stop - down->first; y < rows; y++) {
        if (is_flipped) {
            reverse_rgb(to + y * to_step, from + y * from_step, count);
        } else {
            copy_row(to + y * to_step, from + y * from_step, count * image.pixel_bytes);
        }
    }
}

// Returns the input pixel under the centre of an output pixel.
static int64_t nearest_pixel(const Axis *axis, int64_t output_pixel) {
    int64_t centre = (2 * resized_pixel(axis, output_pixel) + 1) * axis->box_length - axis->is_mirrored;
    return axis->box_start + centre / (2 * (int64_t)axis->resized_length);
}

// A label map whose rows are run-length encoded, as images/photo.py describes.
typedef struct {
    const uint8_t *starts;  // A uint32 for each row, and one more, which counts the runs before it.
    const uint8_t *runs;    // Each run's length and label, as uint16.
    int64_t run_count;
} Runs;

static bool expand_runs(const Runs *runs, int64_t row, int32_t *labels, int64_t width) {
    int64_t x = 0, stop = LOAD(uint32_t, runs->starts + 4 * (row + 1));
    if (stop > runs->run_count) return false;
    for (int64_t run = LOAD(uint32_t, runs->starts + 4 * row); run < stop; run++) {
        int64_t end = x + LOAD(uint16_t, runs->runs + 4 * run);
        if (end > width) return false;
        i32x8 label = LOAD(uint16_t, runs->runs + 4 * run + 2);
#pragma clang loop unroll(disable)
        for (; x < end; x += 8) STORE(labels + x, label);
        x = end;
    }
    return x == width;
}

INLINE void gather(uint8_t *to, const uint8_t *from, const int64_t *offsets, int64_t count, int64_t size) {
    for (int64_t x = 0; x < count; x++) copy_pixel(to + size * x, from + offsets[x], size);
}

// Copies the nearest pixels. Unless `runs` is NULL, the rows come from there, and `image` gives only a size.
static Status warp_nearest(Image image, const Runs *runs, const Warp *warp, Image out, Scratch scratch) {
    const Axis *down = &warp->down, *across = &warp->across;
    int64_t count = across->stop - across->first, size = image.pixel_bytes;
    int64_t *offsets = TAKE(&scratch, int64_t, count);
    int32_t *labels = TAKE(&scratch, int32_t, runs ? image.width : 0);
    TRY(check_scratch(scratch));
    for (int64_t x = 0; x < count; x++) offsets[x] = size * nearest_pixel(across, across->first + x);
    for (int64_t y = down->first, previous_row = -1; y < down->stop; y++) {
        int64_t row = nearest_pixel(down, y);
        uint8_t *to = pixel_at(out, y, across->first);
        if (row == previous_row) {
            memcpy(to, pixel_at(out, y - 1, across->first), size * count);
        } else if (!runs) {
            gather(to, pixel_at(image, row, 0), offsets, count, size);
        } else if (expand_runs(runs, row, labels, image.width)) {
            gather(to, (const uint8_t *)labels, offsets, count, sizeof(int32_t));
        } else {
            return REFUSED;
        }
        previous_row = row;
    }
    return DONE;
}

static MatrixRow matrix_row(const Axis *axis) {
    int64_t one = (int64_t)1 << POSITION_BITS, unit = one >> ROTATION_BITS;
    int64_t origin = axis->offset * one + axis->fraction * unit - axis->is_mirrored;
    return (MatrixRow){axis->per_row * unit, axis->per_column * unit, origin};
}

// Writes all of `out`. `runs` is as for `warp_nearest`.
static Status warp_once(Image image, const Runs *runs, const Warp *warp, Filter filter, const uint8_t *fill,
                        Image out, Scaler *scaler, Scratch scratch) {
    if (runs && filter > NEAREST) return REFUSED;
    fill_gaps(out, warp, fill);
    if (is_empty(window_of(warp))) return DONE;
    if (filter == NO_FILTER && !runs && can_crop(warp, image.pixel_bytes)) {
        crop(image, warp, out);
        return DONE;
    }
    if (filter <= NEAREST) return warp_nearest(image, runs, warp, out, scratch);
    if (!is_rotated(filter)) return resize(image, warp, filter, out, scaler, scratch);
    Move move = {.box = box_of(warp),
                 .window = window_of(warp),
                 .down = matrix_row(&warp->down),
                 .across = matrix_row(&warp->across),
                 .filter = filter == ROTATED_NEAREST ? NEAREST : BILINEAR,
                 .fill = fill};
    return move_pixels(image, &move, out, scratch);
}

static Status apply_warps(Image image, const Runs *runs, WarpList list, Scratch scratch) {
    bool is_scaled = list.scaling.row_bytes > 0;
    Scaler scaler = {0};
    if (list.count < 1 ||
        (is_scaled && !start_scaler(&scaler, list.scaling, image.pixel_bytes, list.batch))) {
        return REFUSED;
    }
    for (int64_t number = 0; number < list.count; number++) {
        const Warp *warp = &list.warps[number];
        if (!is_valid_warp(warp, list.filters[number], image.height, image.width)) return REFUSED;
        Filter filter = (Filter)list.filters[number];
        bool is_last = number == list.count - 1, scales_now = is_last && is_scaled;
        Image out = {row_of(list.batch, list.row), warp->down.length, warp->across.length, image.pixel_bytes};
        if (is_last && size_of(out) * (is_scaled ? 4 : 1) != list.batch.row_bytes) return REFUSED;
        scaler.numbers = out.data;
        scaler.size = size_of(out);
        scaler.upcoming = list.upcoming;
        if (is_exact(filter))
            return scales_now && !runs ? resize_exactly(image, warp, filter, &scaler, scratch) : REFUSED;
        if (is_scaled || !is_last) out.data = take(&scratch, size_of(out));
        TRY(check_scratch(scratch));
        scaler.bytes = out.data;
        TRY(warp_once(image, runs, warp, filter, list.fill, out, scales_now ? &scaler : NULL, scratch));
        image = out;
        runs = NULL;
    }
    if (is_scaled) scale_ready(&scaler, scaler.size);
    return DONE;
}

// Returns the pixels in a rectangle. The sides may not have been checked yet.
static int64_t bounded_area(int64_t height, int64_t width) {
    return min(max(height, 0) * max(width, 0), (int64_t)1 << 32);
}

int64_t scratch_to_warp(WarpList list, int64_t pixel_bytes) {
    int64_t images = 0, most = 0;
    for (int64_t number = 0; number < list.count; number++) {
        const Axis *down = &list.warps[number].down, *across = &list.warps[number].across;
        int64_t filter = list.filters[number];
        bool is_in_scratch = number < list.count - 1 || (list.scaling.row_bytes > 0 && !is_exact(filter));
        if (is_in_scratch) images += pixel_bytes * bounded_area(down->length, across->length);
        most = max(
            most, images + (is_rotated(filter) ? 4 * bounded_area(down->box_length, across->box_length) : 0));
    }
    return most;
}

Status warp_image(Image image, WarpList list, Scratch scratch) {
    return apply_warps(image, NULL, list, scratch);
}

// How each example of a batch is warped, and where it goes.
typedef struct {
    Array fill;     // The bytes of a pixel in a gap, and so the size of a pixel.
    Array warps;    // Each example's warps.
    Array filters;  // Each warp's filter, as int64.
    Array scaling;
    Array out;
} WarpBatch;

static bool find_warps(const WarpBatch *batch, int64_t n, WarpList *list) {
    int64_t count = batch->filters.count;
    if (n < 0 || n >= batch->out.count || batch->filters.row_bytes != 8) return false;
    if (!has_shape(batch->warps, batch->out.count, count * (int64_t)sizeof(Warp))) return false;
    *list = (WarpList){.warps = row_of(batch->warps, n),
                       .filters = batch->filters.data,
                       .count = count,
                       .fill = batch->fill.data,
                       .scaling = batch->scaling,
                       .batch = batch->out,
                       .row = n};
    return true;
}

typedef struct {
    int64_t rows_per_item;
    Array images, picks;
    int64_t height, width;
    WarpBatch batch;
} WarpArraysJob;

// Warps some of the images `images[picks]`.
EXPORT Status warp_arrays(const void *arguments, int64_t item, Scratch scratch) {
    const WarpArraysJob *job = arguments;
    const int64_t *picks = job->picks.data, pixel_bytes = bytes_of(job->batch.fill).size;
    if (job->picks.row_bytes != 8) return REFUSED;
    int64_t first = item * job->rows_per_item;
    for (int64_t n = first; n < min(first + job->rows_per_item, job->picks.count); n++) {
        Image image;
        WarpList list;
        if (!find_image(job->images, picks[n], job->height, job->width, pixel_bytes, &image)) return REFUSED;
        if (!find_warps(&job->batch, n, &list)) return REFUSED;
        list.upcoming = look_ahead(job->images, job->picks, n);
        TRY(warp_image(image, list, scratch));
    }
    return DONE;
}

typedef struct {
    Array maps;   // Where each label map's `Bytes` lie.
    Array forms;  // Each one's `Form`.
    WarpBatch batch;
} WarpRunsJob;

// Warps a run-length encoded label map to int32, and decodes only the rows that it needs. The first warp must
// not rotate. It refuses a damaged map.
EXPORT Status warp_runs(const void *arguments, int64_t n, Scratch scratch) {
    const WarpRunsJob *job = arguments;
    int64_t count = job->batch.out.count;
    WarpList list;
    if (!has_shape(job->maps, count, sizeof(Bytes)) || !has_shape(job->forms, count, sizeof(Form)))
        return REFUSED;
    if (!find_warps(&job->batch, n, &list) || bytes_of(job->batch.fill).size != 4) return REFUSED;
    const Form *form = row_of(job->forms, n);
    Bytes map = *(const Bytes *)row_of(job->maps, n);
    Image shape = {NULL, form->height, form->width, sizeof(int32_t)};
    int64_t runs_at = 4 * (shape.height + 1);
    if (shape.height < 1 || map.size < runs_at) return REFUSED;
    Runs runs = {map.data, map.data + runs_at, (map.size - runs_at) / 4};
    return apply_warps(shape, &runs, list, scratch);
}
