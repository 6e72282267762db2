// Decodes only the parts of a JPEG that some boxes need.
//
// The MCUs under the boxes are cut at marks into runs. The runs go through the Huffman decoder's lanes from
// top to bottom, and each row of pixels is rendered as soon as its MCUs are done, while they are still in the
// cache.

#include "jpeg.h"

enum { ROWS_PREFETCHED = 2 };

typedef struct {
    int64_t row, column, count;  // These count MCUs. A free lane has the row NO_ROW.
    int64_t left, right;         // Only the MCUs between these columns are needed.
} Run;

static const int64_t NO_ROW = INT64_MAX;

typedef struct {
    const Jpeg *jpeg;
    const Box *boxes;
    int64_t box_count;
    Box area;
    Image out;
    int64_t mcu_height, mcu_width;  // These count the pixels of `out`.
    int64_t margin;                 // A pixel depends on the MCUs within this many pixels.
    Marks marks;
    HuffmanDecoder *decoder;
    Renderer renderer;
    Run runs[LANES];
    int64_t next_y;  // The first row of pixels that has not been rendered.
} Region;

// Returns the box around those boxes that reach into some rows of pixels.
static Box boxes_in_rows(const Region *region, int64_t top, int64_t bottom) {
    Box around = {0};
    for (const Box *box = region->boxes; box < region->boxes + region->box_count; box++) {
        if (box->top < bottom && top < box->bottom) around = box_around(around, *box);
    }
    return around;
}

// Returns the MCUs that a box of pixels depends on.
static Box mcus_under(const Region *region, Box box) {
    if (is_empty(box)) return (Box){0};
    int64_t margin = region->margin;
    return (Box){max(box.top - margin, 0) / region->mcu_height, max(box.left - margin, 0) / region->mcu_width,
                 min(divide_up(box.bottom + margin, region->mcu_height), region->jpeg->rows),
                 min(divide_up(box.right + margin, region->mcu_width), region->jpeg->columns)};
}

// Returns a box whose left and right are those of the MCUs that are needed in a row.
static Box mcus_needed_in(const Region *region, int64_t row) {
    int64_t top = row * region->mcu_height - region->margin;
    return mcus_under(region, boxes_in_rows(region, top, top + region->mcu_height + 2 * region->margin));
}

// Returns the mark at a column of MCUs, or else the next one.
static const Mark *mark_at(const Region *region, int64_t row, int64_t column) {
    return &region->marks.marks[row * region->marks.per_row + divide_up(column, region->marks.spacing)];
}

// The file is seldom in the processor's cache, and the parts that are needed lie apart.
static void prefetch_row(const Region *region, int64_t row, Box mcus) {
    if (row >= mcus.bottom) return;
    int64_t start = mark_at(region, row, mcus.left - mcus.left % region->marks.spacing)->position / 8;
    int64_t stop = min(mark_at(region, row, mcus.right)->position / 8 + CACHE_LINE, region->jpeg->file.size);
    if (start < stop) prefetch(region->jpeg->file.data + start, stop - start);
}

// Returns the lane whose run has the highest or the lowest row. A free lane is the highest of all.
static int find_lane(const Region *region, bool highest) {
    int found = 0;
    for (int lane = 1; lane < LANES; lane++) {
        if (highest ? region->runs[lane].row > region->runs[found].row
                    : region->runs[lane].row < region->runs[found].row) {
            found = lane;
        }
    }
    return found;
}

// Finishes a lane's run, and renders every row of pixels that is then ready. `next_row` is the row of the
// next run that will be started.
static bool finish_lane(Region *region, int lane, int64_t next_row) {
    Run *run = &region->runs[lane];
    int16_t *blocks = finish_run(region->decoder, lane);
    if (!blocks) return false;
    int64_t mcu_length = region->jpeg->blocks_per_mcu * BLOCK_LENGTH;
    int64_t first = max(run->left - run->column, 0), stop = min(run->right - run->column, run->count);
    memset(blocks, 0, first * mcu_length * sizeof(int16_t));
    transform_mcus(&region->renderer, blocks + first * mcu_length, run->row, run->column + first,
                   stop - first);
    memset(blocks + stop * mcu_length, 0, (run->count - stop) * mcu_length * sizeof(int16_t));
    run->row = NO_ROW;

    int64_t rows_done = min(region->runs[find_lane(region, false)].row, next_row);
    int64_t ready = rows_done == NO_ROW ? NO_ROW : rows_done * region->mcu_height - region->margin;
    for (; region->next_y < min(ready, region->area.bottom); region->next_y++) {
        int64_t y = region->next_y;
        Box box = boxes_in_rows(region, y, y + 1);
        if (is_empty(box)) continue;
        uint8_t *out = pixel_at(region->out, y - region->area.top, box.left - region->area.left);
        render_row(&region->renderer, y, box.left, box.right, out);
    }
    return true;
}

