"""Sources that change while they are open, and files of the same name in the working directory."""

import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from slabcut.engine import MissingDataError, SlabcutError, SourceChangedError, from_array, open_dataset
from support.helpers import assert_bitwise_equal, create_sample, pack_frames, write_hdf5

VALUES = create_sample((4, 6, 8))


def write_part(path, values=VALUES):
    """Rewrite `path` in place, as another process would: this one cannot truncate a file that it has open."""
    scratch_path = Path(path).with_name("scratch.h5")
    write_hdf5(scratch_path, values, (1, *values.shape[1:]), compression="gzip", maxshape=(None, *values.shape[1:]))
    previous_mtime_ns = os.stat(path).st_mtime_ns if os.path.exists(path) else None
    shutil.copyfile(scratch_path, path)
    while os.stat(path).st_mtime_ns == previous_mtime_ns:  # until the file system's clock ticks
        os.utime(path)
    scratch_path.unlink()


def create_virtual(file, name, source_name, *, overlaps=False):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    source = h5py.VirtualSource(source_name, "data", VALUES.shape)
    layout[:3] = source[:3]
    layout[3 - overlaps :] = source[3 - overlaps :]  # libhdf5 itself reads overlapping mappings
    file.create_virtual_dataset(name, layout, fillvalue=9)


def create_unlimited_virtual(file, pattern, *, is_numbered=False):
    frame, unlimited = VALUES.shape[1:], h5py.h5s.UNLIMITED
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space = h5py.h5s.create_simple(VALUES.shape, (unlimited, *frame))
    block_length = len(VALUES) if is_numbered else 1
    space.select_hyperslab((0, 0, 0), (unlimited, 1, 1), (block_length, 1, 1), (block_length, *frame))
    properties.set_virtual(space, pattern, b"data", h5py.h5s.create_simple(VALUES.shape) if is_numbered else space)
    h5py.h5d.create(file.id, b"data", h5py.h5t.py_create(VALUES.dtype), space, properties)


def create_source(directory, kind):
    """Return the name of a source with the values of `directory`/part0.h5."""
    directory.mkdir(exist_ok=True)
    write_part(directory / "part0.h5")
    if kind == "plain":
        return f"{directory}/part0.h5::/data"
    link = h5py.ExternalLink("part0.h5", "/data")
    with h5py.File(directory / "middle.h5", "w") as middle, h5py.File(directory / "master.h5", "w") as file:
        match kind:
            case "link":
                file["data"] = link
            case "stack":
                file["data/frames"] = link
            case "eiger":
                file["entry/data/data_000001"] = link
            case "virtual" | "overlapping":
                create_virtual(file, "data", "part0.h5", overlaps=kind == "overlapping")
            case "unlimited":
                create_unlimited_virtual(file, b"part0.h5")
            case "numbered":
                create_unlimited_virtual(file, b"part%b.h5", is_numbered=True)
            case "nested":
                create_virtual(middle, "data", "part0.h5")
                create_virtual(file, "data", "middle.h5")
            case "virtual link" | "overlapping link":
                middle["data"] = link
                create_virtual(file, "data", "middle.h5", overlaps=kind == "overlapping link")
    return f"{directory}/master.h5::" + {"stack": "/data/*", "eiger": "/entry/data"}.get(kind, "/data")


def read_frames(view):
    return view.read().reshape(-1, *VALUES.shape[1:])


KINDS = ["plain", "link", "stack", "eiger", "virtual", "overlapping", "unlimited", "numbered", "nested", "virtual link"]


@pytest.mark.parametrize("kind", KINDS)
def test_changed_file_fails_the_export_and_a_new_view_has_the_new_values(tmp_path, kind):
    source, output = create_source(tmp_path, kind), tmp_path / "out.npy"
    with open_dataset(source) as old_view:
        assert_bitwise_equal(read_frames(old_view), VALUES)
        for seed in (1, 2):
            expected = create_sample(VALUES.shape, seed=seed, noise=True)
            write_part(tmp_path / "part0.h5", expected)
            with pytest.raises(SourceChangedError, match=r"part0\.h5 has changed"):
                old_view.export(output)
            assert not list(tmp_path.glob("*out*"))
            with open_dataset(source) as new_view:
                new_view.export(output, verify=True)
            assert_bitwise_equal(np.load(output).reshape(VALUES.shape), expected)
            output.unlink()
    assert not [file for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE) if bytes(tmp_path) in file.name]


