"""Whether a stream's headers differ in their colour tags: see Note [Changing colour tags]."""

import av

from videoarray._bitstream.syntax import Syntax
from videoarray._decoding.decoder import Decoder, check_memory, make_packet


class ColourWatch:
    """Has a fresh decoder read each new set of headers. A stream with only one set costs nothing."""

    def __init__(self, decoder: str, extradata: bytes) -> None:
        self._decoder, self.extradata = decoder, extradata
        self._seen: set[tuple[bytes, bytes]] = set()
        self._unread: dict[tuple[bytes, bytes], bytes] = {}
        self._tags: set[tuple[int, int]] = set()

    @property
    def found_change(self) -> bool:
        return len(self._tags) > 1

    def note_keyframe(self, packet: bytes, syntax: Syntax) -> None:
        if self.found_change or (headers := (self.extradata, syntax.colour_headers(packet))) in self._seen:
            return
        self._seen.add(headers)
        self._unread[headers] = syntax.preamble() + packet
        while self._unread and len(self._seen) > 1:
            headers, data = self._unread.popitem()
            decoder = Decoder(self._decoder, {}, headers[0], 1, strict=False)
            try:
                decoder.decode(make_packet(data, 0, is_key=True))
            except av.FFmpegError as error:  # damage is no reason to play the file; a later keyframe may tell
                check_memory(decoder.pixels, error)
                self._seen.remove(headers)
            else:
                self._tags.add(decoder.colour_tags)
