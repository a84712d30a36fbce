// The step axis that the charts, the map and the timeline share.

const FEWEST_STEPS = 4;
const SHORTEST_DRAG = 6;
// The charts and the map leave this much room for their labels, so that their axes line up.
const [AXIS_WIDTH, AXIS_MARGIN] = [66, 22];

/** `first` and `last` are the steps in view. `step` is the selected one, or null. */
class StepAxis extends EventTarget {
  constructor(end) {
    super();
    Object.assign(this, { end, first: 0, last: end, step: null });
  }

  get isWhole() {
    return this.first === 0 && this.last === this.end;
  }

  /** "view" and "step" follow any change; "zoom" and "go" are the user's requests. */
  on(type, listener) {
    this.addEventListener(type, (event) => listener(event.detail));
  }

  emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }

  setView(first, last) {
    const length = Math.min(Math.max(Math.round(last - first), FEWEST_STEPS), this.end);
    this.first = clamp(Math.round((first + last - length) / 2), 0, this.end - length);
    this.last = this.first + length;
    this.emit("view");
  }

  zoomTo(first, last) {
    this.setView(first, last);
    this.emit("zoom");
  }

  zoomBy(factor, around = this.step ?? (this.first + this.last) / 2) {
    const half = (this.last - this.first) / factor / 2;
    this.zoomTo(around - half, around + half);
  }

  /** Select a step, and bring it into view. */
  select(step) {
    this.step = step;
    const half = (this.last - this.first) / 2;
    if (step < this.first || step > this.last) this.setView(step - half, step + half);
    this.emit("step");
  }

  go(step, lane = undefined) {
    this.emit("go", { step: clamp(step, 0, this.end), lane });
  }

  /** Let a plot zoom by dragging. `stepAt` turns an event into a step, which may be fractional. */
  listenTo(plot, { stepAt, onPoint, onClick }) {
    const band = add(plot, "div", { class: "dragged", hidden: "" });
    const rounded = (event) => clamp(Math.round(stepAt(event)), this.first, this.last);
    let start = null;
    plot.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      start = event;
      plot.setPointerCapture(event.pointerId);
    });
    plot.addEventListener("pointermove", (event) => {
      onPoint(rounded(event), event);
      if (!start) return;
      const left = Math.min(start.clientX, event.clientX) - plot.getBoundingClientRect().left;
      const width = Math.abs(event.clientX - start.clientX);
      Object.assign(band.style, { left: `${left}px`, width: `${width}px` });
      band.hidden = width < SHORTEST_DRAG;
    });
    plot.addEventListener("pointerup", (event) => {
      if (!start) return;
      if (band.hidden) onClick(rounded(event), event);
      else this.zoomTo(...[start, event].map(rounded).sort((a, b) => a - b));
    });
    plot.addEventListener("lostpointercapture", () => ([start, band.hidden] = [null, true]));
    plot.addEventListener("pointerleave", () => onPoint(null));
    plot.addEventListener("dblclick", () => this.zoomTo(0, this.end));
  }
}
