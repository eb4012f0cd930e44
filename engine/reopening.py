"""Reopens the source of a view in another process, after pickling or a fork."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution.computed import list_all_casts
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.sources.array import ArraySource
from slabcut.engine.storage.file_manager import FileManager
from slabcut.engine.types import DType, Shape

_MAX_OPEN_SOURCES = 16


class _HasExpression(Protocol):
    """The part of `View` that this module needs. Importing `View` would be a cycle."""

    @property
    def expression(self) -> ArrayExpression: ...


ReopenFunction: TypeAlias = Callable[[], _HasExpression]
"""A picklable function that opens a view of the source with no operator applied, in any working directory."""


class ViewSignature(NamedTuple):
    """The properties that a view must still have after its source is reopened."""

    shape: Shape
    dtype: DType
    scale_ranges: tuple[tuple[float, float] | None, ...]
    """The `scale_range` of each cast, or None where it has not been measured."""

    @classmethod
    def from_expression(cls, expression: ArrayExpression) -> "ViewSignature":
        """Return the shape, the dtype and the casts' scale ranges of `expression`."""
        return cls(expression.shape, expression.dtype, tuple(cast.scale_range for cast in list_all_casts(expression)))


class _SourceHandle:
    """Holds a reopened source, and closes it when the handle is garbage-collected."""

    def __init__(self, expression: ArrayExpression) -> None:
        """Hold `expression`, and close its source when this handle is garbage-collected."""
        self.expression = expression
        weakref.finalize(self, expression.source.close)


# Each task has its own copy of a view, and opening a source can take longer than the task.
_source_handles = FileManager[_SourceHandle](_MAX_OPEN_SOURCES)
_open_lock = threading.RLock()


def _reset_after_fork() -> None:
    """Drop the parent's handles, and replace the lock, which another thread may have held during the fork."""
    global _open_lock
    _open_lock = threading.RLock()
    _source_handles.evict_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def _acquire_source(token: bytes, reopen: ReopenFunction) -> _SourceHandle:
    """Return this process's handle for `token`, calling `reopen` if it has none. Raise if the source has changed."""
    with _open_lock:  # opening a stack is too slow to repeat on every thread
        handle = _source_handles.acquire(token, lambda: _SourceHandle(reopen().expression))
        source = handle.expression.source
        if isinstance(source, ArraySource):  # each pickled copy has the array's current values
            _source_handles.evict(token)
    try:
        source.identity.check_unchanged()
    except SlabcutError:
        _source_handles.evict(token)
        raise
    return handle


class SourceReference:
    """A picklable reference to a source, shared by all views that derive from one `open_dataset` call.

    `token` identifies that call in every process.
    """

    def __init__(self, reopen: ReopenFunction, token: bytes | None = None) -> None:
        """Refer to the source that `reopen` opens, without opening it. `token` is its identity, by default random."""
        self._reopen = reopen
        self.token = token or os.urandom(16)
        self._process_handle: tuple[int, _SourceHandle] | None = None
        self._is_closed = False

    def get_expression(self) -> ArrayExpression:
        """Return the expression for the whole source, which is reopened on first use in each process.

        Raise `SlabcutError` if this reference is closed, or if the source has changed when it is reopened.
        """
        if self._is_closed:
            raise SlabcutError("The view is closed. Read it before its file is closed.")
        if self._process_handle is None or self._process_handle[0] != os.getpid():
            self._process_handle = os.getpid(), _acquire_source(self.token, self._reopen)
        return self._process_handle[1].expression

    def close(self) -> None:
        """Release the reopened source. It stays open while another copy of the view uses it."""
        self._is_closed, self._process_handle = True, None
        _source_handles.evict(self.token)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the reopen function and the token, so that the copy reopens the source on first use."""
        return SourceReference, (self._reopen, self.token)
