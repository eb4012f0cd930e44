"""Stacks and virtual datasets whose parts differ from the first part, or from what the master file declares."""

import contextlib

import h5py
import numpy as np
import pytest

from slabcut.engine import MissingDataError, SlabcutError, open_dataset
from support.helpers import assert_bitwise_equal, read_hdf5


def read_source(path, *dataset, **options):
    with open_dataset(path, *dataset, **options) as view:
        return view.read()


def write_siblings(path, part_count=2, shape=(2, 2, 2), **attributes):
    """Write `part_count` datasets. Each keyword in `attributes` maps part numbers to that attribute's value."""
    with h5py.File(path, "w") as file:
        for part_number in range(part_count):
            part = file.create_dataset(f"part_{part_number}", data=np.ones(shape, "i2"))
            part.attrs.update({key: values[part_number] for key, values in attributes.items() if part_number in values})
    return path


@pytest.mark.parametrize("scaled_index", [1, 37])
def test_scaled_part_among_unscaled_parts_raises(tmp_path, scaled_index):
    path = write_siblings(tmp_path / "in.h5", 40, scale_factor={scaled_index: 10.0})
    with pytest.raises(SlabcutError, match=f"part_{scaled_index} is scaled in one way"):
        read_source(path, "/part_*")


def test_part_with_another_axis_order_raises(tmp_path):
    path = write_siblings(tmp_path / "in.h5", DIMENSION_LABELS={0: list("zyx"), 1: list("xyz")})
    with pytest.raises(SlabcutError, match=r"part_1 is XYZ, but .*part_0 is ZYX"):
        read_source(path, "/part_*")


@pytest.mark.parametrize("is_shared", [True, False])
def test_voxel_size_and_no_data_value_are_kept_only_if_shared(tmp_path, is_shared):
    sizes, no_data_values = (
        {0: [1, 1, 1], 1: [1 if is_shared else 2, 1, 1]},
        {0: np.int16(-1), 1: np.int16(-1 if is_shared else -9)},
    )
    with open_dataset(
        write_siblings(tmp_path / "in.h5", element_size_um=sizes, _FillValue=no_data_values), "/part_*"
    ) as view:
        metadata = view.expression.source.metadata
        assert (metadata.element_size, metadata.no_data) == (((1, 1, 1), -1) if is_shared else ((), None))


@pytest.mark.parametrize("shift", [0, 10])
def test_coordinates_are_kept_only_if_shared(tmp_path, shift):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for part_number in range(2):
            scan = file.create_group(f"scan_{part_number}")
            scan.attrs.update(NX_class="NXdata", signal="counts", axes="energy")
            scan.update(counts=[1, 2, 3], energy=np.arange(3.0) + shift * part_number)
    with open_dataset(tmp_path / "in.h5", "/scan_*/counts") as view:
        if shift:
            with pytest.raises(SlabcutError, match="no coordinates"):
                view.select("energy.value=1")
        else:
            assert view.select("energy.value=1").read().tolist() == [2, 2]


def test_unrepresentable_no_data_value_fills_with_zero(tmp_path):
    path = write_siblings(tmp_path / "in.h5", missing_value={0: 1e20, 1: 1e20})
    with h5py.File(path, "a") as file:
        file["part_2"] = h5py.ExternalLink("gone.h5", "/data")
    assert read_source(path, "/part_*", allow_missing=True)[:, 0, 0, 0].tolist() == [1, 1, 0]


def write_master(directory, parts):
    """Write an Eiger master.

    `parts` maps each link's number to its frame numbers, which are also the frames' values.
    """
    with h5py.File(directory / "master.h5", "w") as file:
        for part_number, frames in parts.items():
            with h5py.File(directory / f"{part_number}.h5", "w") as part:
                part.create_dataset("data", data=np.reshape(frames, (-1, 1, 1))).attrs["image_nr_low"] = frames[0]
            file[f"entry/data/data_{part_number:06}"] = h5py.ExternalLink(f"{part_number}.h5", "/data")
    return directory / "master.h5"


@pytest.mark.parametrize(
    ("parts", "frames"),
    [({1: [1, 2], 3: [5, 6]}, [1, 2, 0, 0, 5, 6]), ({1: [1, 2], 2: [3], 3: [5, 6]}, [1, 2, 3, 0, 5, 6])],
    ids=["missing link", "truncated file"],
)
def test_frames_after_a_gap_keep_their_indices(tmp_path, parts, frames):
    path = write_master(tmp_path, parts)
    with pytest.raises(MissingDataError):
        read_source(path)
    assert read_source(path, allow_missing=True).ravel().tolist() == frames


