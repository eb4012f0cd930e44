"""Synthetic files with many datasets, as instruments, models and robots write them. `scale` 1 is a usual size.

Each function writes into an empty `directory`, with random values from `rng`.
"""

import itertools
import shutil

import h5py
import hdf5plugin
import imagecodecs
import netCDF4
import numpy as np
from workloads import create_smooth_field, iter_shifted_frames

CAMERAS, CAMERA_SHAPE = ("cam_high", "cam_left_wrist", "cam_right_wrist"), (480, 640)
DETECTOR_SHAPE, FRAMES_PER_PART = (1065, 1030), 10
GRID_SHAPE = (180, 360)
NETCDF_STORAGE = {
    "packed": ("NETCDF4", "i2", {"compression": "zlib", "complevel": 1}),
    "contiguous": ("NETCDF4", "f8", {"contiguous": True}),
    "classic": ("NETCDF3_64BIT_OFFSET", "f4", {}),
    "columns": ("NETCDF4", "f4", {"compression": "zlib", "complevel": 2, "chunksizes": (None, 6, 6)}),
    "tiny": ("NETCDF4", "f4", {"compression": "zlib", "complevel": 1, "chunksizes": (1, 18, 36)}),
    "steps": ("NETCDF4_CLASSIC", "f4", {"compression": "zlib", "complevel": 1}),
}
"""The format, dtype and variable settings of each kind of netCDF file. A chunk extent of None is the whole axis."""


def scale_count(count, scale, minimum=2):
    return max(minimum, round(count * scale))


def write_eiger_run(directory, rng, scale):
    """Write an NXmx master file, and 100 uint32 frames of an Eiger 1M in bitshuffled data files."""
    part_count = scale_count(10, scale, 1)
    mask = np.zeros(DETECTOR_SHAPE, "u4")
    mask[514:551] = 1
    rate = 0.05 + 3 * create_smooth_field(rng, *DETECTOR_SHAPE) ** 4
    frames = np.stack(list(iter_shifted_frames(rng, FRAMES_PER_PART, lambda: rng.poisson(rate).astype("u4"))))
    frames[:, mask != 0] = 2**32 - 1
    with h5py.File(first_path := directory / "run_data_000001.h5", "w") as file:
        file.create_dataset("entry/data/data", data=frames, chunks=(1, *DETECTOR_SHAPE), **hdf5plugin.Bitshuffle())
    with h5py.File(directory / "run_master.h5", "w") as file:
        for path in ("entry", "entry/data", "entry/instrument", "entry/instrument/detector", "entry/monitor"):
            file.create_group(path).attrs["NX_class"] = np.bytes_(f"NX{path.rpartition('/')[2]}")
        for number in range(1, part_count + 1):
            if not (path := directory / f"run_data_{number:06}.h5").exists():
                shutil.copyfile(first_path, path)
            file[f"entry/data/data_{number:06}"] = h5py.ExternalLink(path.name, "/entry/data/data")
        file["entry/definition"] = np.bytes_("NXmx")
        file["entry/monitor/data"] = rng.random(part_count * FRAMES_PER_PART)
        detector = file["entry/instrument/detector"]
        detector.update(beam_center_x=515.0, beam_center_y=530.0, x_pixel_size=75e-6, y_pixel_size=75e-6)
        detector.update(bit_depth_image=np.uint32(32), pixel_mask_applied=1)
        detector.create_dataset("detectorSpecific/pixel_mask", data=mask, compression="gzip")
        detector["detectorSpecific/flatfield"] = rng.random(DETECTOR_SHAPE, "f4")
        detector["detectorSpecific/nimages"] = part_count * FRAMES_PER_PART


def create_scenes(rng, count, shape):
    """Return `count` RGB frames of `shape` that show a drifting, slightly noisy scene."""
    scene = np.stack([create_smooth_field(rng, *shape) for _ in range(3)], -1) * 240
    return np.stack(list(iter_shifted_frames(rng, count, lambda: (scene + rng.random(scene.shape) * 12).astype("u1"))))


def write_episode(path, rng, frame_count, is_jpeg):
    """Write an ALOHA episode of `frame_count` frames to `path`, with one uncompressed chunk for each frame."""
    with h5py.File(path, "w") as file:
        file.attrs.update(sim=False, compress=is_jpeg)
        for name in ("action", "observations/qpos", "observations/qvel", "observations/effort"):
            file[name] = rng.random((frame_count, 14), "f4")
        frames = create_scenes(rng, 16, CAMERA_SHAPE)
        if is_jpeg:
            rows = [imagecodecs.jpeg8_encode(frame, level=50) for frame in frames]
            lengths = np.float32(list(map(len, rows)))
            frames = [np.frombuffer(row.ljust(int(lengths.max()), b"\0"), "u1") for row in rows]
            file["compress_len"] = np.tile(np.resize(lengths, frame_count), (len(CAMERAS), 1))
        for name in CAMERAS:
            shape = frames[0].shape
            camera = file.create_dataset(f"observations/images/{name}", (frame_count, *shape), "u1", chunks=(1, *shape))
            for index, frame in zip(range(frame_count), itertools.cycle(frames)):
                camera[index] = frame


