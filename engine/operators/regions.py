"""The recipe step `regions`: named selections that share the other steps. It imports neither NumPy nor h5py."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from slabcut.engine.errors import CancelledError, SlabcutError, UsageError
from slabcut.engine.indexing.text_input import strip_delimiters

REGIONS = "regions"
MAX_REGION_COUNT = 1000
MAX_NAME_LENGTH = 60

_NAME_PUNCTUATION = " _-+.()"
_RESERVED_NAME_PATTERN = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?|.*\.(ome)?", re.IGNORECASE)


def normalize_region_name(text: object) -> str:
    """Return the region name `text` in Unicode NFC, with single inner spaces and no outer ones.

    Raise `UsageError` unless the name is one valid path component on every file system.
    """
    if not isinstance(text, str):
        raise UsageError(f"A region's name must be text; got {repr(text)[:80]}.")
    name = " ".join(unicodedata.normalize("NFC", text).split())
    has_valid_characters = all(
        unicodedata.category(character)[0] in "LMN" or character in _NAME_PUNCTUATION for character in name
    )
    if not (has_valid_characters and name[:1].isalnum() and len(name.encode()) <= 3 * MAX_NAME_LENGTH):
        raise UsageError(
            f"The region name {text[:80]!r} is part of a file name, so it must start with a letter or a digit, and may "
            "also have spaces and _ - + . ( )."
        )
    if len(name) > MAX_NAME_LENGTH:
        raise UsageError(f"The region name {name[:20]!r}... has more than {MAX_NAME_LENGTH} characters.")
    if _RESERVED_NAME_PATTERN.fullmatch(name):
        raise UsageError(f"The region name {name!r} has a special meaning in a file name. Choose another.")
    return name


def normalize_region_names(texts: Iterable[object]) -> list[str]:
    """Return `texts` as region names. Raise `UsageError` if one is invalid, or two are equal but for letter case."""
    names_by_key: dict[str, str] = {}
    for name in map(normalize_region_name, texts):
        key = unicodedata.normalize("NFC", name.upper().casefold())
        if other_name := names_by_key.get(key):
            case_note = f", as {name!r} differs only in letter case" * (other_name != name)
            raise UsageError(f"Two regions have the name {other_name!r}{case_note}. Rename one.")
        if len(names_by_key) == MAX_REGION_COUNT:
            raise UsageError(f"A recipe can have at most {MAX_REGION_COUNT:,} regions.")
        names_by_key[key] = name
    return list(names_by_key.values())


def read_regions(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return the selection text of each region in the `arguments` of a `regions` step, by name.

    Raise `UsageError` if the arguments are malformed or a name is invalid.
    """
    names, selections = arguments.get("names"), arguments.get("selections")
    if not (isinstance(names, list) and isinstance(selections, list) and 0 < len(names) == len(selections)):
        raise UsageError("regions needs the lists `names` and `selections`, of equal length and not empty.")
    regions = dict(zip(normalize_region_names(names), selections, strict=True))
    for name, selection in regions.items():
        if not (isinstance(selection, str) and selection.strip()):
            raise UsageError(f'The region {name!r} needs a selection such as "Y=0:64"; got {repr(selection)[:80]}.')
    return regions


def parse_region_options(texts: Iterable[str]) -> dict[str, list[str]]:
    """Return the arguments of a `regions` step for `texts`, each of which is NAME=SELECTION."""
    pairs = [strip_delimiters(text).partition("=")[::2] for text in texts]
    for name, selection in pairs:
        # Without a name, "Y=0:64" would be the region Y, which selects on the first axis.
        is_axis_name = len(name.strip()) == 1 and name.strip().isupper()
        is_unnamed = "=" not in selection.partition(",")[0] and (
            "=" in selection or (is_axis_name and "," not in selection)
        )
        if not selection.strip() or is_unnamed:
            text = f"{name}={selection}" if selection else name
            raise UsageError(f'A region is NAME=SELECTION, as in "cell=Y=0:64, X=0:64"; got {text[:80]!r}.')
    regions = read_regions({"names": [name for name, _ in pairs], "selections": [text.strip() for _, text in pairs]})
    return {"names": list(regions), "selections": list(regions.values())}


@contextlib.contextmanager
def name_region_in_errors(name: str) -> Iterator[None]:
    """Start the message of a `SlabcutError` in the block with the region's `name`."""
    try:
        yield
    except SlabcutError as error:
        if not isinstance(error, CancelledError) and len(error.args) == 1:
            error.args = (f"Region {name}: {error}",)
        raise


def reject_single_result(_expression: object = None, **_arguments: Any) -> NoReturn:
    """Raise `UsageError`, since a recipe with regions has one result for each region."""
    raise UsageError(
        "The recipe has several regions, and so several results. Export them with {region} in the output's name, or "
        "take one from `split_regions()`."
    )
