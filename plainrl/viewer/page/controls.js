// The header, the toolbar and the keyboard shortcuts.
"use strict";

const TYPING_DELAY_MS = 150;

function getDifferingFlags() {
  const names = [...new Set(data.runs.flatMap((run) => Object.keys(run.flags)))];
  const isDifferent = (name) => new Set(data.runs.map((run) => run.flags[name])).size > 1;
  return { names, differing: names.filter(isDifferent) };
}

function formatFlagName(name) {
  return name === "script" ? name : `--${name.replaceAll("_", "-")}`;
}

function renderHeader() {
  const { names, differing } = getDifferingFlags();
  const hasSeveralRuns = data.runs.length > 1 && !data.analysis;
  const summarised = hasSeveralRuns ? differing.slice(0, 2) : data.analysis ? ["model"] : ["script", "model"];
  const items = data.runs.map((run, index) => {
    const formatFlag = (name) => (hasSeveralRuns ? `${formatFlagName(name)} ` : "") + (run.flags[name] || "none");
    const notes = [run.fork_step !== null && `forked at step ${run.fork_step}`, ...summarised.map(formatFlag)];
    return createElement(
      "li",
      {},
      createRunLabel(index),
      createElement("small", {}, notes.filter(Boolean).join(" · ")),
    );
  });
  getElement("runs").replaceChildren(...items);

  const labels = data.runs.map((_, index) => createElement("th", {}, createRunLabel(index)));
  const rows = [...new Set([...differing, ...names])].map((name) => {
    const cells = data.runs.map((run) => createElement("td", {}, run.flags[name]));
    const className = differing.includes(name) ? "differing" : "";
    return createElement("tr", { className }, createElement("th", {}, formatFlagName(name)), cells);
  });
  getElement("flags")
    .querySelector("table")
    .append(createElement("tr", {}, createElement("td"), labels), ...rows);

  const coverage = data.analysis?.coverage;
  const notices = [
    coverage && `Problems: ${coverage.gained} gained and ${coverage.lost} lost.`,
    coverage && `Both models solve ${coverage.both}, and neither solves ${coverage.neither}.`,
    data.omission && `To limit its size, this page has ${data.omission}. See --steps and --max-megabytes.`,
  ].filter(Boolean);
  Object.assign(getElement("notice"), { hidden: !notices.length, textContent: notices.join(" ") });
}

function getColourings() {
  const isAvailable = { logprob: true, advantage: state.split === "training", shift: data.has_shifts, none: true };
  return Object.keys(COLOURINGS).filter((name) => isAvailable[name]);
}

/** Fill the select `id` with the distinct values of a prompt's field. It is hidden unless there are several. */
function initPromptFilter(id, field, allLabel) {
  const values = [...new Set(data.prompts.map((prompt) => prompt[field]))].filter(Boolean).sort();
  setOptions(getElement(id), [["", allLabel], ...values.map((value) => [value, value])]);
  getElement(id).hidden = values.length < 2;
}

function renderControls() {
  const steps = getSteps();
  const labels = { training: "Training", evaluation: "Evaluation" };
  setOptions(
    getElement("split"),
    getSplits().map((split) => [split, labels[split]]),
  );
  setOptions(
    getElement("colour"),
    getColourings().map((name) => [name, COLOURINGS[name].label]),
  );
  for (const [key, value] of Object.entries(state)) {
    const control = getElement(key);
    // A field that is being typed in may be ahead of the state, or hold a prefix such as "1." or "-".
    const isBeingEdited = control === document.activeElement && control.oninput;
    if (control && !isBeingEdited) control[control.type === "checkbox" ? "checked" : "value"] = value;
  }
  const slider = getElement("step-slider");
  Object.assign(slider, {
    max: steps.length - 1,
    value: steps.indexOf(state.step),
    ariaValueText: `step ${state.step}`,
  });
  getElement("stepper").classList.toggle("inactive", state.allSteps || state.followedPrompt !== NONE);
  getElement("stepper").hidden = steps.length < 2;
  getElement("split").hidden = Boolean(data.analysis);
  getElement("toolbar").hidden = !data.samples.length;
  for (const id of ["first-difference", "differing-filter"]) getElement(id).hidden = !isComparingRuns();
  getElement("clear-filters").hidden = !hasFilters();
  renderLegend();
}

