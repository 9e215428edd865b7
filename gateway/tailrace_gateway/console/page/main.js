// Binds the page's controls to their handlers, and polls for updates.

const POLL_MS = 2000;
const STREAM_ID = /\b[a-z]{1,16}[-_][a-z2-7]{32}\b/;
let keyInUse = "";

function showProblem(error) {
  setText($("problem"), error.message);
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

function useKey() {
  if (keyInUse !== $("key").value) clearQueue();
  keyInUse = $("key").value;
  refreshCluster();
  refreshQueue();
  inspectLinked();
}

/** Polls one view. Each view has its own loop, so that a slow reply does not leave the others stale. */
async function keepFresh(refresh) {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  await refresh();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (!document.hidden) await refresh();
  }
}

onSubmit("ask", () => send().catch(showProblem));
onSubmit("find", () => {
  // Users often paste an id together with its quotes, or with the whole error message.
  const text = $("stream-id").value;
  visit(text.match(STREAM_ID)?.[0] ?? (text.trim() || "-"));
});
onSubmit("key-form", useKey);
// Requests use whatever key is in the field, so reload on blur to avoid showing another key's stream.
$("key").addEventListener("blur", () => keyInUse === $("key").value || useKey());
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
addEventListener("hashchange", inspectLinked);
inspectLinked();
for (const refresh of [refreshCluster, refreshQueue, checkDeleted]) keepFresh(refresh);
