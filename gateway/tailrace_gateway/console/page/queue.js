// Draws the key's usage, and its OpenAI and Anthropic batches.

const SHOWN_BATCHES = 20;
let queueAsks = 0;
// Rows are reused by batch id, so that an unchanged row keeps the keyboard focus.
let batchRows = new Map();

async function refreshQueue() {
  const ask = ++queueAsks;
  let usage = null, batches = [], note = "";
  try {
    usage = await readJson("console/usage");
    if (usage.has_files) {
      const paths = ["batches", "messages/batches"].map((path) => `v1/${path}?limit=${SHOWN_BATCHES}`);
      const lists = await Promise.all(paths.map(readJson));
      batches = [...lists[0].data.map(fromOpenAi), ...lists[1].data.map(fromAnthropic)];
    }
    note = queueNote(usage, batches);
  } catch (error) {
    note = error.message;
  }
  // Drop a stale reply, since a later request may have used another key.
  if (ask !== queueAsks) return;
  setText($("queue-note"), note);
  drawUsage(usage);
  drawBatches(batches.sort((a, b) => b.created - a.created).slice(0, SHOWN_BATCHES));
}

/** Clears the previous key's batches and their buttons, which must not stay while the new key's are loading. */
function clearQueue() {
  for (const id of ["queue-note", "queue-problem"]) setText($(id), "");
  drawUsage(null);
  drawBatches([]);
}

function queueNote(usage, batches) {
  if (!usage.has_files) return "Batches are off, because the gateway has no --files-url.";
  if (!usage.hearing) return "Kafka is not answering, so batches wait.";
  if (!usage.has_dispatcher) return "No dispatcher is running, so batches wait.";
  return batches.length ? "" : "None yet. Try: tailrace batch FILE -o OUT";
}

function fromOpenAi({ id, status, created_at, request_counts: counts, output_file_id, error_file_id, errors }) {
  const files = Object.entries({ Output: output_file_id, Errors: error_file_id }).filter(([, file]) => file);
  const error = errors?.data[0];
  return {
    id, status, created: created_at * 1000,
    total: counts.total, ended: counts.completed + counts.failed, failed: counts.failed,
    problem: error && `${error.line ? `Line ${error.line}: ` : ""}${error.message}`,
    cancel: ["validating", "in_progress"].includes(status) && `v1/batches/${id}/cancel`,
    downloads: files.map(([name, file]) => [name, `v1/files/${file}/content`]),
  };
}

function fromAnthropic({ id, processing_status: status, created_at, request_counts: counts }) {
  const failed = counts.errored + counts.canceled + counts.expired, ended = counts.succeeded + failed;
  return {
    id, status, created: Date.parse(created_at), total: ended + counts.processing, ended, failed,
    cancel: status === "in_progress" && `v1/messages/batches/${id}/cancel`,
    downloads: status === "ended" ? [["Results", `v1/messages/batches/${id}/results`]] : [],
  };
}

function drawUsage(usage) {
  const facts = usage ? usageFacts(usage) : [];
  if ($("usage-facts").textContent === facts.flat().join("")) return;
  $("usage-facts").replaceChildren(...facts.flatMap(([name, text]) => [element("dt", "", name), element("dd", "", text)]));
}

function usageFacts({ limits, is_shared, running, requests, tokens, requests_left, tokens_left, waiting, hearing }) {
  const perMinute = (used, left, limit) => `${used}${limit ? `; ${left} of ${limit} a minute left` : ""}`;
  const queued = Object.entries(waiting).map(([model, count]) => `${count}${model && ` for ${model}`}`);
  return [
    ["Running", `${running}${limits.max_concurrent_requests ? ` of ${limits.max_concurrent_requests}` : ""}`],
    ["Queued", hearing ? queued.join(", ") || "0" : "unknown while Kafka is not answering"],
    ["Requests", perMinute(requests, requests_left, limits.requests_per_minute)],
    ["Tokens", perMinute(tokens, tokens_left, limits.tokens_per_minute)],
    ["Weight", String(limits.weight)],
    ["Counted", is_shared ? "by the running gateways, since each started" : "by this gateway, since it started"],
  ];
}

function drawBatches(batches) {
  batchRows = new Map(batches.map((batch) => [batch.id, batchRows.get(batch.id) ?? newBatchRow(batch)]));
  for (const batch of batches) fillBatchRow(batchRows.get(batch.id), batch);
  setChildren($("batches"), [...batchRows.values()]);
  $("batch-table").hidden = !batchRows.size;
}

function newBatchRow({ id, created }) {
  const cells = [element("code", "", id), new Date(created).toLocaleString(), "", "", ""];
  return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
}

function fillBatchRow(row, { id, status, total, ended, failed, problem, cancel, downloads }) {
  const [, , statusCell, progressCell, actionsCell] = row.children;
  const bar = Object.assign(element("progress"), { max: total || 1, value: ended, ariaLabel: "Requests that have ended" });
  progressCell.replaceChildren(...(problem ? [problem] : [bar, `${ended} of ${total}${failed ? `, ${failed} failed` : ""}`]));
  if (statusCell.textContent === status) return;
  setText(statusCell, status);
  const buttons = downloads.map(([name, path]) => actionButton(name, () => save(path, `${id}_${name.toLowerCase()}.jsonl`)));
  if (cancel) buttons.push(actionButton("Cancel", () => call(cancel, { method: "POST" }).then(refreshQueue)));
  actionsCell.replaceChildren(...buttons);
}

function actionButton(name, action) {
  return button(name, () => {
    setText($("queue-problem"), "");
    action().catch((error) => setText($("queue-problem"), error.message));
  });
}

/** Downloads a file with `fetch`, because a plain link could not send the API key. */
async function save(path, filename) {
  const href = URL.createObjectURL(await (await call(path)).blob());
  Object.assign(element("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
