"""Reads and assertions that the tests of the backends share."""

import warnings
from functools import partial

import numpy as np

from slabcut.engine.execution import reader
from slabcut.engine.runtime.context import ExecutionContext
from support.helpers import FAST_PIPELINES, assert_bitwise_equal

DECODER_NAMES = {"cpu": "CPU", "cuda": "GPU"}
CPU_PIPELINES = ["lzf", "shuffle-lzf", "blosc-blosclz", "blosc-snappy"]
GPU_PIPELINES = [name for name in FAST_PIPELINES if name not in CPU_PIPELINES]


def read_on_device(device, view):
    """Return the values of `view`, the kinds of decoder that produced them, and the context's notes."""
    context = ExecutionContext(device)
    return reader.read(view.expression, context), {name.split(",")[0] for name in context.decoders}, context.notes


def assert_device_reads(device, view, expected):
    """Assert that `device` alone reads `view` as `expected`, into host memory and into its own."""
    expected = np.asarray(expected)
    actual, decoders, notes = read_on_device(device, view)
    assert notes == []
    assert decoders <= {DECODER_NAMES[device]}
    assert_bitwise_equal(actual, expected)
    if device == "cuda" and expected.dtype.kind != "S":
        with warnings.catch_warnings(action="error"):
            actual = view.on("cuda").read(to="cuda").get()
        assert_bitwise_equal(actual, expected.astype(expected.dtype.newbyteorder("=")))


assert_gpu_reads = partial(assert_device_reads, "cuda")