@pytest.mark.parametrize("kind", KINDS)
def test_change_during_an_export_leaves_no_output(tmp_path, kind):
    with open_dataset(create_source(tmp_path, kind)) as view, pytest.raises(SourceChangedError, match="part0"):
        view.export(tmp_path / "out.h5", progress=lambda done, _: done or write_part(tmp_path / "part0.h5", ~VALUES))
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("kind", ["plain", "link", "eiger", "unlimited"])
@pytest.mark.parametrize("opener", ["slabcut", "h5py"])
def test_new_view_has_the_current_shape_while_an_older_handle_is_open(tmp_path, kind, opener):
    source, expected = create_source(tmp_path, kind), create_sample((9, 6, 8))
    with open_dataset(source) if opener == "slabcut" else h5py.File(tmp_path / "part0.h5") as old:
        old_array = old if opener == "slabcut" else old["data"]
        assert_bitwise_equal(np.asarray(old_array), VALUES)
        write_part(tmp_path / "part0.h5", expected)
        with open_dataset(source) as view:
            assert_bitwise_equal(view.read(), expected)
        assert len(old_array) == len(VALUES)


def test_views_of_a_changed_file_share_one_descriptor(tmp_path):
    source = create_source(tmp_path, "plain")
    with open_dataset(source):
        write_part(tmp_path / "part0.h5", ~VALUES)
        with open_dataset(source) as first, open_dataset(source) as second:
            assert first.expression.source.dataset.id.fileno == second.expression.source.dataset.id.fileno


@pytest.mark.parametrize("kind", ["plain", "link", "eiger", "virtual", "overlapping"])
def test_pickled_view_rejects_a_changed_source(tmp_path, kind):
    with open_dataset(create_source(tmp_path, kind)) as view:
        pickled = pickle.dumps(view)
    assert_bitwise_equal(pickle.loads(pickled).read(), VALUES)  # which leaves the source open for the next task
    write_part(tmp_path / "part0.h5", ~VALUES)
    for _ in ("source left open", "source opened again"):
        with pytest.raises(SourceChangedError, match="part0"):
            pickle.loads(pickled).read()


