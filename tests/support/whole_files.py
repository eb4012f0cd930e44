"""Small files in the published layouts of Eiger, ALOHA and robomimic, and loaders for the last two."""

import h5py
import hdf5plugin
import imagecodecs
import numpy as np

DETECTOR = "/entry/instrument/detector"
PIXEL_SIZE = 75e-6
BEAM_CENTER = {"x": 20.25, "y": 10.5}
GAP_ROW, HOT_PIXEL = 9, (4, 13)
HIT_INDICES = [index for index in range(30) if index % 3]
CAMERAS = ("cam_right", "cam_high", "cam_left")
"""In the recorder's order, which is not that of the names."""


def _create_groups(file, classes):
    for path, name in classes.items():
        file.require_group(path).attrs["NX_class"] = np.bytes_(name)


def _create_field(group, name, value, **attributes):
    group[name] = value
    group[name].attrs.update(attributes)


def write_eiger_run(directory, frames=None, mask=None, beam_center=BEAM_CENTER, *, is_virtual=False):
    """Write a master file and three data files. Return the master's path and all frames.

    `frames` and `mask` are given together. The default is 30 frames of 24 x 32 with the hits at `HIT_INDICES`.
    """
    if frames is None:
        frames = np.random.default_rng(0).poisson(0.2, (30, 24, 32)).astype("u2")
        frames[HIT_INDICES] += 5
        mask = np.zeros(frames.shape[1:], "u4")
        mask[GAP_ROW], mask[HOT_PIXEL] = 1, 16
    frame_count, height, width = frames.shape
    frames[:, mask != 0] = 65535
    directory.mkdir(exist_ok=True)
    with h5py.File(path := directory / "run_master.h5", "w") as file:
        _create_groups(
            file,
            {
                "/entry": "NXentry",
                "/entry/data": "NXdata",
                "/entry/instrument": "NXinstrument",
                "/entry/instrument/beam": "NXbeam",
                "/entry/monitor": "NXmonitor",
                "/entry/sample": "NXsample",
                "/entry/sample/transformations": "NXtransformations",
                DETECTOR: "NXdetector",
                f"{DETECTOR}/detectorSpecific": "NXcollection",
                f"{DETECTOR}/module": "NXdetector_module",
            },
        )
        layout = h5py.VirtualLayout(frames.shape, frames.dtype)
        for index, part in enumerate(np.split(frames, 3)):
            name, start, stop = f"data_{index + 1:06}", index * len(part), (index + 1) * len(part)
            with h5py.File(directory / f"run_{name}.h5", "w") as part_file:
                data = part_file.create_dataset(
                    "entry/data/data", data=part, chunks=(1, height, width), **hdf5plugin.Bitshuffle()
                )
                data.attrs.update(image_nr_low=start + 1, image_nr_high=stop)
            file[f"entry/data/{name}"] = h5py.ExternalLink(f"run_{name}.h5", "/entry/data/data")
            layout[start:stop] = h5py.VirtualSource(".", f"/entry/data/{name}", part.shape)
        file["entry/definition"], file["entry/monitor/data"] = np.bytes_("NXmx"), 1000.0 + np.arange(frame_count)
        _create_field(file["entry/instrument/beam"], "incident_wavelength", 0.98, units="angstrom")
        motions = file["entry/sample/transformations"]
        _create_field(motions, "omega", np.arange(frame_count) / 10, transformation_type="rotation", units="deg")
        motions["omega_increment_set"], motions["omega_range_average"] = np.full(frame_count, 0.1), 0.1
        if is_virtual:
            file["entry/data"].create_virtual_dataset("data", layout)
            file["entry/data/omega"] = motions["omega"]
            file["entry/data"].attrs.update(signal="data", axes="omega")
        detector, module = file[DETECTOR], file[f"{DETECTOR}/module"]
        for name, value in {"bit_depth_image": 16, "pixel_mask_applied": 1, "saturation_value": 4000}.items():
            detector[name] = np.uint16(value)
        detector["count_time"], detector["frame_time"], detector["detector_distance"] = 0.009, 0.01, 0.2
        detector["geometry/translation/distances"] = [beam_center["x"] * PIXEL_SIZE, beam_center["y"] * PIXEL_SIZE, 0.2]
        detector["geometry/orientation/value"] = [-1.0, 0, 0, 0, -1, 0]
        specific = detector["detectorSpecific"]
        specific["pixel_mask"] = mask
        specific["flatfield"] = np.linspace(1, 2, mask.size, dtype="f4").reshape(mask.shape)
        specific["nimages"], specific["ntrigger"] = frame_count // 3, 3
        specific["number_of_excluded_pixels"] = np.count_nonzero(mask)
        specific["countrate_correction_lookup_table"] = np.arange(30)
        module["data_origin"], module["data_size"] = np.int32([0, 0]), np.int32([height, width])
        offset = 1000 * detector["geometry/translation/distances"][()]
        _create_field(module, "module_offset", 0.0, vector=[1, 0, 0], offset=offset, offset_units="mm", units="m")
        for letter, name, size, vector in (("x", "fast", width, [-1, 0, 0]), ("y", "slow", height, [0, -1, 0])):
            _create_field(detector, f"beam_center_{letter}", beam_center[letter], units="pixel")
            _create_field(detector, f"{letter}_pixel_size", PIXEL_SIZE, units="m")
            specific[f"{letter}_pixels_in_detector"] = np.uint32(size)
            _create_field(
                module, f"{name}_pixel_direction", PIXEL_SIZE, vector=vector, units="m", depends_on="module_offset"
            )
    return path, frames


