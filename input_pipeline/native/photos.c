// Decodes a photo once, and warps it for each of its views.
//
// A photo's warps are in upright coordinates, which differ from the stored ones by its EXIF orientation.

#include "jpeg.h"

// What a photo's views need of it.
typedef struct {
    Box box;             // The box around all that they read.
    int64_t factor;      // It may be decoded this many times smaller: 1, 2, 4 or 8.
    int64_t warp_bytes;  // About how much scratch its warps need.
} DecodePlan;

typedef struct {
    int64_t first_warp, stop_warp;
    Array out;
} View;

typedef struct {
    Array files;    // Where each photo's `Bytes` lie.
    Array forms;    // Each photo's `Form`.
    Array warps;    // Each photo's warps, for one view after another. No view's first warp may rotate.
    Array filters;  // Each warp's filter, as int64.
    Array views;
    Array scaling;
    int64_t may_reduce;  // Whether a JPEG may be decoded at a smaller size.
} Photos;

static const View *view_at(const Photos *photos, int64_t number) {
    return row_of(photos->views, number);
}

static const Warp *first_warp(const Photos *photos, int64_t n, int64_t view) {
    return (const Warp *)row_of(photos->warps, n) + view_at(photos, view)->first_warp;
}

static int64_t first_filter(const Photos *photos, int64_t view) {
    return ((const int64_t *)photos->filters.data)[view_at(photos, view)->first_warp];
}

// Returns one view's part of a photo's warps.
static WarpList view_warps(const Photos *photos, int64_t n, int64_t number, const Warp *warps) {
    static const uint8_t black[3] = {0};
    const View *view = view_at(photos, number);
    return (WarpList){.warps = warps + view->first_warp,
                      .filters = (const int64_t *)photos->filters.data + view->first_warp,
                      .count = view->stop_warp - view->first_warp,
                      .fill = black,
                      .scaling = photos->scaling,
                      .batch = view->out,
                      .row = n};
}

// Returns how many times smaller a JPEG may be decoded for its first warp.
static int64_t reduction(const Warp *warp, int64_t filter) {
    int64_t shrink = min(warp->down.box_length / warp->down.resized_length,
                         warp->across.box_length / warp->across.resized_length);
    if (filter == ANTIALIASED) shrink /= 2;  // The filter is left a factor of at least two to work on.
    if (filter != ANTIALIASED && filter != BILINEAR) return 1;
    return shrink >= 8 ? 8 : shrink >= 4 ? 4 : shrink >= 2 ? 2 : 1;
}

// Checks the job's arrays, and photo n's first warps. Returns false if they do not fit together.
static bool plan_photo(const Photos *photos, int64_t n, DecodePlan *plan) {
    int64_t count = photos->files.count, warp_count = photos->filters.count;
    if (n < 0 || n >= count || photos->files.row_bytes != sizeof(Bytes)) return false;
    if (!has_shape(photos->forms, count, sizeof(Form))) return false;
    if (!has_shape(photos->warps, count, warp_count * (int64_t)sizeof(Warp)) ||
        photos->filters.row_bytes != 8) {
        return false;
    }
    if (photos->views.count < 1 || photos->views.row_bytes != sizeof(View)) return false;
    const Form *form = row_of(photos->forms, n);
    *plan = (DecodePlan){.factor = photos->may_reduce ? 8 : 1};
    for (int64_t number = 0; number < photos->views.count; number++) {
        const View *view = view_at(photos, number);
        if (view->first_warp < 0 || view->stop_warp <= view->first_warp || view->stop_warp > warp_count)
            return false;
        const Warp *warp = first_warp(photos, n, number);
        int64_t filter = first_filter(photos, number);
        if (view->out.count != count || filter > EXACT_BICUBIC ||
            !is_valid_warp(warp, filter, form->height, form->width)) {
            return false;
        }
        plan->box = box_around(plan->box, box_of(warp));
        plan->factor = min(plan->factor, reduction(warp, filter));
        WarpList list = view_warps(photos, n, number, row_of(photos->warps, n));
        plan->warp_bytes = max(plan->warp_bytes, scratch_to_warp(list, 3));
    }
    return true;
}

