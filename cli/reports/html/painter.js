// Paints one frame of the timeline.

const GUTTER = 76;
const RULER = 22;
const STEP_ROW = 18;
const PIN_ROW = 20;
const NESTING = 9;
const FEWEST_LETTERS = 6;
// With more lanes than this, each is short and has no row for steps.
const MOST_TALL_LANES = 5;
// Steps narrower than this many pixels are painted as time per phase, and not as calls.
const NARROWEST_STEP = 28;

class Painter {
  constructor(timeline) {
    const { canvas, width, height, colors } = timeline;
    Object.assign(this, { timeline, width, height, colors });
    this.pen = freshPen(canvas, width, height);
    this.family = getComputedStyle(canvas).fontFamily;
  }

  paint() {
    const { lanes, laneHeight, scroller } = this.timeline;
    const first = Math.floor(scroller.scrollTop / laneHeight);
    lanes.slice(first, first + Math.ceil(this.height / laneHeight) + 1).forEach((lane, index) => {
      this.lane(lane, RULER + (first + index) * laneHeight - scroller.scrollTop);
    });
    this.ruler();
  }

  box(color, left, top, width, height, alpha = 1) {
    Object.assign(this.pen, { fillStyle: this.colors[color], globalAlpha: alpha });
    this.pen.fillRect(left, top, width, height);
    this.pen.globalAlpha = 1;
  }

  /** Truncate the text to `room` pixels, or omit it if too little would remain. */
  text(color, text, x, y, { room = Infinity, align = "left", weight = 400 } = {}) {
    if (room < FEWEST_LETTERS) return;
    const { pen } = this;
    Object.assign(pen, { fillStyle: this.colors[color], textAlign: align });
    pen.font = `${weight} 11.5px ${this.family}`;
    const fits = Math.floor((text.length * room) / pen.measureText(text).width);
    if (fits >= text.length) pen.fillText(text, x, y);
    else if (fits >= FEWEST_LETTERS) pen.fillText(`${text.slice(0, fits - 2)}…`, x, y);
  }

  /** Return the left edge and the width of an interval's visible part. */
  extent({ start, end }, narrowest = 0) {
    const [from, to] = [start, end].map((time) =>
      clamp(this.timeline.x(time), GUTTER - 4, this.width + 4),
    );
    return [from, Math.max(narrowest, to - from)];
  }

  inView(spans) {
    const { start, end } = this.timeline.view;
    return spans.filter((span) => span.end >= start && span.start <= end);
  }

  /** A tall lane has a row for step numbers above its calls, and one for letters below them. */
  lane(lane, top) {
    const { timeline } = this;
    const { finding, laneHeight, isTall } = timeline;
    const body = isTall
      ? { top: top + STEP_ROW, height: laneHeight - STEP_ROW - PIN_ROW }
      : { top: top + 2, height: laneHeight - 4 };
    const [left, width] = this.extent(lane, 1);
    this.box("inset", left, body.top, width, body.height);
    this.phaseColumns(lane, body);
    const steps = timeline.legibleSteps(lane);
    if (isTall && !timeline.isLegible(lane.usualStep)) this.stepTicks(lane, top, steps);
    for (const step of steps) this.step(step, top, body);
    const isInvolved = lane.isIn(finding);
    const blamed = isInvolved && lane.step(finding.at.step);
    if (blamed) {
      const [from, across] = this.extent(blamed, 2);
      const alpha = across > NARROWEST_STEP ? 0.07 : 0.9;
      this.box(finding.severity, from, top, across, body.top + body.height - top, alpha);
    }
    for (const call of this.inView(steps.flatMap((step) => step.calls))) this.call(call, body);
    if (lane.failed) this.box("error", timeline.x(lane.end) - 1, body.top, 3, body.height);
    this.marks(lane, body, steps);

    this.box("card", 0, top, GUTTER, laneHeight);
    if (isInvolved) this.box(finding.severity, 0, body.top, 3, body.height);
    const isCurrent = lane === timeline.lane;
    const style = { weight: isCurrent ? 700 : 400 };
    this.text(isCurrent ? "text" : "quiet", lane.name, 9, body.top + body.height / 2, style);
  }

  /** Paint each range of steps as a column, divided by the time spent in each phase. */
  phaseColumns(lane, body) {
    for (const range of this.inView(lane.ranges)) {
      const [from, across] = this.extent(range);
      const [left, width] = [Math.round(from), Math.round(from + across) - Math.round(from)];
      let bottom = body.top + body.height;
      range.shares.slice(0, -1).forEach((share, phase) => {
        const height = Math.min(body.height * share, bottom - body.top);
        bottom -= height;
        if (width) this.box(PHASES[phase], left, bottom, width, height);
      });
    }
  }

