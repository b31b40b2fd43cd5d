"""The player in a live JupyterLab, and a written file, in Chromium. SCREENSHOTS may name a folder."""

import base64
import io
import json
import os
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
SETUP = """
import os, time, numpy as np, videoarray as va

def wait():
    while os.path.exists("hold"):
        time.sleep(0.01)

def noted(batch, *, frames):
    with open("asked", "a") as file:
        print(*frames, file=file)
    wait()
    return batch

v, x = va.VideoArray("a.avi"), va.imread("a.avi")
"""
PLAYER = "p = va.show(va.apply(noted, v)); p"
PANEL = "jupyterapp.shell.currentWidget"
KERNEL = f"{PANEL}.sessionContext.session.kernel"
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
    clips.write(folder / "a.avi", 800, "ffv1", size=(240, 320))  # no browser plays it
    nbformat.write(
        nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell()],
            metadata={"kernelspec": {"name": "python3", "display_name": "Python"}},
        ),
        folder / "a.ipynb",
    )
    return folder


@pytest.fixture(scope="module")
def lab(browser, folder):
    own = {
        f"JUPYTER{name}_DIR": str(folder / f".{name}")
        for name in ("_CONFIG", "_RUNTIME", "_DATA", "LAB_WORKSPACES")
    }
    arguments = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--LabApp.news_url=None",
        "--expose-app-in-browser",
    ]
    arguments += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    settings = folder / "._CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    # The one setting that is not the default: the question about news would cover the controls.
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with subprocess.Popen(
        arguments, cwd=folder, env=os.environ | own | {"PATH": path, "XDG_CACHE_HOME": str(folder / ".cache")}
    ) as server:
        try:
            wait_for(lambda: any(folder.glob("._RUNTIME/jpserver-*.html")))
            info = json.loads(next(folder.glob("._RUNTIME/jpserver-*.json")).read_text())
            page = browser.new_page(viewport={"width": 1100, "height": 900})
            page.set_default_timeout(120_000)
            page.goto(f"{info['url']}lab/tree/a.ipynb?token={info['token']}")
            yield page
        finally:
            server.terminate()


@pytest.fixture
def page(lab, folder):
    """The notebook, with a new player at frame 0."""
    run_cell(lab, PLAYER)
    wait_for(lambda: on_screen(lab) == 0)
    yield lab
    (folder / "hold").unlink(missing_ok=True)
    lab.evaluate("() => { delete performance.now }")


def wait_for_kernel(page):
    page.wait_for_function(
        f"() => window.jupyterapp && {PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"
        f" && {KERNEL}.connectionStatus === 'connected'"
    )


def run_cell(page, code):
    """Runs it as the notebook's one cell, and waits for its player."""
    wait_for_kernel(page)
    page.evaluate(f"code => {PANEL}.content.widgets[0].model.sharedModel.setSource(code)", SETUP + code)
    command(page, "notebook:run-cell")
    expect(page.locator(".videoarray-label").first).not_to_be_empty()


def command(page, name):
    page.evaluate(f"async () => {{ await jupyterapp.commands.execute('{name}') }}")


def python(page, expression, code=""):
    """Runs the code in the kernel, and gives the expression's repr."""
    request = {"code": code, "user_expressions": {"it": expression}}
    reply = page.evaluate(f"async request => (await {KERNEL}.requestExecute(request).done).content", request)
    assert reply["status"] == "ok" and reply["user_expressions"]["it"]["status"] == "ok", reply
    return reply["user_expressions"]["it"]["data"]["text/plain"]


def press(page, name):
    page.locator(".videoarray").first.get_by_role("button", name=name).click()


def stop_the_clock(page):
    page.evaluate("() => { window.moment = performance.now(); performance.now = () => window.moment }")


