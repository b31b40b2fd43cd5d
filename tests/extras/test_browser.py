"""The player in a live JupyterLab, and a written file, in Chromium. SCREENSHOTS may name a folder.

The player's tests run twice: with the kernel as it is, and with one that answers late, as a remote one does.
"""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys

import clips
import manual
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

# Holds back each message to the kernel by the page's `latency`, and keeps their order.
DELAY_MESSAGES = """
const send = WebSocket.prototype.send;
let queue = Promise.resolve();
WebSocket.prototype.send = function (message) {
    const due = new Promise(done => setTimeout(done, Number(sessionStorage.latency ?? 0)));
    queue = queue.then(() => due).then(() => send.call(this, message));
};"""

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
            page = browser.new_page(viewport={"width": 1500, "height": 900})
            page.set_default_timeout(120_000)
            page.add_init_script(DELAY_MESSAGES)
            page.goto(f"{info['url']}lab/tree/a.ipynb?token={info['token']}")
            yield page
        finally:
            server.terminate()


@pytest.fixture(params=[0, 300], ids=["local", "300 ms late"])
def page(request, lab, folder):
    """The notebook, with a new player at frame 0."""
    run_cell(lab, PLAYER)
    wait_for(lambda: on_screen(lab) == 0)
    lab.evaluate(f"() => {{ sessionStorage.latency = {request.param} }}")
    yield lab
    lab.evaluate("() => { sessionStorage.latency = 0 }")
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


def type_number(page, number):
    page.get_by_label("Go to frame").click()
    page.keyboard.type(str(number))


@pytest.mark.parametrize(
    ("buttons", "number"), [(["Next frame"], 732), (["Frame before", "Frame before", "Frame before"], 728)]
)
def test_steps_go_on_from_a_typed_number_that_has_no_answer_yet(page, folder, buttons, number):
    hold(folder)
    type_number(page, 731)
    for button in buttons:
        press(page, button)
    expect(page.get_by_label("Go to frame")).to_have_value("731")
    (folder / "hold").unlink()
    wait_for(lambda: on_screen(page) == number)
    expect(page.get_by_label("Go to frame")).to_have_value(str(number))
    expect(page.locator(".videoarray-status")).to_be_empty()


@pytest.mark.parametrize(("start", "typed", "number"), [(0, 731, 731), (799, 731, 731), (0, 799, 0)])
def test_playing_starts_from_a_typed_number_that_has_no_answer_yet(page, folder, start, typed, number):
    go_to(page, start)
    stop_the_clock(page)
    hold(folder)
    type_number(page, typed)
    press(page, "Play")
    (folder / "hold").unlink()
    expected_reads = list(dict.fromkeys([str(typed), str(number)]))
    wait_for(lambda: (folder / "asked").read_text().split() == expected_reads)
    assert python(page, "p.frame") == str(number)
    wait_for(lambda: on_screen(page) == number)
    let_pass(page, 1010)
    wait_for(lambda: on_screen(page) == number + 30)


def test_a_click_on_the_slider_overrides_a_number_that_was_not_entered(page):
    type_number(page, 100)
    page.get_by_role("slider", name="Frame").click()
    wait_for(lambda: on_screen(page) > 300)
    assert int(python(page, "p.frame")) > 300
    expect(page.get_by_label("Go to frame")).to_have_value(str(on_screen(page)))


def test_after_enter_the_keys_step_and_play_and_digits_begin_another_number(page):
    type_number(page, 731)
    page.keyboard.press("Enter")
    page.keyboard.press("ArrowRight")
    wait_for(lambda: on_screen(page) == 732)
    page.keyboard.type("125")  # in JupyterLab, these keys would make the cell a heading
    page.keyboard.press("Enter")
    wait_for(lambda: on_screen(page) == 125)
    page.keyboard.press("Space")
    wait_for(lambda: 125 < on_screen(page) < 731)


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


@pytest.mark.parametrize("frames", ["v[100:400:3]", "x[100:400:3].map_blocks(lambda block: block)"])
def test_rows_are_called_rows(page, frames):
    expect(page.locator(".videoarray-hint")).to_be_empty()
    run_cell(page, f"va.show({frames})")
    expect(page.get_by_text(re.compile("counts its rows.*imread.*keeps the video's numbers"))).to_be_visible()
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


