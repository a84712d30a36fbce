// Ties the findings, the timeline and the charts together.

const data = JSON.parse(document.getElementById("data").textContent);
const articles = [...document.querySelectorAll("article")];
const links = [...document.querySelectorAll("nav a")];
let selected = -1;

for (const element of document.querySelectorAll(".scripted")) element.hidden = false;
const timelineCard = document.getElementById("timeline");
timelineCard.hidden = !data.timeline.lanes.length;
const timeline = timelineCard.hidden ? null : new Timeline(data.timeline);
const charts = makeCharts();

function makeCharts() {
  const parent = document.getElementById("charts");
  parent.classList.toggle("of-many", data.charts.length > 4);
  const lines = data.charts.flatMap((chart) => chart.lines);
  const lastStep = Math.max(
    ...lines.map((line) => named(POINT, line.points.at(-1)).last),
    ...data.findings.map((finding) => finding.step),
  );
  const onFinding = (index) => {
    select(index);
    articles[index].scrollIntoView({ block: "nearest" });
  };
  const onStep = (step) => {
    timeline.showLocation({ rank: timeline.lane.rank, step });
    timelineCard.scrollIntoView({ block: "nearest" });
  };
  const context = { findings: data.findings, lastStep, onFinding, onStep };
  return data.charts.map((chart) => new Chart(parent, chart, context));
}

function select(index) {
  selected = index;
  articles.forEach((article, at) => (article.hidden = at !== index));
  links.forEach((link, at) => (link.ariaCurrent = at === index ? "true" : null));
  timeline?.showFinding(data.findings[index]);
  charts.forEach((chart) => chart.select(index));
}

/** Put the selected finding in the URL, so that it can be linked to. */
function choose(index) {
  select(index);
  history.replaceState(null, "", `#${articles[index].id}`);
}

function selectFromAddress() {
  const index = articles.findIndex((article) => `#${article.id}` === location.hash);
  if (articles.length) select(Math.max(0, index));
}

links.forEach((link, index) =>
  link.addEventListener("click", (event) => {
    event.preventDefault();
    choose(index);
  }),
);

for (const article of articles) {
  article.querySelectorAll(".evidence button").forEach((button, index) =>
    button.addEventListener("click", () => {
      timeline?.showEvidence(index);
      timelineCard.scrollIntoView({ block: "nearest" });
    }),
  );
}

addEventListener("keydown", (event) => {
  const direction = { j: 1, k: -1 }[event.key];
  if (!direction || !articles.length || event.ctrlKey || event.metaKey || event.altKey) return;
  choose(clamp(selected + direction, 0, articles.length - 1));
  links[selected]?.scrollIntoView({ block: "nearest" });
});

// The theme is the system's until the button is pressed.
const themeButton = document.getElementById("theme");
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const { dataset } = document.documentElement;
const isDark = () => (dataset.theme ? dataset.theme === "dark" : systemIsDark.matches);

function applyTheme() {
  themeButton.textContent = isDark() ? "Light theme" : "Dark theme";
  timeline?.takeColors();
  timeline?.draw();
}

themeButton.addEventListener("click", () => {
  dataset.theme = isDark() ? "light" : "dark";
  applyTheme();
});
systemIsDark.addEventListener("change", applyTheme);
addEventListener("hashchange", selectFromAddress);
applyTheme();
selectFromAddress();
