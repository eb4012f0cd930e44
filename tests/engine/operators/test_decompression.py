"""The inflate operator, and packed exports."""

import gzip
import zlib

import h5py
import imagecodecs
import lz4.block
import lz4.frame
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slabcut.engine import DamagedChunkError, SlabcutError, from_array, open_dataset
from support.helpers import assert_bitwise_equal, create_index_strategy, create_sample, pack_frames

COMPRESSORS = {
    "LZ4": lambda data: lz4.block.compress(data, store_size=False),
    "lz4-sized": lz4.block.compress,
    "lz4-frame": lz4.frame.compress,
    "zlib": zlib.compress,
    "gzip": gzip.compress,
    "zstd": imagecodecs.zstd_encode,
}
FRAMES = create_sample((5, 6, 7))
BLOB, OFFSETS, SIZES = pack_frames(FRAMES)


def inflate_blob(blob=BLOB, **arguments):
    """Return `blob` inflated with the shape and type of `FRAMES`, unless `arguments` override them."""
    return from_array(blob).inflate(**({"shape": (6, 7), "dtype": "uint16"} | arguments))


@pytest.mark.parametrize("algorithm", COMPRESSORS)
@given(data=st.data())
def test_inflated_selection_equals_the_frames(algorithm, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    frames = create_sample(shape, data.draw(st.sampled_from(["?", "u1", "i2", "f8"])), noise=data.draw(st.booleans()))
    blob, offsets, sizes = pack_frames(frames, COMPRESSORS[algorithm])
    index_arguments = data.draw(st.sampled_from([{"chunk_sizes": sizes}, {"chunk_offsets": offsets}]))
    view = inflate_blob(blob, shape=shape[1:], dtype=frames.dtype, algorithm=algorithm, **index_arguments)
    index = data.draw(create_index_strategy(shape))
    assert_bitwise_equal(view[index].read(), frames[index])


def test_frames_are_located_by_offsets_sizes_both_or_neither():
    assert_bitwise_equal(inflate_blob(BLOB[: SIZES[0]]).read(), FRAMES[0])
    assert_bitwise_equal(inflate_blob(chunk_sizes=SIZES[:2]).read(), FRAMES[:2])
    assert_bitwise_equal(inflate_blob(chunk_offsets=OFFSETS[3:]).read(), FRAMES[3:])
    order = [4, 0, 0, 2]
    assert_bitwise_equal(inflate_blob(chunk_offsets=OFFSETS[order], chunk_sizes=SIZES[order]).read(), FRAMES[order])
    assert inflate_blob(chunk_sizes=[]).read().shape == inflate_blob(chunk_offsets=[]).read().shape == (0, 6, 7)
    assert inflate_blob(chunk_sizes=SIZES, shape=84, dtype="u1").read().shape == (5, 84)
    assert inflate_blob(chunk_sizes=SIZES, shape=(0, 3)).read().shape == (5, 0, 3)
    blob = pack_frames([np.float32(1.5)])[0]
    assert inflate_blob(blob, shape=[], dtype="f4").read() == 1.5


def test_sequence_axis_is_prepended_to_the_frame_layout():
    assert inflate_blob(layout="HW").layout == "HW"
    assert inflate_blob(layout="HW", chunk_sizes=SIZES[:1]).layout == "FHW"
    assert inflate_blob(layout="HW", chunk_sizes=SIZES, sequence_axis_name="D").layout == "DHW"
    assert inflate_blob(chunk_sizes=SIZES).layout == ""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"blob": FRAMES[0, 0]}, "needs uint8"),
        ({"blob": np.zeros((2, 2), "u1")}, "one axis"),
        ({"blob": BLOB[:0], "chunk_sizes": []}, "empty"),
        ({"shape": None}, "needs the shape"),
        ({"shape": [[6, 7]]}, "flat list"),
        ({"shape": (6, -7)}, "negative"),
        ({"shape": (2**20, 2**20)}, "limit"),
        ({"dtype": "S2"}, "numeric"),
        ({"algorithm": "brotli"}, "algorithm"),
        ({"layout": "HWC"}, "layout"),
        ({"sequence_axis_name": "FF"}, "one letter"),
        ({"chunk_offsets": [0, -1]}, "Chunk 1 has the negative offset"),
        ({"chunk_offsets": [0, 1, len(BLOB)]}, "Chunk 2 has the offset"),
        ({"chunk_offsets": [0, 2**70]}, "Chunk 1 has the offset"),
        ({"chunk_offsets": [0, 9, 9]}, "Chunk 2 .* must increase"),
        ({"chunk_sizes": [4, 0]}, "Chunk 1 has the size 0"),
        ({"chunk_sizes": [len(BLOB) + 1]}, "Chunk 0 has the size"),
        ({"chunk_sizes": [1, len(BLOB)]}, "Chunk 1 ends at"),
        ({"chunk_sizes": [1.5]}, "must be integers"),
        ({"chunk_sizes": [1, 2], "chunk_offsets": [0]}, "1 chunk offsets but 2"),
        ({"chunk_sizes": [1, 2], "chunk_offsets": [0, len(BLOB) - 1]}, "Chunk 1 ends at"),
        ({"chunk_sizes": "/sizes"}, "array has no dataset"),
    ],
)
def test_invalid_argument_error_names_the_cause(arguments, cause):
    with pytest.raises(SlabcutError, match=cause):
        inflate_blob(**arguments)


