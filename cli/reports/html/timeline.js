// What the timeline shows, and how the pointer and the keyboard move it.

const SHORTEST_VIEW = 50;
const ZOOM = 1.6;
const MARGIN = 0.06;
const MOST_CALLS_LISTED = 12;
// Evidence is brought into view with its finding while the finding's step keeps this share of it.
const LEAST_SHARE_OF_VIEW = 0.2;

class Timeline {
  constructor(lanes, axis) {
    Object.assign(this, { lanes, axis, lane: lanes[0], pins: [], colors: themeColors() });
    this.isTall = lanes.length <= MOST_TALL_LANES;
    this.laneHeight = this.isTall ? 74 : 24;
    this.length = lanes.reduce((longest, lane) => Math.max(longest, lane.end), SHORTEST_VIEW);
    this.scroller = document.getElementById("lanes");
    this.canvas = this.scroller.querySelector("canvas");
    this.readout = document.getElementById("readout");
    this.canvas.parentNode.style.height = `${RULER + lanes.length * this.laneHeight}px`;
    this.listenToPointer();
    this.listenToKeys();
    this.showSteps();
    axis.on("zoom", () => this.showSteps());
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
  isLegible(length) {
    return length >= NARROWEST_STEP * this.perPixel;
  }
  legibleSteps(lane) {
    return lane.stepsIn(this.view, NARROWEST_STEP * this.perPixel);
  }

  draw() {
    const { start, end } = this.view;
    this.perPixel = (end - start) / Math.max(1, this.width - GUTTER);
    new Painter(this).paint();
    const steps = stepsFrom(this.lane.stepAt(start), this.lane.stepAt(end));
    document.getElementById("range").textContent =
      `${this.lane.name}, ${steps} · ${seconds((end - start) / 1e6)}`;
  }

  // Moving

  show(start, end, margin = 0) {
    const slack = MARGIN * this.length;
    const length = clamp((end - start) * (1 + 2 * margin), SHORTEST_VIEW, this.length + 2 * slack);
    const from = clamp((start + end - length) / 2, -slack, this.length + slack - length);
    this.view = { start: from, end: from + length };
    this.draw();
  }

  /** Show the steps that the charts do. */
  showSteps() {
    const { axis, lane } = this;
    if (axis.isWhole) this.show(0, this.length, 0.01);
    else this.show(lane.startOf(axis.first), lane.startOf(axis.last + 1) - 1);
    const hint = "Go to a step or zoom in to see the calls, and point at one to see its line.";
    this.setReadout(this.call ? this.describe(this.call) : hint);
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
  laneWith(step, rank) {
    const candidates = [this.lane, ...this.lanes].filter((lane) => lane.step(step));
    return candidates.find((lane) => lane.rank === rank) ?? candidates[0] ?? this.lane;
  }

  callAt({ lane, step, call }) {
    return this.lanes[lane]?.step(step).calls[call];
  }

  showFinding(finding) {
    this.finding = finding;
    this.blamed = this.callAt(finding.at);
    const letter = (index) => String.fromCharCode(97 + (index % 26));
    const pins = finding.evidence.map((at, index) => ({ call: this.callAt(at), letter: letter(index) }));
    this.pins = pins.filter((pin) => pin.call);
    this.showMoment(finding.at, this.pins.map((pin) => pin.call));
  }

  showMoment(at, related = []) {
    const lane = this.lanes[at.lane] ?? this.laneWith(at.step, at.rank);
    this.showStep(at.step, lane, this.callAt(at), related);
  }

  /** Show a step of a lane, with as many of the `related` calls as fit legibly. */
  showStep(number, lane = this.laneWith(number, this.lane.rank), call = undefined, related = []) {
    this.enter(lane);
    this.call = call;
    const step = lane.step(number) ?? lane.step(lane.lastStep);
    // The setup before the first step is left out, unless the call is in it.
    let [start, end] = step ? [step.start + step.setup, step.end] : [lane.start, lane.end];
    const longest = (end - start) / LEAST_SHARE_OF_VIEW;
    for (const other of call ? [call, ...related] : related) {
      const [from, to] = [Math.min(start, other.start), Math.max(end, other.end)];
      if (other === call || to - from <= longest) [start, end] = [from, to];
    }
    this.show(start, end, MARGIN);
    this.setReadout(call ? this.describe(call) : this.describeStep(number, lane));
    this.axis.select(number);
  }

  // The readout

  setReadout(text) {
    this.readout.textContent = text;
  }

  describe(call, lane = this.lane) {
    const { step } = call;
    const wait = step.calls.find((c) => c.outcome === "wait" && c !== call && c.start === call.end);
    const time = step.example ? "" : call.length && seconds(call.length / 1e6);
    const after = wait && !step.example && call.phase === "collective" && call.outcome !== "wait";
    const facts = [call.name, time, after && `then ${seconds(wait.length / 1e6)} until the next event`];
    const where = `${lane.name}, step ${count(step.number)}`;
    const line = call.place ? `   ${call.place}  ${call.source}` : "";
    return [...facts.filter(Boolean), where].join(" · ") + line + this.caveat(step, lane);
  }

  describeStep(number, lane) {
    const step = lane.step(number);
    const where = `${lane.name}, step ${count(number)}`;
    if (!step) return `${where}: it ${lane.ending} in step ${count(lane.lastStep)}`;
    if (!step.calls.length) return `${where}: this page does not have its calls; tracerec replay --step does`;
    const names = step.calls.filter((c) => !c.depth && c.outcome !== "wait").map((c) => c.name);
    const listed = names.slice(0, MOST_CALLS_LISTED).join(", ") + (names.length > MOST_CALLS_LISTED ? ", …" : "");
    const time = step.example ? "" : ` took ${seconds((step.length - step.setup) / 1e6)}`;
    return `${where}${time}: ${listed}${this.caveat(step, lane)}`;
  }

  caveat({ example, omitted }, lane) {
    if (omitted) return `\n${count(omitted)} calls from the middle of this step are left out.`;
    if (!example) return "";
    const whose = example.lane === lane ? "" : ` of ${example.lane.name}`;
    return `\nThis step repeats the calls of step ${count(example.number)}${whose}, and is drawn with its proportions.`;
  }

  under({ offsetX, offsetY }) {
    const down = (offsetY - RULER + this.scroller.scrollTop) / this.laneHeight;
    const lane = offsetY > RULER ? this.lanes[Math.floor(down)] : undefined;
    if (!lane) return {};
    const time = this.timeAt(offsetX);
    const near = ({ start, end }) => start - this.perPixel <= time && time <= end + 2 * this.perPixel;
    const calls = this.legibleSteps(lane).flatMap((step) => step.calls.filter(near));
    const isLow = down % 1 > 0.6; // where nested calls are painted
    const call = least(calls, ({ depth }) => (isLow ? -depth : depth));
    return { lane, call, time, range: lane.ranges.find(near) };
  }

  /** Select a call, and zoom or pan if it could not be seen. */
  visit(call) {
    const { start, end } = this.view;
    if (!this.isLegible(call.step.length)) return this.showStep(call.step.number, this.lane, call);
    this.call = call;
    if (call.start < start || call.start > end) this.pan(call.start - (start + end) / 2);
    else this.draw();
    this.setReadout(this.describe(call));
    this.axis.select(call.step.number);
  }

  nextCall(direction) {
    const { lane, call, view } = this;
    const step = call?.step ?? lane.step(this.axis.step ?? lane.stepAt(view.start));
    if (!step) return;
    const own = step.calls[call ? step.calls.indexOf(call) + direction : 0];
    const next = lane.step(step.number + direction);
    const found = own ?? next?.calls.at(direction > 0 ? 0 : -1);
    if (found) this.visit(found);
    else if (next) this.showStep(next.number, lane);
  }

  nextLane(distance) {
    const { lanes, view } = this;
    const time = this.call?.start ?? view.start;
    this.enter(lanes[clamp(lanes.indexOf(this.lane) + distance, 0, lanes.length - 1)]);
    const calls = this.legibleSteps(this.lane).flatMap((step) => step.calls);
    const inView = calls.filter((call) => view.start <= call.start && call.start <= view.end);
    this.call = least(inView, (call) => Math.abs(call.start - time));
    if (this.call) return this.visit(this.call);
    this.setReadout(`${this.lane.name} ${this.lane.ending}`);
    this.draw();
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
      else if (range) this.setReadout(`${lane.name}, ${describeRange(range)}`);
      else if (lane) this.setReadout(`${lane.name} ${lane.ending}`);
    });
    canvas.addEventListener("pointerup", (event) => {
      const { lane, call, time } = this.under(event);
      if (!lane || dragged >= 4) return;
      this.lane = lane;
      if (call) this.visit(call);
      else this.showStep(lane.stepAt(time), lane);
    });
    canvas.addEventListener("lostpointercapture", () => (dragged = null));
    canvas.addEventListener("pointerleave", () => {
      if (this.call) this.setReadout(this.describe(this.call));
    });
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
      0: () => this.axis.zoomTo(0, this.axis.end),
    };
    this.scroller.addEventListener("keydown", (event) => handleKey(event, actions));
  }
}
