"""The keyword arguments that the export functions share."""

import dataclasses
import inspect
import re

import h5py
import pytest

from slabcut import FileView, View, export_many, from_array, open_file
from slabcut.engine.export_keywords import DatasetExportKeywords, FileExportKeywords
from slabcut.engine.formats.base import ExportOptions


def test_keywords_match_the_fields_of_export_options():
    field_names = {field.name for field in dataclasses.fields(ExportOptions)}
    assert field_names - {"rendering", "temporary_token"} == set(DatasetExportKeywords.__annotations__)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [(View.export, DatasetExportKeywords), (FileView.export, FileExportKeywords), (export_many, DatasetExportKeywords)],
)
def test_signature_and_docstring_list_every_keyword(function, keywords):
    parameters = inspect.signature(function).parameters
    assert parameters.keys() >= keywords.__annotations__.keys()
    assert (parameters["verify"].default, parameters["chunks"].default) == (False, None)
    headings = re.findall(r"^([\w, ]+)(?: :.*)?\n    ", inspect.getdoc(function), re.MULTILINE)
    assert set(", ".join(headings).split(", ")) >= parameters.keys() - {"self"}


@pytest.mark.parametrize("name", ["overwrit", "temporary_token"])
def test_unknown_keyword_raises_type_error(tmp_path, name):
    output_path = tmp_path / "out.h5"
    with pytest.raises(TypeError, match=rf"View.export\(\) got an unexpected keyword argument '{name}'"):
        from_array([1]).export(output_path, **{name: "1"})
    with pytest.raises(TypeError, match=rf"export_many\(\) got an unexpected keyword argument '{name}'"):
        export_many([], output_path, **{name: "1"})
    assert not output_path.exists()


def test_whole_file_export_rejects_a_dataset_keyword(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["data"] = [1]
    with open_file(tmp_path / "in.h5") as view, pytest.raises(TypeError, match="unexpected keyword argument 'fps'"):
        view.export(tmp_path / "out.h5", fps=10)
