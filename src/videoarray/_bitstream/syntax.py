"""What can be learnt from a codec's packets without decoding them.

Note [Parameter sets]
    A keyframe need not carry all that a decoder must know. Parameter sets may have changed in-band long
    before it, and FFmpeg works around old encoders' bugs only once it has seen their name in the first
    packet. The scan gathers these headers, and the index keeps for each keyframe a *preamble* to put in front
    of it.

Note [Safe keyframes]
    A container's keyframe flag is no proof: an AVI without its index flags every packet, and many decoders
    start anywhere without complaint. A flagged packet is a safe start only if the codec is intra-only, if
    the packet's own header says so, or if the scan has decoded from it and got the pictures of a plain
    playback. A header that the scan did not read is checked by the first read that starts there.
"""

from dataclasses import dataclass, field


@dataclass
class Ordering:
    """The order of display, as the packets' own headers give it."""

    packets: list[int]  # those that hold a picture, in the order shown
    jumps: list[int] = field(default_factory=list)  # those just after a missing reference picture
    regular: bool = True  # no fields, packed pictures or unreadable headers


class Syntax:
    """A reader of one codec's packet headers; this base reads none. Only `note` methods change it."""

    has_preambles = False
    tells_keyframes = False  # `starts_cleanly` answers for every intact packet
    needs_primer = True  # the first keyframe may hold tables that later ones rely on
    loses_pictures = False  # the scan met something at which the decoder may give fewer pictures
    has_parameters_in_band = False  # a packet has carried parameter sets, and not only the container

    def starts_cleanly(self, packet: bytes) -> bool | None:
        """True if this and later pictures need no earlier packet; None if the packet does not say."""
        return None

    def is_disposable(self, packet: bytes) -> bool:
        """True if it is certain that no other picture refers to this one."""
        return False

    def is_malformed(self, packet: bytes) -> bool:
        """True if the packet plainly lacks the structure of this codec's packets."""
        return False

    def has_hole(self, packet: bytes) -> bool:
        """True if the packet holds zeros that no encoder can have written. It runs on every packet."""
        return False

    def note_extradata(self, extradata: bytes) -> None:
        """Take the codec's parameters from new extradata, for all later packets."""

    def note_headers(self, packet: bytes) -> None:
        """Gather what belongs in the preamble."""

    def note_picture(self, packet: bytes, is_key: bool) -> None:
        """Gather what `ordering` needs. Called for every packet in turn."""

    def preamble(self) -> bytes:
        """The headers so far, to put before a keyframe that decoding starts at: see Note [Parameter sets]."""
        return b""

    def colour_headers(self, packet: bytes) -> bytes:
        """The bytes of the headers in force at this keyframe that could hold colour tags."""
        return self.preamble()

    def ordering(self) -> Ordering | None:
        """The order of display of the pictures noted so far, or None if their headers do not give it."""
        return None


class SelfContained(Syntax):
    """The syntax of a codec whose keyframes need nothing from earlier packets."""

    needs_primer = False
