// What the timeline shows, and how the pointer and the keyboard move it.

const SHORTEST_VIEW = 50;
const ZOOM = 1.6;
const MARGIN = 0.06;
// Evidence is brought into view with its finding while the finding's step keeps this share of it.
const LEAST_SHARE_OF_VIEW = 0.2;

class Timeline {
  constructor({ lanes, kinds }) {
    this.lanes = lanes.map((lane) => new Lane(lane, kinds));
    this.isTall = this.lanes.length <= MOST_TALL_LANES;
    this.laneHeight = this.isTall ? 64 : 24;
    this.length = this.lanes.reduce((longest, lane) => Math.max(longest, lane.end), SHORTEST_VIEW);
    this.lane = this.lanes[0];
    this.pins = [];
    this.scroller = document.getElementById("lanes");
    this.canvas = this.scroller.querySelector("canvas");
    this.readout = document.getElementById("readout");
    this.canvas.parentNode.style.height = `${RULER + this.lanes.length * this.laneHeight}px`;
    this.takeColors();
    this.listenToPointer();
    this.listenToKeys();
    this.showAll();
    new ResizeObserver(() => this.draw()).observe(this.scroller);
  }

  get width() {
    return this.scroller.clientWidth;
  }
  get height() {
    return this.scroller.clientHeight;
  }

  x(time) {
    return GUTTER + (time - this.view.start) / this.perPixel;
  }
  timeAt(x) {
    return this.view.start + (x - GUTTER) * this.perPixel;
  }
  /** In a lane's usual step, or in the step of this span, which may be far longer: a hang. */
  showsCalls(lane, span = undefined) {
    const length = Math.max(lane.usualStep, lane.stepLengths.get(span?.step) ?? 0);
    return length >= NARROWEST_STEP * this.perPixel;
  }

  /** A canvas cannot read the style sheet, so colors are read from an element. */
  takeColors() {
    const { style } = this.canvas;
    const resolve = (name) => {
      style.color = `var(--${name})`;
      return [name, getComputedStyle(this.canvas).color];
    };
    this.colors = Object.fromEntries(COLORS.map(resolve));
  }

  draw() {
    const { start, end } = this.view;
    this.perPixel = (end - start) / Math.max(1, this.width - GUTTER);
    new Painter(this).paint();
    const [first, last] = [this.lane.stepAt(start), this.lane.stepAt(end)];
    const steps = first === undefined ? "" : `, ${stepsFrom(first, last)}`;
    document.getElementById("range").textContent =
      `${this.lane.name}${steps} · ${seconds((end - start) / 1e6)}`;
  }

  // Moving

  show(start, end, margin = 0) {
    const slack = MARGIN * this.length;
    const length = clamp((end - start) * (1 + 2 * margin), SHORTEST_VIEW, this.length + 2 * slack);
    const from = clamp((start + end - length) / 2, -slack, this.length + slack - length);
    this.view = { start: from, end: from + length };
    this.draw();
  }

  showAll() {
    this.show(0, this.length, 0.01);
    this.setReadout(
      this.call
        ? this.describe(this.call)
        : "Zoom in to see the calls, and point at one to see its line.",
    );
  }

  zoom(factor, around = (this.view.start + this.view.end) / 2) {
    const { start, end } = this.view;
    this.show(around - (around - start) / factor, around + (end - around) / factor);
  }

  pan(time) {
    this.show(this.view.start + time, this.view.end + time);
  }

  enter(lane) {
    const top = this.lanes.indexOf(lane) * this.laneHeight;
    const room = this.height - RULER - this.laneHeight;
    const offset = top - this.scroller.scrollTop;
    if (offset < 0 || offset > room) this.scroller.scrollTop = top - room / 2;
    this.lane = lane;
  }

  /** A rank that was restarted has several lanes. */
  laneOf(target) {
    const lanes = this.lanes.filter((lane) => lane.rank === target.rank);
    const reached = (lane) => lane.timeOf(target.step);
    return (
      lanes.find((lane) => lane.callAt(target)) ?? lanes.find(reached) ?? lanes[0] ?? this.lane
    );
  }

