"""The player's half in the kernel. The browser asks for one frame at a time: see player.js."""

import base64
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from videoarray._player.screen import Screen


class Player(anywidget.AnyWidget):
    """Plays and scrubs frames."""

    _esm = files("videoarray._player").joinpath("player.js").read_text(encoding="utf-8")
    _length = traitlets.Int().tag(sync=True)
    _size: Any = traitlets.List().tag(sync=True)
    _shown: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, screen: Screen) -> None:
        super().__init__(
            _length=int(screen.length), _size=list(screen.size), _shown=screen.draw(0, may_raise=True)
        )
        self._screen = screen
        self.on_msg(self._answer)

    def _answer(self, _: object, request: dict[str, Any], buffers: object) -> None:
        row = request["row"] if "row" in request else self._screen.row_at(request["seconds"])
        self._shown = self._screen.draw(min(max(int(row), 0), self._length - 1), request["density"]) | {
            "request": request["id"]
        }

    def __repr__(self) -> str:
        return f"<videoarray player, {self._length} frames>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """With a still, for a notebook that is read without its kernel."""
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        still = (
            {self._shown["kind"]: base64.b64encode(self._shown["picture"]).decode()}
            if self._shown["kind"]
            else {}
        )
        return data | still | {"text/plain": repr(self)}, metadata
