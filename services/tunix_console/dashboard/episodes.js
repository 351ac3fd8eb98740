// The episode browser: a page of episodes, and the messages of the chosen one.

import { byId, element, number, read, seconds, shares, table } from "./page.js";

const filters = byId("filters");
let page = 0;
let chosen;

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
    ["Environment", "Group", "Step", "Status", "Reward", "Turns", "Tokens", "Time"],
    answer.episodes.map((e) => [
      e.environment, `${e.group} / ${e.index}`, e.evaluation === null ? e.step ?? "–" : `eval ${e.evaluation}`,
      e.status, number(e.reward), e.turns, number(e.tokens), seconds(e.seconds),
    ]),
  );
  list.querySelectorAll("tbody tr").forEach((row, index) => {
    const { id } = answer.episodes[index];
    Object.assign(row, { tabIndex: 0, onclick: () => showEpisode(id) });
    row.onkeydown = (event) => { if (event.key === "Enter") showEpisode(id); };
    row.dataset.id = id;
  });
  byId("episodes").replaceChildren(list);
  byId("previous").disabled = page === 0;
  byId("next").disabled = !answer.more;
  markChosen();
}

export async function showEpisode(id) {
  chosen = id;
  markChosen();
  const episode = await read("episode", { id });
  if (!episode) return;
  const parts = Object.entries(episode.reward_parts).map(([name, part]) => `${name} ${number(part)}`);
  const facts = [episode.status, `reward ${number(episode.reward)}`, ...parts, seconds(episode.seconds)];
  byId("episode").replaceChildren(
    element("h2", "", `${episode.environment}, group ${episode.group}, episode ${episode.index}`),
    element("div", "quiet", facts.join(" · ")),
    shares(episode.stretches.map(([start, end, cause]) => [cause, end - start]), false),
    message({ role: "task", content: episode.task_json }),
    ...(episode.transcript ?? episode.messages).map(message),
    ...(episode.error ? [message({ role: "error", content: episode.error })] : []),
  );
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
