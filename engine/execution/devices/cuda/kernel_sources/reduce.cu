// Reductions. Each bin is divided into parts that have one thread and one accumulator each, and the parts are merged in
// a fixed order, so a result does not depend on the timing of threads. `Value` is i64 for integers, and else double.

enum Method { SUM, MEAN, MINIMUM, MAXIMUM, DEVIATION };

template <typename Value>
struct Accumulator {
    i64 count;
    Value sum, minimum, maximum;
    double squared_deviations;

    // The pairwise update of Chan, Golub and LeVeque.
    __device__ void merge_with(const Accumulator& other) {
        if (!count) {
            *this = other;
        } else if (other.count) {
            const double difference = (double)sum / count - (double)other.sum / other.count;
            const double weight = (double)count * other.count / (count + other.count);
            squared_deviations += other.squared_deviations + difference * difference * weight;
            count += other.count;
            sum += other.sum;
            minimum = other.minimum < minimum ? other.minimum : minimum;
            maximum = other.maximum > maximum ? other.maximum : maximum;
        }
    }
};

// Strides are in elements, and an array has under 2^31 of them. Without a mask, `mask_stride` is 0.
struct Axis { i64 extent, stride, mask_stride; };

// Adds the offsets of the element `index` of the `axes`, the fastest first. Returns false if they have fewer elements.
__device__ bool add_offsets(const Axis* axes, i64 axis_count, u32 index, u32& offset, u32& mask_offset) {
    for (const Axis* axis = axes; axis < axes + axis_count; ++axis) {
        const u32 outer = index / (u32)axis->extent, position = index - outer * (u32)axis->extent;
        offset += position * axis->stride;
        mask_offset += position * axis->mask_stride;
        index = outer;
    }
    return index == 0;
}

// The table row of `accumulate_bins`. It is followed by the axes that number the bins, and the outer axes of one bin.
template <typename Value>
struct Accumulation {
    const void* values;
    Accumulator<Value>* accumulators;  // the parts of a bin are adjacent
    i64 type;
    const u8* mask;
    i64 is_first, has_deviation;
    ValidityRule<Value> validity;
    i64 bin_count, inner_part_count, outer_part_count, bin_axis_count, outer_axis_count;
    Axis inner_axis;
};

// A thread issues this many loads before it uses one, since a GPU needs megabytes in flight to reach its bandwidth.
constexpr int LOAD_COUNT = 8;

// Loads `count` elements, which are `stride` apart from `offset` in `array`, into the start of `values`.
template <typename Element, typename Value>
__device__ void load_elements(const void* array, u32 offset, u32 stride, int count, Value* values) {
    Element elements[LOAD_COUNT] = {};
    for (int index = 0; index < LOAD_COUNT; ++index)
        if (index < count) elements[index] = ((const Element*)array)[offset + index * stride];
    for (int index = 0; index < LOAD_COUNT; ++index) values[index] = widen_element(elements[index]);
}

__device__ void load_values(const void* array, int type, u32 offset, u32 stride, int count, i64* values) {
    switch (type) {
        case UINT8: return load_elements<u8>(array, offset, stride, count, values);
        case INT8: return load_elements<i8>(array, offset, stride, count, values);
        case UINT16: return load_elements<u16>(array, offset, stride, count, values);
        case INT16: return load_elements<short>(array, offset, stride, count, values);
        case UINT32: return load_elements<u32>(array, offset, stride, count, values);
        default: return load_elements<int>(array, offset, stride, count, values);
    }
}

__device__ void load_values(const void* array, int type, u32 offset, u32 stride, int count, double* values) {
    if (type == FLOAT32) load_elements<Float32>(array, offset, stride, count, values);
    else load_elements<double>(array, offset, stride, count, values);
}

// The state of one thread. Deviations from a `pivot` among the values cancel less than those from zero.
template <typename Value>
struct RunningSums {
    Value minimum, maximum, sum = 0;
    u32 count = 0;
    double pivot = 0, pivot_sum = 0, pivot_squares = 0;

    __device__ RunningSums(const ValidityRule<Value>& validity)
        : minimum(validity.maximum), maximum(validity.minimum) {}

    __device__ void add_value(Value value, bool has_deviation) {
        if (has_deviation) {
            if (!count) pivot = value;
            pivot_sum += value - pivot;
            pivot_squares += (value - pivot) * (value - pivot);
        }
        ++count;
        sum += value;
        minimum = value < minimum ? value : minimum;
        maximum = value > maximum ? value : maximum;
    }

    __device__ Accumulator<Value> to_accumulator() const {
        const bool needs_correction = pivot_squares && !is_infinite(pivot_squares);
        return {count, sum, minimum, maximum, pivot_squares - (needs_correction ? pivot_sum / count * pivot_sum : 0)};
    }
};

