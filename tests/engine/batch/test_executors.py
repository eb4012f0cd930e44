"""Real worker processes, on this machine and in a Dask cluster bound to loopback."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr

from slabcut.engine import BatchError, CancelledError, SlabcutError, export_many, open_file
from slabcut.engine.batch import parts
from slabcut.engine.batch.executors.processes import ProcessExecutor
from support.climate_files import write_model_output
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, snapshot_directory, write_hdf5
from support.whole_files import load_aloha_episode, write_aloha_episode


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (actual := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return actual


def find_workers(process):
    return [child for child in process.children(recursive=True) if "worker.serve(" in " ".join(child.cmdline())]


def test_script_needs_no_main_guard(episode_files):
    Path("script.py").write_text(
        "from slabcut.engine import export_many\n"
        "print('once', export_many('ep_*.h5', 'out/{stem}.h5', workers=2).outcomes[2].status)\n"
        "export_many('ep_*.h5', 'all.h5', stack=True, workers=1)\n"
    )
    assert subprocess.run([sys.executable, "script.py"], capture_output=True, text=True).stdout == "once written\n"
    assert_bitwise_equal(read_hdf5("out/ep_10.h5"), episode_files[10])
    assert_bitwise_equal(read_hdf5("all.h5"), np.stack(list(episode_files.values())))


def test_frozen_executable_starts_itself_as_worker(episode_files, monkeypatch):
    program = Path(sys.executable).with_name("slabcut.exe" if sys.platform == "win32" else "slabcut")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", str(program))
    children = psutil.Process().children()
    export_many("ep_*.h5", "all.h5::/{stem}", workers=1)
    assert_bitwise_equal(read_hdf5("all.h5", "ep_2"), episode_files[2])
    assert psutil.Process().children() == children


def test_large_source_reports_fractional_progress(episode_files):
    write_hdf5("ep_2.h5", np.zeros((9, 1024, 1024), "f8"), (1, 1024, 1024), compression="lzf")
    progress_values = []
    export_many("ep_*.h5", "out/{stem}.h5", workers=1, progress=lambda done, total: progress_values.append(done))
    assert progress_values == sorted(progress_values)
    assert any(done % 1 for done in progress_values)
    assert read_hdf5("out/ep_2.h5").shape == (9, 1024, 1024)


class _Crash:
    """Terminates the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (3,)


