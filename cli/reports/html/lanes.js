// One process's steps and calls. Times are microseconds.

const STEP = ["number", "start", "setup", "length", "isOpen", "omitted", "fields"];
const SPAN = ["kind", "depth", "offset", "length"];
const RANGE = ["first", "last", "start", "length", "longest"];
const PHASES = ["data", "forward", "backward", "update", "collective", "other"];

function describeRange({ first, last, length, longest, shares }) {
  const parts = shares.map((share, at) => share >= 0.005 && `${PHASES[at]} ${Math.round(100 * share)}%`);
  const mean = seconds(length / (last - first + 1) / 1e6);
  const time = first === last ? mean : `${mean} each, at most ${seconds(longest / 1e6)}`;
  return [stepsFrom(first, last), time, ...parts.filter(Boolean)].join(" · ");
}

async function inflate(base64) {
  const packed = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function readLanes({ lanes, kinds, shapes, examples }) {
  const inflated = await Promise.all(shapes.map(inflate));
  const all = lanes.map((lane) => new Lane(lane, kinds, inflated[lane.shapes]));
  const byShape = Object.entries(examples).map(([shape, [lane, step]]) => [
    Number(shape),
    { ...named(STEP, step), lane: all[lane] },
  ]);
  Lane.examples = new Map(byShape);
  return all;
}

class Lane {
  constructor({ steps, ranges, ...data }, kinds, shapes) {
    Object.assign(this, data, { kinds, shapes, built: new Map() });
    this.kept = new Map(steps.map((row) => [row[0], named(STEP, row)]));
    this.keptNumbers = [...this.kept.keys()];
    this.ranges = ranges.map((row) => {
      const range = named(RANGE, row);
      const shares = row.slice(RANGE.length).map((share) => share / 1000);
      shares.push(Math.max(0, 1 - shares.reduce((sum, share) => sum + share)));
      return { ...range, end: range.start + range.length, shares };
    });
    this.lastStep = this.ranges.at(-1)?.last ?? 0;
    const lengths = this.ranges.map((r) => r.length / Math.max(1, r.last - r.first + 1));
    this.usualStep = lengths.sort((a, b) => a - b)[(lengths.length - 1) >> 1] ?? Infinity;
  }

  isIn(finding) {
    return finding?.ranks.some(([first, last]) => first <= this.rank && this.rank <= last);
  }

  rangeOf(number) {
    const range = this.ranges[firstWhere(this.ranges, ({ last }) => last >= number)];
    return range?.first <= number ? range : undefined;
  }

  /** When a step began. Between the times that are known, steps are taken to be equally long. */
  startOf(number) {
    if (this.kept.has(number)) return this.kept.get(number).start;
    const range = this.rangeOf(number);
    if (!range) return number > this.lastStep ? (this.ranges.at(-1)?.end ?? this.end) : this.start;
    const at = firstWhere(this.keptNumbers, (each) => each > number);
    const [before, after] = [at - 1, at].map((index) => this.kept.get(this.keptNumbers[index]));
    const [first, from] =
      before?.number >= range.first ? [before.number + 1, before.start + before.length] : [range.first, range.start];
    const [stop, to] = after?.number <= range.last ? [after.number, after.start] : [range.last + 1, range.end];
    return from + ((to - from) * (number - first)) / (stop - first);
  }

  stepAt(time) {
    const steps = { length: this.lastStep + 1 };
    return Math.max(0, firstWhere(steps, (_, number) => this.startOf(number) > time) - 1);
  }

  /** A step whose times were not kept borrows those of an `example` with the same calls. */
  step(number) {
    if (!this.kept.has(number) && !this.rangeOf(number)) return undefined;
    if (!this.built.has(number)) this.built.set(number, this.build(number));
    return this.built.get(number);
  }

  build(number) {
    const kept = this.kept.get(number);
    const example = kept ? undefined : Lane.examples.get(this.shapes[number]);
    const start = this.startOf(number);
    const length = kept?.length ?? this.startOf(number + 1) - start;
    const step = { setup: 0, ...kept, number, start, length, end: start + length, example };
    const scale = example ? length / Math.max(1, example.length) : 1;
    const fields = (kept ?? example)?.fields ?? [];
    step.calls = Array.from({ length: fields.length / SPAN.length }, (_, index) => {
      const span = named(SPAN, fields.slice(index * SPAN.length, (index + 1) * SPAN.length));
      const from = start + span.offset * scale;
      return { ...span, ...this.kinds[span.kind], step, start: from, end: from + span.length * scale };
    });
    return step;
  }

  /** The steps in an interval that last at least `shortest`, or in which something failed. */
  stepsIn({ start, end }, shortest) {
    const [first, last] = [this.stepAt(start), this.stepAt(end)];
    const areAllShown = this.usualStep >= shortest && last - first < 2 * (end - start) / shortest + 2;
    const isLong = (number) => this.kept.get(number).length >= shortest || number === this.lastStep;
    const numbers = areAllShown
      ? Array.from({ length: last - first + 1 }, (_, index) => first + index)
      : this.keptNumbers.filter((number) => first <= number && number <= last && isLong(number));
    return numbers.map((number) => this.step(number)).filter(Boolean);
  }
}
