// Which curves are drawn from a run's lines of metrics. `chart.js` explains the options.
// A comparison of runs takes each chart's first line, or with `eachLine` makes a chart of every line.

import { CAUSES, causeName, number, percent } from "./page.js";

const MOST_OTHER_CHARTS = 16;
// Any other number in a step's line, such as one from a user's own loss, gets a chart by its name.
const KNOWN = new Set(`step time episodes reward reward_std groups_with_spread cut_off_replies entropy
  segments_per_episode staleness_mean staleness_max depth micro_batches trained_tokens padding loss
  prefix_sharing grad_norm learning_rate logprob_gap clipped kl skipped_updates compiles trainer_busy
  seconds sampler_busy trainer_duty_cycle sampled_tokens_per_second trained_tokens_per_second mfu
  failed_groups filtered_groups teacher_kl left_out`.split(/\s+/));

const finePercent = (value) => `${number(value * 100)}%`;
const namesIn = (lines, pick) => [...new Set(lines.flatMap((line) => Object.keys(pick(line) ?? {})))];

/** The first groups wait for the services to start, and a restarted service compiles again. */
function isStarting(line, firstLine) {
  return line.step <= 1 + (firstLine.depth ?? 0) || line.idle?.compile > 0.2 * line.seconds;
}

function series(lines, name, pick) {
  const points = lines.map((line) => (
    { x: line.step, y: pick(line), step: line.step, time: line.time, starting: isStarting(line, lines[0]) }));
  return { name, points: points.filter(({ y }) => Number.isFinite(y)) };
}

function rewards(lines) {
  const names = namesIn(lines, (line) => line.environments);
  const parts = names.length > 1 ? names : [];
  return [
    series(lines, parts.length ? "all" : null, (line) => line.reward),
    ...parts.map((name) => series(lines, name, (line) => line.environments?.[name]?.reward)),
  ];
}

export function learningCharts({ steps, evaluations }, algorithm) {
  const hasRewards = algorithm !== "sft";
  const key = (name, label = null) => series(steps, label, (line) => line[name]);
  const trouble = (kind, label = null) => series(steps, label, (line) => line.troubles?.[kind]);
  const part = (name) => series(steps, name, ({ reward_parts: parts }) =>
    parts && (Object.hasOwn(parts, name) ? parts[name] : 0));
  const parts = namesIn(steps, (line) => line.reward_parts).slice(0, 10);
  const passes = namesIn(evaluations, (line) => line).filter((name) => name.startsWith("pass@"));
  const others = namesIn(steps, (line) => line).filter((name) => !KNOWN.has(name)).map((name) => (
    { title: name, lines: [key(name)], smoothed: true })).filter(({ lines }) => lines[0].points.length);
  return [
    { title: "Held-out reward", about: "The mean on tasks that are never trained.",
      lines: rewards(evaluations), large: true, fitted: true },
    { title: "Training reward", about: "The mean of each step's episodes.",
      lines: hasRewards ? rewards(steps) : [], large: true, fitted: true, smoothed: true },
    { title: "Training loss", about: "On the demonstrations.",
      lines: hasRewards ? [] : [key("loss")], large: true, smoothed: true },
    { title: "Held-out pass rate", about: "The chance that one of k episodes passes.", format: percent,
      lines: passes.map((name) => series(evaluations, name, (line) => line[name])) },
    { title: "Reward parts", about: "The mean of each named part.",
      lines: parts.map(part), smoothed: true, eachLine: true },
    { title: "Groups that teach", about: "Their advantages are not all 0.",
      lines: [key("groups_with_spread")], smoothed: true, whole: true },
    { title: "Entropy", about: "Near 0, the model has stopped exploring.",
      lines: [key("entropy")], smoothed: true },
    { title: "Gradient norm", about: "Before max_grad_norm is applied.", lines: [key("grad_norm")], spiky: true },
    { title: "Clipped tokens", about: "Their probability ratio was out of bounds.",
      lines: [key("clipped")], format: finePercent, smoothed: true },
    { title: "Cut-off replies", about: "They reached a token limit.",
      lines: [key("cut_off_replies")], format: finePercent, smoothed: true },
    { title: "Tool errors", about: "Calls in a step that raised or timed out.",
      lines: [trouble("tool_errors")], whole: true },
    { title: "Failed episodes", about: "They ended in an error or a timeout.",
      lines: [trouble("failed_episodes")], whole: true },
    { title: "Sampled tokens", about: "The mean in a trained episode.",
      lines: [series(steps, null, (line) => line.trained?.sampled_tokens)], smoothed: true },
    { title: "Loss", about: "What the step minimised.", lines: hasRewards ? [key("loss")] : [], smoothed: true },
    { title: "KL divergence", about: "From the starting model.", lines: [key("kl")], smoothed: true },
    { title: "KL from the teacher", about: "Distillation lowers it.", lines: [key("teacher_kl")], smoothed: true },
    { title: "Logprob gap", about: "Between trainer and sampler.",
      lines: [key("logprob_gap")], smoothed: true },
    { title: "Learning rate", about: "As scheduled.", lines: [key("learning_rate")] },
    ...others.slice(0, MOST_OTHER_CHARTS),
  ];
}

export function speedCharts({ steps, stride }) {
  const key = (name, label = null) => series(steps, label, (line) => line[name]);
  const both = (name) => [
    series(steps, "trained", (line) => line.trained?.[name]),
    series(steps, "all that ended", (line) => line.generated?.[name]),
  ];
  const measured = steps.filter((line) => line.seconds);
  const share = (name, pick) => ({ ...series(measured, causeName(name), pick), color: name });
  const timed = { timed: true, spiky: true };
  return [
    { title: "Step time", about: "In seconds.", lines: [key("seconds")], ...timed },
    { title: "Trainer's time", about: "Busy, or what it waited for.", format: percent, stacked: true, stride, lines: [
      share("busy", (line) => line.trainer_busy),
      ...CAUSES.map((cause) => share(cause, (line) => line.idle[cause] / line.seconds)),
    ] },
    { title: "Utilisation", about: "The share of the time spent computing.", format: percent, eachLine: true, lines: [
      key("trainer_busy", "trainer"), key("sampler_busy", "samplers"), key("mfu", "MFU"),
    ] },
    { title: "Tokens a second", about: "Without padding.", ...timed, eachLine: true, lines: [
      key("sampled_tokens_per_second", "sampled"), key("trained_tokens_per_second", "trained"),
    ] },
    { title: "Episode time", about: "In seconds. The lines should agree.", lines: both("seconds"), ...timed },
    { title: "Episode time, percentiles", about: "In seconds.", ...timed,
      lines: ["p50", "p95", "p99"].map((name) => series(steps, name, (line) => line.latency?.[name])) },
    { title: "Episode length", about: "In tokens, with the prompts.", lines: both("tokens") },
    { title: "Staleness", about: "The trained tokens' age in steps.", lines: [
      key("staleness_mean", "mean"), key("staleness_max", "most"), key("depth", "steps started ahead"),
    ] },
    { title: "Padding", about: "Its share of what the trainer computed.", format: percent, lines: [key("padding")] },
    { title: "Prefix sharing", about: "Episodes' tokens for each one computed.", lines: [key("prefix_sharing")] },
  ];
}
