"""Time each read job on each workload against the fastest peer and the lower bound, and check the results."""

import statistics

import h5py
import numpy as np
import peer
from harness import iter_workloads, open_workload, parse_options, print_header, print_row, time_contenders
from jobs import get_conversions, get_selections
from limit import create_limit_timer
from workloads import CHUNKED_WORKLOADS

from slabcut.engine.runtime.thread_pool import get_core_count

GZIP_WORKLOADS = ("microscope", "climate", "crumbs")


def time_read(name, source, index, round_count):
    """Return the best seconds of slabcut and of each applicable peer for reading `index`."""

    def run_slabcut():
        with open_workload(name, source) as view:
            return view[index].read()

    contenders = {"slabcut": run_slabcut, "h5py": lambda: peer.read(name, source, index)}
    if name != "packed" and isinstance(index[0], slice):
        contenders["h5py loop"] = lambda: peer.read_by_chunk_rows(source, index)
    # hidefix 0.12 gives wrong values for some selections.
    if name in GZIP_WORKLOADS and np.array_equal(peer.read_with_hidefix(source, index), contenders["h5py"]()):
        contenders["hidefix"] = lambda: peer.read_with_hidefix(source, index)
    return time_contenders(contenders, round_count, check=np.array_equal)[0]


def time_conversions(name, source, shape, round_count):
    """Yield the name of each conversion job and the best seconds by contender."""
    for job, (convert_view, convert_array, _) in get_conversions(name, shape).items():

        def run_slabcut(convert=convert_view):
            with open_workload(name, source) as view:
                return convert(view).read()

        contenders = {
            "slabcut": run_slabcut,
            "h5py": lambda convert=convert_array: convert(peer.read(name, source, np.s_[:,])),
        }
        yield job, time_contenders(contenders, round_count, check=np.array_equal)[0]


def describe_workload(name, source):
    """Return the workload's shape and table label. The label of the random workload includes its storage layout."""
    with open_workload(name, source) as view:
        metadata = view.expression.source.metadata
    storage = f"{metadata.shape} {metadata.dtype}, chunks {metadata.chunks}, {', '.join(map(str, metadata.filters))}"
    return metadata.shape, f"{name}: {storage}" if name == "surprise" else name


def print_times(label, job, times, limit_seconds=None):
    """Print the table row for `job`, from the seconds by contender in `times`."""
    seconds = times["slabcut"]
    fastest = min((contender for contender in times if contender != "slabcut"), key=times.get)
    limit_cells = (f"{limit_seconds * 1e3:.1f}", f"{seconds / limit_seconds:.2f}") if limit_seconds else ("", "")
    ratios = (f"{times['h5py'] / seconds:.2f}", fastest, f"{times[fastest] / seconds:.2f}")
    print_row(label, job, f"{seconds * 1e3:.1f}", *ratios, *limit_cells)


def main():
    options = parse_options(__doc__, jobs={"nargs": "+", "help": "only these, such as whole, crop or conversions"})
    print(f"{get_core_count()} cores, h5py {h5py.__version__}, scale {options.scale:g}, best of {options.rounds}\n")
    print_header("workload", "job", "ms", "times h5py", "best peer", "times that", "limit, ms", "times the limit")
    ratios = []
    for name, source, _ in iter_workloads(options):
        shape, label = describe_workload(name, source)
        for job, index in get_selections(name, shape).items():
            if job in (options.jobs or [job]):
                times, measure_limit = (
                    time_read(name, source, index, options.rounds),
                    create_limit_timer(name, source, index),
                )
                print_times(label, job, times, measure_limit and min(measure_limit() for _ in range(options.rounds)))
                ratios += [times["h5py"] / times["slabcut"]] * (name in CHUNKED_WORKLOADS and job in ("whole", "crop"))
        if "conversions" in (options.jobs or ["conversions"]):
            for job, times in time_conversions(name, source, shape, options.rounds):
                print_times(label, job, times)
    if len(ratios) == 2 * len(CHUNKED_WORKLOADS):
        mean = statistics.geometric_mean(ratios)
        names = ", ".join(CHUNKED_WORKLOADS)
        print(f"\nWhole and cropped reads of {names}: {mean:.2f} times h5py, at least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
