"""The entry point of `xarray.open_dataset(path, engine="slabcut")`.

xarray imports this module whenever it opens any file, so the engine is imported only on use.
"""

import os
from collections.abc import Iterator
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint, StoreBackendEntrypoint

from slabcut.engine.errors import UsageError

_DECODING_PARAMETERS = (
    "mask_and_scale",
    "decode_times",
    "concat_characters",
    "decode_coords",
    "drop_variables",
    "use_cftime",
    "decode_timedelta",
)


class SlabcutBackendEntrypoint(BackendEntrypoint):  # type: ignore[misc]
    """Opens a local netCDF file as the netcdf4 engine does, and decodes its chunks with slabcut."""

    description = "Open netCDF files, decoding their chunks on all cores or on a GPU with slabcut"
    open_dataset_parameters = ("filename_or_obj", *_DECODING_PARAMETERS, "group", "device")
    supports_groups = True

    def open_dataset(
        self, filename_or_obj: Any, *, group: str | None = None, device: str = "auto", **decoding_options: Any
    ) -> xr.Dataset:
        """Open `group` of the file `filename_or_obj`, to be read on `device`. `decoding_options` are xarray's."""
        store = _open_store(filename_or_obj, group, device)
        try:
            return StoreBackendEntrypoint().open_dataset(store, **decoding_options)
        except BaseException:
            store.close()
            raise

    def open_groups_as_dict(
        self, filename_or_obj: Any, *, group: str | None = None, **options: Any
    ) -> dict[str, xr.Dataset]:
        """Open `group` of `filename_or_obj` and all groups below it, with the `options` of `open_dataset`."""
        store = _open_store(filename_or_obj, group, "auto")
        try:
            root_path, paths = store.ds.path, list(_iter_group_paths(store.ds))
        finally:
            store.close()
        names = [path.removeprefix(root_path).strip("/") or "." for path in paths] if group else paths
        datasets = (self.open_dataset(filename_or_obj, group=path, **options) for path in paths)
        return dict(zip(names, datasets, strict=True))

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        """Open the file `filename_or_obj` as a tree, with the `options` of `open_groups_as_dict`."""
        datasets = self.open_groups_as_dict(filename_or_obj, **options)
        tree = xr.DataTree.from_dict(datasets)
        for path, dataset in datasets.items():
            tree[path].set_close(dataset.close)
        return tree


def _open_store(path: object, group: str | None, device: str) -> Any:
    """Open `group` of the file `path` for reading on `device`. Raise `UsageError` unless both are valid."""
    from slabcut.engine.runtime.context import validate_device
    from slabcut.engine.xarray_store import SlabcutDataStore

    validate_device(device)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"The slabcut engine opens the path of a local file; got {type(path).__name__}.")
    store = SlabcutDataStore.open(os.path.abspath(os.path.expanduser(path)), group=group)
    store.device = device
    return store


def _iter_group_paths(group: Any) -> Iterator[str]:
    """Yield the path of the netCDF4-python `group`, and of each group below it."""
    yield group.path
    for child in group.groups.values():
        yield from _iter_group_paths(child)
