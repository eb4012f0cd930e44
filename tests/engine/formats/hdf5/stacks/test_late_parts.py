"""The parts of a long stack that opening does not compare are compared for physical values."""

import h5py
import numpy as np
import pytest

from slabcut.engine import SlabcutError, open_dataset
from support.helpers import assert_bitwise_equal


@pytest.mark.parametrize("name", ["_FillValue", "missing_value", "valid_min"])
def test_physical_values_are_refused_if_a_late_part_has_missing_values(tmp_path, name):
    values = np.arange(80, dtype="i2").reshape(40, 1, 2)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.update({f"frame_{index}": frame for index, frame in enumerate(values)})
        file["frame_35"].attrs[name] = np.int16(71)
    with open_dataset(tmp_path / "in.h5", "/frame_*") as view:
        assert_bitwise_equal(view.with_values("stored").read(), values)
        with pytest.raises(SlabcutError, match="different missing values"):
            view.with_values("physical")
