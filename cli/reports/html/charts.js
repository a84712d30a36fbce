// A quantity by step: the mean as a line, the extremes as a band, and the findings as marks.

const POINT = ["first", "last", "low", "mean", "high", "nonFinite", "firstNonFinite"];
const UNITS = { number, bytes, seconds };
const PLOT = { left: 62, right: 14, top: 24, bottom: 130 };

// Where the largest value is this many times the median, a linear axis would show little else.
const LOGARITHMIC_FROM = 20;
const FEWEST_WITHOUT_DOTS = 12;
const MARK_RADIUS = 8;

const middleOf = (point) => (point.first + point.last) / 2;

class Chart {
  /** A click on a mark calls `onFinding` with its index; any other calls `onStep`. */
  constructor(parent, chart, { findings, lastStep, onFinding, onStep }) {
    Object.assign(this, { findings, onFinding, lastStep: Math.max(1, lastStep) });
    this.unit = chart.unit;
    this.format = UNITS[chart.unit];
    this.lines = chart.lines.map((line) => ({
      ...line,
      points: line.points.map((row) => named(POINT, row)),
    }));
    this.points = this.lines.flatMap((line) => line.points);
    this.steps = [...new Set(this.points.map((point) => point.first))].sort((a, b) => a - b);
    this.axis = this.chooseAxis();
    this.build(parent, chart);
    if (this.points.length) this.listen(onStep);
    new ResizeObserver(() => this.draw()).observe(this.figure);
  }

  build(parent, chart) {
    this.figure = add(parent, "figure", { class: "card" });
    const bar = add(this.figure, "figcaption", { class: "bar" });
    add(bar, "h2", {}, chart.title);
    add(bar, "span", { class: "quiet" }, chart.detail + (this.axis?.isLog ? ", log scale" : ""));
    if (this.lines.length > 1) {
      const legend = add(bar, "ul", { class: "legend" });
      for (const line of this.lines) add(legend, "li", { class: `line-${line.color}` }, line.name);
    }
    this.svg = add(this.figure, "svg", { role: "img", "aria-label": `${chart.title} by step` });
    this.readout = add(this.figure, "p", { class: "chart-readout", "aria-live": "polite" });
    this.readout.classList.toggle("of-many", this.lines.length > 2);
    this.read(null);
  }

  listen(onStep) {
    const { svg, steps } = this;
    const under = (event) => {
      const x = event.clientX - svg.getBoundingClientRect().left;
      return least(steps, (step) => Math.abs(this.x(step) - x));
    };
    svg.tabIndex = 0;
    svg.addEventListener("pointermove", (event) => this.read(under(event)));
    svg.addEventListener("pointerleave", () => this.read(null));
    svg.addEventListener("click", (event) => onStep(under(event)));
    svg.addEventListener("keydown", (event) => {
      const at = steps.indexOf(this.step);
      const stride = event.shiftKey ? 10 : 1;
      const moves = { ArrowLeft: at - stride, ArrowRight: at + stride, Home: 0, End: Infinity };
      if (event.key in moves) this.read(steps[clamp(moves[event.key], 0, steps.length - 1)]);
      else if (event.key === "Enter" && this.step !== null) onStep(this.step);
      else return;
      event.preventDefault();
    });
  }

  /** Null if no value is finite. */
  chooseAxis() {
    const finite = this.points.filter((point) => point.mean !== null);
    if (!finite.length) return null;
    let low = Math.min(...finite.map((point) => point.low));
    let high = Math.max(...finite.map((point) => point.high));
    const median = finite.map((point) => point.mean).sort((a, b) => a - b)[finite.length >> 1];
    if (low > 0 && high > LOGARITHMIC_FROM * median) {
      [low, high] = [Math.floor(Math.log10(low)), Math.log10(high)];
      const ticks = multiples(Math.ceil((high - low) / 4), low, high).map((power) => 10 ** power);
      return { isLog: true, ticks, share: (value) => (Math.log10(value) - low) / (high - low) };
    }
    // Sizes, times and constants start from zero, so that noise does not look like a trend.
    if (this.unit !== "number" || high - low <= 1e-3 * Math.abs(high)) {
      [low, high] = [Math.min(0, low), Math.max(0, high) * 1.05 || (low ? 0 : 1)];
    }
    const unit = this.unit === "bytes" ? 1024 ** byteUnit(high) : 1;
    const interval = unit * roundUp((high / 4 - low / 4) / unit);
    low = Math.floor(low / interval) * interval;
    return {
      ticks: multiples(interval, low, high),
      share: (value) => (value - low) / (high - low),
    };
  }

  x(step) {
    return PLOT.left + (step / this.lastStep) * (this.right - PLOT.left);
  }

  y(value) {
    return PLOT.bottom - (this.axis.share(value) || 0) * (PLOT.bottom - PLOT.top);
  }

  select(index) {
    this.selected = index;
    this.draw();
  }

  draw() {
    const { svg } = this;
    svg.replaceChildren();
    this.right = Math.max(PLOT.left + 1, svg.clientWidth - PLOT.right);
    if (!this.points.length) {
      add(svg, "text", { x: "50%", y: "50%", "text-anchor": "middle" }, "not recorded in this run");
      return;
    }
    this.drawAxes();
    if (this.axis) this.lines.forEach((line) => this.drawLine(line));
    this.drawNonFinite();
    this.cursor = add(svg, "path", { class: "cursor" });
    this.drawFindings();
  }

