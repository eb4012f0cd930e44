"""Generates the demo file: fluorescent cells that drift, with a peak in brightness near the middle frame."""

from pathlib import Path

import numpy as np

from slabcut.engine import from_array

_FRAME_COUNT, _HEIGHT, _WIDTH, _CELL_COUNT, _CELL_RADIUS = 60, 384, 512, 26, 44


def write_demo(path: Path) -> None:
    """Write the demo sequence (FCHW, uint16, gzip) to the HDF5 file `path`, replacing it if it exists."""
    rng = np.random.default_rng(11)
    frames = np.zeros((_FRAME_COUNT, _HEIGHT + 2 * _CELL_RADIUS, _WIDTH + 2 * _CELL_RADIUS), np.float32)
    for _ in range(_CELL_COUNT):
        cell, phase = _render_cell(rng), rng.uniform(0, 2 * np.pi)
        center = rng.uniform((20, 20), (_HEIGHT - 20, _WIDTH - 20))
        peak_frame = 22 + np.hypot(*(center - (_HEIGHT / 2, _WIDTH / 2))) / 14
        for index, frame in enumerate(frames):
            angle = phase + 2 * np.pi * index / _FRAME_COUNT
            top, left = (center + 18 * np.array([np.sin(angle), np.cos(angle + phase)])).astype(int)
            brightness = 1 + 0.8 * np.exp(-(((index - peak_frame) / 5) ** 2))
            frame[top : top + 2 * _CELL_RADIUS, left : left + 2 * _CELL_RADIUS] += cell * brightness
    noise = rng.integers(0, 24, (_HEIGHT + _FRAME_COUNT, _WIDTH), np.uint16)
    values = (100 + frames[:, _CELL_RADIUS:-_CELL_RADIUS, _CELL_RADIUS:-_CELL_RADIUS]).astype(np.uint16)
    for index, frame in enumerate(values):
        frame += noise[index : index + _HEIGHT]
    from_array(values[:, None], "FCHW").export(path, compression="gzip:1", chunks=(1, 1, 128, 128), overwrite=True)


def _render_cell(rng: np.random.Generator) -> np.ndarray:
    """Return a square image of one random cell: a bright membrane around a faint body with a nucleus."""
    y, x = np.mgrid[-_CELL_RADIUS:_CELL_RADIUS, -_CELL_RADIUS:_CELL_RADIUS].astype(np.float32)
    angle, size = np.arctan2(y, x), rng.uniform(15, 29)
    outline = size * (1 + 0.14 * np.sin(2 * angle + rng.uniform(0, 6)) + 0.06 * np.sin(3 * angle + rng.uniform(0, 6)))
    radius = np.hypot(y, x) / outline
    nucleus = np.hypot(y - rng.uniform(-4, 4), x - rng.uniform(-4, 4)) / (0.34 * size)
    intensity = 0.55 * np.exp(-(((radius - 1) / 0.09) ** 2)) + 0.25 * np.exp(-(radius**6)) + 0.7 * np.exp(-(nucleus**4))
    return np.asarray(rng.uniform(900, 1700) * intensity, np.float32)
