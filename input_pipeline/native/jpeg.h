// A decoder for parts of baseline JPEGs, which gives the same pixels as libjpeg-turbo.
//
// A JPEG's scan is a series of MCUs: rectangles that hold whole 8 x 8 blocks of every channel. A block is one
// DC coefficient and then up to 63 AC coefficients. Each is a Huffman code for a symbol, followed by a value.
// The symbol's low four bits are the value's size in bits. In an AC symbol, the high four bits count the
// zeros before the value; 0xF0 means 16 zeros, and any other symbol of size 0 ends the block. A DC value is
// the change from the channel's previous block, so decoding can start only at a mark, where those previous
// values are known.
//
// Anything unusual or damaged is REFUSED, and Python then gives the file to a library.

#pragma once

#include "image.h"

enum { MAX_CHANNELS = 3, MAX_BLOCKS_PER_MCU = 10, BLOCK_LENGTH = 64, MAX_CODE_LENGTH = 16 };

// jpeg_header.c

// The bytes that follow 0xFF in a marker.
enum {
    BASELINE_FRAME = 0xC0,
    EXTENDED_FRAME = 0xC1,
    HUFFMAN_TABLES = 0xC4,
    FIRST_RESTART = 0xD0,
    IMAGE_START = 0xD8,
    SCAN = 0xDA,
    QUANTIZATION_TABLES = 0xDB,
    RESTART_INTERVAL = 0xDD,
    JFIF = 0xE0,
    ADOBE = 0xEE,
};

typedef struct {
    int marker;
    Bytes body;
} Segment;

// Reads the segment at the offset `*at`, and moves that past it. Returns false if there is no whole one.
bool next_segment(Bytes file, int64_t *at, Segment *segment);

// A Huffman table is 16 counts of the codes of each length, and then the symbols in the order of their codes.
typedef struct {
    int id;
    Bytes bytes;
} HuffmanTable;

typedef struct {
    int across, down;             // Its blocks in an MCU.
    const uint8_t *quantization;  // The table's precision and id, and then its values.
    int tables[2];                // Which of `Jpeg.tables` are its DC and AC tables.
} Channel;

// A JPEG that has 8 bits, one or three channels, and a single sequential scan with no restart in mid-row.
typedef struct {
    Bytes file;
    int64_t height, width;
    int64_t mcu_height, mcu_width;  // These are in pixels.
    int64_t rows, columns;          // These count MCUs.
    int64_t restart_rows;           // There is a restart marker after this many rows, unless it is 0.
    int64_t scan_start;
    int channel_count, table_count, blocks_per_mcu;
    Channel channels[MAX_CHANNELS];
    HuffmanTable tables[8];  // They are in the order in which their ids first appear.
    bool is_rgb;             // Three channels are otherwise YCbCr.
} Jpeg;

bool parse_jpeg(Bytes file, Jpeg *jpeg);

// jpeg_index.c

// A place between two MCUs, as the index stores it.
typedef struct __attribute__((packed, may_alias)) {
    uint32_t position;  // This counts bits from the start of the file.
    int16_t last_dc[MAX_CHANNELS];
} Mark;

// Each row of MCUs has a mark at its start, one every `spacing` MCUs, and one at its end.
typedef struct {
    const Mark *marks;
    int64_t per_row, spacing;
} Marks;

// Finds the marks of the first `rows` rows of MCUs. They come from the index, or if that is empty from the
// scan.
Status find_marks(const Jpeg *jpeg, Bytes index, int64_t rows, Marks *marks, Scratch *scratch);

// jpeg_huffman.c

// Copies scan data without its restart markers, or the byte that follows any other 0xFF. It writes at most
// `data.size` bytes, may read one byte past `data`, and returns how many it wrote. `*clean` gets how many of
// those came before any other marker.
int64_t unescape(Bytes data, uint8_t *stream, int64_t *clean);

// A run is some consecutive MCUs between two marks. Several are decoded at once, each in a lane of its own.
enum { LANES = 3, MAX_BLOCKS_PER_RUN = 48 };

typedef struct HuffmanDecoder HuffmanDecoder;

Status start_huffman_decoder(const Jpeg *jpeg, HuffmanDecoder **decoder, Scratch *scratch);

// Returns where the MCU that starts at `bit` ends, and adds to each channel's DC value. `first_dc` gets the
// value of each channel's first block. Bits that are no code set `is_invalid`. It reads at most
// MAX_BYTES_PER_MCU bytes.
enum { MAX_BYTES_PER_MCU = 4096 };
int64_t skip_mcu(const HuffmanDecoder *decoder, const uint8_t *stream, int64_t bit, int64_t *last_dc,
                 int64_t *first_dc, bool *is_invalid);

// Prepares the lanes for runs of up to `mcus` MCUs.
void start_lanes(HuffmanDecoder *decoder, int64_t mcus);

// Gives a free lane a run. Returns false if the marks do not fit the file.
bool start_run(HuffmanDecoder *decoder, int lane, const Mark *start, const Mark *stop, int64_t mcus);

// Decodes in every lane until one reaches the end of its run, and returns that lane.
int decode_until_one_ends(HuffmanDecoder *decoder);

// Decodes the rest of a lane's run, and frees the lane. Returns the run's blocks, which the caller must set
// to zero again, or NULL if the data disagrees with the marks.
int16_t *finish_run(HuffmanDecoder *decoder, int lane);

// jpeg_pixels.c

// Returns where a block holds the coefficient that comes `n`th in the scan.
int coefficient_place(int n);

// One channel's samples, for a few rows of MCUs. Each row takes the place of the one RING_ROWS before it.
enum { RING_ROWS = 8 };
typedef struct {
    int16_t quantization[BLOCK_LENGTH];  // These are in the places of their coefficients.
    int64_t block_side;                  // A block becomes a square of this many samples a side.
    int64_t stretch_down, stretch_across;
    bool is_smoothed;       // Whether stretching interpolates, instead of repeating samples.
    int64_t height, width;  // These count samples in the whole image.
    int64_t left;           // The first column of samples that `ring` holds.
    uint8_t *ring;
    int64_t ring_height, stride;
    uint8_t *stretched;  // One row at the size of the image.
} Plane;

// Turns blocks into the RGB pixels of an image that is `factor` times smaller than the JPEG.
typedef struct {
    const Jpeg *jpeg;
    Plane planes[MAX_CHANNELS];
    int16_t *column_sums;
} Renderer;

// Prepares for the columns of MCUs from `left` up to `right`.
Status start_renderer(const Jpeg *jpeg, int64_t factor, int64_t left, int64_t right, Renderer *renderer,
                      Scratch *scratch);

// Transforms the blocks of `count` MCUs into the planes, and sets the blocks to zero.
void transform_mcus(const Renderer *renderer, int16_t *blocks, int64_t row, int64_t column, int64_t count);

// Writes the pixels of row `y` from `left` up to `right`, and up to 96 bytes more. It needs the MCUs within
// one pixel of those.
void render_row(const Renderer *renderer, int64_t y, int64_t left, int64_t right, uint8_t *out);

// jpeg_region.c

// Decodes the pixels inside some boxes, at 1, 2, 4 or 8 times smaller than the JPEG. The boxes count pixels
// of that size. `out` gets memory for the box `area`, which must hold them all, and is uninitialized
// elsewhere.
Status decode_boxes(const Jpeg *jpeg, Bytes index, int64_t factor, const Box *boxes, int64_t box_count,
                    Box area, Image *out, Scratch *scratch);
