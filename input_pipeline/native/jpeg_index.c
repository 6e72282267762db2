// Writes and reads a JPEG's index, whose format is in docs/reference/formats.md.
//
// A store's digest covers its indexes, so the bytes that are written for a JPEG must never change. That is
// why an index holds a short copy of the header, although decoding reads the JPEG's own.

#include "jpeg.h"
#include "vector.h"

enum {
    PIXELS_BETWEEN_MARKS = 24,  // This is a maximum, unless a single MCU is wider.
    PREFIX_BYTES = 10,
    BYTES_PER_CHANNEL = 6,
    MAX_HEADER_BYTES = INT16_MAX,
    DC_SIZES = 12,
    DC_LIMIT = 1024,
};

static Marks layout_of(const Jpeg *jpeg) {
    int64_t spacing = max(1, PIXELS_BETWEEN_MARKS / jpeg->mcu_width);
    return (Marks){.per_row = divide_up(jpeg->columns, spacing) + 1, .spacing = spacing};
}

static bool is_restart(const uint8_t *bytes) {
    return bytes[0] == 0xFF && (bytes[1] & 0xF8) == FIRST_RESTART;
}

// One byte of the scan, by its offsets in the file and in the unescaped stream.
typedef struct {
    int64_t in_file, in_stream;
} Cursor;

// Moves the cursor forward to a byte of the stream, by the rules of `unescape`.
static void move_cursor(Cursor *cursor, Bytes file, int64_t target) {
    while (true) {
        while (is_restart(file.data + cursor->in_file)) cursor->in_file += 2;
        if (cursor->in_stream == target) return;
        const uint8_t *start = file.data + cursor->in_file,
                      *escape = memchr(start, 0xFF, target - cursor->in_stream);
        int64_t plain = escape ? escape - start : target - cursor->in_stream;
        bool skips_escape = escape && !is_restart(escape);
        cursor->in_file += plain + 2 * skips_escape;
        cursor->in_stream += plain + skips_escape;
    }
}

// Steps through every code, and writes the marks. It refuses a scan that ends early or has a DC value out of
// range. If `is_strict`, it also refuses an invalid code, and a scan that does not end just at its next
// marker.
static Status scan_for_marks(const Jpeg *jpeg, bool is_strict, Mark *marks, Scratch scratch) {
    Bytes scan = {jpeg->file.data + jpeg->scan_start, max(jpeg->file.size - jpeg->scan_start - 1, 0)};
    uint8_t *stream = take(&scratch, scan.size + MAX_BYTES_PER_MCU);
    HuffmanDecoder *decoder;
    TRY(start_huffman_decoder(jpeg, &decoder, &scratch));
    int64_t clean, size = unescape(scan, stream, &clean), spacing = layout_of(jpeg).spacing, bit = 0;
    int64_t last_dc[MAX_CHANNELS] = {0}, first_dc[MAX_CHANNELS] = {0};
    bool has_invalid_code = false;
    Cursor cursor = {jpeg->scan_start, 0};
    memset(stream + size, 0, MAX_BYTES_PER_MCU);
    for (int64_t row = 0; row < jpeg->rows; row++) {
        if (jpeg->restart_rows && row % jpeg->restart_rows == 0) {  // It begins on a byte, with no DC values.
            bit = (bit + 7) & ~7;
            memset(last_dc, 0, sizeof(last_dc));
        }
        for (int64_t column = 0, next_marked = 0; column <= jpeg->columns; column++) {
            if (bit >= 8 * size) return REFUSED;
            for (int n = 0; n < MAX_CHANNELS; n++) {
                if (min(last_dc[n], first_dc[n]) < -DC_LIMIT || max(last_dc[n], first_dc[n]) >= DC_LIMIT)
                    return REFUSED;
            }
            if (column == next_marked) {
                move_cursor(&cursor, jpeg->file, bit >> 3);
                *marks++ = (Mark){(uint32_t)(8 * cursor.in_file + (bit & 7)),
                                  {(int16_t)last_dc[0], (int16_t)last_dc[1], (int16_t)last_dc[2]}};
                next_marked = min(column + spacing, jpeg->columns);
            }
            if (column < jpeg->columns)
                bit = skip_mcu(decoder, stream, bit, last_dc, first_dc, &has_invalid_code);
        }
    }
    return is_strict && (has_invalid_code || divide_up(bit, 8) != clean) ? REFUSED : DONE;
}

