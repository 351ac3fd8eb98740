// Draws charts. A chart has a `title`, an `about` and `lines`; a line has a `name` and `points`; and
// a point has `x`, `y`, and `starting` if its step was slowed by the run's start.
//
// A chart's options:
//   format    writes a value
//   fitted    the axis need not reach 0
//   timed     start-up does not set the axis
//   spiky     nor do rare spikes
//   smoothed  a long line is drawn faintly, under its moving mean
//   stacked   the lines are shares of a whole, in columns that are `stride` steps wide
//   whole     the values are counts
//   large     it takes half of a row

import { color, element, labelled, number, showTip, surface, ticks } from "./page.js";

const [LEFT, TOP, BOTTOM] = [52, 10, 18];
const COLORS = 10;
const LEAST_TO_SMOOTH = 40;
const shown = new Map();

export const seriesColor = (place) => `series-${place % COLORS}`;

/** Fills the container with those of the charts that have any point. */
export function showCharts(container, charts, unit = "step") {
  const drawn = charts.map((chart) => {
    const lines = chart.lines.filter((line) => line.points.length)
      .map((line, place) => ({ color: seriesColor(place), ...line }));
    return { format: number, ...chart, lines, unit, canvas: element("canvas") };
  }).filter((chart) => chart.lines.length);
  container.replaceChildren(...drawn.map(card));
  shown.set(container, drawn);
  drawn.forEach(draw);
}

function card(chart) {
  const { title, about, lines, canvas, stacked, large } = chart;
  canvas.role = "img";
  canvas.ariaLabel = title;
  canvas.style.height = `${heightOf(chart)}px`;
  const named = lines.filter((line) => line.name && (!stacked || line.points.some(({ y }) => y > 0.05)));
  const legend = element("div", "legend", ...named.map((line) => labelled(line.color, line.name)));
  const [low, high] = (chart.range = rangeOf(chart));
  if (!stacked && lines.some((line) => line.points.some(({ y }) => y > high))) {
    legend.append(element("span", "", "▲ above the axis"));
  }
  Object.assign(canvas.dataset, { low, high });
  const heading = [element("h3", "", title), element("div", "about", about ?? "")];
  return element("div", `card chart ${large ? "large" : ""}`, ...heading, canvas, legend);
}

const heightOf = (chart) => (chart.large ? 210 : 120);

function rangeOf({ lines, stacked, fitted, timed, spiky }) {
  if (stacked) return [0, 1];
  const values = lines.flatMap(({ points }) => {
    const settled = timed ? points.filter((point) => !point.starting) : points;
    const heights = (settled.length ? settled : points.slice(-1)).map(({ y }) => y);
    const positive = heights.filter((y) => y > 0).sort((a, b) => a - b);
    const usual = positive[Math.floor(0.9 * (positive.length - 1))];
    return spiky && positive.length >= 10 ? heights.filter((y) => y <= 4 * usual) : heights;
  });
  const [low, high] = [Math.min(...values), Math.max(...values)];
  if (fitted && high > low) {
    const margin = Math.max(0.04 * (high - low), 0.01 * Math.abs(high));
    return [low - margin, high + margin];
  }
  return [Math.min(0, low), 1.04 * Math.max(0, high) || (low ? 0 : 1)];
}

function movingMean(points) {
  const reach = Math.ceil(points.length / 40);
  return points.map(({ x }, place) => {
    const near = points.slice(Math.max(place - reach, 0), place + reach + 1);
    return { x, y: near.reduce((sum, { y }) => sum + y, 0) / near.length };
  });
}

function draw(chart) {
  const { canvas, lines, format, stacked, unit, range: [low, high] } = chart;
  const height = heightOf(chart);
  const [context, width] = surface(canvas, height);
  const places = lines.flatMap((line) => line.points.map((point) => point.x));
  const [first, last] = [Math.min(...places), Math.max(...places)];
  const column = stacked ? (width - LEFT) / ((last - first) / chart.stride + 1) : 0;
  const margin = stacked ? column / 2 : 12;
  const x = (place) =>
    LEFT + margin + (last > first ? (place - first) / (last - first) : 0.5) * (width - LEFT - 2 * margin);
  const y = (value) => TOP + ((high - Math.min(value, high)) / (high - low)) * (height - BOTTOM - TOP);

  for (const tick of ticks(low, high, chart.large ? 6 : 4, chart.whole ? 1 : 0)) {
    context.fillStyle = color("line");
    context.fillRect(LEFT, y(tick), width - LEFT, 1);
    Object.assign(context, { fillStyle: color("quiet"), textAlign: "right" });
    context.fillText(format(tick), LEFT - 6, y(tick));
  }
  Object.assign(context, { fillStyle: color("quiet"), textAlign: "center", lineJoin: "round" });
  const marks = last > first ? ticks(first, last, width / 60, unit === "step" ? 1 : 0) : [first];
  for (const tick of marks) {
    const furthest = width - context.measureText(number(tick)).width / 2;
    context.fillText(number(tick), Math.min(x(tick), furthest), height - 6);
  }
  context.textAlign = "right";
  context.fillText(unit, LEFT - 6, height - 6);

  const stroke = (points, lineWidth, globalAlpha) => {
    Object.assign(context, { lineWidth, globalAlpha });
    context.beginPath();
    for (const point of points) context.lineTo(x(point.x), y(point.y));
    context.stroke();
  };
  const piled = new Map();
  // The first line is the main one, so it is drawn last.
  for (const { points, color: name } of stacked ? lines : lines.toReversed()) {
    context.fillStyle = context.strokeStyle = color(name);
    if (stacked) {
      for (const point of points) {
        const base = piled.get(point.x) ?? 0;
        piled.set(point.x, base + point.y);
        const wide = column > 5 ? column - 1 : column + 0.5;
        context.fillRect(x(point.x) - column / 2, y(base + point.y), wide, y(0) - y(point.y));
      }
      continue;
    }
    const smooths = chart.smoothed && points.length >= LEAST_TO_SMOOTH;
    if (smooths) stroke(points, 1, 0.25);
    stroke(smooths ? movingMean(points) : points, chart.large ? 2 : 1.6, 1);
    context.textAlign = "center";
    for (const point of points) {
      if (point.y > high) context.fillText("▲", x(point.x), TOP - 4);
      else if (points.length < 16) context.fillRect(x(point.x) - 2, y(point.y) - 2, 4, 4);
    }
  }

  canvas.onmouseleave = (event) => showTip(event, null);
  canvas.onmousemove = (event) => {
    const distance = (point) => Math.abs(x(point.x) - event.offsetX);
    const rows = lines.map(({ name, points }) => {
      const near = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
      return `${name ?? chart.title}: ${format(near.y)} at step ${near.step}`;
    });
    showTip(event, rows.join("\n"));
  };
}

const redraw = () => [...shown.values()].flat().forEach(draw);
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
