// The Usage page: a chart over time, and the totals of each team, model or user.

const BUCKET_S = { "1m": 60, "1h": 3600, "1d": 86_400 };
const COLORS = 8, MAX_TOTALS_SHOWN = 200;
const compact = (number) => number.toLocaleString("en-US", { notation: "compact" });
const tokensOf = (total) => total.prompt_tokens + total.completion_tokens;
const MEASURES = {
  tokens: { of: tokensOf, exact: (number) => `${whole(number)} tokens`, short: compact, smallest: 1 },
  requests: { of: (total) => total.requests, exact: (number) => plural(number, "request"), short: compact, smallest: 1 },
  cost: { of: (total) => total.cost, exact: dollars, short: (n) => (n < 100 ? dollars(n) : `$${compact(n)}`), smallest: 1e-6 },
};
const SUMMED = ["requests", "failed", "unpriced", "prompt_tokens", "cached_tokens", "completion_tokens", "cost"];

/** Returns the start of each bucket in the chosen range. The first changes rarely, so polling does not fill the audit log. */
function chosenBuckets() {
  const [count, width] = $("usage-range").value.split(" "), size = BUCKET_S[width];
  const length = count === "month" ? new Date().getUTCDate() : Number(count), last = Math.floor(Date.now() / 1000 / size);
  return { width, starts: Array.from({ length }, (_, place) => (last - length + 1 + place) * size) };
}

async function loadTotals() {
  const { width, starts } = chosenBuckets(), group = $("usage-group").value;
  const query = new URLSearchParams({ since: starts[0], bucket_width: width, group_by: group });
  return { width, starts, group, totals: (await readJson(scoped(`usage?${query}`))).data };
}

function addUp(totals) {
  return Object.fromEntries(SUMMED.map((name) => [name, totals.reduce((sum, total) => sum + total[name], 0)]));
}

function drawTotals({ width, starts, group, totals }) {
  const measure = MEASURES[$("usage-measure").value], all = addUp(totals);
  const groups = [...Map.groupBy(totals, (total) => total[group])]
    .map(([name, own]) => ({ id: JSON.stringify(name), name: name ?? `(no ${group})`, own, ...addUp(own) }))
    .sort((a, b) => measure.of(b) - measure.of(a))
    .map((one, place) => ({ ...one, color: `color-${Math.min(place, COLORS - 1)}` }));
  // The groups that share the last color are drawn as one.
  const series = [...Map.groupBy(groups, (one) => one.color)].map(([color, members]) => {
    const byStart = Map.groupBy(members.flatMap((one) => one.own), (total) => total.start_time);
    const values = starts.map((start) => measure.of(addUp(byStart.get(start) ?? [])));
    return { color, values, name: members.length > 1 ? `${members.length} others` : members[0].name };
  });
  const style = width === "1d" ? { month: "short", day: "numeric", timeZone: "UTC" } : { timeStyle: "short", hourCycle: "h23" };
  const labels = starts.map((start) => new Date(start * 1000).toLocaleString([], style));
  const title = `${$("usage-measure").selectedOptions[0].text} by ${group}, over time`;
  const chart = barChart({ width: $("chart").clientWidth, title, labels, series, measure });
  if (!chart.isEqualNode($("chart").firstChild)) $("chart").replaceChildren(chart);
  fill($("usage-sums"), { Requests: whole(all.requests), Failed: whole(all.failed), Tokens: whole(tokensOf(all)), Cost: costOf(all) });
  setText($("usage-grouped"), $("usage-group").selectedOptions[0].text);
  drawRows($("usage-rows"), groups.slice(0, MAX_TOTALS_SHOWN), (one) => [
    [element("i", `swatch ${one.color}`), one.name],
    ...[one.requests, one.failed, one.prompt_tokens, one.cached_tokens, one.completion_tokens].map(whole),
    costOf(one),
  ]);
  return [
    !totals.length && "No request that began in this time has ended.",
    all.unpriced && `The cost leaves out ${plural(all.unpriced, "request")} whose model had no price.`,
    groups.length > MAX_TOTALS_SHOWN && `The table has the largest ${MAX_TOTALS_SHOWN} of ${groups.length}.`,
  ].filter(Boolean).join(" ");
}

const costOf = ({ cost, requests, unpriced }) => (requests && requests === unpriced ? "no price" : dollars(cost));

PAGES.usage = {
  refresh: refresher("totals", loadTotals, drawTotals),
  pollMs: 10_000,
  clear() {
    for (const id of ["chart", "usage-sums"]) $(id).replaceChildren();
    drawRows($("usage-rows"), []);
  },
};
$("usage-choices").addEventListener("change", () => PAGES.usage.refresh());
