"""The plan of a whole file, its links and patterns, and the safety of its export."""

import gc
import threading

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slabcut import (
    CancelledError,
    DamagedChunkError,
    OutputExistsError,
    SlabcutError,
    SourceChangedError,
    UsageError,
    export_many,
    from_array,
    open_dataset,
    open_file,
)
from slabcut.engine.formats.hdf5.writer import dataset_encoder, file_writer, object_copier
from support.helpers import (
    assert_raises_without_changes,
    capture_read_paths,
    corrupt_chunk,
    create_sample,
    limit_file_size,
)

FRAMES = create_sample((12, 6, 8))
POSES = np.arange(24.0).reshape(12, 2)


@pytest.fixture
def source_path(tmp_path):
    with h5py.File(path := tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", data=FRAMES, chunks=(2, 6, 8), compression="gzip")
        file.update({"robot/pose": POSES, "robot/name": "arm", "calibration": np.arange(12), "gain": FRAMES[0] / 2})
    return path


@pytest.fixture
def file(source_path):
    with open_file(source_path, layout="FHW") as view:
        yield view


def test_equal_length_is_only_proposed(file, tmp_path):
    view = file.select("F=2:5")
    assert {entry.path: entry.link for entry in view.plan().proposals} == {"/calibration": "F", "/robot/pose": "F?"}
    with assert_raises_without_changes(tmp_path, SlabcutError, r"(?s)/robot/pose=F\?.*--link auto"):
        view.export(tmp_path / "out.h5")
    with pytest.raises(SlabcutError, match="equal length"):
        view["/robot/pose"]
    assert view["/gain"].shape == (6, 8)


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        (["auto"], (3, 3)),
        ([" None "], (12, 12)),
        (["/calibration=none", "auto"], (12, 3)),
        (["/robot = f ?", "none"], (12, 3)),
        ([{"pose": "0,?", "/cal*": "auto"}], (3, 3)),
    ],
)
def test_links_decide_what_is_cut(file, links, expected):
    view = file.select("F=2:5").link(*links)
    assert (len(view["calibration"]), len(view["/robot/pose"])) == expected


def test_ambiguous_proposal_is_not_accepted_automatically(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as source:
        source.update(data=np.zeros((4, 4)), profile=np.arange(4))
    with open_file(tmp_path / "in.h5", layout="HW") as file:
        with pytest.raises(SlabcutError, match="/profile=H or W"):
            file.select("H=1:").link("auto").export(tmp_path / "out.h5")
        assert file.select("H=1:").link("/profile=H")["/profile"].read().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file: file.link("/robot/pose=FH"), "pairs 2 elements with the 6 of H"),
        (lambda file: file.link("/robot/pose=F"), "each of the dataset's 2 axes"),
        (lambda file: file.link("/robot/pose=Q?"), "names Q, but /data has F, H, W"),
        (lambda file: file.link("/data=none"), "is the main dataset"),
        (lambda file: file.link("/robot/pose"), "PATH=AXES"),
        (lambda file: file.exclude("/robots"), "matches nothing"),
        (lambda file: file.include(" "), "not blank"),
        (lambda file: file.select("None, ..."), "adds neither axes nor padding"),
    ],
)
def test_invalid_request_names_its_cause(file, edit, message):
    with pytest.raises(SlabcutError, match=message):
        edit(file).plan()


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (["/robot"], [], {"/robot/name", "/robot/pose"}),
        (["/*a*"], ["gain"], {"/data", "/calibration"}),
        ([], ["/**/n*", "/c*", "/gain/"], {"/data", "/robot/pose"}),
    ],
)
def test_patterns_choose_objects(file, tmp_path, include, exclude, expected):
    view = file.include(*include).exclude(*exclude)
    report = view.export(tmp_path / "out.h5")
    with open_file(tmp_path / "out.h5") as output:
        assert set(output) == set(view) == expected
        assert "/gain" in output.tree.get_string("/", "slabcut_dropped")
    assert any("/gain" in message for message in report.messages)


