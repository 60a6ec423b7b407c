// Render text as coloured tokens, and show the values of the token under the pointer or the keyboard's cursor.
"use strict";

// `getIntensity` maps a token to -1..1. Negative and positive intensities have different hues.
const COLOURINGS = {
  logprob: { label: "log-prob", ends: ["−8", "0"], getIntensity: (token) => compressValue(token.logprob, 8) },
  advantage: { label: "advantage", ends: ["−2", "+2"], getIntensity: (token) => compressValue(token.advantage, 2) },
  shift: { label: "shift from base", ends: ["−4", "+4"], getIntensity: (token) => compressValue(token.shift, 4) },
  none: { label: "none", ends: null, getIntensity: () => 0 },
};
// A long block shows only its first and last tokens, and those around a match or a difference, until it is expanded.
const HEAD_TOKENS = 240;
const TAIL_TOKENS = 80;
const CONTEXT_TOKENS = 40;
const MIN_ELIDED_TOKENS = 100;

const tokenByElement = new WeakMap();
let currentTokenElement = null;

/** The square root keeps small values visible. */
function compressValue(value, limit) {
  return typeof value === "number" ? Math.sign(value) * Math.sqrt(Math.min(1, Math.abs(value) / limit)) : 0;
}

/** The tokens of one character are merged, and their log-probs added. Text without tokens is split into words. */
function buildTokens(block, sampleAdvantage) {
  const advantage = block.turn ? (block.advantage ?? sampleAdvantage) : block.role ? null : sampleAdvantage;
  if (!block.tokens) return (block.text.match(/\s*\S{1,80}|\s+/gu) ?? []).map((text) => ({ text, advantage }));
  const tokens = [];
  let start = 0;
  block.tokens.forEach((text, index) => {
    if (!text && index < block.tokens.length - 1) return;
    const sumValues = (values) => values?.slice(start, index + 1).reduce((sum, value) => sum + value, 0);
    const token = { text, index: start, count: index + 1 - start, isMasked: block.sampled?.[index] === 0 };
    if (!token.isMasked) {
      token.logprob = sumValues(block.logprobs);
      token.baseLogprob = sumValues(block.base_logprobs);
      token.shift = sumValues(block.logprob_shifts);
      token.advantage = block.token_advantages?.[index] ?? advantage;
    }
    tokens.push(token);
    start = index + 1;
  });
  return tokens;
}

function markMatches(tokens, pattern) {
  const text = tokens.map((token) => token.text).join("");
  let index = 0;
  let start = 0; // of tokens[index] in `text`
  for (const match of text.matchAll(pattern)) {
    while (match[0] && index < tokens.length && start < match.index + match[0].length) {
      const token = tokens[index++];
      start += token.text.length;
      token.isMatch = start > match.index;
    }
  }
}

/** Mark the first token at which two samples differ. Each argument has a list of tokens for each block. */
function markDifference(leftBlocks, rightBlocks) {
  const [left, right] = [leftBlocks.flat(), rightBlocks.flat()];
  let index = 0;
  while (index < left.length && left[index].text === right[index]?.text) index++;
  for (const token of [left[index], right[index]].filter(Boolean)) token.isDifference = true;
}

function createTokenElement(token) {
  const element = createElement("span", { className: "token" }, token.text);
  const intensity = COLOURINGS[state.colour].getIntensity(token);
  if (intensity) {
    const hue = state.colour === "logprob" ? "unlikely" : intensity > 0 ? "positive" : "negative";
    element.style.backgroundColor = `rgb(var(--${hue}) / ${(0.55 * Math.abs(intensity)).toFixed(2)})`;
  }
  if (token.isMasked) element.classList.add("masked");
  if (token.isMatch) element.classList.add("match");
  if (token.isDifference) element.classList.add("difference");
  if (token.index !== undefined && /^\n+$/.test(token.text)) element.classList.add("newline");
  tokenByElement.set(element, token);
  return element;
}

