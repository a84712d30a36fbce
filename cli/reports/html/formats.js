// What all views use: numbers, ticks, colors, and elements whose text is never parsed as markup.

const BINARY_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const count = (value) => value.toLocaleString("en-US");
const stepsFrom = (first, last) =>
  first === last ? `step ${count(first)}` : `steps ${count(first)}–${count(last)}`;

function number(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e6)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return String(Number(value.toPrecision(digits)));
}

const byteUnit = (value) => clamp(Math.floor(Math.log2(Math.abs(value)) / 10), 0, 4);
const bytes = (value) =>
  `${number(value / 1024 ** byteUnit(value))} ${BINARY_UNITS[byteUnit(value)]}`;

function seconds(value) {
  if (value === 0) return "0";
  if (value < 1e-3) return `${number(value * 1e6, 3)} µs`;
  if (value < 1) return `${number(value * 1e3, 3)} ms`;
  if (value < 120) return `${number(value, 3)} s`;
  return value < 7200 ? `${number(value / 60, 3)} min` : `${number(value / 3600, 3)} h`;
}

/** The least of 1, 2 or 5 times a power of ten that is at least `rough`. */
function roundUp(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
}

function multiples(interval, low, high) {
  const first = Math.ceil(low / interval);
  const length = clamp(Math.floor(high / interval) - first + 1, 0, 100);
  return Array.from({ length }, (_, index) => (first + index) * interval);
}

/** A row of the page's data as an object. */
const named = (fields, row) => Object.fromEntries(fields.map((field, at) => [field, row[at]]));

const least = (items, cost) =>
  items.reduce((best, item) => (cost(item) < cost(best) ? item : best), items[0]);

/** The first index at which a condition holds that stays true from there on, or the length. */
function firstWhere(items, holds) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (holds(items[middle], middle)) high = middle;
    else if (middle + 1 > low) low = middle + 1;
    else break; // only forged step numbers are too large to count on from
  }
  return low;
}

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function handleKey(event, actions) {
  if (!(event.key in actions) || event.ctrlKey || event.metaKey || event.altKey) return;
  actions[event.key](event);
  event.preventDefault();
}

/** A canvas cannot read the style sheet, so each color is read from an element when first used. */
function themeColors() {
  const resolve = (known, name) => {
    const { style } = document.head;
    if (!(name in known)) {
      style.color = `var(--${name})`;
      known[name] = getComputedStyle(document.head).color;
    }
    return known[name];
  };
  return new Proxy({}, { get: resolve });
}

/** Clear a canvas, and give it a size in the page's pixels. */
function freshPen(canvas, width, height) {
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  [canvas.style.width, canvas.style.height] = [`${width}px`, `${height}px`];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { textBaseline: "middle", font: `11px ${getComputedStyle(canvas).fontFamily}` });
}
