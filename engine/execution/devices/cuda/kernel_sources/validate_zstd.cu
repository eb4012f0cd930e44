// The validator of Zstandard frames (RFC 8878) that have no dictionary and no checksum.

__device__ u32 find_highest_bit(u32 value) { return 31 - __clz(value); }

// A range of bytes that is consumed from its start.
struct ByteReader {
    const u8* data;
    u32 size;
    bool is_truncated = false;

    __device__ ByteReader(const u8* data, u32 size) : data(data), size(size) {}

    // Returns the next `count` bytes. If there are fewer, returns those and sets `is_truncated`.
    __device__ ByteReader take_bytes(u32 count) {
        is_truncated |= count > size;
        const ByteReader taken(data, count > size ? size : count);
        data += taken.size;
        size -= taken.size;
        return taken;
    }

    __device__ u64 read_integer(u32 byte_count) {
        const ByteReader taken = take_bytes(byte_count);
        return read_window(taken.data, taken.size, 0);
    }
};

// Reads up to 31 bits at a time, from the end marker of a stream toward its start. A valid stream ends at position 0.
struct BackwardBitReader {
    ByteReader bytes;
    int position, window_start;
    u64 window = 0;

    __device__ BackwardBitReader(ByteReader bytes) : bytes(bytes) {
        const u32 last_byte = bytes.size ? bytes.data[bytes.size - 1] : 0;
        position = window_start = last_byte ? (int)(8 * (bytes.size - 1) + find_highest_bit(last_byte)) : -1;
    }

    __device__ u32 peek_bits(int count) {
        if (position - count < window_start) {
            window_start = (position & ~7) - 56;
            window = read_window(bytes.data, bytes.size, window_start / 8);
        }
        return (u32)(window >> (position - count - window_start)) & ((1u << count) - 1);
    }

    __device__ u32 read_bits(int count) {
        const u32 value = peek_bits(count);
        position -= count;
        return value;
    }
};

struct FseState {
    u8 symbol, bit_count;
    u16 baseline;

    __device__ u32 read_next_index(BackwardBitReader& reader) const { return baseline + reader.read_bits(bit_count); }
};

// The decoding table of a finite state entropy code with up to 53 symbols and 2^MaxLog states.
template <int MaxLog>
struct FseTable {
    int accuracy_log;  // -1 until a table is defined
    FseState states[1 << MaxLog];
    short probabilities[53];

    // Builds `states` from the first `symbol_count` of `probabilities`, which it overwrites.
    __device__ void build_states(u32 symbol_count) {
        const u32 size = 1 << accuracy_log, step = size / 2 + size / 8 + 3;
        u32 spread_size = size, index = 0;
        for (u32 symbol = 0; symbol < symbol_count; ++symbol)
            if (probabilities[symbol] < 0) states[--spread_size].symbol = symbol;
        for (u32 symbol = 0; symbol < symbol_count; ++symbol) {
            for (int count = 0; count < probabilities[symbol]; ++count) {
                states[index].symbol = symbol;
                do index = (index + step) & (size - 1);
                while (index >= spread_size);
            }
            if (probabilities[symbol] < 0) probabilities[symbol] = 1;
        }
        for (index = 0; index < size; ++index) {
            const u32 number = probabilities[states[index].symbol]++;
            states[index].bit_count = accuracy_log - find_highest_bit(number);
            states[index].baseline = (number << states[index].bit_count) - size;
        }
    }

    // Consumes a table description of up to `symbol_limit` symbols from `bytes`. Returns false if it is invalid.
    __device__ bool read_description(ByteReader& bytes, u32 symbol_limit) {
        ForwardBitReader reader(bytes.data, bytes.size);
        accuracy_log = 5 + reader.read_bits(4);
        if (accuracy_log > MaxLog) return false;
        u32 symbol_count = 0;
        for (u32 remaining = 1 << accuracy_log; remaining;) {
            if (symbol_count == symbol_limit) return false;
            const u32 bit_count = find_highest_bit(remaining + 1), short_count = (2 << bit_count) - remaining - 2;
            u32 value = reader.read_bits(bit_count);
            if (value >= short_count && reader.read_bits(1)) value += (1 << bit_count) - short_count;
            probabilities[symbol_count++] = (int)value - 1;
            remaining -= value ? value - 1 : 1;
            for (u32 zero_count = 3; value == 1 && zero_count == 3;) {
                zero_count = reader.read_bits(2);
                if (symbol_count + zero_count > symbol_limit) return false;
                for (u32 index = 0; index < zero_count; ++index) probabilities[symbol_count++] = 0;
            }
        }
        build_states(symbol_count);
        bytes.take_bytes(reader.count_consumed_bytes());
        return !bytes.is_truncated;
    }

