"""Any video file as a lazy, frame-exact array."""

from videoarray._apply import apply
from videoarray._array import VideoArray, imread
from videoarray._jobs.map_frames import map_frames
from videoarray._jobs.map_videos import map_videos
from videoarray._jobs.open_results import open_results
from videoarray._model.errors import DecodeError, DecodeWarning, VideoError
from videoarray._model.facts import Info, Report
from videoarray._player.show import show
from videoarray._sample import sample_video
from videoarray._table import to_table
from videoarray._video_sets.clips import Clips
from videoarray._writing.imwrite import imwrite

__version__ = "0.4.0"

__all__ = [
    "Clips",
    "DecodeError",
    "DecodeWarning",
    "Info",
    "Report",
    "VideoArray",
    "VideoError",
    "__version__",
    "apply",
    "imread",
    "imwrite",
    "map_frames",
    "map_videos",
    "open_results",
    "sample_video",
    "show",
    "to_table",
]
