"""The file that the tour exports, which its last step uses."""

from support.helpers import DEFLATE, create_sample, write_hdf5

SAMPLES = {
    "cells.h5": lambda directory: write_hdf5(
        directory / "cells.h5", create_sample((12, 224, 256)), True, [DEFLATE], "FHW"
    )
}
