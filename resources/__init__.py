"""Icons, the style sheet template, the theme colors and the location of the manual."""

from pathlib import Path

RESOURCE_DIRECTORY = Path(__file__).parent
MANUAL_DIRECTORY = RESOURCE_DIRECTORY.resolve().parent / "docs"

THEMES = {
    "light": {
        "window": "#f1f2f5",
        "base": "#ffffff",
        "button": "#fbfbfc",
        "canvas": "#dcdfe5",
        "line": "#c8ccd4",
        "text": "#1c2027",
        "muted": "#646b78",
        "accent": "#2563d9",
        "error": "#c0271d",
        "error_background": "#fbe4e1",
        "notice_background": "#dfeafd",
    },
    "dark": {
        "window": "#25282e",
        "base": "#1b1d22",
        "button": "#32363e",
        "canvas": "#31353d",
        "line": "#434853",
        "text": "#e4e6ea",
        "muted": "#99a0ad",
        "accent": "#3f7ff0",
        "error": "#ff8a80",
        "error_background": "#4a2524",
        "notice_background": "#22385c",
    },
}
REGION_COLOR = "#ffc233"
_NAMED_REGION_COLORS = ("#f0a000", "#19b5e8", "#f0559b", "#3dbb52", "#a678f5", "#f2643a", "#14b8a0", "#a3ab1c")
MUTED_COLOR = "#7b8391"  # legible in both themes


def get_region_color(color_index: int) -> str:
    """Return the color `color_index` of named regions, which is legible on images and in both themes."""
    return _NAMED_REGION_COLORS[color_index % len(_NAMED_REGION_COLORS)]
