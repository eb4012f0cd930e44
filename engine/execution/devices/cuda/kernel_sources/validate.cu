// Validators of LZ4 and deflate streams. nvCOMP trusts its input, so it only gets streams that a validator has
// accepted. A validator parses a whole stream with bounds checks, and counts the output bytes without writing them.

// Row: stream, its size, its expected decompressed length. The first row's last column counts the invalid streams.
// A stream is serial work, so here the grid's x runs over the rows.
template <bool IsValid(const u8*, u32, u64)>
__device__ void count_invalid_streams(i64* table, i64 row_count, i64 column_count) {
    FOR_EACH_ITEM(i64, row, row_count) {
        const i64* entry = table + row * column_count;
        const bool has_valid_size = entry[1] > 0 && entry[1] < 1 << 28;  // so that a bit position fits 32 bits
        if (!has_valid_size || !IsValid((const u8*)entry[0], entry[1], entry[2])) atomicAdd((u64*)table + 3, 1ull);
    }
}

// Each block may need new tables, so a stream of tiny blocks would keep its thread busy beyond the timeout.
__device__ u32 get_max_block_count(u64 expected_length) { return 16 + expected_length / 256; }

// Adds the bytes that extend an LZ4 length of 15. Returns false if the stream ends first.
__device__ bool extend_lz4_length(const u8* stream, u32 size, u32& position, u64& length) {
    for (u32 byte = length == 15 ? 255 : 0; byte == 255; length += byte) {
        if (position >= size) return false;
        byte = stream[position++];
    }
    return true;
}

// Walks the sequences of an LZ4 block without writing. As in liblz4, a match starts at least 12 bytes and ends at
// least 5 bytes before the end of the output.
__device__ bool is_valid_lz4(const u8* stream, u32 size, u64 expected_length) {
    u64 output_length = 0;
    for (u32 position = 0; position < size;) {
        const u32 token = stream[position++];
        u64 literal_length = token >> 4, match_length = token & 15;
        if (!extend_lz4_length(stream, size, position, literal_length)) return false;
        output_length += literal_length;
        if (position + literal_length + 2 > size) {
            return position + literal_length == size && output_length == expected_length;
        }
        position += literal_length + 2;
        const u32 offset = stream[position - 2] | stream[position - 1] << 8;
        if (offset == 0 || offset > output_length || output_length + 12 > expected_length) return false;
        if (!extend_lz4_length(stream, size, position, match_length)) return false;
        output_length += match_length + 4;
        if (output_length + 5 > expected_length) return false;
    }
    return false;
}

extern "C" __global__ void validate_lz4(i64* table, i64 row_count, i64 column_count) {
    count_invalid_streams<is_valid_lz4>(table, row_count, column_count);
}

// Returns the 8 bytes at `offset` as a little-endian integer. Bytes outside the `size` bytes of `data` read as 0.
__device__ u64 read_window(const u8* data, u32 size, int offset) {
    u64 window = 0;
    for (int index = 0; index < 8; ++index)
        if ((u32)(offset + index) < size) window |= (u64)data[offset + index] << 8 * index;
    return window;
}

// Reads up to 31 bits at a time, least significant first. Reading past the end gives zeros.
struct ForwardBitReader {
    const u8* data;
    u32 size, position = 0, window_start = 0;  // `size` is in bytes, and the others are in bits
    u64 window;

    __device__ ForwardBitReader(const u8* data, u32 size)
        : data(data), size(size), window(read_window(data, size, 0)) {}

    __device__ u32 peek_bits(u32 count) {
        if (position + count >= window_start + 64) {
            window_start = position & ~7u;
            window = read_window(data, size, position / 8);
        }
        return (u32)(window >> (position - window_start)) & ((1u << count) - 1);
    }

    __device__ u32 read_bits(u32 count) {
        const u32 value = peek_bits(count);
        position += count;
        return value;
    }

    __device__ u32 count_consumed_bytes() const { return (position + 7) / 8; }
    __device__ bool is_past_end() const { return position > 8 * size; }
};

// A canonical Huffman code of RFC 1951.
struct DeflateCode {
    static constexpr u32 LOOKUP_BITS = 9, MAX_BITS = 15, INVALID_SYMBOL = 999;
    u16 counts[MAX_BITS + 1], offsets[MAX_BITS + 1], sorted_symbols[288];
    u16 lookup[1 << LOOKUP_BITS];  // symbol * 16 + length by the next bits, or 0 for a longer code

    // Returns false if `lengths` are not a complete code. With `allows_incomplete`, no code or one of 1 bit is valid.
    __device__ bool build_tables(const u8* lengths, u32 symbol_count, bool allows_incomplete) {
        for (u32 length = 0; length <= MAX_BITS; ++length) counts[length] = 0;
        for (u32 symbol = 0; symbol < symbol_count; ++symbol) ++counts[lengths[symbol]];
        u32 code_space = 0, code_count = 0;
        for (u32 length = 1; length <= MAX_BITS; ++length) {
            offsets[length] = code_count;
            code_count += counts[length];
            code_space += counts[length] << (MAX_BITS - length);
        }
        if (code_space != 1 << MAX_BITS && !(allows_incomplete && code_count <= 1 && code_count == counts[1]))
            return false;
        for (u32 symbol = 0; symbol < symbol_count; ++symbol)
            if (lengths[symbol]) sorted_symbols[offsets[lengths[symbol]]++] = symbol;
        for (u32 index = 0; index < 1 << LOOKUP_BITS; ++index) lookup[index] = 0;
        for (u32 length = 1, code = 0, rank = 0; length <= LOOKUP_BITS; ++length, code *= 2)
            for (; rank < offsets[length]; ++rank, ++code)
                for (u32 index = __brev(code) >> (32 - length); index < 1 << LOOKUP_BITS; index += 1 << length)
                    lookup[index] = sorted_symbols[rank] * 16 + length;
        return true;
    }