def test_plan_table_shows_actions_shapes_links_and_methods(file):
    lines = str(file.bin(F=4, method="max").link("/robot/pose=F?").exclude("calibration").plan()).splitlines()
    assert [line.split() for line in lines] == [
        ["action", "object", "source", "output", "link", "method", "note"],
        ["drop", "/calibration", "12", "excluded"],
        ["cut", "/data", "12x6x8", "3x6x8", "FHW", "(main)", "max"],
        ["copy", "/gain", "6x8", "6x8"],
        ["copy", "/robot/name", "scalar", "scalar"],
        ["cut", "/robot/pose", "12x2", "3x2", "F?", "(user)", "max"],
    ]


def create_indexers(size):
    bounds = st.none() | st.integers(-size, size)
    ranges = st.builds(slice, bounds, bounds, st.sampled_from([1, 2, -1, -3]))
    return ranges | st.lists(st.integers(0, size - 1), min_size=1, max_size=5)


@settings(max_examples=25)
@given(
    frames=create_indexers(12), columns=create_indexers(8), later=st.sampled_from([np.s_[:], np.s_[::-1], np.s_[1::2]])
)
def test_chained_selections_equal_numpy(tmp_path_factory, frames, columns, later):
    directory = tmp_path_factory.mktemp("chain")
    with h5py.File(directory / "in.h5", "w") as source:
        source.create_dataset("data", data=FRAMES, compression="lzf")  # streamed, unlike the other two
        source.update(pose=POSES, gain=FRAMES[0])
    with open_file(directory / "in.h5", layout="FHW") as file:
        file.select(F=frames, W=columns).select(F=later).link("auto").export(directory / "out.h5", verify=True)
    with h5py.File(directory / "out.h5") as output:
        np.testing.assert_array_equal(output["data"][()], FRAMES[frames][later][..., columns])
        np.testing.assert_array_equal(output["pose"][()], POSES[frames][later])
        np.testing.assert_array_equal(output["gain"][()], FRAMES[0][:, columns])


def test_text_takes_the_first_of_each_bin_and_is_dropped_by_a_reduction(file, source_path):
    with h5py.File(path := source_path.with_name("text.h5"), "w") as source:
        source.update(data=FRAMES, names=np.array(list("abcdefghijkl"), "S"), is_valid=np.arange(12) == 6)
    with open_file(path, layout="FHW") as view:
        binned = view.link("auto").bin(F=5)
        assert (binned["names"].read().tolist(), binned["is_valid"].read().tolist()) == ([b"a", b"f"], [False, True])
        assert any("incomplete" in text or "dropped" in text for text in binned.export(path.with_name("o.h5")).messages)
        with pytest.raises(SlabcutError, match="/names is dropped: it is not numeric"):
            view.link("auto").reduce("mean", axis_names="F")["names"]


def test_dimension_that_the_main_variable_lacks_and_a_short_record_variable(tmp_path):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as source:
        for name, size in {"time": None, "level": 3, "x": 50}.items():
            source.createDimension(name, size)
        source.createVariable("level", "f4", ("level",))[:] = [1000, 850, 500]
        source.createVariable("surface", "f4", ("time", "x"))[:4] = 1
        source.createVariable("profile", "i2", ("time", "level"))[:2] = [[1, 2, 3], [4, 5, 6]]
        source.createVariable("unwritten", "f8", ("time",))
    with open_file(tmp_path / "in.nc") as file:
        file.select("time=1:3, level.value=500:850").export(tmp_path / "out.h5", verify=True)
    with netCDF4.Dataset(tmp_path / "out.h5") as output:
        assert {name: len(dimension) for name, dimension in output.dimensions.items()} == {
            "time": 2,
            "level": 2,
            "x": 50,
        }
        assert output.dimensions["time"].isunlimited()
        assert (output["profile"][:].tolist(), output["unwritten"][:].tolist()) == (
            [[5, 6], [None, None]],
            [None, None],
        )


