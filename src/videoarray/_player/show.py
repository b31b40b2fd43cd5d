"""`show`, which needs no widget library until it is called."""

from typing import TYPE_CHECKING, Any

from videoarray._frame_source import FrameSource, check_not_one_frame, frame_source
from videoarray._player.contrast import checked_levels
from videoarray._player.rows import checked_number
from videoarray._player.screen import Screen

if TYPE_CHECKING:
    from videoarray._player.widget import Player


def show(video: Any, *, frame: int | None = None, levels: tuple[float, float] | None = None) -> "Player":
    """Play and scrub a video in a Jupyter notebook.

    The kernel decodes only the frames that are shown, and sends them at the size of the screen. The player
    therefore works for any codec and on a remote kernel, and it waits while a cell runs. It has no sound.

    Parameters
    ----------
    video : source, VideoArray or array
        A video, or any array of gray, RGB or RGBA frames, lazy or not. It plays by its own times, or at 30
        frames a second if it has none. A selection plays its bouts back to back, and waits at most a second
        for frames that it leaves out.
    frame : int, optional
        The frame at which the player opens, by default the first. For a selection that knows its frames, this
        is the frame's number in the video. For other arrays it is the row. A slice of a `VideoArray` is a
        NumPy array, which counts rows, while a slice of `imread`'s array keeps the video's numbers.
    levels : (float, float), optional
        The values to show as black and as white. By default, bool and uint8 are shown as they are, unless
        the uint8 values stay below 64, as in a mask of labels. For those and for other dtypes, the levels
        widen to take in the frames shown so far, and the button "Reset levels" starts again from the frame on
        screen. A frame that would widen them more than fourfold, such as a flash, does not change them for
        the other frames. If the values lie on both sides of zero, as in a difference, zero is middle gray.
        Where the frame on screen leaves the kind of values in doubt, the middle and the last are read once.

    Returns
    -------
    Player
        A widget. Its attribute ``frame`` is the frame on screen, which you can read, set and observe.

    Raises
    ------
    TypeError
        If `frame` is not an integer, or `levels` is not two numbers.
    ValueError
        If `video` does not have the shape of frames, `frame` is not among them, or `levels` do not rise.
    ImportError
        If the extra ``notebook`` is not installed.

    Examples
    --------
    >>> video = va.VideoArray(va.sample_video())
    >>> player = va.show(video, frame=300)
    >>> player.frame = 100
    >>> video[player.frame].shape
    (360, 480, 3)
    """
    number = None if frame is None else checked_number(frame)
    fixed_levels = None if levels is None else checked_levels(levels)
    source = _with_frame_coordinate(frame_source(video), video)
    check_not_one_frame(source)
    screen = Screen(source, fixed_levels)
    row = 0 if number is None else screen.rows.find(number)
    try:
        from videoarray._player.widget import Player
    except ModuleNotFoundError as error:
        raise ImportError(
            "show needs anywidget, the extra 'notebook': pip install anywidget, and reload the page."
        ) from error
    return Player(screen, row)


def _with_frame_coordinate(source: FrameSource, video: Any) -> FrameSource:
    """If the frames have no numbers and `video` is a DataArray, take them from its coordinate ``frame``."""
    if source.numbers is not None or not hasattr(video, "dims"):
        return source
    coordinate = getattr(video, "coords", {}).get("frame")
    if coordinate is None or coordinate.dims != ("time",) or coordinate.dtype.kind not in "iu":
        return source
    return source._replace(numbers=coordinate.values.astype("int64"))
