"""Logs which read path served a read. A fast path that declines gives the same values, so only this shows it."""

import logging

READ_PATH_LOGGER = logging.getLogger("slabcut.read_path")


def record_read_path(name: str) -> None:
    """Log `name`, such as "native loop", at DEBUG level on the logger `slabcut.read_path`."""
    READ_PATH_LOGGER.debug(name)
