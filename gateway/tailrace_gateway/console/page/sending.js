// Sends and cancels the page's own requests. Each button acts only on the stream that it is shown next to.

// A browser opens six connections to a host, and each request holds one until it ends.
const MAX_SENT = 3;
const allSent = new Set();

const isShown = (sent) => sent === shown.sent || (sent.id !== null && sent.id === shown.id);

/** Returns the page's own request, if it is the one shown and is still running. */
function shownSent() {
  return [...allSent].find(isShown);
}

function showControls() {
  const own = shownSent(), { view } = shown;
  const mayRun = view && !view.ending && !view.told && $("state").textContent !== "reading";
  $("cancel").disabled = !(own || mayRun);
  setChildren($("unseen"), [...allSent].filter((sent) => sent !== own).map((sent) => sent.row));
}

function newSent() {
  const sent = { id: null, request: new AbortController() };
  const show = button("Show", () => (sent.id ? visit(sent.id) : clearStream("sending", { sent })));
  const label = element("span", "", `Running: ${$("prompt").value}`);
  sent.row = element("li", "", label, show, button("Cancel", () => sent.request.abort()));
  return sent;
}

/** Sends the prompt. If the page's own stream is shown, cancels it once the gateway accepts the new request. */
async function send() {
  const body = await chatRequest(), replaced = shownSent();
  if (allSent.size >= MAX_SENT + Boolean(replaced)) {
    throw new Error(`${MAX_SENT} prompts are running. Cancel one, or wait for its end.`);
  }
  const sent = newSent();
  allSent.add(sent);
  if (replaced) showControls();
  else clearStream("sending", { sent });
  try {
    const response = await call("v1/chat/completions", { body, signal: sent.request.signal });
    sent.id = response.headers.get("Tailrace-Stream-Id");
    // The user may have switched to another stream in the meantime.
    const replaces = replaced && isShown(replaced);
    if (replaces) replaced.request.abort();
    if (replaces || isShown(sent)) visit(sent.id);
    // The view is drawn from the log. The response is drained only because disconnecting would cancel it.
    await response.body.pipeTo(new WritableStream());
  } catch (error) {
    if (!sent.id) showRefusal(sent, error);
  } finally {
    allSent.delete(sent);
    showControls();
  }
}

function showRefusal(sent, error) {
  const isCancelled = sent.request.signal.aborted;
  if (isShown(sent) && error.streamId) return visit(error.streamId, error.message);
  if (isShown(sent)) {
    setAddress(null);
    showState(isCancelled ? "cancelled" : "");
  }
  if (!isCancelled) setText($("problem"), error.message);
}

async function cancelShown() {
  const own = shownSent();
  if (own) own.request.abort();
  else await call(`${streamPath(shown.id)}/cancel`, { method: "POST" });
}
