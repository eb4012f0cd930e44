<?xml version="1.0" encoding="UTF-8"?>
<!-- Adds to the type that desktops already give to .h5, so other HDF5 programs keep their files. -->
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/x-hdf">
    <comment>HDF document</comment>
    <glob pattern="*.h5"/>
    <glob pattern="*.hdf5"/>
    <glob pattern="*.he5"/>
    <glob pattern="*.nxs"/>
    <glob pattern="*.nx5"/>
    <glob pattern="*.nc4"/>
    <glob pattern="*.cxi"/>
    <glob pattern="*.ims"/>
  </mime-type>
</mime-info>
