// What a row of the table opens: what happened to the subset, its forecasts, its nights, and the sweep behind its winner.

const NIGHT_KINDS = { s: "sweep", r: "refit", x: "rolled back" };
const packs = new Map();

const kindsOf = (subset) => [...subset.nights].map((letter) => NIGHT_KINDS[letter]);
const factList = (facts) => element("dl", {}, facts.filter(Boolean).map(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]));

async function panelOf(subset, note) {
  const pack = Math.floor(subset.place / data.panelsInAPack);
  if (!packs.has(pack)) packs.set(pack, unpack(findAll("script.panels")[pack]));
  const { happened, winner, goal, days, objections, laneTime, figures, points, trials, failedTrials } = (await packs.get(pack))[subset.place % data.panelsInAPack];
  const objected = data.objections.filter((each, at) => each.all || objections.includes(at));
  const nightMarks = (xs) => kindsOf(subset).flatMap((kind, at) => (kind === "refit" ? [] : [{ x: xs[at], kind, text: kind }]));
  const marks = (xs) => [...nightMarks(xs), ...objected.map(objectionMark)];
  const recent = objected.filter(({ day }) => !(day < days[0])).slice(-3).toReversed();
  const facts = [note, ...happened, ...recent.map(({ day, check, message }) => ["Objection", `${day}, by the check "${check}": ${message}`]), accuracyFact(figures)];
  const times = laneTime && Object.entries(laneTime.tasks).map(([task, seconds]) => `${task} ${duration(seconds)}`);
  return div(
    "panel",
    factList(facts),
    div("charts", points && forecastChart(points, marks(days.map(secondsOf))), days.length > 1 && nightsChart(subset, days, goal[0], marks)),
    failedTrials && div("failed-trials", element("h3", {}, "The trials that failed"), trialTable(failedTrials, "score")),
    trials && div("charts", trialChart(trials, goal), trialTable(trials, goal[0])),
    factList([...winner, times && ["Lane time", `${times.join(", ")}, in ${laneTime.batch}`]]),
  );
}

function accuracyFact(figures) {
  if (!figures?.rows) return null;
  const { rows, mae, baseline_mae: baseline, bias, skill } = figures;
  const against = [baseline !== null && ` against the baseline's ${number(baseline, 4)}`, skill !== null && [" (", comparison(skill), ")"]];
  return ["Accuracy", [`MAE ${number(mae, 4)}`, against, `, and bias ${number(bias, 3)}, on ${number(rows)} rows ${find("#accuracy").dataset.period}`]];
}

function nightsChart(subset, days, metric, marks) {
  // Batches that share a run date stand side by side within its day.
  const xs = days.reduce((earlier, day) => [...earlier, Math.max(secondsOf(day), (earlier.at(-1) ?? -Infinity) + DAY / 32)], []);
  const aside = kindsOf(subset).flatMap((kind, at) => (kind === "rolled back" ? [at] : []));
  return lineChart({
    title: "Score by night",
    note: "each on that night's rows",
    xs,
    series: [{ name: metric, kind: "score", values: subset.scores, aside }],
    marks: marks(xs),
    xText: (x) => moment(DAY * Math.floor(x / DAY)),
  });
}

function trialChart({ trials, parameters, best, left_out: leftOut }, [metric, mode]) {
  const scored = trials.filter(([, score]) => score !== null);
  if (scored.length < 2) return null;
  const scores = scored.map(([, score]) => score);
  const soFar = [];
  for (const score of scores) soFar.push(Math[mode](soFar.at(-1) ?? score, score));
  return lineChart({
    title: "The sweep's trials",
    xs: scored.map(([trial]) => trial),
    series: [{ name: metric, kind: "trial", values: scores, dots: true }, ...(leftOut ? [] : [{ name: "best so far", kind: "score", values: soFar, steps: true }])],
    xTicks: wholeTicks,
    xText: (trial) => `trial ${trial}`,
    tell: (at) => parameters.slice(0, 4).map((name, place) => `${name} = ${number(scored[at][5 + place])}`),
    first: scored.findIndex(([trial]) => trial === best),
  });
}

function trialTable({ trials, parameters, best, left_out: leftOut }, metric) {
  const cells = (tag, texts) => texts.map((text, at) => element(tag, { title: headings[at] }, text));
  const headings = ["trial", metric, ...parameters, "time", "from"];
  const rows = trials.map(([trial, score, seconds, origin, error, ...values]) => {
    const texts = [trial, error ? "failed" : number(score), ...values.map((value) => number(value)), duration(seconds), origin];
    const why = error && element("tr", { className: "why" }, element("td", { colSpan: headings.length }, error));
    return [element("tr", { className: trial === best ? "winner" : error ? "lost" : "" }, cells("td", texts)), why];
  });
  const caption = leftOut > 0 && element("caption", {}, `The best ${trials.length} of ${number(trials.length + leftOut)} trials`);
  const table = element("table", {}, caption, element("thead", {}, element("tr", {}, cells("th", headings))), element("tbody", {}, rows));
  return element("div", { className: "scroller trials", tabIndex: 0, role: "group", ariaLabel: "Trials" }, table);
}
