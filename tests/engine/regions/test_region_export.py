"""Named regions give NumPy's values, and decode each chunk once, from Python, the command line and batches."""

import pickle
import shutil
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slabcut
from slabcut import CancelledError, OutputExistsError, Recipe, SlabcutError, UsageError
from slabcut.app.main import main
from slabcut.engine.formats.hdf5.chunk_store import Hdf5ChunkStore
from support.cell_files import write_cell_time_lapse
from support.helpers import assert_raises_without_changes, corrupt_chunk, create_sample, read_hdf5, write_hdf5

REGIONS = {"a": "H=0:20, W=0:20", "b": "H=10:30, W=12:40", "c d": "H=26:40, W=3:9"}
KEYS = {"a": np.s_[..., 0:20, 0:20], "b": np.s_[..., 10:30, 12:40], "c d": np.s_[..., 26:40, 3:9]}
OPTIONS = [token for name, text in REGIONS.items() for token in ("--region", f"{name}={text}")]
VALUES = create_sample((6, 40, 48), noise=True)


@pytest.fixture
def view(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hdf5("in.h5", VALUES, (2, 16, 16), labels="FHW", compression="gzip")
    with slabcut.open_dataset("in.h5") as source:
        yield source


@pytest.fixture
def fetch_counts(monkeypatch, set_config):
    """How often each HDF5 chunk was fetched, by store and coordinates."""
    counts, fetch_chunks = Counter(), Hdf5ChunkStore.fetch_chunks

    def count_chunks(store, chunk_coords, *arguments):
        counts.update((store, *coords) for coords in chunk_coords.tolist())
        return fetch_chunks(store, chunk_coords, *arguments)

    set_config(max_per_chunk_read_count=0, max_small_dataset_bytes=100)
    monkeypatch.setattr(Hdf5ChunkStore, "fetch_chunks", count_chunks)
    monkeypatch.setattr(Hdf5ChunkStore, "fetch_chunk", lambda *_: None)
    return counts


@pytest.mark.parametrize(("second_rows", "expected_fetch_count"), [(slice(36, 40), 2), (slice(2, 6), 1)])
def test_bitshuffle_chunks_are_shared_only_by_regions_with_nearby_rows(
    tmp_path, fetch_counts, second_rows, expected_fetch_count
):
    write_hdf5(tmp_path / "in.h5", VALUES, (1, 40, 48), labels="FHW", **hdf5plugin.Bitshuffle())
    with slabcut.open_dataset(tmp_path / "in.h5") as source:
        regions = {"a": "H=0:4, W=0:9", "b": f"H={second_rows.start}:{second_rows.stop}, W=20:29"}
        source.regions(regions).export(tmp_path / "{region}.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), VALUES[:, :4, :9])
    np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), VALUES[:, second_rows, 20:29])
    assert set(fetch_counts.values()) == {expected_fetch_count}


@pytest.mark.parametrize("spool_bytes", [0, 2**20])
@pytest.mark.parametrize(
    ("apply_steps", "compute_expected"),
    [
        (lambda view: view, lambda values: values),
        (lambda view: view.select(F=[5, 0, 0, 3]), lambda values: values[[5, 0, 0, 3]]),
        (lambda view: view.reduce("max", axis_names="F"), lambda values: values.max(0)),
        (lambda view: view.with_values("physical").transpose("WFH"), lambda values: values.transpose(2, 0, 1)),
    ],
)
def test_each_needed_chunk_is_decoded_once(view, fetch_counts, set_config, spool_bytes, apply_steps, compute_expected):
    set_config(max_memory_spool_bytes=spool_bytes)
    fractions = []
    report = apply_steps(view.regions(REGIONS)).export("{ Region }.h5", progress=lambda *pair: fractions.append(pair))
    for name, key in KEYS.items():
        np.testing.assert_array_equal(read_hdf5(f"{name}.h5"), compute_expected(VALUES[key]))
    assert set(fetch_counts.values()) == {1}
    assert len(fetch_counts) == 3 * 7  # no region touches two of the nine chunks of a plane
    assert list(report.regions) == list(REGIONS)
    assert fractions == sorted(fractions)
    assert fractions[-1][0] == fractions[-1][1]
    assert sorted(path.name for path in Path().iterdir()) == ["a.h5", "b.h5", "c d.h5", "in.h5"]


def create_indices_strategy(extent):
    ranges = st.builds(
        lambda start, size, step: list(range(extent))[start : start + size][::step],
        st.integers(0, extent - 1),
        st.integers(1, extent),
        st.sampled_from([1, 1, 2, 5, -1, -3]),
    )
    return ranges | st.lists(st.integers(0, extent - 1), min_size=1, max_size=5)


