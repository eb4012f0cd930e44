"""Files on which libhdf5 itself hangs or crashes."""

from pathlib import Path

import h5py


def damage_heap(path):
    """Zero the start of the first global heap in `path`. Reading any variable-length value in it then never returns."""
    data = bytearray(Path(path).read_bytes())
    offset = data.index(b"GCOL") + 16
    data[offset : offset + 512] = bytes(512)
    Path(path).write_bytes(data)


def damage_attribute_type(path, name="units"):
    """Give the text attribute `name`, of up to 7 characters, an invalid datatype. Reading it then crashes libhdf5."""
    data = bytearray(Path(path).read_bytes())
    offset = data.index(name.encode().ljust(8, b"\0") + b"\x19") + 9
    data[offset] = 0xFF
    Path(path).write_bytes(data)


def write_source(path, values, damage=None):
    """Write `values` to /data with a text attribute, and apply the function `damage` to the file."""
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values).attrs["units"] = "counts"
    if damage:
        damage(path)
    return path
