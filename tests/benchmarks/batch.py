"""Time cropping 2,000 small episodes with an h5py loop and with `slabcut export`, using the same codec.

Both run as child processes, so their times include Python's startup.
"""

import shutil
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import psutil
from harness import parse_options, print_header, print_row, time_contenders
from workloads import create_smooth_field

CODECS = {"gzip": {"compression": "gzip"}, "zstd": dict(hdf5plugin.Zstd()), "lz4": dict(hdf5plugin.LZ4())}
OUTPUTS = {"a file each": "{stem}.h5", "one file": "all.h5::/{stem}", "a stack": "all.h5"}

H5PY_LOOP = """
import sys, h5py, hdf5plugin
from pathlib import Path
kind, directory, out, count = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
out.mkdir()
shared_file = None if kind == "a file each" else h5py.File(out / "all.h5", "w")
for index in range(count):
    with h5py.File(directory / f"ep_{{index}}.h5") as file:
        values = file["cam"][:, 4:-4, 4:-4]
    settings = dict(chunks=(1, *values.shape[1:]), **{codec})
    if kind == "a file each":
        with h5py.File(out / f"ep_{{index}}.h5", "w") as file:
            file.create_dataset("data", data=values, **settings)
    elif kind == "one file":
        shared_file.create_dataset(f"ep_{{index}}", data=values, **settings)
    else:
        if not index:
            settings["chunks"] = (1, *settings["chunks"])
            stack = shared_file.create_dataset("data", (count, *values.shape), values.dtype, **settings)
        stack[index] = values
if shared_file:
    shared_file.close()
"""


def write_episodes(directory, count, shape, codec, seed):
    """Write `count` robot camera episodes of a drifting, slightly noisy scene. Only the first 20 are distinct."""
    directory.mkdir(parents=True, exist_ok=True)
    rng, (frame_count, height, width) = np.random.default_rng(seed), shape
    for index in range(count):
        if index >= 20:
            shutil.copyfile(directory / f"ep_{index % 20}.h5", directory / f"ep_{index}.h5")
            continue
        scene = np.stack([create_smooth_field(rng, height, width) for _ in range(3)], -1) * 240
        values = np.stack([np.roll(scene, frame, 1) for frame in range(frame_count)])
        values = (values + (rng.random(values.shape) < 0.05) * rng.integers(0, 8, values.shape)).astype("u1")
        with h5py.File(directory / f"ep_{index}.h5", "w") as file:
            file.create_dataset("cam", data=values, chunks=(1, height, width, 3), **CODECS[codec])


def run_and_measure(command):
    """Run `command`, and return the CPU seconds and the peak resident bytes of it and its workers combined."""
    peak_bytes, finished, times_before = 0, threading.Event(), psutil.Process().cpu_times()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)

    def sample_memory():
        nonlocal peak_bytes
        while not finished.wait(0.25):
            try:
                peak_bytes = max(
                    peak_bytes, sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
                )
            except psutil.NoSuchProcess:
                continue

    threading.Thread(target=sample_memory, daemon=True).start()
    assert process.wait() == 0
    finished.set()
    times_after = psutil.Process().cpu_times()
    user_seconds = times_after.children_user - times_before.children_user
    return user_seconds + times_after.children_system - times_before.children_system, peak_bytes


def assert_outputs_equal(slabcut_directory, peer_directory):
    """Assert that a sample of the outputs in the two directories has equal values and chunk shapes."""
    for path in sorted(peer_directory.iterdir())[::97]:
        with h5py.File(path) as expected, h5py.File(slabcut_directory / path.name) as actual:
            for name in list(expected)[::97]:
                assert np.array_equal(actual[name][::7], expected[name][::7])
                assert actual[name].chunks == expected[name].chunks


def get_directory_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def compare_batch(sources, outputs, count, codec, kind, round_count):
    slabcut_directory, peer_directory = outputs / "slabcut", outputs / "h5py"
    export = [sys.executable, "-m", "slabcut", "export", f"{sources}/ep_*.h5::/cam", "--select", ":, 4:-4, 4:-4"]
    loop = [sys.executable, "-c", H5PY_LOOP.format(codec=CODECS[codec]), kind, sources, peer_directory, str(count)]
    contenders = {
        "h5py": partial(run_and_measure, loop),
        "slabcut": partial(
            run_and_measure, [*export, "-o", slabcut_directory / OUTPUTS[kind], *["--stack"] * (kind == "a stack")]
        ),
    }
    seconds, usage = time_contenders(
        contenders, round_count, lambda name: shutil.rmtree(outputs / name, ignore_errors=True)
    )
    assert_outputs_equal(slabcut_directory, peer_directory)
    print_row(
        codec,
        kind,
        *(f"{seconds[name]:.2f} s" for name in contenders),
        f"{seconds['h5py'] / seconds['slabcut']:.1f}x",
        " / ".join(f"{usage[name][0]:.1f} s" for name in contenders),
        f"{usage['slabcut'][1] / 1e6:.0f} MB",
        f"{get_directory_bytes(slabcut_directory) / get_directory_bytes(peer_directory):.2f}",
    )


def main():
    options = parse_options(
        __doc__,
        episodes={"type": int, "default": 2000},
        shape={"type": int, "nargs": 3, "default": (50, 84, 84), "help": "frames, height and width of an RGB episode"},
        codecs={"nargs": "+", "choices": CODECS, "default": list(CODECS)},
        outputs={"nargs": "+", "choices": OUTPUTS, "default": list(OUTPUTS)},
    )
    print_header("Codec", "Output", "h5py loop", "slabcut", "Speed-up", "CPU time", "Memory", "Size ratio")
    for codec in options.codecs:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            sources = Path(directory, "episodes")
            write_episodes(sources, options.episodes, options.shape, codec, options.seed)
            for kind in options.outputs:
                compare_batch(sources, Path(directory), options.episodes, codec, kind, options.rounds)


if __name__ == "__main__":
    main()
