"""Time the cut of whole files that hold many small datasets, against a loop that copies them with h5py."""

import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from harness import create_cli_runner, create_python_runner, parse_options, print_header, print_row, time_contenders

FRAME_COUNT, SELECTION = 100, "10:90"
VARIANTS = {
    "cut": ({}, "auto"),
    "cut, gzip": ({"compression": "gzip"}, "auto"),
    "copied": ({}, "none"),
}
"""The storage settings of the small datasets, and the link that decides whether they are cut."""
COPY_SCRIPT = """import h5py, sys
def copy_file(source_path, output_path, link):
    with h5py.File(source_path) as source, h5py.File(output_path, "w") as output:
        def copy_object(name, item):
            if isinstance(item, h5py.Group):
                copy = output.create_group(name)
            else:
                values = item[10:90] if link == "auto" or name == "frames" else item[()]
                copy = output.create_dataset(name, data=values, compression=item.compression)
            copy.attrs.update(item.attrs)
        source.visititems(copy_object)
if __name__ == "__main__":
    copy_file(*sys.argv[1:])"""


def write_source(path, dataset_count, settings):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["frames"] = rng.integers(0, 100, (FRAME_COUNT, 32, 32), "u2")
        for index in range(dataset_count):
            name = f"device_{index // 50}/channel_{index % 50}"
            file.create_dataset(name, data=rng.random((FRAME_COUNT, 3)), **settings).attrs["units"] = "mm"


def cut_file(source_path, output_path, link):
    from slabcut import open_file

    with open_file(source_path) as file:
        file.select(SELECTION).link(link).export(output_path, overwrite=True)


def assert_same_values(first_path, second_path):
    with h5py.File(first_path) as first, h5py.File(second_path) as second:
        names = []
        second.visit(names.append)
        for name in names:
            assert isinstance(second[name], h5py.Group) or np.array_equal(first[name], second[name]), name


def main():
    options = parse_options(
        __doc__,
        tuple(VARIANTS),
        counts={"type": int, "nargs": "+", "default": [2000, 8000], "help": "numbers of datasets"},
        commands={"action": "store_true", "help": "time whole commands, with their start-up"},
    )
    peer = {"__name__": "peer"}
    exec(COPY_SCRIPT, peer)
    print_header("Datasets", "Count", "slabcut (s)", "h5py (s)", "Ratio", "slabcut per dataset (us)")
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        source, output, peer_output = (Path(directory, f"{name}.h5") for name in ("source", "slabcut", "peer"))
        for name in options.only:
            settings, link = VARIANTS[name]
            for count in options.counts:
                write_source(source, count, settings)
                arguments = (source, "--select", SELECTION, "--link", link, "-o", output, "--overwrite")
                contenders = {
                    "slabcut": partial(cut_file, source, output, link),
                    "h5py": partial(peer["copy_file"], source, peer_output, link),
                }
                if options.commands:
                    contenders = {
                        "slabcut": create_cli_runner("export", *arguments),
                        "h5py": create_python_runner("-c", COPY_SCRIPT, source, peer_output, link),
                    }
                ours, theirs = time_contenders(contenders, options.rounds)[0].values()
                assert_same_values(output, peer_output)
                print_row(
                    name, count, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}", f"{ours / count * 1e6:.0f}"
                )


if __name__ == "__main__":
    main()
