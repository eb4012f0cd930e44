"""The entry point of the bundle's executable."""

import os

from slabcut.app.main import run_program

# External programs that slabcut starts, such as the file manager, must not load the bundle's libraries.
for name in ("LD_LIBRARY_PATH", "QT_PLUGIN_PATH", "QML2_IMPORT_PATH"):
    os.environ.pop(name, None)
if (original := os.environ.pop("LD_LIBRARY_PATH_ORIG", None)) is not None:
    os.environ["LD_LIBRARY_PATH"] = original
os.environ["PYINSTALLER_RESET_ENVIRONMENT"] = "1"  # worker processes then set these variables again

run_program()
