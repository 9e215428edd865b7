// The Teams page: each team's budget, limits and keys. An operator can change them, and a team can read its own.

const PROJECTS = "v1/organization/projects";
const NO_MODELS = "(none)";
const projectPath = (name) => `${PROJECTS}/${encodeURIComponent(name)}`;
const limitFields = () => [...$("limits").querySelectorAll("input")];
let chosenTeam = null;

async function readAll(path, query = {}) {
  const { data, has_more, last_id } = await readJson(`${path}?${new URLSearchParams({ ...query, limit: 1000 })}`);
  return has_more ? [...data, ...(await readAll(path, { ...query, after: last_id }))] : data;
}

async function loadTeams() {
  if (!caller.is_operator) {
    const { team, api_keys: keys } = await readJson("team");
    return { teams: team ? [team] : [], team, keys };
  }
  const name = chosenTeam;
  const [teams, keys] = await Promise.all([
    readAll(PROJECTS, { include_archived: true }),
    name === null ? [] : readAll(`${projectPath(name)}/api_keys`),
  ]);
  teams.sort((a, b) => a.status.localeCompare(b.status));
  return { teams, team: teams.find((team) => team.id === name), keys };
}

function drawTeams({ teams, team, keys }) {
  drawRows($("team-rows"), teams, teamCells);
  drawTeam(team, keys);
  if (teams.length) return "";
  return caller?.is_operator ? "There are no teams yet." : "This gateway has no keys, so it has no teams.";
}

function teamCells({ id, status, source, can_log_in, budget, settings }) {
  const spent = (used, limit, show) =>
    limit === null ? show(used) : [progressBar(limit ? used : 1, limit, "Budget spent"), `${show(used)} of ${show(limit)}`];
  const problem = status === "archived" ? status : budget.is_spent ? "budget spent" : !can_log_in && "no key";
  const limits = [
    settings.requests_per_minute && `${whole(settings.requests_per_minute)} requests a minute`,
    settings.tokens_per_minute && `${whole(settings.tokens_per_minute)} tokens a minute`,
    settings.max_concurrent_requests && `${whole(settings.max_concurrent_requests)} at once`,
  ];
  return [
    [id, source === "file" && detail("from the keys file")],
    badge(problem || "active"),
    spent(budget.spent_tokens, budget.tokens, whole),
    spent(budget.spent_cost, budget.cost, dollars),
    limits.filter(Boolean).join(", ") || "–",
    caller.is_operator && button("Open", () => openTeam(id)),
  ];
}

async function openTeam(name) {
  chosenTeam = name;
  drawTeam(null, []);
  await PAGES.teams.refresh();
  $("team-title").focus();
  $("team").scrollIntoView({ block: "nearest" });
}

function drawTeam(team, keys) {
  $("team").hidden = !team;
  setText($("team-title"), team?.id ?? "");
  const mayChange = Boolean(team && caller.is_operator && team.status === "active"), isInFile = team?.source === "file";
  drawRows($("key-rows"), keys, (key) => keyCells(team, key, mayChange));
  if (!team) return forgetTeam();
  const { settings, budget } = team;
  const values = { ...settings, cost: budget.cost, models: settings.models && (settings.models.join(", ") || NO_MODELS) };
  for (const field of limitFields()) {
    // A field shows its default value until the user edits it, so a poll never overwrites what is typed.
    field.defaultValue = values[field.name] ?? "";
    field.disabled = !mayChange || (isInFile && field.name !== "cost");
  }
  $("save-team").hidden = !mayChange;
  $("archive").hidden = $("new-key").hidden = !mayChange || isInFile;
  const notes = [
    isInFile && "This team's keys and limits are set in the keys file, or by --api-key.",
    !isInFile && !keys.length && "This team has no keys.",
    settings.denied_models.length && `It may not use ${settings.denied_models.join(", ")}.`,
  ];
  setText($("team-note"), notes.filter(Boolean).join(" "));
}

function forgetTeam() {
  for (const id of ["limits", "new-key"]) $(id).reset();
  for (const field of limitFields()) field.defaultValue = "";
  for (const id of ["team-note", "team-problem", "saved"]) setText($(id), "");
}

function keyCells(team, { id, name, redacted_value, created_at, expires_at, status }, mayChange) {
  const revoke = () => call(`${projectPath(team.id)}/api_keys/${id}`, { method: "DELETE" });
  return [
    name,
    element("code", "", redacted_value),
    moment(created_at * 1000),
    status === "inactive" ? "expired" : expires_at ? moment(expires_at * 1000) : "never",
    mayChange && actionButton("Revoke", revoke, `Revoke the key ${name} of ${team.id}? It stops working for good.`),
  ];
}

/** Sends only the fields that were edited, so that another operator's changes to the rest are kept. */
async function saveTeam() {
  const path = projectPath(chosenTeam), edited = limitFields().filter((field) => field.value !== field.defaultValue);
  const { cost, ...settings } = Object.fromEntries(edited.map((field) => [field.name, fieldValue(field)]));
  if (Object.keys(settings).length) await postJson(path, { settings });
  if (cost === null) await call(`${path}/spend_limit`, { method: "DELETE" });
  else if (cost !== undefined) await postJson(`${path}/spend_limit`, { threshold_amount: Math.round(cost * 100) });
  for (const field of edited) field.defaultValue = field.value;
  $("limits").reset();
  setText($("saved"), "Saved.");
}

function fieldValue({ name, value }) {
  if (!value.trim()) return null;
  return name === "models" ? value.split(",").map((model) => model.trim()).filter(Boolean) : Number(value);
}

async function createTeam() {
  const { id } = await postJson(PROJECTS, { name: $("team-name").value.trim() });
  $("new-team").reset();
  await openTeam(id);
}

async function createKey() {
  const team = chosenTeam, asker = caller, name = $("key-name").value, days = $("key-days").valueAsNumber;
  const account = await postJson(`${projectPath(team)}/service_accounts`, { name, expires_in_seconds: days * 86_400 || null });
  if (asker !== caller) return;
  $("new-key").reset();
  showSecret(`Copy the key ${name} of ${team} now. It cannot be shown again.`, account.api_key.value);
  $("secret").scrollIntoView({ block: "nearest" });
  getSelection().selectAllChildren($("secret-value"));
}

function showSecret(note, secret) {
  setText($("secret-note"), note);
  setText($("secret-value"), secret);
  $("secret").hidden = !secret;
}

PAGES.teams = {
  refresh: refresher("teams", loadTeams, drawTeams),
  clear() {
    chosenTeam = null;
    showSecret("", "");
    drawTeams({ teams: [], keys: [] });
  },
};
for (const [id, action] of Object.entries({ "new-team": createTeam, limits: saveTeam, "new-key": createKey })) {
  onSubmit(id, () => act($(id), action));
}
$("limits").addEventListener("input", () => setText($("saved"), ""));
$("secret-done").addEventListener("click", () => showSecret("", ""));
$("archive").addEventListener("click", () => {
  const question = `Archive ${chosenTeam} for good? Its keys stop working, and its name cannot be used again.`;
  if (confirm(question)) act($("archive"), () => postJson(`${projectPath(chosenTeam)}/archive`, {}));
});
