"""Restricts a whole-file plan to groups, arrays and attributes, for formats that have no links or references."""

import contextlib
from collections.abc import Callable, Iterator

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.base import MismatchError
from slabcut.engine.formatting import escape_text, format_dtype
from slabcut.engine.types import DType
from slabcut.engine.wholefile.plan import FilePlan


def drop_unportable_objects(plan: FilePlan, format_name: str) -> None:
    """Drop the links of `plan` and its attributes that hold references, and embed the objects of linked files.

    `format_name` appears in the reasons.
    """
    for entry in plan.written_entries:
        if entry.node.kind == "link":
            plan.drop(entry.path, f"{format_name} has no links")
            continue
        plan.embed(entry.path)
        for name, value in plan.get_attributes(entry.path).items():
            if value is None:
                plan.drop_attribute(entry.path, name)


def require_types(plan: FilePlan, format_name: str, is_supported: Callable[[DType], bool]) -> None:
    """Raise `SlabcutError`, naming `format_name`, if an array of `plan` has no dataspace or a type that it lacks.

    `is_supported` tests the type of an array in the output.
    """
    for entry in plan.written_entries:
        node = entry.node
        if node.kind != "array" or node.is_dimension_only:
            continue
        if node.shape is None or node.dtype is None:
            description = "a dataset that has no shape or no readable type"
        elif is_supported(dtype := node.dtype.base if entry.is_selection else plan.get_expression(entry.path).dtype):
            continue
        else:
            description = f"the type {format_dtype(dtype)}"
        raise SlabcutError(
            f"{format_name} cannot hold {escape_text(entry.path)}: {description}. Exclude it, or export to .h5."
        )


@contextlib.contextmanager
def name_mismatches(path: str) -> Iterator[None]:
    """Prefix the message of a `MismatchError` from the block with `path`."""
    try:
        yield
    except MismatchError as error:
        error.args = (f"{escape_text(path)}: {error}",)
        raise
