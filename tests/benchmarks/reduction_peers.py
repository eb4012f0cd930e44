"""The reduction jobs with an h5py loop, Dask and LiberTEM. `reductions.py` runs this in the peers' environment.

The arguments are a file, a job, the number of rounds and a path for the result. It prints each peer's best seconds.
"""

import json
import os
import sys
import time

import h5py
import hdf5plugin  # noqa: F401 - it registers the filters
import numpy as np

JOBS = ("max", "sum", "mean", "frame mean", "bin 2x2")


def _get_sum_dtype(data):
    return "f8" if data.dtype.kind == "f" else "u4"


def _bin_frames(frames):
    rows = frames[:, : frames.shape[1] // 2 * 2, : frames.shape[2] // 2 * 2].astype("f4", copy=False)
    rows = rows[:, ::2] + rows[:, 1::2]
    return (rows[..., ::2] + rows[..., 1::2]) * np.float32(0.25)


def run_h5py_loop(path, job):
    """Read one row of chunks at a time, and reduce it with NumPy."""
    with h5py.File(path) as file:
        data = file["data"]
        starts = range(0, len(data), data.chunks[0])
        slabs = (data[start : start + data.chunks[0]] for start in starts)
        if job == "frame mean":
            return np.concatenate([slab.mean((1, 2), "f8") for slab in slabs])
        if job == "bin 2x2":
            result = np.empty((len(data), data.shape[1] // 2, data.shape[2] // 2), "f4")
            for start, slab in zip(starts, slabs, strict=True):
                result[start : start + len(slab)] = _bin_frames(slab)
            return result
        operation = np.maximum if job == "max" else np.add
        result = np.zeros(data.shape[1:], data.dtype if job == "max" else _get_sum_dtype(data))
        for slab in slabs:
            for frame in slab:
                operation(result, frame, out=result)
        return result / len(data) if job == "mean" else result


def run_dask(path, job):
    import dask.array as da

    with h5py.File(path) as file:
        array = da.from_array(file["data"], chunks=(file["data"].chunks[0], -1, -1))
        if job == "bin 2x2":
            return da.coarsen(np.mean, array.astype("f4"), {1: 2, 2: 2}, trim_excess=True).compute()
        results = {
            "max": array.max(0),
            "sum": array.sum(0, _get_sum_dtype(array)),
            "mean": array.mean(0, "f8"),
            "frame mean": array.mean((1, 2), "f8"),
        }
        return results[job].compute()


def create_libertem_runner():
    """Return the function that runs a job with LiberTEM's sum functions, on its threaded executor."""
    from libertem.api import Context
    from libertem.udf.sum import SumUDF
    from libertem.udf.sumsigudf import SumSigUDF

    context = Context.make_with("threads", cpus=len(os.sched_getaffinity(0)))

    def run_libertem(path, job):
        dataset = context.load("hdf5", path=path, ds_path="/data")
        result = context.run_udf(dataset, SumSigUDF() if job == "frame mean" else SumUDF())["intensity"].data
        return result / {"sum": 1, "mean": dataset.shape.nav.size, "frame mean": dataset.shape.sig.size}[job]

    return run_libertem


def main(path, job, round_count, result_path):
    peers = {"h5py loop": run_h5py_loop, "Dask": run_dask}
    if job in ("sum", "mean", "frame mean"):  # it has no built-in function for the others
        peers["LiberTEM"] = create_libertem_runner()
    best_seconds, expected = dict.fromkeys(peers, float("inf")), np.load(result_path, mmap_mode="r")
    for _ in range(int(round_count)):
        for name, run in peers.items():
            start_time = time.perf_counter()
            result = run(path, job)
            best_seconds[name] = min(best_seconds[name], time.perf_counter() - start_time)
            assert np.allclose(result[::7], expected[::7], 1e-3), f"{name} and slabcut differ"
    print(json.dumps(best_seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
