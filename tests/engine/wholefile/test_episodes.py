"""ALOHA and robomimic files stay readable by loaders that follow their published layouts."""

import h5py
import numpy as np
import pytest

from slabcut import Recipe, SlabcutError, open_dataset, open_file
from support.whole_files import (
    CAMERAS,
    load_aloha_episode,
    load_robomimic_demos,
    write_aloha_episode,
    write_robomimic_demos,
)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize(("selection", "key"), [("F=2:9", np.s_[2:9]), ("F=[7,1,2]", [7, 1, 2])])
def test_trimmed_aloha_episode_is_in_step(tmp_path, is_compressed, selection, key):
    source_path = write_aloha_episode(tmp_path / "episode_0.hdf5", is_compressed=is_compressed)
    with open_file(source_path) as file:
        file.select(selection).export(tmp_path / "out.hdf5", verify=True)
    actions, positions, images = load_aloha_episode(source_path)
    for actual, expected in zip(
        load_aloha_episode(tmp_path / "out.hdf5"), (actions[key], positions[key], images[:, key]), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    with h5py.File(source_path) as source, h5py.File(tmp_path / "out.hdf5") as output:
        assert (output.attrs["sim"], output.attrs["compress"]) == (False, is_compressed)
        np.testing.assert_array_equal(
            output["observations/images/cam_left"], source["observations/images/cam_left"][()][key]
        )


def test_spatial_cut_decodes_jpeg_in_the_channel_order_of_the_loader(tmp_path):
    source_path = write_aloha_episode(tmp_path / "episode_0.hdf5", is_compressed=True)
    with open_file(source_path) as file:
        report = file.select("F=1:5, H=4:20").export(tmp_path / "out.hdf5", verify=True)
    np.testing.assert_array_equal(
        load_aloha_episode(tmp_path / "out.hdf5")[2], load_aloha_episode(source_path)[2][:, 1:5, 4:20]
    )
    assert report.losses == ("Dropped (the cameras are no longer JPEG): /compress_len.",)


@pytest.mark.parametrize("excluded_cameras", [(), ("cam_high",)])
def test_jpeg_is_encoded_again_with_its_lengths_in_the_order_of_the_recorder(tmp_path, excluded_cameras):
    source_path = write_aloha_episode(tmp_path / "episode_0.hdf5", is_compressed=True)
    with open_file(source_path) as file:
        view = file.select("F=1:5").resize(H=12, W=16).exclude(*excluded_cameras)
        view.export(tmp_path / "out.hdf5", jpeg_quality=95, verify=True)
    cameras = [name for name in CAMERAS if name not in excluded_cameras]
    images = load_aloha_episode(source_path)[2][list(map(CAMERAS.index, cameras)), 1:5]
    expected = images.reshape(-1, 4, 12, 2, 16, 2, 3).mean(axis=(3, 5))
    np.testing.assert_allclose(load_aloha_episode(tmp_path / "out.hdf5", cameras)[2], expected, atol=4)
    with h5py.File(tmp_path / "out.hdf5") as output:
        assert (output.attrs["compress"], output["compress_len"].dtype) == (True, np.float32)


def test_jpeg_cannot_hold_means(tmp_path):
    with open_file(write_aloha_episode(tmp_path / "episode_0.hdf5", is_compressed=True)) as file:
        with pytest.raises(SlabcutError, match="JPEG holds frames of uint8"):
            file.bin(H=2).export(tmp_path / "out.hdf5", jpeg_quality=90)
        file.bin(H=2).astype("uint8", "clip").export(tmp_path / "out.hdf5", jpeg_quality=90)
    assert load_aloha_episode(tmp_path / "out.hdf5")[2].shape == (3, 12, 12, 32, 3)


def test_cut_is_resolved_for_each_demo(tmp_path):
    source_path = write_robomimic_demos(tmp_path / "demos.hdf5")
    with open_file(source_path) as file:
        file.select("F=1:-2, W=25%:75%").export(tmp_path / "out.hdf5", verify=True)
    actual = load_robomimic_demos(tmp_path / "out.hdf5")
    for name, arrays in load_robomimic_demos(source_path).items():
        for key, values in arrays.items():
            width = values.shape[2] if values.ndim == 4 else 0
            expected = values[1:-2, :, width // 4 : 3 * width // 4] if width else values[1:-2]
            np.testing.assert_array_equal(actual[name][key], expected)


def test_named_camera_trims_its_own_demo_and_resizes_all(tmp_path):
    with open_file(write_robomimic_demos(tmp_path / "demos.hdf5"), "/data/demo_1/obs/front_image") as file:
        file.select("F=2:6").resize(H=4, W=4).export(tmp_path / "out.hdf5")
    demos = load_robomimic_demos(tmp_path / "out.hdf5").values()
    for key in ("obs/front_image", "next_obs/front_image", "obs/wrist_image"):
        assert [demo[key].shape for demo in demos] == [(length, 4, 4, 3) for length in (8, 4, 7)]


def test_excluded_demo_leaves_the_total_and_the_masks(tmp_path):
    with open_file(write_robomimic_demos(tmp_path / "demos.hdf5")) as file:
        file.exclude("demo_0", "/data/demo_2").select(F=[0, 1, 10]).export(tmp_path / "out.hdf5")
    assert list(load_robomimic_demos(tmp_path / "out.hdf5", "train")) == ["demo_1"]
    assert not load_robomimic_demos(tmp_path / "out.hdf5", "valid")


def test_single_datasets_have_layouts(tmp_path):
    episode_path = write_aloha_episode(tmp_path / "episode_0.hdf5", is_compressed=False)
    demos_path = write_robomimic_demos(tmp_path / "demos.hdf5")
    for path, dataset, expected in (
        (episode_path, "/observations/images/cam_high", "FHWC"),
        (episode_path, "/action", "F?"),
        (demos_path, "/data/demo_2/obs/wrist_image", "FHWC"),
        (demos_path, "/data/demo_2/rewards", "F"),
    ):
        with open_dataset(path, dataset) as view:
            assert view.layout == expected


def test_filter_on_a_dataset_uses_that_of_each_demo(tmp_path):
    write_robomimic_demos(path := tmp_path / "demos.hdf5", lengths=(8, 8, 7))
    with h5py.File(path, "r+") as source:
        for index, demo in enumerate(source["data"].values()):
            demo["rewards"][...] = np.arange(len(demo["rewards"])) > index
        expected = [demo["actions"][index + 1 :] for index, demo in enumerate(source["data"].values())]
    with open_file(path) as file:
        cut = file.filter("/data/demo_1/rewards > 0")
        for index, actions in enumerate(expected):
            np.testing.assert_array_equal(cut[f"/data/demo_{index}/actions"].read(), actions)


def test_recipe_of_a_jpeg_episode_fits_a_raw_one(tmp_path):
    steps = '{"op": "inflate", "algorithm": "jpeg"}, {"op": "resize", "axes": ["H", "W"], "shape": [4, 4]}'
    recipe = Recipe.from_json(f'{{"slabcut_recipe": 1, "steps": [{steps}]}}')
    with open_file(write_aloha_episode(tmp_path / "raw.hdf5", is_compressed=False)) as file:
        file.apply(recipe).export(tmp_path / "out.hdf5", jpeg_quality=90)
    assert load_aloha_episode(tmp_path / "out.hdf5")[2].shape == (3, 12, 4, 4, 3)


def test_cameras_of_all_demos_share_one_file_handle(tmp_path):
    with open_file(write_robomimic_demos(tmp_path / "demos.hdf5")) as file:
        plan = file.resize(H=6, W=6).plan()
        assert len(plan.leader_expressions) > 1
        assert h5py.h5f.get_obj_count(file.tree.file.id, h5py.h5f.OBJ_FILE) == 1
