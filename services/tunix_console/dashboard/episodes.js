// The failing tasks, a page of episodes, the messages of the chosen one, and its group side by side.

import { byId, element, number, read, seconds, selectable, shares, table } from "./page.js";

const filters = byId("filters");
let page = 0;
let chosen;
let noAdvantages;

// These algorithms log an advantage for each episode too, but it is not what the loss uses.
const WHY_NO_ADVANTAGES = {
  ppo: "The critic gives each token its own advantage, which is not stored.",
  sft: "Supervised training has no advantages.",
};
export const setAlgorithm = (name) => { noAdvantages = WHY_NO_ADVANTAGES[name]; };
const advantageOf = (episode) => (noAdvantages ? null : episode.advantage);

const signed = (value) => (value > 0 ? "+" : "") + number(value);
const partsOf = (episode) => Object.entries(episode.reward_parts).map(([name, part]) => `${name} ${number(part)}`);
const errorOf = (episode) => (episode.error ? [message({ role: "error", content: episode.error })] : []);
/** Shows why a view cannot be read in the place where it would have been. */
const complainIn = (id) => (text) => byId(id).replaceChildren(element("p", "quiet", text));

export function offerEnvironments(names) {
  const select = filters.elements.environment;
  const known = [...select.options].map((option) => option.value);
  select.append(...names.filter((name) => !known.includes(name)).map((name) => element("option", "", name)));
}

export async function listEpisodes({ ifOnFirstPage = false } = {}) {
  if (ifOnFirstPage && page > 0) return;
  const answer = await read("browse", { ...Object.fromEntries(new FormData(filters)), page });
  if (!answer) return;
  const list = table(
    ["Environment", "Group", "Step", "Status", "Reward", "Advantage", "Turns", "Tokens", "Time"],
    answer.episodes.map((e) => [
      e.environment, `${e.group} / ${e.index}`, e.evaluation === null ? e.step ?? "–" : `eval ${e.evaluation}`,
      e.status, number(e.reward), signed(advantageOf(e)), e.turns, number(e.tokens), seconds(e.seconds),
    ]),
  );
  list.querySelectorAll("tbody tr").forEach((row, place) => { row.dataset.id = answer.episodes[place].id; });
  byId("episodes").replaceChildren(selectable(list, (place) => showEpisode(answer.episodes[place].id)));
  byId("previous").disabled = page === 0;
  byId("next").disabled = !answer.more;
  markChosen();
}

export async function showEpisode(id) {
  chosen = id;
  markChosen();
  const episode = await read("episode", { id });
  if (!episode) return;
  const facts = [episode.status, `reward ${number(episode.reward)}`, ...partsOf(episode), seconds(episode.seconds)];
  byId("episode").replaceChildren(
    element("h2", "", `${episode.environment}, group ${episode.group}, episode ${episode.index}`),
    element("div", "quiet", facts.join(" · "), " · ",
      Object.assign(element("a", "", "see its group"), { href: "#siblings" })),
    shares(episode.stretches.map(([start, end, cause]) => [cause, end - start]), false),
    message({ role: "task", content: episode.task_json }),
    ...(episode.transcript ?? episode.messages).map(message),
    ...errorOf(episode),
  );
  await showGroup(episode.group);
}

async function showGroup(id) {
  const group = await read("group", { id }, complainIn("group"));
  if (!group) return;
  const { episodes, size } = group;
  const some = episodes.length < size ? `${episodes.length} of its ${size}` : size;
  const isTrained = episodes.some((episode) => episode.advantage !== null);
  const why = episodes[0].evaluation === null ? "It has not been trained" : "It is held out";
  byId("group-note").textContent = `${episodes[0].environment}, group ${id}: ${some} episodes, best first.`
    + (isTrained ? ` ${noAdvantages ?? ""}` : ` ${why}, so it has no advantages.`);
  byId("group").replaceChildren(
    element("div", "shared", message({ role: "task", content: group.task_json }), ...group.shared.map(message)),
    element("div", "side-by-side", ...episodes.map(column)),
  );
}

function column(episode) {
  const advantage = advantageOf(episode);
  const byReply = advantage === null ? null : episode.reply_advantages;
  const facts = [`episode ${episode.index}`, episode.status, ...partsOf(episode)];
  if (byReply) facts.push(`advantages by reply ${byReply.map(signed).join(", ")}`);
  if (episode.left_out) facts.push("left out of the loss");
  const badge = element("span", `advantage ${advantage > 0 ? "up" : advantage < 0 ? "down" : ""}`,
    `advantage ${signed(advantage)}`);
  const reward = element("b", "", episode.reward === null ? "no reward" : `reward ${number(episode.reward)}`);
  return element("article", episode.id === chosen ? "chosen" : "",
    element("div", "bar", reward, advantage === null ? "" : badge),
    element("div", "about", facts.join(" · ")),
    element("div", "messages", ...episode.transcript.map(message), ...errorOf(episode)));
}

export async function listFailingTasks() {
  const found = await read("failing_tasks", {}, complainIn("tasks"));
  if (!found) return;
  const { tasks, failing, played } = found;
  const score = found.pass_part ? `a reward part ${found.pass_part}` : "a reward";
  byId("tasks-note").textContent = [
    `Of ${number(played)} tasks that were played twice or more`,
    found.window ? ` in the last ${number(found.window)} episodes` : "",
    `, ${number(failing)} never reached ${score} of ${found.pass_reward} (eval.pass_reward).`,
    tasks.length < failing ? ` These ${tasks.length} were played most often.` : "",
  ].join("");
  const list = table(
    ["Task", "Environment", "Split", "Episodes", "Errors", "Mean reward", "Best"],
    tasks.map((task) => [
      element("code", "", task.text ?? "Not in the run folder. Choose it to read it from the archive."),
      task.environment, task.split, task.episodes, task.errors, number(task.reward), number(task.best),
    ]),
  );
  byId("tasks").replaceChildren(selectable(list, async (place) => {
    await showGroup(tasks[place].last_group);
    byId("siblings").scrollIntoView({ behavior: "smooth" });
  }));
}

function message({ role, content, ...rest }) {
  const texts = [typeof content === "string" ? content : JSON.stringify(content ?? null)];
  if (Object.keys(rest).length) texts.push(JSON.stringify(rest));
  const node = element("div", "message", element("div", "quiet", role), ...texts.map((t) => element("pre", "", t)));
  node.dataset.role = role;
  return node;
}

function markChosen() {
  for (const row of byId("episodes").querySelectorAll("tbody tr")) {
    row.classList.toggle("chosen", row.dataset.id === String(chosen));
  }
}

function turnTo(number) {
  page = number;
  listEpisodes();
}

filters.onchange = () => turnTo(0);
filters.onsubmit = (event) => event.preventDefault();
byId("previous").onclick = () => turnTo(Math.max(page - 1, 0));
byId("next").onclick = () => turnTo(page + 1);
