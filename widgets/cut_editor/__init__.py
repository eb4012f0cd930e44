"""The widgets that edit the cut."""