def test_whole_chunks_of_a_large_dataset_are_copied_and_small_ones_take_their_own_paths(
    file, tmp_path, monkeypatch, set_config
):
    set_config(max_small_dataset_bytes=POSES.nbytes)
    monkeypatch.delattr(dataset_encoder, "split_into_chunks")
    with capture_read_paths() as read_paths:
        file.select("F=4:10").link("auto").export(tmp_path / "out.h5")
    assert {"small dataset", "object copy"} <= set(read_paths)
    with h5py.File(tmp_path / "out.h5") as output:
        np.testing.assert_array_equal(output["data"], FRAMES[4:10])


def test_storage_options_apply_to_the_linked_datasets(file, tmp_path):
    file.select("F=1:").link("auto").export(tmp_path / "out.h5", compression="gzip:9", chunks=(3, 2, 8))
    with h5py.File(tmp_path / "out.h5") as output:
        assert (output["data"].chunks, output["data"].compression_opts) == ((3, 2, 8), 9)
        assert (output["robot/pose"].compression_opts, output["robot/name"].compression) == (9, None)


def test_progress_reaches_its_total_and_a_cancelled_export_leaves_nothing(file, tmp_path):
    cancel, calls = threading.Event(), []
    with assert_raises_without_changes(tmp_path, CancelledError, None):
        file.export(tmp_path / "out.h5", progress=lambda *_: cancel.set(), cancel=cancel)
    file.export(tmp_path / "out.h5", progress=lambda *counts: calls.append(counts), verify=True)
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] > 2 * FRAMES.nbytes


def test_verification_finds_a_wrong_small_dataset(file, tmp_path, monkeypatch):
    read = file_writer.read_small_selection
    monkeypatch.setattr(object_copier, "read_small_selection", lambda *arguments: read(*arguments)[::-1].copy())
    with assert_raises_without_changes(tmp_path, SlabcutError, "/calibration: The output reads back differently"):
        file.select("F=1:").link("auto").export(tmp_path / "out.h5", verify=True)


@pytest.mark.parametrize("max_small_bytes", [0, 2**18])
def test_damaged_chunk_leaves_no_output(source_path, tmp_path, set_config, max_small_bytes):
    set_config(max_small_dataset_bytes=max_small_bytes)
    corrupt_chunk(source_path, (2, 0, 0))
    with open_file(source_path) as file:
        with assert_raises_without_changes(tmp_path, DamagedChunkError, "/data"):
            file.select("1:").link("none").export(tmp_path / "out.h5")
        assert file.select("4:").link("none").export(tmp_path / "out.h5", verify=True).shape == (8, 6, 8)


def test_only_an_earlier_export_is_replaced(file, source_path, tmp_path):
    file.export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["results"] = 1
    for name, options, error_type, message in (
        ("out.h5", {}, OutputExistsError, "exists"),
        ("other.h5", {"overwrite": True}, SlabcutError, "holds other data"),
        ("in.h5", {"overwrite": True}, SlabcutError, "source"),
        ("out.npy", {}, UsageError, "holds one array"),
        ("new.h5::/group", {}, UsageError, "keeps its own paths"),
        ("new.nxs", {}, SlabcutError, "has no NXentry"),
    ):
        with assert_raises_without_changes(tmp_path, error_type, message):
            file.export(tmp_path / name, **options)
    assert file.select("F=0").link("none").export(tmp_path / "out.h5", overwrite=True).shape == (6, 8)
    with source_path.open("ab") as stream:
        stream.write(b"more")
    with assert_raises_without_changes(tmp_path, SourceChangedError, "has changed"):
        file.export(tmp_path / "new.h5")


