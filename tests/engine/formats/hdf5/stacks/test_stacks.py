"""Sibling datasets, Eiger masters and the stacks that conventions assemble, against h5py."""

import os
import pickle
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import (
    DamagedChunkError,
    MissingDataError,
    OutsideDataError,
    SlabcutError,
    UsageError,
    open_dataset,
)
from slabcut.engine.formats.hdf5 import source as hdf5
from slabcut.engine.formats.hdf5.stacks import builder, part_reader
from slabcut.engine.formats.hdf5.stacks.patterns import find_matching_paths
from slabcut.engine.formats.path_patterns import format_path_list
from slabcut.engine.sources.base import ArrayReader
from support.helpers import (
    DEFLATE,
    FAST_PIPELINES,
    assert_bitwise_equal,
    corrupt_chunk,
    create_filtered_dataset,
    create_index_strategy,
    create_sample,
    read_hdf5,
    write_hdf5,
)

FRAMES = create_sample((12, 6, 8))


@pytest.fixture(params=["small", "large", "general"])
def part_mode(request, monkeypatch, set_config):
    """Treat the parts as small, as large, or as needing a source object each."""
    if request.param == "large":
        set_config(max_small_part_bytes=0)
    if request.param == "general":
        monkeypatch.setattr(builder, "create_homogeneous_reader", lambda *_: None)
    return request.param


def has_chunk_store(view):
    return not isinstance(view.expression.source.store, ArrayReader)


def write_siblings(path, frames=FRAMES, **options):
    with h5py.File(path, "w") as file:
        for part_number, frame in enumerate(frames):
            file.create_dataset(f"frames/frame_{part_number}", data=frame, **options)
    return path


def write_master(
    directory,
    values,
    frames_per_file,
    chunk_depth=1,
    missing=(),
    has_frame_numbers=True,
    has_total=True,
    pipeline="bitshuffle-lz4",
):
    starts = (
        range(0, len(values), frames_per_file)
        if isinstance(frames_per_file, int)
        else np.cumsum([0, *frames_per_file[:-1]]).tolist()
    )
    with h5py.File(directory / "master.h5", "w") as file:
        file.create_group("entry/data").attrs["NX_class"] = "NXdata"
        if has_total:
            file["entry/instrument/detector/detectorSpecific/nimages"] = len(values)
        for part_number, (start, stop) in enumerate(zip(starts, [*starts[1:], len(values)], strict=True), 1):
            file[f"entry/data/data_{part_number:06}"] = h5py.ExternalLink(f"data_{part_number}.h5", "/data")
            (directory / f"data_{part_number}.h5").unlink(missing_ok=True)
            if part_number not in missing:
                maxshape, chunks = (None, *values.shape[1:]), (chunk_depth, *values.shape[1:])
                with h5py.File(directory / f"data_{part_number}.h5", "w") as part:
                    shape, filters = values[start:stop].shape, FAST_PIPELINES[pipeline]
                    data = create_filtered_dataset(
                        part, "data", shape, values.dtype, chunks, filters, maxshape=maxshape, fillvalue=99
                    )
                    data[...] = values[start:stop]
                    if has_frame_numbers:
                        data.attrs.update(image_nr_low=start + 1, image_nr_high=stop)
    return directory / "master.h5"


@pytest.mark.usefixtures("part_mode")
@given(data=st.data())
def test_siblings_with_any_chunks_and_codecs_equal_h5py(tmp_path, data):
    shape = data.draw(st.lists(st.integers(1, 7), max_size=3).map(tuple))
    values = create_sample(
        (data.draw(st.integers(1, 11)), *shape), data.draw(st.sampled_from(["u1", ">i2", "f4", "S3"]))
    )
    chunk_strategy = st.none() | st.tuples(*(st.integers(1, extent) for extent in shape)) if shape else st.none()
    default_chunks = data.draw(chunk_strategy)
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=data.draw(st.sampled_from([0, 512]))) as file:
        for part_number in range(len(values)):
            chunks = data.draw(st.just(default_chunks) | chunk_strategy)
            filters = FAST_PIPELINES[data.draw(st.sampled_from(["none", "gzip", "lz4", "bitshuffle-lz4"]))]
            dataset = create_filtered_dataset(
                file, f"f{part_number}", shape, values.dtype, chunks, filters if chunks else ()
            )
            if data.draw(st.integers(0, 5)):
                dataset[...] = values[part_number, ...]
        expected = np.stack([file[f"f{part_number}"][...] for part_number in range(len(values))]).astype(values.dtype)
    with open_dataset(f"{tmp_path}/in.h5::/f*") as view:
        for index in ((), data.draw(create_index_strategy(values.shape))):
            assert_bitwise_equal(view[index].read(), expected[(*index, ...)])


