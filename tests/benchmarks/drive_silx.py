"""Open the silx view window and step through frames. Usage: drive_silx.py FILE STEP_COUNT INTERVAL_SECONDS"""

import os
import sys

import PySide6.QtWidgets  # imported first, so that silx uses this binding
from PySide6.QtCore import QEvent
from silx.app.view.Viewer import Viewer
from silx.gui.data.DataViewer import DataViewer
from silx.gui.data.DataViews import IMAGE_MODE
from silx.gui.plot import PlotWidget
from silx.gui.widgets.FrameBrowser import HorizontalSliderWithBrowser
from silx.io import open as open_file
from stepping import Stepper

path, step_count, interval_seconds = sys.argv[1:]
application = PySide6.QtWidgets.QApplication([])
viewer = Viewer(settings=None)
viewer.resize(application.primaryScreen().availableSize())
viewer.show()
viewer.appendFile(path)
viewer.displayData(open_file(path)["data"])
data_viewer = viewer.findChild(DataViewer)
if data_viewer.displayMode() != IMAGE_MODE:
    data_viewer.setDisplayMode(IMAGE_MODE)
application.processEvents()
application.sendPostedEvents(None, QEvent.Type.DeferredDelete)  # delete the sliders of previous views
plot = next(plot for plot in viewer.findChildren(PlotWidget) if plot.isVisible() and plot.getImage() is not None)
slider = next(slider for slider in viewer.findChildren(HorizontalSliderWithBrowser) if slider.isVisible())


previous_image = []


def show_frame(frame):
    previous_image[:] = [plot.getImage().getData(copy=False)]
    slider.setValue(frame)


def is_painted(_):
    return plot.getImage().getData(copy=False) is not previous_image[0] and not plot._getDirtyPlot()


stepper = Stepper()
stepper.start_measuring(0.5 if int(step_count) else 0)
stepper.step_through(int(step_count), float(interval_seconds), show_frame, is_painted)
stepper.print_report(plot.getImage().getData(copy=False))
os._exit(0)
