// Keeps a run's page current. Only the status is read each time, and the rest when a step has ended.

import { showCharts } from "./chart.js";
import { learningCharts, speedCharts } from "./curves.js";
import { listEpisodes, listFailingTasks, offerEnvironments, setAlgorithm } from "./episodes.js";
import { RUN, byId, keepCurrent, progressOf, read, showProblem } from "./page.js";
import { showStatus } from "./status.js";
import { showTimeline } from "./timeline.js";

// Finding the failing tasks goes through many episodes, so it is not done after every step.
const TASKS_MILLISECONDS = 30_000;

let shown;
let unchanged = 0;
let tasks = { time: -Infinity };

async function showCurves(algorithm) {
  const curves = await read("curves");
  if (!curves) return;
  showCharts(byId("learning-curves"), learningCharts(curves, algorithm));
  showCharts(byId("curves"), speedCharts(curves));
}

async function refresh() {
  const status = await read("status");
  if (!status) return;
  showProblem(status.reason);
  showStatus(status);
  const progress = progressOf(status);
  unchanged = progress === shown ? unchanged + 1 : 0;
  shown = progress;
  if (!unchanged) {
    offerEnvironments(Object.keys(status.mix));
    setAlgorithm(status.algorithm);
    await Promise.all([
      showTimeline(status.published), showCurves(status.algorithm), listEpisodes({ ifOnFirstPage: true }),
    ]);
  }
  // The spans at the end of a step arrive a few seconds after it.
  if (unchanged === 2) await showTimeline();
  const isDue = status.state !== "running" || Date.now() - tasks.time > TASKS_MILLISECONDS;
  if (isDue && tasks.progress !== progress) {
    tasks = { time: Date.now(), progress };
    await listFailingTasks();
  }
  document.body.dataset.step = status.published;
}

byId("all-runs").hidden = RUN === null;
keepCurrent(refresh);
