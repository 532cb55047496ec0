// The charts of accuracy: the fleet's errors by run date, and a subset's forecasts beside its actuals.

const secondsOf = (day) => Date.parse(day) / 1000;
const objectionMark = ({ day, check }) => ({ x: secondsOf(day), kind: "objection", text: `the check "${check}" objected` });
const rollbackMark = (x) => ({ x, kind: "rolled back", text: "rolled back" });

function errorChart() {
  const { runDates, value } = data.accuracy;
  const figures = (name) => runDates.map((each) => each[name]);
  const aside = data.rolledBack.map((day) => figures("run_date").indexOf(day));
  const series = [
    { name: "baseline", kind: "baseline", values: figures("baseline_mae") },
    { name: "forecasts", kind: "predicted", values: figures("mae"), aside },
  ];
  return lineChart({
    title: "Error by run date",
    note: `MAE of ${value}`,
    xs: figures("run_date").map(secondsOf),
    series: series.filter(({ values }) => present(values).length),
    marks: [...data.rolledBack.map(secondsOf).map(rollbackMark), ...data.objections.map(objectionMark)],
    tell: (at) => [runDates[at].skill !== null && comparison(runDates[at].skill), `${number(runDates[at].rows)} rows`],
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
