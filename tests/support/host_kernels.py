"""The real kernel source, compiled by g++ and run one thread after another."""

import ctypes
import subprocess

from slabcut.engine.execution.devices.cuda.device import KERNEL_NAMES, read_kernel_source

_CUDA_BUILTINS_SOURCE = """
#define __global__
#define __device__
#define __shared__ static thread_local
#include <bit>
#include <cmath>
struct Index { unsigned x, y; };
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;
static void atomicAdd(unsigned long long* total, unsigned long long term) { *total += term; }
static int __clz(unsigned value) { return std::countl_zero(value); }
static unsigned __brev(unsigned value) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed |= (value >> bit & 1) << (31 - bit);
    return reversed;
}
#define __uint_as_float std::bit_cast<float, unsigned>
#define __float_as_uint std::bit_cast<unsigned, float>
#define __longlong_as_double std::bit_cast<double, long long>
#define __double_as_longlong std::bit_cast<long long, double>
"""
# Backwards, since nothing may depend on the order of threads.
_LAUNCHER_TEMPLATE = """
extern "C" void launch_{name}(unsigned across, unsigned down, unsigned threads, i64* table, i64 rows, i64 columns) {{
    gridDim = {{across, down}};
    blockDim = {{threads, 1}};
    for (blockIdx.y = down; blockIdx.y--;)
        for (blockIdx.x = across; blockIdx.x--;)
            for (threadIdx.x = threads; threadIdx.x--;) {name}(table, rows, columns);
}}
"""
# A misaligned access is a fault on a GPU, so it must be one here.
_COMPILER_OPTIONS = [
    "-std=c++20",
    "-O1",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-Wall",
    "-Werror",
    "-fsanitize=alignment,shift,bounds,float-cast-overflow",
    "-fsanitize-undefined-trap-on-error",
]


class HostKernels:
    def __init__(self, directory):
        source = "".join(
            [
                _CUDA_BUILTINS_SOURCE,
                read_kernel_source(),
                *(_LAUNCHER_TEMPLATE.format(name=name) for name in KERNEL_NAMES),
            ]
        )
        library_path = directory / "kernels.so"
        command = ["g++", *_COMPILER_OPTIONS, "-shared", "-fPIC", "-x", "c++", "-", "-o", library_path]
        subprocess.run(command, input=source, text=True, check=True)
        self._library = ctypes.CDLL(str(library_path))

    def launch_kernel(self, name, grid, thread_count, arguments):
        launcher = getattr(self._library, f"launch_{name}")
        launcher(*map(ctypes.c_uint, (*grid, thread_count)), *map(ctypes.c_int64, arguments))