def test_a_mask_of_labels_is_visible_and_its_levels_can_be_reset(page):
    run_cell(page, "va.show(np.tile(np.uint8([[[0, 1, 2, 2]], [[0, 0, 1, 1]]]), (1, 48, 16)))")
    expect(page.locator(".videoarray-note")).to_have_text("levels 0 to 2")
    assert pixels(page.evaluate(LOOK)[0])[0, :3, 0].tolist() == [0, 128, 255]
    press(page, "Next frame")
    press(page, "Reset levels")
    expect(page.locator(".videoarray-note")).to_have_text("levels 0 to 1")
    expect(page.locator(".videoarray-label")).to_have_text("row 1")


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


def saved_still(page, folder, number):
    """Saves the notebook once its still is that frame's, and gives the number in the saved picture."""
    expect(page.locator(".videoarray-still")).to_contain_text(f"frame {number},")
    command(page, "docmanager:save")
    _, still = json.loads((folder / "a.ipynb").read_text())["cells"][0]["outputs"]
    return clips.number_of(pixels("," + still["data"]["image/jpeg"]))


def test_the_still_follows_the_player_after_a_reload(page, folder):
    go_to(page, 731)
    assert saved_still(page, folder, 731) == 731
    page.reload()
    expect(page.locator(".videoarray-label")).to_have_text("frame 731, 24.367 s")
    go_to(page, 500)
    assert saved_still(page, folder, 500) == 500
    expect(page.locator(".videoarray-still")).to_be_hidden()

    go_to(page, 90)
    expect(page.locator(".videoarray-still")).to_contain_text("frame 90,")
    page.reload()  # without saving, so the page has an older still than the kernel last sent
    assert saved_still(page, folder, 90) == 90


def test_the_plot_of_the_reviewing_page_is_linked_to_its_player(page):
    run_cell(page, "\n".join(manual.examples(manual.ROOT / "docs/reviewing.md", "ipympl")))
    plot = page.locator(".jupyter-matplotlib-canvas-div canvas").first
    label = page.locator(".videoarray-label")
    first_x, last_x = json.loads(python(page, "axes.transData.transform([(0, 0), (599, 0)])[:, 0].tolist()"))
    pixels_a_frame = (last_x - first_x) / 599

    def wait_for_cursor(number):
        def is_there():
            picture = pixels(plot.evaluate("it => it.toDataURL()"))
            columns = np.flatnonzero((picture[..., :3] == (255, 0, 255)).all(axis=-1).any(axis=0))
            return len(columns) and abs(columns.mean() - first_x - number * pixels_a_frame) < 2

        wait_for(is_there)

    def click_at(number):
        plot.click(position={"x": first_x + number * pixels_a_frame, "y": 180}, force=True)
        wait_for(lambda: abs(int(label.text_content().split()[1].strip(",")) - number) <= 2)

    wait_for_cursor(0)
    page.get_by_role("slider", name="Frame").fill("215")
    wait_for_cursor(215)
    x, y = json.loads(python(page, "table[table.frame == 215][['x', 'y']].values[0].round().tolist()"))
    assert np.allclose(pixels(page.evaluate(LOOK)[0])[int(y), int(x), :3], (255, 255, 0), atol=40)
    assert plot.bounding_box()["x"] >= page.locator(".videoarray").bounding_box()["x"] + 480
    keep(page, "reviewing")

    click_at(450)
    wait_for_cursor(int(python(page, "player.frame")))
    stop_the_clock(page)
    press(page, "Play")
    click_at(100)
    clicked = int(python(page, "player.frame"))
    let_pass(page, 2010)
    expect(label).to_contain_text(f"frame {clicked + 60},")
    wait_for_cursor(clicked + 60)


def test_a_narrow_card_breaks_no_word(browser, tmp_path):
    name = "a_long_name_of_a_tag" * 4
    path = clips.write(tmp_path / "a.mkv", 390, prepare=lambda stream: stream.metadata.update({name: "b"}))
    page = browser.new_page(viewport={"width": 420, "height": 600})
    page.set_content(f'<div style="padding-left:110px">{va.VideoArray(path)._repr_html_()}</div>')
    page.get_by_text("tags").click()
    broken_words = """table => [...table.querySelectorAll('td')].flatMap(({ firstChild: text }) =>
        [...text.data.matchAll(/\\w+/g)].filter(word => {
            const range = new Range();
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }).map(word => word[0]))"""
    assert page.locator("table").first.evaluate(broken_words) == []
    assert page.evaluate("() => document.documentElement.scrollWidth") == 420
    keep(page, "card")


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
