"""Sources on which libhdf5 hangs or crashes, and the signals that stop a command."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from slabcut.engine import BatchError, export_many
from slabcut.engine.config import config
from slabcut.engine.runtime.process_pool import WorkerError, WorkerPool
from support.damaged_files import damage_attribute_type, damage_heap, write_source
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a watchdog")

VALUES = create_sample((4, 8, 8))
SHORT_TIMEOUT_SECONDS = 0.2


@pytest.fixture(autouse=True)
def isolated_run(tmp_path, monkeypatch, set_config):
    """Run in `tmp_path` with a short timeout, and check that no process or temporary file is left."""
    monkeypatch.chdir(tmp_path)
    set_config(hang_timeout_seconds=SHORT_TIMEOUT_SECONDS)
    yield
    wait_until(lambda: not find_processes())
    assert not list(tmp_path.rglob("*.part"))


def find_processes():
    """Return the live processes that were started in the test's directory, orphans included."""
    processes = psutil.process_iter(["cwd"])
    return [process for process in processes if process.info["cwd"] == os.getcwd() and process.pid != os.getpid()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start_command(*arguments, timeout_seconds=SHORT_TIMEOUT_SECONDS, sighup=signal.SIG_DFL, **options):
    """Start slabcut with `arguments`, a hang timeout of `timeout_seconds`, and the SIGHUP handler `sighup`."""

    def set_signals():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, sighup)

    code = f"from slabcut.app import main; main.config.hang_timeout_seconds = {timeout_seconds}; main.run_program()"
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-c", code, *arguments], preexec_fn=set_signals, **options)


def get_errors(sources, output, **options):
    """Run a batch that fails, and return the error message of each failed source."""
    with pytest.raises(BatchError) as error_info:
        export_many(sources, output, **{"workers": 1} | options)
    return {outcome.source: str(outcome.error) for outcome in error_info.value.report.failures}


def write_text(path, length=4, damage=None):
    """Write text that has no attribute, so that the damage takes effect only when the values are read."""
    with h5py.File(path, "w") as file:
        file.create_dataset("data", (length,), h5py.string_dtype(), chunks=(min(length, 4096),))[:4] = list("abcd")
    if damage:
        damage(path)


@pytest.mark.parametrize("output", ["{stem}_cut.h5", "all.h5::/{stem}"])
def test_damaged_sources_do_not_fail_other_sources(output):
    for name, damage in {"a": None, "b": damage_heap, "c": damage_attribute_type, "d": None}.items():
        write_source(f"{name}.h5", VALUES, damage)
    errors = get_errors("?.h5", output)
    assert list(errors) == ["b.h5", "c.h5"]
    assert "libhdf5 hung" in errors["b.h5"]
    assert "SIGSEGV" in errors["c.h5"]
    for name in "ad":
        assert_bitwise_equal(read_hdf5(*output.format(stem=name).split("::")), VALUES)


