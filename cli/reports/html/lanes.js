// One process's steps and calls. Times are microseconds.

const SPAN = ["kind", "step", "start", "length", "depth"];
const STRETCH = ["first", "last", "start", "length"];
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
    this.stretches = data.stretches.map((row) => {
      const stretch = named(STRETCH, row);
      return { ...stretch, end: stretch.start + stretch.length, shares: row.slice(STRETCH.length) };
    });
    const lengths = this.stretches.map((s) => s.length / Math.max(1, s.last - s.first + 1));
    this.usualStep = lengths.sort((a, b) => a - b)[lengths.length >> 1] ?? Infinity;
  }

  isIn(finding) {
    return finding?.ranks.some(([first, last]) => first <= this.rank && this.rank <= last);
  }

  /** When a step ran. Where only its stretch is known, its even share of that. */
  timeOf(step) {
    const exact = this.steps.find((span) => span.step === step);
    const stretch = this.stretches.find(({ first, last }) => first <= step && step <= last);
    if (exact || !stretch) return exact;
    const length = stretch.length / (stretch.last - stretch.first + 1);
    const start = stretch.start + (step - stretch.first) * length;
    return { start, end: start + length, length };
  }

  stepAt(time) {
    const exact = this.steps.find(({ start, end }) => start <= time && time < end);
    if (exact) return exact.step;
    const stretch = this.stretches.find(({ end }) => time < end) ?? this.stretches.at(-1);
    if (!stretch) return undefined;
    const steps = stretch.last - stretch.first + 1;
    return (
      stretch.first +
      clamp(Math.floor((steps * (time - stretch.start)) / stretch.length), 0, steps - 1)
    );
  }

  /** The call that a finding or a piece of evidence speaks of. `after` breaks ties. */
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
