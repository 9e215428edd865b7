// Draws one stream from the lines of /console/streams/{id}.

const MAX_CHOICES_SHOWN = 32;
const FENCES = { died: "The engine died", left: "The engine left", gap: "The engine skipped tokens" };

class StreamView {
  ending = null;
  // This is the error that the client received, if any.
  told = null;
  #choices = [];
  #events = 0;
  // While the stream is followed live, this is the gateway's clock minus the page's.
  #clockLead = null;
  // This is set if no gateway has said what the client got.
  #unconfirmed = null;
  #isAccepted = false;
  // The current attempt has no slot yet. `#slotAt` is when any attempt first had one.
  #isWaiting = true;
  #slotAt = Infinity;
  // This is the timeline's note of a dead engine, until the stream moves or the engine is back.
  #lostNote = null;
  #dropped = new Map();
  // The log gives a hand-over a new attempt, but the page numbers only those that follow a fault.
  #handOvers = 0;

  constructor(opened) {
    this.opened = opened;
    this.now = opened.t;
    for (let index = 0; index < Math.min(opened.choices, MAX_CHOICES_SHOWN); index++) {
      this.#choices.push(new ChoiceView(index, opened));
    }
    $("choices").replaceChildren(...this.#choices.map((choice) => choice.node));
    if (opened.answer_only) this.#mark(opened.t, "The log no longer has this stream, so only its stored answer is shown");
    else this.#mark(opened.t, `Opened by ${opened.gateway ?? "a replay"}`);
    if (opened.choices > MAX_CHOICES_SHOWN) this.#mark(opened.t, `Only ${MAX_CHOICES_SHOWN} choices are shown`);
    if (!opened.has_text && !opened.answer_only) this.#mark(opened.t, "No live engine has this tokenizer, so tokens are shown as ids");
    if (opened.guarding?.changes_text) this.#mark(opened.t, "Guards apply, so the raw tokens are hidden");
    for (const [rule, hits] of Object.entries(opened.guarding?.input_hits ?? {})) {
      this.#mark(opened.t, `The guard ${rule} had ${plural(hits, "hit")} in the input`);
    }
    this.#describe();
    this.#time();
  }

  add({ tokens, marks, events, now, lost_engine }) {
    if (now) this.#clockLead = now - performance.now();
    const panes = this.#choices.flatMap((choice) => [choice.raw, choice.clean]);
    const atEnd = panes.filter((pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40);
    for (const [choice, t, id, text] of tokens) {
      this.#choices[choice]?.addToken(t, id, text);
      this.now = Math.max(this.now, t);
    }
    for (const mark of marks) this.#addMark(mark);
    if (now) this.#noteLostEngine(lost_engine, now);
    for (const [choice, kind, payload] of events) {
      if (kind === "done" || kind === "error") this.#end(payload);
      else this.#choices[choice]?.addEvent(kind, payload, this.#events);
      this.#events++;
    }
    this.tick();
    for (const pane of atEnd) pane.scrollTop = pane.scrollHeight;
  }

  /** Advances the clock and redraws, even when no token has arrived. */
  tick() {
    if (this.#clockLead !== null) this.now = Math.max(this.now, performance.now() + this.#clockLead);
    for (const choice of this.#choices) choice.paint(this.#until);
    this.#time();
  }

  /** Stops following the stream, and shows the error that the client received, if any. */
  close(told = null, unconfirmed = null) {
    this.#clockLead = null;
    this.told = told;
    this.#unconfirmed = unconfirmed;
    if (told) this.#showTold(told);
    if (unconfirmed) this.#showUnconfirmed(unconfirmed);
    this.tick();
  }

  /** Returns the state of a stream that has not ended. */
  get activity() {
    return this.#lostNote ? "stalled" : this.#isWaiting ? "waiting" : "running";
  }

  /** Returns the stream's state as the client saw it. */
  get state() {
    const last = this.told ?? this.#unconfirmed?.error ?? this.ending;
    if (!last) return "partial";
    if (!last.code && this.#unconfirmed && !this.opened.detached) return "unconfirmed";
    return !last.code ? "completed" : last.code === "cancelled" ? "cancelled" : "failed";
  }

  get #until() {
    return this.ending?.t ?? this.told?.t ?? this.now;
  }

  #end(ending) {
    this.ending = ending;
    for (const choice of this.#choices) choice.endCall();
    const isFailure = ending.code && ending.code !== "cancelled";
    this.#mark(ending.t, isFailure ? `${ending.code}: ${ending.message}` : (ending.message ?? "The engine finished"));
  }

  #showTold({ t, status, code, message, events }) {
    const sentences = [code === "cancelled" ? message : `The client was told: ${message} (${code}, ${status})`];
    if (this.#choices.filter((choice) => choice.markUnsent(events)).length) {
      sentences.push("It did not get what is struck through in the clean stream.");
    }
    if (this.ending?.code !== code) {
      this.#mark(t, code === "cancelled" ? "The client left" : `The client was told ${code}`);
      if (!this.ending) sentences.push("The pipeline has not ended the stream yet.");
      else if (!this.ending.code) sentences.push("The engine finished anyway.");
    }
    $("told").replaceChildren(...sentences.map((sentence) => element("p", "", sentence)));
  }

  #showUnconfirmed({ error }) {
    const sentences = [
      error ? `The stream ended with an error: ${error.message} (${error.code})` : "The engine finished.",
      "Its gateway has not confirmed what the client got. That may be only a part of what is shown, without the end.",
    ];
    if (this.opened.detached) sentences.push("The answer is stored, so a client can still fetch it.");
    $("told").replaceChildren(...sentences.map((sentence) => element("p", "", sentence)));
  }

  #noteLostEngine(engine, now) {
    if (engine) this.#lostNote ??= this.#mark(now, `${engine} is not heard from; the stream waits for another engine`);
    else this.#forgetLostEngine();
  }

  #forgetLostEngine() {
    this.#lostNote?.parentNode.remove();
    this.#lostNote = null;
  }

