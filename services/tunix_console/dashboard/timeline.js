// One lane for each episode, above the trainer's and the samplers', on the broker's clock.

import { showEpisode } from "./episodes.js";
import { CAUSES, byId, causeName, color, labelled, read, seconds, showTip, surface, ticks } from "./page.js";

const LEFT = 76;
const AXIS = 18;
const LANE = 24;
const EPISODES_HEIGHT = 260;
// These run beside a service's own work, and are drawn as a strip beneath it.
const BACKGROUND = {
  weights_gather: "weights", weights_send: "weights", weights_download: "weights",
  weights_load: "weights", checkpoint: "checkpoint", checkpoint_write: "other",
  compile: "compile",
};

const canvas = byId("timeline");
let data;
let boxes = [];
let published = 0;
let last = null; // Null follows the run.

export async function showTimeline(latest = published) {
  published = latest;
  // Step 1 includes the start of the services, which would dwarf the others, so it is shown alone.
  const count = Math.max(Math.min(byId("width").value, (last ?? published) - 1), 1);
  data = (await read("timeline", { last, steps: count })) ?? data;
  if (!data) return;
  const some = data.episodes.length < data.episode_count ? `the ${data.episodes.length} longest of ` : "";
  const several = data.first < data.last ? `steps ${data.first} to` : "step";
  const steps = data.last ? `${several} ${data.last}` : "before step 1";
  byId("timeline-note").textContent = `${steps}, ${some}${data.episode_count} episode${data.episode_count === 1 ? "" : "s"}`;
  byId("earlier").disabled = data.first <= 1;
  byId("later").disabled = byId("latest").disabled = last === null;
  draw();
}

function draw() {
  if (!data) return;
  const lanes = Map.groupBy(
    data.spans.filter((span) => ["trainer", "sampler"].includes(span.service))
      .toSorted((a, b) => b.service.localeCompare(a.service) || a.replica.localeCompare(b.replica)),
    (span) => `${span.service} ${span.replica}`,
  );
  const row = Math.min(12, EPISODES_HEIGHT / Math.max(data.episodes.length, 1));
  const top = AXIS + row * data.episodes.length + 10;
  const height = top + LANE * lanes.size + AXIS;
  const [context, width] = surface(canvas, height);
  const length = Math.max(data.end - data.start, 1e-3);
  const x = (time) => LEFT + Math.min(Math.max((time - data.start) / length, 0), 1) * (width - LEFT - 1);
  const colors = Object.fromEntries([...CAUSES, "busy"].map((name) => [name, color(name)]));

  boxes = [];
  const box = (start, end, y, tall, name, tip, id) => {
    if (end <= data.start || start >= data.end) return;
    const shape = { x: x(start), y, wide: Math.max(x(end) - x(start), 0.5), tall };
    context.fillStyle = colors[name];
    context.fillRect(shape.x, y, shape.wide, tall);
    boxes.push({ ...shape, id, tip: `${tip}\n${seconds(end - start)}` });
  };
  const write = (text, at, y, align) => {
    Object.assign(context, { fillStyle: color("quiet"), textAlign: align });
    context.fillText(text, at, y);
  };

  if (data.episodes.length) write("episodes", 0, (AXIS + top) / 2, "left");
  data.episodes.forEach((episode, index) => {
    const who = `${episode.environment}, group ${episode.group}, episode ${episode.index}`;
    const [y, tall] = [AXIS + index * row, row > 3 ? row - 1 : row];
    box(episode.started, episode.ended, y, tall, "other", who, episode.id);
    for (const [start, end, cause, detail] of episode.stretches) {
      box(start, end, y, tall, cause, `${who}\n${cause} ${detail}`, episode.id);
    }
  });
  [...lanes].forEach(([name, spans], index) => {
    const y = top + index * LANE;
    write(spans[0].service, 0, y + 8, "left");
    for (const span of spans) {
      const tip = `${name}\n${span.name} ${span.detail}`;
      if (span.name in BACKGROUND) box(span.start, span.end, y + 17, 3, BACKGROUND[span.name], tip);
      else if (span.name.startsWith("idle")) box(span.start, span.end, y + 5, 6, span.name.slice(6), tip);
      else box(span.start, span.end, y, 16, "busy", tip);
    }
  });

  let labelledUpTo = 0;
  for (const [step, time] of Object.entries(data.published)) {
    context.fillStyle = color("quiet");
    context.fillRect(x(time), 4, 1, height - AXIS - 4);
    if (x(time) - labelledUpTo > 60) write(`step ${step}`, (labelledUpTo = x(time)) - 4, 8, "right");
  }
  for (const tick of ticks(0, length * 0.98, 10)) {
    write(seconds(tick), x(data.start + tick), height - 7, "center");
  }
}

const boxAt = ({ offsetX, offsetY }) => boxes.findLast((box) =>
  box.x - 1 <= offsetX && offsetX <= box.x + box.wide + 1 && box.y <= offsetY && offsetY <= box.y + box.tall + 1);

function move(direction) {
  last = Math.max((last ?? published) + direction * byId("width").value, 1);
  if (last >= published) last = null;
  showTimeline();
}

canvas.onmousemove = (event) => {
  showTip(event, boxAt(event)?.tip);
  canvas.style.cursor = boxAt(event)?.id ? "pointer" : "";
};
canvas.onmouseleave = (event) => showTip(event, null);
canvas.onclick = (event) => {
  if (!boxAt(event)?.id) return;
  showEpisode(boxAt(event).id);
  byId("browser").scrollIntoView({ behavior: "smooth" });
};
byId("earlier").onclick = () => move(-1);
byId("later").onclick = () => move(1);
byId("latest").onclick = () => move(Infinity);
byId("width").onchange = () => showTimeline();
byId("legend").append(...["busy", ...CAUSES].map((name) => labelled(name, causeName(name))), "A thin bar is idle time.");
addEventListener("resize", draw);
