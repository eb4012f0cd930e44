"""Time one `slabcut export` command line in Python, as a command and in the window, beside its peers.

Every run is a new process. Python is timed after its imports, a command from start to exit, and the window from the
click on Export. A peer that is a Python script prints its seconds after imports, with which Python and the window are
compared. Memory is the peak of the largest process.

As a script, this runs the export in its arguments through the Python API, and prints the seconds.
"""

import glob
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harness import measure_process, print_header, print_row

INTERFACES = ("Python", "command", "window")
OUTPUT = "{output}"
"""Stands for an empty output directory in the arguments of a job and of its peers."""


class ExportJob(NamedTuple):
    """The `arguments` of `slabcut export`, and the command line of each of its `peers` by name.

    `assert_equal(actual_directory, expected_directory)` compares slabcut's output with that of the first peer.
    `python_command` replaces `arguments` in a job that only Python offers.
    """

    arguments: list
    peers: dict[str, list]
    assert_equal: Callable
    python_command: list | None = None


class Measurement(NamedTuple):
    """One run. `job_seconds` excludes the imports, if the process reports that time."""

    job_seconds: float
    process_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    plan_seconds: float


def measure_export(command, output_directory):
    """Return the `Measurement` of `command`, with `OUTPUT` replaced by `output_directory`, which is emptied first.

    The last line that it prints may be JSON with the seconds of its "job" and "plan".
    """
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    *usage, lines = measure_process(*(str(argument).replace(OUTPUT, str(output_directory)) for argument in command))
    report = json.loads(lines[-1]) if lines and lines[-1].startswith("{") else {}
    return Measurement(report.get("job", usage[0]), *usage, report.get("plan", 0))


def list_own_commands(job, interfaces):
    """Return the command line that runs `job` for each of `interfaces` that offers it. The window needs a display."""
    commands = {"Python": job.python_command or [sys.executable, __file__, *job.arguments]}
    if job.arguments:
        commands["command"] = [sys.executable, "-m", "slabcut", "export", *job.arguments]
        if "DISPLAY" in os.environ:
            commands["window"] = [sys.executable, Path(__file__).with_name("drive_export.py"), *job.arguments]
    return {name: command for name, command in commands.items() if name in interfaces}


def print_comparison_header(*labels):
    """Print the header of the rows of `compare_export`, whose first columns are `labels`."""
    print("Seconds, and in parentheses the speedup over the fastest peer. Pairs are slabcut / that peer.\n")
    print_header(*labels, *INTERFACES, "dialog's plan", "peers", "CPU time", "peak memory, MB")


def compare_export(labels, job, directory, round_count, interfaces=INTERFACES):
    """Time `job` through `interfaces`, with its outputs in `directory`, and print a row that starts with `labels`.

    Each figure is the best of `round_count` interleaved rounds. A peer that is not installed is skipped.
    """
    os.environ["XDG_CONFIG_HOME"] = str(directory)  # do not modify the user's settings
    peer_commands = {name: command for name, command in job.peers.items() if shutil.which(command[0])}
    own_commands, expected_directory, best = list_own_commands(job, interfaces), directory / "expected", {}
    for round_index in range(round_count):
        for index, (name, command) in enumerate((peer_commands | own_commands).items()):
            measurement = measure_export(command, directory / "actual" if index else expected_directory)
            best[name] = Measurement(*map(min, measurement, best.get(name, measurement)))
            if name in own_commands and not round_index:
                job.assert_equal(directory / "actual", expected_directory)
    peers, cells = [best[name] for name in peer_commands], []
    for name in INTERFACES:
        field = "process_seconds" if name == "command" else "job_seconds"
        seconds, peer_seconds = getattr(best.get(name), field, 0), min(getattr(peer, field) for peer in peers)
        cells.append(f"{seconds:.2f} ({peer_seconds / seconds:.2f})" if seconds else "")
    own, peer = best.get("command") or best[next(iter(own_commands))], min(peers)
    print_row(
        *labels,
        *cells,
        f"{best['window'].plan_seconds:.2f}" if "window" in best else "",
        ", ".join(f"{name} {best[name].process_seconds:.2f}" for name in peer_commands),
        f"{own.cpu_seconds:.1f} / {peer.cpu_seconds:.1f}",
        f"{own.peak_megabytes:.0f} / {peer.peak_megabytes:.0f}",
    )


def parse_export(arguments):
    """Return the parsed options and the recipe of `slabcut export` with `arguments`."""
    from slabcut.app.cli.parser import parse_arguments
    from slabcut.app.cli.recipe_format import parse_recipe_options

    options = parse_arguments(["export", *arguments])
    return options, parse_recipe_options(vars(options))


def export_in_python(arguments):
    """Run `slabcut export` with `arguments` through the Python API, and print the seconds after the imports."""
    from slabcut import export_many, open_dataset, open_file, open_file_series, open_series

    options, recipe = parse_export(arguments)
    source, settings = options.sources[0], {"compression": options.compression, "pyramid": options.pyramid}
    start_time = time.perf_counter()
    if glob.has_magic(source) and options.concat is None:
        export_many(source, options.output, recipe, stack=options.stack, **settings)
    else:
        if options.concat is None:
            view = (open_file if recipe.is_whole_file else open_dataset)(source)
        else:
            view = (open_file_series if recipe.is_whole_file else open_series)(source, options.concat)
        with view:
            view.apply(recipe).export(options.output, **settings)
    print(json.dumps({"job": time.perf_counter() - start_time}))


if __name__ == "__main__":
    export_in_python(sys.argv[1:])