def test_write_with_restored_mtime_is_a_change_and_chmod_is_not(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", VALUES)
    with open_dataset(path) as view:
        path.chmod(0o600)
        view.export(tmp_path / "first.npy")
    with open_dataset(path) as view:
        before = path.stat()
        while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock ticks
            shutil.copyfile(write_hdf5(tmp_path / "other.h5", ~VALUES), path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(SourceChangedError):
            view.export(tmp_path / "second.npy")


@pytest.mark.parametrize("kind", ["eiger", "virtual"])
def test_only_changes_to_selected_parts_fail_the_export(tmp_path, kind):
    layout = h5py.VirtualLayout((12, 6, 8), VALUES.dtype)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        for index in range(3):
            layout[4 * index : 4 * index + 4] = h5py.VirtualSource(f"part{index}.h5", "data", VALUES.shape)
            file[f"entry/data/data_00000{index + 1}"] = h5py.ExternalLink(f"part{index}.h5", "/data")
        file.create_virtual_dataset("virtual", layout)
    for index in range(2):
        write_part(tmp_path / f"part{index}.h5")
    with open_dataset(tmp_path / "master.h5", kind.replace("eiger", "entry"), allow_missing=True) as view:
        for index in (1, 2):
            write_part(tmp_path / f"part{index}.h5", create_sample(VALUES.shape, noise=True))
        view[:4].export(tmp_path / "first.npy")
        assert_bitwise_equal(np.load(tmp_path / "first.npy"), VALUES)
        for start, message in ((4, r"part1\.h5 has changed"), (8, r"part2\.h5 has appeared")):
            with pytest.raises(SourceChangedError, match=message):
                view[start : start + 4].export(tmp_path / "other.npy")


def test_raw_storage_size_tables_and_coordinates_belong_to_the_identity(tmp_path):
    (tmp_path / "raw.bin").write_bytes(VALUES.tobytes())
    blob, _, sizes = pack_frames(VALUES)
    write_hdf5(tmp_path / "sizes.h5", np.array(sizes))
    write_hdf5(tmp_path / "time.h5", np.arange(4.0))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("raw", VALUES.shape, VALUES.dtype, external=[("raw.bin", 0, VALUES.nbytes)])
        file["blob"], file["sizes"] = blob, h5py.ExternalLink("sizes.h5", "/data")
        file["scan/data"], file["scan/time"] = VALUES, h5py.ExternalLink("time.h5", "/data")
        file["scan"].attrs.update(NX_class="NXdata", signal="data", axes=["time", ".", "."])
    for dataset_path, name in (("raw", "raw.bin"), ("blob", "sizes.h5"), ("scan/data", "time.h5")):
        with open_dataset(tmp_path / "in.h5", dataset_path) as view:
            frames = view.inflate((6, 8), "u2", chunk_sizes="sizes") if dataset_path == "blob" else view
            assert_bitwise_equal(frames.read(), VALUES)
            with (tmp_path / name).open("ab") as file:
                file.write(b"\0")
            with pytest.raises(SourceChangedError, match=name):
                frames.export(tmp_path / "out.npy")


def test_new_view_has_the_current_linked_coordinates(tmp_path):
    write_hdf5(tmp_path / "time.h5", np.arange(4.0))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["scan/data"], file["scan/time"] = VALUES, h5py.ExternalLink("time.h5", "/data")
        file["scan"].attrs.update(NX_class="NXdata", signal="data", axes=["time", ".", "."])
    with h5py.File(tmp_path / "time.h5") as old_file:
        old_dataset = old_file["data"]
        old_dataset[()]
        write_part(tmp_path / "time.h5", np.arange(10.0, 14.0))
        with open_dataset(tmp_path / "in.h5", "scan/data") as view:
            assert_bitwise_equal(view.select("time.value=11:12").read(), VALUES[1:3])


@pytest.mark.parametrize("kind", ["h5py", "memmap"])
def test_writes_by_the_caller_fail_only_a_running_export(tmp_path, kind):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        if kind == "h5py":
            array = file.create_dataset("data", data=VALUES, compression="gzip")
            view = open_dataset(array)
        else:
            array = np.memmap(tmp_path / "in.bin", VALUES.dtype, "w+", shape=VALUES.shape)
            view = from_array(array)
        array[...] = ~VALUES
        view.export(tmp_path / "first.npy", verify=True)
        assert_bitwise_equal(np.load(tmp_path / "first.npy"), ~VALUES)

        def modify_source(*_):
            if kind == "h5py":
                array[...] = create_sample(VALUES.shape, noise=True)
            else:
                with (tmp_path / "in.bin").open("ab") as raw_file:
                    raw_file.write(b"\0")

        with pytest.raises(SourceChangedError):
            view.export(tmp_path / "second.npy", progress=modify_source)


@pytest.mark.parametrize("kind", [*KINDS[1:], "overlapping link"])
def test_missing_file_is_never_resolved_in_the_working_directory(tmp_path, monkeypatch, kind):
    create_source(tmp_path / "run1", kind)
    source = create_source(tmp_path / "run2", kind)
    (tmp_path / "run2/part0.h5").unlink()
    monkeypatch.chdir(tmp_path / "run1")
    with pytest.raises(SlabcutError, match=r"part0\.h5"), open_dataset(source) as view:
        view.read()
    if kind in ("virtual", "virtual link"):
        with open_dataset(source, allow_missing=True) as view:
            assert_bitwise_equal(view.read(), np.full_like(VALUES, 9))
    elif kind not in ("link", "stack", "eiger"):
        with open_dataset(source, allow_missing=True) as view, pytest.raises(SlabcutError, match="working directory"):
            view.read()


def test_linked_coordinates_are_never_taken_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hdf5("time.h5", np.arange(4.0))
    os.mkdir("run")
    with h5py.File("run/in.h5", "w") as file:
        file["scan/data"], file["scan/time"] = VALUES, h5py.ExternalLink("time.h5", "/data")
        file["scan"].attrs.update(NX_class="NXdata", signal="data", axes=["time", ".", "."])
    with open_dataset("run/in.h5", "scan/data") as view:
        assert view.expression.source.metadata.axes[0].coordinates is None


def test_raw_storage_is_never_taken_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    Path("raw.bin").write_bytes((~VALUES).tobytes())
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", VALUES.shape, VALUES.dtype, external=[("raw.bin", 0, VALUES.nbytes)])
        create_virtual(file, "virtual", ".", overlaps=True)
    with open_dataset(tmp_path / "in.h5", "data") as view, pytest.raises(MissingDataError):
        view.read()
    (tmp_path / "raw.bin").write_bytes(VALUES.tobytes())
    with open_dataset(tmp_path / "in.h5", "data") as view:
        assert_bitwise_equal(view.read(), VALUES)
    with open_dataset(tmp_path / "in.h5", "virtual") as view, pytest.raises(SlabcutError, match="working directory"):
        view.read()
