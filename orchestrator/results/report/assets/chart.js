// Charts. Shapes are SVG that stretches to its box, and labels are HTML, so a new width or theme needs no redrawing.

// A value that lies this many times the usual spread outside it would flatten all the others.
const FAR_OUT = 8;

function shapes(paths) {
  const make = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const svg = make("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  svg.append(...paths.filter(([, d]) => d).map(([name, d]) => make("path", { class: name, d })));
  return svg;
}

// A line with round ends and no length stays a circle, however the SVG is stretched.
const dotsPath = (points) => points.map((point) => `M${point}h0`).join("");
const linePath = (points, steps) => points.map((point, at) => point && (points[at - 1] ? `${steps ? `H${point[0]}` : ""}L${point}` : `M${point}h0`)).join("");
const placed = (className, style, ...children) => element("span", { className, style }, children);
const key = (kind, ...children) => element("li", { className: slug(kind) }, children);
const nearest = (values, value) => values.reduce((best, each, at) => (Math.abs(each - value) < Math.abs(values[best] - value) ? at : best), 0);

function rangeOf(values) {
  const sorted = values.filter((value) => value != null).sort((a, b) => a - b);
  const tenth = sorted.length > 3 ? Math.ceil(sorted.length / 10) : 0;
  const [low, high] = [sorted[tenth], sorted.at(-1 - tenth)];
  const reach = high > low ? FAR_OUT * Math.max(high - low, Math.abs(high) / 2) : Infinity;
  const usual = sorted.filter((value) => value >= low - reach && value <= high + reach);
  return [usual[0] ?? 0, usual.at(-1) ?? 0];
}

// Round values, from the lowest up, that span the range.
function roundTicks([low, high]) {
  const least = (high - low || Math.abs(high) || 1) / 4;
  const step = [1, 2, 2.5, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(2, Math.ceil(high / step) - first + 1) }, (_, at) => +((first + at) * step).toPrecision(12));
}

function multiples(from, to, step) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => (first + at) * step);
}

function dateTicks(from, to) {
  const step = [1, 2, 7, 14].map((days) => days * DAY).find((each) => to - from <= 7 * each);
  if (step) return multiples(from, to, step).map((at) => [at, dateText(at, { month: "short", day: "numeric" })]);
  const months = multiples(from, to, DAY).filter((at) => new Date(1000 * at).getUTCDate() === 1);
  return months.filter((_, at) => at % Math.ceil(months.length / 6) === 0).map((at) => [at, dateText(at, { month: "short", year: "numeric" })]);
}

const wholeTicks = (from, to) => multiples(from, to, Math.ceil((to - from) / 7)).map((at) => [at, String(at)]);

// Ticks are [percent, text].
const axis = (ticks) => div(`axis ${ticks.length > 4 ? "dense" : ""}`, ticks.map(([at, text]) => placed("", `--at: ${at}`, text)));

// Lets a mouse, a finger and the arrow keys choose one of `count` things in a plot. `at` takes percentages of the plot.
function choosable(plot, { label, count, at, show, first }) {
  let chosen = first;
  const choose = (index) => show((chosen = Math.max(0, Math.min(count - 1, index))));
  Object.assign(plot, { tabIndex: 0, role: "group", ariaLabel: `${label}. The arrow keys step through it.` });
  plot.onpointerdown = plot.onpointermove = (event) => choose(at(...within(plot, event)));
  plot.onkeydown = ({ key: name, altKey, metaKey }) => {
    const index = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: count - 1 }[name];
    if (index === undefined || altKey || metaKey) return true;
    choose(index);
    return false;
  };
  choose(first);
  return choose;
}

function within(plot, { clientX, clientY }) {
  const box = plot.getBoundingClientRect();
  return [(100 * (clientX - box.left)) / box.width, (100 * (clientY - box.top)) / box.height];
}

