"""The sample files for docs/netcdf.md."""

from support.climate_files import write_model_output


def write_months(directory):
    (directory / "model").mkdir()
    for month in range(1, 13):
        write_model_output(directory / "model" / f"tas_2001{month:02}.nc", month)


SAMPLES = {"model/": write_months}