static bool add_run(Region *region, Run run) {
    // The planes must still hold the row above the first unfinished one.
    for (int oldest; run.row - region->runs[oldest = find_lane(region, false)].row > RING_ROWS - 2;) {
        if (!finish_lane(region, oldest, run.row)) return false;
    }
    int lane = find_lane(region, true);
    if (region->runs[lane].row != NO_ROW) {
        lane = decode_until_one_ends(region->decoder);
        if (!finish_lane(region, lane, run.row)) return false;
    }
    region->runs[lane] = run;
    const Mark *start = mark_at(region, run.row, run.column),
               *stop = mark_at(region, run.row, run.column + run.count);
    return start_run(region->decoder, lane, start, stop, run.count);
}

static bool decode_mcus(Region *region, Box mcus) {
    int64_t spacing = region->marks.spacing;
    int64_t most_marks = MAX_BLOCKS_PER_RUN / (spacing * region->jpeg->blocks_per_mcu);
    start_lanes(region->decoder, min(most_marks * spacing, region->jpeg->columns));
    for (int lane = 0; lane < LANES; lane++) region->runs[lane].row = NO_ROW;
    for (int64_t row = mcus.top; row < mcus.bottom; row++) {
        prefetch((const uint8_t *)mark_at(region, row, mcus.left),
                 (mcus.right - mcus.left) / spacing * sizeof(Mark) + 1);
    }
    for (int64_t ahead = 0; ahead < ROWS_PREFETCHED; ahead++) prefetch_row(region, mcus.top + ahead, mcus);
    for (int64_t row = mcus.top; row < mcus.bottom; row++) {
        prefetch_row(region, row + ROWS_PREFETCHED, mcus);
        Box needed = mcus_needed_in(region, row);
        int64_t first = needed.left / spacing, marks = divide_up(needed.right, spacing) - first;
        int64_t runs = divide_up(marks, most_marks);
        // The last runs are finished one at a time, which is slow, so they are kept short.
        if (row == mcus.bottom - 1) runs = max(runs, min(marks, 2 * LANES));
        for (int64_t n = 0; n < runs; n++) {  // The row is cut evenly.
            int64_t column = (first + n * marks / runs) * spacing;
            int64_t stop = min((first + (n + 1) * marks / runs) * spacing, region->jpeg->columns);
            if (!add_run(region, (Run){row, column, stop - column, needed.left, needed.right})) return false;
        }
    }
    for (int oldest; region->runs[oldest = find_lane(region, false)].row != NO_ROW;) {
        if (!finish_lane(region, oldest, NO_ROW)) return false;
    }
    return true;
}

Status decode_boxes(const Jpeg *jpeg, Bytes index, int64_t factor, const Box *boxes, int64_t box_count,
                    Box area, Image *out, Scratch *scratch) {
    Region region = {.jpeg = jpeg,
                     .boxes = boxes,
                     .box_count = box_count,
                     .area = area,
                     .mcu_height = jpeg->mcu_height / factor,
                     .mcu_width = jpeg->mcu_width / factor,
                     .margin = jpeg->blocks_per_mcu > jpeg->channel_count && factor < 8,
                     .next_y = area.top};
    if (is_empty(area) || min(area.top, area.left) < 0) return REFUSED;
    if (area.bottom > divide_up(jpeg->height, factor) || area.right > divide_up(jpeg->width, factor))
        return REFUSED;
    Box mcus = mcus_under(&region, boxes_in_rows(&region, area.top, area.bottom));
    if (is_empty(mcus)) return REFUSED;
    *out = (Image){NULL, area.bottom - area.top, area.right - area.left, 3};
    out->data = take(scratch, size_of(*out) + 96);
    region.out = *out;
    Scratch rest = *scratch;
    TRY(find_marks(jpeg, index, mcus.bottom, &region.marks, &rest));
    TRY(start_renderer(jpeg, factor, mcus.left, mcus.right, &region.renderer, &rest));
    TRY(start_huffman_decoder(jpeg, &region.decoder, &rest));
    return decode_mcus(&region, mcus) ? DONE : REFUSED;
}
