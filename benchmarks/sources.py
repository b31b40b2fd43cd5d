"""Time images, the PIMS reader, sound and cuts beside the peers, and print a Markdown table.

    python benchmarks/sources.py 1080p.mp4 --rows stack-pass png-random

Every run is a new process, with an empty cache folder and its imports done. Opening is timed, but for
random images and sound. All sides must give the same values. Needs Linux and the ffmpeg command.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import report
import source_code
import videos

FRAMES = 2000  # of 512 x 512 in 16 bits
IMAGES, PNGS = ("tifffile", "dask-image"), ("pillow", "dask-image")
# The title, the work, the input, and the peers.
ROWS = {
    "stack-pass": ("An ImageJ stack, a pass", "whole_pass", "imagej.tif", IMAGES),
    "stack-random": ("An ImageJ stack, 200 random frames", "random_frames", "imagej.tif", IMAGES),
    "pages-pass": ("A camera's BigTIFF, a pass", "whole_pass", "pages.tif", IMAGES),
    "pages-random": ("A camera's BigTIFF, 200 random frames", "random_frames", "pages.tif", IMAGES),
    "deflate-pass": ("A Deflate stack, a pass", "whole_pass", "deflate.tif", IMAGES),
    "deflate-random": ("A Deflate stack, 200 random frames", "random_frames", "deflate.tif", IMAGES),
    "tiffs-pass": ("A folder of TIFFs, a pass", "whole_pass", "tif", IMAGES),
    "tiffs-random": ("A folder of TIFFs, 200 random frames", "random_frames", "tif", IMAGES),
    "png-pass": ("A folder of PNGs, a pass", "whole_pass", "png", PNGS),
    "png-random": ("A folder of PNGs, 200 random frames", "random_frames", "png", PNGS),
    "png-open": ("A folder of 100,000 PNGs, opening", "opening", "many", ("dask-image",)),
    "pims": ("`pims.open` and 20 random frames", "through_pims", "video", ("pims",)),
    "sound-whole": ("Ten minutes of AAC in MP4", "whole_sound", "sound.mp4", ("torchcodec",)),
    "sound-opus": ("Ten minutes of Opus in Matroska", "whole_sound", "sound.mkv", ("torchcodec",)),
    "sound-random": ("20 random seconds of the AAC", "random_sound", "sound.mp4", ("torchcodec",)),
    "sound-random-opus": ("20 random seconds of the Opus", "random_sound", "sound.mkv", ("torchcodec",)),
    "copy": ("`clip --copy` of a minute of the video", "cut", "sound.mp4", ("encoding",)),
}


def make_images(video, folder):
    import tifffile
    from PIL import Image

    import videoarray as va

    clean = va.VideoArray(video, format="gray", height=512, width=512)[:100].astype("u2") * 8
    frames = np.resize(
        clean + np.random.default_rng(0).integers(0, 32, clean.shape, "u2"), (FRAMES, 512, 512)
    )
    for kind in ("tif", "png"):
        (folder / kind).mkdir(parents=True)
    tifffile.imwrite(folder / "imagej.tif", frames, imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite(folder / "deflate.tif", frames[:500], compression="zlib")
    with tifffile.TiffWriter(folder / "pages.tif", bigtiff=True) as pages:
        for number, frame in enumerate(frames):
            pages.write(frame, metadata=None)
            tifffile.imwrite(folder / "tif" / f"{number:05}.tif", frame)
    for number, frame in enumerate(frames[:500]):
        Image.fromarray(frame).save(folder / "png" / f"{number:05}.png", compress_level=1)


def make_many_images(folder):
    from PIL import Image

    folder.mkdir(parents=True)
    Image.new("L", (32, 32)).save(first := folder / "frame_000000.png")
    data = first.read_bytes()
    for number in range(1, 100_000):
        (folder / f"frame_{number:06}.png").write_bytes(data)


def make_sound(video, folder):
    """The video in a loop for ten minutes, with a tone that rises."""
    folder.mkdir(parents=True)
    tone = "aevalsrc=0.3*sin(t*(900+t))|0.3*sin(t*(700+t)):s=48000"
    for name, codec in (("sound.mp4", "aac"), ("sound.mkv", "libopus")):
        inputs = ["-stream_loop", "-1", "-i", video, "-f", "lavfi", "-i", tone, "-t", "600"]
        subprocess.run(
            ["ffmpeg", "-v", "error", *inputs, "-c:v", "copy", "-c:a", codec, folder / name], check=True
        )


def input_for(name, video):
    if name == "many":
        return videos.derived(video, "many", make_many_images)
    if name.startswith("sound"):
        return videos.derived(video, "sound", lambda to: make_sound(video, to)) / name
    return (
        video
        if name == "video"
        else videos.derived(video, "images", lambda to: make_images(video, to)) / name
    )


def run(work, library, path):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--inside", work, library, path]
        said = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache})
    return json.loads(said.splitlines()[-1])


def inside(work, library, path):
    for module in source_code.MODULES[library]:
        importlib.import_module(module)
    start = time.perf_counter()
    values = getattr(source_code, work)(library, Path(path))
    if callable(values):  # opening is done, and is not the work
        start = time.perf_counter()
        values = values()
    seconds = time.perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(json.dumps({"seconds": seconds, "peak": peak, "values": np.asarray(values, float).tolist()}))


def line(name, video, repeats):
    title, work, given, peers = ROWS[name]
    path = input_for(given, video)
    run(work, "videoarray", path)  # so that the files are in the page cache
    runs = {library: [run(work, library, path)] for library in ("videoarray", *peers)}
    least_seconds = min(runs[peer][0]["seconds"] for peer in peers)
    # Once is enough for a peer that is far behind another.
    contenders = [peer for peer in peers if runs[peer][0]["seconds"] <= 2 * least_seconds]
    for _ in range(repeats - 1):
        for library in ("videoarray", *contenders):
            runs[library].append(run(work, library, path))
    seconds = {}
    for library, outcomes in runs.items():
        for outcome in outcomes:
            np.testing.assert_allclose(outcome["values"], runs["videoarray"][0]["values"], atol=1e-3)
        seconds[library] = statistics.median(outcome["seconds"] for outcome in outcomes)
    best = min(peers, key=seconds.get)
    theirs = ", ".join(f"{1000 * seconds[peer]:,.0f} {peer}" for peer in peers)
    peaks = " / ".join(f"{runs[library][0]['peak'] / 1e6:.0f}" for library in ("videoarray", best))
    ours = seconds["videoarray"]
    return f"| {title} | {1000 * ours:,.0f} | {theirs} | {seconds[best] / ours:.2f} | {peaks} |"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("video", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(report.header(["Work", "videoarray, ms", "Peers, ms", "Ratio", "Peak MB, ours / theirs"]))
    for name in arguments.rows:
        print(line(name, arguments.video, arguments.repeats), flush=True)


if __name__ == "__main__":
    inside(*sys.argv[2:]) if sys.argv[1:2] == ["--inside"] else main()
