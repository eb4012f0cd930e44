"""The main window, which creates the widgets and controllers and connects them."""

import math
import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QByteArray, QSettings, QSize, Qt
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QFileDialog, QMainWindow, QStackedWidget, QWidget

from slabcut.app.gui.actions import ActionTargets, Menus
from slabcut.app.gui.controllers.browser.browser import BrowserController
from slabcut.app.gui.controllers.browser.series_opening import SeriesOpener
from slabcut.app.gui.controllers.browser.swmr_polling import GrowthMonitor
from slabcut.app.gui.controllers.cut.editor import CutController
from slabcut.app.gui.controllers.cut.frames import FrameSelectionController
from slabcut.app.gui.controllers.cut.inflate import InflateController
from slabcut.app.gui.controllers.cut.named_regions import NamedRegionController
from slabcut.app.gui.controllers.cut.recipes import RecipeController
from slabcut.app.gui.controllers.cut.related_datasets import RelatedDatasetFinder
from slabcut.app.gui.controllers.device import DeviceController
from slabcut.app.gui.controllers.export.profile_csv import ProfileSaver
from slabcut.app.gui.controllers.help import HelpController
from slabcut.app.gui.controllers.kernels import KernelPreloader
from slabcut.app.gui.controllers.layout import LayoutController
from slabcut.app.gui.controllers.linked.cameras import CameraController
from slabcut.app.gui.controllers.linked.curves import CurvePaneController, TimelineController
from slabcut.app.gui.controllers.linked.links import LinkController
from slabcut.app.gui.controllers.preferences import PreferencesController
from slabcut.app.gui.controllers.viewer.analysis import AnalysisController
from slabcut.app.gui.controllers.viewer.channels import ChannelController
from slabcut.app.gui.controllers.viewer.playback import PlaybackController
from slabcut.app.gui.controllers.viewer.probes import LineProfileController, SeriesController
from slabcut.app.gui.controllers.viewer.profile import ProfileController
from slabcut.app.gui.controllers.viewer.read_errors import ALLOW_MISSING, ReadErrorNotifier
from slabcut.app.gui.controllers.viewer.readout import ReadoutController
from slabcut.app.gui.controllers.viewer.region_curves import RegionCurveController
from slabcut.app.gui.controllers.viewer.viewer import ViewerController
from slabcut.app.gui.models.document import Document
from slabcut.app.gui.probing import enable_value_probes
from slabcut.app.gui.task_queue import TaskQueues
from slabcut.engine.execution.devices.cuda.installation import get_install_hint
from slabcut.engine.execution.evaluator import get_source_indices
from slabcut.engine.formatting import escape_text, format_bytes, format_count, truncate_text
from slabcut.engine.indexing.index_list import count_touched_chunks
from slabcut.engine.preview.result_indices import get_stored_input
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.widgets.controls import ElidedLabel, create_column, create_label
from slabcut.widgets.cut_editor.cut_panel import CutPanel
from slabcut.widgets.file_tree import FileTree
from slabcut.widgets.inspector import Inspector
from slabcut.widgets.notifications import Banner, JobBar, WelcomePage
from slabcut.widgets.panel_splitter import PanelSplitter
from slabcut.widgets.theme import apply_theme, load_icon
from slabcut.widgets.viewer.viewer_area import ViewerArea

if TYPE_CHECKING:
    from slabcut.app.gui.controllers.export.batch_export import BatchController
    from slabcut.app.gui.controllers.export.single_export import ExportController

_SOURCE_PATTERNS = {
    "HDF5 and netCDF": "*.h5 *.hdf5 *.hdf *.he5 *.nxs *.nx5 *.nc *.nc4 *.cdf *.mat *.ims *.cxi *.H5 *.HDF5",
    "TIFF": "*.tif *.tiff *.btf *.tf8 *.TIF *.TIFF",
    "Zarr": "zarr.json .zgroup .zarray",
    "NumPy": "*.npy",
}
_FILE_FILTER = ";;".join(
    f"{name} ({patterns})"
    for name, patterns in {"Data": " ".join(_SOURCE_PATTERNS.values()), **_SOURCE_PATTERNS, "All files": "*"}.items()
)
_MAX_RECENT_FILES = 10
_DEFAULT_SIZE, _WINDOW_FRAME_SIZE = QSize(1440, 900), QSize(20, 60)
_DEMO_HINT = (
    "Drag on the image to draw a region. Left and Right step frames, Space plays. "
    "Tick Squeeze on the C row, then Export."
)


