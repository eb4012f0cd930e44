"""The state of one read or export, which is passed to every source and backend that takes part in it."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from slabcut.engine.errors import CancelledError, UsageError
from slabcut.engine.runtime.thread_pool import get_core_count

if TYPE_CHECKING:
    from slabcut.engine.runtime.cache import ChunkCache

DEVICES = ("auto", "cpu", "cuda")

_notes_lock = threading.Lock()


def validate_device(device: str) -> str:
    """Return `device` if it is one of `DEVICES`, or else raise UsageError."""
    if device not in DEVICES:
        raise UsageError(f"`device` must be one of {', '.join(DEVICES)}; got {device!r}.")
    return device


@dataclass
class ExecutionContext:
    """The device, cancel event and resource limits of one read or export, and a record of what decoded its data."""

    device: str = "auto"
    cancel: threading.Event | None = None
    decoders: set[str] = field(default_factory=set)
    """The names of the decoders used so far: "CPU, 16 threads", "GPU, NVIDIA L4" or "libhdf5"."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user that explain why the CPU did work that was meant for the GPU."""
    short_call_lock: AbstractContextManager[object] = field(default_factory=threading.Lock)
    """Serializes loops of calls so short that two threads running them would only contend for the GIL."""
    thread_count: int = field(default_factory=get_core_count)
    """The maximum number of threads that one read may use."""
    use_small_batches: bool = False
    """True if batches of chunks are kept small to stay within a memory budget."""
    chunk_cache: "ChunkCache[object] | None" = None
    """The cache that retains a large chunk between the slabs of a single-threaded streaming read, if any."""
    on_input_read: Callable[[int], None] | None = None
    """Called on any thread with the size of each part of the stored data that a computed source has processed."""
    read_spooled: Callable[..., bool] | None = None
    """Takes a source, indices, the array to fill and this context. Returns False unless it holds values of the source
    that are already decoded, as for the regions of one export."""

    def create_fetch_context(self) -> "ExecutionContext":
        """Return the context for a read that a `ChunkStore` makes to fetch its chunks.

        It shares the cancel event and the thread limit. It uses the CPU, since the backend that waits for the chunks
        needs them in host memory, and may already hold the last free CUDA stream.
        """
        return ExecutionContext("cpu", self.cancel, thread_count=self.thread_count)

    def add_note(self, message: str) -> None:
        """Append `message` to `notes` unless it is there already. Thread-safe."""
        with _notes_lock:
            if message not in self.notes:
                self.notes.append(message)

    def raise_if_cancelled(self) -> None:
        """Raise CancelledError if `cancel` is set."""
        if self.cancel is not None and self.cancel.is_set():
            raise CancelledError("Cancelled.")
