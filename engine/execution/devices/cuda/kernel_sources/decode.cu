// Copies, unshuffles and checksums. Values move as integers, which keeps NaN payloads and denormals.

template <typename Word>
__device__ void copy_words(const i64* descriptor) {
    const i64 source = descriptor[0], target = descriptor[1];
    const u64 word_count = descriptor[3];
    FOR_EACH_ITEM(u64, item, word_count) {
        i64 from = source, to = target;
        const i64* axis = descriptor + 4;
        for (u64 remainder = item; remainder; axis += 3) {
            const u64 extent = axis[0], outer = remainder < extent ? 0 : remainder / extent;
            const i64 index = remainder - outer * extent;
            from += index * axis[1];
            to += index * axis[2];
            remainder = outer;
        }
        *(Word*)to = *(const Word*)from;
    }
}

// Row: source, target, bytes in a word, words; then extent, source stride and target stride of each axis, the
// fastest first.
extern "C" __global__ void copy_strided(const i64* table, i64 row_count, i64 column_count) {
    FOR_EACH_ROW(row, row_count) {
        const i64* descriptor = table + row * column_count;
        switch (descriptor[2]) {
            case 16: copy_words<u128>(descriptor); break;
            case 8: copy_words<u64>(descriptor); break;
            case 4: copy_words<u32>(descriptor); break;
            case 2: copy_words<u16>(descriptor); break;
            default: copy_words<u8>(descriptor);
        }
    }
}

template <typename Word>
__device__ void gather_words(const i64* descriptor, i64 column_count) {
    FOR_EACH_ITEM(u32, item, descriptor[3]) {
        i64 from = descriptor[0], to = descriptor[1];
        u32 remainder = item;
        for (const i64* axis = descriptor + 4; axis < descriptor + column_count; axis += 2) {
            const i64* offsets = (const i64*)axis[1] + 2 * (remainder % (u32)axis[0]);
            from += offsets[0];
            to += offsets[1];
            remainder /= (u32)axis[0];
        }
        *(Word*)to = *(const Word*)from;
    }
}

// One row: source, target, bytes in a word, words; then for each axis, the fastest first, its extent and the address of
// that many pairs of a source offset and a target offset.
extern "C" __global__ void copy_indexed(const i64* table, i64, i64 column_count) {
    switch (table[2]) {
        case 8: gather_words<u64>(table, column_count); break;
        case 4: gather_words<u32>(table, column_count); break;
        case 2: gather_words<u16>(table, column_count); break;
        default: gather_words<u8>(table, column_count);
    }
}

// Byte j of element i is at j * count + i. Bytes after the last whole element are not shuffled.
__device__ void unshuffle_bytes(const u8* source, u8* target, u32 length, u32 itemsize) {
    const u32 count = length / itemsize;
    FOR_EACH_ITEM(u32, position, length) {
        const bool is_shuffled = position < count * itemsize;
        target[position] = source[is_shuffled ? position % itemsize * count + position / itemsize : position];
    }
}

// Row 8j + k holds bit k of byte j of every element. One column of the 8 rows for byte j is a bit matrix, and its
// transpose is that byte of 8 adjacent elements.
__device__ void unshuffle_bits(const u8* source, u8* target, u32 length, u32 itemsize) {
    const u32 column_count = length / itemsize / 8, shuffled_length = column_count * 8 * itemsize;
    FOR_EACH_ITEM(u32, item, column_count * itemsize) {
        const u32 column = item / itemsize, byte = item % itemsize;
        u64 matrix = 0;
        for (u32 bit = 0; bit < 8; ++bit)
            matrix |= (u64)source[(8 * byte + bit) * column_count + column] << 8 * bit;
        u64 differing = (matrix ^ matrix >> 7) & 0x00AA00AA00AA00AAull;
        matrix ^= differing ^ differing << 7;
        differing = (matrix ^ matrix >> 14) & 0x0000CCCC0000CCCCull;
        matrix ^= differing ^ differing << 14;
        differing = (matrix ^ matrix >> 28) & 0x00000000F0F0F0F0ull;
        matrix ^= differing ^ differing << 28;
        for (u32 index = 0; index < 8; ++index)
            target[(8 * column + index) * itemsize + byte] = matrix >> 8 * index;
    }
    FOR_EACH_ITEM(u32, position, length - shuffled_length)
        target[shuffled_length + position] = source[shuffled_length + position];
}

// Row: source, target, bytes, bytes in an element, whether it is a bitshuffle.
extern "C" __global__ void unshuffle_blocks(const i64* table, i64 row_count, i64 column_count) {
    FOR_EACH_ROW(row, row_count) {
        const i64* block = table + row * column_count;
        if (block[4]) unshuffle_bits((const u8*)block[0], (u8*)block[1], block[2], block[3]);
        else unshuffle_bytes((const u8*)block[0], (u8*)block[1], block[2], block[3]);
    }
}

// Adler-32 and Fletcher32 both derive from the sum of the words, and their sum weighted by the distance from the
// end. Neither can overflow: there are under 2^32 terms, each under 2^32.
// Row: data, bytes, address of the stored checksum; then three results that start at 0: the two sums, and the
// stored checksum read as little-endian.
template <u32 WordBytes, u32 Modulus>
__device__ void add_sums(i64* table, i64 row_count, i64 column_count) {
    FOR_EACH_ROW(row, row_count) {
        i64* entry = table + row * column_count;
        const u8* data = (const u8*)entry[0];
        const u32 length = entry[1], word_count = (length + WordBytes - 1) / WordBytes;
        u64 simple_sum = 0, weighted_sum = 0;
        FOR_EACH_ITEM(u32, item, word_count) {
            const u32 position = item * WordBytes;
            const u32 low_byte = WordBytes == 2 && position + 1 < length ? data[position + 1] : 0;
            const u32 word = WordBytes == 1 ? data[position] : data[position] << 8 | low_byte;
            simple_sum += word;
            weighted_sum += (word_count - item) % Modulus * word;
        }
        if (simple_sum) {
            atomicAdd((u64*)entry + 3, simple_sum);
            atomicAdd((u64*)entry + 4, weighted_sum);
        }
        if (blockIdx.x == 0 && threadIdx.x == 0) {
            const u8* stored = (const u8*)entry[2];
            entry[5] = stored[0] | stored[1] << 8 | stored[2] << 16 | (i64)stored[3] << 24;
        }
    }
}

extern "C" __global__ void adler_sums(i64* table, i64 row_count, i64 column_count) {
    add_sums<1, 65521>(table, row_count, column_count);
}

extern "C" __global__ void fletcher_sums(i64* table, i64 row_count, i64 column_count) {
    add_sums<2, 65535>(table, row_count, column_count);
}