def write_raw_episode(directory, rng, scale):
    write_episode(directory / "episode_0.hdf5", rng, scale_count(60, scale, 14), is_jpeg=False)


def write_jpeg_episode(directory, rng, scale):
    write_episode(directory / "episode_0.hdf5", rng, scale_count(200, scale, 14), is_jpeg=True)


def write_jpeg_episodes(directory, rng, scale):
    """Write 50 equal, short episodes."""
    write_episode(directory / "episode_0.hdf5", rng, 16, is_jpeg=True)
    for index in range(1, scale_count(50, scale)):
        shutil.copyfile(directory / "episode_0.hdf5", directory / f"episode_{index}.hdf5")


def write_demos(directory, rng, scale):
    """Write a robomimic file with 200 demos of unequal length, each with ten contiguous datasets."""
    frames, lengths = create_scenes(rng, 40, (48, 48)), rng.integers(20, 40, scale_count(200, scale))
    widths = {"actions": (7,), "states": (32,), "rewards": (), "obs/eef_pos": (3,), "obs/joints": (7,)}
    with h5py.File(directory / "demos.hdf5", "w") as file:
        file.create_group("data").attrs.update(total=lengths.sum(), env_args="{}")
        for index, length in enumerate(lengths):
            demo = file.create_group(f"data/demo_{index}")
            demo.attrs.update(num_samples=length, model_file="<mujoco/>")
            demo.update({name: rng.random((length, *width)) for name, width in widths.items()})
            demo["dones"], demo["next_obs/joints"] = np.zeros(length, int), rng.random((length, 7))
            for name in ("obs/agentview_image", "obs/wrist_image", "next_obs/agentview_image"):
                demo[name] = frames[:length]


def write_netcdf(path, rng, storage, steps, variable_count=2, grid_shape=GRID_SHAPE):
    """Write `variable_count` smooth fields with noise for the range of days `steps`, as `NETCDF_STORAGE[storage]`."""
    file_format, dtype, settings = NETCDF_STORAGE[storage]
    if "chunksizes" in settings:
        settings = settings | {"chunksizes": [extent or len(steps) for extent in settings["chunksizes"]]}
    field = 230 + 80 * create_smooth_field(rng, *grid_shape)
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.Conventions = "CF-1.8"
        coordinates = {
            "time": ("days since 2001-01-01", np.add(steps, 0.5)),
            "lat": ("degrees_north", np.linspace(-89.5, 89.5, grid_shape[0])),
            "lon": ("degrees_east", np.linspace(0, 360, grid_shape[1], endpoint=False)),
        }
        for name, (units, values) in coordinates.items():
            file.createDimension(name, None if name == "time" and storage != "contiguous" else len(values))
            file.createVariable(name, "f8", [name]).units = units
        for index in range(variable_count):
            variable = file.createVariable(f"field_{index}", dtype, list(coordinates), fill_value=-32767, **settings)
            variable.setncatts({"units": "K"} | ({"scale_factor": 0.01, "add_offset": 270.0} if dtype == "i2" else {}))
        for name, (_, values) in coordinates.items():
            file[name][:] = values
        for index in range(variable_count):
            noise = rng.standard_normal((len(steps), *grid_shape), "f4")
            file[f"field_{index}"][:] = np.round((field + noise / 4) * 64) / 64


def write_model_output(directory, rng, scale, storage):
    """Write two variables of 120 days in one file."""
    write_netcdf(directory / "model.nc", rng, storage, range(scale_count(120, scale)))


def write_many_variables(directory, rng, scale):
    """Write 200 small variables in one file."""
    write_netcdf(directory / "model.nc", rng, "steps", range(4), scale_count(200, scale), (18, 36))


def write_series(directory, rng, scale, storage, file_count, step_count):
    """Write `file_count` consecutive files, each with three variables of `step_count` days."""
    for index in range(scale_count(file_count, scale)):
        steps = range(index * step_count, (index + 1) * step_count)
        write_netcdf(directory / f"model_{index:04}.nc", rng, storage, steps, 3)
