// Draws one choice: its raw tokens, its clean events, and what the jail held.

const MAX_SPANS_LISTED = 200;
const GUARD_ACTIONS = { redact: "redacted a match", block: "ended the answer", flag: "flagged a match" };

/** Escapes spaces, line breaks, controls and direction marks, which would be invisible or reorder other tokens. */
function visible(text) {
  const names = { " ": "·", "\n": "↵", "\t": "⇥" };
  const escape = (char) => names[char] ?? `\\u{${char.codePointAt(0).toString(16)}}`;
  return text.replace(/[\s\p{Cc}\p{Cf}]/gu, escape) || "∅";
}

function pane(title, note, className) {
  const body = element("div", `pane ${className}`);
  Object.assign(body, { tabIndex: 0, role: "group", ariaLabel: title });
  return [element("div", "", element("h3", "", title, " ", element("small", "", note)), body), body];
}

function isJsonObject(text) {
  try {
    JSON.parse(text);
    return text.trimStart().startsWith("{");
  } catch {
    return false;
  }
}

class ChoiceView {
  tokens = [];
  // A span is a run of tokens after which the jail held text for one reason. It includes `from` and excludes `to`.
  spans = [];
  finish = null;
  #painted = 0;
  #block = null;
  #call = null;
  // Each item holds an event's position in the stream, and the node that shows it.
  #shown = [];

  constructor(index, opened) {
    this.began = opened.t;
    this.hidesReasoning = Boolean(opened.view.hide_reasoning);
    const [rawSide, raw] = pane("Raw tokens", `tokens lane ${opened.tokens_lane}`, "raw");
    const [cleanSide, clean] = pane("Clean stream", `clean lane ${opened.clean_lane}`, "clean");
    Object.assign(this, { raw, clean, jail: element("ol", "spans"), guards: element("ol", "guards") });
    this.guards.ariaLabel = "What the guards did";
    this.jail.ariaLabel = "Jailed spans";
    const title = opened.choices > 1 ? [element("h3", "choice", `Choice ${index}`)] : [];
    this.node = element("div", "", ...title, element("div", "sides", rawSide, cleanSide), this.guards, this.jail);
  }

  addToken(t, id, text) {
    const node = element("span", "token", id === null ? "•" : text === null ? `#${id}` : visible(text));
    const gap = this.tokens.length ? `, ${duration(t - this.tokens.at(-1).t)} after the last` : "";
    node.title = `Token ${this.tokens.length}, id ${id ?? "hidden"}, at ${duration(t - this.began)}${gap}`;
    this.tokens.push({ t, text, node });
    this.raw.append(node);
    if (text?.endsWith("\n")) this.raw.append(element("br"));
  }

  addEvent(kind, payload, place) {
    const show = (parent, node) => this.#shown.push({ place, node: parent.appendChild(node) });
    if (kind === "text" || kind === "reasoning") {
      this.endCall();
      if (!this.#block?.classList.contains(kind)) this.#beginText(kind);
      show(this.#block, new Text(payload));
    } else if (kind === "call") {
      this.endCall();
      this.#call = element("pre", "arguments");
      const head = element("div", "", element("b", "name", payload.name), element("small", "", payload.id));
      show(this.clean, (this.#block = element("div", "call", head, this.#call)));
    } else if (kind === "arguments") {
      if (this.#call) show(this.#call, new Text(payload));
    } else if (kind === "pooled") {
      const first = [...new Float32Array(Uint8Array.from(atob(payload.first), (char) => char.charCodeAt(0)).buffer)];
      const rest = payload.size > first.length ? `, … ${payload.size} numbers in all` : "";
      show(this.clean, element("p", "text", first.map((value) => value.toFixed(4)).join(", ") + rest));
    } else if (kind === "jail") {
      const { why, position } = payload;
      this.release(position - 1);
      if (why !== null) this.spans.push({ from: position - 1, to: Infinity, why, row: null });
    } else if (kind === "guard") {
      const note = `${payload.rule} ${GUARD_ACTIONS[payload.action]}, decided at token ${payload.position}`;
      this.guards.append(element("li", "", element("b", "", "Guard"), element("span", "", note)));
    } else if (kind === "finish") {
      const match = typeof payload.stop === "string" ? payload.stop : "";
      this.finish = payload;
      this.endCall();
      this.release(payload.tokens - 1);
      show(this.clean, element("p", "finish", `finish: ${payload.reason}${match && ` at ${JSON.stringify(match)}`}`));
    }
  }

  #beginText(kind) {
    this.clean.append((this.#block = element("p", kind)));
    if (kind !== "reasoning" || !this.hidesReasoning) return;
    this.#block.classList.add("withheld");
    this.#block.before(element("p", "remark", "The request hid the reasoning, so the client did not get this."));
  }

  /** Closes the open tool call, and marks it if its arguments are not a JSON object. */
  endCall() {
    if (this.#call && !isJsonObject(this.#call.textContent)) {
      this.#call.parentNode.classList.add("malformed");
      this.#call.after(element("p", "remark", "Malformed: the arguments are broken or cut off, and no JSON object."));
    }
    this.#call = null;
  }

  /** Strikes out the events from position `from` on. Returns whether there are any. */
  markUnsent(from) {
    const unsent = this.#shown.filter(({ place }) => place >= from);
    for (const { node } of unsent) {
      if (node instanceof Text) {
        if (!node.previousSibling?.classList?.contains("unsent")) node.before(element("span", "unsent"));
        node.previousSibling.append(node);
      } else node.classList.add("unsent");
    }
    return unsent.length > 0;
  }

  release(position) {
    const span = this.spans.at(-1);
    if (span?.to === Infinity) span.to = Math.max(position, span.from + 1);
  }

  /** Returns the tokens that the pipeline counted. An engine generates a few more after a stop string. */
  get counted() {
    return this.tokens.slice(0, this.finish?.tokens);
  }

  heldMs(span, now) {
    const last = this.finish ? Math.min(span.to, this.finish.tokens - 1) : span.to;
    return Math.max((this.tokens[last]?.t ?? now) - (this.tokens[span.from]?.t ?? now), 0);
  }

  /** Highlights jailed and surplus tokens. Tokens and events come from two lanes, so either may be ahead. */
  paint(now) {
    for (let index = this.#painted; index < this.spans.length; index++) {
      const span = this.spans[index];
      const held = this.tokens.slice(span.from, span.to);
      // The last token may have been painted before its release was known.
      for (const { node } of span.held ?? []) node.classList.remove("jailed");
      for (const { node } of (span.held = held)) node.classList.add("jailed");
      if (index < MAX_SPANS_LISTED) this.#list(span, now);
      if (index === this.#painted && span.to < this.tokens.length) this.#painted++;
    }
    for (const { node } of this.tokens.slice(this.finish?.tokens ?? Infinity)) {
      node.classList.add("surplus");
      node.title = "After the end: neither sent nor counted";
    }
  }

  #list(span, now) {
    span.row ??= this.jail.appendChild(element("li", "", element("b"), element("code"), element("span")));
    const [time, code, reason] = span.row.children;
    const text = span.held.slice(0, 40).map((token) => token.text ?? "•").join("");
    setText(time, `Jailed ${duration(this.heldMs(span, now))}`);
    setText(code, visible(text) + (span.held.length > 40 ? "…" : ""));
    setText(reason, `${plural(span.held.length, "token")} from ${span.from}: ${span.why}`);
  }
}
