// The charts of accuracy: the fleet's errors by run date, and a subset's forecasts beside its actuals.

const secondsOf = (day) => Date.parse(day) / 1000;
const objectionMark = ({ day, check }) => ({ x: secondsOf(day), kind: "objection", text: `the check "${check}" objected` });
const rollbackMark = (x) => ({ x, kind: "rolled back", text: "rolled back" });

// A chart needs two points to say more than the figure beside it.
function errorCharts() {
  const { runDates, horizons } = data.accuracy;
  const days = runDates.map((each) => each.run_date);
  const byDate = {
    title: "Error by run date",
    xs: days.map(secondsOf),
    marks: [...data.rolledBack.map(secondsOf).map(rollbackMark), ...data.objections.map(objectionMark)],
  };
  const byHorizon = { title: "Error by days ahead", xs: horizons.map((each) => each.horizon), xTicks: wholeTicks, xText: (ahead) => `${ahead} ${ahead === 1 ? "day" : "days"} ahead` };
  const rolledBack = data.rolledBack.map((day) => days.indexOf(day));
  return present([runDates.length > 1 && errorChart(runDates, byDate, rolledBack), horizons.length > 1 && errorChart(horizons, byHorizon)]);
}

function errorChart(groups, options, aside) {
  const series = [
    { name: "baseline", kind: "baseline", values: groups.map((each) => each.baseline_mae) },
    { name: "forecasts", kind: "predicted", values: groups.map((each) => each.mae), aside },
  ];
  return lineChart({
    ...options,
    note: `MAE of ${data.accuracy.value}`,
    series: series.filter(({ values }) => present(values).length),
    tell: (at) => [groups[at].skill !== null && comparison(groups[at].skill), `${number(groups[at].rows)} rows`],
    fromZero: true,
  });
}

function forecastChart({ moments, forecasts, actuals, withdrawn, series }, marks) {
  return lineChart({
    title: "Forecasts and actuals",
    note: `${data.accuracy.value}${series > 1 ? `, summed over up to ${number(series)} rows` : ""}, as last forecast`,
    xs: moments,
    series: [
      { name: "actual", kind: "actual", values: actuals },
      { name: "forecast", kind: "predicted", values: forecasts, aside: withdrawn },
    ],
    marks,
    tell: (at) => withdrawn.includes(at) && "from a model that was withdrawn",
    ahead: secondsOf(data.accuracy.newest),
    first: Math.max(0, actuals.findLastIndex((each) => each !== null)),
  });
}