  step(step, top, body) {
    const [left, width] = this.extent(step);
    if (step.calls.length) this.box("inset", Math.floor(left), body.top, width + 1, body.height);
    this.box("quiet", left, top + 2, 1, body.top + body.height - top - 2, 0.5);
    if (!this.timeline.isTall) return;
    const note = step.isOpen ? " (no update)" : step.example ? ` (as ${count(step.example.number)})` : "";
    const name = width > 80 ? `step ${count(step.number)}${width > 160 ? note : ""}` : count(step.number);
    this.text("quiet", name, Math.max(left, GUTTER) + 5, top + 9, { room: width - 4 });
  }

  stepTicks(lane, top, labelled) {
    const { timeline } = this;
    const [first, last] = [lane.stepAt(timeline.view.start), lane.stepAt(timeline.view.end)];
    const taken = labelled.map((step) => this.extent(step));
    let free = 0;
    const interval = roundUp(Math.max(1, ((last - first) * 120) / (this.width - GUTTER)));
    for (const step of lane.ranges.length ? multiples(interval, first, last) : []) {
      const x = timeline.x(lane.startOf(step));
      if (x < free || taken.some(([left, width]) => left - 90 < x && x < left + width)) continue;
      this.box("quiet", x, top + 4, 1, STEP_ROW - 4, 0.5);
      this.text("quiet", `step ${count(step)}`, x + 5, top + 9, { room: this.width - x - 5 });
      free = x + 90;
    }
  }

  /** Nested calls are painted at the bottom of the lane. */
  frame(call, body) {
    const [left, width] = this.extent(call, 2);
    const height = call.depth
      ? Math.max(3, Math.min(NESTING, body.height / 3) - 2 * (call.depth - 1))
      : body.height;
    return [left, body.top + body.height - height, width, height];
  }

  /** A call is paler if its time is borrowed from another step, or is that until the next event. */
  call(call, body) {
    const [left, top, width, height] = this.frame(call, body);
    const alpha = call.step.example || call.outcome === "wait" ? 0.6 : 1;
    const color = call.outcome === "mark" ? "text" : call.phase;
    this.box(color, left, top, width > 3 ? width - 1 : width, height, alpha);
    if (call.depth) this.box("label", left, top, width, 1, 0.25);
    if (call.outcome === "failed" || call.outcome === "open") this.box("error", left, top, width, 3);
    if (call.depth) return;
    const from = Math.max(left, GUTTER);
    const room = Math.min(left + width, this.width) - from - 9;
    this.text(alpha < 1 ? "text" : "label", call.name, from + 5, top + height / 2, { room });
  }

  /** Mark the finding's call, the letters of its evidence, and the selected call. */
  marks(lane, body, steps) {
    const { pen, timeline } = this;
    const shows = (call) => call && steps.includes(call.step) && this.inView([call]).length;
    const outline = (call, color) => {
      if (!shows(call)) return;
      const [left, top, width, height] = this.frame(call, body);
      Object.assign(pen, { strokeStyle: this.colors[color], lineWidth: 2 });
      pen.strokeRect(left - 1, top, width + 1, height);
    };
    outline(timeline.call, "text");
    outline(timeline.blamed, timeline.finding?.severity);
    let free = GUTTER + 9;
    const pins = timeline.pins.filter((pin) => shows(pin.call));
    for (const { call, letter } of pins.sort((a, b) => a.call.start - b.call.start)) {
      const [left, width] = this.extent(call);
      const x = Math.max(free, timeline.isTall ? left + width / 2 : left + width - 9);
      const y = timeline.isTall ? body.top + body.height + 10 : body.top + body.height / 2;
      free = x + 17;
      pen.fillStyle = this.colors.text;
      pen.beginPath();
      pen.arc(x, y, 8, 0, 2 * Math.PI);
      pen.fill();
      this.text("card", letter, x, y, { align: "center", weight: 700 });
    }
    if (lane.failed && timeline.isTall && !pins.length) {
      const x = Math.min(timeline.x(lane.end), this.width + 200);
      this.text("error", lane.ending, x, body.top + body.height + 10, { align: "right", weight: 700 });
    }
  }

  ruler() {
    const { view, perPixel } = this.timeline;
    const interval = roundUp(Math.max(1, 100 * perPixel));
    const decimals = clamp(6 - Math.floor(Math.log10(interval)), 0, 6);
    this.box("card", 0, 0, this.width, RULER);
    this.box("rule", GUTTER, RULER - 2, this.width, 1);
    for (const time of multiples(interval, Math.max(0, view.start), view.end)) {
      const x = this.timeline.x(time);
      const label = `${(time / 1e6).toLocaleString("en-US", { minimumFractionDigits: decimals })} s`;
      this.box("rule", x, 4, 1, RULER - 6);
      if (x + 70 < this.width) this.text("quiet", label, x + 4, 10);
    }
  }
}
