// Splits one stay in the jail by its reasons.
//
// The pipeline says why the jail began to hold text, and when it was empty again. It cannot say more: events are
// numbered, and workers of two releases must number them alike. So later reasons are worked out from the text, and
// given in the words of the pipeline's `held()`.

const WHY = {
  stop: "may begin a stop string",
  newlines: "newlines, which are layout if the reasoning ends here",
  space: "whitespace, which may be only layout",
  character: "part of a character",
  marker: "may begin a marker or a call",
  inCall: "may be a marker that ends a value or the call",
  untyped: "a value that needs its end to be given a type",
  draft: "a call inside reasoning, which is real only if the turn ends with it",
};
const PARSER_DOUBTS = [WHY.marker, WHY.inCall, WHY.untyped, WHY.draft];

function beginsStop(text, stops) {
  return stops.some((stop) => {
    let at = text.indexOf(stop[0], text.length - stop.length + 1);
    while (at >= 0 && !stop.startsWith(text.slice(at))) at = text.indexOf(stop[0], at + 1);
    return at >= 0;
  });
}

/** Some reasons tell which part of the turn is being read. Otherwise the nearest event does. */
function partOfTurn(reasons, nearKind) {
  const has = (...some) => some.some((reason) => reasons.includes(reason));
  if (has(WHY.stop)) return "text";
  if (has(WHY.inCall, WHY.untyped)) return "call";
  if (has(WHY.newlines, WHY.draft)) return "reasoning";
  return nearKind === "call" && has(WHY.marker) ? "text" : nearKind;
}

/**
 * Returns `{start, why}` for each run of `tokens`, which are the held ones and follow the text `before`. `why` is the
 * pipeline's reason for the first. `said` is the content or reasoning that left the jail meanwhile, and `nearKind`
 * its kind or, without any, that of the event before.
 */
function reasonRuns(before, tokens, { why, said, nearKind }, { stops, callClose }) {
  const runs = [{ start: 0, why }], reasons = why.split("; ");
  if (tokens.some((token) => token.text === null)) return runs;
  const hasClosed = callClose && (before + (tokens[0]?.text ?? "")).trimEnd().endsWith(callClose);
  let part = partOfTurn(reasons, nearKind === "call" && hasClosed ? "text" : nearKind);
  let doubt = reasons.findLast((reason) => PARSER_DOUBTS.includes(reason));
  let text = tokens[0]?.text ?? "", isSpace = reasons.includes(WHY.space), doubtAt = 0, judgedAt = text.length;
  for (let place = 1; place < tokens.length; place++) {
    const token = tokens[place], next = tokens[place + 1];
    text += token.text;
    // The jail is judged once per step.
    if (next?.t === token.t) continue;
    const news = text.slice(judgedAt);
    if (part === "call" && callClose && text.slice(-news.length - callClose.length).includes(callClose)) {
      [part, doubt, doubtAt] = ["text", undefined, 0];
      isSpace = !text.slice(text.lastIndexOf(callClose) + callClose.length).trim();
    } else isSpace &&= !news.trim();
    // Text that looked like a marker may have been none, and only then can it be held for another reason.
    const isPlain = !doubt || said.includes(text.slice(doubtAt).replace(/\n+$/, ""));
    let reason;
    if (token.text.endsWith("�") && (next?.text.startsWith("�") ?? true)) reason = WHY.character;
    else if (isSpace) reason = WHY.space;
    else if (isPlain && part === "text" && beginsStop(text, stops)) reason = WHY.stop;
    else if (isPlain && part === "reasoning" && text.endsWith("\n")) reason = WHY.newlines;
    else {
      if (!doubt) doubtAt = judgedAt;
      reason = doubt ??= part === "call" ? WHY.inCall : WHY.marker;
    }
    if (reason === WHY.stop || reason === WHY.newlines) doubt = undefined;
    if (!runs.at(-1).why.split("; ").includes(reason)) runs.push({ start: place, why: reason });
    judgedAt = text.length;
  }
  return runs;
}
