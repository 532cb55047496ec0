// The table of subsets. Only one page of it is in the document, so its length costs nothing.

const PAGE = 20;
const URGENCY = ["failed", "suspect", "not_run", "running", "pulling", "waiting", "queued", "skipped", "empty", "done", "unchanged"];
const view = { column: null, descending: false, page: 0, open: null };

const pill = (state) => element("span", { className: `pill ${state.replace("_", "-")}` }, state.replace("_", " "));

const laneSeconds = ({ laneTime }) => laneTime && Object.values(laneTime.tasks).reduce((sum, seconds) => sum + seconds);

function marksOf(subset) {
  const marks = {
    stale: subset.stale,
    held_back: subset.heldBack,
    pinned: subset.serving?.pinned,
    forecast_failed: subset.forecasts.some((forecast) => forecast.error),
    unlisted: !subset.listed,
  };
  return [subset.state, ...Object.keys(marks).filter((mark) => marks[mark])];
}

function searchedText({ label, error, reason, serving, heldBack, forecasts }) {
  return [label, error, reason, serving?.model, heldBack?.model, ...forecasts.map((forecast) => forecast.error)].join("\n").toLowerCase();
}

let columns = [
  {
    name: "Subset",
    value: (subset) => subset.place,
    cell: (subset) => {
      const parts = subset.label.split(/(?<=,)/).flatMap((part) => [part, element("wbr", {})]);
      return element("button", { type: "button", ariaExpanded: String(view.open === subset) }, element("span", {}, ...parts));
    },
  },
  {
    name: "Status",
    value: (subset) => URGENCY.indexOf(subset.state),
    cell: (subset) => element("span", { className: "pills" }, ...subset.marks.map(pill)),
  },
  {
    name: find("#table").dataset.metric,
    about: "Of the latest winner",
    kind: "numeric",
    value: (subset) => subset.winner?.score,
    cell: (subset) => number(subset.winner?.score),
  },
  {
    name: "Change",
    about: "From the subset's previous winner",
    kind: "numeric",
    value: (subset) => subset.change,
    cell: ({ change, previous, winner }) => {
      if (!change) return element("span", { className: "faint" }, change === 0 ? "same" : "–");
      const className = change > 0 ? "better" : "worse";
      const arrow = winner.score > previous ? "▲" : "▼";
      return element("span", { className, title: `${className} than ${number(previous)}` }, `${arrow} ${percent(change)}`);
    },
  },
  {
    name: "Gain",
    about: "Of the winner over the sweep's first trial. It is optimistic, since the winner was chosen on the rows that score it.",
    kind: "numeric wide",
    value: (subset) => subset.gain,
    cell: (subset) => (subset.gain === null ? "" : percent(subset.gain)),
  },
  { name: "Best so far", kind: "spark wider", cell: sparkline },
  {
    name: "Nights",
    isNeededBy: (subset) => subset.nights.length > 1,
    about: "The score night by night. A dot is a sweep.",
    kind: "spark wider",
    cell: nightsLine,
  },
  {
    name: "Trials",
    kind: "numeric wide",
    value: (subset) => (subset.failedSweep ?? subset).trials.length || null,
    cell: (subset) => {
      const trials = trialsOf(subset.failedSweep ?? subset);
      const failed = trials.filter((trial) => trial.error).length;
      return element("span", {}, trials.length || "", failed > 0 && element("small", { className: "worse" }, `${failed} failed`));
    },
  },
  {
    name: "Rows",
    kind: "numeric wider",
    value: (subset) => subset.winner?.rows,
    cell: ({ winner }) => winner && whole(winner.rows),
  },
  {
    name: "Lane time",
    about: "How long the subset held a lane, in the last batch that trained it",
    kind: "numeric wider",
    value: laneSeconds,
    cell: (subset) => subset.laneTime && duration(laneSeconds(subset)),
  },
  {
    name: "Serves since",
    about: "The model that serves, and the UTC date on which it took over",
    kind: "serves wide",
    value: (subset) => subset.serving?.since,
    cell: ({ serving }) => serving && element("span", { title: `${instant(serving.since)} UTC` }, instant(serving.since).slice(0, 10), element("code", {}, serving.model)),
  },
];

