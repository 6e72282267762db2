// Runs every kernel on one input, without Python. scripts/check_kernels.py builds it in two ways.
//
// With libFuzzer, it lets the sanitizers watch the kernels on damaged input. With PRINT_CHECKSUMS, it prints
// a checksum of all that the kernels write for each file, which must be the same on every processor.
//
// An input is a JPEG, then an index, then CHOICE_BYTES bytes that choose the warps and edits, and last the
// index's size as a uint16. Every array is allocated at its exact size, so that no overflow goes unseen.

#include <stdio.h>
#include <stdlib.h>

#include "image.h"
#include "jpeg.h"

Kernel find_jpeg_frame, index_jpeg, warp_jpeg, plan_photos, warp_decoded, warp_arrays, warp_runs, edit_image,
    edit_label_map, normalize, mixup, sample_latents;

enum {
    CHOICE_BYTES = 256,
    MAX_PIXELS = 1 << 18,
    MAX_SCRATCH = 64 << 20,
    MAX_ARRAYS = 256,
    PERIOD = 768,
    IMAGES = 2
};

static const uint8_t *choices;
static int64_t choices_made, array_count, successes;
static void *arrays[MAX_ARRAYS];
static uint64_t checksum;

// Returns a number from 0 up to `count`.
static int32_t choose(int64_t count) {
    const uint8_t *pair = choices + 2 * choices_made++ % CHOICE_BYTES;
    return (int32_t)((pair[0] | pair[1] << 8) % count);
}

static Array new_array(int64_t count, int64_t row_bytes, const void *contents) {
    void *data = arrays[array_count++] = calloc(count * row_bytes, 1);
    if (contents) memcpy(data, contents, count * row_bytes);
    return (Array){data, count, row_bytes, row_bytes};
}

// Runs a job's first item. It starts with no scratch, and gives the kernel just what it asks for.
static bool run(Kernel *kernel, const void *job, Array out) {
    Status status = 1;
    for (int64_t size = 1; status > 0 && size <= MAX_SCRATCH; size = status) {
        uint8_t *memory = malloc(size);
        status = run_item(kernel, job, 0, memory, size);
        free(memory);
        if (status > 0 && status <= size) abort();
    }
    if (status != DONE) return false;
    successes++;
    Bytes written = bytes_of(out);
    for (int64_t at = 0; at < written.size; at++) checksum = 31 * checksum + written.data[at];
    return true;
}

static Axis choose_axis(int64_t side, int64_t filter) {
    Axis axis = {.box_start = choose(side)};
    axis.box_length = (int32_t)side - axis.box_start;
    axis.box_length -= choose(axis.box_length) / 2;
    axis.resized_length = filter == NO_FILTER ? axis.box_length : 1 + choose(80) / (1 << choose(4));
    int32_t shown = (int32_t)min(axis.resized_length - choose(axis.resized_length) / 2, 100);
    int32_t start = choose(axis.resized_length - shown + 1);
    axis.first = choose(3);
    axis.stop = axis.first + shown;
    axis.length = axis.stop + choose(3);
    axis.is_mirrored = choose(2);
    axis.sign = 1 - 2 * choose(2);
    axis.offset = axis.sign > 0 ? start - axis.first : start + axis.stop - 1;
    axis.fraction = 2 * choose(1 << 16);
    axis.per_row = 4 * choose(1 << 16) - (1 << 17);
    axis.per_column = 4 * choose(1 << 16) - (1 << 17);
    if (choose(64) == 1) {  // The kernels must refuse an axis that makes no sense.
        int32_t *field = (int32_t *)&axis + choose(sizeof(axis) / sizeof(int32_t));
        if (field != &axis.length) *field = (int32_t)((uint32_t)choose(1 << 16) * 0x10001u) >> choose(32);
    }
    return axis;
}

static Warp choose_warp(int64_t height, int64_t width, int64_t filter) {
    Axis down = choose_axis(height, filter);
    return (Warp){down, choose_axis(width, filter)};
}

static Array choose_scaling(bool is_scaled) {
    Array scaling = new_array(2, is_scaled ? PERIOD * sizeof(float) : 0, NULL);
    for (int n = 0; is_scaled && n < 2 * PERIOD; n++)
        ((float *)scaling.data)[n] = n < PERIOD ? 127.5f : 0.0171f;
    return scaling;
}

static Array output_of(Warp warp, int64_t count, int64_t pixel_bytes) {
    return new_array(count, pixel_bytes * warp.down.length * warp.across.length, NULL);
}

