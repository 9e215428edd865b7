// Tracks which stream is shown. The URL's hash holds its id, so that links, Back and Forward work.

const LIMITS = {
  length: "The stream is too long to show whole.",
  bytes: "The console has read all that it may of these lanes.",
  time: "The console follows a stream for ten minutes; inspect it again to go on.",
};
const TICK_MS = 100;
// `sent` holds the page's own request until that request has a stream id.
let shown = { id: null, sent: null, view: null, reading: new AbortController() };

const streamPath = (id) => `console/streams/${encodeURIComponent(id)}`;

function showState(state) {
  setText($("state"), state);
  $("state").dataset.state = state;
  showControls();
}

function clearStream(state, { id = null, sent = null } = {}) {
  shown.reading.abort();
  shown = { id, sent, view: null, reading: new AbortController() };
  $("view").hidden = true;
  for (const name of ["told", "choices", "marks", "facts", "timings", "problem"]) $(name).replaceChildren();
  $("empty").hidden = Boolean(state);
  $("stream-id").value = id ?? "";
  showState(state);
}

/** Puts the id in the URL, and adds an entry to the browser's history. */
function setAddress(id) {
  const hash = id ? `#${encodeURIComponent(id)}` : "";
  if (hash !== location.hash) history.pushState(null, "", hash || location.pathname);
}

/** Shows a stream. `refusal` is the error of the page's own request, and is shown until the log reports it too. */
function visit(id, refusal = "") {
  setAddress(id);
  inspect(id, refusal);
}

function inspectLinked() {
  let id = location.hash.slice(1);
  try {
    id = decodeURIComponent(id);
  } catch {
    // Keep the undecoded text, which the gateway will reject as an invalid id.
  }
  if (id) inspect(id);
  else clearStream("");
}

async function inspect(id, refusal = "") {
  clearStream("searching", { id });
  setText($("problem"), refusal);
  const own = shown, { signal } = own.reading;
  const ticking = setInterval(() => signal.aborted || own.view?.tick(), TICK_MS);
  try {
    for await (const text of lines(await call(streamPath(id), { signal }))) {
      if (signal.aborted) return;
      const line = JSON.parse(text);
      if (line.type === "end") return endInspection(line);
      if (line.type === "opened") own.view = new StreamView(line);
      else if (line.type === "news") own.view.add(line);
      $("view").hidden = false;
      // A stream is known to be running only once it is read up to the present. A verdict may follow its end.
      if (own.view.ending || line.now || line.type === "opened") showState(line.now ? own.view.activity : "reading");
    }
    throw new Error("The connection broke.");
  } catch (error) {
    if (signal.aborted) return;
    own.view?.close();
    showState(own.view ? "partial" : "");
    const broke = "The connection broke. Inspect the stream again to go on.";
    setText($("problem"), own.view ? broke : refusal || error.message);
  } finally {
    clearInterval(ticking);
  }
}

function endInspection({ limit, told, unconfirmed }) {
  if (limit === "deleted") return hideDeleted();
  shown.view.close(told, unconfirmed);
  if (told?.message === $("problem").textContent) setText($("problem"), "");
  showState(shown.view.state);
  if (limit) setText($("problem"), `${LIMITS[limit]} \`tailrace record\` saves all of it.`);
}

function hideDeleted() {
  clearStream("", { id: shown.id });
  setText($("problem"), "This stream has been deleted.");
}

async function checkDeleted() {
  const own = shown;
  if (!own.view) return;
  // Ignore errors, since the page's header already shows why the gateway is not answering.
  const answer = await readJson(`${streamPath(own.id)}/deleted`).catch(() => null);
  if (answer?.deleted && own === shown) hideDeleted();
}
