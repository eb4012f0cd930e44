"""Files that another program is writing with SWMR."""

import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from slabcut.engine import SourceChangedError, grown, open_dataset
from slabcut.engine.api import is_being_written
from slabcut.engine.formats.hdf5.catalog import listing
from slabcut.engine.formats.hdf5.files import open_file
from support.helpers import assert_bitwise_equal, write_hdf5

WRITER_SCRIPT = """
import sys, h5py, numpy as np
with h5py.File("live.h5", "w", libver="latest") as file:
    data = file.create_dataset("data", (0, 8), "i4", maxshape=(None, 8), chunks=(4, 8), compression="gzip")
    file.swmr_mode = True
    for _ in sys.stdin:
        data.resize(len(data) + 301, 0)
        data[-301:] = np.arange(len(data) - 301, len(data))[:, None]
        data.flush()
        print(flush=True)
"""


def create_rows(row_count):
    return np.arange(row_count, dtype="i4")[:, None].repeat(8, 1)


@pytest.fixture
def append_rows(tmp_path):
    """A function that makes a SWMR writer process append 301 rows to live.h5."""
    with subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT], stdin=-1, stdout=-1, cwd=tmp_path, bufsize=0
    ) as writer:

        def append_rows():
            writer.stdin.write(b"\n")
            assert writer.stdout.readline()

        append_rows()
        yield append_rows
    assert writer.returncode == 0


@pytest.mark.parametrize("name", ["live.h5", "link.h5"])
def test_grown_returns_the_appended_frames(tmp_path, append_rows, name):
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["data"] = h5py.ExternalLink("live.h5", "/data")
    with open_file(tmp_path / name) as browsed_file, open_dataset(tmp_path / name, "data") as other:
        view = open_dataset(tmp_path / name, layout="FW")[:, 2:]
        assert is_being_written(view)
        for row_count in (301, 602, 903):
            assert grown(view) is None
            assert_bitwise_equal(view.read(), create_rows(row_count)[:, 2:])
            append_rows()
            listing.read_details(browsed_file, listing.read_entry(browsed_file, "/data"))
            with view:
                grown_view = grown(view)
                assert_bitwise_equal(view.read(), create_rows(row_count)[:, 2:])
            view = grown_view
        with view:
            assert (view.layout, len(view)) == ("FW", 1204)
        assert_bitwise_equal(other.read(), create_rows(301))
    assert not [handle for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE) if handle.name.endswith(b"live.h5")]


def test_reopening_gives_the_current_length(tmp_path, append_rows):
    with open_dataset(tmp_path / "live.h5") as first:
        first.read()
        append_rows()
        with open_dataset(tmp_path / "live.h5") as second:
            assert_bitwise_equal(second.read(), create_rows(602))


def test_grown_follows_a_borrowed_dataset(tmp_path, append_rows):
    with h5py.File(tmp_path / "live.h5", swmr=True) as file:
        dataset = file["data"]
        view = open_dataset(dataset)
        for row_count in (602, 903):
            append_rows()
            with view:
                view = grown(view)
            assert_bitwise_equal(view.read(), create_rows(row_count))
        view.close()
        assert_bitwise_equal(dataset[()], create_rows(903))


def test_grown_follows_a_dataset_that_h5py_also_has_open(tmp_path, append_rows):
    with h5py.File(tmp_path / "live.h5", swmr=True) as file:
        dataset = file["data"]
        with open_dataset(tmp_path / "live.h5") as view:
            append_rows()
            with grown(view) as grown_view:
                assert_bitwise_equal(grown_view.read(), create_rows(602))
        assert_bitwise_equal(dataset[()], create_rows(301))


def test_stack_reads_a_part_that_is_being_written(tmp_path, append_rows):
    write_hdf5(tmp_path / "done.h5", create_rows(301), (4, 8))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["a"], file["b"] = (h5py.ExternalLink(name, "/data") for name in ("done.h5", "live.h5"))
    with open_dataset(tmp_path / "in.h5", "*") as view:
        assert_bitwise_equal(view.read(), np.stack([create_rows(301)] * 2))


def test_finished_file_does_not_grow(tmp_path):
    with open_dataset(write_hdf5(tmp_path / "in.h5", create_rows(3))) as view:
        assert (is_being_written(view), grown(view)) == (False, None)


@pytest.mark.parametrize("name", ["live.h5", "link.h5", "virtual.h5"])
def test_export_succeeds_while_frames_are_appended(tmp_path, append_rows, name):
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["data"] = h5py.ExternalLink("live.h5", "/data")
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout((301, 8), "i4")
        layout[...] = h5py.VirtualSource("live.h5", "data", (301, 8))[:301]
        file.create_virtual_dataset("data", layout)
    with open_dataset(tmp_path / name, "data") as view:
        append_rows()
        view.export(tmp_path / "out.npy", verify=True, progress=lambda *_: append_rows())
        assert_bitwise_equal(np.load(tmp_path / "out.npy"), create_rows(301))
        with pickle.loads(pickle.dumps(view[:301])) as copy:
            assert_bitwise_equal(copy.read(), create_rows(301))


def test_export_accepts_appends_to_a_part_opened_after_its_writer_exited(tmp_path):
    write_hdf5(tmp_path / "done.h5", create_rows(301), (4, 8))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        layout = h5py.VirtualLayout((602, 8), "i4")
        for index, name in enumerate(("done.h5", "live.h5")):
            layout[301 * index : 301 * (index + 1)] = h5py.VirtualSource(name, "data", (301, 8))[:301]
        file.create_virtual_dataset("data", layout)
    with subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT], stdin=-1, stdout=-1, cwd=tmp_path, bufsize=0
    ) as writer:
        writer.stdin.write(b"\n")
        assert writer.stdout.readline()
        with open_dataset(tmp_path / "in.h5") as view:
            writer.communicate(b"\n")
            view.export(tmp_path / "out.npy")
    assert_bitwise_equal(np.load(tmp_path / "out.npy"), np.concatenate([create_rows(301)] * 2))


def test_new_recording_in_the_same_file_is_not_an_append(tmp_path, append_rows):
    with open_dataset(tmp_path / "live.h5") as view:
        shutil.copyfile(write_hdf5(tmp_path / "new.h5", create_rows(3000) + 1, (4, 8)), tmp_path / "live.h5")
        with pytest.raises(SourceChangedError):
            view.export(tmp_path / "out.npy")
        with open_dataset(tmp_path / "live.h5") as new_view:
            assert_bitwise_equal(new_view.read(), create_rows(3000) + 1)