def let_pass(page, milliseconds):
    """Moves the clock, and lets the player see it."""
    page.evaluate(f"() => {{ window.moment += {milliseconds} }}")
    page.evaluate("() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def hold(folder):
    (folder / "hold").touch(), (folder / "asked").write_text("")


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
    page.get_by_role("slider", name="Frame").first.fill(str(number))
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
    hold(folder)
    box = (slider := page.get_by_role("slider", name="Frame")).bounding_box()
    page.mouse.move(box["x"] + 8, middle := box["y"] + box["height"] / 2)
    page.mouse.down(), page.mouse.move(box["x"] + 0.8 * box["width"], middle, steps=25), page.mouse.up()
    last = int(slider.input_value())
    (folder / "hold").unlink()
    wait_for(lambda: on_screen(page) == last)
    assert last > 400 and len((folder / "asked").read_text().split()) <= 3


def test_it_plays_by_the_clock_and_pauses(page):
    go_to(page, 100)
    stop_the_clock(page)
    press(page, "Play")
    for milliseconds, number in ((40, 101), (970, 130), (5000, 280)):
        let_pass(page, milliseconds)
        wait_for(lambda number=number: on_screen(page) == number)
    press(page, "Pause")
    page.evaluate("() => { delete performance.now }")
    assert on_screen(page) == 280
    go_to(page, 770)
    press(page, "Play")
    wait_for(lambda: on_screen(page) == 799)
    expect(page.locator(".videoarray").get_by_role("button", name="Play")).to_be_visible()


def test_frame_is_the_frame_on_screen_both_ways(page):
    python(page, "0", "seen = []; p.observe(lambda change: seen.append(change.new), 'frame')")
    go_to(page, 731)
    assert python(page, "p.frame, np.array_equal(v[p.frame], v[731])") == "(731, True)"
    assert python(page, "seen", "p.frame = 100") == "[731, 100]"
    wait_for(lambda: on_screen(page) == 100)
    expect(page.get_by_role("slider", name="Frame")).to_have_value("100")
    expect(page.get_by_label("Go to frame")).to_have_value("100")


def test_keys(page):
    page.locator(".videoarray canvas").click()
    keys = {
        "End": 799,
        "Shift+ArrowLeft": 789,
        "PageUp": 689,
        "Home": 0,
        "PageDown": 100,
        "Shift+ArrowRight": 110,
    }
    for key, number in keys.items():
        page.keyboard.press(key)
        wait_for(lambda number=number: on_screen(page) == number)
    page.keyboard.press("Space")
    wait_for(lambda: on_screen(page) > 110)


def test_bouts_play_back_to_back_and_take_typed_numbers(page):
    run_cell(page, "p = va.show(x[np.r_[100:115, 700:715]]); p")
    stop_the_clock(page), press(page, "Play")
    for milliseconds, number in ((480, 114), (40, 700), (470, 714)):
        let_pass(page, milliseconds)
        wait_for(lambda number=number: on_screen(page) == number)
    expect(page.locator(".videoarray-play")).to_have_text("Play")
    for text, number, status in (
        ("703", 703, ""),
        ("200", 114, "There is no frame 200 here. This is the nearest."),
        ("<b>", 114, "Type the number of a frame."),
    ):
        page.get_by_label("Go to frame").click()
        page.keyboard.press("Control+a"), page.keyboard.type(text), page.keyboard.press("Enter")
        wait_for(lambda number=number: on_screen(page) == number)
        expect(page.locator(".videoarray-status")).to_have_text(status)
        expect(page.get_by_label("Go to frame")).to_have_value(str(number))


def test_rows_are_called_rows(page):
    run_cell(page, "va.show(x[100:400:3].map_blocks(lambda block: block))")
    page.get_by_label("Go to row").fill("50"), page.keyboard.press("Enter")
    expect(page.locator(".videoarray-label")).to_have_text("row 50")
    assert clips.number_of(pixels(page.evaluate(LOOK)[0])) == 250


def test_levels_are_reset_by_their_button(page):
    run_cell(page, "va.show(np.random.rand(2, 48, 64) * np.array([1e6, 1])[:, None, None])")
    press(page, "Next frame")
    expect(page.locator(".videoarray-label")).to_have_text("row 1")
    assert pixels(page.evaluate(LOOK)[0])[..., 0].max() == 0
    press(page, "Reset levels")
    wait_for(lambda: pixels(page.evaluate(LOOK)[0])[..., 0].max() == 255)


def test_pause_stops_on_the_frame_shown_though_a_later_one_is_on_its_way(page, folder):
    go_to(page, 100)
    stop_the_clock(page), hold(folder), press(page, "Play"), let_pass(page, 1010)
    wait_for(lambda: "130" in (folder / "asked").read_text())
    press(page, "Pause")
    page.evaluate("""() => {
        const label = document.querySelector('.videoarray-label');
        window.labels = new Set();
        new MutationObserver(() => labels.add(label.textContent)).observe(label, { childList: true });
    }""")
    (folder / "hold").unlink()
    assert wait_for(lambda: page.evaluate("() => [...labels]")) == ["frame 100, 3.333 s"]
    assert python(page, "p.frame") == "100" and on_screen(page) == 100


def test_holding_the_slider_holds_the_picture(page):
    stop_the_clock(page), press(page, "Play")
    (slider := page.get_by_role("slider", name="Frame")).hover(), page.mouse.down()
    held = int(slider.input_value())
    wait_for(lambda: on_screen(page) == held)
    let_pass(page, 3000)
    assert held > 300 and python(page, "p.frame") == str(held) and on_screen(page) == held
    page.mouse.up(), let_pass(page, 1010)
    wait_for(lambda: on_screen(page) == held + 30)


def test_two_views_agree(page):
    run_cell(page, "p = va.show(v); display(p, p)")
    expect(views := page.locator(".videoarray")).to_have_count(2)
    go_to(page, 200), stop_the_clock(page), press(page, "Play"), let_pass(page, 1010)
    expect(page.locator(".videoarray-label")).to_have_text(["frame 230, 7.667 s"] * 2)
    expect(page.locator(".videoarray-play")).to_have_text(["Pause"] * 2)
    views.last.get_by_role("button", name="Pause").click()
    expect(page.locator(".videoarray-play")).to_have_text(["Play"] * 2)
    expect(views.last.get_by_role("slider")).to_have_value("230")
    assert clips.number_of(pixels(views.last.locator("canvas").evaluate("it => it.toDataURL()"))) == 230
    expect(page.locator(".videoarray-still:visible")).to_have_count(0)


def test_a_busy_kernel_is_waited_for(page, folder):
    stop_the_clock(page), hold(folder)
    page.evaluate(f"() => {{ {KERNEL}.requestExecute({{ code: 'wait()' }}) }}")
    press(page, "Play"), let_pass(page, 40)
    expect(page.locator(".videoarray-status")).to_have_text("Waiting for the kernel.")
    let_pass(page, 600_000)
    expect(page.get_by_role("slider", name="Frame")).to_have_value("0")
    (folder / "hold").unlink()
    wait_for(lambda: on_screen(page) == 1)
    expect(page.locator(".videoarray-status")).to_be_empty()
    let_pass(page, 1010)
    wait_for(lambda: on_screen(page) == 31)


@pytest.mark.parametrize(
    "end",
    [
        f"{PANEL}.sessionContext.restartKernel()",
        f"{KERNEL}.requestExecute({{ code: 'p.comm.on_msg(None)' }}).done",  # as an unannounced restart
        f"{KERNEL}.requestExecute({{ code: 'os._exit(1)' }}).done.catch(() => {{}})",
        f"{PANEL}.sessionContext.shutdown()",
    ],
    ids=["restart", "deaf", "crash", "shutdown"],
)
def test_without_its_kernel_it_says_to_run_the_cell_again(page, end):
    go_to(page, 50)
    page.evaluate(f"async () => {{ await {end} }}")
    if "_exit" in end:
        page.locator(".jp-Dialog .jp-mod-accept").click()
    press(page, "Play")
    expect(page.locator(".videoarray-status")).to_contain_text("Run the cell again")
    expect(page.locator(".videoarray-play")).to_have_text("Play")
    page.get_by_role("slider", name="Frame").click()
    expect(page.get_by_role("slider", name="Frame")).to_have_value("50")
    assert on_screen(page) == 50
    keep(page, "no_kernel")
    if "shutdown" in end:
        page.evaluate(f"async () => {{ await {PANEL}.sessionContext.changeKernel({{ name: 'python3' }}) }}")


def test_the_saved_notebook_has_the_last_frame_as_a_still_and_one_line_of_progress(page, folder):
    run_cell(page, f"v.check(); va.map_frames(lambda batch: batch[:, 0, 0], v); {PLAYER}")
    go_to(page, 731)
    expect(still := page.locator(".videoarray-still")).to_contain_text("frame 731")
    expect(still).to_be_hidden()
    page.evaluate(f"() => {PANEL}.sessionContext.shutdown()")
    command(page, "docmanager:save")
    outputs = json.loads((folder / "a.ipynb").read_text())["cells"][0]["outputs"]
    assert [output["output_type"] for output in outputs] == ["display_data"] * 4
    assert "800/800" in "".join(outputs[1]["data"]["text/plain"])
    assert clips.number_of(pixels("," + outputs[3]["data"]["image/jpeg"])) == 731

    page.reload()
    expect(error := page.get_by_text("model not found")).to_be_attached()
    expect(error).to_be_hidden()
    expect(still).to_contain_text("frame 731, 24.367 s", use_inner_text=True)
    assert clips.number_of(np.asarray(Image.open(io.BytesIO(still.locator("img").screenshot())))) == 731
    keep(page, "still")


def test_an_untrusted_copy_shows_its_still_beside_the_live_player(page, folder):
    go_to(page, 77)
    expect(page.locator(".videoarray-still")).to_contain_text("frame 77")
    command(page, "docmanager:save")
    (folder / "b.ipynb").write_text((folder / "a.ipynb").read_text().replace("import os", "import  os"))
    options = "{ path: 'b.ipynb', kernelPreference: { shouldStart: false, canStart: false } }"
    page.evaluate(f"async () => {{ await jupyterapp.commands.execute('docmanager:open', {options}) }}")
    picture = page.get_by_role("img", name="frame 77, 2.567 s").screenshot()
    assert clips.number_of(np.asarray(Image.open(io.BytesIO(picture)))) == 77
    page.evaluate(f"() => {PANEL}.dispose()")


def test_a_reloaded_page_with_its_kernel_plays_on(page):
    go_to(page, 400)
    command(page, "docmanager:save")
    page.reload()
    expect(page.locator(".videoarray-label")).to_have_text("frame 400, 13.333 s")
    expect(page.locator(".videoarray-still")).to_be_hidden()
    go_to(page, 20)
    assert python(page, "p.frame") == "20"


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
