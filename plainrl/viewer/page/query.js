// Filter the samples, and align the groups of two runs.
"use strict";

function getShownRuns() {
  return state.right === NONE || state.right === state.left ? [state.left] : [state.left, state.right];
}

/** Whether two runs are shown, and their samples are compared token by token. */
function isComparingRuns() {
  return getShownRuns().length > 1 && !data.analysis;
}

function getSamples(split = state.split) {
  const runs = getShownRuns();
  return data.samples.filter((sample) => sample.split === split && runs.includes(sample.run));
}

function getSteps(split = state.split) {
  return [...new Set(getSamples(split).map((sample) => sample.step))].sort((a, b) => a - b);
}

function getSplits() {
  return ["training", "evaluation"].filter((split) => getSamples(split).length);
}

function findNearestStep(steps, target) {
  const chooseNearer = (best, step) => (Math.abs(step - target) < Math.abs(best - target) ? step : best);
  return steps.reduce(chooseNearer, steps[0] ?? 0);
}

function hasFilters() {
  return Object.keys(EMPTY_FILTERS).some((key) => state[key] !== EMPTY_FILTERS[key]);
}

/** Return null without a search text. Throws SyntaxError for an invalid regular expression. */
function compileSearchPattern() {
  if (!state.text) return null;
  if (state.textMode === "pattern") return new RegExp(state.text, "g");
  return new RegExp(state.text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
}

/** Return the set of `samples` that pass every filter. */
async function filterSamples(samples, pattern) {
  const isPromptSearch = state.textMode === "prompt";
  const texts = pattern && !isPromptSearch ? await loadPayload("texts") : null;
  const hasText = (text) => text.search(pattern) >= 0;
  const minimum = state.minReward === "" ? -Infinity : Number(state.minReward);
  const maximum = state.maxReward === "" ? Infinity : Number(state.maxReward);
  const hasRewardFilter = state.minReward !== "" || state.maxReward !== "";
  const differing = state.onlyDiffering && new Set(findDifferentPairs(samples).flat());

  function isMatch(sample) {
    if (differing && !differing.has(sample)) return false;
    const prompt = data.prompts[sample.prompt];
    if (hasRewardFilter && (sample.reward === null || sample.reward < minimum || sample.reward > maximum)) return false;
    if (state.truncation && Boolean(sample.truncated) !== (state.truncation === "truncated")) return false;
    if (state.dataset && prompt.source !== state.dataset) return false;
    if (state.outcome && prompt.outcome !== state.outcome) return false;
    if (!pattern) return true;
    return isPromptSearch ? prompt.blocks.some((block) => hasText(block.text)) : hasText(texts[sample.id]);
  }

  return new Set(samples.filter(isMatch));
}

/** Pair the groups of one step by prompt. Groups without a counterpart are paired in order. */
function pairGroups(leftGroups, rightGroups) {
  const byPrompt = Map.groupBy(rightGroups, (group) => group[0].prompt);
  const pairs = leftGroups.map((group) => [group, byPrompt.get(group[0].prompt)?.shift()]);
  const unpaired = [...byPrompt.values()].flat();
  for (const pair of pairs) pair[1] ??= unpaired.shift() ?? [];
  return [...pairs, ...unpaired.map((group) => [[], group])];
}

/** Each row has one sample, or undefined, for each column. Samples at one index were drawn with the same seed. */
function alignRows(columns) {
  return [true, false].flatMap((isGreedy) => {
    const parts = columns.map((samples) => samples.filter((sample) => Boolean(sample.greedy) === isGreedy));
    const length = Math.max(...parts.map((samples) => samples.length));
    return Array.from({ length }, (_, index) => parts.map((samples) => samples[index]));
  });
}

/** Return the groups in order of step. A group has one column of samples for each shown run. */
function buildGroups(samples) {
  const byStep = [...Map.groupBy(samples, (sample) => sample.step)].sort(([a], [b]) => a - b);
  return byStep.flatMap(([step, stepSamples]) => {
    const [left, right] = getShownRuns().map((run) => {
      const runSamples = stepSamples.filter((sample) => sample.run === run);
      return [...Map.groupBy(runSamples, (sample) => sample.group).values()];
    });
    const pairs = right ? pairGroups(left, right) : left.map((group) => [group]);
    return pairs.map((columns) => ({ step, columns, rows: alignRows(columns) }));
  });
}

/** Sort by the reward in the first column. The greedy row stays first, and unscored rows go last. */
function sortRows(rows) {
  if (state.order === "logged") return rows;
  const getKey = (row) => {
    const { reward, greedy } = row.find(Boolean);
    if (greedy) return -Number.MAX_VALUE;
    if (reward === null) return Number.MAX_VALUE;
    return state.order === "descending" ? -reward : reward;
  };
  return rows.toSorted((a, b) => getKey(a) - getKey(b));
}

function isDifferentPair([left, right]) {
  return Boolean(left && right) && left.prompt === right.prompt && left.checksum !== right.checksum;
}

function findDifferentPairs(samples) {
  return buildGroups(samples).flatMap((group) => group.rows.filter(isDifferentPair));
}

/** The earliest row in which the two runs completed one prompt differently. A step trains before it evaluates. */
function findFirstDifference() {
  const rows = getSplits().flatMap((split) => findDifferentPairs(getSamples(split)).slice(0, 1));
  return rows.sort((a, b) => a[0].step - b[0].step)[0];
}
