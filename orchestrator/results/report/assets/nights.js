// A subset's score over the nights, with its sweeps marked: small in its row, and large when the row is open.

const nightsOf = (subset) => subset.nights.map(([day, score, work]) => ({ day, score, work }));

function nightsLine(subset) {
  const nights = nightsOf(subset);
  if (nights.length < 2) return null;
  const scores = nights.map((night) => night.score);
  const [low, high] = [Math.min(...scores), Math.max(...scores)];
  const points = scores.map((score, at) => [(88 * at) / (scores.length - 1), high > low ? 18 - (16 * (score - low)) / (high - low) : 10]);
  const shape = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const svg = shape("svg", { viewBox: "0 0 88 20" });
  const sweeps = points.filter((_, at) => nights[at].work === "sweep");
  svg.append(shape("polyline", { points: points.join(" ") }), ...sweeps.map(([cx, cy]) => shape("circle", { cx, cy, r: 2.5 })));
  return svg;
}

function drawNights(holder, subset) {
  const nights = nightsOf(subset);
  const isSwept = nights.map((night) => night.work === "sweep");
  // Several batches may share a date, so the nights are spaced evenly.
  const x = nights.map((_, at) => at);
  const named = x.filter((at) => at % Math.ceil((14 * LETTER_PIXELS * x.length) / holder.clientWidth) === 0);
  const scores = {
    x,
    y: nights.map((night) => night.score),
    mode: "lines+markers",
    line: { width: 2, color: colour("accent") },
    marker: { color: isSwept.map((swept) => colour(swept ? "staging" : "accent")), size: isSwept.map((swept) => (swept ? 12 : 5)), opacity: 1, line: { width: 0 } },
    hovertext: nights.map((night) => `<b>${night.day}</b>, ${night.work}<br>${plain(subset.winner.metric)} ${number(night.score)}`),
  };
  plot(holder, [scores], {
    height: 170,
    margin: { l: 56, r: 40, t: 8, b: 48 },
    xaxis: { title: { text: "night (a large dot is a sweep)" }, showgrid: false, tickvals: named, ticktext: named.map((at) => nights[at].day) },
    yaxis: { automargin: true, title: { text: plain(subset.winner.metric, 32), standoff: 8 } },
  });
}
