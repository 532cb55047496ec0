// The table of subsets. Only one page of it is in the document, so its length costs nothing.

const PAGE = 20;
const CENTS = { minimumFractionDigits: 2, maximumFractionDigits: 2 };
const URGENCY = ["failed", "forecast failed", "suspect", "forecast suspect", "not run", "running", "pulling", "waiting", "queued", "rolled back", "held back", "losing", "deferred", "pinned", "skipped", "empty", "done", "unchanged"];
const view = { column: null, descending: false, page: 0 };

const urgency = ({ marks }) => URGENCY.findIndex((mark) => marks.includes(mark));

// A column is left out if no subset has a value in it. `kind` says at which widths it shows.
let columns = [
  { name: "Subset", kind: "name", value: (subset) => subset.place, cell: ({ label }) => element("button", { type: "button", ariaExpanded: "false" }, span("", breakable(label))) },
  {
    name: "Status",
    kind: "status",
    value: urgency,
    cell: ({ marks, day }) => span("pills", marks.filter((mark) => mark !== "losing").map((mark, at) => span(`pill ${slug(mark)}`, mark, at === 0 && day !== data.night && ` ${day}`))),
  },
  { name: "Against baseline", about: "The error of its forecasts", kind: "numeric skill", value: (subset) => subset.skill, cell: ({ skill }) => skill !== null && comparison(skill) },
  { name: find("#table").dataset.metric, about: "Of the latest winner", kind: "numeric latest", value: (subset) => subset.score, cell: ({ score, trainedOn }) => [number(score), trainedOn !== data.night && element("time", {}, trainedOn)] },
  {
    name: "Against last model",
    about: "The latest winner and the model that served, both scored on the same rows by `evaluate`",
    kind: "numeric wide",
    value: (subset) => subset.gain,
    cell: ({ gain, hasRival }) => (gain === null ? hasRival && span("faint", "not compared") : comparison(gain)),
  },
  {
    name: "Nights",
    about: "The score night by night, with sweeps and rollbacks marked",
    kind: "spark wide",
    has: ({ scores }) => scores.length > 1,
    cell: (subset) => subset.scores.length > 1 && sparkline(subset.scores, kindsOf(subset)),
  },
  { name: "Trials", about: "Of its last sweep", kind: "numeric wider", value: (subset) => subset.trials, cell: ({ trials }) => number(trials) },
  { name: find("#table").dataset.cost, about: "Of last night", kind: "numeric wide", value: (subset) => subset.cost, cell: ({ cost }) => cost?.toLocaleString("en", cost < 0.1 ? { maximumSignificantDigits: 2 } : CENTS) },
  { name: "Serves since", about: "When the serving model took over, in UTC", kind: "numeric wider", value: (subset) => subset.since, cell: ({ since }) => since && span("faint", moment(since).slice(0, 10)) },
];

function chosenSubsets() {
  const [text, [list, mark]] = [find("#filter").value.trim().toLowerCase(), find("#state").value.split(":")];
  const chosen = data.subsets.filter((subset) => (!mark || subset[list].includes(mark)) && subset.text.includes(text));
  if (!view.column) return chosen;
  const values = new Map(chosen.map((subset) => [subset, view.column.value(subset) ?? null]));
  return chosen.sort((one, other) => {
    const [a, b] = [values.get(one), values.get(other)];
    return a === null || b === null ? (a === null) - (b === null) : view.descending ? b - a : a - b;
  });
}

function update(changes) {
  Object.assign(view, changes);
  const chosen = chosenSubsets();
  const [start, end] = [view.page * PAGE, Math.min(chosen.length, (view.page + 1) * PAGE)];
  find("#table > tbody").replaceChildren(...chosen.slice(start, end).map(rowOf));
  findAll("#table > thead th").forEach((heading, at) => {
    heading.ariaSort = columns[at] === view.column ? (view.descending ? "descending" : "ascending") : null;
  });
  find("#count").textContent = chosen.length ? `${number(start + 1)}–${number(end)} of ${number(chosen.length)}` : "No subset to show.";
  // A button that is really disabled would drop the keyboard's focus.
  Object.assign(find("#previous"), { ariaDisabled: String(start === 0), hidden: chosen.length <= PAGE });
  Object.assign(find("#next"), { ariaDisabled: String(end === chosen.length), hidden: chosen.length <= PAGE });
}

function rowOf(subset) {
  const cells = columns.map((column) => element("td", { className: column.kind }, column.cell(subset)));
  const row = element("tr", { className: "subset", onclick: () => toggle(row, subset) }, cells);
  return row;
}

// Other rows stay as they are, so that nothing above this one moves.
async function toggle(row, subset, note) {
  const panel = !row.classList.contains("open") && (await panelOf(subset, note));
  if (row.nextElementSibling?.className === "opened") row.nextElementSibling.remove();
  row.querySelector("button").ariaExpanded = String(row.classList.toggle("open", Boolean(panel)));
  if (!panel) return;
  row.after(element("tr", { className: "opened" }, element("td", { colSpan: columns.length }, panel)));
  const best = panel.querySelector(".winner");
  best?.closest(".trials").scrollTo(0, best.offsetTop - 120);
}

async function openSubset(label, note) {
  const subset = data.subsets.find((each) => each.label === label);
  if (!subset) return;
  if (!chosenSubsets().includes(subset)) find("#filter").value = find("#state").value = "";
  const place = chosenSubsets().indexOf(subset);
  update({ page: Math.floor(place / PAGE) });
  const row = findAll("tr.subset")[place % PAGE];
  await toggle(row, subset, note);
  row.scrollIntoView();
  row.querySelector("button").focus({ preventScroll: true });
}

function showOnly(choice) {
  [find("#filter").value, find("#state").value] = ["", choice];
  const bySkill = choice === "marks:losing" && columns.find((column) => column.kind.includes("skill"));
  update({ page: 0, ...(bySkill && { column: bySkill, descending: false }) });
  find("#subsets").scrollIntoView();
  find("#state").focus({ preventScroll: true });
}

function setUpTable() {
  data.subsets.forEach((subset, place) => Object.assign(subset, { place, text: [subset.label, ...subset.marks, subset.text].join("\n").toLowerCase() }));
  columns = columns.filter(({ has, value }) => data.subsets.some(has ?? ((subset) => value(subset) !== null)));
  for (const column of columns) {
    const sort = () => update({ column, descending: view.column === column && !view.descending, page: 0 });
    find("#table > thead tr").append(element("th", { className: column.kind, title: column.about ?? "" }, column.value ? button(sort, column.name) : column.name));
  }
  find("#filter").oninput = find("#state").onchange = () => update({ page: 0 });
  for (const [pager, step] of [[find("#previous"), -1], [find("#next"), 1]]) {
    pager.onclick = () => pager.ariaDisabled === "true" || update({ page: view.page + step });
  }
  for (const each of findAll("[data-subset]")) each.onclick = () => openSubset(each.dataset.subset);
  for (const each of findAll("[data-only]")) each.onclick = () => showOnly(each.dataset.only);
  update({});
}
