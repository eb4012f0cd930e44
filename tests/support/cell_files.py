"""A synthetic TZCYX time-lapse of three cells, with its labels."""

import h5py
import numpy as np

CELL_CENTERS = ((32, 32), (44, 124), (94, 74))


def write_cell_time_lapse(path, frame_count=6):
    """Write /raw and /label, with one chunk for each plane, to the new file `path`, and return both arrays."""
    time, depth, channel, row, column = np.ogrid[:frame_count, :5, :2, :128, :160]
    raw = np.random.default_rng(0).poisson(20, (frame_count, 5, 2, 128, 160)).astype("u2")
    label = np.zeros(raw.shape, "u1")
    for number, (center_row, center_column) in enumerate(CELL_CENTERS, 1):
        distance = np.sqrt((row - center_row) ** 2 + (column - center_column) ** 2 + (3 * (depth - 2)) ** 2)
        brightness = 300 * (1.5 + np.sin(number * time * 3 / frame_count + number)) / (1 + channel)
        raw += (brightness * np.exp(-((distance / 14) ** 4))).astype("u2")
        label[np.broadcast_to(distance < 14, label.shape)] = number
    with h5py.File(path, "w") as file:
        for name, values in {"raw": raw, "label": label}.items():
            dataset = file.create_dataset(name, data=values, chunks=(1, 1, 1, 128, 160), compression="gzip")
            for axis, letter in zip(dataset.dims, "TZCYX", strict=True):
                axis.label = letter
    return raw, label
