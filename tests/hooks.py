"""The few private places that tests need: counters, the process's pools, and the number of cores.

Tests use these and the public API, so that moving code changes this file and no test.
"""

import itertools
import threading
import time
import tracemalloc
import weakref
from types import SimpleNamespace

from videoarray._apps.cli import main as run_command
from videoarray._apps.napari_writer import write_image as save_napari_layer
from videoarray._audio.track import IDLE_TRACKS
from videoarray._code import libraries
from videoarray._decoding import pool, tiff_stacks
from videoarray._decoding.cursor import Cursor
from videoarray._decoding.decoder import Decoder
from videoarray._decoding.demuxer import Demuxer, SourceFile
from videoarray._expressions import decoded_rows, reduction_kernels, reductions, tiles
from videoarray._expressions.nodes import base
from videoarray._io import place, source
from videoarray._io.place import Place
from videoarray._io.remote import ranges
from videoarray._io.remote.byte_cache import BYTE_CACHE
from videoarray._jobs import task
from videoarray._pixels.convert import IDLE_SCALERS, Converter
from videoarray._reading import batches, policy, single_frames
from videoarray._runtime import idle_pool, limits, progress
from videoarray._scanning import checksums, reuse
from videoarray._scanning.playback import Playback
from videoarray._scanning.table import TableBuilder
from videoarray._stores import copies, saved_index, saved_pieces, user_cache

__all__ = ["run_command", "save_napari_layer"]

AHEAD_BATCHES = single_frames.AHEAD_BATCHES  # that are read ahead of a viewer
AHEAD_FRAMES = AHEAD_BATCHES * single_frames.MOST_BATCH_FRAMES
SAVE_SECONDS = task, "SAVE_SECONDS"
EVENTS = {
    "packet": (Decoder, "decode"),  # a read gives a decoder a packet, or None to drain it
    "borrow": (pool, "borrow"),  # a read takes a decoder from the pool, or a new one
    "seek": (Cursor, "_start"),
    "scan": (reuse, "scan"),
    "second scan": (batches, "scan"),  # a task's part of the index has no safe keyframe
    "indexed packet": (TableBuilder, "add"),  # a scan demuxes a packet
    "scanned packet": (Playback, "feed"),  # a scan decodes a packet
    "open": (Demuxer, "__init__"),  # FFmpeg opens a container
    "read": (source.Source, "read"),
    "conversion": (Converter, "__call__"),
    "single frames": (batches.RunReader, "read"),  # frames are read for a loop or a viewer, or ahead of one
}


def watch(monkeypatch, event, before=None, after=None):
    """At each of an event, call `before` with its arguments and `after` with its result."""
    owner, name = EVENTS[event]
    real = getattr(owner, name)

    def watched(*args, **kwargs):
        if before:
            before(*args)
        result = real(*args, **kwargs)
        if after:
            after(result)
        return result

    monkeypatch.setattr(owner, name, watched)


def count(monkeypatch):
    """Lists that grow by an item for each event in this process.

    An item of `packets` is the number of threads of its decoder, and one of `bytes` is the size of a read.
    """
    seen = SimpleNamespace(packets=[], bytes=[])
    watch(
        monkeypatch, "packet", lambda decoder, packet: packet is None or seen.packets.append(decoder.threads)
    )
    watch(monkeypatch, "read", after=lambda data: seen.bytes.append(len(data)))
    for event in ("seek", "scan", "scanned packet", "open", "conversion"):
        setattr(seen, event.replace(" ", "_") + "s", log := [])
        watch(monkeypatch, event, lambda *_, log=log: log.append(None))
    return seen


def reset_process(monkeypatch, cache_folder):
    """Leave nothing warm, and use another folder as the user's cache."""
    monkeypatch.setattr(user_cache, "folder", lambda: Place(str(cache_folder), True))
    for ahead in single_frames.READ_AHEADS.items():
        ahead.stop()
    for kept in (
        single_frames.READ_AHEADS,
        pool.IDLE,
        IDLE_SCALERS,
        tiff_stacks.IDLE_TIFFS,
        IDLE_TRACKS,
        BYTE_CACHE,
    ):
        kept.clear()
    policy._messages_about.cache_clear()


def forget_decoders():
    pool.IDLE.clear()


def forget_bytes():
    """Drop what was fetched from remote files."""
    BYTE_CACHE.clear()


def idle_decoders():
    return len(pool.IDLE.items())


def wait_for_reading_ahead():
    deadline = time.monotonic() + 60
    while any(thread.name == "videoarray" for thread in threading.enumerate()):  # one may start another
        assert time.monotonic() < deadline
        time.sleep(0.005)


def stop_tracing_memory():
    """CPython can crash if tracemalloc stops while another thread allocates."""
    wait_for_reading_ahead()
    tracemalloc.stop()


def set_cores(monkeypatch, cores):
    for module in (limits, pool):
        monkeypatch.setattr(module, "all_cores", lambda: cores)


