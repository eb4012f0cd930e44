"""The writer of NumPy's .npy format."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import BlockEncoder, ExportOptions, MismatchError
from slabcut.engine.formats.fingerprint import ExtendedAttributeWriter
from slabcut.engine.formats.metadata import OutputMetadata
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.raw import RawArrayFile, compute_raw_block_unit

_MAX_HEADER_BYTES = 10_000  # np.load rejects a longer header


class NpyWriter(ExtendedAttributeWriter):
    """Writes a version 1.0 .npy file in C order."""

    summary = "NumPy"

    def __init__(self, expression: ArrayExpression, target: OutputSpec, options: ExportOptions) -> None:
        """Store the arguments, and choose a block unit that makes each write to the file long enough."""
        super().__init__(expression, target, options)
        self.block_unit = compute_raw_block_unit(expression)

    @staticmethod
    def get_unsupported_reason(expression: ArrayExpression) -> str | None:
        """Return why .npy cannot store `expression` (variable-length values, or an unfit header), or None if it can."""
        if expression.dtype.hasobject:
            return "A .npy file cannot hold values of variable length."
        with contextlib.suppress(ValueError):
            if len(_create_header(expression)) <= _MAX_HEADER_BYTES:
                return None
        return "The fields of this type do not fit a .npy header."

    @contextlib.contextmanager
    def open(self, temporary_path: Path, output_metadata: OutputMetadata) -> Iterator[BlockEncoder]:
        """Write the .npy header to `temporary_path`, and yield an encoder for blocks in any order.

        No metadata is stored.
        """
        with temporary_path.open("rb+") as file:
            data_offset = file.write(_create_header(self.expression))
            yield RawArrayFile(file, data_offset, self.expression.shape, self.expression.dtype).encode_block

    @contextlib.contextmanager
    def open_for_verification(self, temporary_path: Path) -> Iterator[BlockEncoder]:
        """Yield an encoder that compares blocks with `temporary_path`.

        A wrong shape or order raises `MismatchError`.
        """
        with temporary_path.open("rb") as file:
            np.lib.format.read_magic(file)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
            if is_fortran or shape != self.expression.shape:
                raise MismatchError
            yield RawArrayFile(file, file.tell(), shape, dtype).verify_block


def _create_header(expression: ArrayExpression) -> bytes:
    """Return the .npy header for `expression`. Raise `ValueError` if its dtype does not fit in one."""
    header, descriptor = io.BytesIO(), np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(expression.dtype))
    np.lib.format.write_array_header_1_0(
        header, {"descr": descriptor, "fortran_order": False, "shape": expression.shape}
    )
    return header.getvalue()
