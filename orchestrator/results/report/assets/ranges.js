// A histogram of the winners for each parameter.

function drawSpread(holder, { name, bins, counts, ticks, crowded_bins: crowded }) {
  const most = Math.max(4, ...counts);
  const bars = counts.map((count, at) => placed(crowded.includes(at) ? "crowded" : "", `--share: ${count / most}; min-height: ${count ? 2 : 0}px`));
  const [plot, readout] = [div("plot bars", bars), element("p", { className: "readout", ariaLive: "polite" })];
  const show = (chosen) => {
    bars.forEach((bar, at) => bar.classList.toggle("chosen", at === chosen));
    readout.replaceChildren(element("b", {}, bins[chosen]), ` · ${number(counts[chosen])} of the winners`);
  };
  choosable(plot, { label: name, count: bins.length, at: (x) => Math.floor((x * bins.length) / 100), show, first: counts.indexOf(Math.max(...counts)) });
  holder.replaceChildren(plot, div(`ends ${ticks.length === bins.length ? "each" : ""}`, ticks.map((text) => span("", text))), readout);
}
