"""The `export`, `info` and `help` commands, and the generated command and Python code."""

import json
import os
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

from slabcut.app.cli.recipe_format import format_python_code, format_shell_command
from slabcut.app.main import main
from slabcut.engine import Recipe, from_array
from support.helpers import (
    DEFLATE,
    FAST_PIPELINES,
    SHUFFLE,
    assert_bitwise_equal,
    create_sample,
    pack_frames,
    read_hdf5,
    write_hdf5,
)

VALUES = create_sample((12, 1, 20, 30))
SLABCUT_COMMAND = [sys.executable, "-m", "slabcut"]


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_hdf5(tmp_path / "in.h5", VALUES, (1, 1, 20, 30), [SHUFFLE, DEFLATE])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], VALUES),
        (["--select", "-5:, 0, ::-2"], VALUES[-5:, 0, ::-2]),
        (["--layout", "f c h w", "--select", "F=2:10:2, H=25%:75%", "--squeeze", "c"], VALUES[2:10:2, 0, 5:15]),
        (["--transpose", "WHF", "--squeeze", "-3", "--layout", "FCHW"], VALUES[:, 0].T),
        (
            ["--squeeze-all", "--transpose", "0,2,1", "--chunks", "2x4x4", "--compression", "zstd:2"],
            VALUES[:, 0].swapaxes(1, 2),
        ),
        (["--layout", "FCHW", "--axis-names", "WH", "--rel-start", "0.5", "--shape", "4,2"], VALUES[..., 10:12, 15:19]),
        (
            ["--axes", "2,3", "--anchor", "0.5,0.5", "--anchor-shape", "2.,3.", "--normalized-shape", "False"],
            VALUES[..., 10:12, 15:18],
        ),
        (
            ["--axes", "-2,-1", "--start", "-1,-2", "--out-of-bounds", "pad", "--fill-values", "7"],
            np.pad(VALUES, [(0, 0), (0, 0), (1, 0), (2, 0)], constant_values=7),
        ),
        (["--dtype", "uint8", "--cast", "scale", "--range", "0,1"], np.minimum(VALUES, 1).astype("u1") * 255),
        (["--dtype", "Float32", "--expect", "?, 20, 30 : float32"], VALUES[:, 0].astype("f4")),
        (["--layout", "FCHW", "--expand-dims", "0", "--new-axis-names", "N"], VALUES[None]),
    ],
)
def test_export_applies_operator_options(options, expected, capsys):
    assert main(["export", "in.h5", "-o", "out.h5", *options]) == 0
    assert_bitwise_equal(read_hdf5("out.h5"), expected)
    output = capsys.readouterr()
    assert ("CPU" in output.out, output.err) == (True, "")


def test_export_inflates_and_packs_frames():
    with h5py.File("packed.h5", "w") as file:
        file["blob"], file["offsets"], file["sizes"] = pack_frames(VALUES[:, 0])
    options = "--chunk-shape 20,30 --chunk-dtype uint16 --chunk-sizes /sizes --chunk-offsets /offsets --algorithm lz4"
    assert main(f"export packed.h5::/blob {options} --layout FHW --select H=:8 --packed lz4 -o again.h5".split()) == 0
    assert main(["export", "again.h5", "--select", "F=3", "-o", "out.npy"]) == 0
    assert_bitwise_equal(np.load("out.npy"), VALUES[3, 0, :8])


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("export in.h5", 2, "needs an output"),
        ("export in.h5 -o out.h5 --colour", 2, "--colour"),
        ("export in.h5 -o out.h5 --select 1:x", 2, "'x'"),
        ("export in.h5 -o out.h5 --select 1 --select 2", 2, "twice"),
        ("export in.h5 -o out.h5 --start one", 2, "--start"),
        ("export in.h5 -o out.h5 --start 1", 2, "which axes"),
        ("export in.h5 -o out.h5 --layout FHW", 1, "3 letters"),
        ("export in.h5 -o out.h5 --squeeze C", 1, "no labels"),
        ("export in.h5 -o out.h5 --squeeze 0", 1, "12 elements"),
        ("export in.h5 -o out.h5 --expect ?,224,224", 1, "?x224x224"),
        ("export in.h5 -o out.h5 --dtype bool", 1, "does not fit"),
        ("export in.h5 -o out.h5 --recipe absent.json", 1, "absent.json"),
        ("export in.h5 -o in.h5 --overwrite --save-recipe r.json", 1, "source"),
        ("export in.h5 -o out.h5 --cast clip", 2, "needs a `dtype`"),
        ("export in.h5 -o out.h5 --save-recipe out.h5", 2, "different names"),
        (f"export in.h5 -o {'x' * 300}.h5", 1, "cannot be written"),
        ("info in.h5:/data", 1, "FILE::/path"),
        ("help exprot", 2, "info, export, doctor; got 'exprot'"),
        ("info absent.h5", 1, "absent.h5"),
        ("info in.h5::/absent", 1, "/absent"),
    ],
)
def test_error_sets_exit_status_and_names_the_cause(command, status, cause, capsys):
    assert main(command.split()) == status
    assert cause in capsys.readouterr().err
    assert os.listdir() == ["in.h5"]


