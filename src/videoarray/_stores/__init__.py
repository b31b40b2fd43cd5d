"""What the library saves, as Zarr: the index, the frame cache and results."""
