"""Time each read job as the first job of a process: in Python, as a command and, with a display, in the window.

`reads.py` measures a warm process. Here, Python is timed after its imports, a command from start to exit, and the
window from the click on Export. The command, the window and their peers save a .npy file.
"""

import json
import os
import subprocess
import sys
import time
import zlib

import jobs
import numpy as np
import peer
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
from jobs import get_conversions, get_selections, run_h5py_job


def read_once(contender, name, source, job, shape):
    """Run `job` once with `contender`, and print the seconds and the result's checksum as JSON."""
    shape = json.loads(shape)
    index, conversion = get_selections(name, shape).get(job), get_conversions(name, shape).get(job)
    if contender == "slabcut":
        import slabcut.engine.api  # noqa: F401

    start_time = time.perf_counter()
    if contender == "slabcut":
        with open_workload(name, source) as view:
            values = (conversion.convert_view(view) if conversion else view[index]).read()
    else:
        values = run_h5py_job(name, source, job, shape)
    print(json.dumps([time.perf_counter() - start_time, zlib.crc32(np.ascontiguousarray(values))]))


def run_in_new_process(*arguments):
    """Call `read_once` with `arguments` in a new process, and return the seconds and the checksum."""
    return json.loads(subprocess.check_output([sys.executable, __file__, "once", *map(str, arguments)]))


def time_in_python(task, round_count):
    round_results = [
        [run_in_new_process(contender, *task) for contender in ("slabcut", "peer")] for _ in range(round_count)
    ]
    (seconds, checksum), (peer_seconds, peer_checksum) = (min(runs) for runs in zip(*round_results, strict=True))
    assert checksum == peer_checksum, f"{task}: the values differ"
    return seconds, peer_seconds


def time_as_command(task, flags, outputs, round_count):
    contenders = {
        "slabcut": create_cli_runner("export", f"{task[1]}::/data", "-o", outputs["slabcut"], *flags),
        "peer": create_python_runner(jobs.__file__, *task, outputs["peer"]),
    }
    times, _ = time_contenders(
        contenders, round_count, set_up=lambda contender: outputs[contender].unlink(missing_ok=True)
    )
    assert_outputs_equal(outputs)
    return times.values()


def time_in_window(task, selection, outputs, round_count):
    from window import run_driver

    round_results = []
    for _ in range(round_count):
        for output in outputs.values():
            output.unlink(missing_ok=True)
        measurements = run_driver(
            sys.executable, "drive_slabcut.py", f"{task[1]}::/data", 0, 0, outputs["slabcut"], selection
        )
        peer_output = subprocess.check_output([sys.executable, jobs.__file__, *task, outputs["peer"]])
        round_results.append((measurements["export"], float(peer_output)))
    assert_outputs_equal(outputs)
    return map(min, zip(*round_results, strict=True))


def assert_outputs_equal(outputs):
    assert np.array_equal(*(np.load(output, mmap_mode="r") for output in outputs.values())), "the files differ"


def main():
    from exports import get_selection_flags

    options = parse_options(__doc__, tuple(peer.CROPS), jobs={"nargs": "+", "help": "only these, such as whole"})
    print("Milliseconds, and in parentheses the speedup over h5py.\n")
    print_header("workload", "job", "Python", "command", "window")
    for name, source, directory in iter_workloads(options):
        os.environ["XDG_CONFIG_HOME"] = str(directory)  # do not modify the user's settings
        with open_workload(name, source) as view:
            shape = view.shape
        outputs = {contender: directory / f"{contender}.npy" for contender in ("slabcut", "peer")}
        selection_flags = {job: get_selection_flags(name, index) for job, index in get_selections(name, shape).items()}
        conversion_flags = {
            job: get_selection_flags(name, np.s_[:,]) + conversion.flags
            for job, conversion in get_conversions(name, shape).items()
        }
        for job, flags in (selection_flags | conversion_flags).items():
            if job not in (options.jobs or [job]):
                continue
            task = (name, source, job, json.dumps(shape))
            times = [time_in_python(task, options.rounds), time_as_command(task, flags, outputs, options.rounds)]
            if job in selection_flags and name != "packed" and "DISPLAY" in os.environ:
                times.append(time_in_window(task, flags[flags.index("--select") + 1], outputs, options.rounds))
            cells = [f"{seconds * 1e3:.0f} ({peer_seconds / seconds:.2f})" for seconds, peer_seconds in times]
            print_row(name, job, *cells, *[""] * (3 - len(cells)))


if __name__ == "__main__":
    read_once(*sys.argv[2:]) if sys.argv[1:2] == ["once"] else main()
