"""The search for labels, cameras and per-frame arrays near a dataset."""

import h5py
import numpy as np
import pytest

from slabcut.app.gui.link_search import search_related_arrays
from slabcut.engine.formats.dispatch import open_catalog
from slabcut.engine.formats.hdf5.tree_listing import TreeLister
from slabcut.engine.model.image_axes import ImageAxes
from support.array_files import write_labeled_image
from support.whole_files import write_robomimic_demos


def search(file, path, shape, image_axes):
    with open_catalog(file) as catalog:
        return search_related_arrays(catalog, path, shape, image_axes, 0, None)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_labels_are_found_without_their_coarser_levels(tmp_path, zarr_format):
    path = write_labeled_image(tmp_path / "image.zarr", np.ones((2, 3, 8, 10), "u1"), zarr_format)
    assert search(path, "/0", (2, 3, 8, 10), ImageAxes(2, 3, 0)) == [("/labels/cells/0", "labels", (1, 2, 3), True)]


def test_only_the_own_demo_of_a_large_file_is_listed(tmp_path, monkeypatch):
    path = write_robomimic_demos(tmp_path / "demos.hdf5", lengths=(8, 8))
    with h5py.File(path, "r+") as file:
        for index in range(2, 300):
            file.create_group(f"data/demo_{index}")
    listed_paths, add_object = [], TreeLister._add_object
    monkeypatch.setattr(
        TreeLister, "_add_object", lambda *arguments: listed_paths.append(arguments[2]) or add_object(*arguments)
    )
    arrays = search(path, "/data/demo_1/obs/front_image", (8, 12, 12, 3), ImageAxes(1, 2, 3))
    assert len(listed_paths) < 20
    assert {array.path.removeprefix("/data/demo_1/"): array.is_default for array in arrays} == {
        **dict.fromkeys(("obs/wrist_image", "actions", "states"), True),
        **dict.fromkeys(("next_obs/front_image", "obs/joints", "rewards", "dones"), False),
    }


def test_masks_and_labels_of_another_sample_are_only_offered(tmp_path):
    with h5py.File(tmp_path / "samples.h5", "w") as file:
        for name in ("a/image", "a/mask", "b/image", "b/labels"):
            file[name] = np.ones((8, 9), "u1")
    for path, expected in (("/a/image", []), ("/b/image", ["/b/labels"]), ("/b/labels", [])):
        arrays = search(tmp_path / "samples.h5", path, (8, 9), ImageAxes(0, 1))
        assert {array.path for array in arrays} == {"/a/mask", "/b/labels"} - {path}
        assert [array.path for array in arrays if array.is_default] == expected
