"""The dialog that collects the arguments of `inflate` for a byte dataset, and previews the first frame."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QDialog, QFormLayout, QLineEdit, QWidget

from slabcut.engine.formatting import escape_text
from slabcut.engine.indexing.text_input import parse_layout, parse_shape
from slabcut.engine.operators.recipe import Step
from slabcut.widgets.controls import (
    DTYPE_NAMES,
    STRETCH,
    ValueComboBox,
    create_button,
    create_column,
    create_label,
    create_row,
    set_style_property,
)
from slabcut.widgets.viewer.image_canvas import ImageCanvas


class InflateDialog(QDialog):
    """The form for an `inflate` step. It emits `changed` when a field is edited.

    `index_datasets` names the candidates for the offsets and sizes datasets, and `algorithms` the codecs.
    """

    changed = Signal()

    def __init__(self, parent: QWidget, index_datasets: list[str], algorithms: list[str]) -> None:
        """Create the form and its preview canvas.

        `algorithms` names the codecs to offer. `index_datasets` names the candidates for the offsets and sizes, of
        which likely ones are preselected by name.
        """
        super().__init__(parent)
        self.setWindowTitle("Inflate as sequence")
        options = {"none": None} | {escape_text(name) + " " * (name == "none"): name for name in index_datasets}
        self.offsets = ValueComboBox("The dataset with the byte offset of each frame", options)
        self.sizes = ValueComboBox("The dataset with the compressed size of each frame", options)
        for combo_box, keywords in ((self.offsets, ("offset", "start")), (self.sizes, ("size", "len"))):
            matches = (name for name in index_datasets if any(keyword in name.lower() for keyword in keywords))
            combo_box.show_value(next(matches, None))
        self.algorithm = ValueComboBox("How each frame is compressed", {name: name for name in algorithms})
        self.shape = QLineEdit(placeholderText="such as 720, 1280")
        self.dtype = ValueComboBox("The type of the values", {name: name for name in DTYPE_NAMES})
        self.layout_edit = QLineEdit(placeholderText="optional, such as HW")
        self.canvas = ImageCanvas()
        self.canvas.setMinimumSize(400, 280)
        self.status_label = create_label(wrap=True)
        self.status_label.setMinimumHeight(2 * self.fontMetrics().lineSpacing())
        self.confirm_button, cancel_button = create_button("Inflate", "primary"), create_button("Cancel")
        self.confirm_button.setDefault(True)

        form = QFormLayout()
        fields = {"Offsets": self.offsets, "Sizes": self.sizes, "Algorithm": self.algorithm, "Frame shape": self.shape}
        for name, field in (fields | {"Type": self.dtype, "Frame layout": self.layout_edit}).items():
            form.addRow(name, field)
        signals = [combo_box.value_selected for combo_box in (self.offsets, self.sizes, self.algorithm, self.dtype)]
        for signal in (*signals, self.shape.textChanged, self.layout_edit.textChanged):
            signal.connect(lambda: self.changed.emit())
        top_layout = create_row(form, self.canvas, spacing=14)
        top_layout.setStretchFactor(self.canvas, 1)
        button_row = create_row(STRETCH, cancel_button, self.confirm_button)
        self.setLayout(create_column(top_layout, self.status_label, button_row, margin=14, spacing=10))
        cancel_button.clicked.connect(self.reject)
        self.shape.setMinimumWidth(self.fontMetrics().horizontalAdvance("0" * 20))
        self.shape.setFocus()

    def build_step(self) -> Step:
        """Return the `inflate` step that the fields specify. Raise if the shape text cannot be parsed."""
        return Step.from_arguments(
            "inflate",
            shape=parse_shape(self.shape.text()),
            dtype=self.dtype.value,
            layout=parse_layout(self.layout_edit.text()) or None,
            chunk_offsets=self.offsets.value,
            chunk_sizes=self.sizes.value,
            algorithm=self.algorithm.value,
        )

    def show_status(self, text: str, *, is_valid: bool) -> None:
        """Display `text`, and enable Inflate if `is_valid`. Errors are not highlighted until a shape is entered."""
        self.status_label.setText(text)
        set_style_property(self.status_label, "role", "error" if not is_valid and self.shape.text() else "")
        self.confirm_button.setEnabled(is_valid)