def test_large_source_that_hangs_on_read_does_not_fail_others():
    write_text("a.h5", config.large_source_bytes // 8 + 1, damage_heap)
    write_text("b.h5")
    errors = get_errors("?.h5::/data", "all.h5::/{stem}")
    assert list(errors) == ["a.h5::/data"]
    assert "libhdf5 hung" in errors["a.h5::/data"]
    assert read_hdf5("all.h5", "b").tolist() == [b"a", b"b", b"c", b"d"]


def test_source_that_crashes_on_listing_does_not_fail_others():
    for name in "ab":
        with h5py.File(write_source(f"{name}.h5", VALUES), "r+") as file:
            file.attrs["signal"] = "data"
    damage_attribute_type("a.h5", "signal")
    assert list(get_errors("?.h5", "all.h5::/{stem}/{dataset}")) == ["a.h5"]
    assert_bitwise_equal(read_hdf5("all.h5", "b/data"), VALUES)


@pytest.mark.parametrize("is_large", [False, True])
def test_stack_reports_the_source_that_hangs(set_config, is_large):
    for name in "abc":
        write_text(f"{name}.h5", damage=damage_heap if name == "b" else None)
    if is_large:
        set_config(large_source_bytes=0)
    assert list(get_errors("?.h5::/data", "all.h5", stack=True, chunks=(3, 4))) == ["b.h5::/data"]
    assert not Path("all.h5").exists()


def test_large_stack_is_written_by_worker_with_progress(set_config):
    for name in "ab":
        write_source(f"{name}.h5", VALUES)
    set_config(large_source_bytes=0)
    progress = []
    report = export_many("?.h5", "all.h5", stack=True, progress=lambda done, total: progress.append(done))
    assert [outcome.status for outcome in report.outcomes] == ["written"] * 2
    assert progress[-1] == 2
    assert_bitwise_equal(read_hdf5("all.h5"), np.stack([VALUES] * 2))


def test_slow_calls_are_not_hangs():
    def run_code(statement):
        """Run `statement` in the worker while it holds h5py's lock."""
        imports = "import h5py, os, signal, time; from slabcut.engine.runtime.watchdog import *"
        pool.call_function(partial(exec, f"{imports}\nwith h5py._objects.phil:\n {statement}", {}))

    busy_loop = "end = time.thread_time() + 1.0\n{0}while time.thread_time() < end: {1}"
    with WorkerPool() as pool:
        run_code("time.sleep(1.0)")  # a stalled disk, or a suspended process
        run_code("with allow_slow_decoding(2**30):\n  " + busy_loop.format("  ", "sum(range(9999))"))
        run_code("file = open('log', 'wb', 0)\n " + busy_loop.format(" ", "sum(range(99999)); file.write(b'x')"))
        with pytest.raises(WorkerError, match="hung"):
            run_code("with allow_slow_decoding(2**30): pass\n while True: pass")


@pytest.mark.parametrize(
    ("arguments", "damage", "expected_message"),
    [
        (["info", "a.h5"], damage_heap, "libhdf5 hung"),
        (["export", "a.h5", "-o", "out.h5"], damage_attribute_type, "SIGSEGV"),
    ],
)
def test_command_reports_damaged_attribute(arguments, damage, expected_message):
    write_source("a.h5", VALUES, damage)
    command = start_command(*arguments)
    message = command.communicate()[1]
    assert (command.returncode, message.startswith("slabcut: a.h5: "), expected_message in message) == (1, True, True)
    assert os.listdir() == ["a.h5"]


def start_hanging_export(*arguments):
    """Start an export that hangs, and return its process once it has a temporary output and is spinning."""
    write_text("a.h5", damage=damage_heap)
    command = start_command("export", "a.h5::/data", "-o", *arguments, timeout_seconds=1000)
    wait_until(lambda: any(path.stat().st_size for path in Path().glob("*.part")))
    cpu_seconds = sum(process.cpu_times().user for process in find_processes())
    wait_until(lambda: sum(process.cpu_times().user for process in find_processes()) > cpu_seconds + 0.2)
    return command


@pytest.mark.parametrize("output", ["out.h5", "{stem}_cut.h5"])
def test_hung_export_exits_on_sigint(output):
    command = start_hanging_export(output)
    command.send_signal(signal.SIGINT)
    assert (command.communicate()[1], command.returncode) == ("slabcut: Interrupted.\n", 130)
    assert os.listdir() == ["a.h5"]


def test_hung_worker_exits_when_batch_is_killed():
    command = start_hanging_export("{stem}_cut.h5")
    command.kill()
    assert command.communicate()[1] == ""  # it returns when the workers have closed the pipe too
    export_many(write_source("a.h5", VALUES), "{stem}_cut.h5", workers=0)  # this removes the temporary file


@pytest.mark.parametrize("sighup", [signal.SIG_DFL, signal.SIG_IGN])
def test_sighup_commits_finished_datasets_unless_ignored(sighup):
    write_source("source_0.h5", VALUES)
    source_count = 300 if sighup == signal.SIG_DFL else 40
    for index in range(1, source_count):
        os.link("source_0.h5", f"source_{index}.h5")
    terminal, stderr = os.openpty()
    arguments = ["export", "source_*.h5", "-o", "all.h5::/{stem}", "--workers", "1"]
    command = start_command(*arguments, timeout_seconds=5, sighup=sighup, stderr=stderr, process_group=0)
    os.close(stderr)
    assert b"writing" in os.read(terminal, 100)
    os.close(terminal)  # writes to it now fail
    os.killpg(command.pid, signal.SIGHUP)
    assert command.wait() == (130 if sighup == signal.SIG_DFL else 0)
    with h5py.File("all.h5") as file:
        assert_bitwise_equal(file["source_0"][...], VALUES)
        assert (len(file) == source_count) == (sighup == signal.SIG_IGN)
