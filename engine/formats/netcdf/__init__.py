"""netCDF-4 outputs. h5netcdf creates their structure, and the HDF5 encoders write their chunks."""
