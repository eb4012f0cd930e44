"""Shares open handles between their users, and bounds the number that stay open unused."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Handle = TypeVar("_Handle")


class FileManager(Generic[_Handle]):
    """A cache of handles that close their files when they are garbage collected.

    A handle is shared while any thread refers to it, and the `capacity` most recently acquired ones are retained.
    No lock is taken, so a manager cannot deadlock with h5py's lock or after a fork. Two threads may therefore open the
    same key at once.
    """

    def __init__(self, capacity: int = 0) -> None:
        """Create an empty manager that keeps the `capacity` most recently acquired handles open while unused."""
        self._capacity = capacity
        self._handles: weakref.WeakValueDictionary[Hashable, _Handle] = weakref.WeakValueDictionary()
        self._retained: OrderedDict[Hashable, _Handle] = OrderedDict()

    def acquire(self, key: Hashable, open_handle: Callable[[], _Handle]) -> _Handle:
        """Return the handle for `key`, calling `open_handle` if none is open.

        Retain it as the most recent handle, releasing the oldest one beyond the capacity.
        """
        if (handle := self._handles.get(key)) is None:
            handle = self._handles.setdefault(key, open_handle())
        self._retained.pop(key, None)
        self._retained[key] = handle
        if len(self._retained) > self._capacity:
            with contextlib.suppress(KeyError):  # another thread has emptied it
                self._retained.popitem(last=False)
        return handle

    def evict(self, key: Hashable) -> None:
        """Forget the handle for `key`, if there is one. Its current users can continue to use it."""
        self._handles.pop(key, None)
        self._retained.pop(key, None)

    def evict_all(self) -> list[_Handle]:
        """Forget every handle. Return those that are still open, so that the caller can close them."""
        handles = [handle for reference in self._handles.valuerefs() if (handle := reference()) is not None]
        self._handles, self._retained = weakref.WeakValueDictionary(), OrderedDict()
        return handles
