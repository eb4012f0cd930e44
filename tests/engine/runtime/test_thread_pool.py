"""Throttling and object lifetimes in `run_parallel`."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from slabcut.engine.runtime import thread_pool


def test_throttled_background_work_uses_half_of_the_cores(monkeypatch, set_config):
    monkeypatch.setattr(thread_pool, "_core_count", 4)
    monkeypatch.setattr(thread_pool, "_get_thread_pool", cache(thread_pool._ThreadPool))
    set_config(throttle_seconds=1000)
    monkeypatch.setattr(thread_pool, "_throttle_deadline", 0.0)
    thread_ids, finished = {phase: set() for phase in range(5)}, []

    def process_item(index):
        if index == 40:
            thread_pool.throttle_background_work()
        if index == 120:
            thread_pool._throttle_deadline = 0.0
        thread_ids[index // 40].add(threading.get_ident())
        time.sleep(0.002)
        finished.append(index)

    with ThreadPoolExecutor(1, initializer=thread_pool.mark_background_thread) as background:
        background.submit(thread_pool.run_parallel, range(200), process_item, 4).result()
    assert sorted(finished) == list(range(200))
    assert len(thread_ids[2]) <= 2 < min(len(thread_ids[0]), len(thread_ids[4]))


def test_callback_is_freed_without_garbage_collection(request):
    def process_item(index):
        pass

    request.addfinalizer(gc.enable)
    gc.disable()
    thread_pool.run_parallel(range(9), process_item, 2)
    reference, deadline = weakref.ref(process_item), time.monotonic() + 10
    del process_item
    while reference() and time.monotonic() < deadline:  # a pool thread drops it just after its future is done
        time.sleep(0.001)
    assert reference() is None
