"""Entry points: the command line and the plugins for xarray and napari."""
