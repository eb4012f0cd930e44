"""The operator `mask`, and a detector's own pixel mask."""

import pickle

import h5py
import numpy as np
import pytest

from slabcut import Recipe, SlabcutError, from_array, open_dataset
from slabcut.app.main import main
from slabcut.engine.execution.masks import read_mask
from slabcut.engine.preview.statistics import compute_profile
from slabcut.engine.preview.values import ValueTransform
from slabcut.engine.runtime.context import ExecutionContext
from support.helpers import assert_raises_without_changes, create_sample, read_hdf5, write_hdf5
from support.reduction_oracle import assert_matches, bin_masked

VALUES = create_sample((4, 6, 6), "u1") + 244  # 255, which also marks masked pixels, is a valid value
MASK = (create_sample((6, 6), "u4", seed=1) > 7) * np.uint32(16)
MASKED = np.ma.array(VALUES, mask=np.broadcast_to(MASK != 0, VALUES.shape))


@pytest.fixture
def path(tmp_path):
    path = write_hdf5(tmp_path / "scan.h5", VALUES, (1, 4, 4), labels="FHW")
    with h5py.File(path, "a") as file:
        file["mask"] = MASK
    write_hdf5(tmp_path / "mask.h5", MASK)
    return path


@pytest.mark.parametrize("kind", ["path", "file", "large", "view", "array"])
def test_mask_applies_before_or_after_a_crop(path, set_config, kind):
    set_config(max_cached_mask_bytes=0 if kind == "large" else 1000)
    with open_dataset(path, "data") as view, open_dataset(path.with_name("mask.h5")) as mask_view:
        mask = {"path": "/mask", "view": mask_view, "array": MASK}.get(kind, f"{path.with_name('mask.h5')}::/data")
        key = (slice(None), slice(1, 5), slice(None, None, -2))
        for masked in (view.mask(mask)[key], view[key].mask(mask), view[key].mask(mask).mask(mask)):
            assert_matches(masked, MASKED[key])
            assert_matches(
                masked.bin(H=2, method="max").bin(F=4),
                bin_masked(bin_masked(MASKED[key], (1, 2, 1), "max"), (4, 1, 1), "mean"),
            )
        np.testing.assert_array_equal(masked.with_values("physical").read(), MASKED[key].astype("f4").filled(np.nan))
        np.testing.assert_array_equal(masked.astype("f8").read(), MASKED[key].astype("f8").filled(np.nan))
        np.testing.assert_array_equal(read_mask(masked.expression, ExecutionContext()), MASKED[key].mask[:1])
        assert_matches(view.apply(Recipe.from_json(masked.recipe.to_json())), MASKED[key])
        with pickle.loads(pickle.dumps(masked)) as copy:
            assert_matches(copy, MASKED[key])


def test_path_describes_the_source_and_an_array_the_view(path):
    with open_dataset(path, "data") as view:
        assert_matches(view[:, ::-1].mask("mask"), MASKED[:, ::-1])
        assert_matches(view[:, ::-1].mask(MASK[::-1]), MASKED[:, ::-1])


def test_image_mask_covers_the_labeled_rows_and_columns():
    assert_matches(from_array(VALUES.transpose(1, 2, 0), layout="HWC").mask(MASK), MASKED.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.zeros((5, 6)), r"shape 5x6, which matches neither .* \(4x6x6, cut to 4x2x6\)"),
        (np.zeros((2, 4, 6, 6)), "shape 2x4x6x6"),
        (1, "array of numbers"),
        ("/absent", "absent"),
        (" ", "needs a `source`"),
        ("bits:6x6:AAAA", "damaged"),
        ("bits:999999x999999:AAAA", "at most"),
    ],
)
def test_bad_mask_is_an_error(path, mask, message):
    with open_dataset(path, "data") as view, pytest.raises(SlabcutError, match=message):
        view[:, :2].mask(mask)


def test_export_never_replaces_the_mask_file(path):
    mask_path = path.with_name("mask.h5")
    with open_dataset(path, "data") as view, open_dataset(mask_path) as mask_view:
        for mask in (f"{mask_path}::/data", mask_path, mask_view):
            with assert_raises_without_changes(path.parent, SlabcutError, "source"):
                view.mask(mask).reduce("sum", "F").export(mask_path, overwrite=True)


