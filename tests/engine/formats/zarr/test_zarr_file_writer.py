"""A whole file as Zarr opens in xarray with the source's dimensions."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
import zarr

from slabcut.app.main import main
from slabcut.engine import SlabcutError, open_file
from support.climate_files import export_file, load_dataset, write_model_output, write_ocean_output
from support.helpers import assert_raises_without_changes


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_cut_equals_isel_and_converts_back_to_netcdf():
    export_file(write_model_output("in.nc"), "T=1, X=[7,2,3]", "out.zarr", verify=True)
    expected = load_dataset("in.nc").isel(time=1, lon=[7, 2, 3])
    xarray.testing.assert_equal(load_dataset("out.zarr"), expected)
    with open_file("out.zarr") as file:
        file.export("back.nc")
    xarray.testing.assert_equal(load_dataset("back.nc"), expected)
    assert load_dataset("back.nc").title == "Modèle"


def test_groups_and_text_are_kept():
    export_file(write_ocean_output("in.nc"), "1:, 2:", "out.zarr", verify=True)
    with xarray.open_datatree("out.zarr", engine="zarr") as actual, xarray.open_datatree("in.nc") as source:
        assert actual["code"].values.tolist() == ["r2i10", "r3"]
        assert actual["label"].values.tolist() == ["deuxième", ""]
        xarray.testing.assert_equal(actual["ice/thickness"], source["ice/thickness"][2:])


def test_store_that_has_lost_a_chunk_is_not_skipped(capsys):
    command = [
        "export",
        write_ocean_output("in.nc"),
        "--whole-file",
        "--skip-existing",
        "--workers=0",
        "-o",
        "out.zarr",
    ]
    assert (main(command), main(command)) == (0, 0)
    assert "1 skipped" in capsys.readouterr().out
    Path("out.zarr/sst/c/0/0/0").unlink()
    assert (main(command), main([*command, "--overwrite"])) == (1, 0)
    xarray.testing.assert_equal(load_dataset("out.zarr")["sst"].variable, load_dataset("in.nc")["sst"].variable)


def test_unsupported_type_and_foreign_store_are_refused(tmp_path):
    with h5py.File("in.h5", "w") as file:
        file["data"], file["table"] = np.ones(9), np.zeros(2, "i2,f4")
    zarr.create_group("foreign.zarr").create_array("other", data=np.ones(2))
    with open_file("in.h5") as file:
        with assert_raises_without_changes(tmp_path, SlabcutError, "Zarr cannot hold /table"):
            file.export("out.zarr")
        with assert_raises_without_changes(tmp_path, SlabcutError, "holds other data"):
            file.exclude("table").export("foreign.zarr", overwrite=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_character_arrays_open_in_xarray(tmp_path):
    source = xarray.Dataset({"values": ("station", [1.0, 2.0]), "label": ("station", ["a", "b\N{DEGREE SIGN}"])})
    source.to_netcdf(path := tmp_path / "in.nc", format="NETCDF3_64BIT")
    with open_file(path) as file:
        file.export(output := tmp_path / "out.zarr")
    with xarray.open_zarr(output) as result:
        assert result["label"].values.tolist() == source["label"].values.tolist()
