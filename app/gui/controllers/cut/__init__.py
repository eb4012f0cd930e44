"""Translates user input into edits of the document's cut."""
