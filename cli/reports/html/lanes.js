// One process's steps and calls. Times are microseconds.

const SPAN = ["kind", "step", "start", "length", "depth"];
const STEP_RANGE = ["first", "last", "start", "length"];
const PHASES = ["data", "forward", "backward", "update", "collective", "other"];

function titleOf({ name, raised, isOpen }) {
  if (raised) return `${name} raised ${raised}`;
  return isOpen ? `${name} never returned` : name;
}

class Lane {
  constructor(data, kinds) {
    Object.assign(this, data);
    const spans = data.spans.map((row) => {
      const span = named(SPAN, row);
      return { ...span, ...kinds[span.kind], end: span.start + span.length };
    });
    this.steps = spans.filter((span) => span.phase === "step");
    this.calls = spans.filter((span) => span.phase !== "step");
    this.stepLengths = new Map(this.steps.map((span) => [span.step, span.length]));
    this.stepRanges = data.stepRanges.map((row) => {
      const range = named(STEP_RANGE, row);
      const percentages = row.slice(STEP_RANGE.length);
      return { ...range, end: range.start + range.length, percentages };
    });
    const lengths = this.stepRanges.map((s) => s.length / Math.max(1, s.last - s.first + 1));
    this.usualStep = lengths.sort((a, b) => a - b)[lengths.length >> 1] ?? Infinity;
  }

  isIn(finding) {
    return finding?.ranks.some(([first, last]) => first <= this.rank && this.rank <= last);
  }

  /** Return when a step ran. If only its step range is known, divide that range evenly. */
  timeOf(step) {
    const exact = this.steps.find((span) => span.step === step);
    const range = this.stepRanges.find(({ first, last }) => first <= step && step <= last);
    if (exact || !range) return exact;
    const length = range.length / (range.last - range.first + 1);
    const start = range.start + (step - range.first) * length;
    return { start, end: start + length, length };
  }

  stepAt(time) {
    const exact = this.steps.find(({ start, end }) => start <= time && time < end);
    if (exact) return exact.step;
    const range = this.stepRanges.find(({ end }) => time < end) ?? this.stepRanges.at(-1);
    if (!range) return undefined;
    const steps = range.last - range.first + 1;
    return (
      range.first +
      clamp(Math.floor((steps * (time - range.start)) / range.length), 0, steps - 1)
    );
  }

  /** Return the call that a finding or a piece of evidence refers to. `after` breaks ties. */
  callAt({ step, place }, after = -1) {
    const calls = this.calls.filter((call) => call.step === step && call.place === place);
    const depth = least(calls, (call) => call.depth)?.depth;
    const outermost = calls.filter((call) => call.depth === depth);
    return (
      outermost.find((call) => call.raised) ??
      outermost.find((call) => call.start > after) ??
      outermost[0]
    );
  }
}
