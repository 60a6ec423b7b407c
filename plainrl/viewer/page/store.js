// Decode the payloads that store.py wrote, and hold the page's state.
"use strict";

const EMPTY_FILTERS = {
  text: "",
  minReward: "",
  maxReward: "",
  truncation: "",
  dataset: "",
  outcome: "",
  onlyDiffering: false,
};
const NONE = -1; // for `right` and `followedPrompt`

const payloads = new Map();
let data; // the index: runs, prompts and one entry for each sample
let defaultState;

// A control whose id is a key of `state` is bound to that key.
const state = {
  split: "training",
  step: 0,
  allSteps: false,
  left: 0,
  right: NONE,
  followedPrompt: NONE,
  colour: "logprob",
  order: "descending",
  textMode: "completion",
  ...EMPTY_FILTERS,
};

/** An element is complete once the parser has reached its sibling, or the end of the document. */
async function waitUntilParsed(id) {
  while (document.readyState === "loading" && !getElement(id)?.nextElementSibling) {
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
  return getElement(id);
}

async function decodePayload(name) {
  const binary = atob((await waitUntilParsed(`payload-${name}`)).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  const stream = new DecompressionStream("gzip");
  return new Response(new Response(bytes).body.pipeThrough(stream)).json();
}

function loadPayload(name) {
  if (!payloads.has(name)) payloads.set(name, decodePayload(name));
  return payloads.get(name);
}

/** Set `sample.details` to the sample's blocks, reward parts and advantage. */
async function loadDetails(sample) {
  const chunk = await loadPayload(`chunk-${Math.floor(sample.id / data.chunk_size)}`);
  sample.details = chunk[sample.id % data.chunk_size];
}

async function loadIndex() {
  data = await loadPayload("index");
  data.samples.forEach((sample, id) => (sample.id = id));
}

/** Convert the string of a control or a URL to the type of `state[key]`. */
function parseStateValue(key, value) {
  if (typeof state[key] === "number") return Number(value);
  return typeof state[key] === "boolean" ? value === "true" : value;
}

/** The URL's fragment holds the state, so a reload or a shared link restores the view. */
function saveState() {
  const changes = Object.entries(state).filter(([key, value]) => value !== defaultState[key]);
  try {
    history.replaceState(null, "", `#${new URLSearchParams(changes)}`);
  } catch {
    // A notebook's sandboxed frame has no URL of its own.
  }
}

/** Return whether the URL had any state. */
function restoreState() {
  const entries = [...new URLSearchParams(location.hash.slice(1))].filter(([key]) => Object.hasOwn(state, key));
  for (const [key, value] of entries) state[key] = parseStateValue(key, value);
  // The link may be from an earlier version of the page, with other runs or samples.
  if (!data.runs[state.left]) state.left = defaultState.left;
  if (!data.runs[state.right]) state.right = NONE;
  if (!data.prompts[state.followedPrompt]) state.followedPrompt = NONE;
  if (!Object.hasOwn(COLOURINGS, state.colour)) state.colour = defaultState.colour;
  return entries.length > 0;
}
