// Paints one frame of the timeline.

const COLORS = [
  ...PHASES,
  "card",
  "inset",
  "rule",
  "text",
  "quiet",
  "label",
  "error",
  "warning",
  "note",
];

const GUTTER = 76;
const RULER = 22;
const STEP_ROW = 20;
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
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    [canvas.style.width, canvas.style.height] = [`${width}px`, `${height}px`];
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.textBaseline = "middle";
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

  legible(lane, spans) {
    return this.inView(spans).filter((span) => this.timeline.showsCalls(lane, span));
  }

  lane(lane, top) {
    const { timeline } = this;
    const { finding, laneHeight, isTall } = timeline;
    const body = {
      top: top + (isTall ? STEP_ROW : 2),
      height: laneHeight - (isTall ? STEP_ROW + 8 : 4),
    };
    const middle = body.top + body.height / 2;
    const [left, width] = this.extent(lane, 1);
    this.box("inset", left, body.top, width, body.height);
    if (!lane.isRead)
      this.text("quiet", "not read: the trace is large", left + 10, middle, { room: width - 14 });

    const showsCalls = timeline.showsCalls(lane);
    this.phaseColumns(lane, body, showsCalls ? 0.3 : 1);
    if (isTall && !showsCalls) this.stepTicks(lane, top);
    this.steps(lane, top, body);
    const isInvolved = lane.isIn(finding);
    const step = isInvolved && lane.timeOf(finding.step);
    if (step) {
      const [from, across] = this.extent(step, 2);
      this.box(
        finding.severity,
        from,
        top,
        across,
        laneHeight,
        across > NARROWEST_STEP ? 0.07 : 0.9,
      );
    }
    for (const call of this.inView(lane.calls)) {
      const standsOut =
        call.failed || call.isOpen || call.length > NARROWEST_STEP * timeline.perPixel;
      if (standsOut || timeline.showsCalls(lane, call)) this.call(call, body);
    }
    if (lane.failed) this.ending(lane, body);
    this.marks(lane, body);

    this.box("card", 0, top, GUTTER, laneHeight);
    if (isInvolved) this.box(finding.severity, 0, body.top, 3, body.height);
    const isCurrent = lane === timeline.lane;
    this.text(isCurrent ? "text" : "quiet", lane.name, 9, middle, {
      weight: isCurrent ? 700 : 400,
    });
  }

  /** Paint each step range as a column, divided by the time spent in each phase. */
  phaseColumns(lane, body, alpha) {
    for (const range of this.inView(lane.stepRanges)) {
      const [from, across] = this.extent(range);
      const [left, width] = [Math.round(from), Math.round(from + across) - Math.round(from)];
      let bottom = body.top + body.height;
      range.percentages.forEach((percent, phase) => {
        const height = Math.min((body.height * percent) / 100, bottom - body.top);
        bottom -= height;
        this.box(PHASES[phase], left, bottom, width, height, alpha);
      });
    }
  }

  steps(lane, top, body) {
    for (const step of this.legible(lane, lane.steps)) {
      const [left, width] = this.extent(step);
      this.box("card", left, top, width, body.top - top);
      this.box("inset", Math.floor(left), body.top, Math.ceil(width) + 1, body.height);
      this.box("quiet", left, top + 2, 1, body.top + body.height - top - 2, 0.5);
      if (!this.timeline.isTall) continue;
      const name =
        width > 90
          ? `step ${count(step.step)}${step.isOpen ? " (unfinished)" : ""}`
          : count(step.step);
      this.text("quiet", name, Math.max(left, GUTTER) + 5, top + 10, { room: width - 4 });
    }
  }

  stepTicks(lane, top) {
    const { view } = this.timeline;
    const [first, last] = [lane.stepAt(view.start), lane.stepAt(view.end)];
    if (first === undefined) return;
    const labelled = this.legible(lane, lane.steps).map((step) => this.timeline.x(step.start));
    let free = 0;
    const interval = roundUp(Math.max(1, ((last - first) * 120) / (this.width - GUTTER)));
    for (const step of multiples(interval, first, last)) {
      const x = this.timeline.x(lane.timeOf(step)?.start);
      const isTaken = labelled.some((edge) => x <= edge && edge < x + 60);
      if (!(x >= free) || isTaken || this.timeline.showsCalls(lane, { step })) continue;
      this.box("quiet", x, top + 4, 1, STEP_ROW - 4, 0.5);
      this.text("quiet", `step ${count(step)}`, x + 5, top + 10, { room: this.width - x - 5 });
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

  call(call, body) {
    const [left, top, width, height] = this.frame(call, body);
    this.box(call.phase, left, top, width > 3 ? width - 1 : width, height, call.isOpen ? 0.7 : 1);
    if (call.depth) this.box("label", left, top, width, 1, 0.25);
    if (call.failed || call.isOpen) this.box("error", left, top, width, 3);
    if (call.depth) return;
    const from = Math.max(left, GUTTER);
    this.text("label", titleOf(call), from + 5, top + height / 2, {
      room: left + width - from - 9,
    });
  }

  /** Mark the finding's call, the letters of its evidence, and the selected call. */
  marks(lane, body) {
    const { pen, timeline } = this;
    const outline = (call, color) => {
      Object.assign(pen, { strokeStyle: this.colors[color], lineWidth: 2 });
      pen.strokeRect(...this.frame(call, body));
    };
    const shows = (call) => call && this.legible(lane, [call]).length;
    if (lane === timeline.lane && shows(timeline.call)) outline(timeline.call, "text");
    const blamed = lane.isIn(timeline.finding) && lane.callAt(timeline.finding);
    if (shows(blamed)) outline(blamed, timeline.finding.severity);
    let free = 0;
    const pins = timeline.pins.filter((pin) => pin.lane === lane && shows(pin.call));
    for (const { call, letter } of pins.sort((a, b) => a.call.start - b.call.start)) {
      const [left, width] = this.extent(call);
      const x = Math.max(free, left + width * (timeline.isTall ? 0.5 : 0.85));
      const y = timeline.isTall ? body.top - 5 : body.top + body.height / 2;
      free = x + 17;
      pen.fillStyle = this.colors.text;
      pen.beginPath();
      pen.arc(x, y, 8, 0, 2 * Math.PI);
      pen.fill();
      this.text("card", letter, x, y, { align: "center", weight: 700 });
    }
  }

  ending(lane, body) {
    const x = this.timeline.x(lane.end);
    this.box("error", x - 1, body.top, 3, body.height);
    // A short lane has no room for the label, which the readout shows anyway.
    if (this.timeline.isTall)
      this.text("error", lane.ending, x, body.top - 10, { align: "right", weight: 700 });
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
