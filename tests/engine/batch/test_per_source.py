"""Batches with one output for each source."""

import os
import shutil
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
import zarr

from slabcut.engine import BatchError, CancelledError, SlabcutError, UsageError, export_many, open_dataset
from support.helpers import (
    CORPUS_DIRECTORY,
    assert_bitwise_equal,
    create_sample,
    read_hdf5,
    requires_corpus,
    snapshot_directory,
    write_hdf5,
)


def test_relative_slices_resolve_for_each_source(episode_files, export_command):
    episode_files[2] = create_sample((6, 16, 10))
    write_hdf5("ep_2.h5", episode_files[2], labels="FHW")
    assert "3 sources: 3 written" in export_command("ep_*.h5", "--select", "H=50%:", "-o", "new/cuts/{stem}.h5")
    for episode_id, values in episode_files.items():
        assert_bitwise_equal(read_hdf5(f"new/cuts/ep_{episode_id}.h5"), values[:, values.shape[1] // 2 :])
    assert len(os.listdir("new/cuts")) == 3


def test_dry_run_lists_outputs_in_natural_order_and_writes_nothing(episode_files, export_command, tmp_path):
    before = snapshot_directory(tmp_path)
    lines = export_command("ep_*.h5", "--select", "F=:3", "-o", "out/{ Stem }.npy", "--dry-run").splitlines()
    stems = ("ep_1", "ep_2", "ep_10")
    assert lines[:3] == [f"{stem}.h5 -> {Path(f'out/{stem}.npy')}: FHW 3x8x10 uint16, 480 bytes" for stem in stems]
    assert snapshot_directory(tmp_path) == before


def test_failed_sources_are_listed_and_others_are_written(episode_files, export_command):
    Path("ep_2.h5").write_bytes(b"junk")
    write_hdf5("ep_3.h5", create_sample((6, 8, 9)))
    text = export_command("ep_*.h5", "-o", "out/{stem}.h5", "gone.h5", "--expect", "?,8,10", status=1)
    assert "5 sources: 2 written, 3 failed" in text
    assert "ep_3.h5: The shape is 6x8x9, but ?x8x10 was expected" in text
    assert "not an HDF5 file" in text
    assert "gone.h5: " in text
    assert sorted(os.listdir("out")) == ["ep_1.h5", "ep_10.h5"]


def test_glob_patterns_expand_and_existing_names_are_literal(episode_files, export_command):
    assert "No file matches" in export_command("run_*.h5", "-o", "{stem}.npy", status=1)
    assert "No dataset in ep_1.h5 matches" in export_command("ep_*.h5::/cam*", "-o", "{dataset}.npy", status=1)
    os.makedirs("night [2]/deep")
    shutil.copy("ep_10.h5", "night [2]/deep/ep_[12].h5")
    shutil.copy("ep_1.h5", "night [2]/deep/ep_1.h5")
    export_command("night [2]/deep/ep_[12].h5", "-o", "literal.npy")
    assert_bitwise_equal(np.load("literal.npy"), episode_files[10])
    assert "2 written" in export_command("night [2]/**/*.h5", "-o", "{folder}_{stem}_{dataset}.npy")
    assert_bitwise_equal(np.load("deep_ep_1_data.npy"), episode_files[1])


def test_colliding_outputs_are_rejected_before_any_work(episode_files, demo_file, export_command, tmp_path):
    os.mkdir("b")
    shutil.copy("ep_1.h5", "b/EP_1.h5")
    before = snapshot_directory(tmp_path)
    assert "Put {stem} in" in export_command("ep_*.h5", "-o", "out/all.h5", status=2)
    text = export_command("ep_1.h5", "b/EP_1.h5", "-o", "out/{stem}.h5", status=2)
    assert "but for letter case" in text
    assert "{folder}" in text
    assert "letter case" in export_command("ep_1.h5", "b/EP_1.h5", "-o", "out/{stem}.h5::/{folder}", status=2)
    text = export_command("robot.h5::/data/demo_*/cam", "-o", "{stem}.npy", status=2)
    assert "{dataset}" in text
    assert "--stack" in text
    assert snapshot_directory(tmp_path) == before


def test_dataset_names_cannot_escape_output_directory(tmp_path, export_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["..", "~", "a:b|c", "a\nb", "__x", "{stem}", "..\\..\\up"]
    with h5py.File("...h5", "w") as file:
        for index, name in enumerate(names):
            file[name] = [index]
    export_command("...h5::/*", "-o", "out/{dataset}/cut.npy")
    export_command("...h5::/*", "-o", "out/all.zarr::/{dataset}")
    assert sorted(os.listdir()) == ["...h5", "out"]
    assert sorted(np.load(path)[0] for path in Path("out").glob("*/cut.npy")) == list(range(len(names)))
    assert sorted(array[0] for _, array in zarr.open_group("out/all.zarr").arrays()) == list(range(len(names)))


def test_output_never_replaces_a_source(episode_files, export_command, tmp_path):
    with h5py.File("linking.h5", "w") as file:
        file["data"] = h5py.ExternalLink("ep_1_raw.h5", "data")
    shutil.copy("ep_2.h5", "ep_1_raw.h5")
    before = snapshot_directory(tmp_path)
    for sources, output in (
        (["ep_*.h5"], "{stem}.h5"),
        (["ep_*.h5"], "{stem}0.h5"),
        (["ep_*.h5"], "ep_2.h5::/{stem}"),
        (["ep_1.h5", "linking.h5"], "{stem}_raw.h5"),
    ):
        assert "a source is never changed" in export_command(*sources, "-o", output, "--overwrite", status=1)
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize("output", [["{stem}_cut.h5"], ["all.h5::/{stem}"], ["all.h5", "--stack"]])
def test_second_run_excludes_earlier_outputs_from_sources(episode_files, export_command, output):
    export_command("*.h5", "-o", *output)
    names = sorted(os.listdir())
    text = export_command("*.h5", "-o", *output, "--skip-existing")
    assert "3 sources: 3 skipped" in text
    assert "Left out of the sources" in text
    assert "3 sources" in export_command("*.h5", "-o", *output, "--overwrite")
    assert sorted(os.listdir()) == names


@pytest.mark.parametrize("suffix", ["h5", "npy"])
def test_resume_reports_missing_complete_and_truncated_outputs(episode_files, export_command, suffix):
    arguments = ("ep_*.h5", "--select", "0", "-o", f"out/{{stem}}.{suffix}")
    export_command(*arguments)
    assert "3 failed" in export_command(*arguments, status=1)
    damaged, before = Path(f"out/ep_2.{suffix}"), snapshot_directory(Path("out"))
    os.remove(f"out/ep_1.{suffix}")
    os.truncate(damaged, damaged.stat().st_size * 3 // 4)
    text = export_command(*arguments, "--skip-existing", status=1)
    assert "1 written, 1 skipped as done, 1 failed" in text
    assert ("remove it" if suffix == "h5" else "incomplete") in text
    if suffix == "h5":
        damaged.write_bytes(b"")  # as a power failure leaves it
    assert "1 written, 2 skipped" in export_command(*arguments, "--skip-existing", "--overwrite")
    assert snapshot_directory(Path("out")) == before


@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_output_of_different_recipe_is_not_skipped(episode_files, export_command, suffix):
    export_command("ep_*.h5", "--select", "0", "-o", f"out/{{stem}}.{suffix}")
    assert "3 skipped" in export_command("ep_*.h5", "--select", "0", "-o", f"out/{{stem}}.{suffix}", "--skip-existing")
    assert "3 failed" in export_command(
        "ep_*.h5", "--select", "1", "-o", f"out/{{stem}}.{suffix}", "--skip-existing", status=1
    )


def load_with_xarray(path, name):
    """Return the variable at the path `name` in the HDF5 file or Zarr store `path`."""
    group, _, name = name.rpartition("/")
    if path.endswith("zarr"):
        with xarray.open_zarr(path, group=group or None) as actual:
            return actual[name].load()
    with xarray.open_dataset(path, group=group or None, engine="h5netcdf") as actual:
        return actual[name].load()


@pytest.mark.parametrize("path", ["all.h5", "all.zarr"])
def test_datasets_merge_into_one_container_with_their_coordinates(demo_file, export_command, path):
    export_command("robot.h5::/data/demo_*/cam", "--select", "1:", "-o", f"{path}::/{{dataset}}", "--verify")
    for episode_id, values in demo_file.items():
        export_command(f"robot.h5::/data/demo_{episode_id}/cam", "-o", f"demo_{episode_id}.h5")
        actual = load_with_xarray(path, f"data/demo_{episode_id}/cam")
        assert_bitwise_equal(actual.values, values[1:])
        assert actual["time"].values.tolist() == [100 * episode_id + frame for frame in range(1, len(values))]
    for start in (1, 2):  # first added to one group, and then replaced
        export_command("demo_*.h5", "--select", f"{start}:", "-o", f"{path}::/flat/{{stem}}", "--overwrite")
        for episode_id, values in demo_file.items():
            actual = load_with_xarray(path, f"flat/demo_{episode_id}")
            assert_bitwise_equal(actual.values, values[start:])
            assert actual[actual.dims[0]].values[0] == 100 * episode_id + start
            assert actual.dims[0] == ("time" if episode_id == 1 else f"demo_{episode_id}_time")
    assert_bitwise_equal(load_with_xarray(path, "data/demo_1/cam").values, demo_file[1][1:])
    assert not [name for name in os.listdir() if name.endswith(".part")]


def test_packed_sequences_and_large_attributes_merge_into_one_file(episode_files, export_command):
    with h5py.File("ep_2.h5", "w") as file:
        file.create_dataset("data", data=episode_files[2], track_order=True).attrs.update(
            table=np.arange(20_000), note="x"
        )
    export_command("ep_*.h5", "-o", "all.h5::/{stem}", "--packed", "lz4")
    for episode_id, values in episode_files.items():
        with open_dataset(f"all.h5::/ep_{episode_id}") as view:
            assert_bitwise_equal(view.read(), values)
    with h5py.File("all.h5") as file:
        assert (file["ep_2"].attrs["table"][-1], file["ep_2"].attrs["note"]) == (19_999, "x")


@pytest.mark.parametrize("output", ["out/{stem}.h5", "out/all.h5::/{stem}", "out/all.zarr::/{stem}"])
def test_cancelled_batch_keeps_complete_outputs_and_resumes(episode_files, output):
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        export_many("ep_*.h5", output, workers=0, cancel=cancel, progress=lambda done, total: cancel.set())
    assert len(os.listdir("out")) == 1
    report = export_many("ep_*.h5", output, workers=0, skip_existing=True)
    assert [outcome.status for outcome in report.outcomes] == ["skipped", "written", "written"]


def test_container_is_copied_once_and_keeps_its_contents(episode_files, export_command, monkeypatch):
    with h5py.File("all.h5", "w") as file:
        file["unrelated"], file["ep_2/inner"] = [1], [2]
    copies, copy = [], shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copies.append(copy(*paths)))
    assert "has a group at /ep_2" in export_command("ep_*.h5", "-o", "all.h5::/{stem}", "--overwrite", status=1)
    assert len(copies) == 1
    assert (read_hdf5("all.h5", "unrelated"), read_hdf5("all.h5", "ep_2/inner")) == ([1], [2])
    assert_bitwise_equal(read_hdf5("all.h5", "ep_10"), episode_files[10])


def test_container_is_unchanged_after_write_error(episode_files, export_command, monkeypatch, tmp_path):
    write_hdf5("all.h5", create_sample((2,)))
    before, copy = snapshot_directory(tmp_path), h5py.Group.copy

    def copy_until_disk_is_full(group, source, name):
        if name == "ep_2":
            raise OSError(28, "full")
        copy(group, source, name)

    monkeypatch.setattr(h5py.Group, "copy", copy_until_disk_is_full)
    text = export_command("ep_*.h5", "-o", "all.h5::/{stem}", status=1)
    assert text.count("No space left") == 3
    assert snapshot_directory(tmp_path) == before


def test_export_many_raises_after_other_sources_finish(episode_files):
    with open_dataset("ep_1.h5") as view:
        recipe = view[::2].recipe
    with pytest.raises(BatchError, match=r"gone\.h5") as error_info:
        export_many(["gone.h5", Path("ep_2.h5")], "{stem}.npy", recipe, workers=0)
    assert [outcome.status for outcome in error_info.value.report.outcomes] == ["failed", "written"]
    assert_bitwise_equal(np.load("ep_2.npy"), episode_files[2][::2])
    for sources, options in (([], {}), (5, {}), ([5], {}), ("ep_*", {"workers": -1}), ("ep_*", {"compression": "x"})):
        with pytest.raises(UsageError):
            export_many(sources, "{stem}.npy", **options)
    with pytest.raises(SlabcutError, match="cannot be written"):
        export_many("ep_*.h5", "ep_1.h5/{stem}.npy", workers=0)


def test_malformed_request_is_reported_once(episode_files, export_command):
    assert export_command("ep_*.h5", "--select", "H=1-2", "-o", "{stem}.npy", status=2).count("slabcut:") == 1


def test_overlong_name_fails_only_its_source(tmp_path, export_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("a.h5", "w") as file:
        file["long" * 80], file["short"] = [1], [2]
    assert "1 written, 1 failed" in export_command("a.h5::/*", "-o", "{dataset}.h5::/x", "--overwrite", status=1)


def test_missing_parts_are_filled_only_on_request(episode_files, export_command):
    layout = h5py.VirtualLayout((2, 6, 8, 10), "u2")
    for row, name in enumerate(("ep_1.h5", "gone.h5")):
        layout[row] = h5py.VirtualSource(name, "data", (6, 8, 10))
    with h5py.File("joined.h5", "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=9)
    for output in ("one.npy", "{stem}.npy"):
        assert "--allow-missing" in export_command("joined.h5", "-o", output, status=1)
        export_command("joined.h5", "-o", output, "--allow-missing")
    for name in ("one.npy", "joined.npy"):
        assert_bitwise_equal(np.load(name), np.stack([episode_files[1], np.full_like(episode_files[1], 9)]))


def test_sibling_pattern_or_list_is_one_sequence(demo_file, export_command):
    with h5py.File("frames.h5", "w") as file:
        for index in (10, 2):
            file[f"frame_{index}"], file[f"t{index}/cam"] = [index], [-index]
    export_command("frames.h5::/frame_*", "-o", "siblings.npy")
    export_command("frames.h5::/t*/cam,", "-o", "listed.npy")
    assert (np.load("siblings.npy").tolist(), np.load("listed.npy").tolist()) == ([[2], [10]], [[-2], [-10]])


@requires_corpus
def test_climatology_selection_opens_in_xarray_with_coordinates(tmp_path, export_command):
    source = CORPUS_DIRECTORY / "coads_climatology.nc4"
    export_command(f"{source}::/SST", "--select", "T=2:8:2, lat.value=-30:30, X=170:10:-3", "-o", tmp_path / "sst.zarr")
    with (
        xarray.open_dataset(source, decode_times=False, engine="h5netcdf") as original,
        xarray.open_zarr(tmp_path / "sst.zarr", decode_times=False) as actual,
    ):
        expected = original["SST"].isel(TIME=slice(2, 8, 2), COADSX=slice(170, 10, -3)).sel(COADSY=slice(-30, 30))
        xarray.testing.assert_equal(actual["data"].load(), expected)
