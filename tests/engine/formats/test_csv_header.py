"""With a header, a CSV has column names and the coordinates of its rows."""

import numpy as np
import pandas
import pytest

from slabcut.app.main import main
from slabcut.engine import UsageError, from_array, open_dataset
from support.climate_files import load_dataset, write_model_output


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_series_has_dates_and_the_variable_name(monkeypatch):
    monkeypatch.setattr("slabcut.engine.formats.csv._CELLS_PER_BATCH", 2)
    source = f"{write_model_output('in.nc')}::/tas"
    assert main(["export", source, "--select", "1:, 2, 3", "--header", "--verify", "-o", "out.csv"]) == 0
    actual, expected = pandas.read_csv("out.csv", parse_dates=["time"]), load_dataset("in.nc")["tas"][1:, 2, 3]
    np.testing.assert_array_equal(actual["time"], expected["time"])
    np.testing.assert_array_equal(actual["tas"].astype("f4"), expected)


def test_second_axis_names_the_columns():
    with open_dataset(write_model_output("in.nc"), "tas") as view:
        report = view[0][:2, [11, 0, 5]].export("out.csv", header=True)
    actual = pandas.read_csv("out.csv", index_col="lat")
    assert (actual.index.tolist(), actual.columns.tolist()) == ([-60, -20], ["330.0", "0.0", "150.0"])
    assert ("lat" in report.dropped, "lat_bnds" in report.dropped) == (False, True)


def test_axis_without_coordinates_has_source_indices(tmp_path):
    records = np.array([(index, f"={index}") for index in range(5)], [("count", "i2"), ("text", "U2")])
    from_array(records, "F")[1::2].export("out.csv", header=True, verify=True)
    assert (tmp_path / "out.csv").read_text().split() == ["F,count,text", "1,1,'=1", "3,3,'=3"]
    with pytest.raises(UsageError, match="takes no header"):
        from_array(records["count"]).export("out.npy", header=True)