@pytest.mark.parametrize("algorithm", COMPRESSORS)
@pytest.mark.parametrize(("shape", "expected_bytes"), [((6, 8), 96), ((6, 6), 72)])
def test_wrong_shape_error_names_the_frame_and_both_sizes(algorithm, shape, expected_bytes):
    blob, _, sizes = pack_frames(FRAMES, COMPRESSORS[algorithm])
    with pytest.raises(DamagedChunkError, match=f"frame 3 decompresses to 84 bytes, not {expected_bytes}"):
        inflate_blob(blob, shape=shape, chunk_sizes=sizes, algorithm=algorithm)[3].read()


@pytest.mark.parametrize("algorithm", COMPRESSORS)
def test_truncated_frame_is_an_error(algorithm):
    blob, offsets, sizes = pack_frames(FRAMES, COMPRESSORS[algorithm])
    sizes[2] -= 3
    with pytest.raises(DamagedChunkError, match="frame 2"):
        inflate_blob(blob, chunk_offsets=offsets, chunk_sizes=sizes, algorithm=algorithm).read()


@pytest.mark.parametrize("algorithm", list(COMPRESSORS)[1:])
def test_error_suggests_the_matching_algorithm(algorithm):
    blob, _, sizes = pack_frames(FRAMES, COMPRESSORS[algorithm])
    with pytest.raises(DamagedChunkError, match=f"It does as {algorithm}:"):
        inflate_blob(blob, chunk_sizes=sizes).read()


def test_only_the_selected_frame_is_read(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        blob = file.create_dataset("group/blob", (50 * 10**9,), "u1", chunks=(2**16,))
        file["group/offsets"] = offsets = np.arange(10_000) * 5 * 10**6
        file["sizes"] = np.full(10_000, SIZES[0], "f4")
        blob[offsets[5000] : offsets[5000] + SIZES[0]] = BLOB[: SIZES[0]]
    with open_dataset(tmp_path / "in.h5", "group/blob") as blob:
        frames = blob.inflate((6, 7), "u2", chunk_offsets="offsets", chunk_sizes="/sizes")
        assert_bitwise_equal(frames[5000].read(), FRAMES[0])  # every other frame is zeros, which do not inflate


def test_each_variable_length_row_is_one_frame(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        rows = file.create_dataset("data", (5,), h5py.vlen_dtype("u1"))
        for index, row in enumerate(np.split(BLOB, OFFSETS[1:])):
            rows[index] = row
    with open_dataset(tmp_path / "in.h5", "data") as view:
        frames = view.inflate((6, 7), "u2")
        for index in np.s_[:, ::-2, 1::3, 4]:
            assert_bitwise_equal(frames[index].read(), FRAMES[index])


def test_inflate_replaces_only_the_description_of_an_uncut_packed_file(tmp_path):
    from_array(FRAMES).export(tmp_path / "out.h5", packed="lz4")
    with open_dataset(tmp_path / "out.h5") as view:
        flat_frames = view.inflate(42, "u2", chunk_sizes="chunk_sizes")
        assert_bitwise_equal(flat_frames.read(), FRAMES.reshape(5, 42))
        for derived_view in (view[1:], view[::-1], view.astype("f4"), flat_frames):
            with pytest.raises(SlabcutError, match="bytes along one axis"):
                derived_view.inflate(42, "u2", chunk_sizes="chunk_sizes")


def test_inflated_bytes_can_be_inflated_again():
    outer_blob = lz4.block.compress(BLOB, store_size=False)
    view = from_array(outer_blob).inflate(len(BLOB)).inflate((6, 7), "u2", chunk_sizes=SIZES)
    assert_bitwise_equal(view.read(), FRAMES)


@pytest.mark.parametrize(("name", "prefix"), [("", ""), ("::/a/cam", "a/cam_")])
def test_packed_export_round_trips_and_can_be_described_again(tmp_path, name, prefix):
    frames = create_sample((40, 300, 500), ">u2")
    from_array(frames, "TYX").export(f"{tmp_path}/out.h5{name}", packed="lz4")
    with h5py.File(tmp_path / "out.h5") as file:
        blob, offsets, sizes = (
            file[path][()] for path in (name[2:] or "data", f"{prefix}chunk_offsets", f"{prefix}chunk_sizes")
        )
    assert offsets.tolist() == [0, *np.cumsum(sizes)[:-1]]
    for frame, offset, size in zip(frames, offsets, sizes, strict=True):
        assert lz4.block.decompress(blob[offset : offset + size], frame.nbytes) == frame.astype("<u2").tobytes()
    with open_dataset(tmp_path / "out.h5") as view:
        assert view.layout == "TYX"
        assert_bitwise_equal(view.read(), frames.astype("<u2"))
        assert view.inflate(300_000, chunk_sizes=sizes).shape == (40, 300_000)
    from_array(frames[:2]).export(f"{tmp_path}/out.h5{name}", packed="lz4", overwrite=True)
    with open_dataset(tmp_path / "out.h5") as view:
        assert view.shape == (2, 300, 500)
