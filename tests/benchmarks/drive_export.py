"""Run an export in the `slabcut` window, and print its seconds as JSON.

Usage: drive_export.py ARGUMENTS, which are those of `slabcut export`, with one source or pattern.

"open" lasts from the launch until the dataset is loaded, "plan" from opening the export dialog until it accepts the
form, and "job" from the click on Export until the output is complete.
"""

import glob
import json
import os
import sys
import time

import slabcut.engine.api  # noqa: F401 - before Qt, as the command does

# isort: split
from export_timing import parse_export
from PySide6.QtCore import QTimer
from stepping import Stepper

from slabcut.app.gui import main_window
from slabcut.app.main import main

TIMEOUT_SECONDS = 600
options, recipe = parse_export(sys.argv[1:])
source, launch_time = options.sources[0], time.perf_counter()
is_batch = glob.has_magic(source) and options.concat is None
original_init = main_window.MainWindow.__init__


def schedule_export(window, settings):
    original_init(window, settings)
    QTimer.singleShot(0, lambda: run_export(window))


def run_export(window):
    stepper, queues, seconds = Stepper(tick_milliseconds=10), window.queues, {}  # each tick takes the GIL

    def wait_until(condition):
        """Process events until `condition()` is true, and return the seconds. Exit after `TIMEOUT_SECONDS`."""
        start_time = time.perf_counter()
        stepper.wait_until(lambda: condition() or time.perf_counter() > start_time + TIMEOUT_SECONDS)
        if not condition():
            os._exit(1)
        return time.perf_counter() - start_time

    stepper.start_measuring(0)
    wait_until(lambda: window.document.state is not None)
    seconds["open"] = time.perf_counter() - launch_time
    recipe.save(recipe_path := os.path.join(os.environ["XDG_CONFIG_HOME"], "recipe.json"), overwrite=True)
    window.recipe_controller.load_recipe(recipe_path)
    wait_until(lambda: not queues.files.is_busy())
    stepper.start_measuring(0.5)

    controller, start_time = window.batch_controller if is_batch else window.export_controller, time.perf_counter()
    controller.show_dialog()
    dialog = controller.dialog
    if dialog.scope.value != recipe.is_whole_file:
        dialog.scope.show_value(recipe.is_whole_file)
        dialog.scope.value_selected.emit(recipe.is_whole_file)
    if is_batch:
        dialog.sources_edit.setText(source)
        dialog.output_mode.show_value(options.stack)
    dialog.output_edit.setText(options.output)
    wait_until(lambda: not (queues.scans if is_batch else queues.files).is_busy())
    seconds["plan"] = time.perf_counter() - start_time
    if not dialog.confirm_button.isEnabled():
        print(dialog.status_label.text(), file=sys.stderr, flush=True)
        os._exit(1)

    stepper.start_measuring(0.3)
    dialog.confirm_button.click()
    seconds["job"] = wait_until(queues.exports.is_busy) + wait_until(lambda: not queues.exports.is_busy())
    print(json.dumps(seconds | {"stall": stepper.measurements["stall"]}), flush=True)
    window.close()


main_window.MainWindow.__init__ = schedule_export
if is_batch:
    pattern, separator, dataset_path = source.partition("::")
    raise SystemExit(main([min(glob.glob(pattern)) + separator + dataset_path]))
raise SystemExit(main([source, *("--concat", options.concat) * (options.concat is not None)]))
