// The Requests page: the list of requests, with its filters. A row opens its stream in the inspector below.

const REQUESTS_A_PAGE = 20;
// The filters are read when they are changed, so that a poll does not search for half a name.
let requestFilters = [];
// This has the last id of each page before the one that is shown.
let requestCursors = [];
let listedRequests = [];

function applyFilters() {
  const given = [...new FormData($("filters"))].filter(([, value]) => value);
  requestFilters = given.flatMap(([name, value]) => {
    if (name === "status") return value.split(" ").map((status) => [name, status]);
    return [[name, ["since", "until"].includes(name) ? new Date(value).toISOString() : value]];
  });
  turnTo([]);
}

function turnTo(cursors) {
  requestCursors = cursors;
  listedRequests = [];
  $("older").disabled = true;
  $("newer").disabled = !cursors.length;
  PAGES.requests.refresh();
}

function loadRequests() {
  const query = new URLSearchParams([...requestFilters, ["limit", REQUESTS_A_PAGE]]);
  if (requestCursors.length) query.set("after", requestCursors.at(-1));
  return readJson(scoped(`requests?${query}`));
}

function drawRequests({ data, has_more }) {
  // Rows keep their places under the pointer, so that a click hits the request that it was meant for.
  const isHeld = listedRequests.length && $("request-rows").matches(":hover");
  listedRequests = isHeld ? listedRequests.map((old) => data.find((row) => row.id === old.id) ?? old) : data;
  drawRows($("request-rows"), listedRequests, requestCells);
  $("older").disabled = !has_more;
  if (listedRequests.length) return "";
  return requestFilters.length ? "No request matches these filters." : "There are no requests yet.";
}

function requestCells(row) {
  const { id, status, code, message } = row, isOpen = ["waiting", "running"].includes(status);
  const hasStream = status !== "refused" && STREAM_ID.test(id), hasCounts = hasStream && !isOpen;
  const question = `Cancel the request ${id} of ${teamName(row.team)}?`;
  return [
    moment(row.started_at_ms),
    [teamName(row.team), detail(row.user)],
    [row.model ?? "–", detail(row.is_batch ? `${row.api}, batch` : row.api)],
    badge(status, row.requests > 1 ? `${status} ×${whole(row.requests)}` : status),
    [code && element("code", "", code), detail(message)],
    hasCounts && `${whole(row.prompt_tokens)} / ${whole(row.completion_tokens)}`,
    hasCounts && row.cost !== null && dollars(row.cost),
    hasCounts && duration(row.duration_ms),
    [hasStream && button("Inspect", () => openRequest(id)), isOpen && actionButton("Cancel", () => cancelRequest(id), question)],
  ];
}

function openRequest(id) {
  visit(id);
  $("stream-id").focus({ preventScroll: true });
  $("stream").scrollIntoView();
}

function cancelRequest(id) {
  return call(`${caller.is_operator ? `admin/requests/${id}` : streamPath(id)}/cancel`, { method: "POST" });
}

PAGES.requests = {
  refresh: refresher("requests", loadRequests, drawRequests),
  clear() {
    $("filters").reset();
    [requestFilters, requestCursors, listedRequests] = [[], [], []];
    $("newer").disabled = true;
    drawRequests({ data: [], has_more: false });
  },
};
$("filters").addEventListener("change", applyFilters);
onSubmit("filters", applyFilters);
$("unfilter").addEventListener("click", () => {
  $("filters").reset();
  applyFilters();
});
$("older").addEventListener("click", () => turnTo([...requestCursors, listedRequests.at(-1).id]));
$("newer").addEventListener("click", () => turnTo(requestCursors.slice(0, -1)));
