// Unpacks the data and draws everything, and again when the width or the colours change.

function drawAll() {
  drawTable();
  drawTimeline();
  drawSpreads();
}

function keepDrawn() {
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  let drawnWidth = document.body.clientWidth;
  let redraw;
  new ResizeObserver(() => {
    if (document.body.clientWidth === drawnWidth) return;
    drawnWidth = document.body.clientWidth;
    clearTimeout(redraw);
    redraw = setTimeout(drawAll, 100);
  }).observe(document.body);
}

async function start() {
  Object.assign(data, await unpack(find("#data")));
  setUpTable();
  drawTable();
  drawSpreads();
  if (find("#batch")) {
    find("#batch").onchange = showBatch;
    await showBatch();
  }
  keepDrawn();
  document.body.ariaBusy = null;
}

start();
