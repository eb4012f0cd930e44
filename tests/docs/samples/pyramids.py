"""The sample file for docs/pyramids.md."""

import h5py
import numpy as np


def write_segmented_volume(directory):
    with h5py.File(directory / "ovule.h5", "w") as file:
        file["raw"], file["label"] = np.ones((4, 16, 16), "u1"), np.ones((4, 16, 16), "u2")


SAMPLES = {"ovule.h5": write_segmented_volume}
