// The player's half in the browser. At most one request is under way, and the next is for wherever the
// slider or the clock is by then. A picture and its label come in one message and are drawn in one step.

const PATIENCE_MS = 20000; // a request that a restarted or disconnected kernel lost is made again

function render({ model, el }) {
  const last = model.get("_length") - 1;
  const [width, height] = model.get("_size");
  const make = (tag, parent, properties = {}, style = "") => {
    const element = Object.assign(document.createElement(tag), properties);
    element.style.cssText = style;
    return parent.appendChild(element);
  };
  const box = make("div", el, { className: "videoarray", tabIndex: 0 }, `width:${Math.max(width, 360)}px;max-width:100%`);
  const canvas = make("canvas", box, {}, `display:block;width:${width}px;max-width:100%;aspect-ratio:${width}/${height};background:#000`);
  const bar = make("div", box, {}, "display:flex;gap:4px;align-items:center;margin-top:4px");
  const button = (text, title) => make("button", bar, { textContent: text, title, ariaLabel: title }, "min-width:32px;cursor:pointer");
  const [play, back, forward] = [button("Play", "Play"), button("\u2039", "Frame before"), button("\u203a", "Next frame")];
  play.style.width = "56px";
  const slider = make("input", bar, { type: "range", min: 0, max: last, value: 0, ariaLabel: "Frame" }, "flex:1;min-width:0");
  const line = make("div", box, {}, "font:13px monospace;overflow-wrap:anywhere;color:var(--jp-ui-font-color1,inherit)");
  const label = make("span", line, { className: "videoarray-label" });
  const note = make("span", line, { className: "videoarray-note" }, "opacity:.7;margin-left:1em");

  let shown = null; // what the canvas holds
  let wanted = null; // the row that the user last chose, until it is asked for
  let pending = null; // the request under way
  let origin = null; // while playing, the moment at which the clock was 0
  let [playing, drawings, animation] = [false, 0, 0];

  function ask(request) {
    pending = { ...request, id: Math.random(), density: window.devicePixelRatio || 1, sent: performance.now() };
    model.send(pending);
  }

  function advance() {
    const now = performance.now();
    if (pending && now - pending.sent > PATIENCE_MS) [wanted, pending] = [wanted ?? pending.row ?? null, null];
    if (pending || !shown) return;
    if (wanted !== null) {
      ask({ row: wanted });
      wanted = origin = null;
    } else if (playing && shown.row === last) {
      setPlaying(false);
    } else if (playing) {
      origin ??= now - 1000 * shown.start;
      if ((now - origin) / 1000 >= shown.stop) ask({ seconds: (now - origin) / 1000 });
    }
  }

  function tick() {
    advance();
    animation = playing ? requestAnimationFrame(tick) : 0;
  }

  function setPlaying(on) {
    [playing, origin] = [on, null];
    play.textContent = play.title = play.ariaLabel = on ? "Pause" : "Play";
    if (on && Number(slider.value) === last) go(0);
    if (on && !animation) tick();
  }

  function go(row) {
    slider.value = wanted = Math.min(Math.max(row, 0), last);
    advance();
  }

  async function draw() {
    const [reply, drawing] = [model.get("_shown"), ++drawings];
    const picture = reply.kind && (await createImageBitmap(new Blob([reply.picture], { type: reply.kind })));
    if (pending?.id === reply.request) pending = null;
    if (drawing === drawings) {
      [canvas.width, canvas.height] = picture ? [picture.width, picture.height] : [width, height];
      canvas.style.imageRendering = canvas.width < width ? "pixelated" : "auto";
      if (picture) canvas.getContext("2d").drawImage(picture, 0, 0);
      [label.textContent, note.textContent, shown] = [reply.label, reply.note, reply];
      if (wanted === null && !pending && !slider.matches(":active")) slider.value = reply.row;
    }
    if (picture) picture.close();
    advance();
  }

  const step = (by) => {
    setPlaying(false);
    go(Number(slider.value) + by);
  };
  play.onclick = () => setPlaying(!playing);
  back.onclick = () => step(-1);
  forward.onclick = () => step(1);
  slider.oninput = () => go(Number(slider.value));
  box.onkeydown = (event) => {
    const action = { ArrowLeft: back, ArrowRight: forward, " ": play }[event.key];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action.onclick();
  };
  model.on("change:_shown", draw);
  draw();
  return () => {
    playing = false;
    model.off("change:_shown", draw);
  };
}

export default { render };