  showFinding(finding) {
    this.finding = finding;
    this.pins = [];
    finding.evidence.forEach((evidence, index) => {
      const lane = this.laneOf(evidence);
      const call = lane.callAt(evidence, this.pins.at(-1)?.call.start);
      if (call)
        this.pins.push({ lane, call, index, letter: String.fromCharCode(97 + (index % 26)) });
    });
    this.showLocation(
      finding,
      this.pins.map((pin) => pin.call),
    );
  }

  showEvidence(index) {
    const pin = this.pins.find((pin) => pin.index === index);
    this.showLocation(this.finding.evidence[index], [], pin?.call);
  }

  /** Show a step of a rank, with as many of the `related` calls as fit legibly. */
  showLocation(target, related = [], call = undefined) {
    const lane = this.laneOf(target);
    this.enter(lane);
    this.call = call ?? lane.callAt(target);
    let { start, end } = this.workOf(lane, target.step);
    const longest = (end - start) / LEAST_SHARE_OF_VIEW;
    for (const other of this.call ? [this.call, ...related] : related) {
      const [from, to] = [Math.min(start, other.start), Math.max(end, other.end)];
      if (other === this.call || to - from <= longest) [start, end] = [from, to];
    }
    this.show(start, end, MARGIN);
    const hasCalls = lane.calls.some((other) => other.step === target.step);
    const why = !hasCalls
      ? "this report holds no calls of this step"
      : target.place
        ? `no call was recorded at ${target.place}`
        : "point at a call to see its line";
    this.setReadout(
      this.call ? this.describe(this.call) : `${lane.name}, step ${count(target.step)}: ${why}`,
    );
  }

  /** The time of a step, without the setup before the first and the shutdown after the last. */
  workOf(lane, step) {
    const whole = lane.timeOf(step) ?? (step ? lane.timeOf(step - 1) : undefined) ?? lane;
    const calls = lane.calls.filter((call) => call.step === step);
    const first = calls.find((call) => call.phase === "data" || call.phase === "forward");
    const end =
      whole.isOpen && calls.length ? Math.max(...calls.map((call) => call.end)) : whole.end;
    return { start: step === 0 && first ? first.start : whole.start, end };
  }

  // The readout

  setReadout(text) {
    this.readout.textContent = text;
  }

  describe(call, lane = this.lane) {
    const facts = [titleOf(call), call.length && seconds(call.length / 1e6), lane.name];
    const line = call.place ? `   ${call.place}  ${call.source}` : "";
    return `${facts.filter(Boolean).join(" · ")}, step ${count(call.step)}${line}`;
  }

  describeStepRange({ first, last, length, percentages }, lane) {
    const parts = percentages.map((percent, phase) => percent && `${PHASES[phase]} ${percent}%`);
    const facts = [seconds(length / 1e6), ...parts.filter(Boolean)];
    return `${lane.name}, ${stepsFrom(first, last)}: ${facts.join(" · ")}`;
  }

  under({ offsetX, offsetY }) {
    const down = (offsetY - RULER + this.scroller.scrollTop) / this.laneHeight;
    const lane = offsetY > RULER ? this.lanes[Math.floor(down)] : undefined;
    if (!lane) return {};
    const time = this.timeAt(offsetX);
    const near = ({ start, end }) =>
      start - this.perPixel <= time && time <= end + 2 * this.perPixel;
    const calls = lane.calls.filter((call) => near(call) && this.showsCalls(lane, call));
    const isLow = down % 1 > 0.7; // where nested calls are painted
    const call = least(calls, ({ depth }) => (isLow ? -depth : depth));
    return { lane, call, range: lane.stepRanges.find(near) };
  }

  /** Goes to a call, and zooms or pans if it could not be seen. */
  visit(call) {
    this.call = call;
    const { start, end } = this.view;
    if (call && !this.showsCalls(this.lane, call))
      this.showLocation({ rank: this.lane.rank, step: call.step }, [], call);
    else if (call && (call.start < start || call.start > end))
      this.pan(call.start - (start + end) / 2);
    else this.draw();
    this.setReadout(call ? this.describe(call) : `${this.lane.name} ${this.lane.ending}`);
  }

