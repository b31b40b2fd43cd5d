"""The player's half in the kernel. The browser asks for one frame at a time: see playback.js."""

import threading
import time
import uuid
from importlib.resources import files
from typing import Any

import anywidget
import traitlets
from IPython.display import publish_display_data

from videoarray._player.rows import checked_number
from videoarray._player.screen import Drawing, Screen
from videoarray._player.still import still


def _text_of(*names: str) -> str:
    return "\n".join(files("videoarray._player").joinpath(name).read_text(encoding="utf-8") for name in names)


class Player(anywidget.AnyWidget):
    """A widget that plays and scrubs frames. `show` makes one.

    Space plays and pauses. The left and right arrows step by one frame, or by ten with Shift. Page Up and
    Page Down step by a hundred, and Home and End go to the ends. All views of one player show the same frame.
    A saved notebook keeps the frame at which the player last stood still, as a picture with its number.
    Once the page has been reloaded, that picture stays as it is until the cell is run again.

    Attributes
    ----------
    frame : int
        The frame on screen. Set it to move the player, or pass ``"frame"`` to ``observe`` to follow it. For a
        selection that knows its frames, it is the frame's number in the video, and setting a number that is
        not in the selection raises a ValueError. For other arrays it is the row.
    """

    frame: Any = traitlets.Any()

    _esm = _text_of(
        "playback.js", "view.js"
    )  # anywidget takes one module, which cannot import its neighbours
    _css = _text_of("view.css")
    _facts: Any = traitlets.Dict().tag(sync=True)
    _shown: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, screen: Screen, row: int) -> None:
        self._screen, self._drawing = screen, screen.draw(row, may_raise=True)
        self._density = 1.0
        self._moves = 0  # how often `frame` was set from Python
        self._name = f"videoarray-{uuid.uuid4().hex}"
        self._still: Drawing | None = None  # the one in the notebook
        self._lock = threading.Lock()  # JupyterLab can be set to send requests while a cell runs
        rows = screen.rows
        super().__init__(
            frame=self._number,
            _facts={"length": rows.length, "unit": rows.unit, "size": screen.size, "name": self._name},
            _shown=self._message(),
        )
        self.on_msg(self._answer)

    def __repr__(self) -> str:
        return f"<videoarray player, {self._screen.rows.length} frames>"

    @property
    def _number(self) -> int:
        return int(self._screen.rows.numbers[self._drawing.row])

    def _message(self, **more: Any) -> dict[str, Any]:
        start, stop = self._screen.rows.span(self._drawing.row)
        place = {"number": self._number, "start": start, "stop": stop, "moves": self._moves}
        return self._drawing._asdict() | place | more

    @traitlets.validate("frame")
    def _check_frame(self, proposal: Any) -> int:
        if (number := checked_number(proposal["value"])) != self._number:
            self._screen.rows.find(number)
        return number

    @traitlets.observe("frame")
    def _move(self, change: Any) -> None:
        with self._lock:
            if self.frame == self._number:  # the browser moved, and has its picture
                return
            self._moves += 1
            self._drawing = self._screen.draw(self._screen.rows.find(self.frame), self._density)
            self._shown = self._message()
        self._update_still()

    def _answer(self, _: object, request: dict[str, Any], buffers: object) -> None:
        if request.get("at_rest"):
            self._update_still()
            return
        with self._lock:
            began, row = time.monotonic(), self._row_for(request)
            if is_reset := request.get("reset_levels"):
                self._screen.contrast.reset()
            is_drawn = self._drawing.picture and (row, request["density"]) == (
                self._drawing.row,
                self._density,
            )
            if is_reset or not is_drawn:
                self._density = request["density"]
                self._drawing = self._screen.draw(row, self._density)
            self._shown = self._message(request=request["id"], took=time.monotonic() - began)
        self.frame = self._number

    def _row_for(self, request: dict[str, Any]) -> int:
        rows = self._screen.rows
        if request.get("moves", self._moves) != self._moves:  # it was on its way when `frame` was set
            return self._drawing.row
        if "seconds" in request:
            return rows.at(request["seconds"])
        if "number" in request:
            return rows.nearest(int(request["number"]))
        return min(max(int(request.get("row", self._drawing.row)), 0), rows.length - 1)

    def _ipython_display_(self) -> None:
        """Two outputs, of which one is seen at a time: see still.py."""
        data, metadata = self._repr_mimebundle_() or ({}, {})
        publish_display_data(data, metadata)  # type: ignore[no-untyped-call]
        self._publish_still(update=False)

    def _update_still(self) -> None:
        if self._still and self._still != self._drawing:
            self._publish_still(update=True)

    def _publish_still(self, *, update: bool) -> None:
        self._still = self._drawing
        forms = still(self._still, self._name, self._screen.size[0])
        publish_display_data(forms, transient={"display_id": self._name}, update=update)  # type: ignore[no-untyped-call]
