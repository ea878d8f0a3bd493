// @ts-check

/** @typedef {Record<string, number | boolean | null>} Sample */
/** @typedef {{ history: Sample[], length: number, switches: Record<string, boolean>, totals: Record<string, number | string> }} State */

const NOTE = "The last 30 seconds. Shaded: the guard is off. A crowd is 2,000 requests a second for 5 s, then 100 for two minutes; visitors give up after 2 s.";
const AXIS = 44;

/** @param {string} id @returns {HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {SVGElement} chart @param {string} name @param {Record<string, string | number>} attributes @returns {SVGElement} */
function add(chart, name, attributes) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) shape.setAttribute(key, String(value));
  return chart.appendChild(shape);
}

/** The next round number from `value` up. @param {number} value @returns {number} */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 2.5, 5].find((step) => step * unit >= value) ?? 10);
}

/** @param {SVGSVGElement} chart @param {State} state @returns {void} */
function draw(chart, { history, length }) {
  const series = (chart.dataset.series ?? "").split(" ");
  const values = history.flatMap((sample) => series.map((name) => Number(sample[name])));
  const top = Number(chart.dataset.top ?? roundUp(Math.max(1, ...values)));
  const { width, height } = chart.getBoundingClientRect();
  const step = (width - AXIS) / (length - 1);
  /** @param {number} index @returns {number} */
  const x = (index) => width - (history.length - 1 - index) * step;
  /** @param {number} value @returns {number} */
  const y = (value) => 6 + (height - 12) * (1 - value / top);

  chart.replaceChildren();
  history.forEach((sample, index) => {
    const left = Math.max(AXIS, x(index) - step);
    if (!sample.guarded) add(chart, "rect", { x: left, width: x(index) - left, y: y(top), height: y(0) - y(top), fill: "#fdeee3", "shape-rendering": "crispEdges" });
  });
  for (const value of [0, top / 2, top]) {
    add(chart, "line", { x1: AXIS, x2: width, y1: y(value), y2: y(value), stroke: "var(--line)" });
    add(chart, "text", { x: AXIS - 6, y: y(value) + 4, "text-anchor": "end" }).textContent = value.toLocaleString("en");
  }
  series.forEach((name, order) => {
    const points = history.map((sample, index) =>
      sample[name] === null ? "" : `${(history[index - 1]?.[name] ?? null) === null ? "M" : "L"}${x(index)},${y(Number(sample[name]))}`);
    // The first is wider, so that it shows where the two coincide.
    add(chart, "path", { d: points.join(""), fill: "none", stroke: `var(--${order ? "second" : "first"})`, "stroke-width": order ? 2 : 3.5, "stroke-linejoin": "round" });
  });
}

/** @returns {Promise<void>} */
async function refresh() {
  try {
    /** @type {State} */
    const state = await (await fetch("/dashboard/state")).json();
    for (const [id, total] of Object.entries(state.totals)) byId(id).textContent = total.toLocaleString("en");
    for (const [id, isOn] of Object.entries(state.switches)) byId(id).ariaPressed = String(isOn);
    for (const chart of document.querySelectorAll("svg")) draw(chart, state);
    byId("note").textContent = NOTE;
  } catch {
    byId("note").textContent = "The shop is not answering.";
  }
}

for (const button of document.querySelectorAll("button")) {
  button.onclick = () => fetch(`/dashboard/${button.id}`, { method: "POST" }).finally(refresh);
}
setInterval(refresh, 500);
refresh();
