"""The memory budget of a streaming read or export, and a parallel loop that stays within it."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator

from slabcut.engine.errors import UsageError
from slabcut.engine.formatting import format_bytes
from slabcut.engine.runtime.thread_pool import Item, run_parallel

DEFAULT_MEMORY_BYTES = 512 * 10**6

_MIN_MEMORY_BYTES = 256 * 10**6


def parse_memory(memory: int | str | None) -> int:
    """Return `memory`, a byte count or a size string such as "2GB", in bytes. None gives the default budget.

    Raise UsageError if it is malformed or below 256 MB.
    """
    if memory is None:
        return DEFAULT_MEMORY_BYTES
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", str(memory).lower())
    size_bytes = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ") if match else 0
    if size_bytes < _MIN_MEMORY_BYTES:
        raise UsageError(
            "`memory` must be a byte count or size string (such as '2GB') of at least "
            f"{format_bytes(_MIN_MEMORY_BYTES)}; got {memory!r}."
        )
    return int(size_bytes)


def run_parallel_bounded(items: Iterable[Item], process_item: Callable[[Item], None], thread_count: int) -> None:
    """Call `process_item` on each of `items`, on up to `thread_count` threads, and raise the earliest item's error.

    No item starts more than `thread_count` positions after the oldest running one. This bounds the number of results
    that wait to be written in order.
    """
    condition = threading.Condition()
    running_indices: set[int] = set()

    def enumerate_items() -> Iterator[tuple[int, Item]]:
        """Yield each of `items` with its index, after adding that index to `running_indices`."""
        # An item counts as running once it is dequeued, since its thread may be descheduled before it starts.
        for entry in enumerate(items):
            with condition:
                running_indices.add(entry[0])
            yield entry

    def run_item(entry: tuple[int, Item]) -> None:
        """Wait until the (index, item) `entry` is within `thread_count` of the oldest running item, and process it.

        Even on an error, mark it finished and wake the waiting threads.
        """
        item_index, item = entry
        try:
            with condition:
                condition.wait_for(lambda: item_index - min(running_indices) <= thread_count)
            process_item(item)
        finally:
            with condition:
                running_indices.discard(item_index)
                condition.notify_all()

    run_parallel(enumerate_items(), run_item, thread_count)
