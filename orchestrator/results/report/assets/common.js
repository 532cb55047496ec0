// What the other scripts share. Users' text reaches the page only through element(), which never reads it as markup.
"use strict";

const DAY = 86400;
const data = {};
const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];

function unpack(holder) {
  const text = atob(holder.textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at += 1) bytes[at] = text.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...present(children));
  return made;
}

const div = (className, ...children) => element("div", { className }, children);
const span = (className, ...children) => element("span", { className }, children);
const button = (onclick, ...children) => element("button", { type: "button", onclick }, children);
const slug = (name) => name.replace(/[ _]/g, "-");
// A line breaks between a subset's keys, or failing that before a value.
const breakable = (label) => label.split(/(?<=,)/).map((part) => span("key", part.split(/(?<==)/).map((word) => [word, element("wbr", {})])));

function number(value, digits = 5) {
  if (typeof value !== "number") return String(value ?? "");
  if (value !== 0 && !(Math.abs(value) >= 1e-4 && Math.abs(value) < 1e15)) return (+value.toPrecision(digits)).toExponential();
  return (Math.abs(value) >= 10 ** digits || Number.isInteger(value) ? Math.round(value) : +value.toPrecision(digits)).toLocaleString("en", { maximumFractionDigits: 20 });
}

// `gain` is a share of what it is compared with, and is better above zero.
function comparison(gain) {
  if (Math.abs(gain) < 0.0005) return span("faint", "the same");
  const [side, size] = [gain > 0 ? "better" : "worse", 100 * Math.abs(gain)];
  return span(side, size < 999.5 ? `${size.toFixed(size < 9.95 ? 1 : 0)}% ${side}` : `${number(Math.round(1 + size / 100))}× ${side}`);
}

const isoTime = (seconds) => new Date(1000 * seconds).toISOString();
const moment = (seconds) => isoTime(seconds).slice(0, seconds % DAY ? 16 : 10).replace("T", " ");
const dateText = (seconds, parts) => new Date(1000 * seconds).toLocaleDateString("en", { ...parts, timeZone: "UTC" });

function duration(seconds) {
  if (seconds < 59.95) return `${seconds.toFixed(seconds < 1 ? 2 : 1)}s`;
  const inMinutes = seconds >= 3599.5;
  const units = Math.round(inMinutes ? seconds / 60 : seconds);
  const [large, small] = inMinutes ? "hm" : "ms";
  return `${Math.floor(units / 60)}${large} ${String(units % 60).padStart(2, "0")}${small}`;
}
