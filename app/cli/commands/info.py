"""`slabcut info`."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from slabcut.engine.errors import SlabcutError
from slabcut.engine.formats.catalog import Catalog
from slabcut.engine.formats.dispatch import open_catalog, split_source
from slabcut.engine.formats.hdf5.paths import to_absolute_path
from slabcut.engine.formats.summaries import add_stack_details
from slabcut.engine.formatting import escape_text
from slabcut.engine.model.nodes import MainDataset, NodeDetails, NodeInfo


def run_info(options: argparse.Namespace) -> None:
    """Print the tree of the file, group or pattern in `options.source`, or the details of one dataset.

    With `options.json`, print one JSON document instead of text.
    """
    path, object_path = split_source(options.source)
    with open_catalog(path) as catalog:
        root_path = catalog.normalize_dataset_path(to_absolute_path(object_path))
        main_dataset: MainDataset | None
        all_details: Iterator[NodeDetails]
        if catalog.is_pattern_or_list(root_path):
            main_dataset, depth = MainDataset(root_path, "pattern", is_stack=True), None
            paths = catalog.find_matching_paths(root_path)
            all_details = (next(catalog.iter_details(dataset_path, detailed=options.json)) for dataset_path in paths)
        else:
            is_dataset = not catalog.is_group(root_path)
            main_dataset = None if is_dataset else catalog.describe_main_data(root_path)
            depth = root_path.rstrip("/").count("/")
            all_details = catalog.iter_details(root_path, detailed=options.json or is_dataset)
        if options.json:
            report: dict[str, Any] = {
                "file": str(path),
                "main": main_dataset and main_dataset.path,
                "objects": list(map(_serialize_details, all_details)),
            }
            if main_dataset and main_dataset.is_stack:
                report["stack"] = _serialize_details(_get_main_details(catalog, main_dataset))
            print(json.dumps(report, indent=2))
            return
        print(escape_text(f"{path}::{root_path}" if object_path else str(path)), flush=True)
        if depth is not None and (first_details := next(all_details)).node.kind == "dataset":
            attribute_rows = {f"@{name}": text for name, text in first_details.attributes.items()}
            print(_format_table(first_details.format_fields() | attribute_rows))
        sys.stdout.writelines(_format_tree_line(details, depth) for details in all_details)
        if main_dataset:
            print(f"\nmain: {main_dataset}\n{_format_table(_get_main_details(catalog, main_dataset).format_fields())}")


def _get_main_details(catalog: Catalog, main_dataset: MainDataset) -> NodeDetails:
    """Return the details of `main_dataset`. A stack is opened for them, and is a "broken" node if that fails."""
    if not main_dataset.is_stack:
        return catalog.read_details(catalog.read_entry(main_dataset.path))
    details = NodeDetails(
        NodeInfo(main_dataset.path, "group", is_stack=True),
        main_dataset=None if main_dataset.reason == "pattern" else main_dataset,
    )
    try:
        with contextlib.closing(catalog.open_stack(main_dataset.path)) as source:
            return add_stack_details(details, source)
    except SlabcutError as error:
        return NodeDetails(NodeInfo(main_dataset.path, "broken", note=str(error)))


def _format_tree_line(details: NodeDetails, root_depth: int | None) -> str:
    """Return the line for one node, indented relative to `root_depth`, or with its full path if that is None."""
    entry = details.node
    name = entry.path if root_depth is None else entry.name
    columns = [escape_text(name) + "/" * (entry.kind == "group"), details.dataset_summary.layout, entry.summary]
    if entry.shape:
        storage_properties = details.format_storage_fields()
        storage_properties["chunks"] = storage_properties["chunks"] and f"chunks {storage_properties['chunks']}"
        columns += (text for text in storage_properties.values() if text != "contiguous")
    indent = 1 if root_depth is None else entry.path.count("/") - root_depth
    return f"{'  ' * indent}{'  '.join(filter(None, columns))}\n"


def _format_table(rows: dict[str, str]) -> str:
    """Return `rows` as two aligned, indented columns of names and values."""
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:{width}}  {text}" for name, text in rows.items())


def _serialize_details(details: NodeDetails) -> dict[str, Any]:
    """Return the JSON object that `--json` prints for the node in `details`."""
    entry, dataset_summary = details.node, details.dataset_summary
    fields: dict[str, Any] = {"path": entry.path, "kind": entry.kind}
    if entry.dtype is not None:
        fields |= {
            "shape": entry.shape,
            "dtype": str(entry.dtype),
            "layout": dataset_summary.layout,
            "layout_from": dataset_summary.layout_sources,
            "axes": [axis._asdict() for axis in dataset_summary.axes],
            "units": dataset_summary.units,
            "no_data": dataset_summary.no_data,
            "chunks": details.chunks,
            "filters": details.filters,
            "storage": details.storage or "chunked",
            "bytes": entry.nbytes,
            "stored_bytes": details.stored_bytes,
            "ratio": details.compression_ratio,
        }
    return fields | ({"note": entry.note} if entry.note else {}) | {"attributes": details.attributes}
