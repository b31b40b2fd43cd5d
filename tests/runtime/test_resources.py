"""Memory and threads stay bounded on any machine, and jobs run wherever they are called from."""

import os
import subprocess
import sys

import clips
import dask
import hooks
import probes
import pytest
from distributed import Client

import videoarray as va
from videoarray._runtime import memory

GIB = 2**30
MANY_CORES = """
import dask.system, pathlib, psutil, sys
dask.system.cpu_count = lambda: 64
import videoarray as va
process = psutil.Process()
before = process.memory_info().rss
for path in pathlib.Path(sys.argv[1]).glob("*.mp4"):
    va.VideoArray(path, index=False)[20]
print(process.memory_info().rss - before, process.num_threads())
"""


def run(code, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, timeout=150, cwd=os.path.dirname(clips.__file__), text=True)


def test_thumbnails_of_many_clips_on_64_cores_hold_little(tmp_path, monkeypatch):
    small = clips.draw
    monkeypatch.setattr(clips, "draw", lambda number, *_: small(number, 54, 96).repeat(20, 0).repeat(20, 1))
    data = clips.write(tmp_path / "0.mp4", 24, gop=24, size=(1080, 1920)).read_bytes()
    for number in range(1, 24):
        (tmp_path / f"{number}.mp4").write_bytes(data)
    held, threads = map(int, run(MANY_CORES, tmp_path).split())
    assert held < 10**9 and threads < 100


@pytest.mark.parametrize(("limits", "warm"), [({}, 6), ({"decoders": 3}, 3), ({"decoder-memory": 0}, 1)])
def test_only_the_latest_decoders_stay_warm(long_gops, tmp_path, counts, limits, warm):
    videos = [va.VideoArray(clips.remux(long_gops, tmp_path / f"{n}.mp4")) for n in range(6)]
    with dask.config.set({f"videoarray.{key}": value for key, value in limits.items()}):
        for video in videos:
            video[50]
    counts.seeks.clear()
    for video in videos[::-1]:
        video[51]
    assert len(counts.seeks) == 6 - warm


def test_idle_decoders_expire(long_gops, monkeypatch, counts):
    hooks.expire_promptly(monkeypatch)
    video = va.VideoArray(long_gops)
    with dask.config.set({"videoarray.idle-seconds": 0}):
        video[50]
    probes.wait_for(lambda: not hooks.idle_decoders())
    assert clips.number_of(video[51]) == 51 and len(counts.seeks) == 2


def cgroup_v2(most, used, cached=0):
    stat = f"anon 1\nactive_file {cached // 2}\ninactive_file {cached // 2}\n"
    return {"memory.max": most, "memory.current": used, "memory.stat": stat}


@pytest.mark.parametrize(
    ("own", "groups", "room"),
    [
        (
            "0::/slurm/job/step",
            {"slurm/job/step": cgroup_v2("max", GIB), "slurm/job": cgroup_v2(4 * GIB, 3 * GIB)},
            "1.00",
        ),
        (
            "0::/a/b",
            {"a/b": cgroup_v2(3 * GIB, GIB), "a": cgroup_v2(9 * GIB, GIB), "c": cgroup_v2(1, 0)},
            "2.00",
        ),
        ("0::/hidden/by/a/container", {"": cgroup_v2(4 * GIB, 4 * GIB, cached=3 * GIB)}, "3.00"),
        (
            "5:cpu,cpuacct:/x\n4:memory:/job\n0::/",
            {"memory/job": {"memory.limit_in_bytes": 2 * GIB, "memory.usage_in_bytes": GIB // 2}},
            "1.50",
        ),
    ],
    ids=["an ancestor", "its own", "cached files", "version 1"],
)
def test_the_memory_guard_follows_the_cgroups(clip, tmp_path, monkeypatch, own, groups, room):
    (tmp_path / "own").write_text(own + "\n")
    for group, files in groups.items():
        (folder := tmp_path / "cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / name).write_text(str(value))
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 64 * GIB}))
    with pytest.raises(MemoryError, match=f"there is room for {room} GiB"):
        va.VideoArray(clip, height=4000, width=4000)[:]


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")
@pytest.mark.parametrize("with_client", [False, True])
def test_map_frames_in_a_forked_child(clip, with_client):
    code = f"""
import os, signal, sys, clips, distributed, videoarray as va
if {with_client}:
    client = distributed.Client(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None)
def job():
    return va.map_frames(clips.numbers_of, sys.argv[1], progress=False)["result"].values.tolist()
assert job() == list(range(120))
if not (pid := os.fork()):
    signal.alarm(100)
    os._exit(job() != list(range(120)))
assert os.waitpid(pid, 0)[1] == 0
"""
    run(code, clip)


def test_map_frames_inside_a_task(clip):
    def job(path):
        return va.map_frames(clips.numbers_of, path, progress=False)["result"].values.tolist()

    assert dask.compute(*[dask.delayed(job)(clip)] * 2, num_workers=1) == (list(range(120)),) * 2
    cluster = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "protocol": "tcp"}
    with Client(**cluster, host="127.0.0.1", dashboard_address=None) as client:
        assert client.gather(client.map(job, [clip] * 2, pure=False)) == [list(range(120))] * 2
