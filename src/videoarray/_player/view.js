// One view of a `Playback`: the picture, the controls and the keys. widget.py puts the other scripts before it.

const SHIFT_ROWS = 10;
const PAGE_ROWS = 100;

function make(tag, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function renderView(playback, el) {
  const { size: [width, height], unit, hint, name } = playback.model.get("_facts");
  const box = make("div", el, { className: "videoarray", tabIndex: 0 });
  box.style.width = `${Math.max(width, 440)}px`;
  // For front ends other than JupyterLab, whose rule is in view.css.
  make("style", box, { textContent: `.videoarray-still.${name}:not(.jp-OutputArea *) {display: none}` });
  const canvas = make("canvas", box);
  Object.assign(canvas.style, { width: `${width}px`, aspectRatio: `${width}/${height}` });

  const bar = make("div", box, { className: "videoarray-bar" });
  const button = (textContent, title) => make("button", bar, { textContent, title, ariaLabel: title });
  const play = button("Play", "Play");
  const back = button("\u2039", "Frame before");
  const forward = button("\u203a", "Next frame");
  play.className = "videoarray-play";
  const slider = make("input", bar, { type: "range", min: 0, max: playback.last, value: 0, ariaLabel: "Frame" });
  const title = `Go to ${unit}`;
  const entry = make("input", bar, { type: "text", inputMode: "numeric", title, ariaLabel: title });

  const line = make("div", box, { className: "videoarray-line" });
  const label = make("span", line, { className: "videoarray-label" });
  const note = make("span", line, { className: "videoarray-note" });
  const reset = make("button", line, { textContent: "Reset levels", hidden: true });
  reset.title = "Take the levels from the frame on screen";
  const status = make("div", box, { className: "videoarray-status", role: "status" });
  make("div", box, { className: "videoarray-hint", textContent: hint });

  let drawn = null;
  let isTyping = false;

  // The picture and its label change in one step.
  function update() {
    const { shown, picture } = playback;
    const action = playback.playing ? "Pause" : "Play";
    if (play.title !== action) play.textContent = play.title = play.ariaLabel = action;
    if (status.textContent !== playback.status) status.textContent = playback.status;
    if (!playback.held) slider.value = playback.row;
    const number = String(playback.typedNumber ?? shown?.number ?? "");
    if (!isTyping && entry.value !== number) entry.value = number;
    if (shown === drawn) return;
    drawn = shown;
    [canvas.width, canvas.height] = picture ? [picture.width, picture.height] : [width, height];
    canvas.style.imageRendering = canvas.width < width ? "pixelated" : "auto";
    if (picture) canvas.getContext("2d").drawImage(picture, 0, 0);
    [label.textContent, note.textContent, reset.hidden] = [shown.label, shown.note, !shown.can_reset];
    slider.ariaValueText = shown.label;
  }

  const toggle = () => (playback.playing ? playback.pause() : playback.play());
  play.onclick = toggle;
  back.onclick = () => playback.step(-1);
  forward.onclick = () => playback.step(1);
  reset.onclick = () => playback.resetLevels();

  const listeners = new AbortController();
  slider.oninput = () => {
    isTyping = false; // the entry may lose its focus only after this, and would then submit its number
    playback.go(Number(slider.value));
  };
  slider.onpointerdown = (event) => event.button === 0 && playback.hold(true);
  for (const type of ["pointerup", "pointercancel"]) {
    const release = () => playback.held && playback.hold(false);
    window.addEventListener(type, release, { capture: true, signal: listeners.signal });
  }

  function submit() {
    if (!isTyping) return;
    const text = entry.value.trim();
    isTyping = false;
    if (/^-?\d{1,15}$/.test(text)) playback.goToNumber(Number(text));
    else playback.say(text && `Type the number of a ${unit}.`);
  }
  entry.onfocus = () => {
    playback.pause();
    entry.select();
  };
  entry.oninput = () => (isTyping = true);
  entry.onblur = submit;

  // JupyterLab would take a digit for a command that turns the cell into a heading.
  function startTyping(digit) {
    entry.focus();
    entry.value = digit;
    isTyping = true;
  }

  function cancelTyping() {
    isTyping = false;
    box.focus();
    update();
  }

  function goToEnd(row) {
    playback.pause();
    playback.go(row);
  }

  function actionOf({ key, shiftKey, target }) {
    // Leaving the entry submits it, and gives the keys back to the player.
    if (target === entry) return { Enter: () => box.focus(), Escape: cancelTyping }[key];
    if (/^\d$/.test(key)) return () => startTyping(key);
    if (key === " ") return target === reset ? reset.onclick : toggle;
    if (key === "Home") return () => goToEnd(0);
    if (key === "End") return () => goToEnd(playback.last);
    const rows = shiftKey ? SHIFT_ROWS : 1;
    const steps = { ArrowLeft: -rows, ArrowRight: rows, PageUp: -PAGE_ROWS, PageDown: PAGE_ROWS };
    const by = steps[key];
    return by && (() => playback.step(by));
  }
  box.onkeydown = (event) => {
    const action = !(event.ctrlKey || event.altKey || event.metaKey) && actionOf(event);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  };

  const view = { update, isDisconnected: () => Boolean(el.closest(".jupyter-widgets-disconnected")) };
  playback.views.add(view);
  playback.checkConnection();
  update();
  return () => {
    listeners.abort();
    playback.views.delete(view);
    if (!playback.views.size) playback.pause();
  };
}

export default () => {
  let playback;
  return {
    initialize({ model }) {
      playback = new Playback(model);
      return followStill(model);
    },
    render: ({ el }) => renderView(playback, el),
  };
};
