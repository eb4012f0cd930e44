"""The sample files for docs/whole-files.md."""

from support.whole_files import write_aloha_episode, write_eiger_run


def write_episodes(directory):
    (directory / "aloha").mkdir()
    for index in range(2):
        write_aloha_episode(directory / "aloha" / f"episode_{index}.hdf5", is_compressed=True, frame_count=24 + index)


SAMPLES = {"lysozyme/": lambda directory: write_eiger_run(directory / "lysozyme"), "aloha/": write_episodes}
