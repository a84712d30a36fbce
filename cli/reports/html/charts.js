// Quantities by step, drawn by Chart.js: means as lines, extremes as bands, and findings as marks.

const POINT = ["first", "mean", "last", "low", "high", "firstNonFinite", "lastNonFinite"];
const UNITS = { number, bytes, seconds };

// Where the largest value is this many times the median, a linear axis would show little else.
const LOGARITHMIC_FROM = 20;
const FEWEST_WITHOUT_DOTS = 24;
const MOST_POINTS_DRAWN = 400;
const MARK_WIDTH = 22;

const middleOf = (point) => (point.first + point.last) / 2;

function toPoint(row) {
  const [first, mean] = row;
  return row.length === 2 ? { first, last: first, mean, low: mean, high: mean } : named(POINT, row);
}

/** The points in view and one on each side, in groups of neighbours where they are many. */
function groupsInView(points, { first, last }) {
  const from = Math.max(0, firstWhere(points, (point) => point.last >= first) - 1);
  const visible = points.slice(from, firstWhere(points, (point) => point.first > last) + 1);
  const size = Math.ceil(visible.length / MOST_POINTS_DRAWN);
  return Array.from({ length: size && Math.ceil(visible.length / size) }, (_, index) =>
    visible.slice(index * size, (index + 1) * size),
  );
}

function merged(points) {
  const finite = points.filter((point) => point.mean !== null);
  const of = (field) => finite.map((point) => point[field]);
  const mean = finite.length ? of("mean").reduce((sum, x) => sum + x / finite.length, 0) : null;
  const [low, high] = finite.length ? [Math.min(...of("low")), Math.max(...of("high"))] : [];
  return { first: points[0].first, last: points.at(-1).last, mean, low, high };
}

/** What all charts share. A subclass gives `datasets`, `valueScale` and `describe`. */
class StepChart {
  constructor(parent, { title, detail, unit }, legend, context) {
    Object.assign(this, context, { unit, format: UNITS[unit], pointed: null, nonFinite: [] });
    this.figure = add(parent, "figure", { class: "card" });
    this.caption = add(this.figure, "figcaption", { class: "bar" });
    add(this.caption, "h2", {}, title);
    this.detail = add(this.caption, "span", { class: "quiet" }, detail);
    this.scaleNote = add(this.caption, "span", { class: "quiet" });
    const list = add(this.caption, "ul", { class: "legend" });
    for (const [name, color] of legend.size > 1 ? legend : []) add(list, "li", { class: color }, name);
    this.marks = add(this.figure, "div", { class: "marks" });
    const label = `${title} by step`;
    this.plot = add(this.figure, "div", { class: "plot", tabindex: 0, role: "img", "aria-label": label });
    this.readout = add(this.figure, "p", { class: "chart-readout", "aria-live": "polite" });
  }

  start() {
    const { axis } = this;
    this.chart = new Chart(add(this.plot, "canvas"), {
      type: "line",
      data: { datasets: [] },
      options: {
        animation: false,
        parsing: false,
        maintainAspectRatio: false,
        events: [],
        plugins: { legend: { display: false }, tooltip: { enabled: false } },
      },
      plugins: [{ id: "steps", afterDatasetsDraw: (chart) => this.decorate(chart) }],
    });
    axis.listenTo(this.plot, {
      stepAt: (event) =>
        this.chart.scales.x.getValueForPixel(event.clientX - this.plot.getBoundingClientRect().left),
      onPoint: (step) => axis.emit("point", step),
      onClick: (step) => axis.go(step),
    });
    axis.on("point", (step) => this.read(step));
    axis.on("step", () => this.read(null));
    axis.on("view", () => this.draw());
    this.plot.addEventListener("keydown", (event) => this.onKey(event));
    this.draw();
  }

  onKey(event) {
    const { axis } = this;
    const at = this.pointed ?? axis.step ?? axis.last;
    const stride = event.shiftKey ? Math.ceil((axis.last - axis.first) / 20) : 1;
    const point = (step) => axis.emit("point", clamp(step, axis.first, axis.last));
    const actions = {
      ArrowLeft: () => point(at - stride),
      ArrowRight: () => point(at + stride),
      Home: () => point(axis.first),
      End: () => point(axis.last),
      Enter: () => axis.go(at),
      "+": () => axis.zoomBy(2, at),
      "=": () => axis.zoomBy(2, at),
      "-": () => axis.zoomBy(1 / 2, at),
      0: () => axis.zoomTo(0, axis.end),
    };
    handleKey(event, actions);
  }

