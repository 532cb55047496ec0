// One batch's lanes, by node, with a bar for each stay of a sweep.

const PARTS = ["sweep", "running", "interrupted", "failed", "staging", "start-up", "idle"];
const NODE_GAP = 0.45;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 604800];
let zoom = null;

const isSweep = (bar) => bar.label !== undefined && bar.part !== "staging";

function barsOf(timeline) {
  const [bars, nodes] = [[], []];
  let y = 0;
  for (const node of timeline.nodes) {
    nodes.push({ y: y + (node.rows.length - 1) / 2, name: `node ${plain(node.name)}` });
    for (const row of node.rows) {
      for (const lane of row) bars.push(...laneBars(lane, `lane ${lane.number}, ${nodes.at(-1).name}`, y));
      y += 1;
    }
    y += NODE_GAP;
  }
  return { bars, nodes, rows: y - NODE_GAP };
}

function* laneBars(lane, where, y) {
  const pause = (part, start, end) => ({ part, y, start, end, told: `${part}, ${duration(end - start)}<br>${where}` });
  yield pause("start-up", lane.start, lane.ready);
  let free = lane.ready;
  for (const { label, outcome, start, end, staging, training } of lane.sweeps) {
    const times = staging || training ? `<br>staging ${duration(staging)}, training ${duration(training)}` : "";
    const told = `<b>${plain(label)}</b><br>${outcome}, ${duration(end - start)}${times}<br>${where}`;
    yield pause("idle", free, start);
    yield { part: "staging", y, start, end: start + staging, label, told };
    yield { part: outcome === "done" ? "sweep" : outcome, y, start: start + staging, end, label, told };
    free = end;
  }
  yield pause("idle", free, lane.end);
}

function drawTimeline() {
  const holder = find("#lanes");
  if (!holder) return;
  const timeline = data.timelines.find((each) => each.batch === find("#batch").value);
  const { bars, nodes, rows } = barsOf(timeline);
  holder.hidden = find("#lanes-legend").hidden = nodes.length === 0;
  if (holder.hidden) return;

  const [from, to] = zoom ?? [0, timeline.seconds];
  const perSecond = (holder.clientWidth - 100) / (to - from);
  const rowPixels = Math.max(4, Math.min(44, 340 / rows + 4));
  const pixels = (bar) => (Math.min(bar.end, to) - Math.max(bar.start, from)) * perSecond;
  // Plotly measures every text that it is given, which is slow, so it gets only those that fit.
  const caption = (bar) => {
    if (!isSweep(bar) || rowPixels < 17) return "";
    const values = bar.label.replace(/(^|,)\w+=/g, "$1");
    return values.length * LETTER_PIXELS + 4 < pixels(bar) ? plain(values) : "";
  };
  // A sweep is drawn however short it is. Its staging and the pauses are left out until they can be seen.
  const isVisible = (bar) => pixels(bar) > (isSweep(bar) ? 0 : 0.3);
  const groups = PARTS.map((part) => [part, bars.filter((bar) => bar.part === part && isVisible(bar))]).filter(([, some]) => some.length);
  const traces = groups.map(([part, some]) => ({
    type: "bar",
    orientation: "h",
    y: some.map((bar) => bar.y),
    base: some.map((bar) => bar.start),
    // A sliver is left after each sweep, so that neighbours can be told apart.
    x: some.map((bar) => bar.end - bar.start - (isSweep(bar) ? Math.min(1.5 / perSecond, (bar.end - bar.start) / 4) : 0)),
    width: 0.8,
    marker: { color: colour(part === "sweep" ? "accent" : part), line: { width: 0 } },
    text: some.map(caption),
    textposition: "inside",
    insidetextanchor: "middle",
    textangle: 0,
    textfont: { color: "#fff", size: 11 },
    hovertext: some.map((bar) => bar.told),
    customdata: some.map((bar) => bar.label ?? null),
  }));
  const named = nodes.filter((_, at) => at % Math.ceil((14 * nodes.length) / (rows * rowPixels)) === 0);
  plot(holder, traces, {
    height: rows * rowPixels + 34,
    margin: { l: 88, r: 12, t: 4, b: 26 },
    barmode: "overlay",
    xaxis: { range: [from, to], fixedrange: false, ticklabelstandoff: 4, ...timeTicks(from, to, perSecond) },
    yaxis: {
      range: [rows - 0.5, -0.5],
      showgrid: false,
      tickvals: named.map((node) => node.y),
      ticktext: named.map((node) => node.name),
      ticklabelstandoff: 8,
    },
  });
  listenTo(holder);
  const back = element("button", { type: "button", onclick: () => zoomTo(null) }, "Show the whole batch");
  const advice = element("li", { className: "advice" }, zoom ? back : "Drag to zoom; click a sweep for its trials");
  find("#lanes-legend").replaceChildren(...groups.map(([part]) => element("li", { className: part }, part)), advice);
}

function timeTicks(from, to, perSecond) {
  const step = TICK_SECONDS.find((seconds) => seconds * perSecond > 80) ?? TICK_SECONDS.at(-1);
  const tickvals = [];
  for (let at = Math.ceil(Math.max(from, 0) / step) * step; at <= to; at += step) tickvals.push(at);
  return { tickvals, ticktext: tickvals.map((at) => duration(at).replace(/\.0+s$/, "s").replace(/ 00[ms]$/, "")) };
}

function zoomTo(range) {
  zoom = range;
  drawTimeline();
}

function listenTo(holder) {
  const listeners = {
    plotly_click: ({ points }) => openSubset(points[0].customdata),
    plotly_relayout: (change) => "xaxis.range[0]" in change && zoomTo([change["xaxis.range[0]"], change["xaxis.range[1]"]]),
  };
  for (const [event, listener] of Object.entries(listeners)) {
    holder.removeAllListeners(event);
    holder.on(event, listener);
  }
}

function showBatch() {
  for (const part of findAll("[data-batch]")) part.hidden = part.dataset.batch !== find("#batch").value;
  zoomTo(null);
}
