"""The files in fixtures/tiffs-of-0.3.0.zip, and their stores.

Version 0.3.0 made those, running this file with an empty folder as its argument. The folder's path was then
cut from the stores' ``source``.
"""

import os
import sys
from pathlib import Path

import numpy as np

import videoarray as va

VALUES = np.arange(12 * 6, dtype="u1").reshape(12, 2, 3)
OPTIONS = {"palette.tif": {"format": "rgb24"}, "clear": {"format": "rgba"}}
READ_RIGHTLY = ("imagej.tif", "stamped.ome.tif", "parts")
MISREAD = ("channels.tif", "last-page.tif", "four.tif", "palette.tif", "clear", "previews", "set/a.ome.tif")


def sums(batch):
    return batch.reshape(len(batch), -1).sum(axis=1)


def write(folder):
    import microscopes
    import tifffile
    from PIL import Image

    for name in ("parts", "clear", "previews"):
        (folder / name).mkdir(parents=True)
    gray = {"photometric": "minisblack"}
    tifffile.imwrite(folder / "imagej.tif", VALUES, imagej=True, metadata={"axes": "TYX", "finterval": 0.3})
    planes = {"DeltaT": (np.arange(12) ** 2 / 7).tolist()}
    tifffile.imwrite(folder / "stamped.ome.tif", VALUES, metadata={"axes": "TYX", "Plane": planes}, **gray)
    for name, channels in (("channels.tif", 2), ("last-page.tif", 1)):
        microscopes.scanimage(folder / name, VALUES, {"acq.numberOfChannelsSave": channels}, version=3)
    tifffile.imwrite(folder / "four.tif", VALUES[:4], photometric="rgb", planarconfig="separate")
    tifffile.imwrite(
        folder / "palette.tif", VALUES, photometric="palette", colormap=np.full((3, 256), 9999, "u2")
    )
    microscopes.ome_set(
        folder / "set", VALUES[None, :, None, None], lambda r, t, z, c: f"{'ab'[t // 6]}.ome.tif"
    )
    for number in range(2):
        tifffile.imwrite(folder / f"parts/{number}.tif", VALUES[6 * number :][:6], **gray)
        Image.fromarray(VALUES[number]).save(folder / f"clear/{number}.png", transparency=1)
        with tifffile.TiffWriter(folder / f"previews/{number}.tif") as file:
            file.write(VALUES[number, :1], subfiletype=1, subifds=1, metadata=None)
            file.write(VALUES[number], metadata=None)


def opened(folder, name, **options):
    stores = {"index": folder / f"{name}.indexes", "frame_cache": folder / f"{name}.frames.zarr"}
    return va.VideoArray(folder / name, **stores, **OPTIONS.get(name, {}), **options)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write(Path())
    for path in Path().rglob("*"):
        os.utime(path, (10**9, 10**9))
    for name in (*READ_RIGHTLY, *MISREAD):
        opened(Path(), name)[:]
    for name in READ_RIGHTLY:
        va.map_frames(sums, name, f"{name}.results.zarr")
    va.VideoArray("imagej.tif").to_virtual_zarr("virtual.zarr")
