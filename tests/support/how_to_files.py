"""Synthetic files for the manual's how-to pages, small enough for tests and realistic enough for screenshots."""

import h5py
import imagecodecs
import netCDF4
import numpy as np

from support.climate_files import add_variable
from support.whole_files import write_eiger_run

HIT_INDICES = np.r_[12:22, 41:46, 63:78]
CELL_CENTERS = [(70, 80), (160, 190), (80, 300), (200, 60), (190, 330), (40, 190)]
IDLE_FRAME_COUNT = 6


def write_diffraction_run(directory):
    """Write `thaumatin/run_master.h5`: 90 frames of background, with Bragg spots in those of `HIT_INDICES`."""
    rng = np.random.default_rng(0)
    rows, columns = np.ogrid[:200, :240]
    radii = np.hypot(rows - 104, columns - 118)
    background = 0.3 + 1.2 * np.exp(-(((radii - 62) / 12) ** 2))
    frames = rng.poisson(background, (9, 200, 240)).astype("u2")[np.arange(90) % 9]
    spot = np.uint16([[1, 2, 1], [2, 6, 2], [1, 2, 1]])
    for index in HIT_INDICES:
        lattice = np.add.outer(np.arange(-6, 7), 1.1j * np.arange(-5, 6)).ravel() * 13 * np.exp(0.002j * index + 0.4j)
        for point in lattice[(abs(lattice) < 85) & (lattice != 0)]:
            row, column = round(103 + point.imag), round(117 + point.real)
            frames[index, row : row + 3, column : column + 3] += spot * int(rng.integers(1, 25))
    mask = np.zeros((200, 240), "u4")
    mask[64:69], mask[132:137], mask[30, 170] = 1, 1, 16
    write_eiger_run(directory / "thaumatin", frames, mask, {"x": 118.5, "y": 104.5})


def write_time_lapse(directory):
    """Write `embryo.h5`: `raw` (TZCYX), whose cells are at `CELL_CENTERS`, and their segmentation `labels` (TZYX)."""
    raw, labels = np.zeros((4, 6, 2, 256, 384), "u2"), np.zeros((4, 6, 256, 384), "u2")
    times, depths, rows, columns = np.ogrid[:4, :6, -40:40, -40:40]
    for label, (row, column) in enumerate(CELL_CENTERS, 1):
        outline = 28 + 2 * np.cos(3 * np.arctan2(rows, columns) + label + times / 2)
        radii = np.hypot(np.hypot(rows, columns - times) / outline, (depths - 2.5) / 4)
        block = np.s_[..., row - 40 : row + 40, column - 40 : column + 40]
        raw[:, :, 0][block] += (1500 * np.exp(-((radii / 0.45) ** 4))).astype("u2")
        raw[:, :, 1][block] += (900 * np.exp(-(((radii - 0.9) / 0.1) ** 2))).astype("u2")
        labels[block] = np.where(radii < 1, label, labels[block])
    raw += np.random.default_rng(0).integers(80, 160, raw.shape[2:], "u2")
    with h5py.File(directory / "embryo.h5", "w") as file:
        for name, values, layout in (("raw", raw, "TZCYX"), ("labels", labels, "TZYX")):
            dataset = file.create_dataset(name, data=values, chunks=(1,) * (len(layout) - 2) + (256, 384))
            dataset.attrs["element_size_um"] = [2.0, 0.25, 0.25]
            for axis, letter in zip(dataset.dims, layout, strict=True):
                axis.label = letter


def write_monthly_files(directory):
    """Write `daily/day_200101.nc` and so on: a year of temperature and precipitation on a grid from 0 to 360."""
    (directory / "daily").mkdir()
    latitudes, longitudes = np.arange(-88.5, 90, 3), np.arange(0.0, 360, 3)
    rows, columns = np.ix_(np.radians(latitudes), np.radians(longitudes))
    month_starts = np.arange("2001-01", "2002-02", dtype="M8[M]").astype("M8[D]") - np.datetime64("2001-01-01")
    for month in range(12):
        days = np.arange(*month_starts[month : month + 2].astype(int)) + 0.5
        phases = days[:, None, None] * 2 * np.pi / 365
        waves = np.sin(5 * columns + 7 * rows - 30 * phases) + np.sin(3 * columns + 1) * np.cos(4 * rows)
        tas = 250 + 50 * np.cos(rows) - 14 * np.sin(rows) * np.cos(phases) + 5 * waves * np.sin(2 * rows)
        with netCDF4.Dataset(directory / "daily" / f"day_2001{month + 1:02}.nc", "w") as file:
            file.Conventions = "CF-1.8"
            for name, values, units in (
                ("time", days, "days since 2001-01-01"),
                ("lat", latitudes, "degrees_north"),
                ("lon", longitudes, "degrees_east"),
            ):
                file.createDimension(name, None if name == "time" else len(values))
                add_variable(file, name, [name], values, {"units": units})
            for name, values, units in (("tas", tas, "K"), ("pr", waves**2, "mm day-1")):
                add_variable(file, name, ("time", "lat", "lon"), values.astype("f4"), {"units": units})


def write_robot_episodes(directory):
    """Write three ALOHA episodes in `pick/`, each with `IDLE_FRAME_COUNT` frames without motion at both ends."""
    (directory / "pick").mkdir()
    rows, columns = np.ogrid[:240, :320]
    background = np.where((rows > 150)[..., None], (150, 120, 90), (70, 80, 95)) + columns[..., None] // 8
    for episode in range(3):
        progress = np.pad(np.linspace(0, 1, 18 + episode), IDLE_FRAME_COUNT, "edge")
        positions = np.float32(np.sin(np.outer(progress, np.arange(1, 7)) + np.arange(6)))
        cameras = {"cam_high": [], "cam_wrist": []}
        for fraction in progress:
            frame, column = background.astype("u1"), round(70 + 170 * fraction)
            frame[135:175, 222:262] = (200, 50, 40)
            frame[:110, column - 9 : column + 9], frame[100:128, column - 26 : column + 26] = 215, 35
            views = (frame, frame[80:200, column // 2 : column // 2 + 160].repeat(2, 0).repeat(2, 1))
            for encoded_rows, view in zip(cameras.values(), views, strict=True):
                encoded_rows.append(imagecodecs.jpeg8_encode(view, level=90))
        lengths = np.float32([list(map(len, encoded_rows)) for encoded_rows in cameras.values()])
        with h5py.File(directory / "pick" / f"episode_{episode}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=True)
            file["action"], file["observations/qpos"], file["compress_len"] = positions, positions, lengths
            file["observations/qvel"] = np.diff(positions, axis=0, prepend=positions[:1])
            for name, encoded_rows in cameras.items():
                padded_rows = np.array(encoded_rows, f"S{int(lengths.max())}")
                file[f"observations/images/{name}"] = padded_rows.view("u1").reshape(len(progress), -1)
