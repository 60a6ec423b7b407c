// Apply changes of the state, and start the page.
"use strict";

let renderCount = 0; // a render is discarded if a later one starts while it decodes samples

function setStatus(text) {
  getElement("status").textContent = text;
}

/** Replace the values of `state` that the shown runs do not have. */
function normalizeState() {
  const splits = getSplits();
  if (!splits.includes(state.split)) state.split = splits[0] ?? "training";
  state.step = findNearestStep(getSteps(), state.step);
  if (!getColourings().includes(state.colour)) state.colour = "logprob";
  state.onlyDiffering &&= isComparingRuns();
}

/** Apply `changes` and render. `targetSample` is included even if it is beyond the first page. */
async function updateState(changes, targetSample = null) {
  const renderId = ++renderCount;
  const container = getElement("groups");
  Object.assign(state, changes);
  normalizeState();
  renderControls();
  saveState();
  let pattern = null;
  try {
    pattern = compileSearchPattern();
  } catch (error) {
    setStatus(error.message);
    container.ariaBusy = "false";
    return;
  }
  container.ariaBusy = "true";
  const isFollowing = state.followedPrompt !== NONE;
  const samples = getSamples().filter((sample) => !isFollowing || sample.prompt === state.followedPrompt);
  const matches = await filterSamples(samples, pattern);
  const shown = samples.filter((sample) => isFollowing || state.allSteps || sample.step === state.step);
  const list = await buildGroupList(shown, matches, pattern, targetSample);
  if (renderId !== renderCount) return;

  const focusedId = container.contains(document.activeElement) && document.activeElement.id;
  showTokenTooltip(null);
  container.replaceChildren(list);
  if (focusedId) getElement(focusedId)?.focus({ preventScroll: true });
  const total = formatCount(shown.length, "completion");
  setStatus(
    hasFilters() ? `${shown.filter((sample) => matches.has(sample)).length.toLocaleString("en")} of ${total}` : total,
  );
  renderSelectionChart(samples, matches);
  updateStepMarkers();
  container.ariaBusy = "false";
}

function selectStep(step, split) {
  return updateState({ step, split, allSteps: false, followedPrompt: NONE });
}

async function followPrompt(followedPrompt) {
  await updateState({ followedPrompt });
  scrollTo(0, 0);
  getElement("followed")?.querySelector("button").focus({ preventScroll: true });
}

async function showFirstDifference() {
  const [sample] = findFirstDifference() ?? [];
  if (!sample) {
    await updateState({});
    setStatus("The runs have no differing completions of one prompt at one step.");
    return;
  }
  const changes = { ...EMPTY_FILTERS, step: sample.step, split: sample.split, allSteps: false, followedPrompt: NONE };
  await updateState({ ...changes, order: "logged", onlyDiffering: true }, sample);
  const completion = getElement(`sample-${sample.id}`);
  if (!completion) return; // a later render replaced this one
  const token = completion.parentElement.querySelector(".difference");
  (token?.closest(".completion") ?? completion).focus({ preventScroll: true });
  const element = token ?? completion;
  if (element.getBoundingClientRect().bottom > innerHeight - 120) element.scrollIntoView({ block: "center" });
  // In a narrow window, the other run's completion is below, where the tooltip would cover it.
  if (completion.offsetTop === completion.nextElementSibling.offsetTop) showTokenTooltip(token);
}

async function main() {
  await loadIndex();
  Object.assign(state, { right: data.runs.length > 1 ? 1 : NONE, colour: data.has_shifts ? "shift" : "logprob" });
  normalizeState();
  state.step = getSteps().at(-1) ?? 0;
  defaultState = { ...state };
  const isRestored = restoreState();
  normalizeState();
  renderHeader();
  initControls();
  renderCharts();
  await (data.is_fork && !isRestored ? showFirstDifference() : updateState({}));
}

main().catch((error) => {
  setStatus(`The page failed to load: ${error.message}`);
  throw error;
});