def _create_frames(seed, frame_count, height=24, width=32):
    """Return smooth frames, which JPEG preserves well, with a different level in each channel."""
    frames, rows, columns, channels = np.ogrid[:frame_count, :height, :width, :3]
    return (3 * frames + seed * rows + columns + 50 * channels).astype("u1")


def write_aloha_episode(path, *, is_compressed, frame_count=12):
    rng = np.random.default_rng(frame_count)
    with h5py.File(path, "w") as file:
        file.attrs.update(sim=False, compress=is_compressed)
        for name, width in {"action": 14, "base_action": 2, "observations/qpos": 14, "observations/qvel": 14}.items():
            file[name] = rng.random((frame_count, width), "f4")
        frames = {name: _create_frames(seed, frame_count) for seed, name in enumerate(CAMERAS)}
        if is_compressed:  # OpenCV takes arrays as BGR
            rows = {
                name: [imagecodecs.jpeg8_encode(frame[..., ::-1].copy(), level=95) for frame in frames[name]]
                for name in CAMERAS
            }
            lengths = np.float32([list(map(len, rows[name])) for name in CAMERAS])
            file["compress_len"], width = lengths, int(lengths.max())
            frames = {name: np.uint8([list(row.ljust(width, b"\0")) for row in rows[name]]) for name in CAMERAS}
        for name, values in frames.items():
            file.create_dataset(f"observations/images/{name}", data=values, chunks=(1, *values.shape[1:]))
    return path


def load_aloha_episode(path, cameras=CAMERAS):
    """Return the actions, the joint positions, and the images as (camera, frame, row, column, channel)."""
    with h5py.File(path) as file:
        images = [file[f"/observations/images/{name}"][()] for name in cameras]
        if file.attrs.get("compress", False):
            assert file["compress_len"].shape == (len(cameras), len(file["action"]))
            for index, lengths in enumerate(file["compress_len"][()].astype(int)):
                rows = [row[:length].tobytes() for row, length in zip(images[index], lengths, strict=True)]
                assert all(row.endswith(b"\xff\xd9") for row in rows)
                images[index] = np.stack([imagecodecs.jpeg8_decode(row)[..., ::-1] for row in rows])
        return file["/action"][()], file["/observations/qpos"][()], np.stack(images)


def write_robomimic_demos(path, lengths=(8, 12, 7)):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for index, length in enumerate(lengths):
            demo = file.create_group(f"data/demo_{index}")
            demo.attrs.update(num_samples=length, model_file="<mujoco/>")
            for name, shape in {"actions": (7,), "states": (12,), "rewards": (), "obs/joints": (7,)}.items():
                demo[name] = rng.random((length, *shape))
            demo["dones"] = (np.arange(length) == length - 1).astype(int)
            for seed, name in enumerate(("obs/front_image", "next_obs/front_image")):
                demo[name] = _create_frames(seed + index, length, 12, 12)
            demo["obs/wrist_image"] = _create_frames(index, length, 8, 16)
        file["data"].attrs.update(total=sum(lengths), env_args="{}")
        file["mask/train"], file["mask/valid"] = np.array([b"demo_0", b"demo_1"]), np.array([b"demo_2"])
    return path


def load_robomimic_demos(path, filter_key=None):
    """Return the arrays of each demo, by name. The counts in the attributes must be right."""
    with h5py.File(path) as file:
        assert file["data"].attrs["total"] == sum(demo.attrs["num_samples"] for demo in file["data"].values())
        demos = {}
        for name in [name.decode() for name in file[f"mask/{filter_key}"]] if filter_key else file["data"]:
            group = file["data"][name]
            keys = [
                "actions",
                "states",
                "rewards",
                "dones",
                *(f"{part}/{key}" for part in ("obs", "next_obs") for key in group[part]),
            ]
            demos[name] = {key: group[key][()] for key in keys}
            assert set(map(len, demos[name].values())) == {group.attrs["num_samples"]}
        return demos
