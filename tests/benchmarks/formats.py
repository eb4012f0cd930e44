"""Time the export of a crop to each format against h5py and the format's library, in Python and as a command."""

import shutil

import format_peers
import numpy as np
import peer
from exports import get_selection_flags
from format_peers import FORMATS, get_format_selection
from harness import (
    create_cli_runner,
    create_python_runner,
    iter_workloads,
    open_workload,
    parse_options,
    print_header,
    print_row,
    time_contenders,
)


def time_format(format_name, name, source, directory, round_count):
    """Yield the table cells for `format_name`: milliseconds and speedup, in Python and then as a command."""
    suffix, options, _, read = FORMATS[format_name]
    index, outputs = (
        get_format_selection(format_name, name),
        {contender: directory / contender / f"out{suffix}" for contender in ("slabcut", "peer")},
    )
    layout = "FHWC" if name == "camera" else None
    if name == "camera" and "levels" in options:
        options = {}

    def run_slabcut():
        with open_workload(name, source) as view:
            (view.with_layout(layout) if layout else view)[index].export(outputs["slabcut"], **options)

    def clear_output_directory(contender):
        shutil.rmtree(directory / contender, ignore_errors=True)
        (directory / contender).mkdir()

    arguments = [f"--{key}={','.join(map(str, np.atleast_1d(value)))}" for key, value in options.items()]
    arguments += [*get_selection_flags(name, index), *(["--layout", layout] if layout else [])]
    for contenders in (
        {"slabcut": run_slabcut, "peer": lambda: format_peers.export(format_name, name, source, outputs["peer"])},
        {
            "slabcut": create_cli_runner("export", f"{source}::/data", "-o", outputs["slabcut"], *arguments),
            "peer": create_python_runner(format_peers.__file__, format_name, name, source, outputs["peer"]),
        },
    ):
        times, _ = time_contenders(contenders, round_count, set_up=clear_output_directory)
        assert np.array_equal(*map(read, outputs.values())), f"{name}: the {format_name} files differ"
        yield from (f"{times['slabcut'] * 1e3:.0f}", f"{times['peer'] / times['slabcut']:.2f}")


def main():
    options = parse_options(__doc__, tuple(peer.CROPS), formats={"nargs": "+", "choices": FORMATS, "default": FORMATS})
    print_header("workload", "format", "Python, ms", "times the peer", "command, ms", "times the peer")
    for name, source, directory in iter_workloads(options):
        for format_name in options.formats:
            print_row(name, format_name, *time_format(format_name, name, source, directory, options.rounds))


if __name__ == "__main__":
    main()