class MainWindow(QMainWindow):
    """The application window. Its layout, preferences and recent files persist in `settings`."""

    def __init__(self, settings: QSettings) -> None:
        """Create and connect the widgets, task queues, controllers and menus, restoring the state in `settings`."""
        super().__init__()
        self._settings = settings
        self._shown_notes: set[str] = set()
        self._demo_directory: tempfile.TemporaryDirectory[str] | None = None
        self._create_widgets()
        self._restore_geometry()
        self.layout_controller = LayoutController(self._splitters, settings)

        enable_value_probes(True)
        self.queues, self.document = TaskQueues(), Document()
        document, queues = self.document, self.queues
        self.viewer = ViewerController(document, self.viewer_area, queues)
        self._readout_controller = ReadoutController(document, self.viewer, queues.frames)
        self._channel_controller = ChannelController(document, self.viewer, self.viewer_area.display.channel_list)
        self.cut_controller = CutController(document, self.viewer, self.viewer_area, self.cut_panel)
        self.playback = PlaybackController(document, self.viewer, self.cut_panel)
        self.analysis = AnalysisController(document, self.viewer, self.playback, self.viewer_area, queues)
        self.profile = ProfileController(document, self.viewer, self.viewer_area.profile, queues)
        area = self.viewer_area
        self.line_profile = LineProfileController(document, self.viewer, area.line_profile, queues.prefetch)
        self.series = SeriesController(document, self.viewer, area.series, queues.series)
        self.frame_selection = FrameSelectionController(
            document, self.cut_controller, self.profile, self.viewer_area.profile
        )
        self.named_regions = NamedRegionController(document, self.viewer, area, self.cut_controller)
        self._region_curves = RegionCurveController(document, self.profile, area.profile, queues.scans)
        self._related_datasets = RelatedDatasetFinder(document, self.profile, self.cut_panel, queues.search)
        self.browser = BrowserController(document, self.tree, self.inspector, queues)
        self.series_opener = SeriesOpener(self, document, self.browser, queues.files, self.banner)
        self.links = LinkController(document, self.viewer, area, self.browser.handles, queues)
        self._linked_controllers = (
            CameraController(document, self.viewer, self.links, area.camera_grid, queues),
            TimelineController(document, self.viewer, self.links, self.frame_selection, area.timeline, queues.series),
            CurvePaneController(document, self.viewer, self.frame_selection),
        )
        self._error_notifier = ReadErrorNotifier(document, self.viewer.source, self.browser.set_open_option)
        self.growth_monitor = GrowthMonitor(document, queues)
        self.inflate_controller = InflateController(self, document, queues, self.browser.find_index_datasets)
        self.recipe_controller = RecipeController(self, document, queues, self.banner, self._suggest_output_path)
        self.profile_saver = ProfileSaver(
            self, document, self.profile, queues.files, self.banner, self._suggest_output_path
        )
        self.preferences = PreferencesController(self, settings, self.viewer, queues)
        self._device_controller = DeviceController(document, self.gpu_label)
        self.kernel_preloader = KernelPreloader(document, queues.search)
        self.help_controller = HelpController(self)
        self.menus = self._create_menus()
        # Last, since with a style sheet each widget is restyled whenever one of its ancestors gets a new parent.
        apply_theme(self.preferences.values.theme)
        self._connect_signals()
        self.queues.scans.submit("hint", lambda *_: get_install_hint(), self._show_note_once)

    @cached_property
    def export_controller(self) -> "ExportController":
        """The controller of Export. It is created on first access, since its imports would delay the launch."""
        from slabcut.app.gui.controllers.export.single_export import ExportController

        controller = ExportController(
            self, self.document, self.queues, self.banner, self.job_bar, self.viewer.get_result_controller, self.links
        )
        controller.allow_missing_requested.connect(lambda: self.browser.set_open_option(ALLOW_MISSING))
        controller.open_requested.connect(self.browser.open_source)
        return controller

    def _suggest_output_path(self, suffix: str) -> Path:
        """Return the default path of an output whose name ends in `suffix`."""
        return self.export_controller.suggest_output_path(suffix)

    @cached_property
    def batch_controller(self) -> "BatchController":
        """The controller of Export many, which is likewise created on first access."""
        from slabcut.app.gui.controllers.export.batch_export import BatchController

        return BatchController(
            self, self.document, self.queues, self.export_controller, lambda: self.tree.selected_nodes
        )

    def _create_widgets(self) -> None:
        """Create and lay out the widgets."""
        self.welcome_page, self.tree, self.inspector = WelcomePage(), FileTree(), Inspector()
        self.viewer_area, self.cut_panel, self.banner, self.job_bar = ViewerArea(), CutPanel(), Banner(), JobBar()
        self.readout_label = ElidedLabel("")
        self.cost_label, self.decoder_label = create_label(role="muted"), create_label(role="muted")
        self.gpu_label = create_label(role="muted")
        self.cut_panel.hide()
        sidebar = PanelSplitter(self.tree, self.inspector, Qt.Edge.BottomEdge, 0.4)
        editor = PanelSplitter(self.viewer_area, self.cut_panel, Qt.Edge.BottomEdge)
        # After a click on a button or a checkbox, the source pane keeps the focus for Space and the arrow keys.
        editor.setFocusPolicy(Qt.FocusPolicy.ClickFocus)  # before the proxy is set, which would inherit it
        editor.setFocusProxy(self.viewer_area.source)
        sidebar_width = max(self.fontMetrics().horizontalAdvance("0" * 29), min(320, self.screen().size().width() // 7))
        self._workspace = PanelSplitter(editor, sidebar, Qt.Edge.LeftEdge, sidebar_width)
        self._splitters = {"files": self._workspace, "inspector": sidebar, "cut": editor, **self.viewer_area.splitters}
        self._pages = QStackedWidget()
        self._pages.addWidget(self.welcome_page)
        self._pages.addWidget(self._workspace)
        central_widget = QWidget()
        central_layout = create_column(self.banner, self._pages, spacing=3)
        central_layout.setContentsMargins(5, 3, 5, 3)
        central_widget.setLayout(central_layout)
        self.setCentralWidget(central_widget)
        self.statusBar().addWidget(self.readout_label, 1)
        self.statusBar().setSizeGripEnabled(False)
        self.statusBar().setContentsMargins(6, 0, 6, 0)
        self.statusBar().setFixedHeight(self.fontMetrics().height() + 9)
        self.job_bar.setProperty("role", "compact")
        for widget in (self.job_bar, self.cost_label, self.decoder_label, self.gpu_label):
            self.statusBar().addPermanentWidget(widget)
        self.job_bar.hide()
        self.decoder_label.setIndent(12)
        self.gpu_label.setIndent(12)
        self.decoder_label.setToolTip("The decoder of the last read")

        self.setWindowTitle("slabcut")
        self.setWindowIcon(load_icon("slabcut"))
        self.setAcceptDrops(True)

    def _restore_geometry(self) -> None:
        """Restore the window geometry from the settings, over a default that fits the screen."""
        self.resize(_DEFAULT_SIZE.boundedTo(self.screen().availableSize() - _WINDOW_FRAME_SIZE))
        if self.size() != _DEFAULT_SIZE:
            self.setWindowState(Qt.WindowState.WindowMaximized)
        if isinstance(geometry := self._settings.value("geometry"), QByteArray):
            self.restoreGeometry(geometry)

    def _create_menus(self) -> Menus:
        """Return the menus, connected to the controllers and to the window's commands."""
        targets = ActionTargets(
            document=self.document,
            tree=self.tree,
            viewer_area=self.viewer_area,
            cut_panel=self.cut_panel,
            browser=self.browser,
            growth_monitor=self.growth_monitor,
            viewer=self.viewer,
            playback=self.playback,
            links=self.links,
            profile=self.profile,
            line_profile=self.line_profile,
            series=self.series,
            profile_saver=self.profile_saver,
            frame_selection=self.frame_selection,
            cut_controller=self.cut_controller,
            named_regions=self.named_regions,
            inflate_controller=self.inflate_controller,
            recipe_controller=self.recipe_controller,
            layout_controller=self.layout_controller,
            preferences=self.preferences,
            help_controller=self.help_controller,
        )
        menus = Menus(self, targets, lambda: self.recent_files)
        menus.open_requested.connect(self.show_open_dialog)
        menus.open_store_requested.connect(self.show_open_store_dialog)
        menus.series_requested.connect(self.show_series_dialog)
        menus.demo_requested.connect(self.open_demo)
        menus.export_requested.connect(lambda: self.export_controller.show_dialog())
        menus.batch_requested.connect(lambda: self.batch_controller.show_dialog())
        menus.save_view_requested.connect(self.show_save_view_dialog)
        menus.cancel_requested.connect(self.cancel_reads)
        menus.quit_requested.connect(self.close)
        return menus

    def _connect_signals(self) -> None:
        """Connect the signals that pass between controllers, widgets and the window."""
        browser = self.browser
        self.viewer_area.profile.save_button.clicked.connect(self.profile_saver.show_dialog)
        self.welcome_page.open_button.clicked.connect(self.show_open_dialog)
        self.welcome_page.demo_button.clicked.connect(self.open_demo)
        self.cut_panel.export_button.clicked.connect(self.menus.export_requested)
        self.recipe_controller.series_requested.connect(
            lambda recipe: self.series_opener.open_with_recipe(recipe, lambda: self._ask_for_files("Files to join"))
        )
        self._readout_controller.changed.connect(self.readout_label.setText)
        for linked_controller in self._linked_controllers:
            linked_controller.readout_changed.connect(self.readout_label.setText)
        self.links.error_reported.connect(self.banner.show_error)
        self.document.changed.connect(self._update_title_and_cost)
        self.document.resolved.connect(self._update_title_and_cost)
        browser.file_opened.connect(self._on_file_opened)
        browser.open_started.connect(self.banner.hide)
        browser.file_closed.connect(self._update_current_page)
        browser.placeholder_requested.connect(self.viewer.source.show_message)
        for signal in (browser.dataset_opened, self.tree.clicked):
            signal.connect(lambda: self.viewer_area.source.setFocus())
        browser.error_reported.connect(self.banner.show_error)
        for controller in self.viewer.pane_controllers:
            controller.error_reported.connect(self.banner.show_error)
        for queue in self.queues.all:
            queue.task_finished.connect(self._on_task_finished)
            queue.task_finished.connect(self._device_controller.handle_finished_task)
            queue.task_finished.connect(self.kernel_preloader.handle_finished_task)

    def cancel_reads(self) -> None:
        """Cancel the running reads for the panes and the statistics. Exports continue."""
        self.viewer.cancel_reads()
        self.analysis.cancel_reads()
        self.profile.cancel_reads()
        self.line_profile.cancel_read()
        self.series.cancel_read()

    @property
    def recent_files(self) -> list[str]:
        """The paths of the recently opened files from the settings, the most recent first."""
        paths: list[str] = self._settings.value("recent", [], list)  # type: ignore[assignment]
        return paths

    def show_open_dialog(self) -> None:
        """Ask for files, and open each one."""
        self.series_opener.open_separately(self._ask_for_files("Open"))

    def show_series_dialog(self) -> None:
        """Offer to join the files that are selected in the tree if there are several, or else ask for files."""
        is_selected = len({node.file for node in self.tree.selected_nodes}) > 1
        if sources := self.browser.selected_sources if is_selected else self._ask_for_files("Open as a series"):
            self.series_opener.open_series(sources)

    def _ask_for_files(self, title: str) -> list[str]:
        """Return the files that are chosen in a dialog with `title`, which starts beside the most recent file."""
        directory = str(Path(self.recent_files[0]).parent) if self.recent_files else ""
        return QFileDialog.getOpenFileNames(self, title, directory, _FILE_FILTER)[0]

    def show_open_store_dialog(self) -> None:
        """Ask for the directory of a Zarr store, starting beside the most recent file, and open it."""
        directory = str(Path(self.recent_files[0]).parent) if self.recent_files else ""
        if path := QFileDialog.getExistingDirectory(self, "Open a Zarr store", directory):
            self.browser.open_source(path)

    def open_demo(self) -> None:
        """Write the demo file to a temporary directory in the background, then open it."""
        from slabcut.app.gui.demo import write_demo

        self._demo_directory = self._demo_directory or tempfile.TemporaryDirectory(
            prefix="slabcut-", ignore_cleanup_errors=True
        )
        path = Path(self._demo_directory.name, "demo.h5")

        def on_result(_: object) -> None:
            """Open the written demo with the inferno colormap, show its hint, and set a default output directory."""
            # Exports must not default to the demo's directory, which is deleted at exit.
            self.export_controller.output_directories.setdefault(path.parent, Path.cwd())
            self.viewer.contrast.set_colormap("inferno")
            self.browser.open_source(str(path))
            self.banner.show_info(_DEMO_HINT)

        self.queues.files.submit(
            "demo", lambda *_: write_demo(path), on_result, lambda error: self.banner.show_error(str(error))
        )

    def show_save_view_dialog(self) -> None:
        """Ask for a path, and save a screenshot of the source pane there as PNG.

        The banner shows the outcome. A path that does not end in .png is rejected.
        """
        default_path = str(self._suggest_output_path("_view.png"))
        if path := QFileDialog.getSaveFileName(self, "Save the view", default_path, "PNG (*.png)")[0]:
            if not path.lower().endswith(".png"):
                self.banner.show_error(
                    f"The view is saved as PNG, so its name must end in .png; got {escape_text(path)}."
                )
            elif self.viewer_area.source.current_page.grab().save(path, "PNG"):
                self.banner.show_info(f"Saved the view as {escape_text(path)}.")
            else:
                self.banner.show_error(f"{escape_text(path)} cannot be written.")

    def _on_file_opened(self, file: Path) -> None:
        """Show the workspace, and put `file` first in the recent files unless it is the demo."""
        self._update_current_page()
        if self._demo_directory is None or file.parent != Path(self._demo_directory.name):
            other_paths = [path for path in self.recent_files if path != str(file)]
            self._settings.setValue("recent", [str(file), *other_paths][:_MAX_RECENT_FILES])

    def _update_current_page(self) -> None:
        """Show the workspace if a file is open, and the welcome page otherwise."""
        self._pages.setCurrentWidget(self._workspace if self.browser.files else self.welcome_page)

    def _update_title_and_cost(self) -> None:
        """Show the dataset's name in the title, and the chunks and bytes that the cut decodes in the status bar."""
        dataset, result = self.document.dataset, self.document.result
        title = (
            f"{escape_text(self.tree.get_file_label(dataset.file))} › {truncate_text(dataset.path)} - "
            if dataset
            else ""
        )
        self.setWindowTitle(f"{title}slabcut")
        stored = None if result is None else get_stored_input(result.expression)
        metadata, indices = (stored.source.metadata, get_source_indices(stored)) if stored else (None, None)
        if metadata and metadata.chunks and indices:
            chunk_count = math.prod(map(count_touched_chunks, indices, metadata.chunks))
            size_text = format_bytes(chunk_count * math.prod(metadata.chunks) * metadata.dtype.itemsize)
            self.cost_label.setText(f"The cut decodes {format_count(chunk_count, 'chunk')}, {size_text}")
        else:
            self.cost_label.setText("")

    def _on_task_finished(self, context: ExecutionContext) -> None:
        """Show the decoders and the notes that a finished task recorded in `context`."""
        if context.decoders:
            self.decoder_label.setText(" and ".join(sorted(context.decoders)))
        for note in context.notes:
            self._show_note_once(note)

    def _show_note_once(self, note: str) -> None:
        """Show `note` in the banner unless it was shown before, since every frame may report the same note."""
        if note and note not in self._shown_notes:
            self._shown_notes.add(note)
            self.banner.show_info(note)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        """Accept the drag if it carries at least one local file."""
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        """Load each dropped `.json` file as a recipe, and open every other file or Zarr store as a source."""
        paths = [url.toLocalFile() for url in event.mimeData().urls() if url.isLocalFile()]
        recipe_paths = [path for path in paths if path.lower().endswith(".json") and Path(path).name != "zarr.json"]
        self.series_opener.open_separately([path for path in paths if path not in recipe_paths])
        for path in recipe_paths:
            self.recipe_controller.load_recipe(path)

    def closeEvent(self, event: QCloseEvent) -> None:
        """Store the layout, stop the worker threads, close the files and delete the demo."""
        self._settings.setValue("geometry", self.saveGeometry())
        self.layout_controller.save_layout()
        self.queues.shutdown()
        enable_value_probes(False)
        self.browser.handles.close_all()
        if dataset := self.document.dataset:
            self.document.set_dataset(None)
            dataset.view.close()
        if self._demo_directory:
            self._demo_directory.cleanup()