    // Defines the table for a block by its compression `mode`: predefined, RLE, described in `bytes`, or repeated.
    __device__ bool select_table(u32 mode, ByteReader& bytes, u32 symbol_limit, const i8* defaults, u32 default_count) {
        if (mode == 0) {
            accuracy_log = default_count < 32 ? 5 : 6;
            for (u32 symbol = 0; symbol < default_count; ++symbol) probabilities[symbol] = defaults[symbol];
            build_states(default_count);
        } else if (mode == 1) {
            accuracy_log = 0;
            states[0] = FseState{(u8)bytes.read_integer(1), 0, 0};
            return states[0].symbol < symbol_limit;
        }
        return mode == 2 ? read_description(bytes, symbol_limit) : accuracy_log >= 0;
    }
};

// The lengths of the Huffman codes of literals. Their values do not affect validity.
struct LiteralCode {
    static constexpr u32 MAX_BITS = 11;
    u32 bit_count;  // of the longest code, or 0 until a code is defined
    u32 weight_counts[16];
    u8 lengths[1 << MAX_BITS];  // by the next `bit_count` bits
    FseTable<6> weight_table;

    // Consumes a tree description from `bytes`, and counts its weights. Returns false if it is invalid.
    __device__ bool read_weights(ByteReader& bytes) {
        for (u32 weight = 0; weight < 16; ++weight) weight_counts[weight] = 0;
        const u32 header = bytes.read_integer(1);
        ByteReader weights = bytes.take_bytes(header < 128 ? header : (header - 126) / 2);
        if (bytes.is_truncated) return false;
        if (header >= 128) {
            for (u32 index = 0; index < header - 127; ++index)
                ++weight_counts[weights.data[index / 2] >> (index % 2 ? 0 : 4) & 15];
            return true;
        }
        if (!weight_table.read_description(weights, MAX_BITS + 1)) return false;
        BackwardBitReader reader(weights);
        FseState current = weight_table.states[reader.read_bits(weight_table.accuracy_log)];
        FseState other = weight_table.states[reader.read_bits(weight_table.accuracy_log)];
        if (reader.position < 0) return false;
        for (u32 count = 1; reader.position >= 0; ++count) {
            if (count == 255) return false;
            ++weight_counts[current.symbol];
            const FseState updated = weight_table.states[current.read_next_index(reader)];
            current = other;
            other = updated;
        }
        ++weight_counts[current.symbol];
        return true;
    }

    __device__ bool read_description(ByteReader& bytes) {
        if (!read_weights(bytes)) return false;
        u32 code_space = 0;
        for (u32 weight = 1; weight < 16; ++weight) code_space += weight_counts[weight] << (weight - 1);
        if (code_space == 0 || code_space >= 1 << MAX_BITS) return false;
        bit_count = find_highest_bit(code_space) + 1;
        const u32 remainder = (1 << bit_count) - code_space;  // of the last symbol, which has no stored weight
        ++weight_counts[find_highest_bit(remainder) + 1];
        if (remainder & (remainder - 1) || weight_counts[1] < 2) return false;
        for (u32 weight = 1, index = 0; weight <= bit_count; ++weight)
            for (u32 count = weight_counts[weight] << (weight - 1); count--;) lengths[index++] = bit_count + 1 - weight;
        return true;
    }

    __device__ bool is_valid_stream(ByteReader bytes, u32 literal_count) const {
        BackwardBitReader reader(bytes);
        for (const u32 peek_count = bit_count; literal_count--;) {
            const u32 length = lengths[reader.peek_bits(peek_count)];
            reader.position -= length;
        }
        return reader.position == 0;
    }
};

