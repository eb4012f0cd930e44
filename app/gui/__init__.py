"""The graphical application: its models, controllers, worker threads and main window."""
