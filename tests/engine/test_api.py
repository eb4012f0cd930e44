"""`open_dataset` and `from_array`: naming a source, errors, and sharing a file with other readers and writers."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from slabcut.engine import SlabcutError, from_array, open_dataset
from slabcut.engine.formats.dispatch import split_source
from support.helpers import DEFLATE, assert_bitwise_equal, create_sample, read_hdf5, write_hdf5

VALUES = create_sample((6, 8, 8))


@pytest.fixture
def path(tmp_path):
    return write_hdf5(tmp_path / "in.h5", VALUES, (1, 8, 8), [DEFLATE])


@pytest.mark.parametrize(
    ("labels", "layout"),
    [
        ("FHW", "FHW"),
        (["time", " Y ", "x"], "TYX"),
        (["energy", "row", "column"], "?HW"),
        (["aa", "bb", "cc"], ""),
        ("", ""),
    ],
)
def test_dimension_labels_give_the_layout(tmp_path, labels, layout):
    with open_dataset(write_hdf5(tmp_path / "in.h5", VALUES, labels=labels)) as view:
        assert view.layout == layout


@pytest.mark.parametrize("name", ["a b.h5", "é.h5", "a::b.h5"])
def test_source_string_forms_open_the_dataset(tmp_path, name):
    write_hdf5(tmp_path / name, VALUES)
    for source in (
        f"{tmp_path / name}",
        f"{tmp_path / name}::/data",
        f"{tmp_path / name}::data",
        f' "{tmp_path / name}" :: /data\r\n',
    ):
        with open_dataset(source) as view:
            assert view.shape == VALUES.shape


def test_drive_letter_is_part_of_the_file_path():
    assert split_source(r"C:\my data\a.h5::/x/y") == (Path(r"C:\my data\a.h5"), "/x/y")
    assert split_source("C:/a.h5") == (Path("C:/a.h5"), None)


def test_dataset_names_may_have_special_characters_or_invalid_utf8(tmp_path):
    names = ["a::b", " b ", "é", "<b>x", "caf\udce9"]
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for index, name in enumerate(names):
            file[name.encode("utf-8", "surrogateescape")] = [index]
    for index, name in enumerate(names):
        with open_dataset(f"{tmp_path}/in.h5::/{name}") as view:
            assert view.read().tolist() == [index]
            assert repr(view).isprintable()
    with open_dataset(tmp_path / "in.h5", names) as view:
        assert view.read().ravel().tolist() == [0, 1, 2, 3, 4]


def test_file_without_dataset_path_requires_one_numeric_dataset(path):
    with h5py.File(path, "r+") as file:
        file["note"] = "text"
        file["alias"] = file["data"]
        file["loop"] = file["/"]
    open_dataset(path).close()
    with h5py.File(path, "r+") as file:
        file["group/other"] = [1, 2]
    with pytest.raises(SlabcutError, match=r"(?s)several datasets.*6x8x8 uint16.*/group/other"):
        open_dataset(path)
    with open_dataset(path, "group") as view:
        assert view.read().tolist() == [1, 2]


def test_open_error_names_the_cause(path, tmp_path):
    (tmp_path / "text.h5").write_text("hello")
    (tmp_path / "truncated.h5").write_bytes(path.read_bytes()[:1000])
    (tmp_path / "empty.h5").touch()
    (tmp_path / "old.nc").write_bytes(b"CDF\x01" + bytes(99))
    (tmp_path / "directory.h5").mkdir()
    with h5py.File(path, "r+") as file:
        file["cycle_a"], file["cycle_b"] = h5py.SoftLink("/cycle_b"), h5py.ExternalLink("in.h5", "/cycle_a")
        file["soft"], file["bad"] = h5py.SoftLink("/nowhere"), h5py.ExternalLink("truncated.h5", "/data")
        file["link"] = h5py.ExternalLink("gone.h5", "/x")
        file["null"] = h5py.Empty("f4")
    for source, cause in {
        "absent.h5": "absent.h5 cannot be opened: no such file",
        "text.h5": "text.h5 cannot be opened: it is not an HDF5 file",
        "truncated.h5": "truncated.h5 cannot be opened: it is truncated",
        "empty.h5": "empty.h5 cannot be opened: it is empty",
        "old.nc": "old.nc holds no numeric dataset",
        "directory.h5": "directory.h5 cannot be opened: it is a directory",
        "in.h5:/data": "named as in FILE::/path",
        "in.h5::/cycle_a": "form a cycle",
        "in.h5::/soft": "link to /nowhere",
        "in.h5::/bad": "truncated.h5 cannot be opened: it is truncated",
        "in.h5::/data/deeper": "There is no /data/deeper",
        "in.h5::/nothing": "There is no /nothing",
        "in.h5::/link": "link to gone.h5",
        "in.h5::/null": "holds no data",
    }.items():
        with pytest.raises(SlabcutError, match=cause):
            open_dataset(f"{tmp_path}/{source}")


def test_open_view_does_not_lock_the_file(path):
    with open_dataset(path) as view:
        assert_bitwise_equal(read_hdf5(path), view.read())
        subprocess.run([sys.executable, "-c", f"import h5py; h5py.File({str(path)!r}, 'r+').close()"], check=True)


def test_opens_file_that_another_process_has_open_for_writing(path):
    code = f"import h5py; file = h5py.File({str(path)!r}, 'r+'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with open_dataset(path) as view:
            assert_bitwise_equal(view.read(), VALUES)
        writer.communicate(b"\n")


@pytest.mark.parametrize("flags", [{"locking": False}, {"locking": True}, {"swmr": True}, {"driver": "core"}])
def test_opens_file_that_h5py_has_open_in_this_process(path, flags):
    with h5py.File(path, "r", **flags) as file:
        dataset = file["data"]
        for source in (path, dataset):
            with open_dataset(source) as view:
                assert_bitwise_equal(view.read(), VALUES)
        assert_bitwise_equal(dataset[()], VALUES)


def test_read_reflects_writes_by_this_process(path):
    with h5py.File(path, "r+") as file:
        for source in (file["data"], path):
            with open_dataset(source) as view:
                view.read()
                file["data"][2] += 1
                assert_bitwise_equal(view.read(), file["data"][()])
        assert file["data"].shape == VALUES.shape


def test_reading_after_close_is_an_error(path):
    with open_dataset(path) as view:
        view.read()
    with pytest.raises(SlabcutError, match="closed"):
        view[0].read()


def test_reads_and_exports_scalar_text_compound_subarray_and_empty_datasets(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["scalar"] = 2.5
        file["word"] = "hello"
        file["words"] = ["a", "bc", "def"]
        file["table"] = np.array([(1, 2.5), (3, 4.5)], [("a", "i4"), ("b", "f8")])
        file.create_dataset("vectors", (4,), "(2,3)i2")[...] = create_sample((4, 2, 3), "i2")
        file["empty"] = np.zeros((0, 3))
        for name, dataset in file.items():
            view, expected = open_dataset(dataset), dataset[...]
            assert_bitwise_equal(view.read(), expected)
            index = (slice(None, None, -1),) * expected.ndim
            assert_bitwise_equal(view[index].read(), expected[(*index, ...)])
            view.export(tmp_path / f"{name}.h5")
            np.testing.assert_array_equal(read_hdf5(tmp_path / f"{name}.h5"), expected)


def test_read_larger_than_memory_suggests_export():
    with pytest.raises(SlabcutError, match="export"):
        from_array(np.broadcast_to(np.uint8(0), (2**30, 2**30))).read()