  draw() {
    const { chart, axis } = this;
    this.colors = themeColors();
    const datasets = this.datasets();
    const common = (ticks) => ({
      ticks: { color: this.colors.quiet, font: { size: 11 }, ...ticks },
      border: { color: this.colors.rule },
    });
    const { ticks, ...values } = this.valueScale();
    this.scaleNote.textContent = values.type === "logarithmic" ? "log scale" : "";
    chart.data.datasets = datasets.map((each) => ({ pointRadius: 0, borderWidth: 0, ...each }));
    chart.options.scales = {
      x: {
        ...common({ callback: count, maxRotation: 0 }),
        type: "linear",
        min: axis.first - 0.5,
        max: axis.last + 0.5,
        afterBuildTicks: (scale) => {
          const interval = roundUp(Math.max(1, ((scale.max - scale.min) * 85) / chart.width));
          scale.ticks = multiples(interval, axis.first, axis.last).map((value) => ({ value }));
        },
        grid: { display: false },
        afterFit: (scale) => (scale.paddingRight = AXIS_MARGIN),
      },
      y: {
        ...common({ callback: (value) => this.format(value) }),
        ...values,
        afterBuildTicks: (scale) => (scale.ticks = ticks.map((value) => ({ value }))),
        grid: { color: this.colors.rule },
        afterFit: (scale) => (scale.width = AXIS_WIDTH),
      },
    };
    chart.update();
    this.read(this.pointed);
  }

  /** Shade the steps that were not finite, and mark the findings and the selected step. */
  decorate({ ctx: pen, chartArea: { top, height, left, right }, scales: { x } }) {
    const { colors, axis } = this;
    if (!colors || !x) return;
    const across = (step) => clamp(x.getPixelForValue(step), left, right);
    const isInView = (step) => step !== null && axis.first <= step && step <= axis.last;
    pen.save();
    pen.beginPath();
    for (const [first, last] of this.nonFinite) {
      const [from, to] = [across(first - 0.5), across(last + 0.5)];
      if (last >= axis.first && first <= axis.last) pen.rect(from, top, Math.max(3, to - from), height);
    }
    Object.assign(pen, { fillStyle: colors.error, globalAlpha: 0.18 }).fill();
    pen.globalAlpha = 1;
    const line = (step, color, dashes = []) => {
      if (!isInView(step)) return;
      Object.assign(pen, { strokeStyle: colors[color], lineWidth: 1 }).setLineDash(dashes);
      pen.stroke(new Path2D(`M${across(step)},${top}v${height}`));
    };
    for (const finding of this.findings) line(finding.at.step, finding.severity, [3, 3]);
    line(axis.step, "text");
    line(this.pointed, "quiet");
    pen.restore();
    this.placeMarks(across, isInView, right);
  }

  /** The marks have a row of their own, in which those that would overlap stand side by side. */
  placeMarks(across, isInView, right) {
    const shown = [...this.findings.entries()].filter(([, finding]) => isInView(finding.at.step));
    const key = `${right} ${this.axis.first} ${this.axis.last}`;
    if (key === this.marksKey) return;
    this.marksKey = key;
    this.marks.replaceChildren();
    let free = 0;
    for (const [index, { rule, severity, at }] of shown.sort((a, b) => a[1].at.step - b[1].at.step)) {
      const x = Math.max(across(at.step), free);
      if (x > right + MARK_WIDTH) break;
      free = x + MARK_WIDTH;
      const title = `${rule}, step ${count(at.step)}`;
      const attributes = { type: "button", class: `badge ${severity}`, title, tabindex: -1 };
      const mark = add(this.marks, "button", attributes, index + 1);
      mark.style.left = `${x}px`;
      mark.addEventListener("click", () => this.onFinding(index));
    }
  }

  /** Show the values at the step that is pointed at, or else at the selected or the last one. */
  read(step) {
    this.pointed = step;
    this.readout.textContent = this.describe(step ?? this.axis.step ?? this.axis.last);
    this.chart.draw();
  }
}

class ValueChart extends StepChart {
  constructor(parent, chart, context) {
    super(parent, chart, new Map(chart.lines.map((x) => [x.label, `line-${x.color}`])), context);
    this.lines = chart.lines.map((line) => ({ ...line, points: line.points.map(toPoint) }));
    const bad = this.lines.flatMap((line) => line.points.filter((p) => p.firstNonFinite !== undefined));
    this.nonFinite = bad.map((point) => [point.firstNonFinite, point.lastNonFinite]);
    if (bad.length) {
      const first = least(bad, (point) => point.firstNonFinite).firstNonFinite;
      const text = `NaN or ∞, first at step ${count(first)}`;
      this.detail.after(add(this.caption, "span", { class: "non-finite" }, text));
    }
    if (this.lines.length) this.start();
    else this.plot.replaceWith(add(this.figure, "p", { class: "absent" }, "Not recorded in this run."));
  }

  datasets() {
    const { first, last } = this.axis;
    const drawn = this.lines.map((line) => groupsInView(line.points, this.axis).map(merged));
    const finite = drawn.flat().filter((point) => point.mean !== null);
    const inside = finite.filter((point) => point.last >= first && point.first <= last);
    this.visible = inside.length ? inside : finite;
    return this.lines.flatMap((line, index) => {
      const [points, color] = [drawn[index], this.colors[`line-${line.color}`]];
      const data = (field) => points.map((point) => ({ x: middleOf(point), y: point[field] ?? NaN }));
      const order = line.color ? 0 : 1; // the other ranks lie underneath
      const pointRadius = points.length < FEWEST_WITHOUT_DOTS ? 2.5 : 0;
      const faint = color.replace(")", ", 0.25)");
      return [
        { data: data("low"), order },
        { data: data("high"), order, fill: "-1", backgroundColor: faint, borderColor: faint, borderWidth: 1 },
        { data: data("mean"), order, borderColor: color, backgroundColor: color, borderWidth: 1.5, pointRadius, label: line.name },
      ];
    });
  }

