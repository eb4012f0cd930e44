"""Sharing and eviction of open handles."""

import weakref

from slabcut.engine.storage.file_manager import FileManager


class Handle:
    """An object that supports weak references."""


def test_least_recently_used_handle_is_released():
    manager = FileManager(2)
    references = {key: weakref.ref(manager.acquire(key, Handle)) for key in "abac"}
    assert {key for key, reference in references.items() if reference()} == {"a", "c"}


def test_handle_in_use_is_shared_beyond_the_capacity():
    manager = FileManager()
    handle = manager.acquire("a", Handle)
    assert manager.acquire("a", Handle) is handle
    assert manager.evict_all() == [handle]
    assert manager.acquire("a", Handle) is not handle


def test_evicted_key_is_opened_again():
    manager = FileManager(1)
    handle = manager.acquire("a", Handle)
    manager.evict("a")
    assert manager.acquire("a", Handle) is not handle
