// Casts and physical values. A value is processed as a double, which holds every supported input type exactly.

// The order is that of `OUTPUT_TYPES` in value_kernels.py.
enum ElementType { UINT8, INT8, UINT16, INT16, UINT32, INT32, FLOAT32, FLOAT64, UINT64, INT64 };

// CuPy compiles with float32 denormals flushed to zero, so a float32 is handled as its bits.
struct Float32 { u32 bits; };
constexpr double SMALLEST_FLOAT32 = 1.401298464324817e-45, LARGEST_FLOAT32 = 3.4028234663852886e38;
#define NOT_A_NUMBER __longlong_as_double(0x7FF8000000000000ll)

template <typename Element>
__device__ Element widen_element(Element element) { return element; }

__device__ double widen_element(Float32 element) {
    if (element.bits & 0x7F800000) return __uint_as_float(element.bits);
    return (element.bits & 0x7FFFFF) * (element.bits >> 31 ? -SMALLEST_FLOAT32 : SMALLEST_FLOAT32);
}

__device__ Float32 round_to_float32(double value) {
    if (value != value) return Float32{0x7FC00000};
    if (fabs(value) >= SMALLEST_FLOAT32 * (1 << 23)) return Float32{__float_as_uint((float)value)};
    return Float32{(u32)rint(fabs(value) * (1 / SMALLEST_FLOAT32)) | (u32)(__double_as_longlong(value) < 0) << 31};
}

__device__ bool is_infinite(double value) { return fabs(value) > 1.7976931348623157e308; }

// A value is valid if it is within the bounds, which NaN never is, and equals no sentinel.
template <typename Value>
struct ValidityRule {
    Value minimum, maximum, sentinels[4];

    __device__ bool accepts_value(Value value) const {
        return (value >= minimum) & (value <= maximum) & (value != sentinels[0]) & (value != sentinels[1]) &
               (value != sentinels[2]) & (value != sentinels[3]);
    }
};

__device__ double load_element(const void* array, i64 type, i64 index) {
    switch (type) {
        case UINT8: return ((const u8*)array)[index];
        case INT8: return ((const i8*)array)[index];
        case UINT16: return ((const u16*)array)[index];
        case INT16: return ((const short*)array)[index];
        case UINT32: return ((const u32*)array)[index];
        case INT32: return ((const int*)array)[index];
        case FLOAT32: return widen_element(((const Float32*)array)[index]);
        default: return ((const double*)array)[index];
    }
}

// Stores as many low bytes of `bits` as an element of `type` has.
__device__ void store_bits(void* array, i64 type, i64 index, u64 bits) {
    if (type <= INT8) ((u8*)array)[index] = bits;
    else if (type <= INT16) ((u16*)array)[index] = bits;
    else if (type <= FLOAT32) ((u32*)array)[index] = bits;
    else ((u64*)array)[index] = bits;
}

__device__ u64 get_float_bits(double value, i64 type) {
    return type == FLOAT32 ? round_to_float32(value).bits : __double_as_longlong(value);
}

// The table row of `convert_values`. Its steps are those of `Scaling.to_physical` and `casting.convert_values`.
struct Conversion {
    const void* source;
    void* target;
    u64 inexact_count;
    i64 count, source_type, target_type;
    ValidityRule<double> validity;  // an invalid value becomes NaN
    i64 has_scaling;
    double pre_offset, factor, offset;
    i64 has_range;
    double half_low, half_span, target_span;
    double target_low, target_limit;  // of an integer target: its minimum, and its maximum plus 1
    u64 target_high;

    __device__ double round_to_target(double value) const {
        return target_type == FLOAT32 ? widen_element(round_to_float32(value)) : value;
    }

    // Returns the bits of the result, and sets `is_exact` to false if the rule "exact" would refuse `value`.
    __device__ u64 convert_value(double value, bool& is_exact) const {
        const bool is_float = target_type == FLOAT32 || target_type == FLOAT64;
        if (!validity.accepts_value(value)) value = NOT_A_NUMBER;
        if (has_scaling) {
            value = round_to_target(round_to_target(round_to_target(value) + pre_offset) * factor) + offset;
            return get_float_bits(value, target_type);
        }
        if (has_range) {
            value = (value / 2 - half_low) / half_span;
            value = value < 0 ? 0 : value > 1 ? 1 : value;
            if (!is_float) value = (value == value ? value : 0) * target_span + target_low;
        }
        if (is_float) {
            const double rounded = round_to_target(value);
            const bool overflows = is_infinite(rounded) && !is_infinite(value);
            if (overflows || (source_type < FLOAT32 && rounded != value && value == value)) is_exact = false;
            return get_float_bits(!overflows ? value : value > 0 ? LARGEST_FLOAT32 : -LARGEST_FLOAT32, target_type);
        }
        const double rounded = rint(value);
        if (rounded != value || rounded < target_low || rounded >= target_limit) is_exact = false;
        if (rounded >= target_limit) return target_high;
        if (rounded < 0) return (i64)(rounded < target_low ? target_low : rounded);
        return rounded == rounded ? (u64)rounded : 0;
    }
};

extern "C" __global__ void convert_values(i64* table, i64, i64) {
    const Conversion conversion = *(const Conversion*)table;
    bool is_exact = true;
    FOR_EACH_ITEM(i64, index, conversion.count) {
        const double value = load_element(conversion.source, conversion.source_type, index);
        store_bits(conversion.target, conversion.target_type, index, conversion.convert_value(value, is_exact));
    }
    if (!is_exact) ((Conversion*)table)->inexact_count = 1;
}