def test_aligned_parts_are_decoded_without_libhdf5(tmp_path, monkeypatch, set_config):
    path = write_siblings(tmp_path / "in.h5", chunks=(3, 4), compression="gzip")
    set_config(max_small_part_bytes=0)
    monkeypatch.setattr(hdf5.Libhdf5Reader, "read", None)
    monkeypatch.delattr(part_reader.PartReader, "read_part")
    for source in (f"{path}::/frames/frame_*", write_master(tmp_path, FRAMES, 5)):
        with open_dataset(source) as view:
            assert view.layout[0] == "F"
            assert_bitwise_equal(view.read(), FRAMES)


def test_lists_and_patterns_select_the_expected_datasets(tmp_path):
    names = ["a*", "a1", "a10", "a2", "b,", "b,x/c ", "d 1/obs/cam", "d 10/obs/cam", "d 2/obs/cam", "d 3/obs/x", "a3/x"]
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for part_number, name in enumerate(names):
            file[name] = [part_number]
        assert find_matching_paths(file, "d */obs/cam") == ["/d 1/obs/cam", "/d 2/obs/cam", "/d 10/obs/cam"]
    for path, expected in [
        ("/a?", [[1], [3], [0]]),
        ("/a[0-9]*", [[1], [3], [2]]),
        ("/a*", [0]),
        ("/a2 , /a1,", [[3], [1]]),
        ("/a2,/d ?/obs/cam", [[3], [6], [8]]),
        ("/b,", [4]),
        (["a2"], [[3]]),
        (["b,", "a*", "/b,x/c ", "a1"], [[4], [0], [5], [1]]),
    ]:
        text = path if isinstance(path, str) else format_path_list(path)
        with (
            open_dataset(tmp_path / "in.h5", path) as view,
            open_dataset(f"{tmp_path}/in.h5::{text}") as view_from_text,
        ):
            assert view.read().tolist() == view_from_text.read().tolist() == expected
    for path in ("/z*", "/a1,/z", "/a1/*"):
        with pytest.raises(SlabcutError, match=r"No dataset in in\.h5 matches /[az]"):
            open_dataset(tmp_path / "in.h5", path)
    with pytest.raises(UsageError):
        open_dataset(tmp_path / "in.h5", [])


@pytest.mark.parametrize(
    ("mismatched_frame", "message"),
    [(FRAMES[0, :5], "frame_{} is 5x8, but .*frame_0 is 6x8"), (FRAMES[0] / 2, "frame_{} is float64, but .* uint16")],
)
def test_mismatched_part_is_named_in_the_error(tmp_path, part_mode, mismatched_frame, message):
    with pytest.raises(SlabcutError, match=message.format(1)):
        open_dataset(write_siblings(tmp_path / "in.h5", [FRAMES[0], mismatched_frame, FRAMES[0]]), "frames/*")
    with open_dataset(
        write_siblings(tmp_path / "in.h5", [FRAMES[0]] * 50 + [mismatched_frame, FRAMES[0]]), "frames/*"
    ) as view:
        assert_bitwise_equal(view[49].read(), FRAMES[0])
        for operation in (view.read, lambda: view.export(tmp_path / "out.npy", dry_run=True)):
            with pytest.raises(SlabcutError, match=message.format(50)):
                operation()


def test_stack_has_only_the_metadata_that_all_parts_share(tmp_path):
    path = write_siblings(tmp_path / "in.h5")
    with h5py.File(path, "r+") as file:
        for part_number, frame in enumerate(file["frames"].values()):
            frame.attrs.update(units="counts", time=part_number, scale_factor=0.5)
            frame.dims[0].label, frame.dims[1].label = "yx"
    with open_dataset(path, "frames/*") as view:
        assert_bitwise_equal(view.with_values("physical").read(), FRAMES / 2)
        view.export(tmp_path / "out.h5", values="stored")
    with h5py.File(tmp_path / "out.h5") as file:
        assert (file["data"].attrs["units"], "time" in file["data"].attrs) == ("counts", False)
        assert [axis.label for axis in file["data"].dims] == ["F", "y", "x"]
    with h5py.File(path, "r+") as file:
        file["frames/frame_3"].attrs["scale_factor"] = 2.0
    with pytest.raises(SlabcutError, match="frame_3 is scaled"):
        open_dataset(path, "frames/*")