@settings(max_examples=25)
@given(st.lists(st.tuples(*map(create_indices_strategy, VALUES.shape)), min_size=2, max_size=4), st.booleans())
def test_any_selections_equal_numpy(view, set_config, selections, has_small_blocks):
    set_config(**dict.fromkeys(("block_bytes", "min_block_bytes"), 600 if has_small_blocks else 2**20))
    texts = {f"r{index}": "F={}, H={}, W={}".format(*lists) for index, lists in enumerate(selections)}
    view.regions(texts).export("{region}.npy", overwrite=True)
    for name, lists in zip(texts, selections, strict=True):
        np.testing.assert_array_equal(np.load(f"{name}.npy"), VALUES[np.ix_(*lists)])


def test_microscopy_pyramids_decode_raw_and_labels_once(tmp_path, fetch_counts):
    raw, _ = write_cell_time_lapse(tmp_path / "cells.h5", frame_count=1)
    with slabcut.open_file(tmp_path / "cells.h5", "/raw") as file:
        cells = file.regions({"a": "Y=:60, X=:60", "b": "Y=50:, X=40:"}).reduce("max", axis_names="Z")
        cells.export(tmp_path / "{region}.ome.zarr", pyramid=3)
    assert list(fetch_counts.values()) == [1] * 20
    with slabcut.open_dataset(tmp_path / "b.ome.zarr") as output:
        np.testing.assert_array_equal(output.read(), raw[..., 50:, 40:].max(1))


