"""The datasets that are displayed with the main one, and the user's choices among them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from slabcut.app.gui.models.document import NodeLocation
from slabcut.engine import View
from slabcut.engine.model.links import AxisMap, LinkKind
from slabcut.widgets.viewer.label_rendering import DEFAULT_LABEL_OPACITY

MAX_NAME_LENGTH = 32


class Link(NamedTuple):
    """A dataset, and the way in which it is displayed with the main one."""

    location: NodeLocation
    kind: LinkKind


class OpenLink(NamedTuple):
    """A linked dataset that is open. `name` is its escaped title, and `view` has any image rows decoded."""

    link: Link
    name: str
    view: View
    axes: AxisMap


@dataclass
class LinkSettings:
    """What can be linked to one main dataset, and what is."""

    candidates: dict[Link, AxisMap | None] = field(default_factory=dict)
    """The axes that the file's conventions give each link, or None if they are matched by length."""
    selected: list[Link] = field(default_factory=list)
    has_defaults: bool = False
    """True once the defaults have been selected, so that a later search does not undo the user's choices."""
    label_opacity: float = DEFAULT_LABEL_OPACITY
    last_labels: Link | None = None
    """The labels that were selected most recently, which a shortcut brings back."""
