"""The h5py baseline: one call for a read, and a chunk-aligned loop for an export.

Usage: peer.py WORKLOAD SOURCE OUTPUT
"""

import itertools
import sys

import h5py
import hdf5plugin
import lz4.block
import numpy as np

PACKED_FRAME_SHAPE = (720, 1280)
CODECS = {
    "detector": hdf5plugin.Bitshuffle(),
    "microscope": {"compression": "gzip", "shuffle": True},
    "camera": hdf5plugin.LZ4(),
    "climate": {"compression": "gzip", "shuffle": True},
    "volume": hdf5plugin.Zstd(),
    "packed": hdf5plugin.LZ4(),
}
CROPS = {
    "detector": np.s_[:, 825:1337, 778:1290],
    "microscope": np.s_[:, :, :, 256:768, 256:768],
    "camera": np.s_[:, 128:352, 208:432],
    "climate": np.s_[:, 240:481, 300:900],
    "volume": np.s_[:, 200:712, 300:812],
    "packed": np.s_[:, 248:472, 528:752],
}
CHUNK_ALIGNED_CROPS = {"microscope": np.s_[:, 4:28], "climate": np.s_[:, 64:640, 128:1280]}
SERIES_CHUNK_SIDE = 16


class PackedFrames:
    """A dataset-like reader for the packed workload, which decompresses frames with `lz4.block`."""

    def __init__(self, file):
        self.blob, self.offsets, self.sizes = file["data"], file["chunk_offsets"][()], file["chunk_sizes"][()]
        self.shape, self.chunks, self.dtype = (
            (len(self.sizes), *PACKED_FRAME_SHAPE),
            (1, *PACKED_FRAME_SHAPE),
            np.dtype("u2"),
        )

    def __getitem__(self, index):
        if isinstance(index[0], int):
            return self[(slice(index[0], index[0] + 1), *index[1:])][0]
        frame_indices = range(self.shape[0])[index[0]]
        out = np.empty((len(frame_indices), *np.empty(PACKED_FRAME_SHAPE)[index[1:]].shape), self.dtype)
        for out_index, frame_index in enumerate(frame_indices):
            block = self.blob[self.offsets[frame_index] : self.offsets[frame_index] + self.sizes[frame_index]]
            data = lz4.block.decompress(block, 2 * PACKED_FRAME_SHAPE[0] * PACKED_FRAME_SHAPE[1])
            out[out_index] = np.frombuffer(data, self.dtype).reshape(PACKED_FRAME_SHAPE)[index[1:]]
        return out


def get_frames(name, file):
    """Return an indexable dataset for the workload `name` in the open h5py `file`."""
    return PackedFrames(file) if name == "packed" else file["data"]


def read(name, source, index):
    with h5py.File(source) as file:
        return get_frames(name, file)[index]


def read_by_chunk_rows(source, index):
    """Read `index` from `source` with one h5py call per row of chunks along axis 0."""
    with h5py.File(source) as file:
        data = file["data"]
        depth, indices = (data.chunks or (1,))[0], range(len(data))[index[0]]
        out, out_start = np.empty(np.broadcast_to(0, data.shape)[index].shape, data.dtype), 0
        for _, layer in itertools.groupby(indices, lambda frame_index: frame_index // depth):
            first, *rest = layer
            selection = slice(first, max(rest, default=first) + 1, indices.step)
            data.read_direct(out, (selection, *index[1:]), np.s_[out_start : out_start + 1 + len(rest)])
            out_start += 1 + len(rest)
        return out


def read_with_hidefix(source, index):
    """Read `index` from `source` with hidefix, which supports only step 1 and drops axes of length 1."""
    import hidefix

    data = hidefix.Index(source).dataset("data")
    shape = data.shape().tolist()
    spans = [range(extent)[part] for extent, part in zip(shape, index, strict=True)]
    slices = tuple(slice(span, span + 1) if isinstance(span, int) else slice(span[0], span[-1] + 1) for span in spans)
    values = data[slices].reshape([part.stop - part.start for part in slices])
    return np.ascontiguousarray(values[tuple(0 if isinstance(span, int) else np.s_[:: span.step] for span in spans)])


def export(name, source, output, crop=None):
    """Write `crop` (default: that of the workload `name`) of `source` to `output`, with the workload's codec."""
    with h5py.File(source) as file:
        data, crop = get_frames(name, file), crop or CROPS[name]
        shape = np.broadcast_to(0, data.shape)[crop].shape
        with h5py.File(output, "w") as out:
            dataset = out.create_dataset(
                "data", shape, data.dtype, chunks=tuple(map(min, data.chunks, shape)), **CODECS[name]
            )
            for start in range(0, shape[0], data.chunks[0]):
                rows = slice(start, start + data.chunks[0])
                dataset[rows] = data[(rows, *crop[1:])]


def export_time_series(source, output, budget_bytes=2**28):
    """Transpose `source` to one time series per pixel, in the fewest row bands that fit in `budget_bytes`."""
    with h5py.File(source) as file, h5py.File(output, "w") as out:
        data = file["data"]
        frame_count, height, width = data.shape
        chunks = (SERIES_CHUNK_SIDE, SERIES_CHUNK_SIDE, frame_count)
        series = out.create_dataset(
            "data", (height, width, frame_count), data.dtype, chunks=chunks, **CODECS["detector"]
        )
        band_height = (
            max(1, budget_bytes // (frame_count * width * data.dtype.itemsize * SERIES_CHUNK_SIDE)) * SERIES_CHUNK_SIDE
        )
        for top in range(0, height, band_height):
            series[top : top + band_height] = data[:, top : top + band_height].transpose(1, 2, 0)


if __name__ == "__main__":
    export(*sys.argv[1:])
