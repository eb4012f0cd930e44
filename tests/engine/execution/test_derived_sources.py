"""The cancel event and the device of a read reach the reads that derived sources make."""

import contextlib
import threading
import zlib

import h5py
import imagecodecs
import numpy as np
import pytest

from slabcut.engine import CancelledError, Recipe, open_dataset
from slabcut.engine.batch.output_paths import resolve_sources
from slabcut.engine.batch.rows import RowReader, StackedRowsSource, StackRow
from slabcut.engine.batch.sources import SourceTransform
from slabcut.engine.execution import evaluator, reader
from slabcut.engine.execution.decoded_region import DecodedRegion
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.base import ArrayMetadata
from slabcut.engine.sources.identity import SourceIdentity
from support.device_reads import read_on_device
from support.helpers import assert_bitwise_equal, create_sample

VALUES = create_sample((6, 16, 16), "u1")


@pytest.fixture
def path(tmp_path):
    """A file that holds `VALUES` scaled, packed, as PNG rows, and as the parts of two stacks."""
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("scaled", data=VALUES, chunks=(2, 16, 16), compression="gzip").attrs["scale_factor"] = 0.5
        frames = [zlib.compress(frame.tobytes()) for frame in VALUES]
        file.create_dataset("packed", data=np.frombuffer(b"".join(frames), "u1"), compression="gzip")
        file["sizes"] = list(map(len, frames))
        rows = file.create_dataset("png", (len(VALUES),), h5py.vlen_dtype("u1"))
        for index, frame in enumerate(VALUES):
            rows[index] = np.frombuffer(imagecodecs.png_encode(frame), "u1")
            file.create_dataset(f"mixed_{index}", data=frame, chunks=(8, 8) if index else (4, 4), compression="gzip")
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        for start in (0, 3):
            part = file.create_dataset(f"part_{start}", data=VALUES[start:][:3], chunks=(2, 8, 8), compression="gzip")
            layout[start : start + 3] = h5py.VirtualSource(".", part.name, part.shape)
        file.create_virtual_dataset("unaligned", layout)
    return tmp_path / "in.h5"


def set_before_nested_read(monkeypatch, cancel, is_nested_source):
    """Set `cancel` just before each read of a source accepted by `is_nested_source`. Return the finished reads."""
    finished_reads, read_block = [], evaluator.read_block

    def cancel_and_read(expression, *args):
        if is_nested := is_nested_source(expression.source):
            cancel.set()
        read_block(expression, *args)
        finished_reads.extend([expression] * is_nested)

    monkeypatch.setattr(reader, "read_block", cancel_and_read)
    return finished_reads


@pytest.mark.parametrize(
    ("dataset", "derive_view"),
    [
        ("scaled", lambda view: view.with_values("physical")),
        ("packed", lambda view: view.inflate((16, 16), chunk_sizes="sizes", algorithm="zlib")),
        ("png", lambda view: view.inflate(algorithm="png")),
        ("mixed_*", lambda view: view),
        ("unaligned", lambda view: view),
    ],
    ids=["physical", "packed", "images", "stack with mixed chunks", "stack with unaligned chunks"],
)
def test_cancel_reaches_the_read_of_the_parent(path, monkeypatch, dataset, derive_view):
    cancel = threading.Event()
    with open_dataset(path, dataset, device="cpu") as parent_view:
        view = derive_view(parent_view)
        finished_reads = set_before_nested_read(
            monkeypatch, cancel, lambda source: source is not view.expression.source
        )
        with pytest.raises(CancelledError):
            view.read(cancel=cancel)
    assert finished_reads == []


def test_cancel_reaches_the_read_of_a_cached_region(path, monkeypatch):
    cancel = threading.Event()
    with open_dataset(path, "scaled") as view:
        region = DecodedRegion(view.expression.source, tuple(map(range, view.shape)), ExecutionContext("cpu"))
        set_before_nested_read(monkeypatch, cancel, lambda _: True)
        with pytest.raises(CancelledError):
            region.read(view[::-1].expression, ExecutionContext("cpu", cancel))


def test_physical_values_are_decoded_on_the_chosen_device(gpu, path):
    with open_dataset(path, "scaled") as view:
        for device, expected_decoders in (("cuda", {"GPU"}), ("cpu", {"CPU"})):
            actual, decoders, notes = read_on_device(device, view.with_values("physical"))
            assert_bitwise_equal(actual, VALUES * 0.5)
            assert (decoders, notes) == (expected_decoders, [])


def test_unaligned_parts_are_decoded_on_the_chosen_device(gpu, path):
    with open_dataset(path, "unaligned") as view:
        actual, decoders, notes = read_on_device("cuda", view)
    assert_bitwise_equal(actual, VALUES)
    assert (decoders, notes) == ({"GPU"}, [])


def test_cancel_reaches_the_read_of_a_batch_row(path, monkeypatch):
    cancel, row_reads, read = threading.Event(), [], reader.read
    monkeypatch.setattr(reader, "read", lambda *args: row_reads.append(args[1]) or read(*args))
    with open_dataset(path, "scaled") as view:
        metadata = ArrayMetadata("rows", (1, *view.shape), view.dtype)
    rows = [StackRow(*resolve_sources([f"{path}::/scaled"], "out.h5", stack=True), (), Recipe())]
    row_reader = RowReader(SourceTransform(Recipe()), VALUES.shape, VALUES.dtype)
    source = StackedRowsSource(
        metadata, rows, row_reader, set(), SourceIdentity(), pytest.fail, lambda *_: cancel.set()
    )
    with contextlib.closing(source), pytest.raises(CancelledError):
        read(ArrayExpression.from_source(source), context := ExecutionContext("cpu", cancel))
    assert row_reads == [context]
