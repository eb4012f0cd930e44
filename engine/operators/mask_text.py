"""The text that names a mask in a recipe: a dataset path, "FILE::/path", or the mask's own bits."""

import base64
import binascii
import math
import re
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from slabcut.engine.errors import UsageError
from slabcut.engine.formatting import format_shape
from slabcut.engine.types import MAX_RANK, MAX_RECIPE_BYTES, Array, Shape

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_EMBEDDED_SIZE = 2**27
_EMBEDDED_PATTERN = re.compile(rf"bits:([0-9]{{1,10}}(?:x[0-9]{{1,10}}){{0,{MAX_RANK - 1}}}):([A-Za-z0-9+/=]*)")


def encode_mask(values: "ArrayLike") -> str:
    """Return "bits:SHAPE:DATA", where DATA is the Base64 of the deflated bits that say which of `values` are not zero.

    Raise UsageError unless `values` is an array of numbers that fits in a recipe.
    """
    try:
        shape: Any = np.shape(values)
    except ValueError:
        shape = ()
    _validate_size(shape)
    if not shape or (array := np.asarray(values)).dtype.kind not in "biuf":
        raise UsageError(f"A mask must be a path, a View or an array of numbers; got {repr(values)[:80]}.")
    data = base64.b64encode(zlib.compress(np.packbits(array.astype(bool, copy=False)).tobytes())).decode()
    if len(data) > MAX_RECIPE_BYTES // 2:
        raise UsageError('The mask is too large for a recipe. Save it, and pass "FILE::/path".')
    return f"bits:{'x'.join(map(str, shape))}:{data}"


def decode_mask(text: str) -> Array | None:
    """Return the Boolean array that `encode_mask` turned into `text`, or None if `text` is a path.

    Raise UsageError if it is damaged or too large.
    """
    if not (match := _EMBEDDED_PATTERN.fullmatch(text)):
        return None
    shape = tuple(map(int, match[1].split("x")))
    _validate_size(shape)
    byte_count = -(-math.prod(shape) // 8)
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(match[2]), byte_count + 1)
    except (binascii.Error, zlib.error):
        data = None
    if data is None or len(data) != byte_count:
        raise UsageError(f"The mask in the recipe is damaged: it does not have {format_shape(shape)} bits.")
    return np.unpackbits(np.frombuffer(data, np.uint8), count=math.prod(shape)).view(bool).reshape(shape)


def _validate_size(shape: Shape) -> None:
    """Raise UsageError if a mask of `shape` is too large to be part of a recipe."""
    if math.prod(max(1, extent) for extent in shape) > MAX_EMBEDDED_SIZE:
        raise UsageError(
            f"A mask that is given by its values has at most {MAX_EMBEDDED_SIZE:,} elements; got "
            f'{format_shape(shape)}. Pass a larger one as "FILE::/path".'
        )
