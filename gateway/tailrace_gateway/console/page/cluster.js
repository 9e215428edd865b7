// Draws /console/cluster.

let clusterAsks = 0;
// Rows are reused by member id, so that an unchanged cell keeps the user's selection.
let memberRows = new Map();
let lanesShown = "";

async function refreshCluster() {
  const ask = ++clusterAsks;
  let cluster = null, problem = "", isBadKey = false;
  try {
    cluster = await readJson("console/cluster");
  } catch (error) {
    ({ message: problem, isBadKey } = error);
  }
  // Drop a stale reply, since a later request may have used another key.
  if (ask !== clusterAsks) return;
  problem ||= clusterProblem(cluster);
  if (cluster || isBadKey) setCaller(cluster);
  const name = cluster?.is_operator ? "the operator" : cluster?.key_name;
  setText($("health"), problem || (name ? `Ready, as ${name}` : "Ready"));
  $("health").className = problem ? "bad" : "good";
  setText($("cluster-note"), cluster ? staleNote(cluster) : problem);
  document.body.classList.toggle("deaf", cluster?.hearing === false);
  drawCluster(cluster ?? { members: [], lanes: 0 });
  if (cluster) offerModels(cluster);
}

function clusterProblem({ hearing, models, problem }) {
  if (!hearing) return "Kafka is not answering";
  if (!models.length) return "Waiting for an engine";
  return problem ? problem[0].toUpperCase() + problem.slice(1) : "";
}

function staleNote({ hearing, age_s }) {
  if (hearing) return "";
  return `Kafka is not answering. This view is ${age(age_s)} old, and any process may have stopped since.`;
}

function age(seconds) {
  return seconds < 120 ? `${Math.round(seconds)} s` : `${Math.floor(seconds / 60)} min`;
}

function drawCluster({ members, lanes, hearing }) {
  memberRows = new Map(members.map((member) => [member.id, memberRows.get(member.id) ?? newMemberRow(member)]));
  for (const member of members) fillMemberRow(memberRows.get(member.id), member, hearing);
  setChildren($("members"), [...memberRows.values()]);
  const layout = JSON.stringify([lanes, members.map((member) => [member.id, member.lanes])]);
  if (layout === lanesShown) return;
  $("lanes").replaceChildren(...Array.from({ length: lanes }, (_, lane) => laneTile(lane, members)));
  lanesShown = layout;
}

function newMemberRow({ id, role }) {
  return element("tr", "", ...[element("code", role, id), "", "", "", "", ""].map((cell) => element("td", "", cell)));
}

function fillMemberRow(row, member, hearing) {
  const { names, backend, engine_role, model_version, lanes, streams, waiting, capacity } = member;
  const texts = [
    hearing ? memberState(member) : "unknown",
    backend ? `${names.join(", ")} (${backend}${engine_role ? `, ${engine_role}` : ""})` : "",
    model_version ?? "",
    ranges(lanes),
    `${streams}${capacity ? ` of ${capacity}` : ""}${waiting ? `, ${waiting} waiting` : ""}`,
  ];
  texts.forEach((text, place) => setText(row.children[place + 1], text));
}

function memberState({ state, stuck, silent_s }) {
  if (silent_s !== null) return `silent for ${age(silent_s)}`;
  return stuck ? `stuck: ${stuck}` : state;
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
