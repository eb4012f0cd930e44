"""Time exporting several regions in one pass, against one export for each region."""

import numpy as np
from harness import iter_workloads, open_workload, parse_options, print_header, print_row, time_contenders


def create_regions(layout_suffix, count):
    """Return `count` regions of a tenth of the image's sides, along its diagonal. `layout_suffix` skips channels."""
    starts = np.linspace(0, 90, count).round(1)
    return {
        f"r{index}": "..., " + ", ".join([f"{start:g}%:{start + 10:g}%"] * 2) + layout_suffix
        for index, start in enumerate(starts)
    }


def time_exports(name, source, directory, options):
    """Print the row for the workload `name` in the file `source`, whose outputs go into `directory`."""
    regions = create_regions(", :" * (name == "camera"), options.count)

    def export_together():
        with open_workload(name, source) as view:
            view.regions(regions).export(directory / "together_{region}.npy", overwrite=True)

    def export_separately():
        with open_workload(name, source) as view:
            for region, selection in regions.items():
                view.select(selection).export(directory / f"separate_{region}.npy", overwrite=True)

    seconds, _ = time_contenders({"together": export_together, "separate": export_separately}, options.rounds)
    for region in regions:
        assert (directory / f"together_{region}.npy").read_bytes() == (
            directory / f"separate_{region}.npy"
        ).read_bytes()
    together, separate = seconds.values()
    print_row(name, options.count, f"{together:.2f}", f"{separate:.2f}", f"{separate / together:.1f}")


def main():
    workloads = ("detector", "microscope", "climate", "volume", "camera")
    options = parse_options(__doc__, workloads, count={"type": int, "default": 3, "help": "the number of regions"})
    print_header("workload", "regions", "one pass, s", "separately, s", "speedup")
    for name, source, directory in iter_workloads(options):
        time_exports(name, source, directory, options)


if __name__ == "__main__":
    main()
