"""One row of a whole-file plan."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from slabcut.engine.sources.tree import TreeNode
from slabcut.engine.types import Shape
from slabcut.engine.wholefile.steps import ArrayStep

Action: TypeAlias = Literal["cut", "copy", "update", "drop"]

PROPOSED = "proposed"
EXCLUDED, NOT_INCLUDED = "excluded", "not included"


@dataclass(eq=False)
class PlanEntry:
    """What an export does with `node`. The action "update" writes values that a convention has computed."""

    node: TreeNode
    action: Action = "copy"
    shape: Shape | None = None
    """The shape in the output. That in the source is `node.shape`."""
    link: str = ""
    """For each axis, the main array's axis that it shares, or "?", as in "F?" or "0,?". Empty if it shares none."""
    link_origin: str = ""
    """How the link was found: "main", "declared", a convention's name, "user", "auto" or "proposed"."""
    proposed_links: tuple[str, ...] = ()
    """The links that equal lengths suggest, if `link_origin` is "proposed". There are several if that is ambiguous."""
    known_link: str = ""
    """The link without the proposed axes, if `link_origin` is "proposed"."""
    method: str = ""
    """The methods of the reductions, for display."""
    reason: str = ""
    """Why the object is dropped or updated, or anything else that the user should know about it."""
    steps: tuple[ArrayStep, ...] = ()
    kept_axes: tuple[int, ...] = ()
    """The source axes that the output has. An integer index and `reduce` remove an axis."""
    dimensions: tuple[str, ...] = ()
    """The declared dimension of each of `kept_axes`, or "". Empty if the array declares none."""
    attribute_updates: dict[str, Any] = field(default_factory=dict)
    """The attributes to set. The value None deletes one."""
    is_external: bool = False
    """True if the object is in another file and shares no dimension with the main array, so a link can stay a link."""
    is_selection: bool = True
    """True if the output's values are the stored ones after `steps`, all of which are "select"."""

    @property
    def path(self) -> str:
        """The path in the source and in the output."""
        return self.node.path

    @property
    def nbytes(self) -> int:
        """The decoded size of the output in the source's type, or 0 if the entry is not an array."""
        return 0 if self.shape is None or self.node.dtype is None else math.prod(self.shape) * self.node.dtype.itemsize