// Returns whether the marks start just after each restart marker. Fill bytes before one put them out of step.
static bool follows_restarts(const Jpeg *jpeg, Marks marks, int64_t rows) {
    for (int64_t row = jpeg->restart_rows, number = 0; row && row < rows;
         row += jpeg->restart_rows, number++) {
        uint32_t position = marks.marks[row * marks.per_row].position;
        int64_t at = position / 8;
        if (position % 8 || at < 2 || at > jpeg->file.size) return false;
        if (jpeg->file.data[at - 2] != 0xFF || jpeg->file.data[at - 1] != FIRST_RESTART + number % 8)
            return false;
    }
    return true;
}

Status find_marks(const Jpeg *jpeg, Bytes index, int64_t rows, Marks *marks, Scratch *scratch) {
    *marks = layout_of(jpeg);
    if (index.size) {
        if (index.size < PREFIX_BYTES) return REFUSED;
        int64_t marks_at =
            PREFIX_BYTES + BYTES_PER_CHANNEL * jpeg->channel_count + LOAD(uint16_t, index.data);
        if (index.size - marks_at != jpeg->rows * marks->per_row * (int64_t)sizeof(Mark)) return REFUSED;
        marks->marks = (const Mark *)(index.data + marks_at);
    } else {
        // Each block takes at least two bits, so a small file cannot claim a size that takes much memory.
        if (jpeg->rows * jpeg->columns * jpeg->blocks_per_mcu > 4 * jpeg->file.size) return REFUSED;
        // Such a JPEG may never have been checked, and damage often shows only at its end.
        rows = jpeg->rows;
        Mark *found = TAKE(scratch, Mark, rows * marks->per_row);
        TRY(scan_for_marks(jpeg, true, found, *scratch));
        marks->marks = found;
    }
    return follows_restarts(jpeg, *marks, rows) ? DONE : REFUSED;
}

// Appends to a buffer. `size` goes on counting after it has passed `capacity`.
typedef struct {
    uint8_t *data;
    int64_t size, capacity;
} Writer;

static void put(Writer *writer, const uint8_t *bytes, int64_t size) {
    if (writer->size + size <= writer->capacity) memcpy(writer->data + writer->size, bytes, size);
    writer->size += size;
}

static void put_segment(Writer *writer, int marker, Bytes body) {
    int64_t length = body.size + 2;
    put(writer, (uint8_t[]){0xFF, (uint8_t)marker, (uint8_t)(length >> 8), (uint8_t)length}, 4);
    put(writer, body.data, body.size);
}

// Writes a Huffman table. A DC table gets a code for each size that it lacks: the code of all ones is always
// free, so longer codes fit under it. Returns false if those would be too long.
static bool put_table(Writer *writer, HuffmanTable table) {
    uint8_t body[1 + MAX_CODE_LENGTH + 256 + DC_SIZES] = {(uint8_t)table.id}, *counts = body + 1;
    int64_t size = 1 + table.bytes.size, longest = MAX_CODE_LENGTH;
    memcpy(counts, table.bytes.data, table.bytes.size);
    while (longest && !counts[longest - 1]) longest--;
    for (int symbol = 0; table.id < 0x10 && symbol < DC_SIZES; symbol++) {
        if (memchr(counts + MAX_CODE_LENGTH, symbol, table.bytes.size - MAX_CODE_LENGTH)) continue;
        if (longest + 3 >= MAX_CODE_LENGTH) return false;
        counts[longest + 3]++;
        body[size++] = (uint8_t)symbol;
    }
    put_segment(writer, HUFFMAN_TABLES, (Bytes){body, size});
    return true;
}

