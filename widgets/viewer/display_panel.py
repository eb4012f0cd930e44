"""The side panel with the display settings and the statistics of the region."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QFormLayout, QFrame, QScrollArea, QWidget

from slabcut.engine.formatting import format_count, format_value
from slabcut.engine.preview.downsampling import METHODS
from slabcut.engine.preview.values import COMPLEX_PARTS, SummaryStatistics
from slabcut.widgets.controls import (
    STRETCH,
    ElidedLabel,
    TextField,
    ValueComboBox,
    create_button,
    create_column,
    create_label,
    create_row,
)
from slabcut.widgets.cut_editor.region_list import RegionList
from slabcut.widgets.viewer.channel_list import ChannelList
from slabcut.widgets.viewer.histogram import Histogram
from slabcut.widgets.viewer.link_panel import LinkPanel
from slabcut.widgets.viewer.rendering import COLORMAPS


def _create_form(*rows: tuple[str, QWidget]) -> QFormLayout:
    """Create a compact form layout from `rows` of label text and widget."""
    form = QFormLayout()
    form.setContentsMargins(0, 0, 0, 0)
    form.setVerticalSpacing(4)
    form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for name, widget in rows:
        form.addRow(create_label(name, "muted"), widget)
    return form


class DisplayPanel(QScrollArea):
    """The controls for levels, colormap, channels and pixel shape, and the labels for the region's statistics."""

    def __init__(self) -> None:
        """Create the histogram, the level fields, the display selectors and the region's statistics labels."""
        super().__init__(widgetResizable=True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.title = create_label("Levels", "heading")
        self.levels_target = ValueComboBox(
            "The pane whose levels are edited. The reduced result is on another scale than the source.",
            {"of the source": False, "of the result": True},
        )
        self.levels_target.hide()
        self.channel_list = ChannelList()
        self.link_panel = LinkPanel()
        self.region_list = RegionList()
        self.histogram = Histogram()
        self.low_field = TextField("The lower display level")
        self.high_field = TextField("The upper display level")
        self.auto_button = create_button("Auto", tooltip="Fit the levels to this frame (A)")
        self.auto_button.setStyleSheet("padding: 2px 8px")
        self.log_checkbox = QCheckBox("log")
        self.log_checkbox.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.log_checkbox.setToolTip("Logarithmic scale (L)")
        self.colormap = ValueComboBox("Colormap", {name: name for name in COLORMAPS})
        self.plot_mode = ValueComboBox("How frames by a few values are displayed", {"image": False, "curves": True})
        self.channel_mode = ValueComboBox("How the channel axis is displayed")
        self.complex_part = ValueComboBox(
            "The displayed part of complex values", {name: name for name in COMPLEX_PARTS}
        )
        self.downsampling = ValueComboBox(
            "How pixels are combined when zoomed out. max keeps small bright features, mean reduces noise,\n"
            "and nearest displays single pixels, as labels need.",
            {name: name for name in METHODS},
        )
        self.pixel_mode = ValueComboBox("The aspect ratio of a pixel")
        self.row_direction = ValueComboBox(
            "The direction of the row axis. A map opens with north at the top.", {"downwards": False, "upwards": True}
        )
        self.region_lock = ValueComboBox(
            "The property that is preserved when the region is dragged",
            {"nothing": "", "size": "size", "aspect": "aspect"},
        )
        self.statistics = {name: ElidedLabel("", Qt.TextElideMode.ElideMiddle) for name in ("min", "max", "mean")}

        self._region_title = create_label(role="heading")
        self.coverage = create_label(role="muted", wrap=True)
        self.excluded_label = create_label(role="muted", wrap=True)
        self.measure_button = create_button("Measure", tooltip="The region is large, so it is read only on request")
        self.measure_button.hide()

        self._style_form = _create_form(
            ("Show as", self.plot_mode),
            ("Colormap", self.colormap),
            ("Channels", self.channel_mode),
            ("Part", self.complex_part),
            ("Zoom out", self.downsampling),
            ("Pixels", self.pixel_mode),
            ("Rows", self.row_direction),
        )
        self._levels_group, body = QWidget(), QWidget()
        self._levels_group.setLayout(
            create_column(
                create_row(self.title, STRETCH, self.log_checkbox, self.auto_button),
                self.levels_target,
                self.histogram,
                create_row(self.low_field, self.high_field),
                self.channel_list,
            )
        )
        self._region_form = _create_form(
            *((name.title(), label) for name, label in self.statistics.items()), ("Lock", self.region_lock)
        )
        self._region_form.insertRow(len(self.statistics), self.excluded_label)
        self._region_form.setRowVisible(self.excluded_label, False)
        body.setLayout(
            create_column(
                self.region_list,
                self._levels_group,
                self._style_form,
                self.link_panel,
                self._region_title,
                self.coverage,
                self._region_form,
                self.measure_button,
                STRETCH,
            )
        )
        self.setWidget(body)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setMinimumWidth(self.fontMetrics().horizontalAdvance("0" * 24))

    def set_row_visible(self, combo_box: ValueComboBox, visible: bool) -> None:
        """Show or hide `combo_box` and its label in the display settings."""
        self._style_form.setRowVisible(combo_box, visible)

    def set_image_controls_visible(self, visible: bool) -> None:
        """Show or hide the controls that apply only to images. The colormap row is only ever hidden here."""
        self._levels_group.setVisible(visible)
        self._region_title.setText("Region, in this frame" if visible else "Region")
        for combo_box in (self.downsampling, self.pixel_mode, self.row_direction):
            self.set_row_visible(combo_box, visible)
        self._region_form.setRowVisible(self.region_lock, visible)
        if not visible:
            self.set_row_visible(self.colormap, False)

    def show_coverage(self, text: str) -> None:
        """Display `text`, which names the indices and the unit of the statistics."""
        self.coverage.setText(text)
        self.coverage.setVisible(bool(text))

    def show_summary(self, summary: SummaryStatistics | None, placeholder: str = "") -> None:
        """Display the statistics in `summary`, or the text `placeholder` for each if `summary` is None."""
        texts = (placeholder,) * 3 if summary is None else format_statistics(summary)
        for label, text in zip(self.statistics.values(), texts, strict=True):
            label.setText(text)
        excluded_count = summary.invalid_count if summary else 0
        self.excluded_label.setText(
            f"Without {format_count(excluded_count, 'value')}: NaN, infinite, no-data, gap or masked"
            if excluded_count
            else ""
        )
        if summary and bool(excluded_count) == self.excluded_label.isHidden():  # Lock stays still while reading
            self._region_form.setRowVisible(self.excluded_label, bool(excluded_count))


def format_statistics(summary: SummaryStatistics) -> tuple[str, str, str]:
    """Return the minimum, maximum and mean of `summary` as text."""
    if not summary.valid_count:
        return ("no data",) * 3
    return format_value(summary.minimum), format_value(summary.maximum), summary.mean_text
