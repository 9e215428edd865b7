// Lists and uploads the key's OpenAI and Anthropic batches.

const SHOWN_BATCHES = 20;
const OTHER_ENDINGS = { errored: "failed", canceled: "cancelled", expired: "expired" };

async function loadBatches() {
  const usage = await readJson("console/usage");
  if (!usage.has_files) return { usage, batches: [] };
  const paths = ["batches", "messages/batches"].map((path) => `v1/${path}?limit=${SHOWN_BATCHES}`);
  const lists = await Promise.all(paths.map(readJson));
  const batches = [...lists[0].data.map(fromOpenAi), ...lists[1].data.map(fromAnthropic)]
    .sort((a, b) => b.created - a.created)
    .slice(0, SHOWN_BATCHES);
  // OpenAI's form of a batch counts cancelled lines as failed, so the counts come from the console's own route.
  const counts = batches.length ? await readJson(`console/batches?${batches.map(({ id }) => `id=${id}`).join("&")}`) : {};
  return { usage, batches: batches.map((batch) => ({ ...batch, counts: counts[batch.id] ?? {} })) };
}

function fromOpenAi({ id, status, created_at, request_counts, output_file_id, error_file_id, errors }) {
  const files = Object.entries({ Output: output_file_id, Errors: error_file_id }).filter(([, file]) => file);
  const error = errors?.data[0];
  return {
    id, status, created: created_at * 1000, total: request_counts.total,
    problem: error && `${error.line ? `Line ${error.line}: ` : ""}${error.message}`,
    mayCancel: ["validating", "in_progress"].includes(status),
    downloads: files.map(([name, file]) => [name, `v1/files/${file}/content`]),
  };
}

function fromAnthropic({ id, processing_status: status, created_at, request_counts }) {
  return {
    id, status, created: Date.parse(created_at), total: Object.values(request_counts).reduce((a, b) => a + b),
    mayCancel: status === "in_progress",
    downloads: status === "ended" ? [["Results", `v1/messages/batches/${id}/results`]] : [],
  };
}

function drawBatches({ usage, batches }) {
  drawRows($("batches"), batches, batchCells);
  $("upload").hidden = !usage.has_files;
  if (!usage.has_files) return "Batches are off, because the gateway has no --files-url.";
  if (!usage.hearing) return "Kafka is not answering, so batches wait.";
  if (!usage.has_dispatcher) return "No dispatcher is running, so batches wait.";
  return batches.length ? "" : "None yet. Upload a file of JSON lines, in the form of OpenAI's Batch API.";
}

function batchCells({ id, created, status, total, counts, problem, mayCancel, downloads }) {
  const others = Object.entries(OTHER_ENDINGS).filter(([kind]) => counts[kind]);
  const ended = others.reduce((sum, [kind]) => sum + counts[kind], counts.succeeded ?? 0);
  const endings = others.map(([kind, word]) => `${counts[kind]} ${word}`).join(", ");
  return [
    [element("code", "", id), detail(moment(created))],
    status,
    problem || [progressBar(ended, total, "Requests that have ended"), `${ended} of ${total}`, detail(endings)],
    [
      ...downloads.map(([name, path]) => actionButton(name, () => save(path, `${id}_${name.toLowerCase()}.jsonl`))),
      mayCancel && actionButton("Cancel", () => cancelBatch(id)),
    ],
  ];
}

/** Downloads a file with `fetch`, because a plain link could not send the API key. */
async function save(path, filename) {
  const href = URL.createObjectURL(await (await call(path)).blob());
  Object.assign(element("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A batch has one endpoint, and each of its lines names it. */
async function endpointOf(file) {
  const { value: first } = await lines(new Response(new Blob([file, "\n"]))).next();
  try {
    const { url } = JSON.parse(first);
    if (typeof url === "string") return url;
  } catch {
    // The error below covers this too.
  }
  throw new Error(`The first line of ${file.name} is not a JSON object with a "url", such as "/v1/chat/completions".`);
}

async function uploadBatch() {
  const [file] = $("batch-file").files, endpoint = await endpointOf(file), body = new FormData();
  body.set("purpose", "batch");
  body.set("file", file);
  const { id } = await (await call("v1/files", { body })).json();
  try {
    await postJson("v1/batches", { input_file_id: id, endpoint, completion_window: "24h" });
  } catch (error) {
    await call(`v1/files/${id}`, { method: "DELETE" }).catch(() => null);
    throw error;
  }
  $("upload").reset();
}

const refreshBatches = refresher("queue", loadBatches, drawBatches);
onSubmit("upload", () => act($("upload"), uploadBatch));
