"""The sample files for docs/batches.md."""

import h5py

from support.helpers import create_sample


def write_episodes(directory):
    (directory / "episodes").mkdir()
    for index in (1, 2, 10):
        with h5py.File(directory / "episodes" / f"ep_{index}.h5", "w") as file:
            frames = create_sample((8 + index, 40, 48, 3), "u1", index)
            cam = file.create_dataset("obs/cam", data=frames, chunks=(1, 40, 48, 3), compression="gzip")
            for axis, label in zip(cam.dims, "FHWC", strict=True):
                axis.label = label


def write_robot(directory):
    with h5py.File(directory / "robot.h5", "w") as file:
        for index in range(3):
            file[f"data/demo_{index}/cam"] = create_sample((4, 8, 8), "u1", index)
            for axis, label in zip(file[f"data/demo_{index}/cam"].dims, "FHW", strict=True):
                axis.label = label


SAMPLES = {"episodes/": write_episodes, "robot.h5": write_robot}
