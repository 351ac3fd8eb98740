// The advice, the headline figures, the idle breakdown and the tables.

import { CAUSES, byId, causeName, element, labelled, number, percent, seconds, shares, table } from "./page.js";

export function showStatus(status) {
  document.title = `${status.run}: step ${status.published}`;
  byId("run").textContent = status.run;
  byId("state").textContent = byId("state").className = status.state;
  const model = (status.model ?? "").split("/").at(-1);
  byId("progress").textContent =
    `step ${status.published}${status.steps ? ` of ${status.steps}` : ""} · ${model}`;
  const pieces = status.advice.split("`");
  byId("advice").replaceChildren(...pieces.map((text, i) => (i % 2 ? element("code", "", text) : text)));
  showTiles(status);
  showIdle(status.recent);
  showWaits(status);
  showEnvironments(status.last_step?.environments ?? {}, status.mix);
  showReplicas(status);
}

function heldOut({ last_evaluation: last, first_evaluation: first, best_evaluation: best, steps }) {
  if (!last) return ["Held-out reward", "–", "No evaluation has ended. It needs eval_tasks."];
  if (steps === 0) return ["Held-out reward", number(last.reward), ""];
  const when = ({ step }) => (step ? `after step ${step}` : "before training");
  const notes = [];
  if (first && first.step !== last.step) notes.push(`${number(first.reward)} ${when(first)}`);
  if (best && best.reward !== last.reward) notes.push(`best ${number(best.reward)} ${when(best)}`);
  return [`Held-out reward ${when(last)}`, number(last.reward), notes.join(" · ")];
}

function showTiles(status) {
  const recent = status.recent ?? status.last_step ?? {};
  const steps = recent.last_step - recent.first_step + 1;
  const tiles = [
    heldOut(status),
    status.algorithm === "sft"
      ? ["Training loss", number(status.last_step?.loss), "in the last step"]
      : ["Training reward", number(recent.reward), steps > 1 ? `mean of the last ${steps} steps` : ""],
    ["Step time", seconds(steps ? recent.seconds / steps : null),
      steps ? `an episode takes ${seconds(recent.episode_seconds)}` : ""],
    ["Trainer busy", percent(recent.trainer_busy),
      status.last_step?.mfu ? `MFU ${percent(status.last_step.mfu)}` : ""],
    ["Samplers busy", percent(recent.sampler_busy),
      recent.sampled_tokens_per_second ? `${number(recent.sampled_tokens_per_second)} tokens a second` : ""],
  ];
  byId("tiles").replaceChildren(...tiles.map(([name, value, note]) =>
    element("div", "card", element("span", "quiet", name), element("b", "", value), element("span", "about", note))));
}

function showIdle(recent) {
  if (!recent) return byId("idle").replaceChildren(element("p", "quiet", "No step has been measured."));
  byId("idle-note").textContent = `steps ${recent.first_step} to ${recent.last_step}`;
  const lanes = [["trainer", "", { ...recent, busy: recent.trainer_busy }]];
  for (const [name, lane] of Object.entries(recent.samplers)) lanes.push(["sampler", name, lane]);
  byId("idle").replaceChildren(...lanes.map(([service, name, lane]) => {
    const parts = [["busy", lane.busy * lane.seconds], ...CAUSES.map((c) => [c, lane.idle[c]])];
    const duty = lane.duty_cycle == null ? [] : [element("div", "quiet", `duty ${percent(lane.duty_cycle)}`)];
    const row = element("div", "lane", element("span", "", service, ...duty), shares(parts));
    row.title = name;
    return row;
  }));
}

function showWaits(status) {
  const what = ({ cause, detail }) => labelled(cause, causeName(cause) + (detail ? `: ${detail}` : ""));
  const awaited = status.waiting_for.toSorted((a, b) => b.seconds - a.seconds).slice(0, 4);
  const waits = (status.recent?.waited_for ?? []).slice(0, 3);
  byId("waits-title").textContent = awaited.length
    ? `Step ${status.open_step} has ${status.joined} of ${status.groups_per_step} groups, and waits for`
    : "The trainer waited longest for";
  byId("waits").replaceChildren(awaited.length
    ? table(["Episode", "Age", "Now in", "For"], awaited.map((e) => [
      `${e.environment}, group ${e.group}${e.index === null ? "" : `, episode ${e.index}`}`,
      seconds(e.seconds), what(e), seconds(e.cause_seconds),
    ]))
    : table(["What", "Environment", "Time"], waits.map((wait) => [
      what(wait), wait.environment ?? "–", seconds(wait.seconds),
    ])));
}

function showEnvironments(environments, mix) {
  const columns = [
    "Name", "Share of groups / asked for", "Reward", "How episodes ended", "Groups failed, filtered",
    "Seconds p50, p95, p99", "Turns", "Tokens", "Seconds", "Staleness", "Entropy", "Logprob gap",
  ];
  const rows = Object.entries(environments).map(([name, e]) => {
    const pair = (key) => `${number(e.trained[key])} / ${number(e.generated[key])}`;
    return [
      name,
      `${percent(mix[name]?.share)} / ${percent(mix[name]?.weight)}`,
      `${number(e.reward)} ± ${number(e.reward_std)}`,
      Object.entries(e.statuses).map(([status, count]) => `${count} ${status}`).join(", ") || "–",
      `${e.failed_groups}, ${e.filtered_groups}`,
      Object.values(e.latency).map(number).join(", "),
      pair("turns"), pair("tokens"), pair("seconds"), number(e.staleness_mean),
      number(e.entropy), number(e.logprob_gap),
    ];
  });
  byId("environments").replaceChildren(table(columns, rows));
}

function showReplicas(status) {
  const columns = ["Service", "Address", "CPU", "Version", "Open work", "Clock offset", "Last heard"];
  byId("replicas").replaceChildren(table(columns, status.replicas.map((r) => [
    `${r.service} ${r.environment ?? ""}`, r.address, percent(r.cpu), number(r.gauges.version),
    number(r.gauges.open_requests ?? r.gauges.open_episodes ?? r.gauges.running_groups),
    seconds(Math.abs(r.clock_offset)), new Date(r.seen * 1000).toLocaleTimeString(),
  ])));
}
