"""Work without a cluster does not pay for one."""

import subprocess
import sys


def test_a_local_job_does_not_import_distributed(clip):
    code = f"""
import sys, videoarray
rows = videoarray.map_videos(lambda batch: batch[:, 0, 0, 0], [{str(clip)!r}], count=2, progress=False)
print(len(rows["result"]), "distributed" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", code], check=True, timeout=90, capture_output=True).stdout
    assert printed.split() == [b"2", b"False"]
