// Binds the page's controls to their handlers, and polls for updates.

const POLL_MS = 2000;
const NO_STREAM_ID =
  "No such stream: that text has no stream's id. A request that was refused never had one, so look for it under Requests.";
let keyInUse = "";

function showProblem(error) {
  setText($("problem"), error.message);
}

const hasNewKey = () => keyInUse !== $("key").value;

function useKey() {
  if (hasNewKey()) setCaller(null);
  keyInUse = $("key").value;
  refreshCluster();
  inspectLinked();
}

/** Polls one view. Each view has its own loop, so that a slow reply does not leave the others stale. */
async function keepFresh(refresh, pollMs = POLL_MS) {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  await refresh();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, pollMs));
    if (!document.hidden) await refresh();
  }
}

onSubmit("ask", () => {
  if (hasNewKey()) useKey();
  send().catch(showProblem);
});
// Leaving the key's field loads the model's fields, which would move the button away in the middle of the click.
$("send").addEventListener("mousedown", (event) => hasNewKey() && event.preventDefault());
onSubmit("find", () => {
  // Users often paste an id together with its quotes, or with the whole error message.
  const id = $("stream-id").value.match(STREAM_ID)?.[0];
  if (id) return visit(id);
  setAddress(null);
  clearStream("");
  setText($("problem"), NO_STREAM_ID);
});
onSubmit("key-form", useKey);
// Requests use whatever key is in the field, so reload on blur to avoid showing another key's stream.
$("key").addEventListener("blur", () => hasNewKey() && useKey());
$("ask").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("ask").requestSubmit();
});
$("cancel").addEventListener("click", () => {
  cancelShown().catch(showProblem);
  $("send").focus({ preventScroll: true });
});
$("example").addEventListener("click", () => {
  for (const [id, value] of Object.entries(EXAMPLE)) $(id).value = value;
});
$("model").addEventListener("change", showModelFields);
for (const tab of document.querySelectorAll("nav button")) tab.addEventListener("click", () => showPage(tab.value));
addEventListener("hashchange", () => {
  if (location.hash && $("stream").hidden) showPage("requests");
  inspectLinked();
});
showPage(page);
inspectLinked();
for (const refresh of [refreshCluster, checkDeleted]) keepFresh(refresh);
for (const { refresh, pollMs } of Object.values(PAGES)) keepFresh(refresh, pollMs);