// Writes the short header, and the numbers that come before it in the index.
static bool put_header(const Jpeg *jpeg, Writer *writer, int16_t *numbers) {
    enum { SEGMENT_BYTES = 5 };  // A marker, a length, and then a frame's precision or a table's id.
    int64_t size_at = 0, table_offsets[8];
    Segment segment = {0};
    put(writer, (uint8_t[]){0xFF, IMAGE_START}, 2);
    for (int64_t at = 2; segment.marker != SCAN && next_segment(jpeg->file, &at, &segment);) {
        int marker = segment.marker;
        bool is_frame = marker == BASELINE_FRAME || marker == EXTENDED_FRAME;
        if (is_frame) size_at = writer->size + SEGMENT_BYTES;
        if (is_frame || marker == QUANTIZATION_TABLES || marker == JFIF || marker == ADOBE) {
            put_segment(writer, marker, segment.body);
        }
    }
    for (int number = 0; number < jpeg->table_count; number++) {
        table_offsets[number] = writer->size + SEGMENT_BYTES;
        if (!put_table(writer, jpeg->tables[number])) return false;
    }
    put_segment(writer, SCAN, segment.body);
    *numbers++ = (int16_t)writer->size;
    *numbers++ = (int16_t)size_at;
    *numbers++ = (int16_t)jpeg->mcu_height;
    *numbers++ = (int16_t)jpeg->mcu_width;
    *numbers++ = (int16_t)jpeg->channel_count;
    for (const Channel *channel = jpeg->channels; channel < jpeg->channels + jpeg->channel_count; channel++) {
        *numbers++ = (int16_t)(channel->across * channel->down);
        *numbers++ = (int16_t)table_offsets[channel->tables[0]];
        *numbers++ = (int16_t)table_offsets[channel->tables[1]];
    }
    return writer->size <= writer->capacity;
}

typedef struct {
    Array file;
    Array index;  // Memory for the index.
    Array size;   // One int64, which gets the index's size, even if `index` is too small.
} IndexJob;

// Writes a JPEG's index. It refuses a JPEG that cannot have one.
EXPORT Status index_jpeg(const void *arguments, int64_t, Scratch scratch) {
    const IndexJob *job = arguments;
    Jpeg jpeg, copy;
    int16_t numbers[(PREFIX_BYTES + MAX_CHANNELS * BYTES_PER_CHANNEL) / 2];
    Writer header = {take(&scratch, MAX_HEADER_BYTES), 0, MAX_HEADER_BYTES};
    TRY(check_scratch(scratch));
    if (!parse_jpeg(bytes_of(job->file), &jpeg) || !put_header(&jpeg, &header, numbers)) return REFUSED;
    // Where fill bytes put the scan out of step, the marks depend on the DC codes that the header adds.
    if (!parse_jpeg((Bytes){header.data, header.size}, &copy)) return REFUSED;
    memcpy(jpeg.tables, copy.tables, sizeof(jpeg.tables));

    Writer index = {job->index.data, 0, bytes_of(job->index).size};
    put(&index, (const uint8_t *)numbers, PREFIX_BYTES + BYTES_PER_CHANNEL * jpeg.channel_count);
    put(&index, header.data, header.size);
    int64_t size = index.size + jpeg.rows * layout_of(&jpeg).per_row * (int64_t)sizeof(Mark);
    if (!has_shape(job->size, 1, 8)) return REFUSED;
    *(int64_t *)job->size.data = size;
    if (size > index.capacity) return REFUSED;
    return scan_for_marks(&jpeg, false, (Mark *)(index.data + index.size), scratch);
}
