"""The rows of the export dialog for a pyramid, shards and the version of OME-Zarr."""

from PySide6.QtCore import QObject, Signal
from PySide6.QtWidgets import QFormLayout, QLineEdit, QWidget

from slabcut.engine.formats.output_spec import OME_ZARR, OutputFormat
from slabcut.widgets.controls import ValueComboBox, create_row

_MAX_LISTED_LEVEL_COUNT = 10


class PyramidControls(QObject):
    """Adds its rows to a form, and shows those that apply. It emits `changed` when one of them is edited."""

    changed = Signal()

    def __init__(self, parent: QWidget) -> None:
        """Create the controls, owned by `parent`."""
        super().__init__(parent)
        level_counts = {f"{count} levels": str(count) for count in range(2, _MAX_LISTED_LEVEL_COUNT + 1)}
        self.levels = ValueComboBox(
            "Each level halves Y and X, so that viewers can zoom out quickly",
            {"none": None, "until a plane fits in 512 x 512": "auto", **level_counts},
        )
        self.method = ValueComboBox(
            "How 2 x 2 pixels become one. Labels are recognized by their dataset's name.",
            {"by mean, or mode for labels": None, "by mean": "mean", "by mode": "mode"},
        )
        self.version = ValueComboBox(
            "Choose 0.4 for readers that lack Zarr 3", {"0.5 (Zarr 3)": None, "0.4 (Zarr 2, without shards)": "0.4"}
        )
        self.shards = QLineEdit(placeholderText="none; or auto, or a multiple of the chunks")
        self.shards.setToolTip("A shard is one file that holds many chunks")
        self.tab_order: list[QWidget] = [self.shards, self.levels, self.method, self.version]
        self._pyramid_row = create_row(self.levels, self.method)
        for combo_box in (self.levels, self.method, self.version):
            combo_box.value_selected.connect(self._on_edited)
        self.shards.textChanged.connect(self._on_edited)
        self._on_edited()

    def add_rows(self, form_layout: QFormLayout, previous_field: QWidget) -> None:
        """Insert the rows into `form_layout`, after that of `previous_field`."""
        self._form_layout, row_index = form_layout, form_layout.indexOf(previous_field)
        row_index = form_layout.getItemPosition(row_index)[0] + 1  # type: ignore[index]
        form_layout.insertRow(row_index, "Shards", self.shards)
        form_layout.insertRow(row_index + 1, "Pyramid", self._pyramid_row)
        form_layout.insertRow(row_index + 2, "Version", self.version)

    def show_format(self, format: OutputFormat) -> None:
        """Show only the rows that apply to `format`."""
        self._form_layout.setRowVisible(self.shards, format.is_directory_store)
        self._form_layout.setRowVisible(self._pyramid_row, format.supports_pyramid)
        self._form_layout.setRowVisible(self.version, format is OME_ZARR)

    def get_options(self, format: OutputFormat) -> tuple[tuple[str, str], ...]:
        """Return the keyword of `View.export` and the unparsed value of each control that is set for `format`."""
        pyramid = self.levels.value if format.supports_pyramid else None
        version = self.version.value if format is OME_ZARR else None
        shards = format.is_directory_store and self.shards.text().strip()
        options = {"pyramid": pyramid, "pyramid_method": pyramid and self.method.value}
        options |= {"shards": shards, "ome_version": version}
        return tuple((name, str(value)) for name, value in options.items() if value)

    def _on_edited(self) -> None:
        """Disable the method unless there is a pyramid, and emit `changed`."""
        self.method.setEnabled(self.levels.value is not None)
        self.changed.emit()
