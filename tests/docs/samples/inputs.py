"""The sample files for stacks and encoded images."""

import h5py
import imagecodecs
import numpy as np
import zarr

from support.array_files import set_ome_metadata, write_ome_image
from support.helpers import create_sample, write_hdf5


def write_series(directory):
    with h5py.File(directory / "series.h5", "w") as file:
        for index in range(1, 13):
            file[f"frames/frame_{index}"] = create_sample((48, 64), seed=index)


def write_master(directory):
    """Write an Eiger master file whose second data file is missing."""
    write_hdf5(directory / "burst_data_000001.h5", create_sample((4, 16, 16)), (1, 16, 16))
    with h5py.File(directory / "burst_master.h5", "w") as file:
        file.create_group("entry/data").attrs["NX_class"] = "NXdata"
        for name in ("data_000001", "data_000002"):
            file["entry/data"][name] = h5py.ExternalLink(f"burst_{name}.h5", "/data")


def write_episode(directory):
    rows = np.array([imagecodecs.jpeg8_encode(frame) for frame in create_sample((3, 48, 64, 3), "u1")])
    with h5py.File(directory / "aloha_episode.hdf5", "w") as file:
        file["observations/images/top"] = rows.view("u1").reshape(3, -1)


def write_plate(directory):
    root = zarr.open_group(directory / "plate.ome.zarr")
    set_ome_metadata(root, plate={"wells": [{"path": "A/1"}, {"path": "A/2"}]})
    for name in ("A/1", "A/2"):
        set_ome_metadata(well := root.create_group(name), well={"images": [{"path": "0"}]})
        channels = [{"label": "DAPI"}, {"label": "GFP"}]
        write_ome_image(well.create_group("0"), create_sample((2, 3, 8, 10)), omero={"channels": channels})


SAMPLES = {
    "plate.ome.zarr": write_plate,
    "series.h5": write_series,
    "burst_master.h5": write_master,
    "aloha_episode.hdf5": write_episode,
}
