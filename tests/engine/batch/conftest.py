import h5py
import pytest

from slabcut.app.main import main
from support.helpers import create_sample, write_hdf5

EPISODE_IDS = (1, 2, 10)


@pytest.fixture
def episode_files(tmp_path, monkeypatch):
    """The values, by episode ID, of ep_1.h5, ep_2.h5 and ep_10.h5 in the working directory."""
    monkeypatch.chdir(tmp_path)
    values = {episode_id: create_sample((6, 8, 10), seed=episode_id) for episode_id in EPISODE_IDS}
    for episode_id, frames in values.items():
        write_hdf5(f"ep_{episode_id}.h5", frames, (2, 8, 10), labels="FHW", compression="gzip")
    return values


@pytest.fixture
def demo_file(tmp_path, monkeypatch):
    """The values, by N, of /data/demo_N/cam in robot.h5. Each has N + 2 frames and a time coordinate."""
    monkeypatch.chdir(tmp_path)
    values = {episode_id: create_sample((episode_id + 2, 4, 4), seed=episode_id) for episode_id in EPISODE_IDS}
    with h5py.File("robot.h5", "w") as file:
        for episode_id, frames in values.items():
            group = file.create_group(f"data/demo_{episode_id}")
            camera = group.create_dataset("cam", data=frames, chunks=(1, 4, 4), compression="gzip")
            group["time"] = [100.0 * episode_id + frame_index for frame_index in range(len(frames))]
            group["time"].make_scale("time")
            camera.dims[0].attach_scale(group["time"])
    return values


@pytest.fixture
def export_command(capsys):
    """A function that runs `slabcut export`, by default without workers, asserts `status` and returns the output."""

    def run_export(*arguments, status=0):
        worker_arguments = [] if {"--workers", "--scheduler"} & set(arguments) else ["--workers", "0"]
        actual_status = main(["export", *map(str, arguments), *worker_arguments])
        stdout, stderr = capsys.readouterr()
        assert actual_status == status, stdout + stderr
        return stdout + stderr

    return run_export
