// The scripts in this folder are joined into one module, this one first.

const READ_TIMEOUT_MS = 10_000;
const STREAM_ID = /\b[a-z]{1,16}[-_][a-z2-7]{32}\b/;
const $ = (id) => document.getElementById(id);

/** Strings among the children become text nodes, so no text is ever read as markup. */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Leaves an unchanged node alone, so that screen readers stay quiet and selections stay put. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Sets the node's children, unless they are already in place. Moving a child would take away its focus. */
function setChildren(node, children) {
  const shown = node.children;
  if (children.length !== shown.length || children.some((child, place) => child !== shown[place])) {
    node.replaceChildren(...children);
  }
}

/** Fills a description list with the values that are not empty. */
function fill(list, values) {
  const pairs = Object.entries(values).filter(([, value]) => value);
  setChildren(list, pairs.map(([name, value], place) => {
    const pair = list.children[place] ?? element("div", "", element("dt"), element("dd"));
    setText(pair.firstChild, name);
    setText(pair.lastChild, value);
    return pair;
  }));
}

function button(name, action) {
  const node = Object.assign(element("button", "", name), { type: "button" });
  node.addEventListener("click", action);
  return node;
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

function duration(ms) {
  if (!Number.isFinite(ms)) return "–";
  if (ms >= 1000) return `${(ms / 1000).toFixed(2)} s`;
  return `${Math.max(ms, 0).toFixed(ms < 10 ? 1 : 0)} ms`;
}

const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Calls the gateway. On an error, throws the gateway's own message, with the `streamId` if there is one. */
async function call(path, { body, signal, method = body ? "POST" : "GET" } = {}) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("The API key has a character that cannot be sent in a header.");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (typeof body === "string") headers["Content-Type"] = "application/json";
  const response = await fetch(path, { method, headers, body, signal }).catch((error) => {
    if (error.name === "TimeoutError") throw new Error("The gateway is not answering.");
    throw signal?.aborted ? error : new Error("The gateway cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw Object.assign(new Error(key ? "The API key is not valid." : "An API key is needed."), { isBadKey: true });
  }
  const answer = await response.json().catch(() => null);
  const error = new Error(answer?.error?.message ?? `The gateway answered ${response.status}.`);
  throw Object.assign(error, { streamId: answer?.error?.stream_id });
}

const readJson = async (path) => (await call(path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) })).json();
const postJson = async (path, body) => (await call(path, { body: JSON.stringify(body) })).json();

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const found = (rest + part.value).split("\n");
    rest = found.pop();
    yield* found.filter(Boolean);
  }
}
