"""Lists chunks from a version 1 B-tree, the index that libhdf5 writes by default.

Listing through h5py costs one Python call per chunk, and blocks the other threads. Any structure that is not supported
here raises ValueError, and libhdf5 lists it instead. See the HDF5 File Format Specification, III.A.1 and IV.A.
"""

import itertools
import struct
from collections.abc import Callable
from typing import TypeAlias

import h5py
import numpy as np

from slabcut.engine.storage.byte_store import ByteStore
from slabcut.engine.types import Array, IntArray, Shape

_NODE_SIGNATURE = b"TREE\1"
_NODE_ENTRY_COUNT = 64  # the default, which hardly any writer changes
_UNDEFINED_ADDRESS = -1

_LAYOUT_MESSAGE, _CONTINUATION_MESSAGE = 8, 16
_LAYOUT_VERSION, _CHUNKED_LAYOUT_CLASS = 3, 2
_MAX_HEADER_BYTES = 2**20
_MAX_HEADER_BLOCKS = 64

ReadBytes: TypeAlias = Callable[[int, int], bytes | bytearray]
"""Returns the bytes at a file address, given that address and their count."""


def list_chunks(file: ByteStore, dataset: h5py.Dataset) -> IntArray:
    """Return a row for each written chunk of `dataset`: its offset on each axis, address, size and filter mask.

    This parses the version 1 B-tree in `file`. Raise ValueError if the index is of another kind or is damaged.
    """
    properties, chunk_shape = h5py.h5i.get_file_id(dataset.id).get_create_plist(), dataset.chunks
    if properties.get_sizes() != (8, 8):
        raise ValueError("the address size is not 8 bytes")
    base_address = properties.get_userblock()
    address_low, address_high = h5py.h5g.get_objinfo(dataset.id).objno  # in two halves where a C long has 32 bits

    def read_bytes(address: int, size: int) -> bytearray:
        """Return `size` bytes of the file at `address`, which is relative to the end of the user block."""
        file.read_into(base_address + address, memoryview(data := bytearray(size)))
        return data

    root_address = _find_root_address(read_bytes, address_low + (address_high << 32), chunk_shape)
    if root_address == _UNDEFINED_ADDRESS:
        return np.empty((0, len(chunk_shape) + 3), np.int64)
    entries = _read_leaf_entries(file, base_address, root_address, len(chunk_shape))
    return np.column_stack([entries["offset"], entries["child"] + base_address, entries["size"], entries["mask"]])


def _find_root_address(read_bytes: ReadBytes, header_address: int, chunk_shape: Shape) -> int:
    """Return the address of the B-tree's root node, from the dataset's object header at `header_address`.

    Raise ValueError unless the layout message is of version 3, chunked, and has `chunk_shape`.
    """
    try:
        message = _find_layout_message(read_bytes, header_address)
        version, layout_class, dimension_count, root_address, *extents = struct.unpack_from(
            f"<BBBq{len(chunk_shape)}I", message
        )
    except struct.error:
        raise ValueError("the layout message is unsupported") from None
    if (version, layout_class, dimension_count, *extents) != (
        _LAYOUT_VERSION,
        _CHUNKED_LAYOUT_CLASS,
        len(chunk_shape) + 1,
        *chunk_shape,
    ):
        raise ValueError("the layout message is unsupported")
    return int(root_address)


def _find_layout_message(read_bytes: ReadBytes, address: int) -> bytes | bytearray:
    """Return the layout message of the object header at `address`. libhdf5 may move it to a continuation block.

    Raise ValueError if the header's version is unsupported or it has no such message.
    """
    prefix = read_bytes(address, 40)
    if prefix[:5] == b"OHDR\2":
        flags = prefix[5]
        offset, size_field_bytes = 6 + 16 * bool(flags & 32) + 4 * bool(flags & 16), 1 << (flags & 3)
        start, message_header, signature_bytes = (
            offset + size_field_bytes,
            struct.Struct("<BH3x" if flags & 4 else "<BHx"),
            4,
        )
    elif prefix[0] == 1:
        offset, size_field_bytes, start, message_header, signature_bytes = 8, 4, 16, struct.Struct("<HH4x"), 0
    else:
        raise ValueError("the object header version is unsupported")
    blocks = [(address + start, int.from_bytes(prefix[offset : offset + size_field_bytes], "little"))]
    for start, length in itertools.islice(blocks, _MAX_HEADER_BLOCKS):
        block, offset = read_bytes(start, min(max(0, length), _MAX_HEADER_BYTES)), 0
        while offset + message_header.size <= len(block):
            message_type, size = message_header.unpack_from(block, offset)
            offset += message_header.size
            if message_type == _LAYOUT_MESSAGE:
                return block[offset : offset + size]
            if message_type == _CONTINUATION_MESSAGE:
                continuation_address, length = struct.unpack_from("<qq", block, offset)
                # The messages of a version 2 block are between its signature and its checksum.
                blocks.append((continuation_address + signature_bytes, length - 2 * signature_bytes))
            offset += size
    raise ValueError("the object header has no layout")


def _read_leaf_entries(file: ByteStore, base_address: int, root_address: int, rank: int) -> Array:
    """Traverse the B-tree at `root_address` level by level, and return the used entries of its leaves.

    Addresses are relative to `base_address`. `rank` is the dataset's number of axes. Raise ValueError if a node is
    invalid.
    """
    entry_dtype = np.dtype([("size", "<u4"), ("mask", "<u4"), ("offset", "<i8", (rank,)), ("", "V8"), ("child", "<i8")])
    header_fields = [("signature", "S5"), ("level", "u1"), ("used", "<u2"), ("siblings", "V16")]
    node_dtype = np.dtype([*header_fields, ("entries", entry_dtype, (_NODE_ENTRY_COUNT,))])
    addresses, level = [root_address], None
    while True:
        if (
            not 0 < len(addresses) * node_dtype.itemsize <= file.get_size()
            or not 0 <= min(addresses) <= max(addresses) < 2**62
        ):
            raise ValueError("the B-tree is damaged")
        rows = np.empty((len(addresses), node_dtype.itemsize), np.uint8)
        for address, row in zip(addresses, rows, strict=True):
            file.read_into(base_address + address, row.data)
        nodes = rows.view(node_dtype)[:, 0]
        level = int(nodes["level"][0]) if level is None else level - 1
        is_valid = (
            (nodes["signature"] == _NODE_SIGNATURE) & (nodes["level"] == level) & (nodes["used"] <= _NODE_ENTRY_COUNT)
        )
        if not is_valid.all():
            raise ValueError("a B-tree node is invalid or unsupported")
        # Index raw bytes, because NumPy copies records field by field.
        used_entries = nodes["entries"].view(f"V{entry_dtype.itemsize}")[
            np.arange(_NODE_ENTRY_COUNT) < nodes["used"][:, None]
        ]
        entries: Array = used_entries.view(entry_dtype)
        if not level:
            return entries
        addresses = entries["child"].tolist()
