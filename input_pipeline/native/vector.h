// Portable vectors of 32 bytes, in Clang's vector extension.
//
// The compiler turns each into one AVX2 register, or two of SSE or NEON. The few operations that it might not
// find the instruction for have an AVX2 form beside the portable one, and both give the same result.
// Operations that pack or shuffle treat each half of 16 bytes separately, as the instructions do.

#pragma once

#include "kernel.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define VECTOR(type, lanes) type __attribute__((ext_vector_type(lanes)))

typedef VECTOR(uint8_t, 8) u8x8;
typedef VECTOR(uint8_t, 16) u8x16;
typedef VECTOR(uint8_t, 32) u8x32;
typedef VECTOR(int16_t, 16) i16x16;
typedef VECTOR(uint16_t, 16) u16x16;
typedef VECTOR(int32_t, 8) i32x8;
typedef VECTOR(uint32_t, 8) u32x8;
typedef VECTOR(uint64_t, 4) u64x4;
typedef VECTOR(float, 8) f32x8;
typedef VECTOR(int16_t, 32) i16x32;
typedef VECTOR(int32_t, 16) i32x16;

// Reads or writes a value at an address of any alignment.
#define LOAD(type, address)                      \
    ({                                           \
        type loaded_;                            \
        memcpy(&loaded_, address, sizeof(type)); \
        loaded_;                                 \
    })
#define STORE(address, value)                       \
    do {                                            \
        __auto_type stored_ = (value);              \
        memcpy(address, &stored_, sizeof(stored_)); \
    } while (false)

#define CONVERT __builtin_convertvector
#define SHUFFLE __builtin_shufflevector
#define LANE_MIN __builtin_elementwise_min
#define LANE_MAX __builtin_elementwise_max

// These list `index(n)` for consecutive n, to give SHUFFLE its lanes by a formula.
#define LANES_4(index, n) index((n)), index((n + 1)), index((n + 2)), index((n + 3))
#define LANES_8(index, n) LANES_4(index, n), LANES_4(index, n + 4)
#define LANES_16(index, n) LANES_8(index, n), LANES_8(index, n + 8)
#define LANES_32(index, n) LANES_16(index, n), LANES_16(index, n + 16)
#define SAME(n) n
#define EVEN(n) (2 * n)

// Rearranges the bytes of each half in the same way. The index ZERO gives a zero.
#define ZERO 32
#define SHUFFLE_HALVES(bytes, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)                               \
    SHUFFLE((u8x32)(bytes), (u8x32)0, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, a + 16, b + 16,       \
            c + 16, d + 16, e + 16, f + 16, g + 16, h + 16, i + 16, j + 16, k + 16, l + 16, m + 16, n + 16, \
            o + 16, p + 16)

INLINE u8x32 join(u8x16 low, u8x16 high) {
    return SHUFFLE(low, high, LANES_32(SAME, 0));
}

INLINE u8x16 low_half(u8x32 bytes) {
    return SHUFFLE(bytes, bytes, LANES_16(SAME, 0));
}

INLINE u8x16 high_half(u8x32 bytes) {
    return SHUFFLE(bytes, bytes, LANES_16(SAME, 16));
}

// These alternate the lanes of two vectors, from the first or the last part of each half.
#define ZIPPED_BYTE(n) (n / 16 * 16 + n % 16 / 2 + n % 2 * 32)
#define ZIPPED_SHORT(n) (n / 8 * 8 + n % 8 / 2 + n % 2 * 16)

INLINE u8x32 zip_first_bytes(u8x32 a, u8x32 b) {
    return SHUFFLE(a, b, LANES_32(ZIPPED_BYTE, 0));
}

INLINE u8x32 zip_last_bytes(u8x32 a, u8x32 b) {
    return SHUFFLE(a, b, LANES_32(8 + ZIPPED_BYTE, 0));
}

INLINE i16x16 zip_first_shorts(i16x16 a, i16x16 b) {
    return SHUFFLE(a, b, LANES_16(ZIPPED_SHORT, 0));
}

INLINE i16x16 zip_last_shorts(i16x16 a, i16x16 b) {
    return SHUFFLE(a, b, LANES_16(4 + ZIPPED_SHORT, 0));
}

// These widen bytes to 16 bits. `pack_bytes` of the two results has the bytes in their first order.
INLINE i16x16 widen_first(u8x32 bytes) {
    return (i16x16)zip_first_bytes(bytes, (u8x32)0);
}

INLINE i16x16 widen_last(u8x32 bytes) {
    return (i16x16)zip_last_bytes(bytes, (u8x32)0);
}

// Returns two 16-bit numbers as they lie in one 32-bit lane.
INLINE uint32_t pair_bits(int first, int second) {
    return (uint16_t)first | (uint32_t)(uint16_t)second << 16;
}