  drawAxes() {
    const rule = (y) =>
      add(this.svg, "path", { class: "grid", d: `M${PLOT.left},${y}H${this.right}` });
    rule(PLOT.bottom);
    for (const value of this.axis?.ticks ?? []) {
      const y = this.y(value);
      rule(y);
      add(
        this.svg,
        "text",
        { x: PLOT.left - 8, y: y + 4, "text-anchor": "end" },
        this.format(value),
      );
    }
    const interval = roundUp(Math.max(1, (this.lastStep * 64) / (this.right - PLOT.left)));
    for (const step of multiples(interval, 0, this.lastStep)) {
      const anchor = this.x(step) > this.right - 16 ? "end" : "middle";
      const place = { x: this.x(step), y: PLOT.bottom + 15, "text-anchor": anchor };
      add(this.svg, "text", place, step ? count(step) : "step 0");
    }
  }

  drawLine(line) {
    const group = add(this.svg, "g", { class: `line-${line.color}` });
    const runs = [[]]; // broken wherever nothing was finite
    for (const point of line.points) {
      if (point.mean !== null) runs.at(-1).push(point);
      else if (runs.at(-1).length) runs.push([]);
    }
    const path = (points, field) =>
      points
        .map((p) => `${this.x(middleOf(p)).toFixed(1)},${this.y(p[field]).toFixed(1)}`)
        .join("L");
    for (const run of runs.filter((run) => run.length)) {
      const band = `M${path(run, "high")}L${path([...run].reverse(), "low")}Z`;
      add(group, "path", { class: "band", d: band });
      add(group, "path", { class: "mean", d: `M${path(run, "mean")}h0` });
      for (const point of line.points.length < FEWEST_WITHOUT_DOTS ? run : []) {
        add(group, "circle", {
          class: "dot",
          cx: this.x(middleOf(point)),
          cy: this.y(point.mean),
          r: 3,
        });
      }
    }
  }

  drawNonFinite() {
    const bad = this.points.filter((point) => point.nonFinite);
    if (!bad.length) return;
    bad.sort((a, b) => a.firstNonFinite - b.firstNonFinite);
    const group = add(this.svg, "g", { class: "non-finite" });
    const halfStep = Math.min(8, (this.x(1) - this.x(0)) / 2);
    const bands = [];
    for (const point of bad) {
      const [from, to] = [this.x(point.firstNonFinite) - halfStep, this.x(point.last) + halfStep];
      if (bands.length && from <= bands.at(-1).to + 1)
        bands.at(-1).to = Math.max(to, bands.at(-1).to);
      else bands.push({ from, to });
    }
    for (const { from, to } of bands) {
      const size = { width: Math.max(3, to - from), height: PLOT.bottom - PLOT.top };
      add(group, "rect", { x: from, y: PLOT.top, ...size });
    }
    const isLate = bands[0].from > (PLOT.left + this.right) / 2;
    const x = bands[0].from + (isLate ? -6 : 10);
    const place = { x, y: PLOT.top + 12, "text-anchor": isLate ? "end" : "start" };
    add(group, "text", place, `NaN or ∞, first at step ${count(bad[0].firstNonFinite)}`);
  }

  drawFindings() {
    let free = 0; // marks that would overlap stand side by side
    const marks = [...this.findings.entries()].sort(([, a], [, b]) => a.step - b.step);
    for (const [index, finding] of marks) {
      const x = this.x(finding.step);
      const cx = Math.min(Math.max(x, free), this.right);
      free = cx + 2 * MARK_RADIUS + 2;
      const state = index === this.selected ? "selected" : "";
      const mark = add(this.svg, "g", { class: `finding ${finding.severity} ${state}` });
      add(mark, "title", {}, `${finding.rule}, step ${count(finding.step)}`);
      add(mark, "line", { x1: x, x2: x, y1: PLOT.top - 4, y2: PLOT.bottom });
      add(mark, "circle", { cx, cy: 12, r: MARK_RADIUS });
      add(mark, "text", { x: cx, y: 16, "text-anchor": "middle" }, index + 1);
      mark.addEventListener("click", (event) => {
        event.stopPropagation();
        this.onFinding(index);
      });
    }
  }

  /** Show the values at a step in the readout, or the last values if the step is null. */
  read(step) {
    this.step = step;
    this.cursor?.setAttribute(
      "d",
      step === null ? "" : `M${this.x(step)},${PLOT.top}V${PLOT.bottom}`,
    );
    const at = step ?? this.steps.at(-1);
    const found = this.lines
      .map((line) => [line, line.points.find((point) => point.first <= at && at <= point.last)])
      .filter(([, point]) => point);
    if (!found.length) return;
    const values = found.map(
      ([line, point]) => (this.lines.length > 1 ? `${line.name}: ` : "") + this.describe(point),
    );
    const [, { first, last }] = found[0];
    this.readout.textContent = [stepsFrom(first, last), ...values].join(" · ");
  }

  describe({ low, mean, high, nonFinite }) {
    if (mean === null) return "NaN or ∞";
    const [from, to] = [this.format(low), this.format(high)];
    const range = from === to ? "" : ` (${from} to ${to})`;
    return this.format(mean) + range + (nonFinite ? `, ${count(nonFinite)} not finite` : "");
  }
}