function createElision(tokens) {
  const noun = tokens[0].index === undefined ? "more word" : "more token";
  const button = createButton(`… ${formatCount(tokens.length, noun)} …`, expandTokens, "elision");

  function expandTokens() {
    const completion = button.closest(".completion");
    button.replaceWith(createElement("span", {}, tokens.map(createTokenElement)));
    completion?.focus({ preventScroll: true });
  }

  return button;
}

function createTokenText(tokens) {
  const anchors = ["isMatch", "isDifference"].map((key) => tokens.findIndex((token) => token[key]));
  const ranges = anchors.filter((index) => index >= 0).map((index) => [index - CONTEXT_TOKENS, index + CONTEXT_TOKENS]);
  ranges.push([0, HEAD_TOKENS], [tokens.length - TAIL_TOKENS, tokens.length]);
  const children = [];
  let position = 0;
  for (const [start, end] of ranges.sort(([a], [b]) => a - b)) {
    if (start - position >= MIN_ELIDED_TOKENS) {
      children.push(createElision(tokens.slice(position, start)));
      position = start;
    }
    children.push(tokens.slice(position, end).map(createTokenElement));
    position = Math.max(position, end);
  }
  return createElement("div", { className: "text", dir: "auto" }, children);
}

function formatLogprob(logprob) {
  return `${formatNumber(logprob)} (${formatNumber(100 * Math.exp(logprob))}%)`;
}

function describeToken(token) {
  const lines = [
    token.count > 1 ? `tokens ${token.index + 1} to ${token.index + token.count}` : `token ${token.index + 1}`,
  ];
  if (token.isMasked) lines.push("not sampled, so it has no loss");
  if (typeof token.logprob === "number") lines.push(`log-prob ${formatLogprob(token.logprob)}`);
  if (typeof token.baseLogprob === "number") lines.push(`base ${formatLogprob(token.baseLogprob)}`);
  if (typeof token.shift === "number") lines.push(`shift ${formatSigned(token.shift)}`);
  if (typeof token.advantage === "number") lines.push(`advantage ${formatSigned(token.advantage)}`);
  if (token.isDifference) lines.push("the first token at which the runs differ");
  return [
    createElement("code", {}, JSON.stringify(token.text)),
    ...lines.map((line) => createElement("div", {}, line)),
  ];
}

/** Show the values of the token `element`. Any other element, or null, hides the tooltip. */
function showTokenTooltip(element) {
  const tooltip = getElement("tooltip");
  const token = tokenByElement.get(element);
  currentTokenElement?.classList.remove("current");
  currentTokenElement = token?.index === undefined ? null : element;
  tooltip.hidden = !currentTokenElement;
  if (tooltip.hidden) return;
  element.classList.add("current");
  tooltip.replaceChildren(...describeToken(token));
  const box = element.getClientRects()[0] ?? element.getBoundingClientRect();
  const fitsBelow = box.bottom + tooltip.offsetHeight + 12 < innerHeight;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
  tooltip.style.left = `${scrollX + Math.max(8, Math.min(box.left, maxLeft))}px`;
  tooltip.style.top = `${scrollY + (fitsBelow ? box.bottom + 6 : box.top - tooltip.offsetHeight - 6)}px`;
}

function moveTokenCursor(completion, offset) {
  const elements = [...completion.querySelectorAll(".token")].filter((e) => tokenByElement.get(e).index !== undefined);
  const index = elements.indexOf(currentTokenElement);
  const element = index < 0 ? elements.at(offset > 0 ? 0 : -1) : (elements[index + offset] ?? elements[index]);
  element?.scrollIntoView({ block: "nearest" });
  showTokenTooltip(element);
}

function renderLegend() {
  const { ends } = COLOURINGS[state.colour];
  const scale = createElement("i", { className: state.colour === "logprob" ? "sequential" : "diverging" });
  getElement("legend").replaceChildren(...(ends ? [ends[0], scale, ends[1]] : []));
}