    __device__ u32 read_symbol(ForwardBitReader& reader) const {
        const u32 bits = reader.peek_bits(MAX_BITS), entry = lookup[bits & ((1 << LOOKUP_BITS) - 1)];
        if (entry) {
            reader.position += entry & 15;
            return entry >> 4;
        }
        for (u32 length = 1, first_code = 0; length <= MAX_BITS; ++length) {
            const u32 rank = (__brev(bits) >> (32 - length)) - first_code, count = counts[length];
            if (rank < count) {
                reader.position += length;
                return sorted_symbols[offsets[length] - count + rank];
            }
            first_code = (first_code + count) * 2;
        }
        return INVALID_SYMBOL;
    }
};

struct DeflateTables {
    DeflateCode literals, distances;
    u8 lengths[288 + 32];
};

__device__ const u8 CODE_LENGTH_ORDER[19] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};

// Builds the codes of a compressed block: the fixed ones, or those that `reader` is at. Returns false if invalid.
__device__ bool read_deflate_codes(ForwardBitReader& reader, DeflateTables& tables, bool is_fixed) {
    u8* lengths = tables.lengths;
    u32 literal_count = 288, distance_count = 32;
    if (is_fixed) {
        for (u32 symbol = 0; symbol < 288 + 32; ++symbol)
            lengths[symbol] = symbol < 144 ? 8 : symbol < 256 ? 9 : symbol < 280 ? 7 : symbol < 288 ? 8 : 5;
    } else {
        literal_count = 257 + reader.read_bits(5);
        distance_count = 1 + reader.read_bits(5);
        const u32 header_count = 4 + reader.read_bits(4), total_count = literal_count + distance_count;
        if (literal_count > 286 || distance_count > 30) return false;
        for (u32 index = 0; index < 19; ++index)
            lengths[CODE_LENGTH_ORDER[index]] = index < header_count ? reader.read_bits(3) : 0;
        if (!tables.literals.build_tables(lengths, 19, false)) return false;
        for (u32 index = 0; index < total_count;) {
            const u32 symbol = tables.literals.read_symbol(reader);
            if (symbol > 18 || (symbol == 16 && index == 0)) return false;
            const u32 length = symbol < 16 ? symbol : symbol == 16 ? lengths[index - 1] : 0;
            u32 repeat_count = symbol < 16   ? 1
                               : symbol < 18 ? 3 + reader.read_bits(symbol - 14)
                                             : 11 + reader.read_bits(7);
            if (index + repeat_count > total_count) return false;
            while (repeat_count--) lengths[index++] = length;
        }
    }
    return lengths[256] && tables.literals.build_tables(lengths, literal_count, true) &&
           tables.distances.build_tables(lengths + literal_count, distance_count, true);
}

// The tables are in shared memory, so a thread block must have one thread.
__device__ bool is_valid_deflate(const u8* stream, u32 size, u64 expected_length) {
    __shared__ DeflateTables tables;
    ForwardBitReader reader(stream, size);
    u64 output_length = 0;
    for (u32 is_last = 0, block_count = 0; !is_last;) {
        is_last = reader.read_bits(1);
        const u32 block_type = reader.read_bits(2);
        if (block_type == 3 || reader.is_past_end() || ++block_count > get_max_block_count(expected_length))
            return false;
        if (block_type == 0) {
            reader.position = 8 * reader.count_consumed_bytes();
            const u32 length = reader.read_bits(16);
            if ((length ^ reader.read_bits(16)) != 0xFFFF) return false;
            reader.position += 8 * length;
            output_length += length;
            continue;
        }
        if (!read_deflate_codes(reader, tables, block_type == 1)) return false;
        for (u32 symbol; (symbol = tables.literals.read_symbol(reader)) != 256;) {
            if (symbol > 285 || reader.is_past_end() || output_length >= expected_length) return false;
            if (symbol < 256) {
                ++output_length;
                continue;
            }
            const u32 code = symbol - 257;
            const u32 length = code < 8     ? code
                               : code == 28 ? 255
                                            : (4 + code % 4) << (code / 4 - 1) | reader.read_bits(code / 4 - 1);
            const u32 slot = tables.distances.read_symbol(reader);
            if (slot > 29) return false;
            const u32 distance = slot < 4 ? slot : (2 + slot % 2) << (slot / 2 - 1) | reader.read_bits(slot / 2 - 1);
            if (1 + distance > output_length) return false;
            output_length += 3 + length;
        }
    }
    return output_length == expected_length && reader.count_consumed_bytes() == size;
}

extern "C" __global__ void validate_deflate(i64* table, i64 row_count, i64 column_count) {
    count_invalid_streams<is_valid_deflate>(table, row_count, column_count);
}
