"""The TIFF and OME-TIFF writers."""
