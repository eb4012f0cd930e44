"""Iterates over an expression in batches along its first axis, while a thread prefetches the next ones."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from slabcut.engine.config import config
from slabcut.engine.execution.scheduler import BlockConstraints, compute_schedule
from slabcut.engine.expression import ArrayExpression


def iter_prefetched_batches(
    expression: ArrayExpression,
    batch_size: int,
    read: Callable[[ArrayExpression, threading.Event], Any],
    prefetch_count: int,
    memory_bytes: int,
) -> Generator[Any, None, None]:
    """Yield arrays of `batch_size` rows of `expression`, keeping at least `prefetch_count` batches in flight.

    `read(slab, cancel)` is called on a background thread for slabs of whole batches that fit `memory_bytes`, so that a
    chunk is not decoded again for each batch that it intersects. Closing the generator sets `cancel`.
    """
    cancel, row_count = threading.Event(), _compute_slab_row_count(expression, batch_size, memory_bytes)
    slabs = (expression.crop((slice(start, start + row_count),)) for start in range(0, expression.shape[0], row_count))
    executor = ThreadPoolExecutor(1, "slabcut-read-ahead")
    try:
        futures = (executor.submit(read, slab_expression, cancel) for slab_expression in slabs)
        for slab in _iter_prefetched_results(futures, math.ceil(prefetch_count * batch_size / row_count)):
            for start in range(0, slab.shape[0], batch_size):
                yield slab if row_count == batch_size else slab[start : start + batch_size]
    finally:
        cancel.set()
        executor.shutdown(cancel_futures=True)


def _iter_prefetched_results(futures: Iterator[Future[Any]], queue_depth: int) -> Iterator[Any]:
    """Yield the results of the lazily submitted `futures` in order, keeping `queue_depth` more submitted."""
    pending: deque[Future[Any]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > queue_depth:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _compute_slab_row_count(expression: ArrayExpression, batch_size: int, memory_bytes: int) -> int:
    """Return the number of rows to read at once: a multiple of `batch_size` for which two slabs fit `memory_bytes`."""
    if not expression.nbytes:
        return batch_size
    # One slab is in use while the next is read.
    slab_memory_bytes = (memory_bytes + config.library_overhead_bytes) // 2
    constraints = BlockConstraints((batch_size, *expression.shape[1:]), is_ordered=True, memory_bytes=slab_memory_bytes)
    row_count = compute_schedule(expression, expression.dtype.itemsize, constraints).slab_shape[0]
    return math.ceil(row_count / batch_size) * batch_size
