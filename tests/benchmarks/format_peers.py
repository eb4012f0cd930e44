"""For each format, a baseline writer that uses h5py and the format's library, and a reader for the output.

Usage: format_peers.py FORMAT WORKLOAD SOURCE OUTPUT
"""

import sys
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import peer

WHITE_LEVEL = 1020


def get_format_selection(format_name, name):
    """Return the crop of the workload `name`, with fewer axes if `format_name` is a table or image format."""
    crop = peer.CROPS[name]
    if name == "microscope":
        crop = (0 if format_name in ("CSV", "PNG", "MP4") else slice(None), crop[1], 0, *crop[3:])
    if format_name == "CSV":
        return (0, 0, *crop[2:]) if name == "microscope" else (0, *crop[1:], *[0] * (name == "camera"))
    return crop


def write_npy(values, output, _):
    np.save(output, values)


def write_zarr(values, output, chunks):
    import zarr
    from zarr.codecs import ZstdCodec

    zarr.open_group(output, mode="w").create_array("data", data=values, chunks=chunks, compressors=ZstdCodec(level=1))


def read_zarr(path):
    import zarr

    return zarr.open_group(path, mode="r")["data"][...]


def write_tiff(values, output, _, **options):
    import tifffile

    tifffile.imwrite(output, values, **options)


def read_tiff(path):
    import tifffile

    return tifffile.imread(path)


def write_packed(values, output, _):
    import lz4.block

    blocks = [lz4.block.compress(frame, store_size=False) for frame in values]
    with h5py.File(output, "w") as file:
        file["data"], file["chunk_sizes"] = np.frombuffer(b"".join(blocks), "u1"), [len(block) for block in blocks]


def read_packed(path):
    import lz4.block

    with h5py.File(path) as file:
        sizes = next(file[name][()] for name in file if name.endswith("sizes"))
        blocks = np.split(file["data"][()], np.cumsum(sizes)[:-1])
    return np.frombuffer(b"".join(lz4.block.decompress(block, 2**25) for block in blocks), "u1")


def write_csv(values, output, _):
    np.savetxt(output, values, "%.9g" if values.dtype.kind == "f" else "%d", ",")


def read_csv(path):
    return np.loadtxt(path, "f4", delimiter=",")


def render_frame(frame):
    return frame if frame.dtype == np.uint8 else np.rint(np.clip(frame / WHITE_LEVEL, 0, 1) * 255).astype("u1")


def get_frames_directory(output):
    return output.with_name(f"{output.stem}_frames")


def write_png(values, output, _):
    import imagecodecs

    get_frames_directory(output).mkdir()
    for frame_index, frame in enumerate(values):
        (get_frames_directory(output) / f"{frame_index:04}.png").write_bytes(
            imagecodecs.png_encode(render_frame(frame), level=1)
        )


def read_png(path):
    from PIL import Image

    return np.stack([Image.open(frame) for frame in sorted(get_frames_directory(path).iterdir())])


def write_mp4(values, output, _):
    import av

    with av.open(output, "w") as video:
        stream = video.add_stream("libx264", rate=25, options={"crf": "18", "preset": "veryfast"})
        stream.height, stream.width = (extent + extent % 2 for extent in values.shape[1:3])
        for frame in values:
            video.mux(
                stream.encode(av.VideoFrame.from_ndarray(render_frame(frame), "rgb24" if frame.ndim > 2 else "gray"))
            )
        video.mux(stream.encode())


def read_mp4(path):
    """Return the size of each frame. The codec is lossy, so the pixel values are not compared."""
    import av

    with av.open(path) as video:
        return [(frame.height, frame.width) for frame in video.decode(video=0)]


# Format name: (suffix, slabcut export options, baseline writer, reader).
FORMATS = {
    "NumPy": (".npy", {}, write_npy, np.load),
    "Zarr": (".zarr", {}, write_zarr, read_zarr),
    "TIFF": (".tif", {}, write_tiff, read_tiff),
    "TIFF, gzip": (
        ".tif",
        {"compression": "gzip"},
        partial(write_tiff, compression="zlib", compressionargs={"level": 4}, maxworkers=64),
        read_tiff,
    ),
    "packed": (".h5", {"packed": "lz4"}, write_packed, read_packed),
    "CSV": (".csv", {}, write_csv, read_csv),
    "PNG": (".png", {"levels": (0, WHITE_LEVEL)}, write_png, read_png),
    "MP4": (".mp4", {"levels": (0, WHITE_LEVEL)}, write_mp4, read_mp4),
}


def export(format_name, name, source, output):
    with h5py.File(source) as file:
        data, index = peer.get_frames(name, file), get_format_selection(format_name, name)
        values = data[index]
        chunk_shape = [
            extent
            for axis, extent in enumerate(data.chunks)
            if not isinstance((*index, ...)[min(axis, len(index))], int)
        ]
    FORMATS[format_name][2](values, Path(output), tuple(map(min, chunk_shape, values.shape)))


if __name__ == "__main__":
    export(*sys.argv[1:])