def set_batches_ahead_of_a_viewer(monkeypatch, frames, growth_frames=1):
    """Make each batch that is read ahead this long. They grow by a frame after every `growth_frames`."""
    monkeypatch.setattr(single_frames, "MOST_BATCH_FRAMES", frames)
    monkeypatch.setattr(single_frames, "GROWTH_FRAMES", growth_frames)


def expire_promptly(monkeypatch):
    monkeypatch.setattr(idle_pool, "SWEEP_SECONDS", 0.01)


def save_every_index(monkeypatch):
    monkeypatch.setattr(reuse, "FEW_PACKETS", 0)


def save_every_batch(monkeypatch):
    monkeypatch.setattr(*SAVE_SECONDS, -1)


def fail_after_pieces(monkeypatch, count, error):
    """Let a job save so many pieces. Saving any more raises the error."""
    numbers, save = itertools.count(), saved_pieces.SavedPieces.save

    def failing(*arguments):
        if next(numbers) >= count:
            raise error
        return save(*arguments)

    monkeypatch.setattr(saved_pieces.SavedPieces, "save", failing)


def treat_as_installed(monkeypatch, path):
    """A module's code then counts in a job by its name alone."""
    real = libraries.is_installed_file
    monkeypatch.setattr(libraries, "is_installed_file", lambda own: own == path or real(own))


def treat_files_as_large(monkeypatch):
    for module in (source, reuse, checksums, copies):
        monkeypatch.setattr(module, "SMALL_BYTES", 2 * source.SAMPLE_BYTES)


def show_progress_after(monkeypatch, seconds):
    monkeypatch.setattr(progress, "QUIET_SECONDS", seconds)


def set_stream_batch_bytes(monkeypatch, size):
    monkeypatch.setattr(base, "BATCH_BYTES", size)


def set_tile_elements(monkeypatch, elements):
    """Make small frames count as large ones, which are cut into tiles."""
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", elements)
    monkeypatch.setattr(reductions, "SLAB_ELEMENTS", elements)
    monkeypatch.setattr(reduction_kernels, "FEW_ELEMENTS", min(16, elements))


def shapes_of_decoded_rows(monkeypatch):
    """A set that gets the shape of the rows in each batch that is decoded for an expression."""
    shapes, read_runs = set(), decoded_rows.read_runs

    def watched(*args, **kwargs):
        for batch in read_runs(*args, **kwargs):
            shapes.add(batch.pixels.shape[1:])
            yield batch

    monkeypatch.setattr(decoded_rows, "read_runs", watched)
    return shapes


def count_frames_alive(monkeypatch):
    """A list that gets, after each read by an expression, how many decoded frames are in memory."""
    alive, most, read, read_runs = {}, [], decoded_rows.arrays.read, decoded_rows.read_runs

    def tracked(pixels):
        alive[key := object()] = len(pixels)
        weakref.finalize(pixels, alive.pop, key)
        most.append(sum(alive.copy().values()))
        return pixels

    def tracked_batch(batch):
        return batch._replace(pixels=tracked(batch.pixels))

    monkeypatch.setattr(decoded_rows.arrays, "read", lambda *args: tracked(read(*args)))
    monkeypatch.setattr(
        decoded_rows, "read_runs", lambda *args, **kwargs: map(tracked_batch, read_runs(*args, **kwargs))
    )
    return most


def give_last_frames_the_usual_step(monkeypatch):
    """As the scanner of version 0.2.0 did."""
    monkeypatch.setattr("videoarray._scanning.duration.with_last_frame", lambda source, index, *_: index)
    monkeypatch.setattr("videoarray._stores.saved_index.SCANNER_VERSION", 3)


def index_no_sound(monkeypatch):
    """As version 0.2.0 did, whose headers had no such field."""
    real = saved_index.metadata_for

    def metadata_for(place, source, stream, index, boundaries):
        del vars(index.header)["audio"]
        vars(index).pop("digest", None)
        return real(place, source, stream, index, boundaries)

    monkeypatch.setattr(saved_index, "metadata_for", metadata_for)


def play_first_pictures_whole(monkeypatch):
    """Make a scan decode the pixels of an H.264 MP4's first pictures, as it does for other files."""
    monkeypatch.setattr("videoarray._bitstream.mp4.first_h264_sample", lambda moov: None)


def leave_tiff_to_ffmpeg(monkeypatch):
    """As version 0.2.0 did."""
    monkeypatch.setattr("videoarray._scanning.scan.is_tiff", lambda source: False)


def open_with_ffmpeg_unchecked(path):
    """Give a file to FFmpeg as a scan does, but without first looking at what kind of file it is."""
    return Demuxer(SourceFile(source.Source.open(Place(str(path), True))))


def go_cold():
    """Forget idle decoders and fetched bytes, so that the next read asks the server."""
    forget_decoders()
    forget_bytes()


def forget_connections():
    """Leave no filesystem or remote file open, as in a new process."""
    place._connect_once.cache_clear()
    ranges._kept_file.cache_clear()
    ranges._opened_archive.cache_clear()
