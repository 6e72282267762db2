// Turns bytes into a batch's numbers: normalizing, and mixup.

#include "image.h"
#include "vector.h"

enum {
    LEAST_BYTES_TO_STREAM = 4 << 20,  // A larger batch would not stay in the cache until it is used.
    IMAGES_AHEAD = 8,
    BYTES_AHEAD = 4096,
};

bool start_scaler(Scaler *scaler, Array scaling, int64_t pixel_bytes, Array batch) {
    int64_t period = scaling.row_bytes / (int64_t)sizeof(float);
    if (scaling.count != 2 || period < 1 || period % pixel_bytes || period % (CACHE_LINE / 4)) return false;
    *scaler = (Scaler){.centres = row_of(scaling, 0), .scales = row_of(scaling, 1), .period = period};
    bool is_aligned = (uintptr_t)batch.data % sizeof(f32x8) == 0 && batch.stride % sizeof(f32x8) == 0;
    scaler->streams = is_aligned && bytes_of(batch).size >= LEAST_BYTES_TO_STREAM;
    return true;
}

typedef enum { AS_FLOATS, AS_STREAMED_FLOATS, AS_INTEGERS } Writing;

// Scales the next `count` values, which start at the start of a period.
INLINE void scale_period(const Scaler *scaler, int64_t count, Writing writing) {
    const float *centres = scaler->centres, *scales = scaler->scales;
    const uint8_t *bytes = scaler->bytes + scaler->done;
    float *floats = (float *)scaler->numbers + scaler->done;
    int64_t x = 0, upcoming = scaler->upcoming.size - scaler->done;
    const uint8_t *next = upcoming > 0 ? scaler->upcoming.data + scaler->done : bytes;
#pragma clang loop unroll_count(8)
    for (; x + 8 <= count; x += 8) {
        if (x % CACHE_LINE == 0 && x < upcoming) __builtin_prefetch(next + x);
        f32x8 values = CONVERT(CONVERT(LOAD(u8x8, bytes + x), i32x8), f32x8);
        f32x8 scaled = (values - LOAD(f32x8, centres + x)) * LOAD(f32x8, scales + x);
        if (writing == AS_STREAMED_FLOATS) {  // This writes past the cache, so the memory is not read first.
            __builtin_nontemporal_store(scaled, (f32x8 *)(floats + x));
        } else if (writing == AS_INTEGERS) {
            STORE(floats + x, CONVERT(scaled, i32x8));
        } else {
            STORE(floats + x, scaled);
        }
    }
    for (; x < count; x++) {
        float scaled = (bytes[x] - centres[x]) * scales[x];
        if (writing == AS_INTEGERS) {
            STORE(floats + x, (int32_t)scaled);
        } else {
            floats[x] = scaled;
        }
    }
}

void scale_ready(Scaler *scaler, int64_t ready) {
    if (!scaler) return;
    while (scaler->done < scaler->size) {
        int64_t count = min(scaler->period, scaler->size - scaler->done);
        if (scaler->done + count > ready) return;
        if (scaler->gives_integers) {
            scale_period(scaler, count, AS_INTEGERS);
        } else if (scaler->streams) {
            scale_period(scaler, count, AS_STREAMED_FLOATS);
        } else {
            scale_period(scaler, count, AS_FLOATS);
        }
        scaler->done += count;
    }
}

static const uint8_t *picked(Array images, Array picks, int64_t n) {
    int64_t pick = ((const int64_t *)picks.data)[min(n, picks.count - 1)];
    return row_of(images, clamp(pick, 0, images.count - 1));
}

Bytes look_ahead(Array images, Array picks, int64_t n) {
    // Finding an image's pages stalls the processor, but it can find several at once.
    for (int64_t ahead = 1; n % IMAGES_AHEAD == 0 && ahead <= IMAGES_AHEAD; ahead++) {
        __builtin_prefetch(picked(images, picks, n + ahead));
        __builtin_prefetch(picked(images, picks, n + ahead) + images.row_bytes - 1);
    }
    return (Bytes){picked(images, picks, n + 1), images.row_bytes};
}

typedef struct {
    int64_t rows_per_item;
    Array images, picks;
    Array scaling;
    int64_t gives_integers;
    Array out;
} NormalizeJob;

// Scales some of the rows `images[picks]` into the rows of `out`.
EXPORT Status normalize(const void *arguments, int64_t item, Scratch) {
    const NormalizeJob *job = arguments;
    const int64_t *picks = job->picks.data, size = job->images.row_bytes;
    if (job->picks.row_bytes != 8 || !has_shape(job->out, job->picks.count, 4 * size)) return REFUSED;
    int64_t first = item * job->rows_per_item;
    for (int64_t n = first; n < min(first + job->rows_per_item, job->picks.count); n++) {
        Scaler scaler;
        if (picks[n] < 0 || picks[n] >= job->images.count) return REFUSED;
        if (!start_scaler(&scaler, job->scaling, 1, job->out)) return REFUSED;
        scaler.bytes = row_of(job->images, picks[n]);
        scaler.numbers = row_of(job->out, n);
        scaler.gives_integers = job->gives_integers;
        scaler.size = size;
        scaler.upcoming = look_ahead(job->images, job->picks, n);
        if (size > BYTES_AHEAD) scaler.upcoming = (Bytes){scaler.bytes + BYTES_AHEAD, size - BYTES_AHEAD};
        scale_ready(&scaler, size);
    }
    return DONE;
}

typedef struct {
    int64_t batch_size;
    Array rows;  // The float32 rows of one or more batches.
    Array kept;  // Each row's own share, as float32.
} MixupJob;

// Blends each batch in place with its own rows in reverse order.
EXPORT Status mixup(const void *arguments, int64_t, Scratch) {
    const MixupJob *job = arguments;
    const float *kept = job->kept.data;
    int64_t size = job->batch_size, length = job->rows.row_bytes / 4;
    if (size < 1 || job->rows.count % size || !has_shape(job->kept, job->rows.count, 4)) return REFUSED;
    for (int64_t start = 0; start < job->rows.count; start += size) {
        for (int64_t first = start, last = start + size - 1; first < last; first++, last--) {
            float *restrict ours = row_of(job->rows, first), *restrict theirs = row_of(job->rows, last);
            float we_keep = kept[first], they_keep = kept[last];
            for (int64_t x = 0; x < length; x++) {
                float a = ours[x], b = theirs[x];
                ours[x] = we_keep * a + (1 - we_keep) * b;
                theirs[x] = they_keep * b + (1 - they_keep) * a;
            }
        }
    }
    return DONE;
}
