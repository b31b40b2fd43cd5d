"""TIFFs as microscopes' programs write them, after their documents and their public readers."""

import itertools
import json
import struct
import uuid

import numpy as np
import tifffile

HEIGHT, WIDTH = 12, 16


def pixels(*sizes, seed=0, frame=(HEIGHT, WIDTH)):
    return np.random.default_rng(seed).integers(4096, size=(*sizes, *frame), dtype="u2")


def pages(path, frames, descriptions, header=b"", **options):
    """A directory for each page, with its description. The `header` follows the TIFF's own."""
    with path.open("w+b") as file, tifffile.TiffWriter(file, bigtiff=bool(header), ome=False) as writer:
        writer.filehandle.write(header)
        for frame, description in zip(frames, descriptions, strict=False):
            writer.write(frame, description=description, metadata=None, **options)
    return path


def scanimage(path, frames, settings, *, version=2020, channels=1, first=1, stride=1, seconds=0.03):
    """`frames` are the pages. `first` is the number of the first frame, and `stride` the step to the next."""
    prefix = {3: "state.", 4: "scanimage.SI4.", 2015: "scanimage.SI."}.get(version, "SI.")
    if version == 3:
        text = "".join(f"{prefix}{key}={value}\r" for key, value in ({"configPath": "''"} | settings).items())
        return pages(path, frames, itertools.repeat(text))
    text = "".join(f"{prefix}{key} = {value}\n" for key, value in settings.items())
    numbers = first + stride * (np.arange(len(frames)) // channels)
    own = "Frame Number = {:08}\nFrame Timestamp(s) = {:.6f}\n"
    own = own if version == 4 else "frameNumbers = {}\nframeTimestamps_sec = {:.6f}\n"
    descriptions = [own.format(number, number * seconds) for number in numbers]
    if version < 2016:
        return pages(path, frames, [description + text for description in descriptions])
    header = struct.pack("<4I", 117637889, 3, len(text) + 1, 0) + text.encode() + b"\0"
    return pages(path, frames, descriptions, header, software=text)


def ome_set(folder, values, file_of, *, times=None, xml_in=None, attributes="", date=None):
    """`values` have the axes RTZCYX, and `file_of` gives the name of each plane's file from r, t, z and c.

    With `xml_in`, only the file of that name has the XML, and the others point to it.
    """
    folder.mkdir(exist_ok=True)
    planes_of = {}
    for plane in np.ndindex(values.shape[:4]):
        planes_of.setdefault(file_of(*plane), []).append(plane)
    ids = {name: uuid.uuid4().urn for name in [*planes_of, xml_in]}
    images = ""
    for position, image in enumerate(values):
        sizes = " ".join(f'Size{axis}="{size}"' for axis, size in zip("TZCYX", image.shape, strict=True))
        images += f'<Image ID="Image:{position}">' + (
            f"<AcquisitionDate>{date}</AcquisitionDate>" if date else ""
        )
        images += f'<Pixels ID="Pixels:{position}" DimensionOrder="XYCZT" Type="uint16" {sizes} {attributes}>'
        images += "".join(f'<Channel ID="Channel:{c}" Name="Ch{c + 1}"/>' for c in range(image.shape[2]))
        for name, planes in planes_of.items():
            for at, (r, t, z, c) in enumerate(planes):
                if r == position:
                    images += f'<TiffData FirstT="{t}" FirstZ="{z}" FirstC="{c}" IFD="{at}" PlaneCount="1">'
                    images += f'<UUID FileName="{name}">{ids[name]}</UUID></TiffData>'
        for t, z, c in np.ndindex(image.shape[:3]) if times is not None else ():
            images += f'<Plane TheT="{t}" TheZ="{z}" TheC="{c}" DeltaT="{times[position, t, z, c]}"/>'
        images += "</Pixels></Image>"

    def xml(name):
        pointer = f'<BinaryOnly MetadataFile="{xml_in}" UUID="{ids[xml_in]}"/>'
        schema = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
        body = images if xml_in in (None, name) else pointer
        return f'<?xml version="1.0" encoding="UTF-8"?><OME xmlns="{schema}" UUID="{ids[name]}">{body}</OME>'

    if xml_in and xml_in not in planes_of:
        (folder / xml_in).write_text(xml(xml_in))
    return [
        pages(folder / name, [values[plane] for plane in planes], [xml(name), *[None] * len(planes)])
        for name, planes in planes_of.items()
    ]


def _with_json(head, frames, notes, bits=16):
    """The file's bytes, and for each page the offsets of its directory and its pixels, 162 bytes later."""
    data, offsets = bytearray(head), []
    data[4:8] = struct.pack("<I", len(data))
    for at, (frame, note) in enumerate(zip(frames, notes, strict=True)):
        text = json.dumps(note).encode().ljust(200) + b"\0\0"
        start = len(data) + 162
        after = start + frame.nbytes
        tags = [(256, 4, 1, WIDTH), (257, 4, 1, HEIGHT), (258, 3, 1, bits), (259, 3, 1, 1), (262, 3, 1, 1)]
        tags += [(273, 4, 1, start), (277, 3, 1, 1), (278, 3, 1, HEIGHT), (279, 4, 1, frame.nbytes)]
        tags += [(282, 5, 1, after), (283, 5, 1, after), (296, 3, 1, 3), (51123, 2, len(text), after + 8)]
        offsets.append((len(data), start))
        data += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        data += struct.pack("<I", (after + 8 + len(text)) * (at + 1 < len(frames)))
        data += frame.tobytes() + struct.pack("<II", 1, 1) + text
    return data, offsets


def micromanager(folder, values, times, most_pages=1000, prefix="run"):
    """`values` have the axes RTZCYX. Each position has its own files, of up to `most_pages`."""
    folder.mkdir(exist_ok=True)
    sizes = dict(zip(("Positions", "Frames", "Slices", "Channels"), values.shape, strict=False))
    names = ["GFP", "DAPI"][: values.shape[3]]
    summary = json.dumps({"MicroManagerVersion": "2.0.3", "Prefix": prefix, "ChNames": names, **sizes})
    summary = summary.encode().ljust(400)
    paths = []
    for position in range(len(values)):
        planes = [(position, *plane) for plane in np.ndindex(values.shape[1:4])]
        for part, first in enumerate(range(0, len(planes), most_pages)):
            own = planes[first : first + most_pages]
            head = b"II*\0" + struct.pack("<9I", 0, 54773648, 0, 483765892, 0, 99384722, 0, 2355492, 400)
            notes = [{"ElapsedTime-ms": 1000 * times[plane]} for plane in own]
            data, offsets = _with_json(head + summary, [values[plane] for plane in own], notes)
            data[12:16] = struct.pack("<I", len(data))
            data += struct.pack("<II", 3453623, len(own))
            for (r, t, z, c), (directory, _) in zip(own, offsets, strict=True):
                data += struct.pack("<5I", c, z, t, r, directory)
            paths.append(folder / f"{prefix}_MMStack_Pos{position}{f'_{part}' * bool(part)}.ome.tif")
            paths[-1].write_bytes(data)
    return paths


def ndtiff(folder, frames, places, times, most_pages=1000, *, pages_have_axes=True):
    """`places` are the axes of each of the `frames`, by Pycro-Manager's names."""
    folder.mkdir(exist_ok=True)
    paths, index = [], b""
    for part, first in enumerate(range(0, len(frames), most_pages)):
        own = slice(first, first + most_pages)
        paths.append(folder / f"run_NDTiffStack{f'_{part}' * bool(part)}.tif")
        head = b"II*\0" + struct.pack("<6I", 0, 483729, 3, 0, 2355492, 2) + b"{}"
        notes = [
            {"ElapsedTime-ms": 1000 * time} | ({"Axes": place} if pages_have_axes else {})
            for place, time in zip(places[own], times[own], strict=True)
        ]
        data, offsets = _with_json(head, frames[own], notes)
        paths[-1].write_bytes(data)
        for place, (_, start) in zip(places[own], offsets, strict=True):
            for text in (json.dumps(place), paths[-1].name):
                index += struct.pack("<I", len(text)) + text.encode()
            index += struct.pack("<8I", start, WIDTH, HEIGHT, frames.itemsize - 1, 0, 0, 0, 0)
    (folder / "NDTiff.index").write_bytes(index)
    return paths


def stk(path, frames, milliseconds, z_step=0, wavelengths=None):
    """MetaMorph's stack: one directory, and a table with the depth and the date of each plane."""
    count, end = len(frames), 8 + frames.nbytes
    table = b"".join(struct.pack("<6I", z_step, 1, 2460000, time, 2460000, 0) for time in milliseconds)
    colours = b"".join(struct.pack("<II", length, 1) for length in wavelengths or [0] * count)
    tags = [(256, 3, 1, WIDTH), (257, 3, 1, HEIGHT), (258, 3, 1, 16), (259, 3, 1, 1), (262, 3, 1, 1)]
    tags += [(273, 4, 1, 8), (277, 3, 1, 1), (278, 3, 1, HEIGHT), (279, 4, 1, frames[0].nbytes)]
    after = end + len(table) + len(colours)
    tags += [(33628, 4, 1, after), (33629, 5, count, end), (33630, 5, count, end + len(table))]
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
    head = b"II*\0" + struct.pack("<I", after + 8)
    path.write_bytes(head + frames.tobytes() + table + colours + bytes(8) + directory)
    return path


def metaseries(path, frames, properties):
    """MetaMorph's TIFF, with a dict of properties for each page."""
    descriptions = [
        "<MetaData><PlaneInfo>"
        + "".join(f'<prop id="{key}" type="string" value="{value}"/>' for key, value in own.items())
        + "</PlaneInfo></MetaData>"
        for own in properties
    ]
    return pages(path, frames, descriptions, software="MetaSeries")
