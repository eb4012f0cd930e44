"""Channel-last stacks are written with one page per channel, which is how ImageJ reads them."""

import numpy as np
import pytest
import tifffile

from slabcut.engine import from_array
from support.helpers import assert_bitwise_equal, create_sample


@pytest.mark.parametrize(("dtype", "compression"), [("u1", "none"), ("u2", "none"), ("f4", "gzip")])
@pytest.mark.parametrize(
    ("layout", "shape", "order", "page_counts"),
    [
        ("NHWC", (4, 6, 7, 2), (0, 3, 1, 2), (4, 1, 2)),
        ("NFHWC", (4, 3, 6, 7, 5), (0, 1, 4, 2, 3), (12, 1, 5)),
        ("DNHWC", (4, 3, 6, 1, 2), (1, 0, 4, 2, 3), (3, 4, 2)),
    ],
)
def test_axes_that_imagej_lacks_become_frames(tmp_path, layout, shape, order, page_counts, dtype, compression):
    values = create_sample(shape, dtype)
    from_array(values, layout).export(tmp_path / "out.tif", compression=compression, verify=True)
    expected = values.transpose(order)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert_bitwise_equal(file.asarray(), expected)
        pages = np.stack([page.asarray() for page in file.pages])
        description = file.pages[0].tags.getall("ImageDescription")[-1].value
    assert_bitwise_equal(pages, expected.reshape(-1, *expected.shape[-2:]))
    entries = dict(line.split("=") for line in description.splitlines())
    assert tuple(int(entries[key]) for key in ("frames", "slices", "channels")) == page_counts
