// What a row of the table opens: the sweep's best-so-far curve, its trials, what serves, and what its winner was made from.

function trialsOf(subset) {
  const better = subset.winner?.mode === "max" ? Math.max : Math.min;
  let best = null;
  return subset.trials.map(([number, score, seconds, origin, error, ...values]) => {
    if (score !== null) best = better(best ?? score, score);
    return { number, score, seconds, origin, error, values, best };
  });
}

function servingFacts({ serving, heldBack, backtest, forecasts }) {
  const score = (value) => number(value) || "no score";
  const verdict = (of) => `${of.why}${of.rival ? `\n${score(of.score)} against ${score(of.rivalScore)} of ${of.rival}, scored on ${of.scoredOn}` : ""}`;
  const forecast = ({ to, state, rows, model, batch, reason, error, log }) => {
    const written = ["done", "fallback"].includes(state) && `${whole(rows)} ${rows === 1 ? "row" : "rows"} from ${model ?? "the fallback"}`;
    return [`${to}: ${written || state.replace("_", " ")}, in batch ${batch}`, reason, error, log].filter(Boolean).join("\n");
  };
  return [
    ["Serves", serving && `${serving.model}, since ${instant(serving.since)} UTC${serving.pinned ? ", pinned" : ""}: ${verdict(serving)}`],
    ["Held back", heldBack && `${heldBack.model}: ${verdict(heldBack)}`],
    ["Backtest", backtest && `${backtest.model} scored ${number(backtest.score)}, and does not serve`],
    ...forecasts.map((each) => ["Forecast", forecast(each)]),
  ];
}

function laneTime({ batch, tasks }) {
  return `${Object.entries(tasks).map(([task, seconds]) => `${task} ${duration(seconds)}`).join(", ")}, in batch ${batch}`;
}

function sweepPanel(subset) {
  const { winner } = subset;
  const pairs = (values) => Object.entries(values ?? {}).map(([name, value]) => `${name} = ${number(value)}`).join(", ");
  const facts = [
    ["Why", subset.reason],
    ["Error", subset.error],
    ["Log", subset.log],
    ...servingFacts(subset),
    ["Lane time", subset.laneTime && laneTime(subset.laneTime)],
    ["Latest winner", winner && `${winner.id}, after ${duration(winner.seconds)} in trials`],
    ["Stale", subset.stale && "This winner and its trials are from an earlier batch."],
    ["Unlisted", !subset.listed && "The last full batch did not list this subset."],
    ["Refit", winner?.work === "refit" && `This winner took the best configuration of the sweep of ${winner.sweptOn}, whose trials are shown.`],
    ["Next sweep", subset.nextSweep],
    ["Configuration", winner?.config],
    ["Metrics", pairs(winner?.metrics)],
    ["Params", pairs(winner?.params)],
    ["Previous winner", subset.previous !== null && number(subset.previous)],
    ["Made from", winner && `snapshot ${winner.snapshot} (${whole(winner.rows)} rows), code ${winner.code}, batch ${winner.batch}`],
    ["Checkpoint", winner?.checkpoint],
    ["Winner", !winner && (subset.state === "empty" ? "None: the subset has no rows." : "None yet.")],
  ].filter(([, text]) => text);
  const list = facts.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]);
  const failed = subset.failedSweep && element("div", { className: "failed-sweep" }, element("h3", {}, "The trials that failed"), trialTable(subset.failedSweep));
  const earlier = failed && subset.trials.length > 0 && element("h3", {}, "The trials of its earlier winner");
  const trials = subset.trials.length > 0 && [element("div", { className: "curve" }), trialTable(subset)];
  const nights = subset.nights.length > 1 && element("div", { className: "nights" });
  return element("div", { className: "sweep" }, failed, earlier, ...(trials || []), nights, element("dl", {}, ...list));
}

function trialTable(subset) {
  const cells = (tag, texts) => texts.map((text) => element(tag, {}, text));
  const headings = ["trial", subset.winner?.metric ?? "score", ...subset.parameters, "time", "from"];
  const rows = trialsOf(subset).flatMap((trial) => {
    const values = trial.values.map((value) => number(value, 3));
    const texts = [trial.number, trial.error ? "failed" : number(trial.score), ...values, duration(trial.seconds), trial.origin];
    const className = trial.number === subset.bestTrial ? "winner" : trial.error ? "lost" : "";
    const why = trial.error && element("td", { colSpan: headings.length }, trial.error);
    return [element("tr", { className }, ...cells("td", texts)), why && element("tr", { className: "why" }, why)];
  });
  const head = element("thead", {}, element("tr", {}, ...cells("th", headings)));
  return element("div", { className: "trials", tabIndex: 0 }, element("table", {}, head, element("tbody", {}, ...rows)));
}

function drawCurve(holder, subset) {
  const trials = trialsOf(subset).filter((trial) => trial.score !== null);
  const x = trials.map((trial) => trial.number);
  const scores = trials.map((trial) => trial.score);
  const wins = (trial) => trial.number === subset.bestTrial;
  const told = (trial) => [
    `<b>trial ${trial.number}</b>, ${plain(subset.winner.metric)} ${number(trial.score)}`,
    ...subset.parameters.slice(0, 10).map((name, at) => plain(`${name} = ${number(trial.values[at], 3)}`)),
  ];
  // One trial that diverged would flatten all the others.
  const isWide = Math.min(...scores) > 0 && Math.max(...scores) > 30 * Math.min(...scores);
  const curve = { x, y: trials.map((trial) => trial.best), mode: "lines", line: { shape: "hv", width: 2, color: colour("accent") } };
  const marker = {
    color: trials.map((trial) => colour(wins(trial) ? "accent" : "dot")),
    size: trials.map((trial) => (wins(trial) ? 12 : 7)),
    opacity: 1,
    line: { width: 0 },
  };
  const points = { x, y: scores, mode: "markers", marker, hovertext: trials.map((trial) => told(trial).join("<br>")) };
  plot(holder, [curve, points], {
    height: 280,
    margin: { l: 8, r: 8, t: 8, b: 8 },
    xaxis: { automargin: true, title: { text: "trial (the line is the best so far)", standoff: 6 }, showgrid: false, dtick: x.length < 16 ? 1 : undefined },
    yaxis: { automargin: true, title: { text: plain(subset.winner.metric, 32), standoff: 8 }, type: isWide ? "log" : "linear" },
  });
}

function sparkline(subset) {
  const bests = trialsOf(subset).map((trial) => trial.best).filter((best) => best !== null);
  if (bests.length < 2) return null;
  const [low, high] = [Math.min(bests[0], bests.at(-1)), Math.max(bests[0], bests.at(-1))];
  const heights = bests.map((best) => (high > low ? 18 - (16 * (best - low)) / (high - low) : 10).toFixed(1));
  const steps = heights.map((y, at) => `V${y}H${((88 * (at + 1)) / heights.length).toFixed(1)}`);
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 88 20");
  path.setAttribute("d", `M0 ${heights[0]}${steps.join("")}`);
  svg.append(path);
  return svg;
}
