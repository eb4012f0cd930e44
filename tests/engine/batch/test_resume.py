"""Format- and source-specific cases of `skip_existing`. `contracts/test_writers.py` has those for every format."""

import errno
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from slabcut.engine import Recipe, SlabcutError, SourceChangedError, export_many, open_dataset
from slabcut.engine.operators.recipe import Step
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, write_hdf5

VALUES = create_sample((4, 16, 16))


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("day1", "day2"):
        os.mkdir(directory)
        write_hdf5(f"{directory}/scan.h5", VALUES, labels="ZYX")


def run_batch(source, output, selection=":", **options):
    """Run a batch with `skip_existing` and `overwrite`, and return the sources' statuses joined by spaces."""
    recipe = Recipe((Step.from_arguments("select", selection=selection),))
    report = export_many(source, output, recipe, skip_existing=True, overwrite=True, workers=0, **options)
    return " ".join(outcome.status for outcome in report.outcomes)


def test_different_dataset_or_packing_is_not_skipped():
    with h5py.File("day1/scan.h5", "r+") as file:
        file["other"] = ~VALUES
    for dataset_path, packed in (("data", None), ("other", None), ("other", "lz4")):
        for expected in ("written", "skipped"):
            assert run_batch(f"day1/scan.h5::/{dataset_path}", "out.h5", packed=packed) == expected


def test_single_export_is_skipped_until_npy_is_modified():
    with open_dataset("day1/scan.h5") as view:
        view.select(":").export("out.npy")
    assert run_batch("day1/scan.h5", "out.npy") == "skipped"
    np.save("out.npy", ~VALUES)
    os.utime("out.npy", (0, 0))
    assert run_batch("day1/scan.h5", "out.npy") == "written"


@pytest.mark.parametrize("output", ["out.npy", "out.csv"])
def test_values_are_compared_on_a_file_system_without_extended_attributes(output, monkeypatch):
    def raise_not_supported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for name in ("setxattr", "getxattr"):
        monkeypatch.setattr(os, name, raise_not_supported, raising=False)
    statuses = [run_batch("day1/scan.h5", output, selection) for selection in ("0", "0", "1")]
    assert statuses == ["written", "skipped", "written"]


def test_lost_zarr_chunk_is_distinguished_from_zero_chunk():
    write_hdf5("day1/scan.h5", VALUES * (np.arange(4, dtype="u2") > 0)[:, None, None], (1, 16, 16))
    assert [run_batch("day1/scan.h5", "out.zarr") for _ in range(2)] == ["written", "skipped"]
    assert not os.path.exists("out.zarr/data/c/0/0/0")
    for damage in (Path.unlink, lambda path: path.write_bytes(b"")):
        damage(Path("out.zarr/data/c/2/0/0"))
        assert run_batch("day1/scan.h5", "out.zarr") == "written"


@pytest.mark.parametrize("stack", [False, True])
def test_png_frames_are_skipped_only_if_all_exist(stack):
    assert [run_batch("day1/scan.h5", "out.png", stack=stack) for _ in range(2)] == ["written", "skipped"]
    os.remove("out_frames/0002.png")
    with pytest.raises(SlabcutError, match="never replaced"):
        run_batch("day1/scan.h5", "out.png", stack=stack)


@pytest.mark.parametrize("output", ["out.h5", "out.zarr", "out.tif", "out.npy"])
def test_stack_fingerprint_covers_every_source(output):
    shutil.copytree("day2", "day3")
    for _ in ("first run", "the middle source was rewritten"):
        for expected in ("written", "skipped"):
            assert run_batch("day*/scan.h5", output, stack=True) == " ".join([expected] * 3)
        write_hdf5("day2/scan.h5", ~VALUES, labels="ZYX")


def test_stack_fails_when_source_changes():
    def modify_source(done, total):
        if done == total:
            write_hdf5("day2/new.h5", ~VALUES, labels="ZYX")
            os.replace("day2/new.h5", "day2/scan.h5")

    with pytest.raises(SourceChangedError, match="day2"):
        export_many("day*/scan.h5", "out.h5", stack=True, workers=0, progress=modify_source)
    assert sorted(os.listdir()) == ["day1", "day2"]


def test_only_the_changed_source_of_a_shared_container_is_written_again():
    assert run_batch("day*/scan.h5", "out.h5::/{folder}") == "written written"
    write_hdf5("day2/scan.h5", ~VALUES, labels="ZYX")
    assert run_batch("day*/scan.h5", "out.h5::/{folder}") == "skipped written"
    assert_bitwise_equal(read_hdf5("out.h5", "day2"), ~VALUES)
    assert run_batch("day*/scan.h5", "out.h5::/{folder}") == "skipped skipped"


@pytest.mark.parametrize("kind", ["eiger", "virtual", "overlapping", "raw"])
@pytest.mark.parametrize("stack", [False, True])
def test_output_is_rewritten_once_missing_part_exists(kind, stack):
    with h5py.File("master.h5", "w") as file:
        layout = h5py.VirtualLayout((8, 16, 16), VALUES.dtype)
        for index, name in enumerate(("day1/scan.h5", "late")):
            layout[4 * index : 4 * index + 4] = h5py.VirtualSource(name, "data", VALUES.shape)
            file[f"entry/data/data_00000{index + 1}"] = h5py.ExternalLink(name, "/data")
        file.create_virtual_dataset("virtual", layout)
        layout[:4] = h5py.VirtualSource("day2/scan.h5", "data", VALUES.shape)
        file.create_virtual_dataset("overlapping", layout)
        file.create_dataset("raw", VALUES.shape, VALUES.dtype, external=[("late", 0, VALUES.nbytes)])
    source, options = f"master.h5::/{kind.replace('eiger', 'entry')}", {"allow_missing": True, "stack": stack}
    assert [run_batch(source, "out.npy", **options) for _ in range(2)] == ["written", "skipped"]
    Path("late").write_bytes(VALUES.tobytes()) if kind == "raw" else write_hdf5("late", VALUES)
    assert [run_batch(source, "out.npy", **options) for _ in range(2)] == ["written", "skipped"]
    assert_bitwise_equal(np.load("out.npy").reshape(-1, 16, 16)[-4:], VALUES)
