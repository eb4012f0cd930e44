"""Whole files from the command line, alone and in batches."""

import runpy
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

from slabcut import Recipe, UsageError, export_many, from_array, open_dataset, open_file
from slabcut.app.cli.recipe_format import format_python_code, format_shell_command
from slabcut.app.main import main
from support.whole_files import load_aloha_episode, write_aloha_episode, write_eiger_run

TRIM = ("--whole-file", "--select", "F=2:-1")


@pytest.fixture
def episodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [
        write_aloha_episode(f"episode_{index}.hdf5", is_compressed=bool(index), frame_count=6 + index)
        for index in range(3)
    ]


def test_robotics_job_runs_as_one_command_and_resumes(episodes, export_command):
    arguments = ("episode_*.hdf5", *TRIM, "--resize", "H=12,W=16", "--jpeg-quality", 95, "-o", "{stem}_small.hdf5")
    assert "3 written" in export_command(*arguments, "--workers", 2)
    for path in episodes:
        actions, _, images = load_aloha_episode(path)
        new_actions, _, new_images = load_aloha_episode(path.replace(".", "_small."))
        np.testing.assert_array_equal(new_actions, actions[2:-1])
        np.testing.assert_allclose(new_images, images[:, 2:-1].reshape(3, -1, 12, 2, 16, 2, 3).mean((3, 5)), atol=4)
    Path("episode_1_small.hdf5").unlink()
    output = export_command(*arguments, "--skip-existing")  # the pattern now matches two outputs too
    assert all(text in output for text in ("1 written", "2 skipped", "2 earlier outputs"))
    assert "not provably from this source state" in export_command(
        *arguments, "--skip-existing", "--exclude", "qvel", status=1
    )


def test_large_file_of_a_batch_runs_alone(episodes, set_config):
    set_config(large_source_bytes=20_000)
    recipe = Recipe.from_json('{"slabcut_recipe": 1, "steps": [{"op": "whole_file", "exclude": "cam_left"}]}')
    export_many(episodes[:2], "out/{stem}.h5", recipe, workers=1)
    assert [
        load_aloha_episode(f"out/episode_{index}.h5", ["cam_right", "cam_high"])[2].shape[:2] for index in (0, 1)
    ] == [(2, 6), (2, 7)]


def test_nxs_implies_the_whole_file_only_for_a_bare_nexus_file(episodes, export_command):
    source_path, frames = write_eiger_run(Path("run"))
    export_command(source_path, "--select", "F=3:9", "-o", "whole.nxs")
    export_command(source_path, "--select", "F=3:9", "-o", "{stem}.nxs")
    export_command(f"{source_path}::/entry/data", "--select", "F=3:9", "-o", "named.nxs")
    for name in ("whole.nxs", "run_master.nxs", "named.nxs"):
        with h5py.File(name) as output, open_dataset(name) as view:
            assert "instrument" in output["entry"]
            assert ("data_000001" in output["entry/data"]) == (name != "named.nxs")
            assert view.layout == "FHW"
            np.testing.assert_array_equal(view.read(), frames[3:9])
    with h5py.File("named.nxs") as output:
        group = output[f"{output.attrs['default']}/{output['entry'].attrs['default']}"]
        assert (group.attrs["NX_class"], group.attrs["signal"], list(group.attrs["axes"])) == (
            "NXdata",
            "data",
            [".", "H", "W"],
        )
        assert (group.attrs["W_indices"], group["W"].shape, group["data"].attrs["interpretation"]) == (
            2,
            (32,),
            "image",
        )


def test_dry_run_prints_the_plan_and_stops_at_a_proposal(episodes, export_command):
    with h5py.File("scan.h5", "w") as file:
        file.update(frames=np.zeros((5, 2, 3)), angles=np.arange(5), notes="text")
    arguments = ("scan.h5", "--layout", "FHW", *TRIM, "--dry-run", "-o", "out.h5")
    assert all(text in export_command(*arguments, status=1) for text in ("F (proposed)", "--link auto"))
    lines = [line.split() for line in export_command(*arguments, "--link", "auto", "--exclude", "notes").splitlines()]
    assert ["cut", "/angles", "5", "2", "F", "(auto)"] in lines
    assert ["slabcut:", "Dropped", "(excluded):", "/notes."] in lines
    assert not Path("out.h5").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("episode_0.hdf5", *TRIM, "--packed", "lz4"), 2, "--packed applies to one dataset"),
        (("episode_0.hdf5", *TRIM, "--transpose", "FCHW"), 2, "cannot follow the step transpose"),
        (("episode_0.hdf5", "--jpeg-quality", 101), 2, "from 1 to 100"),
        (("episode_*.hdf5", *TRIM, "--stack"), 2, "an output of its own"),
        (("episode_1.hdf5::/observations/images/cam_high", "--select", "H=2:"), 1, "are JPEG files; --algorithm jpeg"),
    ],
)
def test_invalid_command_names_its_cause(episodes, export_command, arguments, status, message):
    assert message in export_command(*arguments, "-o", "out.h5", status=status)


def test_info_recognizes_jpeg_rows(episodes, capsys):
    assert main(["info", episodes[1]]) == 0
    assert capsys.readouterr().out.count("JPEG rows of 24x32x3 uint8") == 3


def test_options_round_trip_through_a_recipe_a_command_and_code(episodes, export_command):
    export_command(
        episodes[1],
        *TRIM,
        "--exclude",
        "qvel",
        "--exclude",
        "base_*",
        "--link",
        "/action=F?",
        "--save-recipe",
        "r.json",
    )
    recipe = Recipe.load("r.json")
    with open_file(episodes[1]) as file:
        assert file.select("F=2:-1").exclude("qvel").link("/action=F?").exclude("base_*").recipe == recipe
    assert main(shlex.split(format_shell_command(episodes[1], "/action", recipe, "command.h5"))[1:]) == 0
    Path("code_export.py").write_text(format_python_code(episodes[1], "/action", recipe, "code.h5"))
    runpy.run_path("code_export.py")
    for name in ("command.h5", "code.h5"):
        assert load_aloha_episode(name)[2].shape[:2] == (3, 4)
    with pytest.raises(UsageError, match="cuts whole files"):
        from_array(np.zeros(5), "F").apply(recipe)