  #addMark(mark) {
    if (mark.type === "accepted") {
      this.#mark(mark.t, `${mark.waits ? "Waiting for a slot of" : "Started by"} ${mark.engine ?? "a replay"}`);
      this.#isAccepted = true;
      this.#isWaiting = mark.waits;
      if (!mark.waits) this.#slotAt = Math.min(this.#slotAt, mark.t);
    } else if (mark.type === "fenced") {
      this.#isWaiting = true;
      this.#forgetLostEngine();
      if (mark.reason === "prefilled") {
        this.#handOvers++;
        this.#mark(mark.t, `The prompt is read, and handed over to ${mark.engine}`);
        return;
      }
      const attempt = `attempt ${mark.attempt + 1 - this.#handOvers}`;
      this.#mark(mark.t, `${FENCES[mark.reason]}; ${attempt} goes to ${mark.engine}`);
      this.#choices.forEach((choice, index) => {
        if (choice.finish && choice.finish.tokens <= mark.positions[index]) return;
        const fence = element("span", "fence", attempt);
        choice.raw.insertBefore(fence, choice.tokens[mark.positions[index] ?? 0]?.node ?? null);
      });
    } else if (mark.type === "dropped") {
      const seen = this.#dropped.get(mark.attempt) ?? { tokens: 0, node: this.#mark(mark.t, "") };
      seen.tokens += mark.tokens;
      seen.node.textContent = `Dropped ${plural(seen.tokens, "token")} of attempt ${mark.attempt - this.#handOvers}`;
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
      Guards: opened.guarding?.rules.join(", "),
      Key: opened.key_name,
      User: opened.user,
      "Request id": opened.x_request_id,
      Trace: opened.traceparent,
    });
  }

  #time() {
    const { t } = this.opened, { prompt_tokens } = this.ending?.usage ?? this.opened;
    const now = this.#until;
    const runs = this.#choices.map((choice) => choice.counted).filter((tokens) => tokens.length);
    const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
    const later = sum(runs, (tokens) => tokens.filter((token) => token.t > tokens[0].t).length);
    const output = this.ending?.usage.completion_tokens ?? sum(runs, (tokens) => tokens.length);
    fill($("timings"), {
      Queued: duration(this.#isAccepted || this.#clockLead !== null ? Math.min(this.#slotAt, now) - t : NaN),
      "First token": duration(Math.min(...runs.map((tokens) => tokens[0].t)) - t),
      "Per token": duration(sum(runs, (tokens) => tokens.at(-1).t - tokens[0].t) / later),
      Jailed: duration(sum(this.#choices, (choice) => sum(choice.spans, (span) => choice.heldMs(span, now)))),
      Total: duration(now - t),
      "Tokens in / out": `${prompt_tokens} / ${output}`,
    });
  }
}