INLINE i16x16 repeat_pair(int first, int second) {
    return (i16x16)(u32x8)pair_bits(first, second);
}

// Multiplies the lanes, and adds each pair of neighbouring products.
INLINE i32x8 dot_pairs(i16x16 a, i16x16 b) {
#ifdef __AVX2__
    return (i32x8)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    i32x16 all = CONVERT(a, i32x16) * CONVERT(b, i32x16);
    return SHUFFLE(all, all, LANES_8(EVEN, 0)) + SHUFFLE(all, all, LANES_8(1 + EVEN, 0));
#endif
}

// Returns `a * b >> 16`.
INLINE i16x16 multiply_high(i16x16 a, i16x16 b) {
    return CONVERT(CONVERT(a, i32x16) * CONVERT(b, i32x16) >> 16, i16x16);
}

// Returns `a * b / 2**15`, rounded to the nearest.
INLINE i16x16 multiply_rounded(i16x16 a, i16x16 b) {
#ifdef __AVX2__
    return (i16x16)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
#else
    return CONVERT((CONVERT(a, i32x16) * CONVERT(b, i32x16) + (1 << 14)) >> 15, i16x16);
#endif
}

// Clips to 16 bits. Each half of the result has that half of `a`, and then that half of `b`.
INLINE i16x16 pack_shorts(i32x8 a, i32x8 b) {
#ifdef __AVX2__
    return (i16x16)_mm256_packs_epi32((__m256i)a, (__m256i)b);
#else
    i32x16 all = SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
    return CONVERT(LANE_MIN(LANE_MAX(all, (i32x16)INT16_MIN), (i32x16)INT16_MAX), i16x16);
#endif
}

// Clips to 0 to 255, in the same order.
INLINE u8x32 pack_bytes(i16x16 a, i16x16 b) {
#ifdef __AVX2__
    return (u8x32)_mm256_packus_epi16((__m256i)a, (__m256i)b);
#else
    i16x32 all = SHUFFLE(a, b, LANES_8(SAME, 0), LANES_8(SAME, 16), LANES_8(SAME, 8), LANES_8(SAME, 24));
    return CONVERT(LANE_MIN(LANE_MAX(all, (i16x32)0), (i16x32)255), u8x32);
#endif
}

// Widens 32 bytes to 32 bits. The lanes are out of order until `narrow_to_bytes` puts them back.
INLINE void widen_to_ints(u8x32 bytes, i32x8 ints[4]) {
    i16x16 first = widen_first(bytes), last = widen_last(bytes), zero = 0;
    ints[0] = (i32x8)zip_first_shorts(first, zero);
    ints[1] = (i32x8)zip_last_shorts(first, zero);
    ints[2] = (i32x8)zip_first_shorts(last, zero);
    ints[3] = (i32x8)zip_last_shorts(last, zero);
}

// Clips to 0 to 255.
INLINE u8x32 narrow_to_bytes(const i32x8 ints[4]) {
    return pack_bytes(pack_shorts(ints[0], ints[1]), pack_shorts(ints[2], ints[3]));
}

// The channels of 32 pixels.
typedef struct {
    u8x32 red, green, blue;
} Rgb;

typedef VECTOR(uint8_t, 96) u8x96;
#define THIRD(n) (3 * n)
#define INTERLEAVED(n) (n / 3 + n % 3 * 32)

// A pointer to this reads or writes exactly 96 bytes, at any alignment.
typedef u8x96 __attribute__((aligned(1), may_alias)) PackedRgb;

INLINE Rgb load_rgb(const uint8_t *pixels) {
    u8x96 all = *(const PackedRgb *)pixels;
    return (Rgb){SHUFFLE(all, all, LANES_32(THIRD, 0)), SHUFFLE(all, all, LANES_32(1 + THIRD, 0)),
                 SHUFFLE(all, all, LANES_32(2 + THIRD, 0))};
}

INLINE void store_rgb(uint8_t *pixels, Rgb rgb) {
    __auto_type red_green = SHUFFLE(rgb.red, rgb.green, LANES_32(SAME, 0), LANES_32(SAME, 32));
    __auto_type blue = SHUFFLE(rgb.blue, rgb.blue, LANES_32(SAME, 0), LANES_32(SAME, 32));
    *(PackedRgb *)pixels = SHUFFLE(red_green, blue, LANES_32(INTERLEAVED, 0), LANES_32(INTERLEAVED, 32),
                                   LANES_32(INTERLEAVED, 64));
}

// Writes eight pixels that have four bytes each as RGB. It also overwrites the four bytes that follow.
INLINE void store_without_fourth_bytes(uint8_t *to, u8x32 pixels) {
    u8x32 packed = SHUFFLE_HALVES(pixels, 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 15, 15, 15, 15);
    STORE(to, low_half(packed));
    STORE(to + 12, high_half(packed));
}
