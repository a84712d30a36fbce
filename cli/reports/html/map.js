// The map of ranks against steps.

const MAP_HEIGHT = 260;
const TALLEST_ROW = 16;
const MAP_AXIS = 20;
// In a map of very many ranks, those that stand out are drawn this thick, over their neighbours.
const THINNEST_OUTLIER = 4;
const LEVELS_PER_DOUBLING = 6;
// A cell has the full colour of a slow rank from this level on, and none up to the lower one.
const [NOISE_LEVEL, FULL_LEVEL] = [2, 9];

class RankMap {
  constructor(figure, { columns, rows }, lanes, axis) {
    this.axis = axis;
    this.rows = rows.map((row) => ({ ...row, lane: lanes[row.lane], steps: columns[row.columns] }));
    this.plot = figure.querySelector(".plot");
    this.canvas = figure.querySelector("canvas");
    this.rowHeight = Math.min(TALLEST_ROW, MAP_HEIGHT / rows.length);
    this.plot.style.height = `${this.rowHeight * rows.length + MAP_AXIS}px`;
    const readout = figure.querySelector(".chart-readout");
    axis.listenTo(this.plot, {
      stepAt: (event) => this.stepAt(event.clientX - this.plot.getBoundingClientRect().left),
      onPoint: (step, event) =>
        (readout.textContent = step === null ? "" : this.describe(this.rowAt(event), step)),
      onClick: (step, event) => axis.go(step, this.rowAt(event).lane),
    });
    for (const button of figure.querySelectorAll("#outliers button")) {
      const { step, lane } = button.dataset;
      button.addEventListener("click", () => axis.go(Number(step), lanes[lane]));
    }
    axis.on("view", () => this.draw());
    axis.on("step", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  get perStep() {
    const { first, last } = this.axis;
    return (this.plot.clientWidth - AXIS_WIDTH - AXIS_MARGIN) / (last - first + 1);
  }
  x(step) {
    return AXIS_WIDTH + (clamp(step, this.axis.first, this.axis.last + 1) - this.axis.first) * this.perStep;
  }
  stepAt(x) {
    return this.axis.first + (x - AXIS_WIDTH) / this.perStep - 0.5;
  }
  rowAt(event) {
    const y = event.clientY - this.plot.getBoundingClientRect().top;
    const isNear = (row, index) =>
      row.standsOut && Math.abs((index + 0.5) * this.rowHeight - y) <= THINNEST_OUTLIER / 2;
    const under = clamp(Math.floor(y / this.rowHeight), 0, this.rows.length - 1);
    return this.rows.find(isNear) ?? this.rows[under];
  }

  describe({ lane, steps, cells }, step) {
    if (step > lane.lastStep) return `${lane.name} ${lane.ending} in step ${count(lane.lastStep)}`;
    const at = Math.max(0, firstWhere(steps, (each) => each > step) - 1);
    const level = cells.charCodeAt(at) - 97;
    if (!(level >= 0)) return `${lane.name}: not sampled here`;
    const ratio = level ? `about ${number(2 ** (level / LEVELS_PER_DOUBLING), 2)} times` : "no more than";
    return `${lane.name}, step ${count(steps[at])}: its own work took ${ratio} the others'`;
  }

  draw() {
    const { rows, rowHeight, axis } = this;
    const pen = (this.pen = freshPen(this.canvas, this.plot.clientWidth, this.plot.clientHeight));
    const colors = (this.colors = themeColors());
    const gap = rowHeight > 5 ? 1 : 0;
    rows.forEach((row, index) => this.drawRow(row, index * rowHeight, rowHeight - gap));
    const thickness = Math.max(THINNEST_OUTLIER, rowHeight - gap);
    const middle = (index) => (index + 0.5) * rowHeight - gap / 2;
    const outliers = [...rows.entries()].filter(([, row]) => row.standsOut);
    for (const [index, row] of outliers) this.drawRow(row, middle(index) - thickness / 2, thickness);

    const labelled = [];
    const every = Math.ceil(14 / rowHeight) > 1 ? roundUp(26 / rowHeight) : 1;
    const regular = [...rows.entries()].filter(([index]) => index % every === 0);
    Object.assign(pen, { globalAlpha: 1, textAlign: "right" });
    for (const [index, row] of [...outliers, ...regular]) {
      const y = Math.max(6, middle(index));
      if (labelled.some((other) => Math.abs(other - y) < 12)) continue;
      labelled.push(y);
      pen.fillStyle = row.standsOut ? colors.text : colors.quiet;
      pen.fillText(row.lane.name, AXIS_WIDTH - 6, y, AXIS_WIDTH - 8);
    }
    const bottom = rows.length * rowHeight;
    Object.assign(pen, { fillStyle: colors.quiet, textAlign: "center" });
    for (const step of multiples(roundUp(Math.max(1, 90 / this.perStep)), axis.first, axis.last))
      pen.fillText(count(step), this.x(step + 0.5), bottom + 12);
    pen.fillStyle = colors.text;
    if (axis.step !== null && axis.first <= axis.step && axis.step <= axis.last)
      pen.fillRect(this.x(axis.step + 0.5), 0, 1, bottom);
  }

  /** A sampled step stands for those up to the next. */
  drawRow({ lane, steps, cells, drifted, nonFinite, endedFirst }, top, height) {
    const { pen, colors } = this;
    const fill = (color, first, stop, alpha = 1, [y, size] = [top, height]) => {
      if (stop <= this.axis.first || first > this.axis.last) return;
      Object.assign(pen, { fillStyle: colors[color], globalAlpha: alpha });
      const left = Math.round(this.x(first));
      pen.fillRect(left, y, Math.max(2, Math.round(this.x(stop)) - left), size);
    };
    const stop = lane.lastStep + 1;
    fill("even", 0, stop);
    steps.forEach((step, at) => {
      const alpha = (cells.charCodeAt(at) - 97 - NOISE_LEVEL) / (FULL_LEVEL - NOISE_LEVEL);
      if (alpha > 0) fill("slow", step, Math.min(steps[at + 1] ?? stop, stop), Math.min(1, alpha));
    });
    if (drifted.length) fill("drift", drifted[0], drifted.at(-1) + 1);
    if (nonFinite !== null) fill("nan", nonFinite, nonFinite + 1);
    if (lane.failed) fill("dead", lane.lastStep, this.axis.end + 1, endedFirst ? 1 : 0.3);
  }
}
