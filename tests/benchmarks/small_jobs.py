"""Time jobs that are dominated by fixed costs, and the listing of a large tree, against h5py."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
from harness import create_cli_runner, create_python_runner, parse_options, print_header, print_row, time_contenders

from slabcut.engine import open_dataset

MEMBER_COUNT = 20_000
COPY_SCRIPT = """import h5py, sys
with h5py.File(sys.argv[1]) as file, h5py.File(sys.argv[2], "w") as out:
    out.create_dataset("data", data=file["data"][2:6], compression="gzip")"""
LIST_SCRIPT = """import h5py, sys
def print_dataset(name, item):
    if isinstance(item, h5py.Dataset):
        print(name, item.shape, item.dtype, item.chunks, item.compression, item.id.get_storage_size())
h5py.File(sys.argv[1]).visititems(print_dataset)"""


def create_read_job(name, path):
    def run_slabcut():
        with open_dataset(path, "data") as view:
            return view.read()

    def run_peer():
        with h5py.File(path) as file:
            return file["data"][()]

    return f"open and read a tiny {name} dataset", run_slabcut, run_peer


def create_export_job(path, directory):
    def run_slabcut():
        with open_dataset(path, "data") as view:
            view[2:6].export(directory / "slabcut.h5", overwrite=True)

    def run_peer():
        with h5py.File(path) as file, h5py.File(directory / "peer.h5", "w") as out:
            out.create_dataset("data", data=file["data"][2:6], compression="gzip")

    return "export a part of it", run_slabcut, run_peer


def iter_command_jobs(path, directory):
    with h5py.File(directory / "tree.h5", "w") as file:
        for index in range(MEMBER_COUNT):
            file[f"scan_{index // 100}/point_{index % 100}"] = np.arange(4)
    yield (
        "`slabcut --help`, beside `import h5py`",
        create_cli_runner("--help"),
        create_python_runner("-c", "import h5py"),
    )
    yield (
        "`slabcut info`, beside `import h5py`",
        create_cli_runner("info", path),
        create_python_runner("-c", "import h5py"),
    )
    export = create_cli_runner("export", path, "--select", "2:6", "-o", directory / "slabcut.h5", "--overwrite")
    yield (
        "`slabcut export` of the tiny dataset",
        export,
        create_python_runner("-c", COPY_SCRIPT, path, directory / "peer.h5"),
    )
    tree = directory / "tree.h5"
    yield (
        f"`slabcut info` of {MEMBER_COUNT:,} datasets",
        create_cli_runner("info", tree),
        create_python_runner("-c", LIST_SCRIPT, tree),
    )


def compare_job(job, run_slabcut, run_peer, round_count):
    times, results = time_contenders({"slabcut": run_slabcut, "peer": run_peer}, round_count)
    assert not isinstance(results["slabcut"], np.ndarray) or np.array_equal(*results.values()), (
        f"{job}: the results differ"
    )
    milliseconds, peer_milliseconds = (seconds * 1e3 for seconds in times.values())
    print_row(
        job,
        f"{milliseconds:.2f}",
        f"{peer_milliseconds:.2f}",
        f"{milliseconds - peer_milliseconds:+.2f}",
        f"{milliseconds / peer_milliseconds:.2f}",
    )


def main():
    options = parse_options(__doc__)
    values = np.random.default_rng(options.seed).integers(0, 99, (8, 16, 16), "u2")
    print_header("job", "slabcut, ms", "h5py, ms", "difference, ms", "times as long")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for kind, settings in (("contiguous", {}), ("gzip", {"compression": "gzip", "chunks": (2, 16, 16)})):
            with h5py.File(path := directory / f"{kind}.h5", "w") as file:
                file.create_dataset("data", data=values, **settings)
            compare_job(*create_read_job(kind, path), 20 * options.rounds)
        compare_job(*create_export_job(path, directory), 20 * options.rounds)
        for job in iter_command_jobs(path, directory):
            compare_job(*job, options.rounds)
        with h5py.File(directory / "slabcut.h5") as output_file:
            assert np.array_equal(output_file["data"], values[2:6]), "the exports differ"


if __name__ == "__main__":
    main()
