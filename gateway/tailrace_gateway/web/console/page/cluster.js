// Draws /console/cluster.

const CLUSTER_POLL_MS = 2000;
let cluster = null;
let clusterText = null;
let clusterAsks = 0;

async function refreshCluster() {
  const ask = ++clusterAsks;
  let text = "", problem = "";
  try {
    text = await (await call("console/cluster", { signal: AbortSignal.timeout(10_000) })).text();
  } catch (error) {
    problem = error.message;
  }
  // A later ask may have another key.
  if (ask !== clusterAsks) return;
  cluster = text ? JSON.parse(text) : null;
  problem ||= clusterProblem();
  setText($("health"), problem || (cluster.key_name === null ? "Ready" : `Ready, as ${cluster.key_name}`));
  $("health").className = problem ? "bad" : "good";
  if (text !== clusterText) drawCluster(cluster ?? { members: [], chat_models: {}, lanes: 0 });
  clusterText = text;
}

function clusterProblem() {
  if (!cluster.hearing) return "Waiting for Kafka";
  if (!cluster.models.length) return "Waiting for an engine";
  return cluster.members.some((member) => member.role === "pipeline") ? "" : "Waiting for a pipeline";
}

function drawCluster({ members, chat_models, lanes }) {
  const models = Object.keys(chat_models).sort();
  $("members").replaceChildren(...members.map(memberRow));
  $("lanes").replaceChildren(...Array.from({ length: lanes }, (_, lane) => laneTile(lane, members)));
  const select = $("model");
  if (models.length && models.join("\n") !== [...select.options].map((option) => option.value).join("\n")) {
    const chosen = select.value;
    select.replaceChildren(...models.map((name) => new Option(name, name, false, name === chosen)));
  }
  showModelFields();
}

function memberRow({ id, role, state, names, backend, lanes, streams, capacity }) {
  const cells = [
    element("code", role, id),
    state,
    backend ? `${names.join(", ")} (${backend})` : "",
    ranges(lanes),
    capacity ? `${streams} of ${capacity}` : String(streams),
  ];
  return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
}

function ranges(numbers) {
  const runs = [];
  for (const number of [...numbers].sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
}

function laneTile(lane, members) {
  const here = members.filter((member) => member.lanes.includes(lane));
  const rows = ["engine", "pipeline", "gateway"].map((role) => {
    const found = here.filter((member) => member.role === role);
    const row = element("span", found.length ? role : "", found.length > 1 ? plural(found.length, role) : role);
    row.title = found.map((member) => member.id).join("\n");
    return found.length ? row : element("span", "vacant", `no ${role}`);
  });
  const has = (role) => here.some((member) => member.role === role);
  return element("li", has("engine") && !has("pipeline") ? "unread" : "", element("b", "", `Lane ${lane}`), ...rows);
}

function isScripted() {
  const serves = (member) => member.backend === "script" && member.names.includes($("model").value);
  return Boolean(cluster?.members.some(serves));
}

function showModelFields() {
  if (!cluster) return;
  $("script-field").hidden = $("step-field").hidden = !isScripted();
  $("images-field").hidden = cluster.chat_models[$("model").value] !== true;
}
