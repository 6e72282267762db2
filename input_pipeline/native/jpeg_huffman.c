// Decodes a JPEG's Huffman codes into blocks of coefficients.
//
// Each code can be found only once the one before it is known, so a plain decoder leaves most of a core idle.
// This one takes turns among several runs, whose steps the processor overlaps. A step has no branch that
// depends on the data, not even at the end of a block: the coefficient's number alone says which table is
// next.

#include "jpeg.h"
#include "vector.h"

enum {
    LOOKUP_BITS = 11,
    STEPS_PER_LOAD = 3,
    MAX_SHORT_LENGTH = 57 / STEPS_PER_LOAD,  // A longer step is left out of the lookup table.
    RUN_LENGTH = MAX_BLOCKS_PER_RUN * BLOCK_LENGTH,
    // A coefficient takes at most 31 bits, so no lane can read past this, whatever its data.
    STREAM_BYTES = 4 * RUN_LENGTH + CACHE_LINE,
    END_TABLE = 0,  // It has no codes, and so stops a lane at the end of its run.
    TABLES = 1 + 2 * MAX_CHANNELS,
};

// What to do for one coefficient.
typedef struct {
    uint8_t length;   // The bits of the code and the value together, or 0 if the lookup table is too short.
    uint8_t advance;  // This counts it and the zeros before it. It is 64 at the end of a block.
    uint16_t bias;    // Adding this to those bits removes the code, and gives the value its sign.
} Step;

// A whole Huffman table, for the codes that are too long to look up.
typedef struct {
    int32_t limits[MAX_CODE_LENGTH];   // For each length, the 16 bits that are just above its codes.
    int32_t offsets[MAX_CODE_LENGTH];  // Adding this to a code gives its symbol's number.
    const uint8_t *symbols;
    bool is_ac;
} LongCodes;

// What follows once so many coefficients of a run are done.
typedef struct {
    uint16_t place;      // Where the last of them goes in a lane's `coefficients`.
    uint16_t table;      // Where the next one's lookup table starts in `steps`.
    uint32_t block_end;  // How many will be done at the end of the next one's block.
} Slot;

// A run ends at the same number in every lane, so a shorter one starts later.
typedef struct {
    uint64_t bit, number;  // The next bit of its stream, and how many coefficients are done.
    uint64_t first_number, stop_bit;
    const Mark *start, *stop;
    bool has_invalid_code;
} Lane;

// All the arrays lie at fixed offsets, so that the inner loop needs just one register for their addresses.
struct HuffmanDecoder {
    int16_t coefficients[LANES][RUN_LENGTH];
    Slot slots[RUN_LENGTH + 1];
    Step steps[TABLES << LOOKUP_BITS];
    uint8_t streams[LANES][STREAM_BYTES];
    Lane lanes[LANES];
    LongCodes long_codes[TABLES];
    const Jpeg *jpeg;
    uint64_t end;  // The number at which every run ends.
    struct {
        int channel, tables[2];
    } blocks[MAX_BLOCKS_PER_MCU];
};

int64_t unescape(Bytes data, uint8_t *stream, int64_t *clean) {
    int64_t count = 0;
    *clean = INT64_MAX;
    for (const uint8_t *next = data.data, *end = next + data.size; next < end;) {
        const uint8_t *escape = memchr(next, 0xFF, end - next);
        int64_t length = (escape ? escape + 1 : end) - next;
        memcpy(stream + count, next, length);
        count += length;
        if (!escape) break;
        if ((escape[1] & 0xF8) == FIRST_RESTART) {
            count--;
        } else if (escape[1]) {
            *clean = min(*clean, count - 1);
        }
        next = escape + 2;
    }
    *clean = min(*clean, count);
    return count;
}

// `is_positive` is the first bit of the value. A negative value is stored plus `2**size - 1`.
static Step step_for(int code, int code_length, int symbol, bool is_ac, bool is_positive) {
    int size = symbol & 15, zeros = is_ac ? symbol >> 4 : 0;
    if (is_ac && !size && zeros != 15) zeros = BLOCK_LENGTH - 1;
    uint32_t bias = -((uint32_t)code << size) - (is_positive ? 0 : (1u << size) - 1);
    return (Step){(uint8_t)(code_length + size), (uint8_t)(zeros + 1), (uint16_t)bias};
}

