"""Index lists give NumPy's outer indexing on every kind of storage, and decode each touched chunk once."""

import pickle
import zlib
from collections import Counter

import dask.array
import h5py
import imagecodecs
import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import SlabcutError, export_many, from_array, open_dataset
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from support.helpers import (
    FAST_PIPELINES,
    assert_bitwise_equal,
    capture_read_paths,
    corrupt_chunk,
    create_sample,
    create_slice_strategy,
    pack_frames,
    read_hdf5,
    write_hdf5,
)

VALUES = create_sample((13, 7, 6), ">i2", noise=True)
GZIP = FAST_PIPELINES["gzip"]


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """Views of `VALUES` by the kind of storage."""
    directory = tmp_path_factory.mktemp("storage")
    paths = {
        "frames": write_hdf5(directory / "frames.h5", VALUES, (1, 7, 6), GZIP),
        "blocks": write_hdf5(directory / "blocks.h5", VALUES, (4, 3, 2), GZIP),
        "contiguous": write_hdf5(directory / "contiguous.h5", VALUES),
        "libhdf5": write_hdf5(directory / "libhdf5.h5", VALUES, (3, 2, 6), scaleoffset=0),
        "stack": directory / "stack.h5",
    }
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    for start, stop in ((0, 4), (4, 10), (10, 13)):
        part_path = write_hdf5(directory / f"part{start}.h5", VALUES[start:stop], (2, 7, 3), GZIP)
        layout[start:stop] = h5py.VirtualSource(str(part_path), "data", VALUES[start:stop].shape)
    with h5py.File(paths["stack"], "w") as file:
        file.create_virtual_dataset("data", layout)
    views = {name: open_dataset(path, "data") for name, path in paths.items()} | {"array": from_array(VALUES)}
    yield views
    for view in views.values():
        view.close()


@pytest.fixture
def fetch_counts(monkeypatch, batched_reads):
    """The number of times that each chunk has been fetched, by its coordinates."""
    counts, fetch_chunks = Counter(), Hdf5ChunkStore.fetch_chunks

    def fetch_and_count(store, chunk_coords, *arguments):
        counts.update(map(tuple, chunk_coords.tolist()))
        return fetch_chunks(store, chunk_coords, *arguments)

    monkeypatch.setattr(Hdf5ChunkStore, "fetch_chunks", fetch_and_count)
    return counts


def apply_random_operator(data, view, expected):
    """Return `view` and the array `expected` after the same operator, which is drawn from `data`."""
    axis = data.draw(st.integers(0, view.ndim - 1))
    extent, leading_key = view.shape[axis], (slice(None),) * axis
    match data.draw(st.sampled_from(["list", "list", "mask", "slice", "pad", "transpose", "cast", "insert", "index"])):
        case "list" if extent:
            key = data.draw(st.lists(st.integers(-extent, extent - 1), min_size=1, max_size=9))
        case "mask" if extent:
            key = np.array(data.draw(st.lists(st.booleans(), min_size=extent, max_size=extent)))
        case "index" if extent and view.ndim > 1:
            key = data.draw(st.integers(0, extent - 1))
        case "insert" if view.ndim < 5:
            key = None
        case "pad":
            start, fill_value = data.draw(st.integers(-3, extent + 2)), data.draw(st.integers(0, 99))
            stop = data.draw(st.integers(start, extent + 3))
            padded = np.pad(expected, [(3, 3) if other == axis else (0, 0) for other in range(view.ndim)])
            padded[(*leading_key, slice(3))] = padded[(*leading_key, slice(extent + 3, None))] = fill_value
            view = view.slice(axes=[axis], start=start, end=stop, out_of_bounds_policy="pad", fill_values=fill_value)
            return view, padded[(*leading_key, slice(start + 3, stop + 3))]
        case "transpose":
            order = data.draw(st.permutations(range(view.ndim)))
            return view.transpose(list(order)), expected.transpose(order)
        case "cast":
            return view.astype("f8"), expected.astype("f8")
        case _:
            key = data.draw(create_slice_strategy(extent))
    return view[(*leading_key, key)], expected[(*leading_key, key)]


@pytest.mark.parametrize("storage", ["frames", "blocks", "contiguous", "libhdf5", "stack", "array"])
@given(data=st.data())
def test_chains_equal_numpy(views, set_config, storage, data):
    set_config(
        block_bytes=data.draw(st.sampled_from([64, 400, 2**20])),
        max_unsplit_cast_elements=data.draw(st.sampled_from([1, 2**18])),
        max_per_chunk_read_count=data.draw(st.sampled_from([0, 16])),
        max_gathered_gap_bytes=data.draw(st.sampled_from([0, 2**17])),
    )
    view, expected = views[storage], VALUES
    for _ in range(data.draw(st.integers(2, 6))):
        view, expected = apply_random_operator(data, view, expected)
    assert_bitwise_equal(view.read(), expected)
    assert_bitwise_equal(views[storage].apply(view.recipe).read(), expected)


