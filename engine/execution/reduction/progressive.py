"""Reads a computed expression while reporting its partial values, for a display that fills in progressively."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from slabcut.engine.config import config
from slabcut.engine.execution import reader
from slabcut.engine.execution.computed import count_input_bytes
from slabcut.engine.execution.decoded_region import create_proxy_source
from slabcut.engine.execution.evaluator import get_source_selection
from slabcut.engine.execution.reduction.source import ReducedSource
from slabcut.engine.expression import ArrayExpression, CastStage
from slabcut.engine.runtime.cache import find_relative_slice
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayReader
from slabcut.engine.types import Array, Selection


def read_progressively(
    expression: ArrayExpression, context: ExecutionContext, on_progress: Callable[[Array, float], None]
) -> Array:
    """Return the values of `expression`, exactly as an export writes them.

    `on_progress` is called periodically, on one thread at a time, with a new array of the values so far and the
    fraction of the input that has been read. Elements that have no value yet are no-data, or else zero.
    """
    source, selection = expression.source, get_source_selection(expression)
    total_bytes, done_bytes, lock = max(1, count_input_bytes(expression)), 0, threading.Lock()
    report_time = update_time = time.monotonic()
    reader.measure_scale_ranges(expression, context)
    # The bounds of a sparse index list may hold far more elements than the list selects.
    shape = tuple(map(len, selection or ()))
    is_progressive = isinstance(source, ReducedSource) and np.prod(shape) <= 4 * np.prod(expression.shape)
    metadata = source.metadata
    values = np.full(shape if is_progressive else (1,) * len(shape), metadata.no_data or 0, metadata.dtype)

    def copy_values(requested: Selection, out: Array, _context: ExecutionContext) -> None:
        """Copy the current values at `requested`, which is in source indices, to `out`."""
        out[...] = values[tuple(map(find_relative_slice, selection or (), requested))] if is_progressive else values

    proxy = replace(expression, source=create_proxy_source(metadata, ArrayReader("", copy_values, splits_reads=True)))

    def add_input(size_bytes: int) -> None:
        """Count `size_bytes` of input, and call `on_progress` if the interval has elapsed."""
        nonlocal done_bytes, report_time
        with lock:
            done_bytes += size_bytes
            if time.monotonic() - report_time >= config.progress_interval_seconds:
                on_progress(_read_partial_values(proxy, context), min(1.0, done_bytes / total_bytes))
                report_time = time.monotonic()

    def is_update_due() -> bool:
        """Return True if partial results have not been written since the last report."""
        nonlocal update_time
        is_due, update_time = update_time <= report_time, time.monotonic()
        return is_due

    counting_context = replace(context, on_input_read=add_input)
    if not (isinstance(source, ReducedSource) and selection and is_progressive):
        return reader.read(expression, counting_context)
    source.read_selection(selection, values, counting_context, is_update_due)
    return reader.read(proxy, context.create_fetch_context())


def _read_partial_values(proxy: ArrayExpression, context: ExecutionContext) -> Array:
    """Return the values of `proxy`, whose exact casts clip instead, since a partial value need not fit."""
    stages = tuple(
        replace(stage, rule="clip") if isinstance(stage, CastStage) and stage.rule == "exact" else stage
        for stage in proxy.stages
    )
    return reader.read(replace(proxy, stages=stages), context.create_fetch_context())
