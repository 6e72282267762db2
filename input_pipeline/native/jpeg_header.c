// Parses the segments that come before a JPEG's scan.

#include "jpeg.h"

static int64_t read_short(const uint8_t *bytes) {
    return bytes[0] << 8 | bytes[1];
}

static Bytes after(Bytes bytes, int64_t count) {
    return (Bytes){bytes.data + count, bytes.size - count};
}

static bool starts_with(Bytes bytes, const char *prefix, int64_t length) {
    return bytes.size >= length && !memcmp(bytes.data, prefix, length);
}

bool next_segment(Bytes file, int64_t *at, Segment *segment) {
    if (file.size - *at < 4) return false;
    const uint8_t *start = file.data + *at;
    int64_t length = read_short(start + 2);
    if (start[0] != 0xFF || start[1] == 0xFF || length < 2 || length > file.size - *at - 2) return false;
    *segment = (Segment){start[1], {start + 4, length - 2}};
    *at += 2 + length;
    return true;
}

// Three markers among the start-of-frame ones have other meanings.
static bool is_frame(int marker) {
    return marker >> 4 == 0xC && marker != HUFFMAN_TABLES && marker != 0xC8 && marker != 0xCC;
}

static int find_table(const Jpeg *jpeg, int id) {
    int number = 0;
    while (number < jpeg->table_count && jpeg->tables[number].id != id) number++;
    return number;
}

static bool read_huffman_tables(Bytes body, Jpeg *jpeg) {
    while (body.size) {
        int64_t size = MAX_CODE_LENGTH;
        if (body.size <= size || (body.data[0] & ~0x13)) return false;
        for (int length = 1; length <= MAX_CODE_LENGTH; length++) size += body.data[length];
        if (body.size <= size || size > MAX_CODE_LENGTH + 256) return false;
        int number = find_table(jpeg, body.data[0]);
        jpeg->tables[number] = (HuffmanTable){body.data[0], {body.data + 1, size}};
        jpeg->table_count += number == jpeg->table_count;
        body = after(body, 1 + size);
    }
    return true;
}

static bool read_quantization_tables(Bytes body, const uint8_t *tables[4]) {
    while (body.size) {
        int64_t size = 1 + BLOCK_LENGTH * (body.data[0] >> 4 ? 2 : 1);
        if (body.size < size || (body.data[0] & 15) > 3) return false;
        tables[body.data[0] & 15] = body.data;
        body = after(body, size);
    }
    return true;
}

// A frame has the precision, height, width and channel count, and each channel's id, sampling and
// quantization. A scan has the channel count, and each channel's id and Huffman tables.
static bool read_channels(Bytes frame, Bytes scan, const uint8_t *quantization[4], Jpeg *jpeg) {
    int count = frame.size >= 6 ? frame.data[5] : 0;
    if ((count != 1 && count != 3) || frame.size != 6 + 3 * count || frame.data[0] != 8) return false;
    if (scan.size != 4 + 2 * count || scan.data[0] != count) return false;
    jpeg->height = read_short(frame.data + 1);
    jpeg->width = read_short(frame.data + 3);
    jpeg->channel_count = count;
    for (int number = 0; number < count; number++) {
        const uint8_t *in_frame = frame.data + 6 + 3 * number, *in_scan = scan.data + 1 + 2 * number;
        int across = in_frame[1] >> 4, down = in_frame[1] & 15;
        if (in_scan[0] != in_frame[0] || min(across, down) < 1 || max(across, down) > 4) return false;
        if (in_frame[2] > 3 || !quantization[in_frame[2]] || in_scan[1] >> 4 > 3) return false;
        if (count == 1) across = down = 1;  // A single channel's blocks are never grouped.
        int dc = find_table(jpeg, in_scan[1] >> 4), ac = find_table(jpeg, 0x10 | (in_scan[1] & 15));
        if (max(dc, ac) == jpeg->table_count) return false;
        jpeg->channels[number] = (Channel){across, down, quantization[in_frame[2]], {dc, ac}};
        jpeg->blocks_per_mcu += across * down;
        jpeg->mcu_height = max(jpeg->mcu_height, 8 * down);
        jpeg->mcu_width = max(jpeg->mcu_width, 8 * across);
    }
    jpeg->rows = divide_up(jpeg->height, jpeg->mcu_height);
    jpeg->columns = divide_up(jpeg->width, jpeg->mcu_width);
    return jpeg->height && jpeg->width && jpeg->blocks_per_mcu <= MAX_BLOCKS_PER_MCU;
}

bool parse_jpeg(Bytes file, Jpeg *jpeg) {
    *jpeg = (Jpeg){.file = file, .scan_start = 2};
    // A mark counts bits in 32 bits.
    if (!starts_with(file, "\xFF\xD8", 2) || file.size > UINT32_MAX / 8) return false;
    const uint8_t *quantization[4] = {0};
    Segment segment;
    Bytes frame = {0};
    int64_t restart_interval = 0;
    int adobe_transform = -1;
    bool is_jfif = false;
    do {
        if (!next_segment(file, &jpeg->scan_start, &segment)) return false;
        Bytes body = segment.body;
        if (is_frame(segment.marker)) {
            if (frame.data || segment.marker > EXTENDED_FRAME) return false;
            frame = body;
        } else if (segment.marker == HUFFMAN_TABLES) {
            if (!read_huffman_tables(body, jpeg)) return false;
        } else if (segment.marker == QUANTIZATION_TABLES) {
            if (!read_quantization_tables(body, quantization)) return false;
        } else if (segment.marker == RESTART_INTERVAL) {
            if (body.size != 2) return false;
            restart_interval = read_short(body.data);
        } else if (segment.marker == JFIF && body.size >= 14 && starts_with(body, "JFIF", 5)) {
            is_jfif = true;
        } else if (segment.marker == ADOBE && body.size >= 12 && starts_with(body, "Adobe", 5)) {
            adobe_transform = body.data[11];
        }
    } while (segment.marker != SCAN);
    if (!read_channels(frame, segment.body, quantization, jpeg) || restart_interval % jpeg->columns)
        return false;
    jpeg->restart_rows = restart_interval / jpeg->columns;
    if (jpeg->channel_count == 3 && !is_jfif) {  // This is libjpeg's rule.
        bool is_named_rgb = frame.data[6] == 'R' && frame.data[9] == 'G' && frame.data[12] == 'B';
        jpeg->is_rgb = adobe_transform < 0 ? is_named_rgb : adobe_transform == 0;
    }
    return true;
}

typedef struct {
    Array file;
    Array frame;  // Two bytes, which get the frame's marker and its precision in bits.
} FindFrameJob;

// Finds how any JPEG is coded. It refuses one whose header is damaged.
EXPORT Status find_jpeg_frame(const void *arguments, int64_t, Scratch) {
    const FindFrameJob *job = arguments;
    Segment segment = {0};
    if (!has_shape(job->frame, 2, 1)) return REFUSED;
    for (int64_t at = 2; segment.marker != SCAN && next_segment(bytes_of(job->file), &at, &segment);) {
        if (!is_frame(segment.marker) || !segment.body.size) continue;
        memcpy(job->frame.data, (uint8_t[]){(uint8_t)segment.marker, segment.body.data[0]}, 2);
        return DONE;
    }
    return REFUSED;
}
