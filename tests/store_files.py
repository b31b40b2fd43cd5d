"""Look at the files of a store, and spoil them."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import zarr

import videoarray as va

SEEDS = range(int(os.environ.get("STORE_MUTATIONS", "60")))
ODD_VALUES = (None, True, -1, 0, 1.5, 10**30, float("nan"), "", "x", [], [[]], {}, {"kind": []})


def contents(store):
    return {
        path.relative_to(store).as_posix(): path.read_bytes() for path in store.rglob("*") if path.is_file()
    }


def mutate(store, written, seed):
    """Restore `store` to the contents `written`, then spoil up to three of its files."""
    draw, names = random.Random(seed), sorted(written)
    files = dict(written)
    for name in {
        "zarr.json" if draw.random() < 0.2 else draw.choice(names) for _ in range(draw.randint(1, 3))
    }:
        data = bytearray(written[name])
        at = draw.randrange(len(data))
        match draw.choice(["flip", "cut", "zero", "noise", "grow", "delete", "value", "value"]):
            case "cut":
                del data[draw.choice([0, at]) :]
            case "zero":
                data[at:] = bytes(len(data) - at)
            case "noise":
                data[at : at + 16] = draw.randbytes(16)
            case "grow":
                data += draw.randbytes(at + 1)
            case "delete":
                data = None
            case "value" if name.endswith(".json"):
                data = json.dumps(_with_odd_value(json.loads(data), draw)).encode()
            case _:
                data[at] ^= 1 << draw.randrange(8)
        files[name] = data
    shutil.rmtree(store)
    for name, data in files.items():
        if data is not None:
            (store / name).parent.mkdir(parents=True, exist_ok=True)
            (store / name).write_bytes(data)


def _with_odd_value(node, draw):
    if not node or not isinstance(node, dict | list) or draw.random() < 0.1:
        return draw.choice(ODD_VALUES)
    keys = list(node) if isinstance(node, dict) else range(len(node))
    key = draw.choice([*keys, *(key for key in keys if key in ("attributes", "videoarray")), *keys[-1:]])
    node[key] = _with_odd_value(node[key], draw)
    return node


def edit_metadata(store, **changes):
    node = json.loads((store / "zarr.json").read_text())
    node["attributes"]["videoarray"].update(changes)
    (store / "zarr.json").write_text(json.dumps(node))


def saved_index_of(path):
    """A video's index, as _stores/FORMATS.md describes it."""
    va.VideoArray(path, index=(store := f"{path}.seen.zarr"))
    group = zarr.open(store, mode="r")
    return Tables(tables_of(group), attrs=group.attrs)


class Tables(dict):
    def __init__(self, tables, attrs):
        super().__init__(tables)
        self.attrs = attrs


def tables_of(group):
    lengths = group.attrs["videoarray"]["lengths"]
    tables = dict(
        zip(lengths, np.split(group["tables"][:], np.cumsum(list(lengths.values()))[:-1]), strict=True)
    )
    return tables | {"times": tables["times"].view("f8")}


def cache_folder():
    """The user's cache folder of this test."""
    return Path(os.environ["XDG_CACHE_HOME"]) / "videoarray"


def cached_sources(kind="*"):
    """The video of each store in the user's cache folder. `kind` is "frames" or "indexes"."""
    roots = sorted(cache_folder().glob(f"{kind}/*.zarr/zarr.json"))
    records = [json.loads(root.read_bytes())["attributes"]["videoarray"] for root in roots]
    return [(json.loads(record) if isinstance(record, str) else record)["source"] for record in records]


def cached_bytes(kind="*"):
    return sum(path.stat().st_size for path in cache_folder().glob(f"{kind}/**/*") if path.is_file())