// `series` are { name, kind, values, dots, steps, aside }, where the values at the positions in `aside` do not set the scale.
// `marks` are { x, kind, text }. `tell` adds to what is said of a point, and what lies from `ahead` on is shaded.
function lineChart({ title, note, xs, series, marks = [], xTicks = dateTicks, xText = moment, tell, ahead, first = xs.length - 1, fromZero }) {
  const range = rangeOf(series.flatMap(({ values, aside }) => values.filter((_, at) => !aside?.includes(at))));
  const ticks = roundTicks(fromZero ? [0, range[1]] : range);
  const marked = Map.groupBy(marks.filter((mark) => mark.x > xs[0] - DAY), (mark) => mark.x);
  // A night that a check stopped has a mark and no value.
  const stops = [...new Set([...xs, ...marked.keys()])].sort((a, b) => a - b);
  const left = (x) => (stops.length > 1 ? (100 * (x - stops[0])) / (stops.at(-1) - stops[0]) : 50);
  const height = (value) => (100 * (ticks.at(-1) - value)) / (ticks.at(-1) - ticks[0]);
  const top = (value) => Math.max(0, Math.min(100, height(value)));
  const pointsOf = ({ values }) => values.map((value, at) => (value === null ? null : [left(xs[at]), top(value)]));
  const isOff = (value) => value !== null && Math.abs(height(value) - top(value)) > 1e-6;
  const offScale = series.flatMap(({ kind, values }) => values.flatMap((value, at) => (isOff(value) ? [{ kind, value, at }] : [])));

  const paths = series.flatMap((each) => {
    const [kind, points] = [slug(each.kind), pointsOf(each)];
    const hasDots = each.dots || (!each.steps && xs.length <= 14);
    return [[`line ${kind}`, !each.dots && linePath(points, each.steps)], [`dots ${kind}`, hasDots && dotsPath(points.filter((point, at) => point && !isOff(each.values[at])))]];
  });
  const cursor = span("cursor");
  const plot = div(
    "plot",
    ahead < xs.at(-1) && placed("ahead", `left: ${Math.max(0, left(ahead))}%`),
    shapes([["grid", ticks.map((tick) => `M0 ${top(tick)}H100`).join("")], ...paths]),
    [...marked].map(([x, some]) => placed("flags", `left: ${left(x)}%`, [...new Set(some.map((mark) => mark.kind))].map((kind) => span(`flag ${slug(kind)}`)))),
    offScale.map(({ kind, value, at }) => placed(`off-scale ${slug(kind)}`, `left: ${left(xs[at])}%; top: ${top(value)}%`, top(value) ? "↓" : "↑")),
    cursor,
  );
  const readout = element("p", { className: "readout", ariaLive: "polite" });
  const show = (stop) => {
    const [x, at] = [stops[stop], xs.indexOf(stops[stop])];
    const known = series.filter(({ values }) => values[at] != null);
    cursor.style.left = `${left(x)}%`;
    cursor.replaceChildren(...known.map(({ kind, values }) => placed(slug(kind), `top: ${top(values[at])}%`)));
    const figures = known.map(({ name, values }) => `${name} ${number(values[at])}`);
    const told = present([figures, at >= 0 && tell?.(at), (marked.get(x) ?? []).map((mark) => mark.text)]);
    readout.replaceChildren(element("b", {}, xText(x)), ...told.flatMap((each) => [" · ", each]));
  };
  choosable(plot, { label: title, count: stops.length, at: (x) => nearest(stops.map(left), x), show, first: stops.indexOf(xs[first]) });

  const kinds = new Set([...marked.values()].flat().map((mark) => mark.kind));
  const keys = [series.map(({ kind, name }) => key(kind, name)), [...kinds].map((kind) => element("li", { className: "plain" }, span(`flag ${slug(kind)}`), kind))];
  const scale = div("scale", ticks.toReversed().map((tick) => span("", number(tick, 12))));
  return element(
    "figure",
    { className: "chart" },
    element("figcaption", {}, span("", element("b", {}, title), note && span("faint", ` ${note}`)), element("ul", { className: "legend" }, keys, offScale.length > 0 && key("plain", "↑ off the scale"))),
    div("frame", scale, plot, axis(xTicks(stops[0], stops.at(-1)).map(([x, text]) => [left(x), text]))),
    readout,
  );
}

// `kinds` names the values that get a dot. One that was rolled back does not set the scale.
function sparkline(values, kinds) {
  const [low, high] = rangeOf(values.filter((_, at) => kinds[at] !== "rolled back"));
  const top = (value) => (high > low ? (100 * (high - value)) / (high - low) : 50 + 99 * Math.sign(high - value));
  const points = values.map((value, at) => [(100 * at) / (values.length - 1), Math.max(-20, Math.min(120, top(value)))]);
  const dots = ["sweep", "rolled back"].map((kind) => [`dots ${slug(kind)}`, dotsPath(points.filter((_, at) => kinds[at] === kind))]);
  return shapes([["line score", linePath(points)], ...dots]);
}