@given(data=st.data())
def test_master_equals_its_data_files(tmp_path, data):
    frames_per_file = data.draw(st.integers(2, 13) | st.just([3, 5, 1, 3]))
    chunk_depth = data.draw(st.integers(1, 3))
    with open_dataset(
        write_master(tmp_path, FRAMES, frames_per_file, chunk_depth, has_frame_numbers=data.draw(st.booleans()))
    ) as view:
        assert view.layout == "FHW"
        assert has_chunk_store(view) or chunk_depth > 1
        for index in ((), data.draw(create_index_strategy(FRAMES.shape))):
            assert_bitwise_equal(view[index].read(), FRAMES[(*index, ...)])


@pytest.mark.parametrize("chunk_depth", [1, 2])
@pytest.mark.parametrize("missing", [(1,), (2,), (3,), (1, 2), (2, 3)])
def test_missing_data_file_raises_unless_allowed(tmp_path, missing, chunk_depth):
    path, expected = write_master(tmp_path, FRAMES, 5, chunk_depth, missing), FRAMES.copy()
    for part_number in missing:
        expected[5 * part_number - 5 : 5 * part_number] = 99
    present_index = int(np.argmin(expected[:, 0, 0]))
    with open_dataset(path) as view:
        assert_bitwise_equal(view[present_index].read(), FRAMES[present_index])
        for operation in (view.read, lambda: view.export(tmp_path / "out.h5", dry_run=True)):
            with pytest.raises(MissingDataError, match=rf"data_{missing[0]}\.h5"):
                operation()
    with open_dataset(path, allow_missing=True) as view:
        assert_bitwise_equal(pickle.loads(pickle.dumps(view)).read(), expected)
        view.export(tmp_path / "out.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), expected)


def test_missing_damaged_or_outside_sibling_raises_only_when_read(tmp_path, part_mode):
    write_hdf5(tmp_path / "part.h5", FRAMES[3], (6, 8), [DEFLATE])
    corrupt_chunk(tmp_path / "part.h5", (0, 0))
    (tmp_path / "shared").mkdir()
    (tmp_path / "private").write_bytes(FRAMES[4].tobytes())
    with h5py.File(write_siblings(tmp_path / "shared/in.h5", FRAMES[:2], compression="gzip"), "r+") as file:
        file["frames/frame_2"] = h5py.ExternalLink("gone.h5", "/data")
        file["frames/frame_3"] = h5py.ExternalLink("../part.h5", "/data")
        file.create_dataset("frames/frame_4", (6, 8), "u2", external=[(tmp_path / "private", 0, 96)])
    with open_dataset(tmp_path / "shared/in.h5", "frames/*") as view:
        assert_bitwise_equal(view[:2].read(), FRAMES[:2])
        for part_number, error in enumerate([MissingDataError, DamagedChunkError, OutsideDataError], 2):
            with pytest.raises(error, match=r"gone\.h5|part\.h5|private"):
                view[::part_number].read()


def test_master_without_any_data_file_fails_to_open(tmp_path):
    with pytest.raises(SlabcutError, match=r"None of the parts.*data_1\.h5"):
        open_dataset(write_master(tmp_path, FRAMES, 6, missing=(1, 2)), allow_missing=True)


def test_damaged_chunk_error_names_the_data_file(tmp_path):
    path = write_master(tmp_path, FRAMES, 5, pipeline="gzip")
    corrupt_chunk(tmp_path / "data_2.h5", (1, 0, 0))
    with open_dataset(path, allow_missing=True) as view:
        with pytest.raises(DamagedChunkError, match=r"data_2\.h5::/data: the chunk at \(1, 0, 0\)"):
            view.read()
        assert_bitwise_equal(view[7:].read(), FRAMES[7:])


def test_closing_a_stack_closes_every_libhdf5_handle(tmp_path):
    initial_count = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET)
    with open_dataset(write_master(tmp_path, FRAMES, 2)) as view:
        view.read()
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET) <= initial_count