def test_whole_files_decode_raw_and_labels_once(tmp_path, fetch_counts):
    with h5py.File(tmp_path / "cells.h5", "w") as file:
        for name, values in {"raw": VALUES, "label": VALUES // 9}.items():
            file.create_dataset(name, data=values, chunks=(1, 40, 48), compression="gzip")
    with slabcut.open_file(tmp_path / "cells.h5", "/raw") as file:
        file.with_layout("FHW").regions(REGIONS).export(tmp_path / "{region}" / "cut.h5")
    assert list(fetch_counts.values()) == [1] * 12
    for name, key in KEYS.items():
        np.testing.assert_array_equal(read_hdf5(tmp_path / name / "cut.h5", "raw"), VALUES[key])
        np.testing.assert_array_equal(read_hdf5(tmp_path / name / "cut.h5", "label"), VALUES[key] // 9)


def test_verification_reads_the_source_and_a_full_disk_only_costs_time(view, fetch_counts, set_config, monkeypatch):
    assert view.regions(REGIONS).export("all.h5::/{region}", verify=True).verified
    assert min(fetch_counts.values()) == 2
    set_config(max_memory_spool_bytes=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.warns(UserWarning, match="too little free space"):
        view.regions(REGIONS).export("{region}.h5")
    np.testing.assert_array_equal(read_hdf5("b.h5"), read_hdf5("all.h5", "b"))


def test_filter_is_resolved_for_each_region(view):
    threshold = float(VALUES.mean())
    regions = pickle.loads(pickle.dumps(view.regions(REGIONS).filter(f"mean > {threshold}").on("cpu")))
    regions.export("{region}.npy")
    for name, key in KEYS.items():
        np.testing.assert_array_equal(np.load(f"{name}.npy"), VALUES[key][VALUES[key].mean((1, 2)) > threshold])


def test_invalid_request_or_cancellation_writes_nothing(view, tmp_path):
    regions, cancel = view.regions(REGIONS), threading.Event()
    with assert_raises_without_changes(tmp_path, UsageError, r"3 regions.* cut_\{region\}\.ome\.tif"):
        regions.export("cut.ome.tif")
    with assert_raises_without_changes(tmp_path, UsageError, "has no regions"):
        view.export("{region}.h5")
    with assert_raises_without_changes(tmp_path, SlabcutError, "Region in: .*is a source"):
        view.regions({"a": "H=:9", "in": "H=:9"}).export("{region}.h5", overwrite=True)
    with assert_raises_without_changes(tmp_path, CancelledError):
        regions.export("{region}.h5", progress=lambda *_: cancel.set(), cancel=cancel)
    Path("c d.npy").touch()
    with assert_raises_without_changes(tmp_path, OutputExistsError):
        regions.export("{region}.npy")
    with pytest.raises(UsageError, match="several regions"):
        regions.read()
    with pytest.raises(SlabcutError, match="Region b: "):
        view.regions({"a": "F=0", "b": "F=6"})


@pytest.mark.parametrize(
    "names",
    [
        ["../a"],
        ["a/b"],
        ["a\\b"],
        [".."],
        [" "],
        ["~"],
        ["C:a"],
        ["a."],
        ["NUL"],
        ["{stem}"],
        ["a\0"],
        ["a" * 61],
        ["Cell", "cell "],
        ["\u00e9", "e\u0301"],
        [1],
    ],
)
def test_unsafe_or_colliding_names_are_rejected(view, names):
    with pytest.raises(UsageError, match="name"):
        view.regions(names, ["H=:9"] * len(names))


def test_only_a_recipe_with_regions_has_version_2(view):
    recipe = view.regions(REGIONS).select("F=1:").recipe
    assert '"slabcut_recipe": 2' in recipe.to_json()
    assert Recipe.from_json(recipe.to_json()) == recipe
    assert recipe.split_regions()["b"] == view.select(REGIONS["b"]).select("F=1:").recipe
    assert '"slabcut_recipe": 1' in recipe.split_regions()["b"].to_json()


def test_stored_version_1_recipe_loads_and_saves_unchanged(tmp_path):
    stored_path = Path(__file__).with_name("version_1_recipe.json")
    (recipe := Recipe.load(stored_path)).save(tmp_path / "saved.json")
    assert (tmp_path / "saved.json").read_text() == stored_path.read_text()
    np.testing.assert_array_equal(
        slabcut.from_array(VALUES).apply(recipe).read(), VALUES[1::2, 10:18, 12:20].transpose(0, 2, 1)
    )


def test_command_line(view, capsys):
    assert main(["export", "in.h5", *OPTIONS, "--select", "F=1:", "--dry-run", "-o", "{region}.h5"]) == 0
    assert "region c d\n" in capsys.readouterr().out
    assert main(["export", "in.h5", *OPTIONS, "--select", "F=1:", "-o", "{region}.h5"]) == 0
    np.testing.assert_array_equal(read_hdf5("c d.h5"), VALUES[1:][KEYS["c d"]])
    for arguments, message in [
        ([*OPTIONS, "-o", "one.h5"], "needs {region}"),
        (["--region", "H=0:9, W=0:9", "-o", "one.h5"], "NAME=SELECTION"),
        (["--region", "H=0:9", "-o", "one.h5"], "NAME=SELECTION"),
        ([*OPTIONS, "--stack", "-o", "{region}.zarr"], "no regions"),
    ]:
        assert main(["export", "in.h5", *arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("scope", [[], ["--whole-file"]])
def test_batch_resumes_each_region(view, fetch_counts, capsys, scope):
    shutil.copy("in.h5", "in2.h5")
    command = ["export", "in.h5", "in2.h5", *OPTIONS, *scope, "-o", "out/{stem}_{region}.h5", "--workers", "0"]
    assert main(command) == 0
    assert list(fetch_counts.values()) == [1] * 2 * 21
    Path("out/in2_b.h5").unlink()
    assert main([*command, "--skip-existing"]) == 0
    assert "2 sources with 3 regions: 1 written, 5 skipped" in capsys.readouterr().out
    assert main([*command, "--overwrite"]) == 0
    np.testing.assert_array_equal(read_hdf5("out/in2_b.h5"), VALUES[KEYS["b"]])


def test_batch_fills_a_container_for_each_region_and_isolates_a_failure(view):
    shutil.copy("in.h5", "in2.h5")
    corrupt_chunk("in2.h5", (0, 32, 0))
    with pytest.raises(slabcut.BatchError) as error:
        slabcut.export_many("in*.h5", "out/{region}.h5::/{stem}", view.regions(REGIONS).recipe, workers=1)
    assert [(item.source, item.region) for item in error.value.report.failures] == [("in2.h5", "c d")]
    for name, stem in [("a", "in"), ("c d", "in"), ("b", "in2")]:
        np.testing.assert_array_equal(read_hdf5(f"out/{name}.h5", stem), VALUES[KEYS[name]])


def test_batch_runs_on_dask(view):
    distributed = pytest.importorskip("distributed")
    addresses = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    addresses["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **addresses) as cluster:
        recipe = view.regions(REGIONS).recipe
        slabcut.export_many("in.h5", "{region}.zarr", recipe, scheduler=cluster.scheduler_address)
    for name, key in KEYS.items():
        with slabcut.open_dataset(f"{name}.zarr") as output:
            np.testing.assert_array_equal(output.read(), VALUES[key])
