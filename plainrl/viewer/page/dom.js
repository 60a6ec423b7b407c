// Create elements and format values. Logged text enters the document only as text nodes.
"use strict";

// C0 and C1 controls except tab and newline, and the bidirectional overrides and isolates.
const CONTROL_CHARACTERS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const RUN_COLOURS = ["#3b82f6", "#e8710a", "#12a594", "#c65bd4", "#e5484d", "#8d9a1f", "#7c74f2", "#8b8d98"];

function getElement(id) {
  return document.getElementById(id);
}

function escapeControlCharacters(text) {
  return text.replace(CONTROL_CHARACTERS, (match) => `\\u${match.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** A child may be a node, a string or an array of them. Falsy children are omitted. */
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity).filter(Boolean)) {
    element.append(typeof child === "string" ? escapeControlCharacters(child) : child);
  }
  return element;
}

function createButton(label, onclick, className = "") {
  return createElement("button", { type: "button", onclick, className }, label);
}

/** `options` has pairs of a value and a label. */
function setOptions(select, options) {
  select.replaceChildren(...options.map(([value, label]) => createElement("option", { value }, label)));
}

function getRunColour(runIndex) {
  return RUN_COLOURS[runIndex % RUN_COLOURS.length];
}

function createRunLabel(runIndex) {
  const label = createElement("span", { className: "run-label" }, data.runs[runIndex].label);
  label.style.setProperty("--run-colour", getRunColour(runIndex));
  return label;
}

function formatNumber(value) {
  if (typeof value !== "number") return "none";
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(3))).replace(/^-/, "−");
}

function formatSigned(value) {
  return (value > 0 ? "+" : "") + formatNumber(value);
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function computeMean(values) {
  const numbers = values.filter((value) => typeof value === "number");
  return numbers.length ? numbers.reduce((sum, value) => sum + value, 0) / numbers.length : null;
}