function bindControl(key) {
  const control = getElement(key);
  if (!control) return;
  const isTyped = ["search", "number"].includes(control.type);
  let timer;

  function applyValue() {
    if (key === "step") return selectStep(Number(control.value), state.split);
    const value = control.type === "checkbox" ? control.checked : parseStateValue(key, control.value);
    updateState(key === "allSteps" ? { allSteps: value, followedPrompt: NONE } : { [key]: value });
  }

  if (key === "step" || !isTyped) {
    control.onchange = applyValue;
    return;
  }
  control.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => updateState({ [key]: control.value }), TYPING_DELAY_MS);
  };
}

function moveStep(offset) {
  const steps = getSteps();
  selectStep(steps[steps.indexOf(state.step) + offset] ?? state.step, state.split);
}

function moveFocus(offset) {
  const completions = [...document.querySelectorAll(".completion")];
  const index = completions.indexOf(document.activeElement.closest(".completion"));
  const toolbarBottom = Math.max(0, getElement("toolbar").getBoundingClientRect().bottom);
  const isVisible = (element) => element.getBoundingClientRect().bottom > toolbarBottom;
  (index < 0 ? completions.find(isVisible) : completions[index + offset])?.focus();
  showTokenTooltip(null);
}

function getNextItem(items, current) {
  return items[(items.indexOf(current) + 1) % items.length];
}

function toggleFollowing(completion) {
  if (state.followedPrompt !== NONE) followPrompt(NONE);
  else if (completion && !data.analysis) followPrompt(Number(completion.dataset.prompt));
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") {
    event.preventDefault(); // a search field would clear itself
    document.activeElement.blur();
    showTokenTooltip(null);
    return;
  }
  const isArrow = event.key.startsWith("Arrow");
  if (event.target.matches("select, [type=search], [type=number]") || (isArrow && event.target.matches("[type=range]")))
    return;
  const completion = event.target.closest(".completion");
  const moveHorizontally = (offset) => (completion ? moveTokenCursor(completion, offset) : moveStep(offset));
  const actions = {
    ArrowLeft: () => moveHorizontally(-1),
    ArrowRight: () => moveHorizontally(1),
    "[": () => moveStep(-1),
    "]": () => moveStep(1),
    j: () => moveFocus(1),
    k: () => moveFocus(-1),
    f: () => toggleFollowing(completion),
    a: () => updateState({ allSteps: !state.allSteps, followedPrompt: NONE }),
    e: () => updateState({ split: getNextItem(getSplits(), state.split), followedPrompt: NONE }),
    c: () => updateState({ colour: getNextItem(getColourings(), state.colour) }),
    d: () => isComparingRuns() && showFirstDifference(),
    "/": () => getElement("text").select(),
    "?": () => getElement("help").showModal(),
  };
  if (!Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]();
}

function toggleTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

function initControls() {
  const runOptions = data.runs.map((run, index) => [index, run.label]);
  setOptions(getElement("left"), runOptions);
  setOptions(getElement("right"), [[NONE, "none"], ...runOptions]);
  getElement("run-choices").hidden = data.runs.length < 2;
  getElement("add-chart").hidden = Boolean(data.analysis) || !getMetricNames().length;
  initPromptFilter("dataset", "source", "All datasets");
  initPromptFilter("outcome", "outcome", "Any outcome");
  Object.keys(state).forEach(bindControl);
  const clickHandlers = {
    "previous-step": () => moveStep(-1),
    "next-step": () => moveStep(1),
    "first-difference": showFirstDifference,
    "clear-filters": () => updateState(EMPTY_FILTERS),
    "add-chart": addUnusedMetricChart,
    "show-flags": () => getElement("flags").showModal(),
    "show-help": () => getElement("help").showModal(),
    "toggle-theme": toggleTheme,
  };
  for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
  for (const button of document.querySelectorAll("dialog .close"))
    button.onclick = () => button.closest("dialog").close();
  getElement("step-slider").oninput = ({ target }) => selectStep(getSteps()[target.value], state.split);
  document.addEventListener("keydown", handleKey);
  for (const type of ["pointermove", "pointerdown"]) {
    document.addEventListener(type, ({ target }) => target !== currentTokenElement && showTokenTooltip(target));
  }
}
