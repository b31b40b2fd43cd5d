"""`show`, which needs no widget library until it is called."""

from typing import Any

from videoarray._frame_source import check_not_one_frame, frame_source
from videoarray._player.screen import Screen


def show(video: Any) -> Any:
    """A widget that plays and scrubs a video in a notebook. It reads only the frames that it shows.

    Parameters
    ----------
    video : source, VideoArray or array
        Any array of gray, RGB or RGBA frames, lazy or not. Other dtypes than uint8 and bool are scaled to the
        range of the frames shown so far. An array with no times of its own plays at 30 frames a second.
    """
    source = frame_source(video)
    check_not_one_frame(source)
    screen = Screen(source)
    try:
        from videoarray._player.widget import Player
    except ModuleNotFoundError as error:
        raise ImportError(
            "show needs anywidget, the extra 'notebook': pip install anywidget, and reload the page."
        ) from error
    return Player(screen)
