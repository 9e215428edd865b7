// Draws what the key's team has used this month, and what is left of its limits.

async function loadAllowance() {
  const now = new Date(), since = Date.UTC(now.getUTCFullYear(), now.getUTCMonth()) / 1000;
  // The limits are still worth showing while the database is away.
  const month = readJson(`team/usage?since=${since}`).then(({ data }) => addUp(data), () => null);
  return { ...(await readJson("console/usage")), month: await month };
}

function drawAllowance({ limits, running, requests_left, tokens_left, waiting, hearing, month }) {
  const left = (number, limit) => limit && `${whole(number)} of ${whole(limit)} a minute`;
  const queued = Object.entries(waiting).map(([model, count]) => `${count}${model && ` for ${model}`}`);
  fill($("usage-facts"), {
    Running: `${running}${limits.max_concurrent_requests ? ` of ${limits.max_concurrent_requests}` : ""}`,
    Queued: hearing ? queued.join(", ") || "0" : "unknown while Kafka is not answering",
    "This month": month ? `${plural(month.requests, "request")}, ${whole(tokensOf(month))} tokens` : "unknown",
    Cost: month?.cost && dollars(month.cost),
    "Requests left": left(requests_left, limits.requests_per_minute),
    "Tokens left": left(tokens_left, limits.tokens_per_minute),
    Weight: String(limits.weight),
  });
}

const refreshAllowance = refresher("usage", loadAllowance, drawAllowance);

PAGES.playground = {
  refresh: () => Promise.all([refreshAllowance(), refreshBatches()]),
  clear() {
    fill($("usage-facts"), {});
    drawRows($("batches"), []);
    $("upload").hidden = true;
  },
};
