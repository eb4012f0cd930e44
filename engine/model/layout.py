"""Layouts: one letter for each axis, outermost first."""

from __future__ import annotations

from collections.abc import Iterable

from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.types import MAX_RANK

UNKNOWN_LETTER = "?"
AXIS_DESCRIPTIONS = {
    "N": "sample",
    "F": "frame",
    "T": "time",
    "D": "depth",
    "Z": "depth",
    "H": "height",
    "Y": "height",
    "W": "width",
    "X": "width",
    "C": "channel",
}
_ROLE_TRANSLATION = str.maketrans("TZYX", "FDHW")


class Layout(str):
    """A string with one letter for each axis, outermost first. The empty layout means unlabeled axes.

    N is the sample axis, F frames, D depth, H height, W width, C channels and ? unknown. T, Z, Y and X have the roles
    of F, D, H and W.

    Parameters
    ----------
    letters : str
        The axis letters, such as "FHWC".

    Raises
    ------
    UsageError
        If `letters` is not a string, or has more letters than an array can have axes.
    """

    __slots__ = ()

    def __new__(cls, letters: str = "") -> Layout:
        """Create a layout of `letters`. Raise `UsageError` unless it is a string of at most `MAX_RANK` characters."""
        if not isinstance(letters, str):
            raise UsageError(f"`layout` must be a string with one letter per axis, such as 'FHWC'; got {letters!r}.")
        if len(letters) > MAX_RANK:
            raise UsageError(f"A layout can have at most {MAX_RANK} axes; got {len(letters)}.")
        return super().__new__(cls, letters)

    def contains(self, letter: str) -> bool:
        """Test whether the layout has a letter.

        Parameters
        ----------
        letter : str
            The exact letter. Another letter with the same role does not match.

        Returns
        -------
        bool
        """
        return letter in self

    def skip(self, letter: str) -> Layout:
        """Remove the first occurrence of a letter.

        Parameters
        ----------
        letter : str
            The letter to remove.

        Returns
        -------
        Layout
            The remaining letters, which are all of them if `letter` is absent.
        """
        return Layout(self.replace(letter, "", 1))

    def erase(self, position: int) -> Layout:
        """Remove the letter at an index.

        Parameters
        ----------
        position : int
            The index of the letter, from 0.

        Returns
        -------
        Layout

        Raises
        ------
        SlabcutError
            If `position` is outside the layout.
        """
        return self.sub(0, position) + self.sub(position + 1)

    def sub(self, start: int, n: int | None = None) -> Layout:
        """Return consecutive letters.

        Parameters
        ----------
        start : int
            The index of the first letter.
        n : int, optional
            The number of letters. The default is all letters from `start`.

        Returns
        -------
        Layout

        Raises
        ------
        SlabcutError
            If the range is outside the layout.
        """
        stop = len(self) if n is None else start + n
        if not 0 <= start <= stop <= len(self):
            raise SlabcutError(f"The index range {start}:{stop} is outside the layout {self!r}.")
        return Layout(self[start:stop])

    def first(self, n: int) -> Layout:
        """Return the leading letters.

        Parameters
        ----------
        n : int
            The number of letters.

        Returns
        -------
        Layout

        Raises
        ------
        SlabcutError
            If `n` is negative or exceeds the length of the layout.
        """
        return self.sub(0, n)

    def last(self, n: int) -> Layout:
        """Return the trailing letters.

        Parameters
        ----------
        n : int
            The number of letters.

        Returns
        -------
        Layout

        Raises
        ------
        SlabcutError
            If `n` is negative or exceeds the length of the layout.
        """
        return self.sub(len(self) - n, n)

    def __add__(self, other: str) -> Layout:
        """Return the letters of this layout followed by those of `other`, as a `Layout`."""
        return Layout(str(self) + str(other))

    def resize(self, n: int, fill: str = UNKNOWN_LETTER) -> Layout:
        """Truncate or pad the layout at its end.

        Parameters
        ----------
        n : int
            The new length.
        fill : str
            The letter of the appended axes.

        Returns
        -------
        Layout

        Raises
        ------
        UsageError
            If `n` is negative or `fill` is not one character.
        """
        if n < 0 or len(fill) != 1:
            raise UsageError(f"`n` must be at least 0 and `fill` must be one letter; got n={n} and fill={fill!r}.")
        return Layout(self[:n].ljust(n, fill))

    def take(self, indices: Iterable[int]) -> Layout:
        """Return the letters at `indices`. An empty layout stays empty."""
        return Layout("".join(self[index] for index in indices) if self else "")

    def is_permutation_of(self, other: str) -> bool:
        """Test whether another layout has the same letters, in any order.

        Parameters
        ----------
        other : str
            The layout to compare with.

        Returns
        -------
        bool
        """
        return sorted(self) == sorted(other)

    def dim_indices(self, names: str) -> tuple[int, ...]:
        """Find axes by their letters.

        Parameters
        ----------
        names : str
            The letters to find. A letter that is absent matches one with the same role.

        Returns
        -------
        tuple of int
            The index of the first match for each letter.

        Raises
        ------
        SlabcutError
            If the layout is empty or a letter has no match.
        """
        return tuple(self._find_axis_index(name) for name in names)

    def _find_axis_index(self, name: str) -> int:
        """Return the index of the first axis with the letter `name`, or else with the role of `name`.

        Raise `SlabcutError` if there is none.
        """
        if not self:
            raise SlabcutError(f"The axes have no labels to match {name!r}. Set a layout, or use axis indices.")
        axis_index = self.find(name)
        if axis_index < 0:
            axis_index = self.roles.find(Layout(name).roles)
        if axis_index < 0 or len(name) != 1:
            raise SlabcutError(f"There is no axis {name!r} in the layout {self!r}.")
        return axis_index

    def mapping(self, target: str) -> tuple[int, ...]:
        """Compute the transpose order that turns this layout into another.

        Parameters
        ----------
        target : str
            A permutation of this layout. Repeated letters are paired from left to right.

        Returns
        -------
        tuple of int
            The order `m` with `self[m[i]] == target[i]`, or the identity if either layout is empty.

        Raises
        ------
        SlabcutError
            If `target` is not a permutation of this layout.
        """
        if not self or not target:
            return tuple(range(max(len(self), len(target))))
        if not self.is_permutation_of(target):
            raise SlabcutError(f"{target!r} is not a permutation of the layout {self!r}.")
        unused_indices = list(range(len(self)))
        order = []
        for letter in target:
            order.append(next(index for index in unused_indices if self[index] == letter))
            unused_indices.remove(order[-1])
        return tuple(order)

    @property
    def roles(self) -> str:
        """The letters in upper case, with T, Z, Y and X replaced by their roles F, D, H and W."""
        return "".join(letter.upper() if letter.isascii() else letter for letter in self).translate(_ROLE_TRANSLATION)

    @property
    def sample_layout(self) -> Layout:
        """The layout without its leading N. Raises `SlabcutError` if a nonempty layout does not start with N."""
        if self and not self.has_sample_dim:
            raise SlabcutError(f"The layout {self!r} does not start with the sample axis N.")
        return Layout(self[1:])

    @property
    def has_sample_dim(self) -> bool:
        """True if the first axis is N."""
        return self.roles.startswith("N")

    @property
    def spatial_dims(self) -> int:
        """The number of axes with the role D, H or W."""
        return sum(role in "DHW" for role in self.roles)

    @property
    def is_2d(self) -> bool:
        """True if there are exactly two spatial axes."""
        return self.spatial_dims == 2

    @property
    def is_3d(self) -> bool:
        """True if there are exactly three spatial axes."""
        return self.spatial_dims == 3

    @property
    def is_image(self) -> bool:
        """True if there are at least two spatial axes."""
        return self.spatial_dims >= 2

    @property
    def channel_index(self) -> int:
        """The index of the first C, or -1."""
        return self.roles.find("C")

    @property
    def frame_index(self) -> int:
        """The index of the first axis with the role F, or -1."""
        return self.roles.find("F")

    @property
    def has_channel(self) -> bool:
        """True if any axis is C."""
        return self.channel_index >= 0

    @property
    def has_sequence(self) -> bool:
        """True if any axis has the role F."""
        return self.frame_index >= 0

    @property
    def channel_last(self) -> bool:
        """True if the last axis is C."""
        return self.roles.endswith("C")

    @property
    def channel_first(self) -> bool:
        """True if the roles start with C or NC."""
        return self.roles.startswith(("C", "NC"))

    @property
    def video_channel_first(self) -> bool:
        """True if C directly follows the first F, or is the first axis of a layout without F."""
        return self.roles.startswith("C", self.frame_index + 1)

    @property
    def is_sequence(self) -> bool:
        """True if the roles start with F or NF."""
        return self.roles.startswith(("F", "NF"))

    @property
    def is_video(self) -> bool:
        """True if both `is_image` and `is_sequence` are."""
        return self.is_image and self.is_sequence

    @property
    def is_still_image(self) -> bool:
        """True if `is_image` is True and `is_sequence` is not."""
        return self.is_image and not self.is_sequence

    @property
    def frame_layout(self) -> Layout:
        """The layout without its first axis with the role F, if it has one."""
        return self.erase(self.frame_index) if self.has_sequence else self

    @property
    def sequence_layout(self) -> Layout:
        """The layout with an F inserted at the start, or after a leading N, unless an axis has that role already."""
        if self.has_sequence:
            return self
        insert_index = int(self.has_sample_dim)
        return self.first(insert_index) + "F" + self.sub(insert_index)
