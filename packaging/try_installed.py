"""Smoke-test an installed `slabcut` with no Python on PATH, and compare its outputs with the expected values.

`packaging/check` runs this on a virtual display. `--bundle` also exercises every lazily imported module, because a
bundle can omit those.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import h5py
import hdf5plugin
import imagecodecs
import netCDF4
import numcodecs
import numpy as np
import tifffile
import zarr

FRAMES = np.random.default_rng(1).integers(0, 900, (6, 96, 128), "u2")
SELECTION, EXPECTED = "1:5, 10:70, 16:100", FRAMES[1:5, 10:70, 16:100]


class InstalledProgram:
    """Runs the installed executable `command` in `directory`, with a minimal environment."""

    def __init__(self, command: str, directory: Path) -> None:
        self.directory, self.command = directory, command
        self._environment = {"PATH": str(directory / "nonexistent"), "HOME": str(directory), "LANG": "C.UTF-8"}
        self._environment |= {name: os.environ[name] for name in ("DISPLAY", "XAUTHORITY") if name in os.environ}

    def start_process(self, *arguments: str) -> subprocess.Popen[str]:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(
            [self.command, *arguments], cwd=self.directory, env=self._environment, text=True, **pipes
        )

    def run_command(self, *arguments: str) -> str:
        with self.start_process(*arguments) as process:
            output = process.communicate()[0]
        assert process.returncode == 0, f"slabcut {' '.join(arguments)}\n{output}"
        return output

    def write_source(self, name: str, codec: object) -> str:
        """Write `FRAMES` to the HDF5 file `name` with the compression `codec`, and return `name`."""
        with h5py.File(self.directory / name, "w") as file:
            file.create_dataset("data", data=FRAMES, chunks=(1, 96, 128), compression=codec)
        return name

    def export_selection(self, source: str, output: str, *options: str) -> Path:
        """Export `SELECTION` of `source` to `output` with the extra flags `options`, and return the output's path."""
        self.run_command("export", source, "-o", output, "--select", SELECTION, "--layout", "FHW", "--verify", *options)
        return self.directory / output


def read_output(path: Path) -> np.ndarray:
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["data"][()]
    readers = {".npy": np.load, ".tif": tifffile.imread, ".zarr": lambda path: zarr.open_array(path / "data")[:]}
    return readers[path.suffix](path)


def assert_output_equal(path: Path, expected: np.ndarray) -> None:
    np.testing.assert_array_equal(read_output(path), expected, str(path), strict=True)


def run_xdotool(*arguments: str) -> str:
    return subprocess.run(["xdotool", *arguments], capture_output=True, text=True).stdout.strip()


def export_from_window(slabcut: InstalledProgram, source: str, *keys: str) -> Path:
    """Open `source` in the window, press `keys`, export to the suggested path, and return that path."""

    def repeat_until(step: Callable[[], object], until: Callable[[], object]) -> None:
        """Call `step` repeatedly until `until()` is true, because the window ignores keys until it is ready."""
        deadline = time.monotonic() + 90
        while not until():
            assert process.poll() is None, "the window has closed"
            assert time.monotonic() < deadline, "the window did not respond within 90 seconds"
            step()
            time.sleep(0.3)

    def find_window(pattern: str) -> str:
        return run_xdotool("search", "--onlyvisible", "--name", pattern)

    def press_key(title: str, key: str) -> None:
        run_xdotool("search", "--onlyvisible", "--name", title, "windowfocus", "key", "--window", "0", key)

    output = slabcut.directory / f"{Path(source).stem.lstrip('-')}_cut.h5"
    process = slabcut.start_process(source)
    try:
        repeat_until(lambda: None, until=lambda: find_window("data - slabcut$"))
        for key in keys:
            press_key(" - slabcut$", key)
        repeat_until(lambda: press_key(" - slabcut$", "ctrl+e"), until=lambda: find_window("^Export$"))
        repeat_until(lambda: press_key("^Export$", "Return"), until=output.exists)
        repeat_until(lambda: press_key(" - slabcut$", "ctrl+q"), until=lambda: process.poll() is not None)
    finally:
        process.kill()
        print(log := process.communicate()[0], end="")
    assert process.returncode == 0
    assert "Traceback" not in log
    return output


def check_whole_file_and_projection(slabcut: InstalledProgram) -> None:
    """Cut a netCDF file of two variables whole, and write the maximum projection of one of them."""
    with netCDF4.Dataset(slabcut.directory / "whole.nc", "w") as dataset:
        dimensions = list(map(dataset.createDimension, "tyx", FRAMES.shape))
        dataset.createVariable("frames", "u2", dimensions, compression="zlib")[:] = FRAMES
        dataset.createVariable("totals", "u8", dimensions[:1])[:] = FRAMES.sum((1, 2))
    slabcut.run_command("export", "whole.nc", "--select", SELECTION, "--verify", "-o", "whole_cut.nc")
    with netCDF4.Dataset(slabcut.directory / "whole_cut.nc") as dataset:
        np.testing.assert_array_equal(dataset["frames"][:], EXPECTED)
        np.testing.assert_array_equal(dataset["totals"][:], FRAMES.sum((1, 2))[1:5])
    assert_output_equal(slabcut.export_selection("whole.nc::/frames", "max.npy", "--reduce", "max:F"), EXPECTED.max(0))