static void move_box(Axis *axis, int64_t start, int64_t stop, int64_t new_length) {
    int64_t first = (axis->box_start - start) * new_length / (stop - start);
    int64_t last = (axis->box_start + axis->box_length - start) * new_length / (stop - start);
    axis->box_start = (int32_t)first;
    axis->box_length = (int32_t)(last - first);
}

// Returns a first warp that reads the plan's box after that has been decoded to this size.
static Warp in_decoded_pixels(const Warp *warp, Box box, int64_t height, int64_t width) {
    Warp moved = *warp;
    move_box(&moved.down, box.top, box.bottom, height);
    move_box(&moved.across, box.left, box.right, width);
    return moved;
}

// Writes row n of each view, from the upright pixels of the plan's box.
static Status warp_views(const Photos *photos, int64_t n, Box box, Image pixels, Scratch scratch) {
    Warp *warps = TAKE(&scratch, Warp, photos->filters.count);
    TRY(check_scratch(scratch));
    memcpy(warps, row_of(photos->warps, n), photos->warps.row_bytes);
    for (int64_t number = 0; number < photos->views.count; number++) {
        const View *view = view_at(photos, number);
        warps[view->first_warp] =
            in_decoded_pixels(first_warp(photos, n, number), box, pixels.height, pixels.width);
        TRY(warp_image(pixels, view_warps(photos, n, number, warps), scratch));
    }
    return DONE;
}

// An upright image is the stored one, transposed and then flipped.
typedef struct {
    bool is_transposed, flips_down, flips_across;
} Orientation;

static Orientation orientation_of(int32_t tag) {
    return (Orientation){tag > 4, tag == 3 || tag == 4 || tag == 7 || tag == 8,
                         tag == 2 || tag == 3 || tag == 6 || tag == 7};
}

// Converts a box in an upright image of this size to the stored pixels.
static Box stored_box(Box box, Orientation turn, int64_t height, int64_t width) {
    if (turn.flips_down) box = (Box){height - box.bottom, box.left, height - box.top, box.right};
    if (turn.flips_across) box = (Box){box.top, width - box.right, box.bottom, width - box.left};
    return turn.is_transposed ? (Box){box.left, box.top, box.right, box.bottom} : box;
}

// Writes one box of the upright image. It works in tiles, so that a transposed one stays in the cache.
static void turn_upright(Image stored, Orientation turn, Box box, Image upright) {
    enum { TILE = 32 };
    for (int64_t left = box.left; left < box.right; left += TILE) {
        for (int64_t y = box.top; y < box.bottom; y++) {
            int64_t down = turn.flips_down ? upright.height - 1 - y : y;
            for (int64_t x = left; x < min(left + TILE, box.right); x++) {
                int64_t across = turn.flips_across ? upright.width - 1 - x : x;
                const uint8_t *from =
                    turn.is_transposed ? pixel_at(stored, across, down) : pixel_at(stored, down, across);
                memcpy(pixel_at(upright, y, x), from, 3);
            }
        }
    }
}

