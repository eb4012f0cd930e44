"""The contract that every writer fulfills: round trip, verification, atomicity, overwriting, resuming and memory."""

import os
import shutil
import threading
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import av
import h5py
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from slabcut.engine import (
    BatchError,
    CancelledError,
    DamagedChunkError,
    OutputExistsError,
    SlabcutError,
    export_many,
    from_array,
    open_dataset,
)
from slabcut.engine.execution import reader, scheduler
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.output_spec import CSV, FORMATS, MP4, PNG, parse_output_spec
from slabcut.engine.formats.registry import resolve_format
from slabcut.engine.storage.atomic import iter_files
from support.helpers import (
    DEFLATE,
    assert_bitwise_equal,
    assert_raises_without_changes,
    corrupt_chunk,
    create_sample,
    limit_file_size,
    read_hdf5,
    snapshot_directory,
    write_hdf5,
)

VALUES = create_sample((8, 64, 96), noise=True)
LEVELS = {"levels": (0, 65535)}


def read_packed(path):
    with open_dataset(path) as view:
        return view.read()


def read_png(path):
    """Return the image at `path`, or the stack of the frames beside it."""
    frame_paths = sorted(Path(f"{path.stem}_frames").glob("*.png"))
    return np.squeeze([np.asarray(Image.open(frame_path)) for frame_path in frame_paths or [path]])


def read_mp4(path):
    with av.open(path) as video:
        return np.squeeze([frame.to_ndarray(format="rgb24")[..., 1] for frame in video.decode(video=0)])


def create_zarr_reader(name):
    return lambda path: zarr.open_array(path / name, mode="r")[...]


class WriterCase(NamedTuple):
    """An `output` with its export `options`. `other_options`, if any, give a different output of the same format."""

    output: str
    read: Callable
    options: dict
    other_options: dict | None = None

    @property
    def path(self):
        return parse_output_spec(self.output).path

    @property
    def format(self):
        return resolve_format(parse_output_spec(self.output), ExportOptions(**self.options))

    def select(self, data):
        """Return the part of the three-dimensional array or view `data` that the format can store."""
        return data[:, 0] if self.format is CSV else data

    def export(self, view, **options):
        return self.select(view).export(self.output, **self.options, **options)

    def assert_output_equals(self, values):
        """Assert that the output has `values`, or for a rendered format their scaling to 8 bits."""
        actual, expected = self.read(self.path), self.select(values)
        if self.format.is_rendered:
            np.testing.assert_allclose(actual, np.squeeze(expected) / 257, atol=4 if self.format is MP4 else 0.5)
        else:
            assert_bitwise_equal(actual, expected)


CASES = [
    WriterCase("out.h5", read_hdf5, {}, {"compression": "zstd"}),
    WriterCase("out.h5::/cuts/new", lambda path: read_hdf5(path, "cuts/new"), {}, {"chunks": (1, 4, 96)}),
    WriterCase("packed.h5", read_packed, {"packed": "lz4"}),
    WriterCase("out.nc", read_hdf5, {}, {"compression": "zstd"}),
    WriterCase("out.nxs", lambda path: read_hdf5(path, "entry/data/data"), {}, {"compression": "zstd"}),
    WriterCase("out.zarr", create_zarr_reader("data"), {}, {"compression": "gzip"}),
    WriterCase("out.zarr::/cuts/new", create_zarr_reader("cuts/new"), {}, {"compression": "lz4"}),
    WriterCase("out.ome.zarr", create_zarr_reader("0"), {}, {"compression": "none"}),
    WriterCase("out.tif", tifffile.imread, {}, {"compression": "zstd"}),
    WriterCase("out.ome.tif", tifffile.imread, {"compression": "gzip"}, {"compression": "none"}),
    WriterCase("out.npy", np.load, {}),
    WriterCase("out.csv", lambda path: np.loadtxt(path, "u2", delimiter=",", ndmin=2), {}),
    WriterCase("out.png", read_png, LEVELS, {"levels": (0, 9)}),
    WriterCase("out.mp4", read_mp4, LEVELS, {"fps": 3}),
]


@pytest.fixture(params=CASES, ids=lambda case: case.output)
def case(request, tmp_path, monkeypatch, set_config):
    """A `WriterCase`. The working directory is `tmp_path`, and blocks are so small that an export has several."""
    set_config(block_bytes=200, min_write_bytes=8, default_output_chunk_bytes=VALUES[0].nbytes)
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture
def source(tmp_path):
    with open_dataset(write_source(tmp_path / "in.h5", VALUES)) as view:
        yield view


