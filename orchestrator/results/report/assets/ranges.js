// A histogram of the winners for each parameter.

function drawSpread(holder, { bins, counts, ticks, crowded_bins: crowded }) {
  const bars = {
    type: "bar",
    x: counts.map((_, at) => at + 0.5),
    y: counts,
    width: counts.length > 8 ? 0.84 : 0.6,
    marker: { color: counts.map((_, at) => colour(crowded.includes(at) ? "staging" : "accent")), cornerradius: 2, line: { width: 0 } },
    hovertext: counts.map((count, at) => `${plain(bins[at])}<br><b>${whole(count)}</b> of the winners`),
  };
  const letters = Math.floor(holder.clientWidth / ticks.length / LETTER_PIXELS);
  plot(holder, [bars], {
    height: 110,
    margin: { l: 18, r: 18, t: 4, b: 24 },
    xaxis: {
      range: [0, counts.length],
      tickvals: ticks.map(([at]) => at),
      ticktext: ticks.map(([, text]) => plain(text, Math.max(letters, 4))),
      tickangle: 0,
      showgrid: false,
      ticks: "outside",
      ticklen: 3,
      tickcolor: colour("dot"),
      showline: true,
      linecolor: colour("dot"),
    },
    yaxis: { visible: false, range: [0, Math.max(4, ...counts)] },
  });
}

function drawSpreads() {
  findAll(".spread").forEach((holder, at) => drawSpread(holder, data.spreads[at]));
}
