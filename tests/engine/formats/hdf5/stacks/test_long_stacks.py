"""The parts of a long stack that are not compared on opening."""

import h5py
import numpy as np
import pytest

from slabcut.engine import SlabcutError, open_dataset
from support.helpers import assert_bitwise_equal, create_sample

VALUES = create_sample((50, 4, 4))


def write_stack(path, change):
    """Write 50 parts, of which part 40 differs in the property `change`. Return the stack's source text."""
    with h5py.File(path, "w") as file:
        file["x"], file["other_x"] = np.arange(4.0), np.arange(4.0) + 9
        for name in ("x", "other_x"):
            file[name].make_scale("x")
        for index, values in enumerate(VALUES):
            frame = file.create_dataset(f"frame_{index}", data=values)
            difference = change if index == 40 else None
            frame.attrs.update(
                _FillValue=np.uint16(7 + (difference == "no data")), exposure=1 + (difference == "attribute"), gain=2
            )
            frame.dims[1].attach_scale(file["other_x" if difference == "coordinates" else "x"])
            for axis, label in zip(frame.dims, "XY" if difference == "labels" else "YX", strict=True):
                axis.label = label
    return f"{path}::/frame_*"


@pytest.mark.parametrize("change", ["no data", "coordinates", "labels"])
def test_late_part_that_contradicts_the_stack_is_named_in_the_error(tmp_path, change):
    with open_dataset(write_stack(tmp_path / "in.h5", change)) as view:
        assert_bitwise_equal(view[:40].read(), VALUES[:40])
        for operation in (view.read, lambda: view.export(tmp_path / "out.h5")):
            with pytest.raises(SlabcutError, match=r"not one stack: in\.h5::/frame_40"):
                operation()


def test_export_keeps_only_the_attributes_that_all_parts_share(tmp_path):
    with open_dataset(write_stack(tmp_path / "in.h5", "attribute")) as view:
        view.export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert_bitwise_equal(file["data"][()], VALUES)
        assert {"gain", "exposure"} & set(file["data"].attrs) == {"gain"}