// What the blocks of a frame inherit from each other.
struct ZstdState {
    LiteralCode literals;
    FseTable<9> literal_lengths, match_lengths;
    FseTable<8> offsets;
    u32 recent_offsets[3];
    u64 window_size, output_length;
};

// Consumes the literals section of `block`, and sets `literal_count`. Returns false if it is invalid.
__device__ bool skip_zstd_literals(ByteReader& block, LiteralCode& code, u32 max_count, u32& literal_count) {
    const u32 first_byte = read_window(block.data, block.size, 0) & 255;
    const u32 type = first_byte & 3, size_format = first_byte >> 2 & 3;
    if (type < 2) {  // raw or RLE
        literal_count = size_format % 2 ? block.read_integer(2 + size_format / 2) >> 4 : block.read_integer(1) >> 3;
        block.take_bytes(type ? 1 : literal_count);
        return !block.is_truncated && literal_count <= max_count;
    }
    const u32 field_bits = size_format < 2 ? 10 : 4 * size_format + 6;
    const u64 sizes = block.read_integer((4 + 2 * field_bits) / 8) >> 4;
    literal_count = sizes & ((1 << field_bits) - 1);
    ByteReader streams = block.take_bytes(sizes >> field_bits);
    if (block.is_truncated || literal_count == 0 || literal_count > max_count) return false;
    if (type == 2 ? !code.read_description(streams) : !code.bit_count) return false;
    if (size_format == 0) return code.is_valid_stream(streams, literal_count);
    const u64 jump_table = streams.read_integer(6);
    const u32 segment_length = (literal_count + 3) / 4;
    if (literal_count < 6) return false;
    for (u32 index = 0; index < 3; ++index)
        if (!code.is_valid_stream(streams.take_bytes(jump_table >> 16 * index & 0xFFFF), segment_length)) return false;
    return !streams.is_truncated && code.is_valid_stream(streams, literal_count - 3 * segment_length);
}

__device__ const i8 DEFAULT_LITERAL_LENGTHS[36] = {
    4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1};
__device__ const i8 DEFAULT_MATCH_LENGTHS[53] = {
    1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
    1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1};
__device__ const i8 DEFAULT_OFFSETS[29] = {
    1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1};
// The first length of each code that has extra bits, from code 16 and code 32. The next entry gives the number of bits.
__device__ const u32 LITERAL_LENGTH_BASES[21] = {
    16, 18, 20, 22, 24, 28, 32, 40, 48, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072};
__device__ const u32 MATCH_LENGTH_BASES[22] = {
    35, 37, 39, 41, 43, 47, 51, 59, 67, 83, 99, 131, 259, 515, 1027, 2051, 4099, 8195, 16387, 32771, 65539, 131075};

__device__ u32 read_zstd_length(BackwardBitReader& reader, const u32* base) {
    return base[0] + reader.read_bits(find_highest_bit(base[1] - base[0]));
}

// Returns the offset that `value` encodes after `literal_length` literals, and updates the `recent` offsets.
__device__ u32 resolve_zstd_offset(u32* recent, u32 value, u32 literal_length) {
    const u32 index = value > 3 ? 4 : value - (literal_length != 0);
    const u32 offset = index == 4 ? value - 3 : index == 3 ? recent[0] - 1 : recent[index];
    if (index > 1) recent[2] = recent[1];
    if (index > 0) recent[1] = recent[0];
    return recent[0] = offset;
}