template <typename Value, bool HasDeviation>
__device__ void accumulate_parts(const Accumulation<Value>& task) {
    const Axis* bin_axes = (const Axis*)(&task + 1);
    const Axis* outer_axes = bin_axes + task.bin_axis_count;
    const ValidityRule<Value> validity = task.validity;
    const u32 bin_count = task.bin_count, inner_parts = task.inner_part_count;
    const u32 part_count = inner_parts * task.outer_part_count;
    const u32 stride = inner_parts * task.inner_axis.stride, mask_stride = inner_parts * task.inner_axis.mask_stride;
    const bool has_adjacent_parts = task.inner_axis.stride < 32;  // so that adjacent threads read adjacent elements
    FOR_EACH_ITEM(u32, item, bin_count * part_count) {
        const u32 bin = has_adjacent_parts ? item / part_count : item % bin_count;
        const u32 part = has_adjacent_parts ? item % part_count : item / bin_count, first_index = part % inner_parts;
        const int run_length = (u32)(task.inner_axis.extent - first_index + inner_parts - 1) / inner_parts;
        u32 bin_offset = first_index * task.inner_axis.stride;
        u32 bin_mask_offset = first_index * task.inner_axis.mask_stride;
        add_offsets(bin_axes, task.bin_axis_count, bin, bin_offset, bin_mask_offset);
        RunningSums<Value> sums(validity);
        for (u32 outer_index = part / inner_parts;; outer_index += task.outer_part_count) {
            u32 offset = bin_offset, mask_offset = bin_mask_offset;
            if (!add_offsets(outer_axes, task.outer_axis_count, outer_index, offset, mask_offset)) break;
            for (int count = run_length; count > 0; count -= LOAD_COUNT) {
                Value values[LOAD_COUNT];
                u32 is_masked[LOAD_COUNT] = {};
                if (task.mask) load_elements<u8>(task.mask, mask_offset, mask_stride, count, is_masked);
                load_values(task.values, task.type, offset, stride, count, values);
                for (int index = 0; index < LOAD_COUNT; ++index)
                    if ((index < count) & !is_masked[index] & validity.accepts_value(values[index]))
                        sums.add_value(values[index], HasDeviation);
                offset += LOAD_COUNT * stride;
                mask_offset += LOAD_COUNT * mask_stride;
            }
        }
        Accumulator<Value> result = sums.to_accumulator();
        Accumulator<Value>& stored = task.accumulators[bin * part_count + part];
        if (!task.is_first) result.merge_with(stored);
        stored = result;
    }
}

template <typename Value>
__device__ void accumulate_parts(const i64* table) {
    const Accumulation<Value>& task = *(const Accumulation<Value>*)table;
    if (task.has_deviation) accumulate_parts<Value, true>(task);
    else accumulate_parts<Value, false>(task);
}

extern "C" __global__ void accumulate_bins(const i64* table, i64, i64) {
    if (table[2] < FLOAT32) accumulate_parts<i64>(table);
    else accumulate_parts<double>(table);
}

template <typename Value>
__device__ void merge_groups(const Accumulator<Value>* sources, Accumulator<Value>* targets, i64 count,
                             i64 group_size) {
    FOR_EACH_ITEM(i64, index, count) {
        Accumulator<Value> merged = sources[index * group_size];
        for (i64 member = 1; member < group_size; ++member) merged.merge_with(sources[index * group_size + member]);
        targets[index] = merged;
    }
}

// Row: source accumulators, target accumulators, the type of the elements, targets, adjacent sources for each target.
extern "C" __global__ void merge_accumulators(const i64* table, i64, i64) {
    if (table[2] < FLOAT32)
        merge_groups((const Accumulator<i64>*)table[0], (Accumulator<i64>*)table[1], table[3], table[4]);
    else merge_groups((const Accumulator<double>*)table[0], (Accumulator<double>*)table[1], table[3], table[4]);
}

__device__ u64 get_result_bits(i64 value, i64) { return value; }
__device__ u64 get_result_bits(double value, i64 type) { return get_float_bits(value + 0.0, type); }  // -0 becomes 0

template <typename Value>
__device__ void write_results(const Accumulator<Value>* bins, void* results, i64 count, i64 method, i64 type,
                              u64 no_data) {
    FOR_EACH_ITEM(i64, index, count) {
        const Accumulator<Value> bin = bins[index];
        u64 bits = get_result_bits(method == SUM ? bin.sum : method == MINIMUM ? bin.minimum : bin.maximum, type);
        if (method == MEAN) bits = get_float_bits((double)bin.sum / bin.count, type);
        if (method == DEVIATION) {
            const double variance = is_infinite(bin.minimum) || is_infinite(bin.maximum)
                                        ? NOT_A_NUMBER
                                        : bin.squared_deviations / bin.count;
            bits = get_float_bits(sqrt(variance), type);
        }
        store_bits(results, type, index, bin.count ? bits : no_data);
    }
}

// Row: accumulators, results, the type of the elements, bins, method, the type of the results, the bits of no data.
extern "C" __global__ void finalize_bins(const i64* table, i64, i64) {
    void* results = (void*)table[1];
    if (table[2] < FLOAT32)
        write_results((const Accumulator<i64>*)table[0], results, table[3], table[4], table[5], table[6]);
    else write_results((const Accumulator<double>*)table[0], results, table[3], table[4], table[5], table[6]);
}

// Row: contiguous values, mask, the type of the values, their count, the bits to write, axes; then each axis.
extern "C" __global__ void fill_masked(const i64* table, i64, i64) {
    FOR_EACH_ITEM(i64, index, table[3]) {
        u32 offset = 0, mask_offset = 0;
        add_offsets((const Axis*)(table + 6), table[5], index, offset, mask_offset);
        if (((const u8*)table[1])[mask_offset]) store_bits((void*)table[0], table[2], index, table[4]);
    }
}
