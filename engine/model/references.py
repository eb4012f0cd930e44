"""Parses and rewrites the CF attributes by which one variable names others, such as `bounds` and `coordinates`."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from slabcut.engine.model.attributes import AttributeLookup, extract_strings

BOUNDS_ATTRIBUTES = ("bounds", "climatology")
DESCRIBING_ATTRIBUTES = ("coordinates", *BOUNDS_ATTRIBUTES, "grid_mapping", "formula_terms", "cell_measures")
"""The attributes that name the variables which locate a variable's values."""
REFERENCE_ATTRIBUTES = (*DESCRIBING_ATTRIBUTES, "ancillary_variables")

_TOKEN_PATTERN = re.compile(r"([^\s:,]+)\s*(:?)")


def _iter_tokens(attributes: AttributeLookup, key: str) -> Iterator[tuple[str, bool, bool]]:
    """Yield each word of the attribute `key`, whether a colon follows it, and whether it names a variable.

    A word before a colon is the name of a term, except in the extended form of `grid_mapping`.
    """
    for word, colon in _TOKEN_PATTERN.findall(" ".join(extract_strings(attributes.get(key)))):
        yield word, bool(colon), not colon or key == "grid_mapping"


def list_references(attributes: AttributeLookup, keys: Iterable[str] = REFERENCE_ATTRIBUTES) -> list[str]:
    """Return the variable names or paths in those of `attributes` that are in `keys`, in order and with repeats."""
    return [word for key in keys for word, _, is_variable in _iter_tokens(attributes, key) if is_variable]


def list_referenced_names(attributes: AttributeLookup, keys: Iterable[str] = REFERENCE_ATTRIBUTES) -> list[str]:
    """Return the last path component of each reference in those of `attributes` that are in `keys`."""
    return [posixpath.basename(reference) for reference in list_references(attributes, keys)]


def rename_references(
    attributes: AttributeLookup, new_names: Mapping[str, str], keys: Iterable[str] = REFERENCE_ATTRIBUTES
) -> dict[str, str]:
    """Return the reference attributes `keys` of `attributes`, with each variable name replaced by `new_names`.

    A list loses the names that are not in `new_names`. An attribute of "term: name" pairs is omitted unless it is
    complete, and so is one that becomes empty.
    """
    renamed = {}
    for key in keys:
        tokens = list(_iter_tokens(attributes, key))
        words = [
            new_word + ":" * has_colon
            for word, has_colon, is_variable in tokens
            if (new_word := new_names.get(posixpath.basename(word)) if is_variable else word)
        ]
        if words and (len(words) == len(tokens) or not any(has_colon for _, has_colon, _ in tokens)):
            renamed[key] = " ".join(words)
    return renamed


def iter_search_paths(reference: str, referrer_path: str) -> Iterator[str]:
    """Yield the absolute paths at which CF looks for `reference`, which the variable at `referrer_path` makes.

    A name without a slash is searched in the referrer's group, and then in each ancestor.
    """
    group_path = posixpath.dirname(referrer_path)
    yield posixpath.normpath(posixpath.join(group_path, reference))
    while "/" not in reference and group_path.strip("/"):
        group_path = posixpath.dirname(group_path)
        yield posixpath.join(group_path, reference)
