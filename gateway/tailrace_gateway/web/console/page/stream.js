// Draws one stream from the lines of /console/streams/{id}.

const MAX_CHOICES_SHOWN = 32;
const MAX_SPANS_LISTED = 200;
const FENCES = { died: "The engine died", left: "The engine left", gap: "The engine skipped tokens" };

/** Spaces, line breaks, controls and direction marks would be invisible in a token, or reorder its neighbours. */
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

class ChoiceView {
  tokens = [];
  // Runs of tokens after which the jail held text: `from` up to, but without, `to`.
  spans = [];
  finish = null;
  #painted = 0;
  #block = null;
  #arguments = null;

  constructor(index, opened) {
    this.began = opened.t;
    const [rawSide, raw] = pane("Raw tokens", `tokens lane ${opened.tokens_lane}`, "raw");
    const [cleanSide, clean] = pane("Clean stream", `clean lane ${opened.clean_lane}`, "clean");
    Object.assign(this, { raw, clean, jail: element("ol", "spans") });
    this.jail.ariaLabel = "Jailed spans";
    const title = opened.choices > 1 ? [element("h3", "choice", `Choice ${index}`)] : [];
    this.node = element("div", "", ...title, element("div", "sides", rawSide, cleanSide), this.jail);
  }

  addToken(t, id, text) {
    const node = element("span", "token", text === null ? `#${id}` : visible(text));
    const gap = this.tokens.length ? `, ${duration(t - this.tokens.at(-1).t)} after the last` : "";
    node.title = `Token ${this.tokens.length}, id ${id}, at ${duration(t - this.began)}${gap}`;
    this.tokens.push({ t, text, node });
    this.raw.append(node);
    if (text?.endsWith("\n")) this.raw.append(element("br"));
  }

