"""A write that fails inside libhdf5, with variable-length text or many chunks, is an error and not a crash."""

import os
import shutil
from functools import partial

import h5py
import numpy as np
import pytest

from slabcut.engine import SlabcutError, export_many, from_array, open_dataset
from slabcut.engine.formats.hdf5.writer import dataset_encoder
from support.helpers import limit_file_size

TEXT = np.array([b"x" * 1000] * 4000, h5py.string_dtype())  # twice the size of libhdf5's metadata cache
DATASETS = ["/contiguous", "/chunked", "/with_coordinates", "/with_attribute"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text")
    with h5py.File(directory / "a.h5", "w") as file:
        file["contiguous"] = file["labels"] = TEXT
        file.create_dataset("chunked", data=TEXT, chunks=(3000,))
        file["labels"].make_scale("labels")
        file.create_dataset("with_coordinates", TEXT.shape, "u1").dims[0].attach_scale(file["labels"])
        file.create_dataset("with_attribute", (3,), "u1", track_order=True).attrs["notes"] = TEXT
    with h5py.File(shutil.copy(directory / "a.h5", directory / "b.h5"), "r+") as file:
        file["labels"][0] = "identical coordinates would be written only once"
    return [directory / "a.h5", directory / "b.h5"]


def assert_write_fails(export, max_file_bytes, output_directory):
    """Assert that `export()` fails once a file exceeds `max_file_bytes`, and leaves `output_directory` empty."""
    with pytest.raises(SlabcutError, match="cannot be written: File too large"), limit_file_size(max_file_bytes):
        export()
    assert os.listdir(output_directory) == []


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("max_file_bytes", [100_000, 1_500_000])
def test_text_export_fails_when_disk_is_full(sources, tmp_path, dataset, max_file_bytes):
    with open_dataset(sources[0], dataset) as view:
        assert_write_fails(lambda: view.export(tmp_path / "out.h5"), max_file_bytes, tmp_path)


@pytest.mark.parametrize("dataset", DATASETS)
def test_shared_file_fails_when_disk_is_full(sources, tmp_path, dataset):
    datasets = [f"{source}::{dataset}" for source in sources]
    assert_write_fails(lambda: export_many(datasets, f"{tmp_path}/out.h5::/{{stem}}", workers=0), 5_000_000, tmp_path)


@pytest.mark.parametrize("written_fraction", [0.01, 0.5, 0.999])
def test_export_of_many_chunks_fails_when_disk_is_full(tmp_path, written_fraction):
    """The chunk index outgrows libhdf5's metadata cache, so the failed write may be the eviction of a B-tree node."""
    view = from_array(np.ones((2**14, *[1] * 15), "u1"))  # each axis adds 8 bytes to an index entry
    export = partial(view.export, tmp_path / "out.h5", chunks=(1,) * 16)
    stored_bytes = export().stored_bytes
    assert stored_bytes > 2**21
    os.remove(tmp_path / "out.h5")
    assert_write_fails(export, int(written_fraction * stored_bytes), tmp_path)


def test_reserved_space_is_released(sources, tmp_path):
    export_many([f"{source}::/contiguous" for source in sources], f"{tmp_path}/out.h5::/{{stem}}", workers=0)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["a"][...].tolist() == file["b"][...].tolist() == TEXT.tolist()
    assert (tmp_path / "out.h5").stat().st_size < 2.1 * 1000 * len(TEXT)


def test_text_does_not_accumulate_in_the_metadata_cache(tmp_path):
    with h5py.File(tmp_path / "out.h5", "w") as file:
        dataset = file.create_dataset("text", (3, len(TEXT)), TEXT.dtype)
        for index in range(3):
            dataset_encoder._store_with_libhdf5(dataset, (slice(index, index + 1), slice(0, len(TEXT))), TEXT[None])
        assert file.id.get_mdc_size()[2] <= 2**21
