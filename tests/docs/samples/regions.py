"""The sample file for docs/regions.md."""

from support.cell_files import write_cell_time_lapse

SAMPLES = {"timelapse.h5": lambda directory: write_cell_time_lapse(directory / "timelapse.h5")}
