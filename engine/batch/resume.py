"""Decides whether an existing output is provably the one that an export would write, so that it can be skipped.

The output must have the export's fingerprint and be complete. It is renamed into place only when complete, but a power
failure or an interrupted copy can truncate it later.
"""

import os

from slabcut.engine.errors import CancelledError
from slabcut.engine.execution import reader
from slabcut.engine.export import PassRunner
from slabcut.engine.expression import ArrayExpression
from slabcut.engine.formats.base import ExportOptions
from slabcut.engine.formats.fingerprint import compute_fingerprint, create_source_snapshot
from slabcut.engine.formats.output_spec import OutputSpec
from slabcut.engine.formats.registry import create_writer
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.context import ExecutionContext


def is_output_complete(
    expression: ArrayExpression, recipe: Recipe, target: OutputSpec, options: ExportOptions, context: ExecutionContext
) -> bool:
    """Return whether `target` exists, is complete, and is what `export_expression` would write.

    This compares fingerprints, or all values if the output cannot store one. Raise `SlabcutError` if `expression`
    cannot be exported or its source changes.
    """
    writer = create_writer(expression, target, options)
    if not os.path.exists(writer.target.path):
        return False
    reader.validate_data_available(expression)
    snapshot = create_source_snapshot(expression)
    fingerprint = compute_fingerprint(snapshot, expression, recipe, target, options)
    try:
        is_match = bool(fingerprint) and writer.matches_fingerprint(fingerprint, context)
        if is_match is None:  # the output cannot store a fingerprint, so its values are compared
            PassRunner(writer, context).verify_output(writer.target.path)
            is_match = True
    except CancelledError:
        raise
    except Exception:  # each library raises its own exception types for a damaged file
        return False
    snapshot.check_unchanged()
    return is_match
