"""The sample files that most pages use."""

import h5py
import numpy as np

from support.helpers import pack_frames


def write_scan(directory):
    """Write scan.h5, which is large enough for the manual's crops. One compressed frame is repeated, for speed."""
    with h5py.File(directory / "scan.h5", "w") as file:
        scan = file.create_dataset("entry/data", (220, 1, 704, 704), "u2", chunks=(1, 1, 704, 704), compression="gzip")
        scan[0, 0] = np.add.outer(np.arange(704) // 64, np.arange(704) // 64)
        chunk = scan.id.read_direct_chunk((0, 0, 0, 0))[1]
        for frame in range(1, len(scan)):
            scan.id.write_direct_chunk((frame, 0, 0, 0), chunk)
        for axis, label in zip(scan.dims, "FCHW", strict=True):
            axis.label = label


def write_depth(directory):
    frames = np.broadcast_to(np.arange(1280, dtype="u2"), (3, 720, 1280))
    with h5py.File(directory / "depth.h5", "w") as file:
        file["blob"], file["offsets"], file["sizes"] = pack_frames(frames)


SAMPLES = {"scan.h5": write_scan, "depth.h5": write_depth}
