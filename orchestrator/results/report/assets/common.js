// What the other scripts share. The user's text reaches the page only through element(), and a chart only through plain().
"use strict";

const LETTER_PIXELS = 7;
const data = { subsets: [], spreads: [] };
const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function unpack(holder) {
  const text = atob(holder.textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at += 1) bytes[at] = text.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

// Plotly reads tags in labels and hover texts, links among them.
function plain(text, longest = 80) {
  const letters = [...String(text).replace(/\s/g, " ")];
  const cut = letters.length > longest ? `${letters.slice(0, longest - 1).join("")}…` : letters.join("");
  return cut.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function number(value, digits = 5) {
  if (typeof value !== "number" || Number.isInteger(value)) return String(value ?? "");
  return Math.abs(value) < 1e-3 ? value.toExponential(Math.min(digits - 1, 3)) : String(+value.toPrecision(digits));
}

const whole = (count) => count.toLocaleString("en");
const instant = (seconds) => new Date(1000 * seconds).toISOString().slice(0, 16).replace("T", " ");
const percent = (share) => (Math.abs(share) >= 10 ? ">999%" : `${Math.abs(100 * share).toFixed(1)}%`);

function duration(seconds) {
  if (seconds < 59.95) return `${seconds.toFixed(seconds < 1 ? 2 : 1)}s`;
  const inMinutes = seconds >= 3599.5;
  const units = Math.round(inMinutes ? seconds / 60 : seconds);
  const [large, small] = inMinutes ? "hm" : "ms";
  return `${Math.floor(units / 60)}${large} ${String(units % 60).padStart(2, "0")}${small}`;
}

function plot(holder, traces, { xaxis, yaxis, ...layout }) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") };
  const axis = { gridcolor: colour("line"), zeroline: false, fixedrange: true };
  const hover = { ...font, size: 12, color: colour("card") };
  return Plotly.react(
    holder,
    traces.map((trace) => ({ hoverinfo: trace.hovertext ? "text" : "skip", ...trace })),
    {
      font,
      width: holder.clientWidth,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hovermode: "closest",
      hoverlabel: { bgcolor: colour("ink"), bordercolor: colour("ink"), font: hover, align: "left" },
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...layout,
    },
    { displayModeBar: false, showTips: false, doubleClick: false },
  );
}