// Validates the compressed `block`, and adds its decompressed size to `state.output_length`.
__device__ bool is_valid_zstd_block(ByteReader block, ZstdState& state, u32 max_length) {
    u32 literal_count;
    if (!skip_zstd_literals(block, state.literals, max_length, literal_count)) return false;
    u32 sequence_count = block.read_integer(1);
    u64 output_length = state.output_length;
    if (sequence_count == 0) {
        state.output_length += literal_count;
        return !block.is_truncated && block.size == 0;
    }
    if (sequence_count == 255) sequence_count = 0x7F00 + block.read_integer(2);
    else if (sequence_count >= 128) sequence_count = (sequence_count - 128) << 8 | block.read_integer(1);
    const u32 modes = block.read_integer(1);
    if (sequence_count == 0 || modes & 3 ||
        !state.literal_lengths.select_table(modes >> 6, block, 36, DEFAULT_LITERAL_LENGTHS, 36) ||
        !state.offsets.select_table(modes >> 4 & 3, block, 32, DEFAULT_OFFSETS, 29) ||
        !state.match_lengths.select_table(modes >> 2 & 3, block, 53, DEFAULT_MATCH_LENGTHS, 53))
        return false;
    BackwardBitReader reader(block);
    FseState literal = state.literal_lengths.states[reader.read_bits(state.literal_lengths.accuracy_log)];
    FseState offset = state.offsets.states[reader.read_bits(state.offsets.accuracy_log)];
    FseState match = state.match_lengths.states[reader.read_bits(state.match_lengths.accuracy_log)];
    while (true) {
        const u32 offset_value = (1u << offset.symbol) + reader.read_bits(offset.symbol);
        const u32 match_length =
            match.symbol < 32 ? match.symbol + 3 : read_zstd_length(reader, MATCH_LENGTH_BASES + match.symbol - 32);
        const u32 literal_length =
            literal.symbol < 16 ? literal.symbol : read_zstd_length(reader, LITERAL_LENGTH_BASES + literal.symbol - 16);
        const u32 distance = resolve_zstd_offset(state.recent_offsets, offset_value, literal_length);
        if (literal_length > literal_count) return false;
        literal_count -= literal_length;
        output_length += literal_length;
        if (distance == 0 || distance > output_length || distance > state.window_size) return false;
        output_length += match_length;
        if (--sequence_count == 0) break;
        literal = state.literal_lengths.states[literal.read_next_index(reader)];
        match = state.match_lengths.states[match.read_next_index(reader)];
        offset = state.offsets.states[offset.read_next_index(reader)];
    }
    const u64 block_length = output_length + literal_count - state.output_length;
    state.output_length += block_length;
    return reader.position == 0 && block_length <= max_length;
}

// The state is in shared memory, so a thread block must have one thread.
__device__ bool is_valid_zstd(const u8* stream, u32 size, u64 expected_length) {
    __shared__ ZstdState state;
    ByteReader frame(stream, size);
    if (frame.read_integer(4) != 0xFD2FB528) return false;
    const u32 descriptor = frame.read_integer(1), has_window = !(descriptor & 32);
    const u32 window = frame.read_integer(has_window);
    const u32 size_bytes = descriptor >> 6 ? 1 << (descriptor >> 6) : !has_window;
    const u64 declared_length = frame.read_integer(size_bytes) + (size_bytes == 2 ? 256 : 0);
    state.window_size = has_window ? (8ull + window % 8) << (7 + window / 8) : declared_length;
    if (descriptor & 15 || state.window_size > 1u << 31 || (size_bytes && declared_length != expected_length))
        return false;
    const u32 max_block_length = state.window_size < 1 << 17 ? state.window_size : 1 << 17;
    state.literal_lengths.accuracy_log = state.match_lengths.accuracy_log = state.offsets.accuracy_log = -1;
    state.output_length = state.literals.bit_count = 0;
    state.recent_offsets[0] = 1, state.recent_offsets[1] = 4, state.recent_offsets[2] = 8;
    for (u32 header = 0, block_count = 0; !(header & 1);) {
        header = frame.read_integer(3);
        const u32 type = header >> 1 & 3, block_size = header >> 3;  // raw, RLE, compressed or reserved
        const ByteReader block = frame.take_bytes(type == 1 ? 1 : block_size);
        if (frame.is_truncated || type == 3 || block_size > max_block_length) return false;
        if (type < 2) state.output_length += block_size;
        else if (!is_valid_zstd_block(block, state, max_block_length)) return false;
        if (state.output_length > expected_length || ++block_count > get_max_block_count(expected_length)) return false;
    }
    return state.output_length == expected_length && frame.size == 0;
}

extern "C" __global__ void validate_zstd(i64* table, i64 row_count, i64 column_count) {
    count_invalid_streams<is_valid_zstd>(table, row_count, column_count);
}