static void fill_steps(Step *steps, int64_t count, Step step) {
    for (int64_t n = 0; n < count; n++) STORE(steps + n, LOAD(uint32_t, &step));
}

// Fills a lookup table, in which each entry covers a code and the first bit of its value. Returns false for a
// table that libjpeg would refuse.
static bool build_table(HuffmanTable table, Step *steps, LongCodes *codes) {
    const uint8_t *counts = table.bytes.data;
    int code = 0, symbol = 0, filled = 0;
    *codes = (LongCodes){.symbols = counts + MAX_CODE_LENGTH, .is_ac = table.id >= 0x10};
    for (int length = 1; length <= MAX_CODE_LENGTH; length++, code *= 2) {
        if (code + counts[length - 1] >= 1 << length) return false;
        codes->offsets[length - 1] = symbol - code;
        for (int n = 0; n < counts[length - 1]; n++, code++, symbol++) {
            if (!codes->is_ac && codes->symbols[symbol] > 15) return false;
            for (int is_positive = 0; length < LOOKUP_BITS && is_positive < 2; is_positive++) {
                int entries = 1 << (LOOKUP_BITS - 1 - length);
                Step step = step_for(code, length, codes->symbols[symbol], codes->is_ac, is_positive);
                fill_steps(steps + filled, entries, step.length <= MAX_SHORT_LENGTH ? step : (Step){0});
                filled += entries;
            }
        }
        codes->limits[length - 1] = code << (MAX_CODE_LENGTH - length);
    }
    fill_steps(steps + filled, (1 << LOOKUP_BITS) - filled, (Step){0});
    return true;
}

Status start_huffman_decoder(const Jpeg *jpeg, HuffmanDecoder **started, Scratch *scratch) {
    HuffmanDecoder *decoder = *started = TAKE(scratch, HuffmanDecoder, 1);
    TRY(check_scratch(*scratch));
    decoder->jpeg = jpeg;
    int built[8] = {0}, last_built = END_TABLE, block = 0;
    for (int number = 0; number < jpeg->channel_count; number++) {
        const Channel *channel = &jpeg->channels[number];
        for (int is_ac = 0; is_ac < 2; is_ac++) {
            int table = channel->tables[is_ac];
            if (built[table]) continue;
            built[table] = ++last_built;
            Step *steps = decoder->steps + (last_built << LOOKUP_BITS);
            if (!build_table(jpeg->tables[table], steps, &decoder->long_codes[last_built])) return REFUSED;
        }
        for (int n = 0; n < channel->across * channel->down; n++, block++) {
            decoder->blocks[block].channel = number;
            decoder->blocks[block].tables[0] = built[channel->tables[0]];
            decoder->blocks[block].tables[1] = built[channel->tables[1]];
        }
    }
    return DONE;
}

// Returns a word whose top 57 or more bits are those that start at `bit`.
INLINE uint64_t bits_at(const uint8_t *stream, uint64_t bit) {
    return __builtin_bswap64(LOAD(uint64_t, stream + (bit >> 3))) << (bit & 7);
}

INLINE int16_t value_of(Step step, uint64_t bits) {
    return (int16_t)((bits >> (-step.length & 63)) + step.bias);
}

// Finds the step for a code of any length. Bits that are no code count as 16 bits that end the block.
static Step long_step(const LongCodes *codes, uint64_t bits, bool *is_invalid) {
    int32_t first_bits = (int32_t)(bits >> (64 - MAX_CODE_LENGTH));
    int length = 1;
    for (int n = 0; n < MAX_CODE_LENGTH; n++) length += first_bits >= codes->limits[n];
    if (length > MAX_CODE_LENGTH) {
        *is_invalid = true;
        return step_for(first_bits, MAX_CODE_LENGTH, 0, codes->is_ac, false);
    }
    int code = first_bits >> (MAX_CODE_LENGTH - length);
    return step_for(code, length, codes->symbols[code + codes->offsets[length - 1]], codes->is_ac,
                    bits << length >> 63);
}

