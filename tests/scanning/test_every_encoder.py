"""Every encoder that PyAV has, in each container that takes it, against one sequential decode."""

import pickle
import shutil

import av
import clips
import crafted
import numpy as np
import pytest

import videoarray as va

FRAMES, GOP = 14, 5
HARDWARE = ("_amf", "_nvenc", "_qsv", "_v4l2m2m", "_vaapi", "_videotoolbox", "_mf", "_vulkan", "_d3d12va")
NO_PICTURES = ("vnull", "wrapped_avframe", "a64multi", "a64multi5")  # or none that FFmpeg can decode
SETTINGS = {
    "dnxhd": {"size": (120, 256), "options": {"profile": "dnxhr_lb"}},
    "dvvideo": {"size": (480, 720)},
    "h261": {"size": (144, 176)},
    "h263": {"size": (96, 128)},
    "xface": {"size": (48, 48)},
    "roqvideo": {"size": (64, 64)},
    "vc2": {"size": (64, 64), "options": {"b": "20M"}},
    "exr": {"pix_fmt": "gbrpf32le"},  # PyAV is no reference for its gray
    "rawvideo": {"pix_fmt": "yuv420p"},
    "cinepak": {"options": {"max_strips": "1", "max_extra_cb_iterations": "0"}},
    "libsvtav1": {"size": (64, 64), "options": {"svtav1-params": "lp=1"}},
    "libvpx-vp9": {"options": {"cpu-used": "8"}},
    **{name: {"options": {"bf": "2"}} for name in ("mpeg1video", "mpeg2video", "mpeg4")},
}
DELTA_CODECS = {"msvideo1", "cinepak", "rpza", "flashsv", "snow", "svq1", "zmbv", "qtrle", "msrle", "png"}


def encoders():
    for name in sorted(av.codecs_available):
        try:
            codec = av.Codec(name, "w")
        except ValueError:
            continue
        if codec.type == "video" and codec.name == name and not name.endswith(HARDWARE + NO_PICTURES):
            yield name


def write(path, encoder):
    """A box that moves over a still ground, so that delta codecs skip blocks. None if it won't play."""
    settings = SETTINGS.get(encoder, {})
    height, width = settings.get("size", (48, 64))
    pix_fmt = settings.get("pix_fmt") or av.Codec(encoder, "w").video_formats[0].name
    options = {"strict": "-2", "keyint_min": str(GOP), **settings.get("options", {})}
    if encoder == "libx265":
        options["x265-params"] = clips.X265.format(gop=GOP)
    try:
        with av.open(str(path), "w", container_options={"strict": "-2"}) as out:
            stream = out.add_stream(encoder, 30, options)
            context = stream.codec_context
            context.height, context.width, context.pix_fmt = height, width, pix_fmt
            context.gop_size, context.thread_count = GOP, 1
            for number in range(FRAMES):
                pixels = clips.draw(0, height, width)
                pixels[24:40, 3 * number : 3 * number + 8] = 255, 16 * number, 0
                frame = _frame(pixels, pix_fmt)
                frame.pts = number
                out.mux(stream.encode(frame))
            out.mux(stream.encode())
        return clips.play(path)
    except (av.FFmpegError, ValueError, AttributeError):
        return None


def _frame(pixels, pix_fmt):
    if pix_fmt == "pal8":
        palette = np.random.default_rng(0).integers(0, 256, (256, 4), np.uint8) | np.uint8([255, 0, 0, 0])
        return av.VideoFrame.from_ndarray((pixels[..., 1].copy(), palette), format="pal8")
    return av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format=pix_fmt, threads=1)


def files_of(encoder, folder):
    for suffix in (
        "avi",
        "mov",
        "mkv",
        *{"rv10": ["rm"], "rv20": ["rm"], "roqvideo": ["roq"]}.get(encoder, []),
    ):
        if (truth := write(path := folder / f"a.{suffix}", encoder)) is not None:
            yield path, truth
            if suffix == "avi":
                bare = crafted.without_index(shutil.copy(path, folder / "no_index.avi"))
                yield bare, clips.play(bare)


@pytest.mark.parametrize("encoder", list(encoders()))
def test_random_reads_give_the_frames_of_a_sequential_decode(encoder, tmp_path):
    tried = list(files_of(encoder, tmp_path))
    assert tried or encoder not in DELTA_CODECS
    if not tried:
        pytest.skip("none of these containers holds it")
    for path, truth in tried:
        video = va.VideoArray(path, format="rgb24", errors="raise")
        assert len(video) == len(truth), path.name
        for number in np.random.default_rng(0).permutation(len(truth)).tolist():
            assert np.array_equal(video[number], truth[number]), f"frame {number} of {path.name}, warm"
        sent = pickle.loads(pickle.dumps(video.to_dask(3)))
        for number in reversed(range(len(truth))):
            video.close()
            assert np.array_equal(sent[number].compute(scheduler="sync"), truth[number]), (
                f"frame {number} of {path.name}"
            )
        assert np.array_equal(list(video), truth) and video.check().ok, path.name


@pytest.mark.parametrize(
    "encoder",
    "libx264 libx265 libvpx libvpx-vp9 libsvtav1 mpeg2video mpeg4 msmpeg4 wmv2 flv h263 h263p ffv1 mjpeg "  # noqa: SIM905
    "prores dnxhd png huffyuv utvideo rawvideo".split(),
)
def test_common_codecs_open_without_a_full_decode_and_keep_their_keyframes(encoder, tmp_path, counts):
    fed = counts.scanned_packets
    tried = list(files_of(encoder, tmp_path))
    assert tried
    for path, _ in tried:
        fed.clear()
        video = va.VideoArray(path)
        assert len(fed) < FRAMES - GOP, path.name
        counts.packets.clear()
        video[-1]
        assert len(counts.packets) <= 2 * GOP, path.name


@pytest.mark.parametrize("encoder", ["msvideo1", "zmbv", "flashsv"])
def test_a_keyframe_that_decoding_has_proved_is_used(encoder, tmp_path, counts):
    write(path := tmp_path / "a.avi", encoder)
    last_key = max(number for number, (_, is_key) in enumerate(crafted.payloads(path)) if is_key)
    video = va.VideoArray(crafted.without_index(path))
    counts.packets.clear()
    video[-1]
    assert last_key > GOP and len(counts.packets) <= FRAMES - last_key + 1


@pytest.mark.filterwarnings("ignore::videoarray.DecodeWarning")
def test_damage_does_not_pass_for_proof(tmp_path):
    truth = write(path := tmp_path / "a.avi", "zmbv")
    clips.overwrite(crafted.without_index(path), *clips.packet_spans(path)[7], seed=1)
    video = va.VideoArray(path)
    damaged = video.check().damaged.tolist()
    assert damaged == [7, 8, 9]
    for number in reversed(range(FRAMES)):
        video.close()
        assert number in damaged or np.array_equal(video[number], truth[number])