def check_lazy_imports(slabcut: InstalledProgram, source: str) -> None:
    assert "not installed" not in slabcut.run_command("doctor").partition("Codecs")[0]
    for codec in ("gzip", "lzf", hdf5plugin.LZ4(), hdf5plugin.Zstd(), hdf5plugin.Blosc2(), hdf5plugin.BZip2()):
        assert_output_equal(
            slabcut.export_selection(slabcut.write_source("codec.h5", codec), "cut.npy", "--overwrite"), EXPECTED
        )
    names = ("gzip.h5", "lz4.h5", "zstd.h5", "gzip.zarr", "zstd.zarr", "bitshuffle.zarr", "gzip.tif", "zstd.ome.tif")
    for name in names:
        assert_output_equal(slabcut.export_selection(source, name, "--compression", name.partition(".")[0]), EXPECTED)
    assert_output_equal(slabcut.export_selection(source, "gzip1.h5", "--compression", "gzip:1"), EXPECTED)
    slabcut.export_selection(source, "cut.ome.zarr", "--pyramid", "2")
    slabcut.export_selection(source, "annotated.png", "--annotate", "color-bar")
    slabcut.export_selection(source, "cut.png")
    assert imagecodecs.imread(slabcut.directory / "cut_frames" / "0000.png").shape == EXPECTED.shape[1:]
    slabcut.run_command("export", source, "-o", "packed.h5", "--packed", "lz4")
    assert_output_equal(slabcut.export_selection("packed.h5::/data", "unpacked.npy"), EXPECTED)
    assert read_output(export_from_window(slabcut, "--demo", "p")).all()  # loads a colormap and a plot
    check_other_sources(slabcut)
    check_batch(slabcut)
    check_date_selection(slabcut)
    check_compiled_kernels(slabcut)


def check_other_sources(slabcut: InstalledProgram) -> None:
    """Export from a source in each format other than HDF5, with codecs that only the format's library decodes."""
    directory = slabcut.directory
    np.save(directory / "source.npy", FRAMES)
    tifffile.imwrite(directory / "source.tif", FRAMES, compression="lzw", predictor=True)
    zarr.create_array(directory / "shards.zarr", data=FRAMES, chunks=(1, 48, 64), shards=(2, 96, 128))
    zarr.create_array(directory / "delta.zarr", data=FRAMES, zarr_format=2, filters=numcodecs.Delta("u2"))
    with netCDF4.Dataset(directory / "source.nc", "w", format="NETCDF3_64BIT_DATA") as dataset:
        dimensions = list(map(dataset.createDimension, "tyx", FRAMES.shape))
        dataset.createVariable("data", "u2", dimensions)[:] = FRAMES
    for name in ("source.npy", "source.tif", "shards.zarr", "delta.zarr", "source.nc"):
        assert_output_equal(slabcut.export_selection(name, "cut.npy", "--overwrite"), EXPECTED)


def check_batch(slabcut: InstalledProgram) -> None:
    for index in range(3):
        slabcut.write_source(f"run{index}.h5", hdf5plugin.Bitshuffle())
    slabcut.export_selection("run?.h5", "{stem}.npy", "--workers", "2")
    for index in range(3):
        assert_output_equal(slabcut.directory / f"run{index}.npy", EXPECTED)


def check_date_selection(slabcut: InstalledProgram) -> None:
    with h5py.File(slabcut.directory / slabcut.write_source("dated.h5", "gzip"), "r+") as file:
        days = file.create_dataset("time", data=np.arange(len(FRAMES)))
        days.attrs["units"] = "days since 2001-01-01"
        days.make_scale("time")
        file["data"].dims[0].attach_scale(days)
    slabcut.run_command("export", "dated.h5", "-o", "dated.npy", "--select", "time.value=2001-01-02:2001-01-03")
    assert_output_equal(slabcut.directory / "dated.npy", FRAMES[1:3])


def check_compiled_kernels(slabcut: InstalledProgram) -> None:
    """Export from a 2.5 GB dataset, which is large enough to load numba, and check that kernels were compiled."""
    frame = np.add.outer(np.arange(2048, dtype="u2"), np.arange(2048, dtype="u2"))
    with h5py.File(slabcut.directory / "large.h5", "w") as file:
        data = file.create_dataset("data", (300, 2048, 2048), "u2", chunks=(1, 2048, 2048), **hdf5plugin.Bitshuffle())
        data[0] = frame
        chunk = data.id.read_direct_chunk((0, 0, 0))[1]
        for index in range(1, len(data)):
            data.id.write_direct_chunk((index, 0, 0), chunk)
    slabcut.run_command("export", "large.h5", "-o", "large.npy", "--select", ":, :, ::256")
    assert_output_equal(slabcut.directory / "large.npy", np.broadcast_to(frame[:, ::256], (300, 2048, 8)))
    assert any(Path(slabcut.command).resolve().parent.rglob("*.nbi")), "numba compiled nothing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command")
    parser.add_argument("--bundle", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        slabcut = InstalledProgram(options.command, Path(directory))
        assert version("slabcut") in slabcut.run_command("--version")
        source = slabcut.write_source("scan.h5", hdf5plugin.Bitshuffle())
        assert_output_equal(slabcut.export_selection(source, "cut.h5"), EXPECTED)
        assert_output_equal(export_from_window(slabcut, source), FRAMES)
        check_whole_file_and_projection(slabcut)
        if options.bundle:
            check_lazy_imports(slabcut, source)


if __name__ == "__main__":
    main()
