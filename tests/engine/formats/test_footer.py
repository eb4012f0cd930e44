"""The time stamp, color bar and scale bar of PNG and MP4 exports."""

import h5py
import numpy as np
import pytest
from PIL import Image

from slabcut.app.main import main
from slabcut.engine import SlabcutError, UsageError, export_many, from_array, open_dataset
from slabcut.engine.formats.footer import FrameStamper

VALUES = np.random.default_rng(0).integers(0, 256, (3, 4, 30, 401), dtype="u1")


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["data"], file["time"] = VALUES, [0, 31, 59]
        file["data"].attrs["element_size_um"] = [2, 0.5, 0.5]
        file["time"].attrs["units"] = "days since 2001-01-15"
        file["time"].make_scale("time")
        file["data"].dims[0].attach_scale(file["time"])
        for axis, label in zip(file["data"].dims, "TZYX", strict=True):
            axis.label = label
    return f"{tmp_path}/in.h5::/data"


def read_png(path):
    with Image.open(path) as image:
        return np.asarray(image)


def test_stamp_names_source_position_of_kept_and_removed_axes(path):
    with open_dataset(path) as view:
        assert FrameStamper(view[::-1, 3].expression, 1).list_sample_stamps()[:2] == [
            "2001-03-15, Z = 6.0 um",
            "2001-02-15, Z = 6.0 um",
        ]
    assert FrameStamper(from_array(VALUES[0])[2:].expression, 1).format_stamp([1]) == "frame = 3"


@pytest.mark.parametrize(("step", "expected_length"), [(1, 100), (4, 25)])
def test_scale_bar_has_true_length_and_covers_no_data(path, tmp_path, step, expected_length):
    with open_dataset(path) as view:
        view[0, 0, :, ::step].export(tmp_path / "out.png", annotate="scale-bar", verify=True)
    pixels = read_png(tmp_path / "out.png")[..., 0]
    assert np.array_equal(pixels[:30], VALUES[0, 0, :, ::step])
    assert np.argmax(pixels[30 + 11, 6:] < 255) == expected_length  # 50 µm


def test_small_image_is_enlarged_with_its_scale_bar(path, tmp_path):
    with open_dataset(path) as view:
        view[0, 0, :, :40].export(tmp_path / "out.png", annotate="scale-bar", verify=True)
    pixels = read_png(tmp_path / "out.png")[..., 0]
    assert np.array_equal(pixels[:150], np.kron(VALUES[0, 0, :, :40], np.ones((5, 5), "u1")))
    assert np.argmax(pixels[150 + 11, 6:] < 255) == 50  # 5 µm


def test_command_and_batch_stamp_each_frame_alike(path, tmp_path):
    arguments = ["export", path, "--select", "Z=0", "--annotate", "Time stamp, colour_bar,scale-bar"]
    assert main([*arguments, "-o", f"{tmp_path}/out.png"]) == 0
    with open_dataset(path) as view:
        recipe = view.select(Z=0).recipe
    export_many(path, f"{tmp_path}/{{stem}}.png", recipe, annotate=["time", "color-bar", "scale-bar"], workers=0)
    first, second, batch_second = (
        read_png(tmp_path / name) for name in ("out_frames/0000.png", "out_frames/0001.png", "in_frames/0001.png")
    )
    assert np.array_equal(second, batch_second)
    changed_columns = np.flatnonzero((first != second)[30:].any(axis=(0, 2)))
    assert 0 < changed_columns.max() < 80  # only the date differs


def test_narrow_video_is_widened_for_its_footer(path, tmp_path):
    av = pytest.importorskip("av")
    with open_dataset(path) as view:
        view[:, 0, :, :9].export(tmp_path / "out.mp4", annotate=["time", "color-bar"], verify=True)
    with av.open(tmp_path / "out.mp4") as video:
        frames = list(video.decode(video=0))
    assert (len(frames), frames[0].height, frames[0].width > 100) == (3, 6 * 30 + 2 * 22, True)


@pytest.mark.parametrize(
    ("output", "annotate", "error", "message"),
    [
        ("out.png", "scale-bar", SlabcutError, "evenly spaced columns with a unit"),
        ("out.png", "time", SlabcutError, "needs an axis besides"),
        ("out.png", "legend", UsageError, "takes any of time, color-bar, scale-bar"),
        ("out.npy", "time", UsageError, "takes no annotations"),
    ],
)
def test_impossible_annotation_is_refused(tmp_path, output, annotate, error, message):
    with pytest.raises(error, match=message):
        from_array(VALUES[0, 0]).export(tmp_path / output, annotate=annotate, dry_run=True)
