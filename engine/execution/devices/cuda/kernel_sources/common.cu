// The files of this directory are concatenated and compiled as one module, with this one first.
//
// Each kernel works through a table of 64-bit integers, one row per work item. The grid's y runs over the rows
// and its x over the items of a row, and both wrap around, so any grid gives the same result.
//
// There are no includes, and threads never communicate, so this also compiles with bare NVRTC, and as plain C++ for
// the tests.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
struct alignas(16) u128 { u64 low, high; };

#define FOR_EACH_ROW(row, row_count) for (i64 row = blockIdx.y; row < (row_count); row += gridDim.y)
#define FOR_EACH_ITEM(Index, item, items) \
    for (Index item = blockIdx.x * blockDim.x + threadIdx.x; item < (items); item += gridDim.x * blockDim.x)