INLINE Step any_step(const HuffmanDecoder *decoder, int table, uint64_t bits, bool *is_invalid) {
    Step step = decoder->steps[((uint64_t)table << LOOKUP_BITS) + (bits >> (64 - LOOKUP_BITS))];
    return __builtin_expect(step.length, 1) ? step : long_step(&decoder->long_codes[table], bits, is_invalid);
}

int64_t skip_mcu(const HuffmanDecoder *decoder, const uint8_t *stream, int64_t bit, int64_t *last_dc,
                 int64_t *first_dc, bool *is_invalid) {
    for (int block = 0; block < decoder->jpeg->blocks_per_mcu; block++) {
        int channel = decoder->blocks[block].channel, ac_table = decoder->blocks[block].tables[1];
        uint64_t bits = bits_at(stream, bit);
        Step step = any_step(decoder, decoder->blocks[block].tables[0], bits, is_invalid);
        last_dc[channel] += value_of(step, bits);
        if (!block || decoder->blocks[block - 1].channel != channel) first_dc[channel] = last_dc[channel];
        const Step *steps = decoder->steps + (ac_table << LOOKUP_BITS);
        for (int64_t number = 1; number < BLOCK_LENGTH; number += step.advance) {
            // The next code is looked up in the bits already loaded, so it need not wait for the next load.
            bit += step.length;
            step = steps[bits << step.length >> (64 - LOOKUP_BITS)];
            bits = bits_at(stream, bit);
            if (!step.length) step = long_step(&decoder->long_codes[ac_table], bits, is_invalid);
        }
        bit += step.length;
    }
    return bit;
}

void start_lanes(HuffmanDecoder *decoder, int64_t mcus) {
    int blocks_per_mcu = decoder->jpeg->blocks_per_mcu;
    uint16_t places[BLOCK_LENGTH];
    for (int n = 0; n < BLOCK_LENGTH; n++) places[n] = (uint16_t)coefficient_place(n);
    decoder->end = mcus * blocks_per_mcu * BLOCK_LENGTH;
    for (uint64_t first = 0, block = 0; first < decoder->end; first += BLOCK_LENGTH, block++) {
        const int *tables = decoder->blocks[block % blocks_per_mcu].tables;
        for (int n = 0; n < BLOCK_LENGTH; n++) {
            decoder->slots[first + n].table = (uint16_t)(tables[n > 0] << LOOKUP_BITS);
            decoder->slots[first + n].block_end = (uint32_t)first + BLOCK_LENGTH;
            decoder->slots[first + n + 1].place = (uint16_t)(first + places[n]);
        }
    }
    decoder->slots[decoder->end].table = END_TABLE << LOOKUP_BITS;
    fill_steps(decoder->steps + (END_TABLE << LOOKUP_BITS), 1 << LOOKUP_BITS, (Step){0});
    for (int lane = 0; lane < LANES; lane++)
        memset(decoder->coefficients[lane], 0, decoder->end * sizeof(int16_t));
}

bool start_run(HuffmanDecoder *decoder, int lane, const Mark *start, const Mark *stop, int64_t mcus) {
    const Jpeg *jpeg = decoder->jpeg;
    int64_t first_byte = start->position / 8, last_byte = stop->position / 8, clean;
    if (first_byte < jpeg->scan_start || last_byte < first_byte || last_byte + 1 >= jpeg->file.size)
        return false;
    Bytes data = {jpeg->file.data + first_byte, last_byte + 1 - first_byte};
    if (data.size > STREAM_BYTES) return false;
    int64_t size = unescape(data, decoder->streams[lane], &clean);
    uint64_t first_number = decoder->end - mcus * jpeg->blocks_per_mcu * BLOCK_LENGTH;
    decoder->lanes[lane] = (Lane){.bit = start->position % 8,
                                  .number = first_number,
                                  .first_number = first_number,
                                  .stop_bit = 8 * (size - 1) + stop->position % 8,
                                  .start = start,
                                  .stop = stop};
    return size > 0;
}

// Stores a coefficient, and counts it. As in libjpeg, one that lies beyond its block goes in the last place.
INLINE void store_coefficient(HuffmanDecoder *decoder, int lane, uint64_t advance, int16_t value,
                              uint64_t *number) {
    *number = LANE_MIN(*number + advance, (uint64_t)decoder->slots[*number].block_end);
    decoder->coefficients[lane][decoder->slots[*number].place] = value;
}