def test_resumed_batch_notices_a_changed_mask(path, monkeypatch, capsys):
    monkeypatch.chdir(path.parent)
    command = ["export", "scan.h5::/data", "-o", "{stem}_sum.h5", "--mask", "mask.h5::/data", "--select", "H=2:"]
    command += ["--reduce", "sum:F", "--skip-existing", "--workers", "0"]
    assert main(command) == main(command) == 0
    np.testing.assert_array_equal(read_hdf5("scan_sum.h5"), np.where(MASK, 2**32 - 1, VALUES.sum(0))[2:])
    write_hdf5("mask.h5", np.zeros((6, 6)))
    assert main(command) == 1
    assert "not provably from this source state" in capsys.readouterr().err


@pytest.mark.parametrize("mask_name", ["pixel_mask", "detectorSpecific/pixel_mask"])
@pytest.mark.parametrize("is_stack", [False, True])
def test_pixel_mask_applies_to_reductions_and_statistics_but_not_to_a_cut(tmp_path, mask_name, is_stack):
    frames = np.where(MASKED.mask, 9000, VALUES).astype("u2")
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file[f"entry/instrument/detector/{mask_name}"] = MASK
        for index, part in enumerate(np.split(frames, 2) if is_stack else (), 1):
            file[f"entry/data/data_{index:06}"] = h5py.ExternalLink(
                write_hdf5(tmp_path / f"{index}.h5", part).name, "data"
            )
        if not is_stack:
            file["entry/data/data"] = frames
    with open_dataset(tmp_path / "master.h5", "/entry/data") as view:
        crop, expected = view[:, 1:, 2:], MASKED[:, 1:, 2:].astype("u2")
        np.testing.assert_array_equal(crop.read(), frames[:, 1:, 2:])
        assert_matches(crop.mask(f"/entry/instrument/detector/{mask_name}"), expected)
        assert_matches(crop.bin(3, axes=0, method="sum"), bin_masked(expected, (3, 1, 1), "sum"))
        assert crop.astype("u1", "scale").attrs["slabcut_scale_range"] == (expected.min(), expected.max())
        for statistic in ("mean", "sum", "min", "max", "std"):
            profile = compute_profile(crop.expression, ValueTransform(), ExecutionContext(), lambda _: None, statistic)
            assert_matches(crop.reduce(statistic, [1, 2]), bin_masked(expected, (1, 5, 4), statistic).ravel())
            np.testing.assert_array_equal(profile.means.y, crop.reduce(statistic, [1, 2]).read())
        assert profile.summary == (
            expected.count(),
            expected.sum(),
            expected.min(),
            expected.max(),
            expected.mask.sum(),
        )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_other_invalid_values_stay_invalid_in_an_export(tmp_path, dtype):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["data"] = np.array([[7, 1, 2, 8, 99]], "f4")
        file["data"].attrs.update(_FillValue=np.float32(7), missing_value=np.float32(8), valid_max=np.float32(50))
    with open_dataset(tmp_path / "in.h5") as view:
        view.astype(dtype).mask([[0, 1, 0, 0, 0]]).export(tmp_path / "out.h5")
    with open_dataset(tmp_path / "out.h5") as view:
        np.testing.assert_array_equal(view.with_values("physical").read(), [[np.nan, np.nan, 2, np.nan, np.nan]])


def test_second_mask_after_a_cast_marks_the_elements_of_both():
    view = from_array(np.array([1, 2, 255], "u1")).mask([1, 0, 0]).astype("i2").mask([0, 1, 0])
    assert (view.read().tolist(), view.attrs["_FillValue"]) == ([-32768, -32768, 255], -32768)


def test_masked_view_with_an_empty_axis_gives_empty_results(path):
    with open_dataset(path, "data") as view:
        masked = view[:, :0].mask("/mask")
        assert masked.reduce("max", "F").read().shape == (0, 6)
        assert masked.resize(W=3).bin(F=2, method="min").read().shape == (2, 0, 3)


@pytest.mark.parametrize("options", [[], ["--whole-file"], ["--stack", "--workers", "0"], ["--reduce", "max:F"]])
def test_export_does_not_declare_a_valid_value_missing(tmp_path, path, options, capsys):
    command = ["export", f"{path}::/data", "--mask", "/mask", *options, "-o", str(tmp_path / "out.h5")]
    command += ["--link", "none"] * ("--whole-file" in options)
    assert main(command) == 1
    assert "--dtype uint16" in capsys.readouterr().err
    assert not (tmp_path / "out.h5").exists()
    assert main([*command, "--dtype", "uint16"]) == 0
    expected = MASKED.max(axis=0) if "--reduce" in options else MASKED
    with open_dataset(tmp_path / "out.h5", "data") as view:
        assert view.dtype == "u2"
        np.testing.assert_array_equal(
            view.with_values("physical").read().squeeze(), expected.astype("f4").filled(np.nan)
        )
