"""The fingerprint of an export: a digest of everything that determines its output, which a resumed batch compares."""

import contextlib
import errno
import hashlib
import os
import sys
from pathlib import Path

from slabcut.engine.execution.evaluator import get_source_indices
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import ExportOptions, Writer
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.indexing.index_list import map_covering_selections
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.identity import SourceIdentity
from slabcut.engine.storage.ownership import FINGERPRINT_XATTR

FINGERPRINT_ATTRIBUTE = "slabcut_fingerprint"

_OUTPUT_VERSION = 2  # increment it when a release writes different values for the same source, recipe and options


def create_source_snapshot(expression: ArrayExpression) -> SourceIdentity:
    """Return the identity of the files that `expression` reads. Raise if one changed after the source was opened."""
    source, indices = expression.source, get_source_indices(expression)
    paths = set().union(*map_covering_selections(source.get_selected_files, indices)) if indices else source.get_files()
    return source.identity.create_snapshot(paths)


def compute_fingerprint(
    snapshot: SourceIdentity, expression: ArrayExpression, recipe: Recipe, target: OutputSpec, options: ExportOptions
) -> str:
    """Return the export's fingerprint as 32 hexadecimal digits, or "" if `snapshot` has no files.

    It excludes the path of `target`, the `expect` steps of `recipe`, and the `options` that do not affect the output.
    """
    if not snapshot.has_files:
        return ""
    rendering = options.rendering and (tuple(options.rendering.axes), options.rendering.description)
    inputs = (
        _OUTPUT_VERSION,
        snapshot.compute_digest(),
        Recipe(tuple(step for step in recipe.steps if step.op != "expect")).to_json(one_line=True),
        (expression.source.metadata.name, expression.shape, str(expression.dtype), str(expression.layout)),
        (target.format.name, options.compression, options.chunks, options.packed, rendering),
        None if options.levels is None else tuple(map(float, options.levels)),
        None if options.fps is None else float(options.fps),
        *options.annotate,
        *["header"] * options.header,
        *_list_image_options(options),
    )
    return _compute_digest(inputs)


def compute_file_fingerprint(
    snapshot: SourceIdentity, recipe: Recipe, target: OutputSpec, options: ExportOptions
) -> str:
    """Return the fingerprint of `recipe` on a whole file, like `compute_fingerprint`, or "" if `snapshot` has no files.

    Of `target` it includes only the format, and of `options` those that affect the output.
    """
    settings = (target.format.name, options.compression, options.chunks, *_list_image_options(options))
    inputs = (_OUTPUT_VERSION, snapshot.compute_digest(), recipe.to_json(one_line=True), settings)
    return _compute_digest(inputs) if snapshot.has_files else ""


def _list_image_options(options: ExportOptions) -> list[tuple[str, object]]:
    """Return the name and value of each option for pyramids, shards and OME-Zarr's version that `options` set."""
    names = ("pyramid", "pyramid_method", "shards", "ome_version")
    return [(name, value) for name in names if (value := getattr(options, name)) is not None]


def _compute_digest(inputs: tuple[object, ...]) -> str:
    """Return 32 hexadecimal digits that identify the representation of `inputs`."""
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]


class ExtendedAttributeWriter(Writer):
    """A writer of a format without metadata. The fingerprint goes into an extended attribute of the file."""

    def attach_fingerprint(self, temporary_path: Path, fingerprint: str) -> None:
        """On Linux, store `fingerprint` with the file's size and mtime in an extended attribute. Ignore a failure."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # not every file system has extended attributes
                os.setxattr(temporary_path, FINGERPRINT_XATTR, _format_extended_attribute(temporary_path, fingerprint))

    def matches_fingerprint(self, fingerprint: str, context: ExecutionContext) -> bool | None:
        """Return whether the output's extended attribute has `fingerprint` and the file's current size and mtime.

        Return None if the platform or the file system has no extended attributes.
        """
        if sys.platform != "linux":
            return None
        path = self.target.path
        try:
            return os.getxattr(path, FINGERPRINT_XATTR) == _format_extended_attribute(path, fingerprint)
        except OSError as error:
            return None if error.errno == errno.ENOTSUP else False


def _format_extended_attribute(path: Path, fingerprint: str) -> bytes:
    """Return `fingerprint` with the size and mtime of `path`, since the attribute survives an in-place overwrite."""
    status = path.stat()
    return f"{fingerprint} {status.st_size} {status.st_mtime_ns}".encode()
