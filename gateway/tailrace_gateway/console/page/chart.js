// Draws stacked bars as inline SVG.

const CHART = { height: 260, left: 64, right: 8, top: 10, bottom: 24, labelWidth: 90 };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Returns round values from 0 to at least `most`, which are at least `smallest` apart. */
function axisTicks(most, smallest) {
  const rough = Math.max((most || 1) / 4, smallest), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  return Array.from({ length: Math.max(Math.ceil(most / step), 1) + 1 }, (_, place) => place * step);
}

/** Each series has a `name`, a `color` class, and one of its `values` for each label. */
function barChart({ width, title, labels, series, measure }) {
  const { height, left, right, top, bottom, labelWidth } = CHART;
  const sums = labels.map((_, place) => series.reduce((sum, { values }) => sum + values[place], 0));
  const ticks = axisTicks(Math.max(...sums), measure.smallest), slot = (width - left - right) / labels.length;
  const y = (value) => height - bottom - (value / ticks.at(-1)) * (height - top - bottom);
  const chart = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title });
  for (const tick of ticks) {
    chart.append(
      shape("line", { x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
      shape("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, measure.short(tick)),
    );
  }
  const every = Math.ceil(labelWidth / slot), barWidth = Math.min(slot * 0.8, 80);
  labels.forEach((label, place) => {
    const middle = left + slot * (place + 0.5);
    if ((labels.length - 1 - place) % every === 0) {
      chart.append(shape("text", { x: Math.min(middle, width - 24), y: height - 6, "text-anchor": "middle" }, label));
    }
    let below = 0;
    for (const { name, color, values } of series.filter(({ values }) => values[place])) {
      const above = below + values[place], tip = shape("title", {}, `${name}, ${label}: ${measure.exact(values[place])}`);
      const box = { x: middle - barWidth / 2, y: y(above), width: barWidth, height: y(below) - y(above) };
      chart.append(shape("rect", { class: color, ...box }, tip));
      below = above;
    }
  });
  return chart;
}
