"""The levels, colors and other settings that map the values of one dataset to the screen."""

from dataclasses import dataclass, field

from slabcut.engine.preview.values import ValueTransform


@dataclass
class ContrastState:
    """The settings of one dataset, which are kept while other datasets are displayed."""

    colormap: str = "grey"
    log_scale: bool = False
    complex_part: str = ValueTransform().complex_part
    levels: dict[int, tuple[float, float]] = field(default_factory=dict)
    """The (low, high) levels by channel index. The channels of an RGB image share one entry."""
    manual_keys: set[int] = field(default_factory=set)
    """The keys of the `levels` that the user set."""
    noise_keys: set[int] = field(default_factory=set)
    """The keys of the `levels` that come from an image of pure noise. The first image with structure replaces them."""
    result_levels: dict[object, dict[int, tuple[float, float]]] = field(default_factory=dict)
    """The levels that the user set for results on another scale: by the key of their reductions, then by channel."""
    has_gaps: bool | None = None
    """Whether -1 and -2 mark detector gaps, or None until an image has settled that."""
    downsampling: str = ""
    """The method that the user chose, or "" for `automatic_downsampling`."""
    automatic_downsampling: str = ""
    """The method that suits the data, or "" until an image has settled that."""
    channel_colors: dict[int, str] = field(default_factory=dict)
    """The colors that the user chose, as "#rrggbb" by channel index."""
    hidden_channels: set[int] = field(default_factory=set)

    def discard_measurements(self) -> None:
        """Forget what was derived from the values, which may have changed, and keep what the user chose."""
        self.levels = {key: levels for key, levels in self.levels.items() if key in self.manual_keys}
        self.noise_keys, self.has_gaps, self.automatic_downsampling = set(), None, ""