def test_threads_share_a_stack_while_parts_are_evicted(tmp_path, set_config):
    set_config(max_open_parts=2)
    values = create_sample((60, 16, 16))
    with open_dataset(write_master(tmp_path, values, 6)) as view, ThreadPoolExecutor(6) as pool:
        for start, actual in enumerate(pool.map(lambda start: view[start::7].read(), range(30))):
            assert_bitwise_equal(actual, values[start::7])


def test_first_frame_opens_only_a_sample_of_the_files(tmp_path, monkeypatch):
    values = create_sample((199, 2, 8))
    path, opened_indices, open_part_dataset = (
        write_master(tmp_path, values, 2, missing=(70,)),
        set(),
        builder._StackBuilder._open_dataset,
    )
    monkeypatch.setattr(
        builder._StackBuilder,
        "_open_dataset",
        lambda self, part_number: opened_indices.add(part_number) or open_part_dataset(self, part_number),
    )
    with open_dataset(path) as view:
        assert_bitwise_equal(view[0].read(), values[0])
        assert len(opened_indices) < 40
        assert_bitwise_equal(view[140:].read(), values[140:])


@pytest.mark.skipif(sys.platform == "win32", reason="needs ulimit")
def test_2000_linked_files_fit_the_descriptor_limit(tmp_path):
    write_hdf5(tmp_path / "0.h5", FRAMES[:5], (1, 6, 8), [DEFLATE])
    content = (tmp_path / "0.h5").read_bytes()
    disjoint_layout, overlapping_layout = (
        h5py.VirtualLayout((2000, 5, 6, 8), "u2"),
        h5py.VirtualLayout((304, 6, 8), "u2"),
    )
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for part_number in range(2000):
            (tmp_path / f"{part_number}.h5").write_bytes(content)
            file[f"links/{part_number}"] = h5py.ExternalLink(f"{part_number}.h5", "/data")
            disjoint_layout[part_number] = source = h5py.VirtualSource(f"{part_number}.h5", "data", (5, 6, 8))
            if part_number < 300:
                overlapping_layout[part_number : part_number + 5] = source
        file.create_virtual_dataset("disjoint", disjoint_layout)
        file.create_virtual_dataset("overlapping", overlapping_layout)
        file["loop"], file["broken"] = h5py.ExternalLink("in.h5", "/"), h5py.ExternalLink("gone.h5", "/x")
    code = """if True:
        import gc, h5py, pytest, resource
        from slabcut.engine import SlabcutError, open_dataset
        from slabcut.engine.formats.hdf5.catalog import listing
        gc.disable()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with h5py.File("0.h5") as file:
            expected = file["data"][()]
        with h5py.File("in.h5") as file:
            entries = list(listing.iter_entries(file))
        assert [entry.path for entry in entries if entry.kind == "broken"] == ["/broken"]
        assert sum(entry.kind == "dataset" for entry in entries) == 2002
        with open_dataset("in.h5::links/*") as view:
            assert view.shape[0] == len(view.expression.source.get_files()) - 1 == 2000
            assert (view.read() == expected).all()
        with open_dataset("in.h5::disjoint") as view:
            assert (view[::3].read() == expected).all()
        with pytest.raises(SlabcutError, match="too many files"):  # where libhdf5 would give the fill value
            open_dataset("in.h5::overlapping", allow_missing=True).read()
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("chunks", [None, (2, 4, 4)])
def test_imaris_padding_is_removed_only_in_a_stack(tmp_path, chunks, part_mode):
    values = create_sample((2, 3, 4, 8, 8))
    with h5py.File(tmp_path / "in.ims", "w") as file:
        for time, channel in np.ndindex(2, 3):
            group = file.create_group(f"DataSet/ResolutionLevel 0/TimePoint {time}/Channel {channel}")
            path = group.create_dataset("Data", data=values[time, channel], chunks=chunks).name
            for name, size in zip("ZYX", "357", strict=True):
                group.attrs[f"ImageSize{name}"] = np.array([size], "S1")
    with open_dataset(tmp_path / "in.ims") as view, open_dataset(tmp_path / "in.ims", path) as volume:
        assert (view.layout, has_chunk_store(view)) == ("TCZYX", bool(chunks) and part_mode != "small")
        assert_bitwise_equal(view.read(), values[..., :3, :5, :7])
        assert_bitwise_equal(view[::-1, 1:, 2, ::2].read(), values[::-1, 1:, 2, :5:2, :7])
        assert_bitwise_equal(volume.read(), values[-1, -1])


@pytest.mark.parametrize("chunks", [None, (2, 2, 4)])
def test_bigdataviewer_is_unsigned_only_as_a_stack(tmp_path, chunks, part_mode):
    values = create_sample((3, 1, 3, 4, 5), "u2", noise=True).copy()
    values[2] = 0
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["s00/resolutions"], file["s00/subdivisions"] = [[1.0, 1, 1]], [[4, 2, 2]]
        for time in range(3):
            cells = file.create_dataset(f"t{time:05}/s00/0/cells", (3, 4, 5), "i2", chunks=chunks)
            if time < 2:
                cells[...] = values[time, 0].view("i2")
    with open_dataset(tmp_path / "in.h5") as view, open_dataset(tmp_path / "in.h5", "t00000/s00/0/cells") as volume:
        assert_bitwise_equal(view.read(), values)
        assert_bitwise_equal(volume.read(), values[0, 0].view("i2"))


def test_export_opens_only_the_selected_parts(tmp_path, monkeypatch):
    with open_dataset(write_master(tmp_path, FRAMES, 1)) as view:
        opened, open_part_dataset = set(), builder._StackBuilder._open_dataset
        monkeypatch.setattr(
            builder._StackBuilder,
            "_open_dataset",
            lambda self, part_number: opened.add(part_number) or open_part_dataset(self, part_number),
        )
        view[3:5].export(tmp_path / "out.npy")
        assert opened == {3, 4}
        view[1:].export(tmp_path / "other.npy", dry_run=True)
        monkeypatch.delattr(part_reader.PartReader, "get_part_if_present")
        view[1:].export(tmp_path / "another.npy", dry_run=True)  # as on each keystroke in the export dialog
    assert_bitwise_equal(np.load(tmp_path / "out.npy"), FRAMES[3:5])


def test_export_never_replaces_an_unselected_part(tmp_path):
    with open_dataset(write_master(tmp_path, FRAMES, 1)) as view, pytest.raises(SlabcutError, match="is a source"):
        view[3:5].export(tmp_path / "data_9.h5", overwrite=True)


def test_export_fails_when_a_linked_part_is_truncated(tmp_path, part_mode):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for part_number, frame in enumerate(FRAMES):
            file[f"f{part_number}"] = h5py.ExternalLink(write_hdf5(tmp_path / f"{part_number}.h5", frame).name, "data")

    def truncate_part(*_):
        os.truncate(tmp_path / "5.h5", size - 8)

    size = (tmp_path / "5.h5").stat().st_size
    with open_dataset(tmp_path / "in.h5", "f*") as view, pytest.raises(SlabcutError, match=r"5\.h5"):
        view[4:7].export(tmp_path / "out.npy", progress=truncate_part)
    assert not (tmp_path / "out.npy").exists()


def test_small_part_with_a_short_chunk_is_named_in_the_error(tmp_path, part_mode):
    with h5py.File(write_siblings(tmp_path / "in.h5", compression="gzip", chunks=(3, 8)), "r+") as file:
        file["frames/frame_7"].id.write_direct_chunk((3, 0), zlib.compress(bytes(9)))
    with open_dataset(tmp_path / "in.h5", "frames/*") as view:
        assert_bitwise_equal(view[:, :3].read(), FRAMES[:, :3])
        with pytest.raises(DamagedChunkError, match=r"frame_7.*\(3, 0\)"):
            view.read()


@pytest.mark.parametrize("options", [{}, {"chunks": (3, 8)}, {"shuffle": True}, {"scaleoffset": 0}])
@pytest.mark.parametrize("path", ["frames/*", "frames/frame_11"])
def test_file_truncated_after_opening_raises(tmp_path, part_mode, options, path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        parts = [file.create_dataset(f"frames/frame_{index}", (60, 80), "u2", **options) for index in range(12)]
        for part in parts:
            part[...] = create_sample(part.shape, noise=True)
    with open_dataset(tmp_path / "in.h5", path) as view:
        os.truncate(tmp_path / "in.h5", (tmp_path / "in.h5").stat().st_size - 10)
        with pytest.raises(SlabcutError, match=r"ends early|cannot be"):
            view.read()
