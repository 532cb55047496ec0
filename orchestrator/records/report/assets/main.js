// Draws everything, and again when the width or the colours change.

function drawAll() {
  drawTable();
  drawTimeline();
  drawSpreads();
}

setUpTable();
drawAll();
find("#batch")?.addEventListener("change", showBatch);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);

let drawnWidth = document.body.clientWidth;
let redraw;
new ResizeObserver(() => {
  if (document.body.clientWidth === drawnWidth) return;
  drawnWidth = document.body.clientWidth;
  clearTimeout(redraw);
  redraw = setTimeout(drawAll, 100);
}).observe(document.body);
