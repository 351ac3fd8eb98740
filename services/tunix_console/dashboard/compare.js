// The page for several runs: a table of results and settings, and charts with a line for each run.

import { seriesColor, showCharts } from "./chart.js";
import { learningCharts, speedCharts } from "./curves.js";
import { byId, element, keepCurrent, labelled, progressOf, read, showProblem, table } from "./page.js";

/** For each run: its `name`, its `curves`, the `progress` at which they were read, and `hidden`. */
const runs = [];
let tabled;

async function refresh() {
  const report = await read("runs");
  if (!report) return;
  showProblem(report.runs.filter((run) => run.reason).map((run) => `${run.run}: ${run.reason}`).join("\n"));
  let changed = false;
  for (const [place, status] of report.runs.entries()) {
    const run = (runs[place] ??= { name: status.run, algorithm: status.algorithm, place });
    if (run.progress === progressOf(status)) continue;
    run.progress = progressOf(status);
    run.curves = (await read("curves", { run: place })) ?? run.curves;
    changed = true;
  }
  showTable(report);
  if (changed) drawAll();
  document.body.dataset.runs = runs.length;
}

function showTable({ results, settings }) {
  // Building it again would lose the user's selection and focus.
  if (tabled === (tabled = JSON.stringify([results, settings]))) return;
  document.title = byId("run").textContent = `${runs.length} runs`;
  const heading = element("b", "", settings.length ? "Settings that differ" : "Their settings are the same.");
  const rows = [...results, [heading, ...runs.map(() => "")], ...settings];
  byId("runs").replaceChildren(table(["", ...runs.map(header)], rows));
}

function header(run) {
  const link = Object.assign(element("a", "", run.name), { href: `?run=${run.place}` });
  const box = Object.assign(element("input"), { type: "checkbox", checked: !run.hidden, ariaLabel: `Draw ${run.name}` });
  box.onchange = () => {
    run.hidden = !box.checked;
    drawAll();
  };
  return element("span", "", box, labelled(seriesColor(run.place), link));
}

/** Merges the runs' charts that have the same title. */
function overlaid(chartsOf, byTime) {
  const merged = new Map();
  for (const { name, algorithm, place, curves } of runs.filter((run) => run.curves && !run.hidden)) {
    for (const chart of chartsOf(curves, algorithm).filter((chart) => !chart.stacked)) {
      for (const line of chart.eachLine ? chart.lines : chart.lines.slice(0, 1)) {
        const title = line.name && line.name !== "all" ? `${chart.title}: ${line.name}` : chart.title;
        if (!merged.has(title)) merged.set(title, { ...chart, title, lines: [] });
        const points = line.points.map((p) => (byTime ? { ...p, x: (p.time - curves.began) / 60 } : p));
        merged.get(title).lines.push({ name, color: seriesColor(place), points: points.filter((p) => p.x >= 0) });
      }
    }
  }
  return [...merged.values()];
}

function drawAll() {
  const unit = byId("axis").value;
  const learning = overlaid(learningCharts, unit !== "step");
  showCharts(byId("scores"), learning.filter((chart) => chart.large), unit);
  showCharts(byId("learning-curves"), learning.filter((chart) => !chart.large), unit);
  showCharts(byId("curves"), overlaid(speedCharts, unit !== "step"), unit);
}

byId("axis").onchange = drawAll;
keepCurrent(refresh);