@pytest.fixture
def earlier_output(case):
    """An existing file or store at the path of `case`, which a failed export must leave unchanged."""
    from_array(VALUES[0, :4, :4], "YX").export(case.path, **case.options)


def write_source(path, values):
    return write_hdf5(path, values, (1, *values.shape[1:]), [DEFLATE], "ZYX")


def test_every_format_has_a_case():
    assert {case.format for case in CASES} == set(FORMATS)


def test_round_trip_with_progress_and_verification(case):
    # MP4 is lossy, so its values are smooth.
    values = (np.indices(VALUES.shape).T @ [4000, 200, 200]).T.astype("u2") if case.format is MP4 else VALUES
    calls = []

    def record_progress(done_bytes, total_bytes):
        calls.append((done_bytes, total_bytes, os.path.exists(case.path) or os.path.exists("out_frames")))

    with open_dataset(write_source("in.h5", values)) as view:
        assert case.export(view, verify=True, progress=record_progress).verified
    case.assert_output_equals(values)
    total_bytes = 2 * case.select(values).nbytes
    assert calls == sorted(calls)
    assert (calls[0], calls[-1]) == ((0, total_bytes, False), (total_bytes, total_bytes, False))


@pytest.mark.usefixtures("earlier_output")
def test_verification_detects_a_corrupted_block(case, tmp_path, monkeypatch):
    read_blocks = reader.read_blocks

    def corrupt_first_pass(expression, context, process_block, constraints):
        def invert_third_block(index, slices, values):
            process_block(index, slices, ~values if index == 2 else values)

        monkeypatch.setattr(reader, "read_blocks", read_blocks)
        if case.format is MP4:  # it is lossy, so only a missing frame is detected
            read_blocks(expression.crop((slice(-1),)), context, process_block, constraints)
        else:
            read_blocks(expression, context, invert_third_block, constraints)

    monkeypatch.setattr(reader, "read_blocks", corrupt_first_pass)
    with assert_raises_without_changes(tmp_path, SlabcutError, "reads back differently"):
        case.export(from_array(VALUES, "ZYX"), overwrite=True, verify=True)


@pytest.mark.usefixtures("earlier_output")
@pytest.mark.parametrize("error_type", [CancelledError, KeyboardInterrupt])
def test_cancellation_changes_nothing(case, source, tmp_path, error_type):
    cancel = threading.Event()

    def cancel_after_first_block(done_bytes, _total_bytes):
        if done_bytes:
            cancel.set()
            if error_type is KeyboardInterrupt:
                raise KeyboardInterrupt

    with assert_raises_without_changes(tmp_path, error_type):
        case.export(source, overwrite=True, progress=cancel_after_first_block, cancel=cancel)


@pytest.mark.usefixtures("earlier_output")
def test_damaged_source_chunk_changes_nothing(case, tmp_path):
    corrupt_chunk(write_source("in.h5", VALUES), (6, 0, 0))
    with open_dataset("in.h5") as view, assert_raises_without_changes(tmp_path, DamagedChunkError, r"\(6, 0, 0\)"):
        case.export(view, overwrite=True)


@pytest.mark.usefixtures("earlier_output")
def test_full_disk_changes_nothing(case, source, tmp_path):
    with assert_raises_without_changes(tmp_path, SlabcutError, "cannot be written"), limit_file_size(4000):
        case.export(source, overwrite=True)


@pytest.mark.usefixtures("earlier_output")
def test_source_deleted_during_export_changes_nothing(case, tmp_path):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[...] = h5py.VirtualSource(write_hdf5(tmp_path / "part.h5", VALUES), "data", VALUES.shape)
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    expected = snapshot_directory(tmp_path)
    del expected["part.h5"]
    with open_dataset("virtual.h5", layout="ZYX") as view, pytest.raises(SlabcutError, match=r"part\.h5 is missing"):
        case.export(view, overwrite=True, progress=lambda *_: Path("part.h5").unlink(missing_ok=True))
    assert snapshot_directory(tmp_path) == expected


