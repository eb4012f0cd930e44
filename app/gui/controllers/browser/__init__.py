"""Controls the tree of open files, and loads the selected dataset into the document."""
