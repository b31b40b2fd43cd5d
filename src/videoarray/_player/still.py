"""The picture that a saved notebook has in place of the player.

By default JupyterLab saves no widget's state, and it prefers an error to the other forms of a widget's
output. So the still is an output of its own, after the player's. Each hides the other with a style: a player
hides its stills, and a still hides the bare text that JupyterLab leaves where it has no widget to show.
The kernel updates the still by its display id, and still.js passes that on in a page that was reloaded.
"""

import base64
import html

from videoarray._player.screen import Drawing

STYLE = (
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child .videoarray-still)"
    " > .jp-OutputArea-output:not(:has(*)) {display: none}"
)


def still(drawing: Drawing, name: str, width: int) -> dict[str, str]:
    """Give the still as a notebook's output: its content for each media type.

    `name` is the CSS class by which its player hides it.
    """
    caption = f"{drawing.label}, {drawing.note}" if drawing.note else drawing.label
    forms = {"text/plain": caption}
    image = ""
    if drawing.picture:
        encoded = base64.b64encode(drawing.picture).decode()
        forms[drawing.kind] = encoded
        rendering = "pixelated" if drawing.kind == "image/png" else "auto"
        image = (
            f'<img src="data:{drawing.kind};base64,{encoded}" alt="{html.escape(drawing.label)}" '
            f'width="{width}" style="display:block;max-width:100%;image-rendering:{rendering}">'
        )
    text = html.escape(caption).replace("$", "<span>$</span>")  # Jupyter would typeset what lies between two
    forms["text/html"] = (
        f'<div class="videoarray-still {name}"><style>{STYLE}</style>{image}'
        f'<div style="font:13px monospace;margin-top:4px">{text} '
        '<span style="opacity:.7">(a still: run the cell to play)</span></div></div>'
    )
    return forms