// Decodes the plan's box to upright pixels. Only those that a view uses are sure to be written.
static Status decode_photo(const Photos *photos, int64_t n, DecodePlan plan, Image *pixels,
                           Scratch *scratch) {
    const Form *form = row_of(photos->forms, n);
    Bytes file = *(const Bytes *)row_of(photos->files, n), index = {0};
    if (form->index_at < 0 || form->index_at > file.size) return REFUSED;
    if (form->index_at) {
        index = (Bytes){file.data + form->index_at, file.size - form->index_at};
        file.size = form->index_at;
    }
    Jpeg jpeg;
    Orientation turn = orientation_of(form->orientation);
    Box whole = stored_box((Box){0, 0, form->height, form->width}, turn, form->height, form->width);
    if (!parse_jpeg(file, &jpeg) || jpeg.height != whole.bottom || jpeg.width != whole.right) return REFUSED;

    // Each edge moves to the nearest edge of a decoded pixel.
    Box area = stored_box(plan.box, turn, form->height, form->width);
    int64_t factor = plan.factor, half = factor / 2, count = photos->views.count;
    area = (Box){(area.top + half) / factor, (area.left + half) / factor, (area.bottom + half) / factor,
                 (area.right + half) / factor};
    int64_t height = turn.is_transposed ? area.right - area.left : area.bottom - area.top;
    int64_t width = turn.is_transposed ? area.bottom - area.top : area.right - area.left;
    bool is_turned = turn.is_transposed || turn.flips_down || turn.flips_across;
    Box *used = TAKE(scratch, Box, count), *stored = TAKE(scratch, Box, count);
    Scratch at_warping = *scratch;  // If that would lack scratch, it is better to say so before decoding.
    at_warping.used += 3 * height * width + plan.warp_bytes;
    TRY(check_scratch(at_warping));
    for (int64_t view = 0; view < count; view++) {
        Warp warp = in_decoded_pixels(first_warp(photos, n, view), plan.box, height, width);
        if (!is_valid_warp(&warp, first_filter(photos, view), height, width)) return REFUSED;
        used[view] = box_used(&warp, (Filter)first_filter(photos, view), 3);
        Box box = stored_box(used[view], turn, height, width);
        stored[view] =
            (Box){area.top + box.top, area.left + box.left, area.top + box.bottom, area.left + box.right};
    }
    if (!is_turned) return decode_boxes(&jpeg, index, factor, stored, count, area, pixels, scratch);
    *pixels = take_image(scratch, height, width, 3);
    Scratch rest = *scratch;
    Image decoded;
    TRY(decode_boxes(&jpeg, index, factor, stored, count, area, &decoded, &rest));
    for (int64_t view = 0; view < count; view++) turn_upright(decoded, turn, used[view], *pixels);
    return DONE;
}

// Writes row n of each view. It refuses a photo that is not a JPEG which can be decoded here.
EXPORT Status warp_jpeg(const void *arguments, int64_t n, Scratch scratch) {
    const Photos *photos = arguments;
    DecodePlan plan;
    Image pixels;
    if (!plan_photo(photos, n, &plan)) return REFUSED;
    TRY(decode_photo(photos, n, plan, &pixels, &scratch));
    return warp_views(photos, n, plan.box, pixels, scratch);
}

typedef struct {
    Photos photos;
    Array plans;
} PlanJob;

// Writes every photo's `DecodePlan`, which tells a library what to decode.
EXPORT Status plan_photos(const void *arguments, int64_t, Scratch) {
    const PlanJob *job = arguments;
    if (!has_shape(job->plans, job->photos.files.count, sizeof(DecodePlan))) return REFUSED;
    for (int64_t n = 0; n < job->plans.count; n++) {
        if (!plan_photo(&job->photos, n, row_of(job->plans, n))) return REFUSED;
    }
    return DONE;
}

typedef struct {
    Photos photos;
    Array pixels;  // The upright RGB pixels of the plan's box, which may be smaller by its factor.
} DecodedJob;

// Writes row n of each view, from pixels that a library has decoded.
EXPORT Status warp_decoded(const void *arguments, int64_t n, Scratch scratch) {
    const DecodedJob *job = arguments;
    DecodePlan plan;
    Image pixels = {job->pixels.data, job->pixels.count, job->pixels.row_bytes / 3, 3};
    if (!plan_photo(&job->photos, n, &plan) || job->pixels.row_bytes % 3) return REFUSED;
    return warp_views(&job->photos, n, plan.box, pixels, scratch);
}
