"""What a named dataset takes along to a NeXus file, and what a cut of Imaris or BigDataViewer leaves behind."""

import h5py
import numpy as np
import pytest

from slabcut.engine import open_dataset, open_file
from support.whole_files import DETECTOR, write_eiger_run


def test_named_eiger_data_keeps_its_geometry_unless_it_is_transposed(tmp_path):
    path, frames = write_eiger_run(tmp_path)
    with open_dataset(path, "/entry/data") as view:
        for _ in range(2):
            view[3:9, 2:20, 8:].export(tmp_path / "out.nxs", overwrite=True, verify=True)
        transposed_report = view.transpose("FWH").export(tmp_path / "transposed.nxs")
    assert "/entry/instrument" in transposed_report.dropped
    with h5py.File(tmp_path / "out.nxs") as file, h5py.File(tmp_path / "transposed.nxs") as transposed:
        np.testing.assert_array_equal(file["entry/data/data"], frames[3:9, 2:20, 8:])
        assert [file[f"{DETECTOR}/beam_center_{letter}"][()] for letter in "xy"] == [12.25, 8.5]
        assert file[f"{DETECTOR}/detectorSpecific/pixel_mask"].shape == (18, 24)
        np.testing.assert_allclose(file["entry/sample/transformations/omega"], np.arange(3, 9) / 10)
        assert set(file["entry"]) == {"data", "instrument", "monitor", "sample"}
        assert list(transposed["entry"]) == ["data"]


def test_named_signal_keeps_errors_and_further_coordinates(tmp_path):
    counts = np.arange(42.0).reshape(6, 7)
    with h5py.File(tmp_path / "in.nxs", "w") as file:
        for path, name in {"scan": "NXentry", "scan/plot": "NXdata", "scan/sample": "NXsample"}.items():
            file.create_group(path).attrs["NX_class"] = name
        plot, sample = file["scan/plot"], file["scan/sample"]
        plot.update(counts=counts, counts_errors=np.sqrt(counts), x=np.arange(6.0), q=np.arange(7.0) / 2)
        plot.attrs.update(signal="counts", axes=["x", "."], q_indices=1)
        sample.update(depends_on="/scan/sample/height", height=2.0, table=np.arange(7), name="silicon")
        file["scan/title"] = "A scan"
    with open_dataset(tmp_path / "in.nxs", "/scan/plot/counts") as view:
        report = view[1:4, 2:].export(tmp_path / "out.nxs")
    assert "/scan/sample/table" in report.dropped  # only its length suggests that it follows the cut
    with h5py.File(tmp_path / "out.nxs") as file:
        data = file["entry/data"]
        np.testing.assert_array_equal(data["data_errors"], np.sqrt(counts[1:4, 2:]))
        assert (list(data["x"]), list(data["q"]), data.attrs["q_indices"]) == ([1, 2, 3], [1, 1.5, 2, 2.5, 3], 1)
        assert file[file["entry/sample/depends_on"][()]][()] == 2
        assert (file["entry/title"][()], file["entry/sample/name"][()]) == (b"A scan", b"silicon")


def write_pyramid(path, volume_template, values):
    with h5py.File(path, "w") as file:
        for level, time in np.ndindex(2, 2):
            volume = values[time, 0, :, :: level + 1, :: level + 1]
            group = file.create_dataset(volume_template.format(level=level, time=time), data=volume).parent
            if "Data" in group:
                group["Histogram"] = np.arange(8)
        if "cells" in group:
            file["s00/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
        else:
            file["Thumbnail/Data"] = np.zeros((8, 8), "u1")
            image = file.create_group("DataSetInfo/Image")
            image.attrs.update(
                {f"Ext{end}{axis}": text for end, text in (("Min", "0"), ("Max", "4")) for axis in "012"}
            )
    return path


def list_datasets(path):
    with h5py.File(path) as file:
        names = []
        file.visititems(lambda name, item: names.append(name) if getattr(item, "ndim", 0) > 1 else None)
    return names


@pytest.mark.parametrize(
    "volume_template",
    ["/DataSet/ResolutionLevel {level}/TimePoint {time}/Channel 0/Data", "/t{time:05}/s00/{level}/cells"],
)
def test_cut_pyramid_keeps_its_axes_and_loses_its_other_levels(tmp_path, volume_template):
    values = np.arange(2 * 3 * 8 * 8, dtype="u2").reshape(2, 1, 3, 8, 8)
    path = write_pyramid(tmp_path / "in.h5", volume_template, values)
    with open_file(path) as file, open_dataset(path) as view:
        file.select("Y=2:8:2").export(tmp_path / "out.h5", verify=True)
        view.select("Y=2:8:2").export(tmp_path / "alone.h5")
    assert len(list_datasets(tmp_path / "out.h5")) == 1
    with open_dataset(tmp_path / "out.h5") as cut, open_dataset(tmp_path / "alone.h5") as alone:
        np.testing.assert_array_equal(cut.read(), values[..., 2:8:2, :])
        assert cut.layout == "TCZYX"
        assert cut.expression.source.metadata.element_size == alone.expression.source.metadata.element_size

    with open_file(path, volume_template.format(level=0, time=0)) as file:
        file.select("Y=2:6").link("none").export(tmp_path / "volume.h5")
    assert volume_template.format(level=1, time=0)[1:] not in list_datasets(tmp_path / "volume.h5")
