// The forms.

const LIMITS = {
  length: "The stream is too long to show whole.",
  bytes: "The console has read all that it may of these lanes.",
  time: "The console follows a stream for ten minutes; inspect it again to go on.",
};
const EXAMPLE = {
  prompt: "What is the weather in Oslo?",
  script:
    "<think>\nThe user wants the weather, and I have a tool for that.\n</think>\n\nLet me look it up.\n" +
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
  tools: JSON.stringify([
    {
      type: "function",
      function: { name: "get_weather", parameters: { type: "object", properties: { city: { type: "string" } } } },
    },
  ]).replace(/([,:])/g, "$1 "),
  stop: "",
};
let inspection = new AbortController();
let sending = new AbortController();

function showState(state) {
  setText($("state"), state);
  $("state").dataset.state = state;
}

function clearStream(state) {
  inspection.abort();
  inspection = new AbortController();
  $("view").hidden = true;
  for (const id of ["choices", "marks", "facts", "timings"]) $(id).replaceChildren();
  $("empty").hidden = Boolean(state);
  setText($("problem"), "");
  showState(state);
}

async function inspect(id) {
  clearStream("searching");
  const { signal } = inspection;
  $("stream-id").value = id;
  history.replaceState(null, "", `#${encodeURIComponent(id)}`);
  let view = null;
  try {
    for await (const text of lines(await call(`console/streams/${encodeURIComponent(id)}`, { signal }))) {
      if (signal.aborted) return;
      const line = JSON.parse(text);
      if (line.type === "opened") view = new StreamView(line);
      else if (line.type === "news") view.add(line);
      else if (line.type === "end") {
        showState(view.ending ? view.state : "partial");
        if (line.limit) setText($("problem"), `${LIMITS[line.limit]} \`tailrace record\` saves all of it.`);
        return;
      }
      $("view").hidden = false;
      showState("running");
    }
    throw new Error("The connection broke.");
  } catch (error) {
    if (signal.aborted) return;
    showState(view ? "partial" : "");
    setText($("problem"), view ? "The connection broke. Inspect the stream again to go on." : error.message);
  }
}

function imagePart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function chatRequest() {
  const text = $("prompt").value, files = $("images-field").hidden ? [] : [...$("images").files];
  const content = files.length ? [...(await Promise.all(files.map(imagePart))), { type: "text", text }] : text;
  const body = { model: $("model").value, messages: [{ role: "user", content }], stream: true };
  if ($("max-tokens").value) body.max_tokens = $("max-tokens").valueAsNumber;
  if ($("temperature").value) body.temperature = $("temperature").valueAsNumber;
  const stops = $("stop").value.split("\n").filter(Boolean);
  const unescape = (text) => text.replace(/\\([n\\])/g, (_, char) => (char === "n" ? "\n" : char));
  if (stops.length) body.stop = stops.map(unescape);
  if (isScripted()) body.engine_options = { text: $("script").value || null, step_ms: Number($("step").value) };
  try {
    if ($("tools").value.trim()) body.tools = [JSON.parse($("tools").value)].flat();
  } catch (error) {
    $("tools").focus();
    throw new Error(`The tools are not JSON: ${error.message}`);
  }
  return JSON.stringify(body);
}

/** An ordinary chat request. Its answer is read only for the id, and because hanging up would cancel it. */
async function send() {
  sending.abort();
  const { signal } = (sending = new AbortController());
  clearStream("sending");
  $("cancel").disabled = false;
  let id = null;
  try {
    for await (const line of lines(await call("v1/chat/completions", { body: await chatRequest(), signal }))) {
      if (id || !line.startsWith("data: {")) continue;
      id = JSON.parse(line.slice("data: ".length)).id;
      if (id) inspect(id);
    }
  } catch (error) {
    if (id || signal !== sending.signal) return;
    showState(signal.aborted ? "cancelled" : "");
    if (!signal.aborted) setText($("problem"), error.message);
  } finally {
    if (signal === sending.signal) $("cancel").disabled = true;
  }
}

function inspectLinked() {
  if (/^#[\w-]+$/.test(location.hash)) inspect(location.hash.slice(1));
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("ask", send);
// An id is often copied with the quotes round it.
onSubmit("find", () => inspect($("stream-id").value.replace(/^[\s"']+|[\s"',]+$/g, "") || "-"));
onSubmit("key-form", () => {
  clearStream("");
  refreshCluster();
  refreshQueue();
  inspectLinked();
});
$("ask").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("ask").requestSubmit();
});
$("cancel").addEventListener("click", () => {
  sending.abort();
  $("send").focus();
});
$("example").addEventListener("click", () => {
  for (const [id, value] of Object.entries(EXAMPLE)) $(id).value = value;
});
$("model").addEventListener("change", showModelFields);
addEventListener("hashchange", inspectLinked);
inspectLinked();

for (;;) {
  if (!document.hidden || clusterText === null) await Promise.all([refreshCluster(), refreshQueue()]);
  await new Promise((resolve) => setTimeout(resolve, CLUSTER_POLL_MS));
}
