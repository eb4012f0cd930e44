"""Controllers for the datasets that are displayed with the main one, on the same playheads."""