  valueScale() {
    const points = this.visible;
    if (!points.length) return { type: "linear", min: 0, max: 1, ticks: [] };
    const [low, high] = [least(points, (p) => p.low).low, least(points, (p) => -p.high).high];
    const median = points.map((point) => point.mean).sort((a, b) => a - b)[points.length >> 1];
    if (low > 0 && high > LOGARITHMIC_FROM * median) return logarithmicScale(low, high);
    // Sizes and constants start from zero, so that noise does not look like a trend.
    const isFromZero = this.unit !== "number" || high - low <= 1e-3 * Math.abs(high);
    const [min, max] = isFromZero ? [Math.min(0, low), Math.max(0, high) || (low ? 0 : 1)] : [low, high];
    return linearScale(min, max, this.unit === "bytes" ? 1024 ** byteUnit(max) : 1);
  }

  describe(step) {
    const nearest = (line) => {
      const at = firstWhere(line.points, (point) => point.last >= step);
      const near = line.points.slice(Math.max(0, at - 1), at + 1);
      return least(near, (point) => Math.max(point.first - step, step - point.last));
    };
    const points = this.lines.map(nearest);
    const where = least(points, (point) => Math.max(point.first - step, step - point.last));
    const values = points.map((point, index) => {
      const name = points.length > 1 ? `${this.lines[index].name}: ` : "";
      const isElsewhere = point.last < where.first || point.first > where.last;
      return name + this.value(point) + (isElsewhere ? ` at ${stepsFrom(point.first, point.last)}` : "");
    });
    return [stepsFrom(where.first, where.last), ...values].join(" · ");
  }

  value({ low, mean, high, firstNonFinite }) {
    if (mean === null) return "NaN or ∞";
    const [from, to] = [this.format(low), this.format(high)];
    const range = from === to ? "" : ` (${from} to ${to})`;
    return this.format(mean) + range + (firstNonFinite === undefined ? "" : ", and NaN or ∞");
  }
}

function linearScale(low, high, unit = 1) {
  const interval = unit * roundUp((high / 4 - low / 4) / unit);
  const [min, max] = [Math.floor(low / interval) * interval, high + interval / 5];
  return { type: "linear", min, max, ticks: multiples(interval, min, max) };
}

function logarithmicScale(low, high) {
  const [from, to] = [Math.floor(Math.log10(low)), Math.log10(high)];
  const ticks = multiples(Math.ceil((to - from) / 4), from, to).map((power) => 10 ** power);
  return { type: "logarithmic", min: 10 ** from, max: high * 10 ** ((to - from) / 20), ticks };
}

/** One rank's time in each phase, stacked. */
class PhaseChart extends StepChart {
  constructor(parent, lane, context) {
    const chart = { title: "Step time", detail: `on the host, ${lane.name}`, unit: "seconds" };
    super(parent, chart, new Map(PHASES.map((phase) => [phase, phase])), context);
    this.lane = lane;
    this.start();
  }

  /** The mean seconds of each phase in the steps of some ranges. */
  static means(ranges) {
    const steps = Math.max(1, ranges.at(-1).last - ranges[0].first + 1);
    const total = (phase) => ranges.reduce((sum, r) => sum + r.length * r.shares[phase], 0);
    return PHASES.map((_, phase) => total(phase) / steps / 1e6);
  }

  datasets() {
    const groups = groupsInView(this.lane.ranges, this.axis);
    const means = groups.map(PhaseChart.means);
    const upTo = (at, phase) => means[at].slice(0, phase + 1).reduce((sum, x) => sum + x);
    const { first, last } = this.axis;
    const isInView = (_, at) => groups[at].at(-1).last >= first && groups[at][0].first <= last;
    this.totals = groups.map((_, at) => upTo(at, PHASES.length)).filter(isInView);
    return PHASES.map((name, phase) => ({
      label: name,
      data: groups.flatMap((group, at) =>
        [group[0].first - 0.5, group.at(-1).last + 0.5].map((x) => ({ x, y: upTo(at, phase) })),
      ),
      fill: phase ? "-1" : "origin",
      backgroundColor: this.colors[name],
    }));
  }

  /** A few slow steps, such as the first, would flatten the rest. They run off the top. */
  valueScale() {
    const sorted = this.totals.toSorted((a, b) => a - b);
    const max = Math.min(sorted.at(-1), 4 * sorted[Math.floor(sorted.length * 0.8)]) || 1;
    return linearScale(0, max);
  }

  describe(step) {
    const range = this.lane.rangeOf(step) ?? this.lane.ranges.at(-1);
    return range ? describeRange(range) : "";
  }
}