// Takes one step, and shifts it out of `bits`. Returns false at a long code, or at the end of the run.
INLINE bool take_short_step(HuffmanDecoder *decoder, int lane, uint64_t *bits, uint64_t *number) {
    uint64_t entry = decoder->slots[*number].table + (*bits >> (64 - LOOKUP_BITS));
    uint64_t length = decoder->steps[entry].length;
    __asm__("" : "+r"(entry), "+r"(length));  // Without this, the compiler spends more instructions on them.
    if (__builtin_expect(!length, 0)) return false;
    int16_t value = (int16_t)((*bits >> (-length & 63)) + decoder->steps[entry].bias);
    *bits <<= length;
    store_coefficient(decoder, lane, decoder->steps[entry].advance, value, number);
    return true;
}

// Takes turns among `count` lanes, until one cannot take a short step. Returns that lane.
INLINE int take_turns(HuffmanDecoder *decoder, int first, int count) {
    // A word's lowest bit is set when it is loaded. How far that has moved says how many bits have been used.
    uint64_t words[LANES], numbers[LANES];
    Lane *lanes = decoder->lanes + first;
    int stopped = 0;
#pragma unroll
    for (int n = 0; n < count; n++) {
        words[n] = 1;
        numbers[n] = lanes[n].number;
    }
    while (true) {
#pragma unroll
        for (int n = 0; n < count; n++) {
            lanes[n].bit += __builtin_ctzll(words[n]);
            words[n] = bits_at(decoder->streams[first + n], lanes[n].bit) | 1;
        }
#pragma unroll
        for (int turn = 0; turn < STEPS_PER_LOAD * count; turn++) {
            stopped = turn % count;
            if (!take_short_step(decoder, first + stopped, &words[stopped], &numbers[stopped])) goto save;
        }
    }
save:
#pragma unroll
    for (int n = 0; n < count; n++) {
        lanes[n].bit += __builtin_ctzll(words[n]);
        lanes[n].number = numbers[n];
    }
    return first + stopped;
}

// This is a function of its own, so that the lanes' state fits in registers.
__attribute__((noinline)) static int take_short_steps(HuffmanDecoder *decoder) {
    return take_turns(decoder, 0, LANES);
}

// Takes the step at which a lane has stopped. Returns false if its run has ended.
static bool take_long_step(HuffmanDecoder *decoder, int lane) {
    Lane *state = &decoder->lanes[lane];
    if (state->number == decoder->end) return false;
    uint64_t bits = bits_at(decoder->streams[lane], state->bit);
    const LongCodes *codes = &decoder->long_codes[decoder->slots[state->number].table >> LOOKUP_BITS];
    Step step = long_step(codes, bits, &state->has_invalid_code);
    store_coefficient(decoder, lane, step.advance, value_of(step, bits), &state->number);
    state->bit += step.length;
    return true;
}

int decode_until_one_ends(HuffmanDecoder *decoder) {
    while (true) {
        int lane = take_short_steps(decoder);
        if (!take_long_step(decoder, lane)) return lane;
    }
}

int16_t *finish_run(HuffmanDecoder *decoder, int lane) {
    Lane *state = &decoder->lanes[lane];
    while (take_long_step(decoder, take_turns(decoder, lane, 1))) {
    }

    int16_t *first = decoder->coefficients[lane] + state->first_number,
            *end = decoder->coefficients[lane] + decoder->end;
    int64_t mcu_length = decoder->jpeg->blocks_per_mcu * BLOCK_LENGTH;
    bool agrees = !state->has_invalid_code && state->bit == state->stop_bit;
    for (int number = 0, offset = 0; number < decoder->jpeg->channel_count; number++) {
        const Channel *channel = &decoder->jpeg->channels[number];
        int length = channel->across * channel->down * BLOCK_LENGTH, dc = state->start->last_dc[number];
        for (int16_t *mcu = first; mcu < end; mcu += mcu_length) {
#pragma clang loop vectorize(disable) unroll(disable)
            for (int at = offset; at < offset + length; at += BLOCK_LENGTH)
                mcu[at] = (int16_t)(dc += mcu[at]);
        }
        agrees &= dc == state->stop->last_dc[number];
        offset += length;
    }
    return agrees ? first : NULL;
}
