// Ties the page's controls to the rest, and keeps it up to date.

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

/** Each has its own loop, so that one that waits for an answer does not leave the others stale. */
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
  // An id is often copied with the quotes, or the whole error, round it.
  const text = $("stream-id").value;
  visit(text.match(STREAM_ID)?.[0] ?? (text.trim() || "-"));
});
onSubmit("key-form", useKey);
// Every request takes the key that is in the field, so leaving the field must not leave another key's stream shown.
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
