"""The names of members in tar and zip archives.

``tar cf all.tar .`` puts ``./`` before every name. fsspec takes that for a folder, and a glob takes such a
folder for hidden. So it is dropped from the names in an archive and from those in URLs, as unpacking does.
"""

import re
import zipfile

from fsspec import AbstractFileSystem
from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem

_DOT_IN_URL = re.compile(r"\A(tar|zip)://\.(/|\Z)")


def without_leading_dot(link: str) -> str:
    """Give ``tar://a.mp4`` for ``tar://./a.mp4``. A link into anything but an archive stays as it is."""
    return _DOT_IN_URL.sub(r"\1://", link)


def drop_leading_dots(filesystem: AbstractFileSystem) -> None:
    """Rename the members in a filesystem that was just made, if it is an archive's. No file is changed."""
    if isinstance(filesystem, TarFileSystem):
        _rename_in_tar(filesystem)
    elif isinstance(filesystem, ZipFileSystem):
        _rename_in_zip(filesystem.zip)


def _rename_in_tar(filesystem: TarFileSystem) -> None:
    members = [member for member in filesystem.tar.getmembers() if member.name.startswith("./")]
    for member in members:
        member.name = member.name.removeprefix("./")
    if members:
        filesystem._index()


def _rename_in_zip(archive: zipfile.ZipFile) -> None:
    for member in archive.infolist():
        is_root_folder = member.filename == "./"
        if not is_root_folder:
            member.filename = member.filename.removeprefix("./")
    archive.NameToInfo = {member.filename: member for member in archive.infolist()}
