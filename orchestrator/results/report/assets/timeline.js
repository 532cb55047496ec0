// One batch's lanes, by node, with a bar for each stay of a task. All the bars of one colour are one path.

// Trouble comes last, so that it is drawn on top.
const PARTS = ["idle", "start-up", "staging", "sweep", "refit", "final fit", "evaluate", "forecast", "running", "interrupted", "failed"];
const NODE_GAP = 0.45;
const LETTER_PIXELS = 7;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 604800];
let timeline = null;

function laidOut({ batch, seconds, nodes }) {
  const [pauses, tasks, names] = [[], [], []];
  let y = 0;
  for (const node of nodes) {
    names.push({ y: y + node.rows.length / 2, name: node.name });
    for (const row of node.rows) {
      for (const lane of row) {
        pauses.push({ part: "start-up", y, start: lane.start, end: lane.ready }, { part: "idle", y, start: lane.ready, end: lane.end });
        for (const task of lane.tasks) tasks.push({ ...task, y, part: task.outcome === "done" ? task.task : task.outcome, where: `lane ${lane.number} on node ${node.name}` });
      }
      y += 1;
    }
    y += NODE_GAP;
  }
  return { batch, seconds: seconds || 1, pauses, tasks, names, rows: y - NODE_GAP, from: 0, to: seconds || 1, chosen: 0 };
}

function drawTimeline() {
  const { pauses, tasks, names, rows, from, to } = timeline;
  const holder = find("#lanes");
  holder.hidden = find("#zoom").hidden = tasks.length === 0;
  if (holder.hidden) return;

  const rowPixels = Math.max(4, Math.min(34, 300 / rows + 4));
  const pixel = 100 / Math.max(100, holder.clientWidth - 60);
  const left = (seconds) => Math.max(0, Math.min(100, (100 * (seconds - from)) / (to - from)));
  const top = (y) => (100 * y) / rows;
  const isInView = (bar) => bar.end >= from && bar.start <= to;
  const width = (bar) => left(bar.end) - left(bar.start);
  const box = (bar) => {
    // A sliver is left after a task, to tell it from the next. A failure shows however short it is.
    const drawn = bar.part === "failed" ? Math.max(2 * pixel, width(bar)) : width(bar) - (width(bar) > 4 * pixel ? pixel : 0);
    return `M${left(bar.start)} ${top(bar.y + 0.1)}h${drawn}v${top(0.8)}h${-drawn}z`;
  };
  const inView = tasks.filter(isInView);
  const staging = inView.filter((task) => task.staging && task.part !== "failed").map(({ y, start, staging }) => ({ part: "staging", y, start, end: start + staging }));
  const working = inView.map((task) => (task.part === "failed" ? task : { ...task, start: task.start + task.staging }));
  const groups = Map.groupBy([...pauses, ...staging, ...working].filter(isInView), (bar) => bar.part);
  const parts = PARTS.filter((part) => groups.has(part));
  const caption = (task) => {
    const text = task.label.replace(/(^|,)\w+=/g, "$1") + (task.more ? ` +${task.more}` : "");
    const fits = rowPixels >= 17 && (text.length + 1) * LETTER_PIXELS * pixel < width(task);
    return fits && placed("caption", `left: ${left(task.start) + width(task) / 2}%; top: ${top(task.y + 0.5)}%`, text);
  };

  const [frame, dragged] = [span("chosen-task"), span("dragged")];
  const plot = holder.querySelector(".plot");
  plot.style.height = `${rows * rowPixels}px`;
  plot.replaceChildren(...present([shapes(parts.map((part) => [`area ${slug(part)}`, groups.get(part).map(box).join("")])), working.map(caption), frame, dragged]));
  const named = names.filter((_, at) => at % Math.ceil((16 * names.length) / (rows * rowPixels)) === 0);
  holder.querySelector(".nodes").replaceChildren(...named.map(({ y, name }) => placed("", `top: ${top(y)}%`, name)));
  const step = TICK_SECONDS.find((each) => (100 * each) / (to - from) > 75 * pixel) ?? TICK_SECONDS.at(-1);
  const ticks = multiples(from, to, step).map((at) => placed("", `--at: ${left(at)}`, at < 60 ? `${at}s` : duration(at).replace(/ 00[ms]$/, "")));
  holder.querySelector(".axis").replaceChildren(...ticks);
  holder.querySelector(".legend").replaceChildren(...parts.toReversed().map((part) => key(part, part)));
  find("#zoom-out").ariaDisabled = String(to - from >= timeline.seconds);

  const show = (at) => {
    const task = tasks[(timeline.chosen = at)];
    frame.hidden = !isInView(task);
    frame.style.cssText = `left: ${left(task.start)}%; width: ${width(task)}%; top: ${top(task.y + 0.1)}%; height: ${top(0.8)}%`;
    const more = task.more > 0 && ` and ${number(task.more)} more`;
    holder.querySelector(".readout").replaceChildren(...present([button(openChosenTask, breakable(task.label)), more, ` · ${told(task)} · ${task.where}`]));
  };
  const at = (x, y) => {
    const distance = (task) => 1e3 * Math.abs(top(task.y + 0.5) - y) + Math.max(0, left(task.start) - x, x - left(task.end));
    return tasks.indexOf(inView.reduce((best, task) => (distance(task) < distance(best) ? task : best), inView[0]));
  };
  const choose = choosable(plot, { label: "The tasks on each lane. Enter opens a task's subset, and + and - zoom", count: tasks.length, at, show, first: timeline.chosen });
  addKeys(plot, choose, isInView);
  addDragging(plot, dragged);
}

