"""Batches that stack all sources into one array."""

import os
import shutil

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
import tifffile
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import BatchError, export_many, from_array, open_dataset
from slabcut.engine.batch import state
from support.helpers import (
    assert_bitwise_equal,
    corrupt_chunk,
    create_index_strategy,
    create_sample,
    read_hdf5,
    snapshot_directory,
    write_hdf5,
)


def read_with_slabcut(path):
    with open_dataset(path) as view:
        return view.read()


READERS = {
    "all.h5": read_hdf5,
    "all.h5 --compression none": read_hdf5,
    "all.h5 --compression bitshuffle --chunks 2,4,3,10": read_hdf5,
    "all.h5 --packed lz4": read_with_slabcut,
    "all.zarr": lambda path: zarr.open_array(f"{path}/data")[...],
    "all.zarr --chunks 2,4,3,10": lambda path: zarr.open_array(f"{path}/data")[...],
    "all.npy": np.load,
    "all.tif --compression gzip": tifffile.imread,
}


@pytest.fixture(params=["regions", "single pass"])
def stack_mode(request, monkeypatch):
    """Stacks are written in a single pass, or by the region tasks of workers, which here run in this process."""
    monkeypatch.setattr(state.BatchRun, "has_processes", request.param == "regions")


@pytest.mark.parametrize("output", READERS)
def test_stack_equals_numpy_stack(episode_files, export_command, stack_mode, output):
    episode_files[2] = create_sample((9, 8, 12), ">u2")  # another shape and byte order, with the same result
    write_hdf5("ep_2.h5", episode_files[2], labels="FHW")
    text = export_command("ep_*.h5", "--stack", "--select", "F=:5, W=-10:", "--verify", "-o", *output.split())
    assert "NFHW 3x5x8x10 uint16" in text
    expected = np.stack([values[:5, :, -10:] for values in episode_files.values()], dtype="u2")
    assert_bitwise_equal(READERS[output](output.split()[0]), expected)


@given(index=create_index_strategy((5, 6, 4)), chunks=st.tuples(*[st.integers(1, 4)] * 3), use_workers=st.booleans())
def test_any_selection_stacks(tmp_path_factory, index, chunks, use_workers):
    directory, values = tmp_path_factory.mktemp("stack"), create_sample((3, 5, 6, 4), noise=True)
    sources = [
        write_hdf5(directory / f"{source_index}.h5", source_values, chunks, compression="gzip")
        for source_index, source_values in enumerate(values)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state.BatchRun, "has_processes", use_workers)
        recipe = from_array(values[0])[index].recipe
        if not values[:, *index].size:
            with pytest.raises(BatchError, match="The result is empty"):
                export_many(sources, directory / "all.h5", recipe, stack=True, workers=0)
            return
        export_many(sources, directory / "all.h5", recipe, stack=True, workers=0)
    assert_bitwise_equal(read_hdf5(directory / "all.h5"), values[:, *index])


def test_each_mismatch_is_reported_before_any_work(episode_files, export_command, tmp_path):
    write_hdf5("ep_3.h5", create_sample((7, 8, 10)), labels="FHW")
    write_hdf5("ep_4.h5", create_sample((6, 8, 10), "f4"), labels="FHW")
    write_hdf5("ep_5.h5", create_sample((6, 8, 10)), labels="FWH")
    write_hdf5("ep_6.h5", create_sample((6, 8, 10)), fillvalue=7)
    before = snapshot_directory(tmp_path)
    text = export_command("ep_*.h5", "--stack", "-o", "new/all.h5", status=1)
    assert "ep_3.h5: Its result is FHW 7x8x10 uint16, but that of ep_1.h5 is FHW 6x8x10 uint16" in text
    assert "ep_4.h5: Its result is FHW 6x8x10 float32" in text
    assert "ep_5.h5: Its result is FWH" in text
    assert "ep_6.h5: It marks missing values by 7" in text
    assert "3 fit, 4 failed; the stack is not written" in text
    assert snapshot_directory(tmp_path) == before


def test_damaged_source_is_reported_and_no_stack_is_written(episode_files, export_command, stack_mode, tmp_path):
    corrupt_chunk("ep_2.h5", (2, 0, 0))
    before = snapshot_directory(tmp_path)
    assert "slabcut: ep_2.h5: " in export_command("ep_*.h5", "--stack", "-o", "all.h5", status=1)
    assert snapshot_directory(tmp_path) == before


