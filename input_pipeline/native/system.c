// Asks the operating system, Python and the processor for what Python cannot get quickly itself.

#include "kernel.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifndef _WIN32
#include <sys/mman.h>
#endif

typedef struct {
    Array file;           // A mapped file.
    Array starts, stops;  // The int64 offsets of some spans. Each must start at a page.
} ReadAheadJob;

// Asks the operating system to read spans of a file. Python's own `mmap.madvise` would hold the GIL.
EXPORT Status read_ahead(const void *arguments, int64_t, Scratch) {
    enum { BYTES_PER_REQUEST = 128 << 10 };  // Linux may read ahead only part of a longer range.
    const ReadAheadJob *job = arguments;
    const int64_t *starts = job->starts.data, *stops = job->stops.data;
    if (job->starts.row_bytes != 8 || !has_shape(job->stops, job->starts.count, 8)) return REFUSED;
    Status status = DONE;
    for (int64_t span = 0; span < job->starts.count; span++) {
        int64_t stop = min(stops[span], bytes_of(job->file).size);
        for (int64_t at = max(starts[span], 0); at < stop; at += BYTES_PER_REQUEST) {
#ifdef _WIN32
            status = REFUSED;
#else
            uint8_t *start = (uint8_t *)job->file.data + at;
            if (madvise(start, min(stop - at, BYTES_PER_REQUEST), MADV_WILLNEED)) status = REFUSED;
#endif
        }
    }
    return status;
}

// Python's `Py_buffer`, which is part of its stable ABI since 3.11.
typedef struct {
    void *buf, *obj;
    int64_t len, itemsize;
    int readonly, ndim;
    void *format, *shape, *strides, *suboffsets, *internal;
} PythonBuffer;

// Finds where the bytes of some Python objects lie. It needs the GIL, and stops at the first Python error.
// `get` and `release` are `PyObject_GetBuffer` and `PyBuffer_Release`. Objects that are None are passed over.
EXPORT void find_bytes(int (*get)(void *, PythonBuffer *, int), void (*release)(PythonBuffer *), void *none,
                       void *const *objects, Bytes *found, int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        PythonBuffer buffer;
        if (objects[n] == none) continue;
        if (get(objects[n], &buffer, 0)) return;
        found[n] = (Bytes){buffer.buf, buffer.len};
        release(&buffer);
    }
}

// Returns whether the processor and the operating system can run code that is built for x86-64-v3.
EXPORT int64_t has_avx2(void) {
#ifdef __x86_64__
    const unsigned basic = bit_AVX | bit_F16C | bit_FMA | bit_MOVBE | bit_OSXSAVE;
    const unsigned extended = bit_AVX2 | bit_BMI | bit_BMI2;
    const unsigned saves_vectors = 6;  // These bits of XCR0 say that the system saves the AVX registers.
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic) return false;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & extended) != extended) return false;
    if (!__get_cpuid(0x80000001, &a, &b, &c, &d) || !(c & bit_LZCNT)) return false;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & saves_vectors) == saves_vectors;
#else
    return false;
#endif
}