function chosenSubsets() {
  const [text, mark] = [find("#filter").value.trim().toLowerCase(), find("#state").value];
  const chosen = data.subsets.filter((subset) => (!mark || subset.marks.includes(mark)) && subset.text.includes(text));
  if (!view.column) return chosen;
  const values = new Map(chosen.map((subset) => [subset, view.column.value(subset) ?? null]));
  return chosen.sort((one, other) => {
    const [a, b] = [values.get(one), values.get(other)];
    return a === null || b === null ? (a === null) - (b === null) : view.descending ? b - a : a - b;
  });
}

function drawTable() {
  const chosen = chosenSubsets();
  const [start, end] = [view.page * PAGE, Math.min(chosen.length, (view.page + 1) * PAGE)];
  findAll(".curve, .nights").forEach(Plotly.purge);
  find("#table > tbody").replaceChildren(...chosen.slice(start, end).flatMap(rowsOf));
  findAll("#table > thead th").forEach((heading, at) => {
    heading.ariaSort = columns[at] === view.column ? (view.descending ? "descending" : "ascending") : null;
  });
  find("#count").textContent = chosen.length ? `${whole(start + 1)}–${whole(end)} of ${whole(chosen.length)}` : "No subset to show.";
  Object.assign(find("#previous"), { disabled: start === 0, hidden: chosen.length <= PAGE });
  Object.assign(find("#next"), { disabled: end === chosen.length, hidden: chosen.length <= PAGE });
  if (find(".nights")) drawNights(find(".nights"), view.open);
  if (find(".curve")) {
    drawCurve(find(".curve"), view.open);
    const trials = find(".curve + .trials");
    trials.scrollTop = trials.querySelector(".winner").offsetTop - trials.clientHeight / 2;
  }
}

function rowsOf(subset) {
  const isOpen = view.open === subset;
  const cells = columns.map((column) => element("td", { className: column.kind ?? "" }, column.cell(subset)));
  const row = element("tr", { className: isOpen ? "subset open" : "subset" }, ...cells);
  row.onclick = (event) => {
    const place = findAll("tr.subset").indexOf(row);
    update({ open: isOpen ? null : subset });
    // The row has been made anew, and someone at the keyboard must not lose their place.
    if (event.detail === 0) findAll("tr.subset button")[place].focus();
  };
  if (!isOpen) return [row];
  const visible = findAll("#table > thead th").filter((heading) => heading.offsetParent).length;
  return [row, element("tr", { className: "panel" }, element("td", { colSpan: visible }, sweepPanel(subset)))];
}

function update(changes) {
  Object.assign(view, changes);
  drawTable();
}

function openSubset(label) {
  const subset = data.subsets.find((each) => each.label === label);
  if (!subset) return;
  if (!chosenSubsets().includes(subset)) find("#filter").value = find("#state").value = "";
  update({ open: subset, page: Math.floor(chosenSubsets().indexOf(subset) / PAGE) });
  find("tr.open").scrollIntoView({ block: "start" });
}

function showOnly(mark) {
  [find("#filter").value, find("#state").value] = ["", mark];
  update({ page: 0 });
  find("#subsets").scrollIntoView();
}

function setUpTable() {
  data.subsets.forEach((subset, place) => Object.assign(subset, { place, marks: marksOf(subset), text: searchedText(subset) }));
  columns = columns.filter(({ isNeededBy }) => !isNeededBy || data.subsets.some(isNeededBy));
  for (const column of columns) {
    const sort = () => update({ column, descending: view.column === column && !view.descending, page: 0 });
    const name = column.value ? element("button", { type: "button", onclick: sort }, column.name) : column.name;
    find("#table > thead tr").append(element("th", { className: column.kind ?? "", title: column.about ?? "" }, name));
  }
  find("#filter").oninput = find("#state").onchange = () => update({ page: 0 });
  find("#previous").onclick = () => update({ page: view.page - 1 });
  find("#next").onclick = () => update({ page: view.page + 1 });
  for (const button of findAll("[data-subset]")) button.onclick = () => openSubset(button.dataset.subset);
  for (const button of findAll("[data-state]")) button.onclick = () => showOnly(button.dataset.state);
}
