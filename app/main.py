"""The `slabcut` command."""

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from slabcut.app.cli.hints import format_flag_hint
from slabcut.app.cli.parser import parse_arguments
from slabcut.engine.config import config
from slabcut.engine.errors import SlabcutError, UsageError
from slabcut.engine.runtime import watchdog

_INTERRUPTED_STATUS = 128 + signal.SIGINT


def run_program() -> NoReturn:
    """Run `main` under the watchdog, and exit the process with its status."""
    status = main(is_supervised=True)
    # Interpreter shutdown is a tenth of a short command's time, and only these libraries need its cleanup.
    if not {"PySide6", "cupy", "distributed"} & sys.modules.keys():
        with contextlib.suppress(OSError, AttributeError):  # a stream is closed or None
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    raise SystemExit(status)


def main(argv: Sequence[str] | None = None, *, is_supervised: bool = False) -> int:
    """Run the command in `argv`. Return the exit status: 0 for success, 1 for a failed job, 2 for invalid usage.

    With `is_supervised`, `info` and `export` run under a watchdog, which takes over this process and its stop signals.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # redirected output on Windows is not UTF-8
    try:
        return _run_command(sys.argv[1:] if argv is None else argv, is_supervised)
    except SlabcutError as error:
        print(f"slabcut: {error}{format_flag_hint(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return _report_interrupt()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return 1


def _report_interrupt() -> int:
    """Print that the command was interrupted, and return the exit status for that."""
    with contextlib.suppress(OSError):  # after SIGHUP the terminal is gone
        print("slabcut: Interrupted.", file=sys.stderr, flush=True)
    return _INTERRUPTED_STATUS


def _report_failure(sources: list[str], status: int) -> int:
    """Print why the supervised command for `sources` died with `status`. Return 130 if interrupted, else 1."""
    from slabcut.engine.formatting import escape_text

    if status == _INTERRUPTED_STATUS:
        return _report_interrupt()
    name = sources[0] if len(sources) == 1 else f"one of the {len(sources):,} sources"
    print(f"slabcut: {escape_text(name)}: {watchdog.describe_failure(status)}", file=sys.stderr, flush=True)
    return 1


def _run_command(argv: Sequence[str], is_supervised: bool) -> int:
    """Parse `argv`, import only the modules that its command needs, run it, and return the exit status."""
    if len(argv) == 2 and argv[0] == "--batch-worker" and argv[1].isdecimal():  # how a frozen slabcut starts a worker
        from slabcut.engine.runtime.process_pool import serve

        serve(int(argv[1]))
    options = parse_arguments(argv)
    if is_supervised and options.command in ("info", "export"):  # before the imports, which make a fork slower
        sources = [options.source] if options.command == "info" else options.sources
        watchdog.start_watchdog(config.hang_timeout_seconds, partial(_report_failure, sources))
    if options.command != "doctor":
        _preload_module(
            "slabcut.engine.formats.hdf5.catalog.details" if options.command == "info" else "slabcut.engine.api"
        )
    if options.command == "info":
        from slabcut.app.cli.commands import info

        info.run_info(options)
    elif options.command == "export":
        from slabcut.app.cli.commands import export

        return export.run_export(options)
    elif options.command == "doctor":
        from slabcut.app.cli.commands import doctor

        doctor.run_doctor()
    else:
        from slabcut.app.gui import application

        return application.run_application(options.sources, options.demo, options.concat)
    return 0


def _preload_module(module_name: str) -> None:
    """Import `module_name` with garbage collection paused, which would find nothing to free.

    Call this before importing Qt, which slows every later import. This also freezes the collector's existing objects
    and defaults OpenBLAS to one thread. It does nothing if the module is already imported.
    """
    if module_name not in sys.modules:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle OpenBLAS threads spin for the first 0.1 s
        gc.disable()
        importlib.import_module(module_name)
        gc.freeze()
        gc.enable()
