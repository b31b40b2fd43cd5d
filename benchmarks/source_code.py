"""The work that sources.py times, as each library's manual has it done. Each gives values to compare."""

import tempfile

import numpy as np

MODULES = {
    "videoarray": (
        "videoarray",
        "videoarray.pims",
        "tifffile",
        "PIL.PngImagePlugin",
        "xarray",
        "videoarray._apps.cli",
    ),
    "encoding": ("videoarray._apps.cli", "dask.array"),
    "torchcodec": ("torchcodec.decoders",),
    "tifffile": ("tifffile",),
    "dask-image": ("dask_image.imread",),
    "pillow": ("PIL.PngImagePlugin",),
    "pims": ("pims", "av"),
}


def _images(library, path):
    """The number of frames, a function that reads one, and the frames in turn."""
    files = sorted(path.iterdir()) if path.is_dir() and library != "videoarray" else None
    if library == "videoarray":
        import videoarray as va

        video = va.VideoArray(path)
        return len(video), video.__getitem__, video
    if library == "dask-image":
        from dask_image.imread import imread

        return len(array := imread(path / "*" if files else path)), lambda at: array[at].compute(), array
    if library == "pillow":
        from PIL import Image

        count, read = len(files), lambda at: np.asarray(Image.open(files[at]))
    elif files:
        import tifffile

        count, read = len(files), lambda at: tifffile.imread(files[at])
    else:
        import tifffile

        pages = tifffile.TiffFile(path).pages
        count, read = len(pages), lambda at: pages[at].asarray()
    return count, read, map(read, range(count))


def opening(library, path):
    return [_images(library, path)[0]]


def whole_pass(library, path):
    if library == "dask-image" and not path.is_dir():  # it opens the file for each chunk
        from dask_image.imread import imread

        return imread(path, nframes=100)[:, 9, 9].compute()
    frames = _images(library, path)[2]
    return frames[:, 9, 9].compute() if library == "dask-image" else [frame[9, 9] for frame in frames]


def random_frames(library, path):
    count, read, _ = _images(library, path)
    numbers = np.random.default_rng(0).integers(count, size=200).tolist()  # it imports, which is not the work
    return lambda: [read(at)[9, 9] for at in numbers]


def through_pims(library, path):
    import pims

    frames = pims.open(str(path)) if library == "videoarray" else pims.PyAVReaderIndexed(str(path))
    return [frames[at][9, 9] for at in np.random.default_rng(0).integers(len(frames), size=20).tolist()]


def _sound(library, path):
    """A function that gives the first channel between two times."""
    if library == "videoarray":
        import videoarray as va

        video = va.VideoArray(path)
        video.audio(0, 0.1)
        return lambda start, stop: video.audio(start, stop).values[:, 0]
    from torchcodec.decoders import AudioDecoder

    decoder = AudioDecoder(path)
    decoder.get_samples_played_in_range(0, 0.1)
    return lambda start, stop: decoder.get_samples_played_in_range(start, stop).data[0].numpy()


def whole_sound(library, path):
    read = _sound(library, path)
    return lambda: [read(0, 600)[::100].std()]


def random_sound(library, path):
    read = _sound(library, path)
    starts = np.random.default_rng(0).uniform(0, 590, 20).tolist()  # it imports, which is not the work
    return lambda: [read(start, start + 1).std() for start in starts]


def cut(library, path):
    """The peer is the same command without ``--copy``."""
    from videoarray._apps.cli import main

    with tempfile.TemporaryDirectory() as folder:
        copy = ["--copy"] * (library == "videoarray")
        return [main(["clip", str(path), f"{folder}/cut.mp4", "--seconds", "104:164", *copy])]