@pytest.mark.parametrize("max_bytes", [100, 3000, 6000])
def test_full_disk_leaves_no_output(file, tmp_path, max_bytes):
    with assert_raises_without_changes(tmp_path, SlabcutError, "out.h5"), limit_file_size(max_bytes):
        file.select("F=1:").link("auto").export(tmp_path / "out.h5")


def test_stack_with_a_new_axis_becomes_one_dataset(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as source:
        source.update({f"run/step_{index}/image": frame for index, frame in enumerate(FRAMES[:3])})
    with open_file(tmp_path / "in.h5", "/run/step_*/image") as file:
        report = file.select("1:, 2:4").export(tmp_path / "out.h5", verify=True)
    assert report.losses == ("The parts of the stack leave their groups, and become the one dataset /run/stack.",)
    with h5py.File(tmp_path / "out.h5") as output:
        np.testing.assert_array_equal(output["run/stack"], FRAMES[1:3, 2:4])
        assert not output["run/step_0"].keys()


def test_export_protects_the_file_of_its_mask(tmp_path, file):
    from_array(FRAMES[0] % 2).export(mask_path := tmp_path / "mask.h5")
    with open_dataset(mask_path) as mask_view:
        for mask in (f"{mask_path}::/data", mask_view):
            with assert_raises_without_changes(tmp_path, SlabcutError, "is a source"):
                file.mask(mask).astype("f4").export(mask_path, overwrite=True)


def test_resume_notices_a_changed_mask(tmp_path, source_path, file):
    mask_path = tmp_path / "mask.h5"
    recipe = file.mask(f"{mask_path}::/data").astype("f4").recipe
    statuses = []
    for mask in (FRAMES[0] % 2, None, FRAMES[0] % 3):
        if mask is not None:
            from_array(mask).export(mask_path, overwrite=True)
        report = export_many(
            [source_path], tmp_path / "{stem}_out.h5", recipe, skip_existing=True, overwrite=True, workers=0
        )
        statuses.append(report.outcomes[0].status)
    assert statuses == ["written", "skipped", "written"]


def test_bin_by_one_keeps_packed_values_true(tmp_path, source_path):
    with h5py.File(source_path, "r+") as source:
        source["data"].attrs["scale_factor"] = 0.5
    with open_file(source_path, layout="FHW") as file:
        file.select("F=2:8").bin(H=1).link("none").export(tmp_path / "out.h5")
    with open_dataset(tmp_path / "out.h5", "data") as view:
        np.testing.assert_array_equal(view.with_values("physical").read(), FRAMES[2:8] * 0.5)


def test_filter_refuses_a_main_dataset_that_is_neither_named_nor_kept(file):
    with pytest.raises(SlabcutError, match="main dataset /data, which the output does not keep"):
        file.include("pose").filter("mean > 1").plan()


def test_dry_run_lists_dropped_metadata(tmp_path, source_path):
    with h5py.File(source_path, "r+") as source:
        source["data"].attrs["max"] = 1
    with open_dataset(source_path, "data") as view:
        assert view[:2].export(tmp_path / "out.h5", dry_run=True).dropped == ("max",)


@pytest.mark.parametrize("storage", ["external link", "read by libhdf5"])
def test_plan_retains_no_dataset_with_its_own_file_or_chunk_cache(tmp_path, storage):
    array_count = 6
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["data"] = FRAMES
        for index in range(array_count):
            if storage == "external link":
                with h5py.File(tmp_path / f"part_{index}.h5", "w") as part:
                    part["values"] = POSES
                file[f"group_{index}/values"] = h5py.ExternalLink(f"part_{index}.h5", "/values")
            else:
                file.create_dataset(f"group_{index}/values", data=POSES, scaleoffset=0)
    with open_file(tmp_path / "in.h5", "/data", layout="FHW") as file:
        gc.collect()
        initial_count = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET)
        plan = file.bin(F=2).link("auto").plan()
        assert plan.entries["/group_0/values"].shape == (6, 2)
        gc.collect()
        assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET) - initial_count <= 1
