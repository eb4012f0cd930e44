"""The controls of an axis row that bin, resize or project the axis."""

from functools import partial

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtWidgets import QStyledItemDelegate

from slabcut.engine.editing.axis_reduction import PROJECTION_METHODS, AxisReduction
from slabcut.engine.editing.cut import Cut
from slabcut.engine.errors import UsageError
from slabcut.engine.formatting import truncate_text
from slabcut.engine.indexing.text_input import normalize_text
from slabcut.widgets.controls import TextField, ValueComboBox

_DEFAULT_SIZES = {"bin": 2, "resize": 224}
_MAX_SIZE_DIGITS = 18
_OPTIONS = {
    "keep": None,
    **{f"bin {method}": AxisReduction("bin", method) for method in ("mean", "sum", "min", "max", "mode")},
    "resize": AxisReduction("resize", ""),
    "resize nearest": AxisReduction("resize", "nearest"),
    **{f"project {method}": AxisReduction("reduce", method) for method in PROJECTION_METHODS},
}


def is_offered(reduction: AxisReduction) -> bool:
    """Return True if the controls can display the operator and the method of `reduction`."""
    return reduction._replace(size=0) in _OPTIONS.values()


class ReductionControls(QObject):
    """The list `method` and the field `size_field`, which edit the reduction of one axis."""

    edited = Signal(object, object)
    """Arguments: a `CutEdit`, and the field to mark invalid if the edit fails, or None."""

    def __init__(self, axis: int, parent: QObject) -> None:
        """Create the controls for the source axis `axis`. The caller adds them to a layout."""
        super().__init__(parent)
        self._axis = axis
        self.method = ValueComboBox(
            "bin combines every N elements, resize resamples to N elements, and project combines the whole axis",
            _OPTIONS,
        )
        self.method.setMaxVisibleItems(len(_OPTIONS))
        self.method.setProperty("role", "list")
        self.method.setItemDelegate(QStyledItemDelegate(self.method))  # the default one ignores the style sheet
        self.size_field = TextField("The bin factor, or the length after resizing", digit_count=4)
        self.size_field.setAlignment(Qt.AlignmentFlag.AlignRight)
        self.method.value_selected.connect(self._on_method_selected)
        self.size_field.committed.connect(
            lambda text: self.edited.emit(partial(self._apply_size, text), self.size_field)
        )

    def show_cut(self, cut: Cut) -> None:
        """Display the reduction that `cut` has on this axis."""
        reduction = cut.get_reduction(self._axis)
        self.method.show_value(reduction and reduction._replace(size=0))
        self.method.setEnabled(not cut.axes[self._axis].is_removed)
        self.size_field.setVisible(bool(reduction and reduction.size))
        self.size_field.show_text(str(reduction.size) if reduction else "")

    def _on_method_selected(self, option: AxisReduction | None) -> None:
        """Emit `edited` for `option`. After a choice with the mouse, select the size for typing."""
        self.edited.emit(partial(self._apply_method, option), None)
        if self.size_field.isVisible() and not self.method.hasFocus():
            self.size_field.setFocus()
            self.size_field.selectAll()

    def _apply_method(self, option: AxisReduction | None, cut: Cut) -> Cut:
        """Return `cut` with the operator and method of `option` on this axis, or without a reduction for None.

        The size is the one that this or another axis already has for that operator, or else a default.
        """
        if option is None or option.op == "reduce":
            return cut.with_reduction(self._axis, option)
        reductions = filter(None, (cut.reductions.get(self._axis), *cut.reductions.values()))
        size = next((other.size for other in reductions if other.op == option.op), _DEFAULT_SIZES[option.op])
        if option.op == "bin":
            size = max(1, min(size, len(cut.get_indices(self._axis))))
        return cut.with_reduction(self._axis, option._replace(size=size))

    def _apply_size(self, text: str, cut: Cut) -> Cut:
        """Return `cut` with the bin factor or length in `text`. Raise `UsageError` unless it is a positive integer."""
        digits, reduction = normalize_text(text), cut.reductions.get(self._axis)
        if not (digits.isdecimal() and len(digits) <= _MAX_SIZE_DIGITS and int(digits)):
            raise UsageError(f"A bin factor or length must be a positive integer; got {truncate_text(text)!r}.")
        return cut.with_reduction(self._axis, reduction and reduction._replace(size=int(digits)))
