"""Controls the export and batch dialogs, and the queue that runs their jobs."""
