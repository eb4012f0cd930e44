"""Parses the command line. It imports neither NumPy nor h5py, so that `--help` is fast."""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

from slabcut import __version__
from slabcut.engine.errors import UsageError
from slabcut.engine.operators.registry import OPERATORS
from slabcut.engine.operators.spec import VALUE_SEPARATOR

_SOURCE_HELP = "FILE or FILE::/path/in/file, in HDF5, netCDF, Zarr, TIFF or .npy"
_OUTPUT_HELP = (
    "its suffix chooses the format: .h5, .nxs, .nc, .zarr, .ome.zarr, .tif, .ome.tif, .npy, .csv, or rendered as "
    ".png or .mp4. OUT.h5::/path and OUT.zarr::/path name the dataset. {stem}, {dataset} and {folder} give one "
    "output per source, and {region} one per region"
)
_COMMANDS_HELP = """commands:
  slabcut info SOURCE [--json]    tree, shapes, layouts, chunks, codecs and compression ratios
  slabcut export SOURCE -o OUT    cut and convert one dataset or many, with no display
  slabcut doctor                  versions, codecs, and why the GPU is or is not used
  slabcut help [COMMAND]          this text, or the options of COMMAND"""


class _Parser(argparse.ArgumentParser):
    """An argument parser that accepts no abbreviations, and raises UsageError instead of exiting."""

    def __init__(self, prog: str, description: str, **settings: Any) -> None:
        """Create the parser of the command `prog`, without abbreviations. `settings` go to `ArgumentParser`."""
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        """Raise `UsageError` with `message` and a pointer to `--help`, instead of exiting."""
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _StoreOnceAction(argparse.Action):
    """Stores a value, and rejects a repeated option, which would silently drop a part of the cut."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, _: Any = None
    ) -> None:
        """Store `values` in `namespace`. Raise `UsageError` if the option was already given."""
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{self.option_strings[0]} is given twice; put all of it in one")
        setattr(namespace, self.dest, values)


class _JoinAction(argparse.Action):
    """Joins the values of a repeated option by `VALUE_SEPARATOR`."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, _: Any = None
    ) -> None:
        """Append `values` to the option's text in `namespace`."""
        text = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if text is None else f"{text}{VALUE_SEPARATOR}{values}")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`.

    The result's `command` is "info", "export", "doctor" or "window". Help and `--version` exit. Raise `UsageError` for
    invalid arguments.
    """
    parser_factories = {"info": _create_info_parser, "export": _create_export_parser, "doctor": _create_doctor_parser}
    if argv and argv[0] == "help":
        match argv[1:]:
            case [command] if command in parser_factories:
                argv = [command, "--help"]
            case [] | ["help" | "--help" | "-h"]:
                argv = ["--help"]
            case topics:
                raise UsageError(f"`help` takes one of {', '.join(parser_factories)}; got {' '.join(topics)!r}.")
    if not argv or argv[0] not in parser_factories:
        return _create_gui_parser().parse_args(argv, argparse.Namespace(command="window"))
    tokens = _attach_option_values(argv[1:])
    return parser_factories[argv[0]]().parse_intermixed_args(tokens, argparse.Namespace(command=argv[0]))


def _attach_option_values(argv: Sequence[str]) -> list[str]:
    """Return `argv` with values joined to their options by "=", since argparse would take "-512:" for an option."""
    value_options = {f"--{option.name}" for spec in OPERATORS.values() for option in spec.options if option.metavar}
    value_options.add("--levels")
    tokens: list[str] = []
    for token in argv:
        if tokens and tokens[-1] in value_options and not token.startswith("--"):
            tokens[-1] += f"={token}"
        else:
            tokens.append(token)
    return tokens


def _create_gui_parser() -> _Parser:
    """Return the parser for `slabcut` with no command: the sources to open, `--concat`, `--demo` and `--version`."""
    parser = _Parser(
        "slabcut", "See, cut and export HDF5 sequences. With no command, opens the window.", epilog=_COMMANDS_HELP
    )
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help=_SOURCE_HELP)
    parser.add_argument("--concat", metavar="AXIS", help="open the sources as one series, joined along this axis")
    parser.add_argument("--demo", action="store_true", help="open a generated sample")
    parser.add_argument("--version", action="version", version=f"slabcut {__version__}", help="show the version")
    return parser


def _create_info_parser() -> _Parser:
    """Return the parser for `slabcut info`: one source and `--json`."""
    parser = _Parser("slabcut info", "List a file's or a group's tree, or describe one dataset.")
    parser.add_argument("source", metavar="SOURCE", help=_SOURCE_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON, attributes included")
    return parser


def _create_doctor_parser() -> _Parser:
    """Return the parser for `slabcut doctor`, which takes no arguments."""
    return _Parser("slabcut doctor", "Show versions and codecs, test the GPU, and say why it is or is not used.")


def _add_operator_options(parser: _Parser) -> None:
    """Add the options of every operator to `parser`. Each stores its text, "" if it takes none, under its name."""
    for title, specs in itertools.groupby(OPERATORS.values(), lambda spec: spec.help_section):
        group = parser.add_argument_group(title)
        for option in (option for spec in specs for option in spec.options):
            settings: dict[str, Any] = (
                {"action": _JoinAction if option.is_repeatable else _StoreOnceAction, "metavar": option.metavar}
                if option.metavar
                else {"action": "store_const", "const": ""}
            )
            group.add_argument(f"--{option.name}", dest=option.name, help=option.help.replace("%", "%%"), **settings)


def _create_export_parser() -> _Parser:
    """Return the parser for `slabcut export`: sources, output, and the operator, writer, batch and run options."""
    parser = _Parser(
        "slabcut export",
        "Cut and convert one dataset or many. The options apply in the order shown here.",
        usage="%(prog)s SOURCE ... -o OUT [options]",
    )
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help=f"{_SOURCE_HELP}; both may be patterns, as in 'run_*.h5::/demo_*/cam'",
    )
    parser.add_argument("-o", "--output", metavar="OUT", action=_StoreOnceAction, help=_OUTPUT_HELP)
    parser.add_argument("--allow-missing", action="store_true", help="read parts in missing files as the fill value")
    parser.add_argument("--allow-outside", action="store_true", help="read raw data from outside the file's directory")
    _add_operator_options(parser)
    group = parser.add_argument_group("write")
    group.add_argument(
        "--compression",
        metavar="CODEC",
        help="none, gzip[:LEVEL], lz4, zstd[:LEVEL] or bitshuffle (default: HDF5 the source's, Zarr zstd, TIFF none)",
    )
    group.add_argument("--chunks", metavar="1,512,512", help="chunk shape (default: the source's, cut to the output)")
    group.add_argument("--shards", metavar="auto|SHAPE", help="store Zarr's chunks in larger files of this shape")
    group.add_argument("--pyramid", metavar="auto|N", help="resolution levels of OME-Zarr and OME-TIFF (default 1)")
    group.add_argument("--pyramid-method", metavar="METHOD", help="mean or mode (default: mean, or mode for labels)")
    group.add_argument("--ome-version", metavar="VERSION", help="of OME-Zarr: 0.5 (default), or 0.4 in Zarr 2")
    group.add_argument("--packed", metavar="lz4", help="write each frame as a bare LZ4 block, with offsets and sizes")
    group.add_argument("--levels", metavar="LO,HI", help="black and white in PNG and MP4 (default: the cut's range)")
    group.add_argument("--fps", metavar="N", type=float, help="frames per second in MP4 (default 25)")
    group.add_argument("--annotate", metavar="LIST", help="draw any of time,color-bar,scale-bar below PNG and MP4")
    group.add_argument("--header", action="store_true", help="give a CSV column names and coordinates")
    group.add_argument("--overwrite", action="store_true", help="replace an existing output")
    group.add_argument("--verify", action="store_true", help="read the output back, and keep it only if it matches")
    group = parser.add_argument_group("many sources")
    group.add_argument("--stack", action="store_true", help="write one array, with a new first axis N for the sources")
    group.add_argument("--keep-order", action="store_true", help="stack files as given, even run_10 before run_2")
    group.add_argument("--skip-existing", action="store_true", help="resume: skip the outputs that are complete")
    group.add_argument("--workers", metavar="N", type=int, help="processes for small sources (default: one per core)")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on a Dask cluster that sees the same files")
    group = parser.add_argument_group("run")
    group.add_argument("--device", default="auto", help="what decodes: auto (default), cpu or cuda")
    group.add_argument(
        "--memory", metavar="SIZE", help="what the export may use (default 512MB); more speeds rechunking"
    )
    group.add_argument(
        "--recipe", metavar="FILE", action=_StoreOnceAction, help="a recipe, or its JSON; it runs after --layout"
    )
    group.add_argument("--save-recipe", metavar="FILE", help="save the whole chain as a recipe")
    group.add_argument("--dry-run", action="store_true", help="check and describe the export, and write no output")
    return parser
