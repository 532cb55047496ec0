// Unpacks the data and draws each part of the page.

async function start() {
  Object.assign(data, await unpack(find("#data")));
  find("#errors")?.append(...errorCharts());
  setUpTable();
  findAll(".spread").forEach((holder, at) => drawSpread(holder, data.spreads[at]));
  if (find("#batch")) await setUpTimeline();
  document.body.ariaBusy = null;
}

start();
