"""The export, batch and inflate dialogs, and the menu of queued exports."""
