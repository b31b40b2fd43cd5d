"""The player's half in the kernel. The browser asks for one frame at a time: see playback.js."""

import threading
import time
import uuid
from importlib.resources import files
from typing import Any

import anywidget
import traitlets
from IPython.display import publish_display_data

from videoarray._model.wording import counted
from videoarray._player.rows import COUNTS_ROWS, checked_number
from videoarray._player.screen import Drawing, Screen
from videoarray._player.still import still


def _read_asset(name: str) -> str:
    return files("videoarray._player").joinpath(name).read_text(encoding="utf-8")


class Player(anywidget.AnyWidget):
    """A widget that plays and scrubs frames. `show` makes one.

    Space plays and pauses. The left and right arrows step by one frame, or by ten with Shift. Page Up and
    Page Down step by a hundred, and Home and End go to the ends. Typing a number and Enter goes to that
    frame. All views of one player show the same frame. A saved notebook keeps the frame at which the player
    last stood still, as a picture with its number.

    Attributes
    ----------
    frame : int
        The frame on screen. Set it to move the player, or pass ``"frame"`` to ``observe`` to follow it. For a
        selection that knows its frames, it is the frame's number in the video, and setting a number that is
        not in the selection raises a ValueError. For other arrays it is the row.
    """

    frame: Any = traitlets.Any()

    # anywidget takes one module, which cannot import its neighbours.
    _esm = "\n".join([_read_asset("playback.js"), _read_asset("still.js"), _read_asset("view.js")])
    _css = _read_asset("view.css")
    _facts: Any = traitlets.Dict().tag(sync=True)  # what the browser needs to lay out the player
    _shown: Any = traitlets.Dict().tag(sync=True)  # the latest `_message`

    def __init__(self, screen: Screen, row: int) -> None:
        self._screen = screen
        self._drawing = screen.draw(row, may_raise=True)
        self._density = 1.0  # of the screen that `_drawing` was made for
        self._moves = 0  # how often `frame` was set from Python
        self._name = f"videoarray-{uuid.uuid4().hex}"
        self._still: Drawing | None = None  # the one in the notebook
        self._lock = threading.Lock()  # JupyterLab can be set to send requests while a cell runs
        rows = screen.rows
        facts = {
            "length": rows.length,
            "unit": rows.unit,
            "hint": COUNTS_ROWS if rows.unit == "row" else "",
            "size": screen.size,
            "name": self._name,
        }
        super().__init__(frame=self._drawn_number, _facts=facts, _shown=self._message())
        self.on_msg(self._answer)

    def __repr__(self) -> str:
        rows = self._screen.rows
        return f"<videoarray player, {counted(rows.length, rows.unit)}>"

    @property
    def _drawn_number(self) -> int:
        """The frame number of the latest drawing."""
        return int(self._screen.rows.numbers[self._drawing.row])

    def _message(self, **extra_fields: Any) -> dict[str, Any]:
        """What the browser is told of the latest drawing: its picture, its label, and when it is played."""
        start, stop = self._screen.rows.span(self._drawing.row)
        position = {"number": self._drawn_number, "start": start, "stop": stop, "moves": self._moves}
        return self._drawing._asdict() | position | extra_fields

    @traitlets.validate("frame")
    def _check_frame(self, proposal: Any) -> int:
        """Refuse a value for `frame` unless it is the number of a frame that the player has."""
        number = checked_number(proposal["value"])
        if number != self._drawn_number:
            self._screen.rows.find(number)
        return number

    @traitlets.observe("frame")
    def _move(self, change: Any) -> None:
        """Draw and send the frame that Python has set `frame` to."""
        with self._lock:
            if self.frame == self._drawn_number:  # the browser moved, and has its picture
                return
            self._moves += 1
            self._drawing = self._screen.draw(self._screen.rows.find(self.frame), self._density)
            self._shown = self._message()
        self._update_still()

    def _answer(self, _: object, request: dict[str, Any], buffers: object) -> None:
        """Handle a message from the browser, which asks for a frame or says that the player is at rest."""
        if request.get("at_rest"):
            self._update_still(even_if_current=request.get("is_new_page", False))
            return
        with self._lock:
            start_time = time.monotonic()
            row = self._row_for(request)
            density = request["density"]
            resets_levels = request.get("reset_levels")
            if resets_levels:
                self._screen.contrast.reset()
            is_drawn = self._drawing.picture and row == self._drawing.row and density == self._density
            if resets_levels or not is_drawn:
                self._density = density
                self._drawing = self._screen.draw(row, density)
            self._shown = self._message(request=request["id"], took=time.monotonic() - start_time)
        self.frame = self._drawn_number

    def _row_for(self, request: dict[str, Any]) -> int:
        """The row that the browser asks for, by seconds of playing, by row, or by steps from a number."""
        rows = self._screen.rows
        if request.get("moves", self._moves) != self._moves:  # it was on its way when `frame` was set
            return self._drawing.row
        if "seconds" in request:
            return rows.at(request["seconds"])
        if "number" in request:
            row = rows.nearest(int(request["number"])) + int(request.get("steps", 0))
        else:
            row = int(request.get("row", self._drawing.row))
        return min(max(row, 0), rows.length - 1)

    def _ipython_display_(self) -> None:
        """Publish the widget and its still, as two outputs of which one is seen at a time: see still.py."""
        data, metadata = self._repr_mimebundle_() or ({}, {})
        publish_display_data(data, metadata)  # type: ignore[no-untyped-call]
        self._publish_still(update=False)

    def _update_still(self, *, even_if_current: bool = False) -> None:
        """Replace the notebook's still, if it has one and that is not the latest drawing.

        A page that was just loaded has the still that was saved, which may be older than the last one sent.
        """
        if self._still and (even_if_current or self._still != self._drawing):
            self._publish_still(update=True)

    def _publish_still(self, *, update: bool) -> None:
        self._still = self._drawing
        width, _ = self._screen.size
        forms = still(self._still, self._name, width)
        publish_display_data(forms, transient={"display_id": self._name}, update=update)  # type: ignore[no-untyped-call]
