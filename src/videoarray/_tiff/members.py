"""A set: the files that, by their metadata, hold one recording together."""

from collections.abc import Callable
from typing import NamedTuple

from videoarray._model.index import Ints
from videoarray._model.options import Plane
from videoarray._tiff.labels import Labels


class Member(NamedTuple):
    """One file of a set."""

    name: str
    positions: frozenset[int] = frozenset()  # of the stage, that it has pages of
    uuid: str = ""
    # Gives the labels of its pages from the numbers of their directories and the offsets of their pixels.
    # Without it, the file's own labels hold.
    labels: Callable[[Ints, Ints], Labels] | None = None


class FileSet(NamedTuple):
    """The `members` in the order of time. If each has one page, `single_pages` has a row for each."""

    members: list[Member]
    single_pages: Labels | None = None

    def recording_of(self, member: Member, plane: Plane | None) -> list[Member]:
        """The files that one stands for: those of its own positions, unless `plane` names another."""
        wanted = {plane["R"]} if plane and "R" in plane else member.positions
        found = [other for other in self.members if not other.positions or other.positions & wanted]
        return found if wanted and found else self.members