  addEvent(kind, payload) {
    if (kind === "text" || kind === "reasoning") {
      if (this.#block?.className !== kind) this.clean.append((this.#block = element("p", kind)));
      this.#block.append(payload);
    } else if (kind === "call") {
      this.#arguments = element("pre", "arguments");
      const head = element("div", "", element("b", "name", payload.name), element("small", "", payload.id));
      this.clean.append((this.#block = element("div", "call", head, this.#arguments)));
    } else if (kind === "arguments") {
      this.#arguments?.append(payload);
    } else if (kind === "pooled") {
      const first = [...new Float32Array(Uint8Array.from(atob(payload.first), (char) => char.charCodeAt(0)).buffer)];
      const rest = payload.size > first.length ? `, … ${payload.size} numbers in all` : "";
      this.clean.append(element("p", "text", first.map((value) => value.toFixed(4)).join(", ") + rest));
    } else if (kind === "jail") {
      if (payload.why === null) this.release(payload.position - 1);
      else this.spans.push({ from: payload.position - 1, to: Infinity, why: payload.why });
    } else if (kind === "finish") {
      this.finish = payload;
      this.release(payload.tokens - 1);
      const match = typeof payload.stop === "string" ? ` at ${JSON.stringify(payload.stop)}` : "";
      this.clean.append(element("p", "finish", `finish: ${payload.reason}${match}`));
    }
  }

  release(position) {
    const span = this.spans.at(-1);
    if (span?.to === Infinity) span.to = Math.max(position, span.from + 1);
  }

  /** The tokens that the pipeline counted. An engine runs on for a moment past a stop string. */
  get counted() {
    return this.tokens.slice(0, this.finish?.tokens);
  }

  heldMs(span, now) {
    const last = this.finish ? Math.min(span.to, this.finish.tokens - 1) : span.to;
    return Math.max((this.tokens[last]?.t ?? now) - (this.tokens[span.from]?.t ?? now), 0);
  }

  /** Tokens and events come from two lanes, so either may be ahead of the other. */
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
    span.node ??= this.jail.appendChild(element("li"));
    const text = span.held.slice(0, 40).map((token) => token.text ?? "?").join("");
    span.node.replaceChildren(
      element("b", "", `Jailed ${duration(this.heldMs(span, now))}`),
      element("code", "", visible(text) + (span.held.length > 40 ? "…" : "")),
      element("span", "", `${plural(span.held.length, "token")} from ${span.from}: ${span.why}`),
    );
  }
}

class StreamView {
  ending = null;
  #choices = [];
  #acceptedAt = NaN;
  #dropped = new Map();

  constructor(opened) {
    this.opened = opened;
    this.now = opened.t;
    for (let index = 0; index < Math.min(opened.choices, MAX_CHOICES_SHOWN); index++) {
      this.#choices.push(new ChoiceView(index, opened));
    }
    $("choices").replaceChildren(...this.#choices.map((choice) => choice.node));
    this.#mark(opened.t, `Opened by ${opened.gateway ?? "a replay"}`);
    if (opened.choices > MAX_CHOICES_SHOWN) this.#mark(opened.t, `Only ${MAX_CHOICES_SHOWN} choices are shown`);
    if (!opened.has_text) this.#mark(opened.t, "No live engine has this tokenizer, so tokens are shown as ids");
    this.#describe();
    this.#time();
  }

  add({ tokens, marks, events }) {
    const panes = this.#choices.flatMap((choice) => [choice.raw, choice.clean]);
    const atEnd = panes.filter((pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40);
    for (const [choice, t, id, text] of tokens) {
      this.#choices[choice]?.addToken(t, id, text);
      this.now = Math.max(this.now, t);
    }
    for (const mark of marks) this.#addMark(mark);
    for (const [choice, kind, payload] of events) {
      if (kind === "done" || kind === "error") this.#end(payload);
      else this.#choices[choice]?.addEvent(kind, payload);
    }
    for (const choice of this.#choices) choice.paint(this.ending?.t ?? this.now);
    for (const pane of atEnd) pane.scrollTop = pane.scrollHeight;
    this.#time();
  }

  get state() {
    if (!this.ending) return "running";
    return !this.ending.code ? "completed" : this.ending.code === "cancelled" ? "cancelled" : "failed";
  }

  #end(ending) {
    this.ending = ending;
    this.#mark(ending.t, this.state === "failed" ? `${ending.code}: ${ending.message}` : (ending.message ?? "Completed"));
  }

  #addMark(mark) {
    if (mark.type === "accepted") {
      if (Number.isNaN(this.#acceptedAt)) this.#acceptedAt = mark.t;
      this.#mark(mark.t, `Accepted by ${mark.engine ?? "a replay"}`);
    } else if (mark.type === "fenced") {
      this.#mark(mark.t, `${FENCES[mark.reason]}; attempt ${mark.attempt + 1} goes to ${mark.engine}`);
      this.#choices.forEach((choice, index) => {
        if (choice.finish && choice.finish.tokens <= mark.positions[index]) return;
        const fence = element("span", "fence", `attempt ${mark.attempt + 1}`);
        choice.raw.insertBefore(fence, choice.tokens[mark.positions[index] ?? 0]?.node ?? null);
      });
    } else if (mark.type === "dropped") {
      const seen = this.#dropped.get(mark.attempt) ?? { tokens: 0, node: this.#mark(mark.t, "") };
      seen.tokens += mark.tokens;
      seen.node.textContent = `Dropped ${plural(seen.tokens, "token")} of attempt ${mark.attempt}`;
      this.#dropped.set(mark.attempt, seen);
    }
  }

  #mark(t, text) {
    const node = element("span", "", text);
    const item = element("li", "", element("time", "", duration(t - this.opened.t)), node);
    item.dataset.t = t;
    $("marks").insertBefore(item, [...$("marks").children].find((other) => other.dataset.t > t) ?? null);
    return node;
  }

  #describe() {
    const { opened } = this;
    const { tool_parser, reasoning_parser, stop } = opened.parsing;
    fill($("facts"), {
      Model: `${opened.model} (${opened.api}${opened.replayed ? ", replayed" : ""})`,
      Started: new Date(opened.t).toISOString(),
      Parsers: [tool_parser, reasoning_parser].filter(Boolean).join(", "),
      Stop: stop.map((text) => JSON.stringify(text)).join(" "),
      Key: opened.key_name,
      User: opened.user,
      "Request id": opened.x_request_id,
      Trace: opened.traceparent,
    });
  }

  #time() {
    const { t } = this.opened, { prompt_tokens } = this.ending?.usage ?? this.opened;
    const now = this.ending?.t ?? this.now;
    const runs = this.#choices.map((choice) => choice.counted).filter((tokens) => tokens.length);
    const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
    const later = sum(runs, (tokens) => tokens.filter((token) => token.t > tokens[0].t).length);
    const output = this.ending?.usage.completion_tokens ?? sum(runs, (tokens) => tokens.length);
    fill($("timings"), {
      Queued: duration(this.#acceptedAt - t),
      "First token": duration(Math.min(...runs.map((tokens) => tokens[0].t)) - t),
      "Per token": duration(sum(runs, (tokens) => tokens.at(-1).t - tokens[0].t) / later),
      Jailed: duration(sum(this.#choices, (choice) => sum(choice.spans, (span) => choice.heldMs(span, now)))),
      Total: duration(now - t),
      "Tokens in / out": `${prompt_tokens} / ${output}`,
    });
  }
}

function fill(list, values) {
  const pair = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  list.replaceChildren(...Object.entries(values).filter(([, value]) => value).map(pair));
}
