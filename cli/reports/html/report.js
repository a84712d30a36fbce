// Ties the findings, the timeline and the charts together, and keeps their state in the address.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const articles = [...document.querySelectorAll("article")];
const links = [...document.querySelectorAll("nav a")];
const axis = new StepAxis(data.lastStep);
const views = []; // all that must be drawn again in another theme
let timeline = null;
let selected = -1;
let cameFrom = null; // where Escape takes the focus back to

function select(index) {
  selected = index;
  articles.forEach((article, at) => (article.hidden = at !== index));
  links.forEach((link, at) => (link.ariaCurrent = at === index ? "true" : null));
  timeline?.showFinding(data.findings[index]);
}

function moveFocus(target) {
  const { activeElement } = document;
  if (activeElement !== target && activeElement !== document.body) cameFrom = activeElement;
  target.focus({ preventScroll: true });
  (target.closest(".card") ?? target).scrollIntoView({ block: "nearest" });
}

function openFinding(index) {
  select(index);
  moveFocus(articles[index]);
  if (links.length) cameFrom = links[index];
  writeAddress();
}

// The address is as in #finding-2&step=5000&rank=3&steps=4000-6000, and each part is optional.

function writeAddress() {
  const at = data.findings[selected]?.at;
  const isElsewhere = at?.step !== axis.step || timeline?.lanes[at.lane] !== timeline?.lane;
  const hasStep = axis.step !== null && isElsewhere;
  const parts = [
    selected >= 0 && articles[selected].id,
    hasStep && `step=${axis.step}`,
    hasStep && timeline.lanes.length > 1 && `rank=${timeline.lane.rank}`,
    !axis.isWhole && `steps=${axis.first}-${axis.last}`,
  ];
  history.replaceState(null, "", `#${parts.filter(Boolean).join("&")}`);
}

function readAddress() {
  const parts = new URLSearchParams(location.hash.slice(1));
  if (articles.length) select(Math.max(0, articles.findIndex((article) => parts.has(article.id))));
  if (!timeline) return;
  const view = /^(\d+)-(\d+)$/.exec(parts.get("steps"))?.slice(1).map(Number);
  const [first, last] = view?.sort((a, b) => a - b) ?? [0, axis.end];
  const hasStep = /^\d+$/.test(parts.get("step"));
  if (hasStep) {
    const step = Math.min(Number(parts.get("step")), axis.end);
    const rank = Number(parts.get("rank") ?? timeline.lane.rank);
    timeline.showStep(step, timeline.laneWith(step, rank));
    byId("timeline").scrollIntoView({ block: "nearest" });
  }
  if (view && (!hasStep || axis.step < first || axis.step > last)) axis.zoomTo(first, last);
  else axis.setView(first, last);
}

function goToTypedStep() {
  const text = byId("step").value.replace(/[\s,_]/g, "");
  const isValid = /^\d+$/.test(text) && Number(text) <= axis.end;
  byId("step-problem").textContent = isValid ? "" : `Give a step from 0 to ${count(axis.end)}.`;
  if (isValid) axis.go(Number(text));
}

async function showRun() {
  const lanes = await readLanes(data.timeline);
  timeline = new Timeline(lanes, axis);
  timeline.enter(lanes[data.timeline.main]);
  const context = { axis, findings: data.findings, onFinding: openFinding };
  const charts = data.charts.map((chart) => new ValueChart(byId("charts"), chart, context));
  if (timeline.lane.ranges.length) charts.push(new PhaseChart(byId("charts"), timeline.lane, context));
  views.push(timeline, ...charts.filter((chart) => chart.chart));
  if (byId("map")) views.push(new RankMap(byId("map"), data.map, lanes, axis));

  axis.on("go", ({ step, lane }) => {
    timeline.showStep(step, lane);
    moveFocus(byId("lanes"));
  });
  axis.on("view", () => {
    const shown = stepsFrom(axis.first, axis.last);
    byId("view").textContent = axis.isWhole ? `${shown} · drag across a chart to zoom` : shown;
  });
  axis.on("step", () => (byId("step").value = axis.step));
  byId("go").addEventListener("click", goToTypedStep);
  byId("step").addEventListener("keydown", (event) => handleKey(event, { Enter: goToTypedStep }));
  byId("steps-in").addEventListener("click", () => axis.zoomBy(2));
  byId("steps-out").addEventListener("click", () => axis.zoomBy(1 / 2));
  byId("reset").addEventListener("click", () => axis.zoomTo(0, axis.end));
}

function listenToFindings() {
  links.forEach((link, index) =>
    link.addEventListener("click", (event) => {
      event.preventDefault();
      openFinding(index);
    }),
  );
  articles.forEach((article, index) =>
    article.querySelectorAll(".evidence button").forEach((button, at) =>
      button.addEventListener("click", () => {
        if (!timeline) return;
        timeline.showMoment(data.findings[index].evidence[at]);
        moveFocus(byId("lanes"));
        cameFrom = button;
      }),
    ),
  );
  const next = (direction) => () =>
    articles.length && openFinding(clamp(selected + direction, 0, articles.length - 1));
  const back = () => cameFrom?.checkVisibility() && moveFocus(cameFrom);
  const toStep = () => timeline && (moveFocus(byId("step")), byId("step").select());
  addEventListener("keydown", (event) => {
    const letters = event.target.matches("input") ? {} : { j: next(1), k: next(-1), g: toStep };
    handleKey(event, { ...letters, Escape: back });
  });
  document.querySelector('a[href="#checks"]').addEventListener("click", (event) => {
    event.preventDefault();
    if (byId("checks")) moveFocus(byId("checks"));
  });
}

function listenToFilter() {
  byId("filter")?.addEventListener("input", ({ target }) => {
    for (const row of document.querySelectorAll("#parameters tbody tr"))
      row.hidden = !row.textContent.toLowerCase().includes(target.value.trim().toLowerCase());
  });
}

/** The theme is the system's until the button is pressed. A browser may refuse to store it. */
function listenToTheme() {
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const { dataset } = document.documentElement;
  const isDark = () => (dataset.theme ? dataset.theme === "dark" : systemIsDark.matches);
  const stored = (action) => {
    try {
      return action(localStorage);
    } catch {
      return null;
    }
  };
  const apply = () => {
    byId("theme").textContent = isDark() ? "Light theme" : "Dark theme";
    if (timeline) timeline.colors = themeColors();
    views.forEach((view) => view.draw());
  };
  byId("theme").addEventListener("click", () => {
    dataset.theme = isDark() ? "light" : "dark";
    stored((storage) => storage.setItem("tracerec-theme", dataset.theme));
    apply();
  });
  systemIsDark.addEventListener("change", apply);
  dataset.theme = stored((storage) => storage.getItem("tracerec-theme")) ?? "";
  apply();
}

async function main() {
  for (const element of document.querySelectorAll(".scripted")) element.hidden = false;
  listenToTheme();
  listenToFindings();
  listenToFilter();
  if (byId("run")) await showRun();
  readAddress();
  addEventListener("hashchange", readAddress);
  // Browsers limit how often the address may change, and a held key would exceed that.
  let timer;
  for (const type of ["step", "zoom"])
    axis.on(type, () => (timer ??= setTimeout(() => ((timer = null), writeAddress()), 150)));
  document.body.ariaBusy = "false";
}

main();
