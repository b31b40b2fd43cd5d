"""A set is the files that, by their metadata, hold one recording together. Each of them is a member."""

from collections.abc import Callable
from typing import NamedTuple

from videoarray._model.index import Ints
from videoarray._model.options import Plane
from videoarray._tiff.labels import Labels


class Member(NamedTuple):
    """One file of a set."""

    name: str
    positions: frozenset[int] = frozenset()  # the positions of the stage that it has pages of, if known
    uuid: str = ""
    # Gives the labels of its pages from the numbers of their directories and the offsets of their pixels.
    # Without it, the labels in the file itself hold.
    label_pages: Callable[[Ints, Ints], Labels] | None = None


class FileSet(NamedTuple):
    """The files of a set, in the order of time. If each has one page, `single_pages` has a row for each."""

    members: list[Member]
    single_pages: Labels | None = None

    def recording_of(self, member: Member, plane: Plane | None) -> list[Member]:
        """The files to open when the user gives only `member`.

        They are those of the same stage positions, or of the position that `plane` names. If that selects
        none, they are all files.
        """
        wanted_positions = {plane["R"]} if plane and "R" in plane else member.positions
        if not wanted_positions:
            return self.members
        matching = [
            other for other in self.members if not other.positions or other.positions & wanted_positions
        ]
        return matching or self.members