function told({ task, outcome, start, end, staging, training }) {
  const parts = Object.entries({ staging, training }).filter(([, seconds]) => seconds).map(([name, seconds]) => `${name} ${duration(seconds)}`);
  return `${task}: ${outcome}, ${duration(end - start)}${parts.length ? ` (${parts.join(", ")})` : ""}`;
}

// The row's own times are those of its last training, so the times in this batch go with it.
function openChosenTask() {
  const { label } = timeline.tasks[timeline.chosen];
  const times = timeline.tasks.filter((task) => task.label === label).map((task) => told(task) + (task.more ? `, for a block of ${number(task.more + 1)}` : ""));
  openSubset(label, ["In the timeline", `${times.join("\n")}\nin ${timeline.batch}`]);
}

function addKeys(plot, choose, isInView) {
  const step = plot.onkeydown;
  plot.onkeydown = (event) => {
    const { y, start } = timeline.tasks[timeline.chosen];
    const toRow = (other) => other !== undefined && choose(nearest(timeline.tasks.map((task) => (task.y === other ? task.start : Infinity)), start));
    const action = {
      Enter: openChosenTask,
      "+": () => zoomBy(1 / 3),
      "-": () => zoomBy(3),
      ArrowUp: () => toRow(timeline.tasks.findLast((task) => task.y < y)?.y),
      ArrowDown: () => toRow(timeline.tasks.find((task) => task.y > y)?.y),
    }[event.key];
    if (event.ctrlKey || event.metaKey || (!action && step(event))) return true;
    action?.();
    if (!isInView(timeline.tasks[timeline.chosen])) zoomBy(1);
    return false;
  };
}

// Only a mouse drags. A finger that moves must scroll the page.
function addDragging(plot, dragged) {
  const point = plot.onpointermove;
  let began = null;
  plot.onpointerdown = (event) => {
    point(event);
    if (event.pointerType !== "mouse" || event.button) return;
    began = within(plot, event)[0];
    plot.setPointerCapture(event.pointerId);
  };
  const ends = (event) => [began, Math.max(0, Math.min(100, within(plot, event)[0]))].sort((a, b) => a - b);
  plot.onpointermove = (event) => {
    if (began === null) return point(event);
    const [low, high] = ends(event);
    dragged.style.cssText = `left: ${low}%; width: ${high - low}%`;
  };
  plot.onpointerup = (event) => {
    if (began === null) return;
    const [[low, high], { from, to }] = [ends(event), timeline];
    began = null;
    dragged.style.cssText = "";
    if (high - low < 1) openChosenTask();
    else zoomTo(from + ((to - from) * low) / 100, from + ((to - from) * high) / 100);
  };
}

function zoomBy(factor) {
  const { start, end } = timeline.tasks[timeline.chosen];
  const length = Math.min(timeline.seconds, Math.max(1, (timeline.to - timeline.from) * factor));
  const from = Math.max(0, Math.min(timeline.seconds - length, (start + end - length) / 2));
  zoomTo(from, from + length);
}

function zoomTo(from, to) {
  Object.assign(timeline, { from, to });
  drawTimeline();
}

async function showBatch() {
  const chosen = find("#batch").selectedIndex;
  const chart = await unpack(findAll("script.timeline")[chosen]);
  if (chosen !== find("#batch").selectedIndex) return;
  timeline = laidOut(chart);
  for (const part of findAll("[data-batch]")) part.hidden = part.dataset.batch !== find("#batch").value;
  drawTimeline();
}

async function setUpTimeline() {
  find("#batch").onchange = showBatch;
  find("#zoom-in").onclick = () => zoomBy(1 / 3);
  find("#zoom-out").onclick = () => zoomTo(0, timeline.seconds);
  await showBatch();
  addEventListener("resize", drawTimeline);
}
