// The state of one player in the browser, which all its views share. At most one request is under way, and
// the next is for wherever the user or the clock is by then. widget.py answers each in `_shown`.

const WAITING_MS = 1000; // after this long without an answer, the player says that it waits
const PATIENCE_MS = 20000; // a request may be lost with the connection, so it is made again
const REST_MS = 150; // after this long at one frame, that frame becomes the notebook's still
const GONE = "The kernel no longer has this player. Run the cell again.";

class Playback {
  views = new Set(); // each has update() and isDisconnected()
  shown = null; // the kernel's message for the frame on screen
  picture = null; // and its pixels
  status = "";
  playing = false;
  held = false; // the slider is pressed
  gone = false;

  #wanted = null; // what the user last chose, until it is asked for
  #pending = null; // the request under way
  #dropped = new Set(); // the ids of requests whose answers are not to be shown
  #origin = null; // while playing, the moment at which the clock was 0
  #mayRewind = false; // Play was pressed, and if that was at the end, it starts over
  #isNewPage = true; // the kernel has yet to be told that the player is at rest
  #timers = [];
  #animation = 0;
  #arrivals = Promise.resolve();

  constructor(model) {
    this.model = model;
    this.last = model.get("_facts").length - 1;
    const receive = () => {
      const reply = model.get("_shown");
      this.#arrivals = this.#arrivals.then(() => this.#receive(reply)).catch(console.error);
    };
    model.on("change:_shown", receive);
    model.on("comm_live_update", () => setTimeout(() => this.checkConnection())); // after the views heard it
    receive();
  }

  // The row on screen, or the one that the user has chosen and is waiting for.
  get row() {
    return this.#awaited?.row ?? this.shown?.row ?? 0;
  }

  // The number that the user has typed and is waiting for. Only the kernel knows its row.
  get typedNumber() {
    return this.#awaited?.number;
  }

  // The latest request that has no answer yet.
  get #awaited() {
    return this.#wanted ?? this.#pending?.request;
  }

  go(row) {
    this.#choose({ row: Math.min(Math.max(row, 0), this.last) });
  }

  goToNumber(number) {
    this.#choose({ number, steps: 0 });
  }

  step(by) {
    this.pause();
    this.#choose(this.#requestAt(by));
  }

  resetLevels() {
    this.#choose({ ...this.#requestAt(0), reset_levels: true });
  }

  play() {
    this.playing = true;
    this.#origin = null;
    this.#mayRewind = true;
    if (!this.#animation) this.#tick();
    this.#tell();
  }

  pause() {
    this.playing = false;
    this.#stay();
  }

  hold(isHeld) {
    [this.held, this.#origin] = [isHeld, null];
    this.#stay();
  }

  say(status) {
    this.status = status;
    this.#tell();
  }

  checkConnection() {
    if ([...this.views].some((view) => view.isDisconnected())) this.#giveUp();
  }

  // The request for the frame that lies some rows on from where the player is, or is about to be.
  #requestAt(steps) {
    if (this.typedNumber === undefined) return { row: Math.min(Math.max(this.row + steps, 0), this.last) };
    return { number: this.typedNumber, steps: this.#awaited.steps + steps };
  }

  // It replaces a choice that has not been asked for yet, but a reset of the levels is not lost with that.
  #choose(request) {
    this.#wanted = { reset_levels: this.#wanted?.reset_levels, ...request };
    this.#mayRewind = false;
    this.#advance();
    this.#tell();
  }

  #tell() {
    for (const view of this.views) view.update();
  }

  // The clock may have asked for a later frame already. The kernel is taken back to the one on screen.
  #stay() {
    if (this.#pending && "seconds" in this.#pending.request) {
      for (const id of this.#pending.ids) this.#dropped.add(id);
      this.#ask({ row: this.shown.row, moves: this.shown.moves });
    }
    this.#advance();
    this.#tell();
  }

  #tick() {
    this.#advance();
    this.#animation = this.playing ? requestAnimationFrame(() => this.#tick()) : 0;
  }

  #advance() {
    if (this.#pending || !this.shown) return;
    const [now, wanted] = [performance.now(), this.#wanted];
    if (wanted) {
      this.#wanted = this.#origin = null;
      this.#ask(wanted);
    } else if (!this.playing || this.held) {
      this.#clearTimers();
      if (!this.gone) this.#after(REST_MS, () => this.#reportRest());
    } else if (this.shown.row === this.last) {
      if (this.#mayRewind) this.go(0);
      else this.pause();
    } else {
      this.#mayRewind = false;
      this.#origin ??= now - 1000 * this.shown.start;
      const seconds = (now - this.#origin) / 1000;
      if (seconds >= this.shown.stop) this.#ask({ seconds, moves: this.shown.moves });
    }
  }

  #reportRest() {
    this.#send({ at_rest: true, is_new_page: this.#isNewPage });
    this.#isNewPage = false;
  }

  // `earlier` is the same request, if it is being made again.
  #ask(request, earlier = null) {
    const id = Math.random();
    const pending = earlier ?? { request, ids: [], sent: performance.now(), ignored: 0 };
    pending.ids.push(id);
    this.#pending = pending;
    this.#clearTimers();
    this.#after(WAITING_MS, () => this.say("Waiting for the kernel."));
    this.#after(PATIENCE_MS, () => this.#ask(request, pending));
    // A busy kernel has yet to take the request. One that is done with it and gave no answer was
    // interrupted, or else it was restarted without this page being told.
    const status = (message) => {
      if (message.content.execution_state !== "idle" || this.#pending !== pending) return;
      this.#after(WAITING_MS, async () => {
        await this.#arrivals;
        if (this.#pending !== pending) return;
        if (pending.ignored++) this.#giveUp();
        else this.#ask(request, pending);
      });
    };
    this.#send({ ...request, id, density: window.devicePixelRatio || 1 }, { iopub: { status } });
  }

  #send(content, callbacks) {
    try {
      this.model.send(content, callbacks);
      this.checkConnection();
    } catch {
      this.#giveUp(); // JupyterLab refuses to send to a kernel that has ended
    }
  }

  #giveUp() {
    this.#clearTimers();
    this.#pending = this.#wanted = null;
    [this.gone, this.playing] = [true, false];
    this.say(GONE);
  }

  async #receive(reply) {
    const blob = reply.kind && new Blob([reply.picture], { type: reply.kind });
    const picture = blob ? await createImageBitmap(blob) : null;
    if (this.#dropped.delete(reply.request)) return picture?.close();
    if (this.#pending?.ids.includes(reply.request)) {
      const { request, sent } = this.#pending;
      // Playing skips frames that are slow to make, but not those that fell due while a cell ran.
      if (performance.now() - sent - 1000 * reply.took > WAITING_MS) this.#origin = null;
      const isMissing = request.steps === 0 && request.number !== reply.number;
      const unit = this.model.get("_facts").unit;
      this.status = isMissing ? `There is no ${unit} ${request.number} here. This is the nearest.` : "";
      [this.#pending, this.gone] = [null, false];
      this.#clearTimers();
    } else if (reply.row !== this.shown?.row) {
      this.#origin = null; // Python or another page moved the player
      if (!this.#pending && !this.gone) this.status = "";
    }
    this.picture?.close();
    [this.shown, this.picture] = [reply, picture];
    this.#advance();
    this.#tell();
  }

  #after(milliseconds, action) {
    this.#timers.push(setTimeout(action, milliseconds));
  }

  #clearTimers() {
    for (const timer of this.#timers.splice(0)) clearTimeout(timer);
  }
}
