"""Streams of kinds that PyAV's encoders cannot make, written bit by bit or edited from ones that they can."""

import re
from fractions import Fraction

import av
import clips
import numpy as np


def packet_like(packet, data):
    new = av.Packet(len(data))
    new.update(data)
    for name in ("pts", "dts", "duration", "time_base", "is_keyframe", "stream"):
        setattr(new, name, getattr(packet, name))
    return new


def payloads(path):
    with av.open(str(path)) as container:
        return [(bytes(packet), packet.is_keyframe) for packet in container.demux(video=0) if packet.size]


def mux(template, path, packets, pts=None, dts=None, rate=30):
    """Write (bytes, is keyframe) pairs as a stream like `template`'s, stamped in file order by default."""
    with av.open(str(template)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        stream.time_base = Fraction(1, rate)
        for number, (data, is_key) in enumerate(packets):
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts, packet.dts = (number if ticks is None else ticks[number] for ticks in (pts, dts))
            packet.duration, packet.time_base = 1, Fraction(1, rate)
            packet.is_keyframe, packet.stream = is_key, stream
            new.mux(packet)
    return path


def _fixed(value, count):
    return format(value, f"0{count}b")


def _golomb(*values):
    return "".join(_fixed(value + 1, 2 * (value + 1).bit_length() - 1) for value in values)


def _to_bytes(bits):
    return int(bits, 2).to_bytes(len(bits) // 8)


def _unit(header, bits):
    payload = _to_bytes(bits + "1" + "0" * (-(len(bits) + 1) % 8))
    return b"\0\0\0\1" + bytes([header]) + re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", payload)


def raw_h264(path, frames=40, *, in_fields=lambda number: False, order_type=0, gop=9):
    """H.264 of uncompressed macroblocks, 64 x 64, each GOP shown as I B P B P ...

    The top half of each picture holds its number, and the bottom half is copied from the keyframe.
    """
    order = _golomb(4) if order_type == 0 else "1" + _golomb(4, 1, 1, 7)  # type 1: -2 for B, 4 for P
    reordering = "1" + "0000" + "0000" + "1" + "1" + _golomb(0, 0, 8, 8, 1, 3)
    sps = _fixed(77 << 16 | 30, 24) + _golomb(0, 4, order_type) + order + _golomb(2) + "0" + _golomb(3, 1)
    pps = _golomb(0, 0) + "00" + _golomb(0, 0, 0) + "000" + _golomb(0, 0, 0) + "000"
    units = []
    for first in range(0, frames, gop):
        units += [_unit(0x67, sps + "0010" + reordering), _unit(0x68, pps)]
        length = min(gop, frames - first)
        for at in sorted(range(length), key=lambda at: at + 1.5 * (at % 2)):
            kind = "I" if at == 0 else "B" if at % 2 and at + 1 < length else "P"
            luma = clips.draw(first + at, 64, 64)[..., 0]
            for field in (0, 1) if in_fields(first + at) else (None,):
                is_idr = at == 0 and not field
                bits = _golomb(0, "PBI".index(kind), 0) + _fixed((at + 1) // 2 + (kind == "B"), 8)
                bits += "0" if field is None else f"1{field}"
                bits += _golomb(first // gop % 2) * is_idr
                bits += _fixed(2 * at + (field or 0), 8) * (order_type == 0)
                bits += {"I": "00" if is_idr else "0", "P": "000", "B": "1000"}[kind] + _golomb(0)
                bits = _macroblocks(bits, kind, luma if field is None else luma[field::2])
                units.append(_unit(0x65 if is_idr else 0x01 if kind == "B" else 0x41, bits))
    path.write_bytes(b"".join(units))
    return path


def _macroblocks(bits, kind, luma):
    blocks = luma.reshape(-1, 16, 4, 16).swapaxes(1, 2).reshape(-1, 256)
    coded = len(blocks) if kind == "I" else len(blocks) // 2
    for block in blocks[:coded]:
        bits += {"I": _golomb(25), "P": _golomb(0, 30), "B": _golomb(0, 48)}[kind]
        samples = np.append(block, np.full(128, 128, np.uint8)).tobytes()
        bits += "0" * (-len(bits) % 8) + _fixed(int.from_bytes(samples), 8 * len(samples))
    return bits + _golomb(len(blocks) - coded) * (kind != "I")


def packed_b_frames(path, b_frames):
    """MPEG-4 as DivX stores it: a B picture shares the packet before its own, and a placeholder follows."""
    plain = clips.write(path.with_name("plain.avi"), 60, "mpeg4", options={"bf": str(b_frames)})
    groups = []
    for data, is_key in payloads(plain):
        data = re.sub(rb"Lavc[\d.]+", b"DivX503b1393p", data)
        if data[data.index(b"\0\0\1\xb6") + 4] >> 6 == 2:
            groups[-1].append((data, False))
        else:
            groups.append([(data, is_key)])
    packets = []
    for (data, is_key), *rest in groups:
        header = _fixed(int.from_bytes(data.partition(b"\0\0\1\xb6")[2][:3]), 24)
        time = header[2:].lstrip("1")[2:7]
        placeholder = b"\0\0\1\xb6" + _to_bytes("01" + "01" + time + "10" + "01111")
        packets += (
            [(data + rest[0][0], is_key), *rest[1:], (placeholder, False)] if rest else [(data, is_key)]
        )
    return mux(plain, path, packets)


def hidden_vp8(path, hidden):
    plain = clips.write(path.with_name("plain.webm"), 60, "libvpx")

    def hide(number, packet):
        data = bytes(packet)
        return packet_like(packet, bytes([data[0] & ~0x10]) + data[1:]) if number in hidden else packet

    return clips.remux(plain, path, hide)


def hidden_vp9(path):
    """Each keyframe but the first is hidden, and then shown by a packet of one byte."""
    plain = clips.write(path.with_name("plain.webm"), 60, "libvpx-vp9", options={"cpu-used": "8"})
    packets, ticks = [], []
    for number, (data, is_key) in enumerate(payloads(plain)):
        parts = [(bytes([data[0] & ~2]) + data[1:], True), (b"\x88\0", False)]
        packets += parts if is_key and number else [(data, is_key)]
        ticks += [number] * (len(packets) - len(ticks))
    # IVF, since other muxers would join each pair into a superframe.
    head = b"DKIF\0\0\x20\0VP90" + np.array([64, 48, 30, 0, 1, 0, len(packets), 0, 0, 0], "<u2").tobytes()
    frames = (
        len(data).to_bytes(4, "little") + tick.to_bytes(8, "little") + data
        for (data, _), tick in zip(packets, ticks, strict=True)
    )
    path.write_bytes(head + b"".join(frames))
    return path


def joined(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def without_index(path):
    """An AVI as a recorder that crashed leaves it: no index, and no counts or sizes in its header."""
    data = bytearray(path.read_bytes())
    del data[data.rindex(b"idx1") :]
    for at in (4, data.index(b"movi") - 4, data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[at : at + 4] = bytes(4)
    path.write_bytes(data)
    return path


def claim_frames(path, count):
    data = bytearray(path.read_bytes())
    for at in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[at : at + 4] = count.to_bytes(4, "little")
    path.write_bytes(data)
    return path
