// What every kernel shares: its arguments, its result, and its working memory.
//
// A kernel does one item of a job, such as one image of a batch. A job is a struct whose fields are all
// `Array` or `int64_t`, in the order in which Python passes them to `binding.Job`. Kernels keep no state,
// allocate nothing, and check every size and index that they are given before they use it.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#endif

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

// Inlining gives each call its own copy of a loop, with the constant arguments folded in.
#define INLINE static inline __attribute__((always_inline))

_Static_assert(sizeof(void *) == 8, "The kernels need a 64-bit processor.");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The kernels need a little-endian processor.");

enum { CACHE_LINE = 64 };

// A kernel's result. A positive one is a number of bytes: the scratch was too small, and must have at least
// that many. Nothing has then been changed that would stop the item from being tried again.
typedef int64_t Status;
enum { DONE = 0, REFUSED = -1 };

// Returns from the calling function unless the expression's status is DONE.
#define TRY(expression)                      \
    do {                                     \
        Status status_ = (expression);       \
        if (status_ != DONE) return status_; \
    } while (false)

// A NumPy array, seen as `count` rows along its first axis. Each row is contiguous. Only batches of images
// may have gaps between their rows.
typedef struct {
    void *data;
    int64_t count;
    int64_t row_bytes;
    int64_t stride;  // The bytes from one row to the next, which are at least `row_bytes`.
} Array;

static inline void *row_of(Array array, int64_t row) {
    return (uint8_t *)array.data + row * array.stride;
}

static inline bool has_shape(Array array, int64_t count, int64_t row_bytes) {
    return array.count == count && array.row_bytes == row_bytes;
}

typedef struct {
    const uint8_t *data;
    int64_t size;
} Bytes;

static inline Bytes bytes_of(Array array) {
    return (Bytes){array.data, array.count * array.row_bytes};
}

// A kernel's working memory. A function that gets it by value gives back what it took when it returns.
typedef struct {
    uint8_t *memory;  // It starts at a cache line.
    int64_t size;
    int64_t used;
} Scratch;

// Takes uninitialized memory, followed by a spare cache line that vectors may read and write. The caller must
// call `check_scratch` before it uses what it took.
static inline void *take(Scratch *scratch, int64_t bytes) {
    int64_t start = scratch->used, usable = bytes + CACHE_LINE;
    scratch->used += (usable / CACHE_LINE + 2) * CACHE_LINE;
    if (scratch->used > scratch->size) return NULL;
    // The sanitizer then also sees an overflow from one buffer into the next.
    ASAN_UNPOISON_MEMORY_REGION(scratch->memory + start, usable);
    ASAN_POISON_MEMORY_REGION(scratch->memory + start + usable, scratch->used - start - usable);
    return scratch->memory + start;
}

#define TAKE(scratch, type, count) ((type *)take(scratch, (int64_t)sizeof(type) * (count)))

static inline Status check_scratch(Scratch scratch) {
    return scratch.used > scratch.size ? scratch.used : DONE;
}

typedef Status Kernel(const void *job, int64_t item, Scratch scratch);

// Runs one item of a job on this thread, with `size` bytes at `memory` as its scratch.
EXPORT Status run_item(Kernel *kernel, const void *job, int64_t item, uint8_t *memory, int64_t size);

static inline int64_t min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t clamp(int64_t value, int64_t low, int64_t high) {
    return min(max(value, low), high);
}

static inline int64_t divide_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline void prefetch(const uint8_t *start, int64_t size) {
    for (int64_t at = 0; at < size; at += CACHE_LINE) __builtin_prefetch(start + at);
}