def test_existing_output_is_replaced_only_with_overwrite(case, tmp_path):
    frame_count = 1 if case.format is PNG else 2  # a directory of PNG frames is never replaced
    old_values, new_values = (np.full_like(VALUES[:frame_count], value) for value in (1000, 50_000))
    case.export(from_array(old_values, "ZYX"))
    case.path.chmod(0o700)
    with assert_raises_without_changes(tmp_path, OutputExistsError):
        case.export(from_array(new_values, "ZYX"))
    case.export(from_array(new_values, "ZYX"), overwrite=True)
    case.assert_output_equals(new_values)
    assert (case.path.stat().st_mode & 0o777, os.listdir()) == (0o700, [case.path.name])


def resume_export(case, source_path, frame_index, **options):
    """Export one frame of `source_path` in a batch with `skip_existing`, and return its status."""
    recipe = case.select(from_array(VALUES)[frame_index : frame_index + 1]).recipe
    report = export_many(source_path, case.output, recipe, skip_existing=True, workers=0, **case.options | options)
    return report.outcomes[0].status


def test_resume_skips_only_the_same_source_recipe_and_options(case):
    for directory in ("day1", "day2"):
        os.mkdir(directory)
        write_source(f"{directory}/scan.h5", VALUES)
    requests = [("day1/scan.h5", 0, {}), ("day1/scan.h5", 1, {}), ("day2/scan.h5", 1, {})]
    requests += [("day2/scan.h5", 1, case.other_options)] if case.other_options else []
    for source_path, frame_index, options in requests:
        assert resume_export(case, source_path, frame_index, overwrite=True, **options) == "written"
        options = options | {"overwrite": True, "verify": True, "memory": "1GB"}  # these do not affect the output
        assert resume_export(case, source_path, frame_index, **options) == "skipped"
    old_stat = os.stat(source_path)
    write_source(source_path, ~VALUES)
    os.utime(source_path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    assert resume_export(case, source_path, frame_index, **options) == "written"
    assert not any(os.fsencode(os.getcwd()) in path.read_bytes() for path in iter_files(case.path))


def test_resume_rejects_an_output_without_a_fingerprint(case, tmp_path):
    write_source("in.h5", VALUES)
    case.export(from_array(VALUES[:1], "ZYX"))
    with assert_raises_without_changes(tmp_path, BatchError, "not provably"):
        resume_export(case, "in.h5", 0)


def test_resume_rejects_a_truncated_output(case, tmp_path):
    write_source("in.h5", VALUES)
    resume_export(case, "in.h5", 0)
    expected_files, expected_values = snapshot_directory(tmp_path), case.read(case.path)
    path = max(iter_files(case.path), key=os.path.getsize)
    # Only the presence of a Zarr chunk is checked, so that is cut to zero length.
    os.truncate(path, 0 if case.format.is_directory_store else path.stat().st_size * 3 // 4)
    is_hdf5 = case.path.suffix in (".h5", ".nxs", ".nc")
    with assert_raises_without_changes(tmp_path, BatchError, "remove it" if is_hdf5 else "incomplete"):
        resume_export(case, "in.h5", 0)
    if is_hdf5:
        path.write_bytes(b"")  # as a power failure leaves it
    assert resume_export(case, "in.h5", 0, overwrite=True) == "written"
    assert_bitwise_equal(case.read(case.path), expected_values)
    # An OME-TIFF has a random UUID, and a dataset that is merged into an existing HDF5 file has other addresses.
    if case.output not in ("out.ome.tif", "out.h5::/cuts/new"):
        assert snapshot_directory(tmp_path) == expected_files


def measure_peak_bytes(case, view):
    """Return the most memory that Python and NumPy allocate during a verified export of `view`."""
    shutil.rmtree("out_frames", ignore_errors=True)
    tracemalloc.start()
    try:
        case.export(view, overwrite=True, verify=True)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("earlier_output")  # it imports the format's libraries before memory is traced
def test_memory_is_bounded_by_the_block_size(case, monkeypatch, set_config):
    monkeypatch.setattr(scheduler, "get_core_count", lambda: 2)
    # CSV gets long text, since it would be slow to format as many bytes of numbers.
    frame = np.full((1, 16), b"x" * 4096) if case.format is CSV else create_sample((128, 256), noise=True)
    set_config(block_bytes=frame.nbytes)
    with open_dataset(write_hdf5("in.h5", np.stack([frame] * 64), (1, *frame.shape), labels="ZYX"), "data") as view:
        # One measurement may include a one-time allocation by Python or a library, which a second one does not.
        assert any(measure_peak_bytes(case, view) < view.nbytes / 2 for _ in range(2))