// Decodes two views of a JPEG with no index, with its own, and with the input's.
static void exercise_jpeg(Bytes bytes, Bytes given_index) {
    Array file = new_array(bytes.size, 1, bytes.data), frame = new_array(2, 1, NULL);
    run(find_jpeg_frame, (Array[]){file, frame}, frame);
    Jpeg jpeg;
    if (!parse_jpeg(bytes_of(file), &jpeg) || jpeg.height * jpeg.width > MAX_PIXELS) return;
    Array index = new_array(1 << 16, 1, NULL), size = new_array(1, 8, NULL);
    bool is_indexed = run(index_jpeg, (Array[]){file, index, size}, size);
    Bytes indexes[3] = {{index.data, 0}, {index.data, is_indexed ? *(int64_t *)size.data : 0}, given_index};

    Form form = {(int32_t)jpeg.height, (int32_t)jpeg.width, 1 + choose(8), 0};
    if (form.orientation > 4) form = (Form){form.width, form.height, form.orientation, 0};
    int64_t filters[2], may_reduce = choose(4) > 0;
    Warp warps[2];
    struct {
        int64_t first_warp, stop_warp;
        Array out;
    } views[2];
    for (int n = 0; n < 2; n++) {
        filters[n] = n ? filters[0] : choose(2) ? BILINEAR + choose(2) : choose(AREA + 1);
        warps[n] = choose_warp(form.height, form.width, filters[n]);
        views[n].first_warp = n;
        views[n].stop_warp = n + 1;
        views[n].out = output_of(warps[n], 1, 3);
    }
    int64_t view_count = 1 + choose(2);
    Array without_index = {0};
    for (int n = 0; n < 3; n++) {
        Array blob = new_array(bytes.size + indexes[n].size, 1, NULL);
        memcpy(blob.data, bytes.data, bytes.size);
        memcpy(row_of(blob, bytes.size), indexes[n].data, indexes[n].size);
        form.index_at = indexes[n].size ? (int32_t)bytes.size : 0;
        struct {
            Array files, forms, warps, filters, views, scaling;
            int64_t may_reduce;
        } job = {new_array(1, sizeof(Bytes), &(Bytes){blob.data, blob.count}),
                 new_array(1, sizeof(form), &form),
                 new_array(1, sizeof(warps), warps),
                 new_array(2, 8, filters),
                 new_array(view_count, sizeof(views[0]), views),
                 choose_scaling(false),
                 may_reduce};
        Array out = views[view_count - 1].out;
        if (!run(warp_jpeg, &job, out)) {  // A library would now decode it, perhaps to a wrong size.
            struct {
                __typeof(job) photos;
                Array array;
            } extended = {job, new_array(1, 6 * 8, NULL)};
            run(plan_photos, &extended, extended.array);
            int64_t height = 1 + choose(90);
            extended.array = new_array(height, 3 * (1 + choose(90)), NULL);
            run(warp_decoded, &extended, out);
            continue;
        }
        if (n == 0) without_index = new_array(1, out.row_bytes, out.data);
        if (n == 1 && without_index.data && memcmp(without_index.data, out.data, out.row_bytes)) abort();
    }
}

typedef struct {
    Array fill, warps, filters, scaling, out;
} WarpBatch;

// Chooses one or two warps, which each of IMAGES images takes.
static WarpBatch choose_warps(int64_t height, int64_t width, int64_t pixel_bytes, int64_t filter,
                              bool is_scaled) {
    int64_t count = 1 + choose(2), filters[2] = {count == 1 ? filter : choose(AREA + 1), filter};
    Warp warps[2] = {choose_warp(height, width, filters[0])};
    warps[1] = choose_warp(warps[0].down.length, warps[0].across.length, filter);
    Array table = new_array(IMAGES, count * sizeof(Warp), NULL);
    for (int n = 0; n < IMAGES; n++) memcpy(row_of(table, n), warps, table.row_bytes);
    return (WarpBatch){new_array(pixel_bytes, 1, choices), table, new_array(count, 8, filters),
                       choose_scaling(is_scaled),
                       output_of(warps[count - 1], IMAGES, pixel_bytes * (is_scaled ? 4 : 1))};
}

