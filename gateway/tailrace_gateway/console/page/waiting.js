// The Queue page: who runs, who waits and why, and the unfinished batches.

const REASONS = {
  no_key: "The team has no key left, so its work is paused.",
  budget_spent: "The team's budget for this month is spent.",
  no_dispatcher: "No dispatcher is running.",
  no_engine: "No engine serves this model.",
  rate_limit: "The team's own limits hold it back.",
  engines_busy: "The engines are busy.",
};

function drawWaiting({ data, batches }) {
  const rows = data.map((row) => ({ ...row, id: JSON.stringify([row.team, row.model]) }));
  drawRows($("waiting-rows"), rows, ({ team, model, running, waiting, queued, why }) => [
    teamName(team), model ?? "–", ...[running, waiting, queued].map(whole), REASONS[why] ?? why ?? "–",
  ]);
  drawRows($("unfinished-rows"), batches, ({ id, team, created_at, requests, done, is_cancelling }) => [
    element("code", "", id),
    teamName(team),
    moment(created_at * 1000),
    [progressBar(done, requests, "Requests that have ended"), `${whole(done)} of ${whole(requests)}`],
    is_cancelling ? "cancelling" : actionButton("Cancel", () => cancelBatch(id), `Cancel the batch ${id} of ${teamName(team)}?`),
  ]);
  $("unfinished-title").hidden = !batches.length;
  return data.length || batches.length ? "" : "Nothing runs or waits.";
}

function cancelBatch(id) {
  const own = id.startsWith("msgbatch_") ? "v1/messages/batches" : "v1/batches";
  return call(`${caller.is_operator ? "admin/requests" : own}/${id}/cancel`, { method: "POST" });
}

PAGES.queue = {
  refresh: refresher("waiting", () => readJson(scoped("queue")), drawWaiting),
  clear: () => drawWaiting({ data: [], batches: [] }),
};