@pytest.mark.parametrize("command", [[], ["info"], ["export"], ["doctor"]], ids=str)
def test_help_command_matches_the_help_option(command, capsys):
    outputs = []
    for arguments in (["help", *command], [*command, "--help"]):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert outputs[0].startswith(" ".join(["usage: slabcut", *command]))


def test_existing_output_is_replaced_only_with_overwrite():
    command = ["export", "in.h5", "-o", "out.npy"]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 1, 0]


def test_dry_run_saves_a_reusable_recipe(capsys):
    options = "--layout FCHW --select H=25%:75% --squeeze C"
    assert main(f"export in.h5 {options} -o out.h5 --dry-run --save-recipe r.json".split()) == 0
    output = capsys.readouterr().out
    assert "axis 2 (H): 5:15 of 20" in output
    assert "out.h5: FHW 12x10x30 uint16" in output
    assert sorted(os.listdir()) == ["in.h5", "r.json"]
    assert main(["export", "in.h5", "--recipe", "r.json", "--select", "F=1", "-o", "out.h5"]) == 0
    assert_bitwise_equal(read_hdf5("out.h5"), VALUES[1, 0, 5:15])


def test_info_prints_tree_details_and_json(capsys):
    with h5py.File("in.h5", "r+") as file:
        file["data"].attrs["note"] = "a\x1b[31mb"
        file["group/loop"] = file["/"]
        file["group/broken"] = h5py.SoftLink("/nowhere")
        file[b"caf\xe9"] = 1
    assert main(["info", "in.h5"]) == main(["info", "in.h5::/data"]) == 0
    output = capsys.readouterr().out
    for expected in (
        "12x1x20x30 uint16",
        "chunks 1x1x20x30",
        "shuffle, gzip 4",
        " : 1",
        "same as /",
        "/nowhere",
        r"caf\xe9",
        r"a\x1b[31mb",
    ):
        assert expected in output
    assert main(["info", "in.h5", "--json"]) == 0
    data = next(entry for entry in json.loads(capsys.readouterr().out)["objects"] if entry["path"] == "/data")
    assert (data["shape"], data["filters"]) == ([12, 1, 20, 30], ["shuffle", "gzip 4"])


def test_export_never_imports_qt():
    code = "import sys; from slabcut.app.main import main; main('export in.h5 -o o.h5'.split()); print(*sys.modules)"
    assert "PySide6" not in subprocess.check_output([sys.executable, "-c", code], text=True)
    assert_bitwise_equal(read_hdf5("o.h5"), VALUES)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_export_leaves_no_output(stop_signal):
    endless_options = ["--axes", "0", "--end", "10000000000", "--out-of-bounds", "pad", "--chunks", "1000,1,20,30"]
    restore_interrupt = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 - a background job ignores it
    command = [*SLABCUT_COMMAND, "export", "in.h5", "-o", "out.h5", *endless_options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_interrupt) as process:
        while process.poll() is None and sum(entry.stat().st_size for entry in os.scandir()) < 100_000:
            time.sleep(0.01)
        process.send_signal(stop_signal)
        assert process.communicate()[1] == "slabcut: Interrupted.\n"
    assert os.listdir() == ["in.h5"]


CHAINS = {
    "options": lambda view: (
        view.with_layout("FCHW").select("F=-3:").squeeze(axis_names="C").expect((None, 20, 30), "u2")
    ),
    "inline": lambda view: (
        view.squeeze_all().astype("f4").slice(axes=0, start=-1, out_of_bounds_policy="pad", fill_values=np.nan)
    ),
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("name", ['it\'s $(a) "b" `c`\\ ::é\n!.h5', "caf\udce9.h5"])
def test_generated_command_and_code_export_the_same_data(chain, name, monkeypatch):
    dataset = "/a 'b' $c::d"
    with h5py.File(name, "w") as file:
        file[dataset] = VALUES
    view = CHAINS[chain](from_array(VALUES))
    command = format_shell_command(name, dataset, view.recipe, f"shell {name}")
    assert ("--recipe" in command) == (chain == "inline")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    subprocess.run(["sh", "-c", command.encode()], check=True, capture_output=True)
    subprocess.run(
        [sys.executable, "-c", format_python_code(name, dataset, view.recipe, f"python {name}").encode()], check=True
    )
    for output in (f"shell {name}", f"python {name}"):
        assert_bitwise_equal(read_hdf5(output), view.read())
        with h5py.File(output) as file:
            assert Recipe.from_json(file["data"].attrs["slabcut_recipe"]) == view.recipe


def test_export_loads_plugins_for_virtual_dataset_sources():
    write_hdf5("part.h5", VALUES, (1, 1, 20, 30), FAST_PIPELINES["bitshuffle-lz4"])
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[...] = h5py.VirtualSource("part.h5", "data", VALUES.shape)
    with h5py.File("master.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    # In a subprocess, because this process has already loaded hdf5plugin.
    subprocess.run([*SLABCUT_COMMAND, "export", "master.h5", "-o", "out.npy"], check=True)
    assert_bitwise_equal(np.load("out.npy"), VALUES)
