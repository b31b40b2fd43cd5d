"""The player in a live JupyterLab, and a written file, in Chromium. SCREENSHOTS may name a folder."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys

import clips
import nbformat
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from probes import wait_for

import videoarray as va

# Each frame that the function is asked for is noted, and waits while the file `hold` is there.
CELL = """
import os, time, videoarray as va

def noted(batch, *, frames):
    with open("asked", "a") as file:
        print(*frames, file=file)
    while os.path.exists("hold"):
        time.sleep(0.01)
    return batch

va.VideoArray("a.avi").check()
va.map_frames(lambda batch: batch[:, 0, 0], "a.avi")
va.show(va.apply(noted, "a.avi"))
"""
# The picture and the label at one moment.
LOOK = """() => [
    document.querySelector('.videoarray canvas').toDataURL(),
    document.querySelector('.videoarray-label').textContent,
]"""

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    clips.write(folder / "a.avi", 600, "ffv1", size=(240, 320))  # no browser plays it
    nbformat.write(
        nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(CELL.strip())],
            metadata={"kernelspec": {"name": "python3", "display_name": "Python"}},
        ),
        folder / "a.ipynb",
    )
    return folder


@pytest.fixture(scope="module")
def page(browser, folder):
    own = {
        f"JUPYTER{name}_DIR": str(folder / f".{name}")
        for name in ("_CONFIG", "_RUNTIME", "_DATA", "LAB_WORKSPACES")
    }
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--LabApp.news_url=None",
    ]
    command += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | own | {"PATH": path, "XDG_CACHE_HOME": str(folder / ".cache")}
    ) as server:
        try:
            wait_for(lambda: any(folder.glob("._RUNTIME/jpserver-*.html")))
            info = json.loads(next(folder.glob("._RUNTIME/jpserver-*.json")).read_text())
            page = browser.new_page(viewport={"width": 1100, "height": 900})
            page.set_default_timeout(120_000)
            page.goto(f"{info['url']}lab/tree/a.ipynb?token={info['token']}")
            expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
            page.locator(".jp-Cell .cm-content").first.click()
            page.keyboard.press("Control+Enter")
            expect(page.locator(".videoarray-label")).to_have_text("frame 0, 0.000 s")
            yield page
        finally:
            server.terminate()


def pixels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))))


def on_screen(page):
    """The number in the canvas's pixels, once the label is seen to be that frame's."""
    picture, label = page.evaluate(LOOK)
    number = clips.number_of(pixels(picture))
    assert label == f"frame {number}, {number / 30:.3f} s"
    return number


def keep(page, name):
    if place := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{place}/{name}.png")


def go_to(page, number):
    page.get_by_role("slider", name="Frame").fill(str(number))
    wait_for(lambda: on_screen(page) == number)


def test_single_steps(page):
    go_to(page, 300)
    for button, number in (("Next frame", 301), ("Next frame", 302), ("Frame before", 301)):
        page.get_by_role("button", name=button).click()
        wait_for(lambda number=number: on_screen(page) == number)
    page.keyboard.press("ArrowLeft")
    wait_for(lambda: on_screen(page) == 300)
    assert (
        clips.number_of(np.asarray(Image.open(io.BytesIO(page.locator(".videoarray canvas").screenshot()))))
        == 300
    )
    keep(page, "player")


def test_a_drag_skips_to_the_latest_position(page, folder):
    go_to(page, 0)
    (folder / "hold").touch(), (folder / "asked").write_text("")
    box = (slider := page.get_by_role("slider", name="Frame")).bounding_box()
    page.mouse.move(box["x"] + 8, middle := box["y"] + box["height"] / 2)
    page.mouse.down(), page.mouse.move(box["x"] + 0.8 * box["width"], middle, steps=25), page.mouse.up()
    last = int(slider.input_value())
    (folder / "hold").unlink()
    wait_for(lambda: on_screen(page) == last)
    assert last > 400 and len((folder / "asked").read_text().split()) <= 3


def test_it_plays_by_the_clock_and_pauses(page):
    go_to(page, 100)
    page.evaluate("() => { window.moment = performance.now(); performance.now = () => window.moment }")
    page.locator(".videoarray").get_by_role("button", name="Play").click()
    for milliseconds, number in ((40, 101), (970, 130), (5000, 280)):
        page.evaluate(f"() => {{ window.moment += {milliseconds} }}")
        wait_for(lambda number=number: on_screen(page) == number)
    page.locator(".videoarray").get_by_role("button", name="Pause").click()
    page.evaluate("() => { delete performance.now }")
    assert on_screen(page) == 280
    go_to(page, 570)
    page.locator(".videoarray").get_by_role("button", name="Play").click()
    wait_for(lambda: on_screen(page) == 599)
    expect(page.locator(".videoarray").get_by_role("button", name="Play")).to_be_visible()


def test_the_saved_notebook_has_a_still_and_one_line_of_progress(page, folder):
    page.keyboard.press("Control+s")
    outputs = wait_for(
        lambda: (
            re.search("image/", text := (folder / "a.ipynb").read_text())
            and json.loads(text)["cells"][0]["outputs"]
        )
    )
    assert [output["output_type"] for output in outputs] == ["display_data", "display_data", "execute_result"]
    assert "600/600" in "".join(outputs[1]["data"]["text/plain"])
    assert clips.number_of(pixels("," + outputs[2]["data"]["image/jpeg"])) == 0


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_a_written_file_plays(browser, tmp_path, name):
    frames = np.stack([clips.draw(number, 240, 320) for number in range(40)])
    frames[:, -40:, :80] = (200, 30, 60)
    va.imwrite(tmp_path / name, frames, times=np.r_[0:20, 30:50] / 25, progress=False)
    (tmp_path / "a.html").write_text(f'<video muted controls src="{name}"></video>')
    page = browser.new_page()
    page.goto((tmp_path / "a.html").as_uri())
    page.evaluate("() => document.querySelector('video').play()")
    page.wait_for_function("() => document.querySelector('video').ended")
    assert page.evaluate("() => document.querySelector('video').duration") == pytest.approx(2)
    seek = "() => new Promise(done => { const v = document.querySelector('video'); v.controls = false;"
    page.evaluate(seek + "v.requestVideoFrameCallback(done); v.currentTime = 1.42 })")
    shown = np.asarray(Image.open(io.BytesIO(page.locator("video").screenshot())))
    assert clips.number_of(shown) == 25 and np.allclose(shown[-20, 40, :3], (200, 30, 60), atol=12)
    keep(page, name)