// Warps, edits and scales an image whose pixels are the input's bytes.
static void exercise_image(Bytes bytes) {
    int64_t height = 1 + choose(70), width = 1 + choose(70), channels = choose(2) ? 3 : 1 + choose(8);
    Array image = new_array(1, height * width * channels, NULL), picks = new_array(IMAGES, 8, NULL);
    for (int64_t at = 0; at < image.row_bytes; at++)
        ((uint8_t *)image.data)[at] = bytes.data[at % bytes.size];
    int64_t filter = choose(ROTATED_BILINEAR + 1);
    struct {
        int64_t rows_per_item;
        Array images, picks;
        int64_t height, width;
        WarpBatch batch;
    } warp = {IMAGES, image, picks,
              height, width, choose_warps(height, width, channels, filter, is_exact(filter) || choose(2))};
    run(warp_arrays, &warp, warp.batch.out);

    float edit[8] = {(float)choose(18)};
    for (int n = 1; n < 8; n++) edit[n] = (float)(choose(400) - 100) / (choose(4) ? 173 : 1);
    if (edit[0] == 14) {  // A blur's weights must add up to one.
        int32_t radius = choose(4), outer = choose(1 << 16) * 16;
        memcpy(edit + 1,
               (float[]){(float)radius, (float)(((1 << 24) - 2 * outer) / (2 * radius + 1)), (float)outer},
               12);
    }
    struct {
        Array images;
        int64_t height, width;
        Array fill, edits;
    } edits = {image, height, width, new_array(channels, 1, choices), new_array(1, sizeof(edit), edit)};
    run(edit_image, &edits, image);
    run(edit_label_map, &edits, image);

    struct {
        int64_t rows_per_item;
        Array images, picks, scaling;
        int64_t gives_integers;
        Array out;
    } scaling = {
        IMAGES, image, picks, choose_scaling(true), choose(2), new_array(IMAGES, 4 * image.row_bytes, NULL)};
    run(normalize, &scaling, scaling.out);
    if (scaling.gives_integers || image.row_bytes % 2) return;
    struct {
        int64_t batch_size;
        Array rows, kept;
    } blend = {2, new_array(2, scaling.out.row_bytes / 2, scaling.out.data),
               new_array(2, 4, (float[]){0.3f, 0.9f})};
    run(mixup, &blend, blend.rows);
}

// Warps a run-length encoded label map, one of whose bytes may be damaged.
static void exercise_label_map(void) {
    enum { HEIGHT = 5, WIDTH = 40 };
    struct {
        uint32_t starts[HEIGHT + 1];
        uint16_t runs[HEIGHT][4];
    } map = {0};
    for (uint32_t y = 0; y < HEIGHT; y++) {
        uint16_t length = (uint16_t)choose(WIDTH);
        memcpy(map.runs[y], (uint16_t[]){length, (uint16_t)y, WIDTH - length, 255}, sizeof(map.runs[y]));
        map.starts[y + 1] = 2 * (y + 1);
    }
    if (choose(2)) {
        uint8_t *damaged = (uint8_t *)&map + choose(sizeof(map));
        *damaged = (uint8_t)choose(256);
    }
    Bytes bytes = bytes_of(new_array(sizeof(map), 1, &map));
    struct {
        Array maps, forms;
        WarpBatch batch;
    } job = {new_array(IMAGES, sizeof(bytes), (Bytes[IMAGES]){bytes}),
             new_array(IMAGES, sizeof(Form), (Form[IMAGES]){{HEIGHT, WIDTH, 1, -3}}),
             choose_warps(HEIGHT, WIDTH, 4, choose(2), false)};
    run(warp_runs, &job, job.batch.out);
}

// Samples a latent from moments that may be too short for it. They are finite, as NaNs differ by processor.
static void exercise_latents(void) {
    Bytes moments = bytes_of(new_array(choose(4096) + 1, 1, NULL));
    for (int64_t at = 0; at < moments.size; at++)
        ((uint8_t *)moments.data)[at] = choices[at % CHOICE_BYTES] & 0xBF;
    Array rows = new_array(1, sizeof(moments), &moments);
    struct {
        Array mean;
        int64_t mean_format;
        Array std;
        int64_t std_format;
        Array sides, keys, scaling, out;
    } job = {rows,
             choose(4),
             rows,
             choose(4),
             new_array(1, 4, (int32_t[]){choose(3)}),
             new_array(1, 8, choices),
             new_array(2, 4, (float[]){0.1f, 0.2f}),
             new_array(1, 4 * (choose(600) + 1), NULL)};
    run(sample_latents, &job, job.out);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int64_t contents = (int64_t)size - CHOICE_BYTES - 2;
    if (contents < 1) return 0;
    int64_t index_size = min(data[size - 2] | data[size - 1] << 8, contents - 1);
    choices = data + contents;
    choices_made = 0;
    exercise_jpeg((Bytes){data, contents - index_size}, (Bytes){data + contents - index_size, index_size});
    exercise_image((Bytes){data, contents});
    exercise_label_map();
    exercise_latents();
    while (array_count) free(arrays[--array_count]);
    return 0;
}

#ifdef PRINT_CHECKSUMS
int main(int count, char **paths) {
    static uint8_t data[1 << 22];
    for (int n = 1; n < count; n++) {
        FILE *file = fopen(paths[n], "rb");
        if (!file) return 1;
        checksum = successes = 0;
        LLVMFuzzerTestOneInput(data, fread(data, 1, sizeof(data), file));
        printf("%lld %llx\n", (long long)successes, (unsigned long long)checksum);
        fclose(file);
    }
    return 0;
}
#endif
