"""Attributes are read as h5py reads them."""

import h5py
import numpy as np

from slabcut.engine.formats.hdf5.properties import read_attribute


def test_attributes_equal_those_of_h5py(tmp_path):
    values = [1.5, np.float16(2), np.array([[1, 2]], ">i2"), True, 1j, "text", ["a", "é"], np.bytes_(b"a\0b"), b""]
    values += [np.zeros(0), h5py.Empty("f4"), np.zeros(2, "i1,f4"), np.array(1, h5py.enum_dtype({"one": 1}))]
    values += [np.array(["é".encode()], h5py.string_dtype(length=4))]
    with h5py.File(tmp_path / "attributes.h5", "w") as file:
        file.attrs.update({f"value_{index}": value for index, value in enumerate(values)})
        file.attrs.create("array type", np.ones((2, 3)), dtype="(3,)f4")
        file["named"] = np.dtype("u2")
        file.attrs.create("named type", 7, dtype=file["named"])
        for name, expected in file.attrs.items():
            actual = read_attribute(file, name)
            assert (type(actual), repr(actual)) == (type(expected), repr(expected))
            assert np.asarray(actual).dtype.metadata == np.asarray(expected).dtype.metadata
        assert read_attribute(file, "absent") is None
