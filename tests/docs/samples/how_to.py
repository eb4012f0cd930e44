"""The sample files for the how-to pages."""

from support import how_to_files

SAMPLES = {
    "thaumatin/": how_to_files.write_diffraction_run,
    "embryo.h5": how_to_files.write_time_lapse,
    "daily/": how_to_files.write_monthly_files,
    "pick/": how_to_files.write_robot_episodes,
}
