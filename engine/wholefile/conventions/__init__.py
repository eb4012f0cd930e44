"""Conventions that say which arrays of a file share dimensions, and which values a cut makes false.

To add one, write a module in this package and list its `FileConvention` in `CONVENTIONS`.
"""

from slabcut.engine.sources.tree import FileTree
from slabcut.engine.wholefile.conventions import (
    aloha,
    cf,
    dxchange,
    electron_microscopy,
    hdfeos,
    labels,
    nexus_detector,
    nexus_scan,
    nwb,
    nxdata,
    ome,
    robomimic,
    volume_levels,
)
from slabcut.engine.wholefile.conventions.base import FileConvention
from slabcut.engine.wholefile.dimensions import DECLARED, DimensionGraph

CONVENTIONS = (
    FileConvention(DECLARED, labels.link_labeled_axes, labels.update_axis_labels),
    FileConvention(DECLARED, nxdata.link_data_groups, nxdata.update_data_groups),
    FileConvention("CF", cf.link_variables, cf.update_variables),
    FileConvention("NeXus", nexus_scan.link_scan, nexus_detector.update_scan),
    FileConvention("DXchange", dxchange.link_projections, dxchange.update_projections),
    FileConvention("NWB", nwb.link_series, nwb.update_series),
    FileConvention("HDF-EOS5", hdfeos.link_grids, hdfeos.update_grids),
    FileConvention("calibration", electron_microscopy.link_calibrations, electron_microscopy.update_calibrations),
    FileConvention("ALOHA", aloha.link_episode, aloha.update_episode),
    FileConvention("robomimic", robomimic.link_demos, robomimic.update_demos),
    FileConvention("OME", ome.link_images, ome.update_images),
    FileConvention("volumes", volume_levels.link_volumes, volume_levels.drop_stale_levels),
    FileConvention("raw and labels", labels.link_segmentations, labels.report_projected_labels),
)
"""In the order in which they apply."""


def create_graph(tree: FileTree, *, all_demos: bool = False) -> DimensionGraph:
    """Return the dimension graph of `tree`, with the links, roles and main array that all conventions give it.

    With `all_demos`, a recipe applies to every episode even if the main array is named.
    """
    graph = DimensionGraph(tree)
    graph.cuts_all_demos |= all_demos
    for convention in CONVENTIONS:
        graph.origin = convention.name
        convention.link(graph)
    return graph
