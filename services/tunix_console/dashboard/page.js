// What the parts of the page share. Text enters the page only through `element`, and so only as text.

export const CAUSES = [
  "environment", "reward", "scoring", "sampler_queue", "generation", "weights", "staleness",
  "compile", "checkpoint", "other",
];

const CAUSE_NAMES = {
  environment: "environments", reward: "rewards", sampler_queue: "sampler's queue", weights: "new weights",
  staleness: "staleness limit", compile: "compiling", checkpoint: "checkpoints", other: "other work",
};
export const causeName = (cause) => CAUSE_NAMES[cause] ?? cause;

/** This run's place among those that are compared, or null. */
export const RUN = new URLSearchParams(location.search).get("run");

export const byId = (id) => document.getElementById(id);
export const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function table(columns, rows) {
  if (!rows.length) return element("p", "quiet", "None.");
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const body = element("tbody", "", ...rows.map((cells) => row("td", cells)));
  return element("table", "", element("thead", "", row("th", columns)), body);
}

/** Makes each row of a table call `choose` with its place, on a click or on Enter. */
export function selectable(list, choose) {
  list.querySelectorAll("tbody tr").forEach((row, place) => {
    Object.assign(row, { tabIndex: 0, onclick: () => choose(place) });
    row.onkeydown = (event) => { if (event.key === "Enter") choose(place); };
  });
  return list;
}

export function labelled(colorName, text) {
  const swatch = element("span", "swatch");
  swatch.style.background = `var(--${colorName})`;
  return element("span", "", swatch, text);
}

/** A bar that is divided among [name, amount] pairs. */
export function shares(parts, named = true) {
  const total = parts.reduce((sum, [, amount]) => sum + amount, 0);
  return element("div", "shares", ...parts.filter(([, amount]) => amount > 0).map(([name, amount]) => {
    const share = amount / total;
    const label = share > 0.22 ? `${causeName(name)} ${percent(share)}` : share > 0.07 ? percent(share) : "";
    const part = element("span", name, named ? label : "");
    Object.assign(part.style, { flex: `${share * 1000} 0 0`, background: `var(--${name})` });
    part.title = `${causeName(name)}: ${percent(share)}, ${seconds(amount)}`;
    return part;
  }));
}

export function number(value) {
  if (value == null) return "–";
  if (Math.abs(value) >= 1e7) return value.toExponential(1);
  if (Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  if (value && Math.abs(value) < 0.001) return value.toExponential(1);
  return String(Number(value.toPrecision(3)));
}
export const percent = (value) => (value == null ? "–" : `${Math.round(value * 100)}%`);
export const seconds = (value) =>
  value == null ? "–" : value && value < 1 ? `${number(value * 1000)} ms` : `${number(value)} s`;

const asked = new Map();

/** Resolves to null if the view has been asked for again meanwhile, or cannot be read. */
export async function read(view, parameters = {}, complain = showProblem) {
  const given = Object.entries({ run: RUN, ...parameters }).filter(([, value]) => value != null && value !== "");
  const request = fetch(`api/${view}?${new URLSearchParams(given)}`);
  asked.set(view, request);
  try {
    const response = await request;
    if (!response.ok) throw new Error(await response.text());
    const answer = await response.json();
    return asked.get(view) === request ? answer : null;
  } catch (error) {
    complain(error instanceof TypeError ? "tunixctl dashboard does not answer." : error.message);
    return null;
  }
}

/** It changes whenever a run has more to draw. */
export const progressOf = (status) =>
  JSON.stringify([status.published, status.state, status.last_evaluation?.step]);

export async function keepCurrent(refresh) {
  for (let first = true; ; first = false) {
    if (first || !document.hidden) await refresh().catch(reportError);
    await new Promise((resolve) => setTimeout(resolve, 2000));
  }
}

export function showProblem(text) {
  byId("problem").textContent = text ?? "";
  byId("problem").hidden = !text;
}

export function showTip(event, text) {
  const tip = byId("tip");
  tip.hidden = !text;
  tip.textContent = text ?? "";
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}

/** Clears the canvas for drawing in CSS pixels, and returns its context and width. */
export function surface(canvas, height) {
  const width = canvas.clientWidth;
  canvas.style.height = `${height}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px Inter, system-ui, sans-serif";
  context.textBaseline = "middle";
  return [context, width];
}

/** About `count` round numbers from `low` to `high`. */
export function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}
