"""Strided views of device memory, indexed like NumPy arrays so that read plans and padding work on them unchanged."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from slabcut.engine.types import Array, DType, Shape


def compute_c_strides(shape: Shape, itemsize: int) -> Shape:
    """Return the strides in bytes of a C-contiguous array of `shape` with elements of `itemsize` bytes."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class DeviceArray:
    """A view of device memory whose first element is at `address`. It does not own that memory."""

    address: int
    shape: Shape
    strides: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def element_strides(self) -> Shape:
        """The strides in elements instead of bytes."""
        return tuple(stride // self.itemsize for stride in self.strides)

    def cast_to_ndarray(self) -> Array:
        """Return this object typed as a NumPy array, for code that only takes views of it."""
        return cast(Array, self)

    def __getitem__(self, key: tuple[Any, ...]) -> Self:
        """Return the view that the NumPy basic index `key` selects. No device memory is read."""
        # With an ellipsis NumPy always gives a view, and never reads an element.
        return self._create_view(lambda array: array[key if ... in key else (*key, ...)])

    def transpose(self, axes: Sequence[int]) -> Self:
        """Return a view with its axes in the order `axes`."""
        return self._create_view(lambda array: array.transpose(axes))

    def reshape(self, shape: Shape) -> Self:
        """Return a view of `shape`. Raise ValueError if that would need a copy."""
        return self._create_view(lambda array: array.reshape(shape, copy=False))

    def _create_view(self, transform: Callable[[Array], Array]) -> Self:
        """Apply the NumPy view operation `transform`, by running it on a dummy array with this shape and strides."""
        template = as_strided(np.empty(1, np.uint8), self.shape, self.strides, writeable=False)
        view = transform(template)
        offset_bytes = view.__array_interface__["data"][0] - template.__array_interface__["data"][0]
        return replace(self, address=self.address + offset_bytes, shape=view.shape, strides=view.strides)