  nextCall(direction) {
    const { calls } = this.lane;
    const at = calls.indexOf(this.call);
    const first = calls.find((call) => call.start >= this.view.start) ?? calls.at(-1);
    this.visit(at < 0 ? first : calls[clamp(at + direction, 0, calls.length - 1)]);
  }

  nextLane(distance) {
    const { lanes, view } = this;
    const time = this.call?.start ?? view.start;
    this.enter(lanes[clamp(lanes.indexOf(this.lane) + distance, 0, lanes.length - 1)]);
    const inView = this.lane.calls.filter(
      (call) => view.start <= call.start && call.start <= view.end,
    );
    const calls = inView.filter((call) => this.showsCalls(this.lane, call));
    this.visit(least(calls, (call) => Math.abs(call.start - time)));
  }

  // Input

  listenToPointer() {
    const { canvas } = this;
    let dragged = null; // pixels so far, while the button is down
    canvas.addEventListener("pointerdown", (event) => {
      dragged = 0;
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (dragged !== null) {
        dragged += Math.abs(event.movementX);
        this.pan(-event.movementX * this.perPixel);
        return;
      }
      const { lane, call, range } = this.under(event);
      if (call) this.setReadout(this.describe(call, lane));
      else if (range) this.setReadout(this.describeStepRange(range, lane));
      else if (lane) this.setReadout(`${lane.name} ${lane.ending}`);
    });
    canvas.addEventListener("pointerup", (event) => {
      const { lane, call } = this.under(event);
      if (lane && dragged < 4) {
        this.lane = lane;
        this.visit(call);
      }
    });
    canvas.addEventListener("lostpointercapture", () => (dragged = null));
    canvas.addEventListener("pointerleave", () => {
      if (this.call) this.setReadout(this.describe(this.call));
    });
    canvas.addEventListener("dblclick", (event) =>
      this.zoom(ZOOM ** 3, this.timeAt(event.offsetX)),
    );
    const onWheel = (event) => {
      const { ctrlKey, metaKey, deltaX, deltaY } = event;
      if (ctrlKey || metaKey)
        this.zoom(ZOOM ** clamp(-deltaY / 60, -1, 1), this.timeAt(event.offsetX));
      else if (Math.abs(deltaX) > Math.abs(deltaY)) this.pan(deltaX * this.perPixel);
      else return;
      event.preventDefault();
    };
    canvas.addEventListener("wheel", onWheel, { passive: false });
    this.scroller.addEventListener("scroll", () => this.draw());
    document.getElementById("zoom-in").addEventListener("click", () => this.zoom(ZOOM ** 2));
    document.getElementById("zoom-out").addEventListener("click", () => this.zoom(ZOOM ** -2));
    document.getElementById("whole-run").addEventListener("click", () => this.showAll());
  }

  listenToKeys() {
    const sideways = (direction) => (event) => {
      if (event.shiftKey) this.pan((direction * (this.view.end - this.view.start)) / 4);
      else this.nextCall(direction);
    };
    const page = () => Math.floor(this.height / this.laneHeight);
    const actions = {
      ArrowLeft: sideways(-1),
      ArrowRight: sideways(1),
      ArrowUp: () => this.nextLane(-1),
      ArrowDown: () => this.nextLane(1),
      PageUp: () => this.nextLane(-page()),
      PageDown: () => this.nextLane(page()),
      "+": () => this.zoom(ZOOM),
      "=": () => this.zoom(ZOOM),
      "-": () => this.zoom(1 / ZOOM),
      0: () => this.showAll(),
    };
    this.scroller.addEventListener("keydown", (event) => {
      if (!(event.key in actions) || event.ctrlKey || event.metaKey || event.altKey) return;
      actions[event.key](event);
      event.preventDefault();
    });
  }
}
