// One batch's lanes, by node, with a bar for each stay of a task.

const PARTS = ["sweep", "refit", "final-fit", "evaluate", "forecast", "staging", "start-up", "idle", "running", "interrupted", "failed"];
const NODE_GAP = 0.45;
// Each bar is an element of the page, and a batch may have tens of thousands of tasks.
const MOST_BARS = 1000;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 604800];
let timeline = null;
let zoom = null;

const isTask = (bar) => bar.label !== undefined && bar.part !== "staging";

function barsOf(chart) {
  const [bars, nodes] = [[], []];
  let y = 0;
  for (const node of chart.nodes) {
    nodes.push({ y: y + (node.rows.length - 1) / 2, name: `node ${plain(node.name)}` });
    for (const row of node.rows) {
      for (const lane of row) for (const bar of laneBars(lane, `lane ${lane.number}, ${nodes.at(-1).name}`, y)) bars.push(bar);
      y += 1;
    }
    y += NODE_GAP;
  }
  return { bars, nodes, rows: y - NODE_GAP, seconds: chart.seconds };
}

function* laneBars(lane, where, y) {
  const pause = (part, start, end) => ({ part, y, start, end, tell: () => `${part}, ${duration(end - start)}<br>${where}` });
  yield pause("start-up", lane.start, lane.ready);
  let free = lane.ready;
  for (const { label, more, task, outcome, start, end, staging, training } of lane.tasks) {
    const tell = () => {
      const times = Object.entries({ staging, training }).filter(([, seconds]) => seconds);
      const parts = times.map(([name, seconds]) => `${name} ${duration(seconds)}`).join(", ");
      return [`<b>${plain(label)}</b>${more ? ` and ${more} more` : ""}`, `${task}: ${outcome}, ${duration(end - start)}`, parts, where].filter(Boolean).join("<br>");
    };
    yield pause("idle", free, start);
    yield { part: "staging", y, start, end: start + staging, label, tell };
    yield { part: outcome === "done" ? task.replace(" ", "-") : outcome, y, start: start + staging, end, label, tell };
    free = end;
  }
  yield pause("idle", free, lane.end);
}

// Joins each row's short bars into stretches of about so many seconds, in the colour of what fills most of each.
// What is drawn over them, `marked`, does not count for that.
function joined(bars, seconds, marked) {
  const stretches = [];
  for (const bar of bars) {
    const last = stretches.at(-1);
    const follows = last?.at(-1).y === bar.y && bar.start - last.at(-1).end < seconds / 10;
    if (follows && bar.end - bar.start < seconds && last.at(-1).end - last[0].start < seconds) last.push(bar);
    else stretches.push([bar]);
  }
  return stretches.map((some) => {
    if (some.length === 1) return some[0];
    const [{ y, start }, { end }, spent, tasks] = [some[0], some.at(-1), {}, some.filter(isTask).length];
    for (const bar of some) spent[bar.part] = (spent[bar.part] ?? 0) + (marked.has(bar) ? 0 : bar.end - bar.start);
    const part = Object.keys(spent).reduce((most, each) => (spent[each] > spent[most] ? each : most));
    const tell = () => `${whole(tasks)} ${tasks === 1 ? "task" : "tasks"}, ${duration(end - start)}<br>Click to zoom in`;
    return { part, y, start, end, isJoined: true, tell };
  });
}

function drawTimeline() {
  if (!timeline) return;
  const holder = find("#lanes");
  const { bars, nodes, rows } = timeline;
  holder.hidden = find("#lanes-legend").hidden = nodes.length === 0;
  if (holder.hidden) return;

  const [from, to] = zoom ?? [0, timeline.seconds];
  const perSecond = (holder.clientWidth - 100) / (to - from);
  const rowPixels = Math.max(4, Math.min(44, 340 / rows + 4));
  const pixels = (bar) => (Math.min(bar.end, to) - Math.max(bar.start, from)) * perSecond;
  // Plotly measures every text that it is given, which is slow, so it gets only those that fit.
  const caption = (bar) => {
    if (!isTask(bar) || rowPixels < 17) return "";
    const values = bar.label.replace(/(^|,)\w+=/g, "$1");
    return values.length * LETTER_PIXELS + 4 < pixels(bar) ? plain(values) : "";
  };
  // A task is drawn however short it is. Its staging and the pauses are left out until they can be seen.
  let drawn = bars.filter((bar) => pixels(bar) > (isTask(bar) ? 0 : 0.3));
  if (drawn.length > MOST_BARS) {
    const trouble = drawn.filter((bar) => ["failed", "interrupted"].includes(bar.part));
    const marked = new Set(trouble.length < MOST_BARS ? trouble : []);
    const stretches = joined(bars.filter((bar) => pixels(bar) > 0), (rows * (to - from)) / MOST_BARS, marked);
    drawn = [...new Set([...stretches, ...marked])];
  }
  const groups = PARTS.map((part) => [part, drawn.filter((bar) => bar.part === part)]).filter(([, some]) => some.length);
  const traces = groups.map(([part, some]) => ({
    type: "bar",
    orientation: "h",
    y: some.map((bar) => bar.y),
    base: some.map((bar) => bar.start),
    // A sliver is left after each task, so that neighbours can be told apart.
    x: some.map((bar) => bar.end - bar.start - (isTask(bar) ? Math.min(1.5 / perSecond, (bar.end - bar.start) / 4) : 0)),
    width: 0.8,
    marker: { color: colour(part === "sweep" ? "accent" : part), line: { width: 0 } },
    text: some.map(caption),
    textposition: "inside",
    insidetextanchor: "middle",
    textangle: 0,
    textfont: { color: "#fff", size: 11 },
    hovertext: some.map((bar) => bar.tell()),
    customdata: some.map((bar) => (bar.isJoined ? [bar.start, bar.end] : (bar.label ?? null))),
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
  const hint = drawn.some((bar) => bar.isJoined) ? "Short tasks are joined; click or drag to zoom" : "Drag to zoom; click a task for its subset";
  const advice = element("li", { className: "advice" }, zoom ? back : hint);
  find("#lanes-legend").replaceChildren(...groups.map(([part]) => element("li", { className: part }, part.replace("final-", "final "))), advice);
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
    plotly_click: ({ points: [{ customdata }] }) => (Array.isArray(customdata) ? zoomTo(customdata) : openSubset(customdata)),
    plotly_relayout: (change) => "xaxis.range[0]" in change && zoomTo([change["xaxis.range[0]"], change["xaxis.range[1]"]]),
  };
  for (const [event, listener] of Object.entries(listeners)) {
    holder.removeAllListeners(event);
    holder.on(event, listener);
  }
}

async function showBatch() {
  const chosen = find("#batch").selectedIndex;
  const chart = await unpack(findAll("script.timeline")[chosen]);
  if (chosen !== find("#batch").selectedIndex) return;
  timeline = barsOf(chart);
  for (const part of findAll("[data-batch]")) part.hidden = part.dataset.batch !== find("#batch").value;
  zoomTo(null);
}
