"""JPEG and PNG frames in rows of bytes, against Pillow."""

import io
import pickle
import struct

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from slabcut.app.main import main
from slabcut.engine import DamagedChunkError, SlabcutError, from_array, open_dataset
from slabcut.engine.operators.image_decoding import detect_stored_format
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5

FRAMES = create_sample((5, 21, 34, 3), "u1", noise=True)


def encode_frame(frame, algorithm="jpeg", **options):
    Image.fromarray(frame).save(buffer := io.BytesIO(), algorithm, **options)
    return buffer.getvalue()


def decode_with_pillow(rows):
    return np.stack([np.asarray(Image.open(io.BytesIO(row))) for row in rows])


def pad_rows(rows):
    return np.array(rows, f"S{max(map(len, rows)) + 7}").view("u1").reshape(len(rows), -1)


def write_episode(path, rows):
    with h5py.File(path, "w") as file:
        file.create_dataset("padded", data=pad_rows(rows), chunks=(1, pad_rows(rows).shape[1]))
        file["strings"] = np.array(rows)
        ragged = file.create_dataset("ragged", (len(rows),), h5py.vlen_dtype("u1"))
        for frame_index, row in enumerate(rows):
            ragged[frame_index] = np.frombuffer(row, "u1")
    return path


@pytest.mark.parametrize(
    ("algorithm", "frames", "options"),
    [
        ("jpeg", FRAMES, {}),
        ("jpeg", FRAMES, {"subsampling": 0, "progressive": True, "quality": 95, "comment": b"\xff\xc0\xff\xd9"}),
        ("jpeg", FRAMES[..., 0], {}),
        ("png", FRAMES, {}),
        ("png", create_sample((5, 9, 8, 4), "u1", noise=True), {}),
        ("png", create_sample((5, 9, 8), "u2", noise=True), {}),
    ],
)
def test_frames_equal_pillow(tmp_path, algorithm, frames, options):
    rows = [encode_frame(frame, algorithm, **options) for frame in frames]
    expected = decode_with_pillow(rows)
    for name in ("padded", "ragged", "strings"):
        with open_dataset(write_episode(tmp_path / f"{name}.h5", rows), name) as view:
            assert (view.ndim, detect_stored_format(view.expression)) == (1 + (name == "padded"), algorithm)
            decoded = view.inflate(algorithm=algorithm)
            assert (decoded.layout, detect_stored_format(decoded.expression)) == ("FHWC"[: frames.ndim], None)
            assert_bitwise_equal(decoded.read(), expected)
            assert_bitwise_equal(pickle.loads(pickle.dumps(decoded[::-2, 3:, 1])).read(), expected[::-2, 3:, 1])


def test_command_line_and_its_recipe_decode_frames(tmp_path):
    rows = list(map(encode_frame, FRAMES))
    source, recipe = f"{write_episode(tmp_path / 'in.h5', rows)}::/padded", str(tmp_path / "recipe.json")
    options = ["--algorithm", "jpeg", "--select", "F=1:", "--save-recipe", recipe]
    assert main(["export", source, *options, "-o", str(tmp_path / "a.h5")]) == 0
    assert main(["export", source, "--recipe", recipe, "-o", str(tmp_path / "b.h5")]) == 0
    for name in ("a.h5", "b.h5"):
        assert_bitwise_equal(read_hdf5(tmp_path / name), decode_with_pillow(rows)[1:])


def test_other_data_is_not_detected_as_images():
    for values in (
        FRAMES,
        create_sample((4, 99), "u1"),
        np.array([b"words"]),
        np.zeros((0, 99), "u1"),
        np.array([None]),
    ):
        assert detect_stored_format(from_array(values).expression) is None
        with pytest.raises(SlabcutError):
            from_array(values).inflate(algorithm="jpeg")


def declare_huge_size(row):
    offset = row.index(b"\xff\xc0") + 5
    return row[:offset] + struct.pack(">HH", 60_000, 60_000) + row[offset + 4 :]


@pytest.mark.parametrize("frame_index", [0, 3])
@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"", "is not JPEG"),
        (encode_frame(FRAMES[0])[:-99], "is truncated"),
        (encode_frame(FRAMES[0], "png"), "is not JPEG but PNG"),
        (declare_huge_size(encode_frame(FRAMES[0])), "is 60000x60000; the limit is"),
    ],
    ids=["empty", "short", "png", "huge"],
)
def test_invalid_frame_raises_and_other_frames_remain_readable(frame_index, row, reason):
    rows = list(map(encode_frame, FRAMES))
    view = from_array(pad_rows([*rows[:frame_index], row, *rows[frame_index + 1 :]])).inflate(algorithm="jpeg")
    with pytest.raises(DamagedChunkError, match=f"frame {frame_index} {reason}"):
        view.read()
    assert_bitwise_equal(view[1:3].read(), decode_with_pillow(rows[1:3]))


@pytest.mark.parametrize(
    ("mismatched_frame", "description"), [(FRAMES[0, :9], "9x34"), (FRAMES[0, ..., 0], "21x34 uint8")]
)
def test_frame_of_another_shape_is_named_in_the_error(mismatched_frame, description):
    with pytest.raises(DamagedChunkError, match=f"frame 1 is {description}, but frame 0 is 21x34x3"):
        from_array(pad_rows([encode_frame(FRAMES[0]), encode_frame(mismatched_frame)])).inflate(algorithm="jpeg").read()


@pytest.mark.parametrize("algorithm", ["jpeg", "png"])
@given(data=st.data())
def test_mutated_frames_give_a_frame_or_an_error(algorithm, data):
    rows = pad_rows([encode_frame(FRAMES[0], algorithm)] * 2).copy()
    rows[1, data.draw(st.integers(0, 200) | st.integers(0, rows.shape[1] - 1))] = data.draw(st.integers(0, 255))
    try:
        outcome = from_array(rows).inflate(algorithm=algorithm)[1].read().shape
    except DamagedChunkError as error:
        outcome = "frame 1" in str(error)
    assert outcome in (FRAMES.shape[1:], True)
