"""Virtual datasets and raw storage in other files, against h5py."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import MissingDataError, OutsideDataError, SlabcutError, open_dataset
from slabcut.engine.formats.hdf5.stacks.part_reader import PartReader
from slabcut.engine.sources.base import ArrayReader
from support.helpers import (
    CORPUS_DIRECTORY,
    DEFLATE,
    assert_bitwise_equal,
    create_index_strategy,
    create_sample,
    read_hdf5,
    read_with_decoders,
    requires_corpus,
    write_hdf5,
)

VALUES = create_sample((4, 6), "i4")
PAIRED_ROWS = h5py.MultiBlockSlice(0, 4, 2, 2)
"""Rows 0, 1, 4 and 5: a mapping that only libhdf5 reads."""


def write_virtual(path, shape, mappings, dtype="i4", name="data"):
    layout = h5py.VirtualLayout(shape, dtype)
    for virtual_selection, source in mappings:
        layout[virtual_selection] = source
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset(name, layout, fillvalue=77)
    return path


def create_source(name, shape=VALUES.shape, dataset="data"):
    return h5py.VirtualSource(str(name), dataset, shape)


@given(data=st.data())
def test_any_mappings_equal_h5py(tmp_path, data):
    shape, dtype = (3, 8, 8), data.draw(st.sampled_from(["i2", "i2", "u1", ">i8", "f4"]))
    (tmp_path / "in.h5").unlink(missing_ok=True)
    mappings = []
    for part_index in range(data.draw(st.integers(1, 4))):
        height, width, top, left = (data.draw(st.sampled_from([4, 4, 2, 1, 3])) for _ in range(4))
        top, left = top % 4 + 4 * (part_index // 2), left % 4 + 4 * (part_index % 2)
        frame = data.draw(st.integers(0, 2))
        height, width = min(height, 8 - top), min(width, 8 - left)
        source_shape, source_selection = data.draw(
            st.sampled_from(
                [
                    ((height, width), ...),
                    ((1, height, width), ...),
                    ((height * width,), ...),
                    ((3, height + 2, width + 3), np.s_[1, 2:, 2:-1]),
                    ((height, 2 * width), np.s_[:, ::2]),
                ]
            )
        )
        chunks = data.draw(st.sampled_from([None, source_shape, tuple(min(2, extent) for extent in source_shape)]))
        values = create_sample(source_shape, "i2", part_index, noise=True).astype(
            data.draw(st.sampled_from(["i2", "i2", ">i2", "i1"]))
        )
        write_hdf5(tmp_path / f"{part_index}.h5", values, chunks, [DEFLATE] * bool(chunks))
        full_source = create_source(f"{part_index}.h5", source_shape)
        mappings.append(
            (
                np.s_[frame, top : top + height, left : left + width],
                full_source if source_selection is ... else full_source[source_selection],
            )
        )
    expected = read_hdf5(write_virtual(tmp_path / "in.h5", shape, mappings, dtype))
    with open_dataset(tmp_path / "in.h5") as view:
        for index in ((), data.draw(create_index_strategy(shape))):
            assert_bitwise_equal(view[index].read(), expected[(*index, ...)])


@given(data=st.data())
def test_interleaved_sources_equal_h5py(tmp_path, data):
    """Each source has one strided mapping, or one mapping per frame."""
    (tmp_path / "in.h5").unlink(missing_ok=True)
    source_count, frame_count, mappings = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 6)), []
    shape = (source_count * frame_count + 1, 4, 6)
    chunks = data.draw(st.sampled_from([None, (1, 4, 6), (1, 2, 3), (3, 4, 6)]))
    for source_index in range(source_count):
        first, step = data.draw(st.integers(0, 2)), data.draw(st.integers(1, 2))
        write_hdf5(
            tmp_path / f"{source_index}.h5",
            create_sample((14, 4, 6), "i4", source_index, noise=True),
            chunks,
            [DEFLATE] * bool(chunks),
        )
        full_source = create_source(f"{source_index}.h5", (14, 4, 6))
        source_selection = range(first, 14, step)[:frame_count]
        if data.draw(st.booleans()):
            mappings.append((np.s_[source_index:-1:source_count], full_source[first : source_selection.stop : step]))
        else:
            frames = data.draw(st.just(source_selection) | st.permutations(source_selection))
            mappings += [
                (source_index + index * source_count, full_source[frame]) for index, frame in enumerate(frames)
            ]
    mappings = data.draw(st.just(mappings) | st.permutations(mappings))
    expected = read_hdf5(write_virtual(tmp_path / "in.h5", shape, mappings))
    with open_dataset(tmp_path / "in.h5") as view:
        for index in ((), data.draw(create_index_strategy(shape)), data.draw(create_index_strategy(shape))):
            actual, decoders = read_with_decoders(view[index])
            assert_bitwise_equal(actual, expected[(*index, ...)])
            assert decoders <= {"CPU"}
        view.export(tmp_path / "out.h5", overwrite=True)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), expected)


def test_source_that_changes_after_a_dry_run_is_validated_again(tmp_path):
    values = create_sample((4, 8, 8))
    paths = [
        write_hdf5(tmp_path / f"{index}.h5", values, values.shape, [DEFLATE]) for index in range(60)
    ]  # more than `max_open_parts`
    mappings = [
        (np.s_[4 * index : 4 * index + 4], create_source(path.name, values.shape)) for index, path in enumerate(paths)
    ]
    with open_dataset(write_virtual(tmp_path / "in.h5", (240, 8, 8), mappings, values.dtype)) as view:
        view.export(tmp_path / "out.npy", dry_run=True)
        write_hdf5(paths[3], values[:2], values.shape, [DEFLATE], maxshape=(None, 8, 8))
        with pytest.raises(MissingDataError, match="only 2x8x8"):
            view.read()
        with pytest.raises(MissingDataError, match="only 2x8x8"):
            view.export(tmp_path / "out.npy", dry_run=True)


def test_per_frame_mappings_open_each_source_once(tmp_path, monkeypatch):
    for name in "ab":
        write_hdf5(tmp_path / f"{name}.h5", create_sample((100, 6), "i4"), (1, 6), [DEFLATE])
    mappings = [(index, create_source(f"{'ab'[index % 2]}.h5", (100, 6))[index // 2]) for index in range(200)]
    opened, open_part = [], PartReader._open_part
    monkeypatch.setattr(
        PartReader, "_open_part", lambda self, part_index: opened.append(part_index) or open_part(self, part_index)
    )
    with open_dataset(write_virtual(tmp_path / "in.h5", (200, 6), mappings)) as view:
        assert_bitwise_equal(view.read(), create_sample((100, 6), "i4").repeat(2, axis=0))
    assert sorted(opened) == [0, 1]


def test_strided_mappings_bypass_libhdf5_and_irregular_ones_use_it(tmp_path):
    write_hdf5(tmp_path / "a.h5", VALUES, (2, 3), [DEFLATE])
    cases = {
        "aligned": (
            [(np.s_[:4, :6], create_source("a.h5")), (np.s_[6:8, 3:6], create_source("a.h5")[2:, 3:])],
            "CPU",
            True,
        ),
        "shifted": ([(np.s_[1:5, :6], create_source("a.h5"))], "CPU", False),
        "strided": ([(np.s_[::2, :6], create_source("a.h5"))], "CPU", False),
        "in pairs": ([((PAIRED_ROWS, np.s_[:6]), create_source("a.h5"))], "libhdf5", False),
        "overlapping": (
            [(np.s_[:4, :6], create_source("a.h5")), (np.s_[2:6, :6], create_source("a.h5"))],
            "libhdf5",
            False,
        ),
    }
    for name, (mappings, decoder, has_chunk_store) in cases.items():
        with open_dataset(write_virtual(tmp_path / "in.h5", (8, 9), mappings, name=name), name) as view:
            actual, decoders = read_with_decoders(view)
            assert (decoders, isinstance(view.expression.source.store, ArrayReader)) == ({decoder}, not has_chunk_store)
        assert_bitwise_equal(actual, read_hdf5(tmp_path / "in.h5", name))
        assert actual[-1, -1] == 77


@pytest.mark.parametrize(
    "virtual_selections",
    [(np.s_[:4], np.s_[4:8]), (np.s_[:8:2], np.s_[1:8:2]), (PAIRED_ROWS, np.s_[6:])],
    ids=["contiguous", "strided", "in pairs"],
)
@pytest.mark.parametrize("failure", ["no file", "no dataset", "not HDF5", "dangling link"])
def test_missing_source_raises_unless_allowed(tmp_path, virtual_selections, failure):
    write_hdf5(tmp_path / "here.h5", VALUES, (1, 6))
    if failure == "not HDF5":
        (tmp_path / "gone.h5").write_text("hello")
    elif failure != "no file":
        with h5py.File(tmp_path / "gone.h5", "w") as file:
            file["data" if failure == "dangling link" else "other"] = h5py.ExternalLink("further.h5", "/data")
    path = write_virtual(
        tmp_path / "in.h5",
        (10, 6),
        zip(virtual_selections, (create_source("gone.h5"), create_source("here.h5")), strict=True),
    )
    with open_dataset(path) as view:
        assert_bitwise_equal(view[virtual_selections[1]].read(), VALUES)
        for operation in (view[0].read, lambda: view.with_values("physical").export(tmp_path / "out.h5", dry_run=True)):
            with pytest.raises(MissingDataError, match=r"gone\.h5"):
                operation()
    expected = np.full((10, 6), 77, "i4")
    expected[virtual_selections[1]] = VALUES
    with open_dataset(path, allow_missing=True) as view:
        if failure == "not HDF5" and virtual_selections[0] is PAIRED_ROWS:  # libhdf5 raises for such a source
            with pytest.raises(SlabcutError):
                view.read()
        else:
            assert_bitwise_equal(view.read(), expected)


@pytest.mark.parametrize("chunks", [None, (1, 6)])
@pytest.mark.parametrize(
    "mapped", [create_source("a.h5", (6, 6)), create_source("a.h5", (9, 6))[:6]], ids=["all", "part"]
)
def test_short_source_raises_unless_allowed(tmp_path, mapped, chunks):
    write_hdf5(tmp_path / "a.h5", VALUES, chunks)
    path = write_virtual(tmp_path / "in.h5", (6, 6), [(np.s_[:], mapped)])
    with open_dataset(path) as view:
        assert_bitwise_equal(view[:4].read(), VALUES)
        with pytest.raises(MissingDataError, match=r"a\.h5::data is only 4x6"):
            view.read()
    with open_dataset(path, allow_missing=True) as view:
        assert_bitwise_equal(view.read(), np.pad(VALUES, [(0, 2), (0, 0)], constant_values=77))


@pytest.mark.parametrize("by_frame", [False, True])
def test_source_that_ends_within_a_chunk_raises_only_beyond_its_end(tmp_path, by_frame):
    write_hdf5(tmp_path / "a.h5", VALUES, (3, 6), [DEFLATE])
    full_source = create_source("a.h5", (9, 6))
    path = write_virtual(
        tmp_path / "in.h5",
        (9, 6),
        [(index, full_source[index]) for index in range(9)] if by_frame else [(..., full_source)],
    )
    with open_dataset(path) as view:
        for index in (np.s_[:5], 4, 8):
            assert_bitwise_equal(view[:4].read(), VALUES)
            with pytest.raises(MissingDataError, match=r"a\.h5::data is only 4x6"):
                view[index].read()
        view[:4].export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), VALUES)
    with open_dataset(path) as view, pytest.raises(MissingDataError):
        view[3:5].astype("f8").read()


@pytest.mark.parametrize("virtual_selection", [np.s_[:4], np.s_[::2], PAIRED_ROWS])
def test_cyclic_sources_raise(tmp_path, virtual_selection):
    path = write_virtual(tmp_path / "in.h5", (8, 6), [(virtual_selection, create_source(".", (8, 6))[:4])])
    with open_dataset(path) as view, pytest.raises(SlabcutError, match="cycle"):
        view.read()


@pytest.mark.parametrize("virtual_selection", [np.s_[:4], np.s_[::2], PAIRED_ROWS])
def test_open_view_does_not_lock_its_sources(tmp_path, virtual_selection):
    path = write_virtual(
        tmp_path / "in.h5", (8, 6), [(virtual_selection, create_source(write_hdf5(tmp_path / "a.h5", VALUES)))]
    )
    code = "import h5py; file = h5py.File('a.h5', 'r+'); print('open', flush=True); input()"
    with open_dataset(path) as view:
        view.read()
        writer = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, cwd=tmp_path)
        assert writer.stdout.readline().strip() == b"open"
    with writer, open_dataset(path) as view:
        try:
            if virtual_selection is PAIRED_ROWS:  # libhdf5 would give the fill value
                with pytest.raises(SlabcutError, match=r"a\.h5 is open for writing"):
                    view.read()
            else:
                assert_bitwise_equal(view[virtual_selection].read(), VALUES)
        finally:
            writer.communicate(b"\n")


@requires_corpus
def test_public_virtual_datasets_and_masters_equal_h5py():
    with open_dataset(CORPUS_DIRECTORY / "vds/5_vds.h5") as view:
        assert_bitwise_equal(view.read(), read_hdf5(CORPUS_DIRECTORY / "vds/5_vds.h5", "vds_dset"))
    with open_dataset(CORPUS_DIRECTORY / "arina/test_00_master.h5") as view:
        assert_bitwise_equal(
            view.read(), read_hdf5(CORPUS_DIRECTORY / "arina/test_00_data_000001.h5", "entry/data/data")
        )
    with (
        open_dataset(CORPUS_DIRECTORY / "Therm_6_2.nxs") as view,
        pytest.raises(MissingDataError, match=r"Therm_6_2_000001\.h5"),
    ):
        view[0].read()
    with open_dataset(CORPUS_DIRECTORY / "Therm_6_2.nxs", allow_missing=True) as view:
        assert not view[0, :9].read().any()


def write_raw_storage(path, raw):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", (4,), "u1", external=[(str(raw), 0, 4)])
    return path


def write_numbered_mapping(path, name):
    space, properties = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,)), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (4,), (4,))
    properties.set_virtual(space, name, b"data", h5py.h5s.create_simple((4,)))
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"data", h5py.h5t.NATIVE_UINT8, space, properties)


@pytest.mark.parametrize(
    "route", ["direct", "parent", "symlink", "hidden", "link", "stack", "strided", "pairs", "numbered", "offsets"]
)
def test_raw_storage_outside_the_directory_is_read_only_if_allowed(tmp_path, route):
    directory, private, dataset = tmp_path / "shared", tmp_path / "private", "data"
    (directory / ".keys").mkdir(parents=True)
    for raw in (private, directory / ".keys/key"):
        raw.write_bytes(b"abcd")
    path, outside_file = directory / "in.h5", write_raw_storage(tmp_path / "beyond0.h5", private)
    if route == "symlink":
        if sys.platform == "win32":
            pytest.skip("needs symbolic links")
        (directory / "raw").symlink_to(private)
    if raw := {"direct": private, "parent": directory / "../private", "symlink": directory / "raw"}.get(route):
        write_raw_storage(path, raw)
    elif route == "hidden":
        write_raw_storage(path, directory / ".keys/key")
    elif route == "numbered":
        write_numbered_mapping(path, b"../beyond%b.h5")
    elif route in ("strided", "pairs"):
        write_virtual(
            path, (8,), [(np.s_[:4] if route == "strided" else PAIRED_ROWS, create_source(outside_file, (4,)))], "u1"
        )
    else:
        with h5py.File(path, "w") as file:
            file["data"], file["blob"] = h5py.ExternalLink(outside_file, "/data"), np.zeros(400, "u1")
        dataset = {"stack": "dat?", "offsets": "blob"}.get(route, dataset)

    def read(view):
        return view.inflate(1, chunk_offsets="/data") if route == "offsets" else view.read()

    with open_dataset(path, dataset, allow_missing=True) as view, pytest.raises(OutsideDataError, match=r"private|key"):
        read(view)
    with open_dataset(path, dataset, allow_outside=True) as view:
        assert len(read(view)) == 4 if route == "offsets" else view.read().tobytes().replace(b"M", b"") == b"abcd"


def test_truncated_raw_storage_raises_unless_allowed(tmp_path):
    (tmp_path / "raw").write_bytes(b"ab")
    path = write_raw_storage(tmp_path / "in.h5", tmp_path / "raw")
    with open_dataset(path) as view, pytest.raises(MissingDataError, match="raw, which is truncated"):
        view.read()
    with open_dataset(path, allow_missing=True) as view:
        assert view.read().tobytes() == b"ab\0\0"


@given(
    index=create_index_strategy((4, 6)), boundaries=st.lists(st.integers(1, 95), max_size=3, unique=True).map(sorted)
)
def test_raw_storage_is_resolved_beside_its_file(tmp_path, monkeypatch, index, boundaries):
    segments = list(enumerate(zip([0, *boundaries], [*boundaries, 96], strict=True)))
    for part_index, (start, stop) in segments:
        (tmp_path / f"{part_index}.bin").write_bytes(b"head" + VALUES.tobytes()[start:stop])
    with h5py.File(tmp_path / "in.h5", "w") as file:
        external = [(f"{part_index}.bin", 4, stop - start) for part_index, (start, stop) in segments]
        file.create_dataset("data", (4, 6), "i4", external=external)
    monkeypatch.chdir(tmp_path)
    expected = read_hdf5("in.h5")
    monkeypatch.chdir(tmp_path.parent)
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view[index].read(), expected[(*index, ...)])


def test_missing_raw_file_leaves_other_rows_readable(tmp_path):
    (tmp_path / "a.bin").write_bytes(VALUES[:3].tobytes())
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (4, 6), "i4", external=[("a.bin", 0, 72), ("b.bin", 0, 24)])
    with open_dataset(tmp_path / "in.h5") as view:
        assert_bitwise_equal(view[:3].read(), VALUES[:3])
        with pytest.raises(MissingDataError, match=r"b\.bin, which is missing"):
            view.read()
    with open_dataset(tmp_path / "in.h5", allow_missing=True) as view:
        assert_bitwise_equal(view.read(), np.pad(VALUES[:3], [(0, 1), (0, 0)]))