@pytest.mark.parametrize("part_count", [4, 40])
def test_swapped_data_files_raise(tmp_path, part_count):
    parts = {part_number: [part_number] for part_number in range(1, part_count + 1)} | {
        part_count - 2: [part_count - 1],
        part_count - 1: [part_count - 2],
    }
    with pytest.raises(SlabcutError, match=f"starts at frame {part_count - 1}, by its image_nr_low"):
        read_source(write_master(tmp_path, parts))


@pytest.mark.parametrize("parts", [{1: [1, 2], 2: [1, 2]}, {1: [0, 1], 2: [2, 3]}, {3: [101, 102], 4: [103]}])
def test_other_frame_numberings_are_accepted(tmp_path, parts):
    assert read_source(write_master(tmp_path, parts)).ravel().tolist() == [
        frame for part in parts.values() for frame in part
    ]


def test_missing_imaris_time_point_raises_unless_allowed(tmp_path):
    with h5py.File(tmp_path / "in.ims", "w") as file:
        for time in (0, 2):
            file[f"DataSet/ResolutionLevel 0/TimePoint {time}/Channel 0/Data"] = np.full((1, 1, 1), time + 1)
    with pytest.raises(MissingDataError, match="TimePoint 1"):
        read_source(tmp_path / "in.ims")
    assert read_source(tmp_path / "in.ims", allow_missing=True).ravel().tolist() == [1, 0, 3]


def write_virtual(path, values, virtual_selections):
    layout = h5py.VirtualLayout((4, 2), "i2")
    for virtual_selection in virtual_selections:
        layout[virtual_selection] = h5py.VirtualSource(".", "source", (2, 2))
    with h5py.File(path, "w") as file:
        file["source"] = np.array(values, "i2")
        file.create_virtual_dataset("data", layout, fillvalue=-7)
    return path


def test_gaps_beside_overlapping_mappings_are_filled(tmp_path):
    """libhdf5 does not fill the gaps if the mappings total as many elements as were requested."""
    expected = np.array([[1, 2], [1, 2], [3, 4], [-7, -7]], "i2")
    with open_dataset(write_virtual(tmp_path / "in.h5", [[1, 2], [3, 4]], [np.s_[:2], np.s_[1:3]]), "/data") as view:
        assert_bitwise_equal(view.read(), expected)
        assert_bitwise_equal(view.transpose([1, 0]).read(), expected.T)


@pytest.mark.parametrize("virtual_selection", [np.s_[:2], np.s_[::2]])
def test_source_wider_than_declared_raises(tmp_path, virtual_selection):
    with pytest.raises(SlabcutError, match="is 2x3, but is mapped to 2x2"):
        read_source(write_virtual(tmp_path / "in.h5", [[1, 2, 3], [4, 5, 6]], [virtual_selection]), "/data")


def test_grown_source_gives_its_first_rows(tmp_path):
    path = write_virtual(tmp_path / "in.h5", [[1, 2], [3, 4], [5, 6]], [np.s_[:2]])
    assert read_source(path, "/data")[:, 0].tolist() == [1, 3, -7, -7]


@pytest.mark.parametrize("block_length", [1, 2])
@pytest.mark.parametrize("lengths", [(4, 4), (4, 2), (3, 2), (4, 1), (2, 4), (5, 3)])
def test_interleaved_writers_lack_only_their_unwritten_frames(tmp_path, block_length, lengths):
    """Each writer has an unlimited mapping."""
    unlimited, path = h5py.h5s.UNLIMITED, tmp_path / "in.h5"
    with h5py.File(path, "w") as file:
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        for writer_index, length in enumerate(lengths):
            file.create_dataset(f"writer_{writer_index}", data=np.ones(length, "i2"), maxshape=(None,))
            virtual_selection, source_selection = (h5py.h5s.create_simple((0,), (unlimited,)) for _ in range(2))
            virtual_selection.select_hyperslab(
                (writer_index * block_length,), (unlimited,), (2 * block_length,), (block_length,)
            )
            source_selection.select_hyperslab((0,), (1,), (1,), (unlimited,))
            properties.set_virtual(virtual_selection, b".", f"writer_{writer_index}".encode(), source_selection)
        h5py.h5d.create(file.id, b"data", h5py.h5t.STD_I16LE, virtual_selection, properties)
    expected = read_hdf5(path)
    assert_bitwise_equal(read_source(path, "/data", allow_missing=True), expected)
    with open_dataset(path, "/data") as view:
        for index, is_written in enumerate(expected):
            with contextlib.nullcontext() if is_written else pytest.raises(MissingDataError, match="is only"):
                assert view[index].read() == 1
