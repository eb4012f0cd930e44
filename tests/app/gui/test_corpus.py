"""Every tree item of every public file can be selected and displays content.

By default, one item is tested per shape and dtype in a file. `--hypothesis-profile thorough` tests all items.
"""

import h5py
import pytest

from slabcut.engine.formats.hdf5.paths import encode_path
from support.helpers import CORPUS_DIRECTORY, requires_corpus

CORPUS_PATHS = [path for path in sorted(CORPUS_DIRECTORY.rglob("*.*")) if h5py.is_hdf5(path)]
WINDOW_COUNT = 8  # creating a window takes longer than checking most files


def iter_leaf_items(driver, item, ancestors=()):
    """Expand `item` recursively and yield its non-group descendants.

    `ancestors` identifies groups, to stop at cycles.
    """
    with h5py.File(item.node.file) as file:
        group = file[encode_path(item.node.entry.path)]
        identity = (group.file.filename, h5py.h5o.get_info(group.id).addr)
    if identity in ancestors:
        return
    item.setExpanded(True)
    driver.wait_until_idle()
    while item.childCount() and (last_child := item.child(item.childCount() - 1)).next_page_start is not None:
        driver.select_item(last_child)
    for child in map(item.child, range(item.childCount())):
        if child.node.entry.kind == "group":
            yield from iter_leaf_items(driver, child, (*ancestors, identity))
        else:
            yield child


def describe_source_pane(driver):
    """Paint the source pane, and return its kind of content or its message. Return "" if it is empty."""
    pane = driver.viewer_area.source
    pane.current_page.grab()
    if pane.current_page is pane.canvas:
        return "image" if pane.canvas.tiles else ""
    if pane.current_page is pane.table:
        return "table" if driver.get_cell_text(0, 0) is not None else ""
    if pane.current_page is pane.message:
        return pane.message.text()
    if pane.current_page is vars(pane).get("curves"):
        return "curves" if pane.curves.plot.curves else ""
    return "plot" if len(pane.plot.curve.x) else ""


def check_file(driver, path, thorough_mode):
    """Open `path`, and assert that its items display content: all in `thorough_mode`, or else one per signature."""
    driver.open_source(path)
    assert describe_source_pane(driver), path
    tested_signatures = set()
    for item in list(iter_leaf_items(driver, driver.find_tree_item(path.name))):
        entry = item.node.entry
        signature = entry.shape, str(entry.dtype), entry.kind
        if signature in tested_signatures and not thorough_mode:
            continue
        tested_signatures.add(signature)
        driver.select_item(item)
        description = describe_source_pane(driver)
        assert description, (path, entry.path)
        assert "Internal error" not in description + driver.window.banner.label.text(), (path, entry.path)
        if entry.kind == "dataset" and entry.shape is not None:
            assert driver.document.dataset.path == entry.path


@requires_corpus
@pytest.mark.parametrize("first_index", range(WINDOW_COUNT))
def test_every_dataset_displays_content(driver, first_index, thorough_mode):
    for path in CORPUS_PATHS[first_index::WINDOW_COUNT]:
        check_file(driver, path, thorough_mode)
        driver.trigger_action("Close file")
        assert not driver.window.browser.files
