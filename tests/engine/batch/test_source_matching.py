"""Source patterns of a batch, and the checks that a source fits the recipe."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from slabcut.engine import Recipe, SlabcutError, UsageError, from_array, open_dataset
from slabcut.engine.batch.sources import find_sources
from support.helpers import assert_bitwise_equal, create_sample, read_hdf5, write_hdf5


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_matches(pattern):
    return [source.dataset for source in find_sources([f"tree.h5::{pattern}"], expand_datasets=True)]


@pytest.fixture
def tree():
    """tree.h5, with `cam` at four depths, an alias of a group, and cycles of hard, soft and external links."""
    with h5py.File("tree.h5", "w") as file, h5py.File("linked.h5", "w") as linked:
        for index, path in enumerate(["cam", "run_2/cam", "run_2/left/raw/cam", "run_10/cam", "run_10/depth"]):
            file[path] = np.full((2, 3), index)
        file["alias"] = h5py.SoftLink("/run_10")
        file["run_2/left/root"] = file["/"]
        file["run_2/parent"] = h5py.SoftLink("/")
        file["run_2/dangling"] = h5py.SoftLink("/absent")
        file["shard"] = h5py.ExternalLink("linked.h5", "/")
        linked["inner/cam"], linked["back"] = np.full((2, 3), 9), h5py.ExternalLink("tree.h5", "/")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("/**/cam", ["/cam", "/run_2/cam", "/run_2/left/raw/cam", "/run_10/cam", "/shard/inner/cam"]),
        ("/run_10/**", ["/run_10/cam", "/run_10/depth"]),
        ("/**/raw/**/c*", ["/run_2/left/raw/cam"]),
        ("/**/**/depth", ["/run_10/depth"]),
        ("/run**/cam", ["/run_2/cam", "/run_10/cam"]),
    ],
)
def test_double_star_matches_groups_at_any_depth(tree, pattern, expected):
    assert list_matches(pattern) == expected


def test_a_recursive_pattern_opens_as_a_stack(tree):
    with open_dataset("tree.h5", "/**/cam,") as view:
        assert view.read()[:, 0, 0].tolist() == [0, 1, 2, 3, 9]


def test_a_recursive_pattern_reports_a_missing_linked_file(tree, export_command):
    os.remove("linked.h5")
    output = export_command("tree.h5::/**/cam", "-o", "cuts/{dataset}.npy", status=1)
    assert "linked.h5" in output
    assert len(os.listdir("cuts")) == 4


@pytest.mark.parametrize("output", ["cuts/{stem}.h5", "cuts.h5::/{stem}"])
def test_an_empty_result_fails_its_source(export_command, output):
    write_hdf5("in_data.h5", create_sample((30, 2, 4)))
    write_hdf5("in_dark.h5", create_sample((10, 2, 4)))
    write_hdf5("in_empty.h5", create_sample((0, 2, 4)))
    for options in (["--dry-run"], []):
        text = export_command("in_*.h5::/data", "--select", "20:25", "-o", output, *options, status=1)
        assert "in_dark.h5::/data: The result is empty: the recipe selects 0x2x4 of 10x2x4" in text
    if output.startswith("cuts/"):
        assert sorted(os.listdir("cuts")) == ["in_data.h5", "in_empty.h5"]
    else:
        assert_bitwise_equal(read_hdf5("cuts.h5", "in_data"), create_sample((30, 2, 4))[20:25])
        with h5py.File("cuts.h5") as file:
            assert list(file) == ["in_data", "in_empty"]


def test_a_stack_of_empty_results_is_not_written(episode_files, export_command):
    assert "is empty" in export_command("ep_*.h5", "--select", "F=20:", "--stack", "-o", "stack.h5", status=1)
    assert not os.path.exists("stack.h5")


@pytest.mark.parametrize(
    "step",
    ['"select"', '"select", "selection": null', '"with_layout"', '"transpose"', '"expect_axes"'],
)
def test_a_step_without_its_argument_is_an_error(episode_files, export_command, step):
    Path("recipe.json").write_text(f'{{"slabcut_recipe": 1, "steps": [{{"op": {step}}}]}}')
    with pytest.raises(UsageError, match="needs"):
        from_array(create_sample((2, 3))).apply(Recipe.load("recipe.json"))
    assert "needs" in export_command("ep_*.h5", "--recipe", "recipe.json", "-o", "cuts/{stem}.h5", status=2)
    assert not os.path.exists("cuts")


def test_an_empty_selection_is_an_error_except_as_the_empty_index(episode_files, export_command):
    view = from_array(create_sample((2, 3)))
    with pytest.raises(UsageError, match="needs a selection"):
        view.select()
    assert "needs a selection" in export_command("ep_*.h5", "--select", " ", "-o", "cuts/{stem}.h5", status=2)
    assert_bitwise_equal(view.apply(Recipe.from_json(view[()].recipe.to_json())).read(), view.read())


@pytest.mark.parametrize(
    ("shape", "layout", "arguments", "error"),
    [
        ((2, 7, 8, 9), "", {"image_axes": [-2, -1]}, None),
        ((1, 9), "", {"image_axes": [-2, -1]}, None),
        ((8, 9, 3), "", {"image_axes": [-2, -1]}, r"\(8x9x3\) is on \[-3, -2\]"),
        ((8, 9), "XY", {"image_axes": [0, 1]}, r"\(XY 8x9\) is on \[1, 0\]"),
        ((9,), "", {"image_axes": [-2, -1]}, r"is on \[-1\]"),
        ((2, 7, 8, 9), "", {"image_axes": [1, 2], "ndim": 3}, "3 axes, but this data has 4"),
        ((8, 9), "", {"image_axes": [0, 1, 2]}, "`image_axes` must be"),
        ((8, 9), "", {"ndim": [2, 2]}, "`ndim` must be"),
        ((7, 8, 9), "", {"layouts": ["HWF"]}, None),
        ((7, 8, 9), "YXT", {"layouts": ["HWF"]}, None),
        ((7, 8, 9), "ZYX", {"layouts": ["HWF", "ZYX"]}, None),
        ((7, 8, 9), "ZYX", {"layouts": ["HWF"]}, r"\(ZYX 7x8x9\) labels other axes"),
    ],
)
def test_expect_axes_accepts_only_matching_axes(shape, layout, arguments, error):
    view = from_array(create_sample(shape), layout)
    if error is None:
        assert_bitwise_equal(view.expect_axes(**arguments).read(), view.read())
    else:
        with pytest.raises(SlabcutError, match=error):
            view.expect_axes(**arguments)