def test_crashed_worker_fails_only_its_source(episode_files, monkeypatch):
    submit = ProcessExecutor.submit
    monkeypatch.setattr(
        ProcessExecutor,
        "submit",
        lambda pool, task: submit(pool, _Crash() if task.item.source.original_path == "ep_2.h5" else task),
    )
    with pytest.raises(BatchError, match="stopped with status 3") as error_info:
        export_many("ep_*.h5", "out/{stem}.h5", workers=1)
    assert [outcome.status for outcome in error_info.value.report.outcomes] == ["written", "failed", "written"]
    assert_bitwise_equal(read_hdf5("out/ep_10.h5"), episode_files[10])


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_interrupt_leaves_no_temporary_files_or_processes(episode_files, signal_name):
    for episode_id in range(11, 400):
        os.link("ep_1.h5", f"ep_{episode_id}.h5")
    arguments = ["ep_*.h5", "-o", "out/{stem}.npy", "--workers", "2"]
    expected_process_count = 4 if sys.platform == "linux" else 2  # on Linux, each worker has a watchdog
    with subprocess.Popen([sys.executable, "-m", "slabcut", "export", *arguments], stderr=subprocess.PIPE) as batch:
        wait_until(Path("out/ep_10.npy").exists)
        # One worker may write several outputs before the other has started its watchdog.
        wait_until(lambda: len(find_workers(psutil.Process(batch.pid))) >= expected_process_count)
        workers = find_workers(psutil.Process(batch.pid))
        batch.send_signal(getattr(signal, signal_name))
        stderr = batch.stderr.read()  # returns once the workers have closed the pipe too
    assert (batch.returncode, stderr) == ((130, b"slabcut: Interrupted.\n") if signal_name == "SIGINT" else (-9, b""))
    assert len(workers) == expected_process_count
    written = os.listdir("out")
    assert len(written) < 392
    assert all(name.endswith(".npy") for name in written)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client of a local Dask cluster, whose workers have another working directory and restart when killed."""
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 60}
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as local_cluster,
        Client(local_cluster, set_as_default=False) as client,
    ):
        client.run(os.chdir, tmp_path_factory.mktemp("elsewhere"))
        for process in (psutil.Process(), *psutil.Process().children()):
            assert {socket.laddr.ip for socket in process.net_connections()} <= {"127.0.0.1"}
        yield client


def create_worker_killer(client, min_fraction):
    """Return a progress callback that kills one worker at `min_fraction`, and a list that records the fraction."""
    worker_pids, kill_fractions = list(client.run(os.getpid).values()), []

    def progress(done, total):
        if done / total >= min_fraction and not kill_fractions:
            kill_fractions.append(done / total)
            psutil.Process(worker_pids[0]).kill()

    return progress, kill_fractions


def test_whole_files_on_a_cluster_equal_a_local_run(tmp_path, monkeypatch, cluster):
    monkeypatch.chdir(tmp_path)
    for index in range(2):
        write_aloha_episode(f"episode_{index}.hdf5", is_compressed=bool(index))
    with open_file("episode_0.hdf5") as file:
        recipe = file.select("F=2:9, H=4:").recipe
    export_many("episode_*.hdf5", "remote/{stem}.h5", recipe, scheduler=cluster.scheduler.address)
    export_many("episode_*.hdf5", "local/{stem}.h5", recipe, workers=0)
    assert load_aloha_episode("remote/episode_1.h5")[2].shape == (3, 7, 20, 32, 3)
    assert snapshot_directory(Path("remote")) == snapshot_directory(Path("local"))


def test_per_source_cluster_run_equals_local_run_after_worker_dies(episode_files, cluster):
    for episode_id in range(11, 40):
        write_hdf5(
            f"ep_{episode_id}.h5",
            create_sample((6, 8, 10), seed=episode_id),
            (2, 8, 10),
            labels="FHW",
            compression="gzip",
        )
    cluster.wait_for_workers(2)
    progress, kill_fractions = create_worker_killer(cluster, 0.3)
    report = export_many("ep_*.h5", "remote/{stem}.h5", scheduler=cluster.scheduler.address, progress=progress)
    export_many("ep_*.h5", "local/{stem}.h5", workers=0)
    assert kill_fractions[0] < 1
    assert {outcome.status for outcome in report.outcomes} == {"written"}
    assert snapshot_directory(Path("remote")) == snapshot_directory(Path("local"))
    assert not list(Path().glob(".*"))


def test_region_cluster_run_equals_local_run_after_worker_dies(episode_files, cluster, monkeypatch):
    values = create_sample((40, 30, 20), noise=True)
    write_hdf5("large.h5", values, (4, 16, 20), compression="gzip")
    # Small regions give as many tasks as a large dataset would.
    monkeypatch.setattr(parts.ParallelOutputWriter, "_compute_region_shape", lambda *_: (3, 14, 20))
    recipe = '{"slabcut_recipe": 1, "steps": [{"op": "select", "selection": "::-1, 1:"}]}'
    Path("r.json").write_text(recipe)
    cluster.wait_for_workers(2)
    progress, kill_fractions = create_worker_killer(cluster, 0.3)
    address, chunks = cluster.scheduler.address, (3, 7, 20)
    export_many("large.h5", "remote.zarr", "r.json", chunks=chunks, scheduler=address, progress=progress, verify=True)
    export_many("large.h5", "local.zarr", "r.json", chunks=chunks, workers=0)
    assert kill_fractions[0] < 0.5
    assert snapshot_directory(Path("remote.zarr")) == snapshot_directory(Path("local.zarr"))
    assert_bitwise_equal(zarr.open_array("remote.zarr/data")[...], values[::-1, 1:])


def test_pyramid_from_regions_on_a_cluster_passes_verification(tmp_path, cluster, set_config):
    set_config(block_bytes=2**12, min_block_bytes=1, max_pyramid_unit_bytes=2**12)
    source = write_hdf5(tmp_path / "plane.h5", np.arange(70 * 90, dtype="u2").reshape(70, 90), (16, 16))
    options = {"pyramid": 4, "chunks": (16, 16), "verify": True, "scheduler": cluster.scheduler.address}
    export_many(source, tmp_path / "out.ome.zarr", **options)
    assert zarr.open_array(tmp_path / "out.ome.zarr/3").shape == (8, 11)


def test_cluster_handles_stacks_containers_failures_and_cancellation(episode_files, cluster, export_command):
    remote, expected = ("--scheduler", cluster.scheduler.address), np.stack(list(episode_files.values()))
    export_command("ep_*.h5", "--stack", "-o", "all.zarr", *remote)
    assert_bitwise_equal(zarr.open_array("all.zarr/data")[...], expected)
    export_command("ep_*.h5", "--stack", "-o", "all.h5", *remote)
    assert_bitwise_equal(read_hdf5("all.h5"), expected)
    export_command("ep_1.h5", "--dtype", "uint8", "--cast", "scale", "-o", "one.zarr", *remote)
    assert zarr.open_array("one.zarr/data")[...].max() == 255
    export_command("ep_1.h5", "--reduce", "max:0", "-o", "max.h5", "--verify", *remote)
    assert_bitwise_equal(read_hdf5("max.h5"), episode_files[1].max(0))
    export_command("ep_*.h5", "--stack", "--reduce", "sum:0", "-o", "sums.h5", *remote)
    np.testing.assert_array_equal(read_hdf5("sums.h5"), expected.sum(1))
    assert "3 written, 1 failed" in export_command("ep_*.h5", "gone.h5", "-o", "each.h5::/{stem}", *remote, status=1)
    assert_bitwise_equal(read_hdf5("each.h5", "ep_10"), episode_files[10])
    assert "exists" in export_command("ep_1.h5", "-o", "all.h5", *remote, status=1)
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        export_many(
            "ep_*.h5",
            "cancelled.zarr",
            stack=True,
            scheduler=remote[1],
            cancel=cancel,
            progress=lambda *_: cancel.set(),
        )
    assert sorted(path.name for path in Path().iterdir() if "ep_" not in path.name) == [
        *("all.h5", "all.zarr", "each.h5", "max.h5", "one.zarr", "sums.h5")
    ]


def test_scheduler_without_dask_names_the_extra(episode_files, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(SlabcutError, match="extra `cluster`"):
        export_many("ep_*.h5", "{stem}.npy", scheduler="tcp://127.0.0.1:1")


def test_series_is_joined_on_a_cluster(cluster, export_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [write_model_output(f"month_{month}.nc", month) for month in (1, 2)]
    export_command("month_*.nc", "--concat", "time", "--scheduler", cluster.scheduler.address, "-o", "all.nc")
    assert_bitwise_equal(read_hdf5("all.nc", "tas"), np.concatenate([read_hdf5(path, "tas") for path in paths]))