@pytest.mark.parametrize("storage", ["frames", "blocks", "stack"])
@given(data=st.data())
def test_exports_equal_numpy(views, set_config, tmp_path, storage, data):
    set_config(block_bytes=data.draw(st.sampled_from([200, 2**20])), min_block_bytes=1)
    runs = st.builds(
        lambda start, length: list(range(13)[start : start + length]), st.integers(0, 12), st.integers(1, 8)
    )
    frames = [index for run in data.draw(st.lists(runs, min_size=1, max_size=4)) for index in run]
    rows = data.draw(st.sampled_from([list(range(7)), [3, 4, 5, 0, 1, 2], [0, 1, 2, 6, 4]]))
    views[storage][frames][:, rows].export(tmp_path / "out.h5", overwrite=True)
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), VALUES[frames][:, rows])


@pytest.mark.parametrize(
    ("storage", "depth", "read_path"),
    [("frames", 1, "listed chunks"), ("blocks", 4, "gather"), ("frames", 1, "gather")],
)
@pytest.mark.parametrize("dtype", [">i2", "f4"])
def test_each_touched_chunk_is_fetched_once(views, fetch_counts, set_config, storage, depth, read_path, dtype):
    set_config(block_bytes=64 if dtype == ">i2" else 2**20, max_unsplit_cast_elements=1)
    frames = [12, 1, 9, 3, 8] + [1, 12] * (read_path == "gather")
    with capture_read_paths() as read_paths:
        assert_bitwise_equal(views[storage][frames].astype(dtype).read(), VALUES[frames].astype(dtype))
    assert read_path in read_paths
    assert {chunk_coords[0] for chunk_coords in fetch_counts} == {frame // depth for frame in frames}
    assert set(fetch_counts.values()) == {1}


@pytest.mark.parametrize(("depth", "frames"), [(1, [9, 2, 3, 2]), (2, [8, 9, 0, 1, 2, 3]), (2, [0, 1, 4, 5, 6, 9, 12])])
def test_whole_chunks_are_copied(tmp_path, depth, frames):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("data", VALUES.shape, VALUES.dtype, chunks=(depth, 7, 6), compression="gzip")
        dataset[12] = VALUES[12]
        for start in range(0, 12, depth):  # level 0 gives bytes that recompression would not
            dataset.id.write_direct_chunk((start, 0, 0), zlib.compress(VALUES[start : start + depth].tobytes(), 0))
    with open_dataset(tmp_path / "in.h5") as view:
        view[frames].export(tmp_path / "out.h5", verify=True)
    with h5py.File(tmp_path / "out.h5") as file:
        assert_bitwise_equal(file["data"][()], VALUES[frames])
        for start in range(0, 4, depth):
            expected = zlib.compress(VALUES[frames[start : start + depth]].tobytes(), 0)
            assert file["data"].id.read_direct_chunk((start, 0, 0))[1] == expected


def test_list_skips_damaged_chunk_and_names_it_when_selected(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", VALUES, (1, 7, 6), GZIP)
    corrupt_chunk(path, (5, 0, 0))
    with open_dataset(path) as view:
        assert_bitwise_equal(view.select("~[5]").read(), np.delete(VALUES, 5, axis=0))
        with pytest.raises(SlabcutError, match=r"5, 0, 0"):
            view[[9, 5, 0]].read()


def test_list_skips_missing_part_of_stack(tmp_path):
    layout = h5py.VirtualLayout((9, 7, 6), VALUES.dtype)
    for start in (0, 3, 6):
        part_path = write_hdf5(tmp_path / f"part{start}.h5", VALUES[start : start + 3], (1, 7, 6), GZIP)
        layout[start : start + 3] = h5py.VirtualSource(str(part_path), "data", (3, 7, 6))
    with h5py.File(tmp_path / "stack.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    (tmp_path / "part3.h5").unlink()
    with open_dataset(tmp_path / "stack.h5") as view:
        view.select("~[3:6]").export(tmp_path / "out.h5")
        with pytest.raises(SlabcutError, match="part3"):
            view[[0, 4, 7]].export(tmp_path / "missing.h5")
    assert_bitwise_equal(read_hdf5(tmp_path / "out.h5"), VALUES[[0, 1, 2, 6, 7, 8]])


def test_listed_view_is_picklable_and_iterates_in_batches(views):
    view, expected = views["blocks"][[12, 1, 1, 9, 3]][..., [5, 0, 1]], VALUES[[12, 1, 1, 9, 3]][..., [5, 0, 1]]
    assert_bitwise_equal(pickle.loads(pickle.dumps(view)).read(), expected)
    assert np.array_equal(np.concatenate(list(view.batches(2))), expected)


def test_listed_view_is_a_dask_array(views):
    array = dask.array.from_array(views["blocks"][[12, 1, 1, 9, 3]], chunks=(2, 7, 3))
    assert np.array_equal(array.compute(scheduler="synchronous"), VALUES[[12, 1, 1, 9, 3]])


def test_lists_on_packed_frames_and_image_rows(tmp_path):
    frames = create_sample((9, 8, 6), "u1", noise=True)
    blob, offsets, sizes = pack_frames(frames)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        rows = file.create_dataset("rows", (9,), h5py.vlen_dtype("u1"))
        for frame_index, frame in enumerate(frames):
            rows[frame_index] = np.frombuffer(imagecodecs.png_encode(frame), "u1")
    with open_dataset(tmp_path / "in.h5", "rows") as rows:
        packed = from_array(blob).inflate((8, 6), chunk_offsets=offsets, chunk_sizes=sizes)
        for view in (packed, rows.inflate(algorithm="png")):
            for indices in ([8, 0, 3], [8, 0, 3, 0]):
                assert_bitwise_equal(view[indices].read(), frames[indices])
                assert_bitwise_equal(view[indices][..., [5, 0, 1]].read(), frames[indices][..., [5, 0, 1]])
        assert_bitwise_equal(rows[[8, 0, 3]].inflate(algorithm="png").read(), frames[[8, 0, 3]])
    assert_bitwise_equal(
        from_array(blob[np.r_[1 : len(blob), 0]])[np.r_[-1, 0 : len(blob) - 1]]
        .inflate((8, 6), chunk_sizes=sizes)
        .read(),
        frames,
    )


@given(data=st.data())
def test_coordinates_and_physical_values_equal_xarray(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "listed_coordinates.nc"
    if not path.exists():
        coordinates = {"step": np.arange(13) ** 2, "row": np.linspace(-30, 30, 7), "band": list("abcdef")}
        values = np.where(VALUES % 5, VALUES / 8, np.nan)
        encoding = {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -32768, "chunksizes": (4, 3, 2)}
        xarray.Dataset({"t": (list(coordinates), values)}, coordinates).to_netcdf(
            path, engine="h5netcdf", encoding={"t": encoding}
        )
    with open_dataset(path, "t") as view, xarray.open_dataarray(path, engine="h5netcdf") as array:
        expected = array.load()
        for _ in range(2):
            indexers = {
                name: data.draw(
                    st.lists(st.integers(0, extent - 1), min_size=1, max_size=6) | st.just(slice(None, None, -2))
                )
                for name, extent in expected.sizes.items()
            }
            view = view.select(**{f"{name}.index": indexer for name, indexer in indexers.items()})
            view, expected = view.with_values("physical"), expected.isel(indexers)
        assert np.array_equal(view.read(), expected, equal_nan=True)
        assert {name: values.tolist() for name, values in view.coords.items()} == {
            name: expected[name].values.tolist() for name in expected.dims
        }


def test_reduction_of_a_list_fetches_each_touched_chunk_once(views, fetch_counts):
    assert np.array_equal(views["blocks"][[12, 1, 9, 3, 8, 1]].reduce("max", 0).read(), VALUES[[12, 1, 9, 3, 8]].max(0))
    assert {chunk_coords[0] for chunk_coords in fetch_counts} == {0, 2, 3}
    assert set(fetch_counts.values()) == {1}


def test_resumed_batch_compares_the_list(views, tmp_path):
    source, output = write_hdf5(tmp_path / "in.h5", VALUES), str(tmp_path / "{stem}_out.h5")
    statuses = [
        export_many([source], output, views["array"][frames].recipe, skip_existing=True, overwrite=True, workers=0)
        .outcomes[0]
        .status
        for frames in ([1, 2, 5], [1, 2, 5], [1, 3, 5])
    ]
    assert statuses == ["written", "skipped", "written"]


def test_list_of_variable_length_strings(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["data"] = ["a", "bb", "ccc", "dddd"]
    with open_dataset(tmp_path / "in.h5", "data") as view:
        assert view[[3, 0, 0, 1]].read().tolist() == [b"dddd", b"a", b"a", b"bb"]


def test_fill_values_follow_listed_channels():
    view = from_array(np.arange(6).reshape(2, 3), layout="WC")
    padding = {"axis_names": "W", "start": -1, "end": 2, "out_of_bounds_policy": "pad", "fill_values": [7, 8, 9]}
    assert view.slice(**padding).select(C=[2, 0, 0]).read()[0].tolist() == [9, 7, 7]
    assert view.select(C=[2, 0, 1]).slice(**padding).select(C=[1, 0, 2]).read()[0].tolist() == [8, 7, 9]
    with pytest.raises(SlabcutError, match="repeats a channel"):
        view.select(C=[0, 0, 1]).slice(**padding)