def test_shell_expanded_sources_are_sorted_naturally(episode_files, export_command):
    for arguments, order in (
        (["ep_1.h5", "ep_10.h5", "ep_2.h5"], (1, 2, 10)),
        (["ep_1.h5", "ep_10.h5", "ep_2.h5", "--keep-order"], (1, 10, 2)),
        (["ep_10.h5", "ep_2.h5", "ep_1.h5"], (10, 2, 1)),
    ):
        export_command(*arguments, "--stack", "-o", "all.npy", "--overwrite")
        assert_bitwise_equal(np.load("all.npy"), np.stack([episode_files[episode_id] for episode_id in order]))


def test_stack_labels_its_sources_and_keeps_only_shared_metadata(demo_file, export_command):
    with h5py.File("robot.h5", "r+") as file:
        file["x"] = [0.5, 1.5, 2.5, 3.5]
        file["x"].make_scale("x")
        for episode_id in demo_file:
            camera = file[f"data/demo_{episode_id}/cam"]
            camera.attrs.update(robot="arm", operator=f"operator {episode_id}")
            camera.dims[2].attach_scale(file["x"])
    export_command("robot.h5::/data/demo_*/cam", "--stack", "--select", ":3, :, 1:", "-o", "all.zarr")
    with xarray.open_zarr("all.zarr") as actual:
        assert actual["source"].values.tolist() == [
            f"robot.h5::/data/demo_{episode_id}/cam" for episode_id in demo_file
        ]
        assert actual["x"].values.tolist() == [1.5, 2.5, 3.5]
        assert "time" not in actual.coords
        assert actual["data"].attrs["robot"] == "arm"
        assert actual["data"].attrs["slabcut_dropped"] == "operator"
        assert_bitwise_equal(actual["data"].values, np.stack([values[:3, :, 1:] for values in demo_file.values()]))


def test_differently_scaled_numbers_are_stacked_only_as_physical_values(episode_files, export_command, stack_mode):
    for episode_id in episode_files:
        with h5py.File(f"ep_{episode_id}.h5", "r+") as file:
            file["data"].attrs["scale_factor"] = episode_id + 0.5
    assert "--values physical" in export_command("ep_*.h5", "--stack", "-o", "all.h5", status=1)
    export_command("ep_*.h5", "--stack", "-o", "all.h5", "--values", "physical")
    assert_bitwise_equal(
        read_hdf5("all.h5"), np.stack([values * (episode_id + 0.5) for episode_id, values in episode_files.items()])
    )


def test_each_source_is_scaled_by_its_own_recorded_range(episode_files, export_command, stack_mode):
    write_hdf5("ep_2.h5", episode_files[2] * 10, labels="FHW")
    export_command("ep_*.h5", "--stack", "-o", "all.h5", "--dtype", "float32", "--cast", "scale")
    with h5py.File("all.h5") as file:
        assert file["data"].attrs["slabcut_scale_range"].tolist() == [[0, 11], [0, 110], [0, 11]]
        np.testing.assert_allclose(file["data"], np.stack(list(episode_files.values())) / 11, 1e-6)


def test_stack_named_as_source_is_not_replaced(episode_files, export_command):
    export_command("ep_*.h5", "--stack", "-o", "all.h5")
    assert "never changed" in export_command("all.h5", "ep_1.h5", "--stack", "-o", "all.h5", "--overwrite", status=1)
    assert "has no {stem}" in export_command("ep_*.h5", "--stack", "-o", "{stem}_all.h5", status=2)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files")
def test_number_of_open_sources_is_bounded(episode_files):
    sources = [shutil.copy("ep_1.h5", f"copy_{index}.h5") for index in range(60)]
    initial_count, counts = len(os.listdir("/proc/self/fd")), []

    def count_open_files(done, total):
        counts.append(len(os.listdir("/proc/self/fd")))

    export_many(sources, "all.h5", stack=True, workers=0, progress=count_open_files)
    assert max(counts) < initial_count + 40
    assert len(os.listdir("/proc/self/fd")) <= initial_count


@pytest.mark.parametrize("frame_count", [4, 3000])
def test_stack_records_the_frames_that_each_source_kept(tmp_path, monkeypatch, frame_count):
    monkeypatch.chdir(tmp_path)
    for index in range(2):
        write_hdf5(f"run_{index}.h5", np.arange(frame_count * 2.0).reshape(-1, 2) // 2 - index)
    recipe = from_array(np.ones((4, 2))).with_layout("FW").filter("min > 0").reduce("sum", axes=0).recipe
    export_many("run_*.h5", "out.h5", recipe, stack=True, workers=0)
    with h5py.File("out.h5") as file:
        indices = file["data"].attrs["slabcut_stacked_indices_F"]
    if frame_count == 4:
        assert indices.tolist() == [[1, 2, 3], [2, 3, -1]]
    else:
        assert indices.splitlines() == ["[1:3000,]", "[2:3000,]"]
