// Render groups: a prompt, and its completions in one column for each run.
"use strict";

const ROWS_PER_PAGE = 64;

function createBadge(label, className = "") {
  return createElement("span", { className: `badge ${className}` }, label);
}

function createField(name, value) {
  return createElement("span", { className: "field" }, `${name} `, createElement("b", {}, value));
}

function createBlock(block, tokens) {
  const heading = [block.role, block.turn && `turn ${block.turn}`].filter(Boolean).map((text) => createBadge(text));
  if (block.segment) heading.push(createBadge(`segment ${block.segment + 1}`, "warning"));
  if (block.is_error) heading.push(createBadge("error", "negative"));
  if (typeof block.reward === "number") heading.push(createField("reward", formatNumber(block.reward)));
  if (typeof block.advantage === "number") heading.push(createField("advantage", formatSigned(block.advantage)));
  const calls = (block.calls ?? []).map((call) =>
    createElement(
      "div",
      { className: "tool-call" },
      createBadge("call"),
      createElement("b", {}, call.name),
      call.arguments,
    ),
  );
  return createElement(
    "div",
    { className: `block ${block.turn ? "action" : block.role ? "message" : ""}` },
    heading.length > 0 && createElement("div", { className: "meta" }, heading),
    (tokens.length > 0 || !calls.length) && createTokenText(tokens),
    calls,
  );
}

function createPrompt(promptId, pattern) {
  const prompt = data.prompts[promptId];
  const isPlain = prompt.blocks.length === 1 && prompt.blocks[0].role === "user";
  const blocks = prompt.blocks.map((block) => {
    const tokens = buildTokens(block, null);
    if (pattern && state.textMode === "prompt") markMatches(tokens, pattern);
    return createBlock(isPlain ? {} : block, tokens);
  });
  const answer = prompt.answer && createElement("div", { className: "answer" }, createField("answer", prompt.answer));
  return createElement("div", { className: "prompt" }, blocks, answer);
}

function createCompletion(sample, tokensByBlock, { isMatch, isIdentical, meanReward }) {
  const { blocks, parts, advantage, token_count: tokenCount } = sample.details;
  // Without an advantage, as in an evaluation, the reward is compared with the mean of the step.
  const sign = Math.sign(advantage ?? (sample.reward ?? meanReward) - meanReward);
  const partEntries = Object.entries(parts);
  const isOnlyPart = partEntries.length === 1 && partEntries[0][1] === sample.reward;
  const meta = createElement(
    "div",
    { className: "meta" },
    createBadge(`reward ${formatNumber(sample.reward)}`, `reward ${["negative", "", "positive"][sign + 1]}`),
    typeof advantage === "number" && createField("advantage", formatSigned(advantage)),
    !isOnlyPart && partEntries.map(([name, value]) => createField(name, formatNumber(value))),
    tokenCount > 0 && createElement("span", {}, formatCount(tokenCount, "token")),
    sample.greedy && createBadge("greedy"),
    sample.truncated && createBadge("truncated", "warning"),
    isIdentical && createBadge("identical"),
    getShownRuns().length > 1 && createRunLabel(sample.run),
  );
  const properties = { className: `completion ${isMatch ? "" : "unmatched"}`, tabIndex: 0, id: `sample-${sample.id}` };
  const content = blocks.map((block, index) => createBlock(block, tokensByBlock[index]));
  const element = createElement("article", properties, meta, createElement("div", {}, content));
  element.dataset.prompt = sample.prompt;
  return element;
}

function createRow(row, { matches, pattern, meanRewards }) {
  const tokens = row.map((sample) =>
    sample?.details.blocks.map((block) => buildTokens(block, sample.details.advantage)),
  );
  if (pattern && state.textMode !== "prompt") {
    for (const blockTokens of tokens.filter(Boolean).flat()) markMatches(blockTokens, pattern);
  }
  if (isComparingRuns() && isDifferentPair(row)) markDifference(...tokens);
  const isSamePair = row.length > 1 && row.every(Boolean) && row[0].prompt === row[1].prompt && !isDifferentPair(row);
  const cells = row.map((sample, column) => {
    if (!sample) return createElement("div", { className: "absent" });
    const options = { isMatch: matches.has(sample), isIdentical: isSamePair && column > 0 };
    return createCompletion(sample, tokens[column], { ...options, meanReward: meanRewards.get(sample.step) });
  });
  return createElement("div", { className: "row" }, cells);
}

function createCountField([model, { correct_count: correctCount, sample_count: sampleCount }]) {
  return createField(model, `${correctCount} of ${sampleCount} correct`);
}

function createGroupHeader(group, pattern) {
  const first = group.columns.flat()[0];
  const { source, outcome, counts } = data.prompts[first.prompt];
  const isFollowing = state.followedPrompt !== NONE;
  const title = data.analysis ? `Problem ${first.group}` : `Step ${group.step}, group ${first.group}`;
  const means = group.columns.map((samples) => formatNumber(computeMean(samples.map((sample) => sample.reward))));
  const meta = createElement(
    "div",
    { className: "meta" },
    createElement("h2", {}, title),
    !getElement("dataset").hidden && createElement("span", {}, source),
    outcome && createBadge(outcome, { gained: "positive", lost: "negative" }[outcome]),
    outcome ? Object.entries(counts).map(createCountField) : createField("mean reward", means.join(" | ")),
    !isFollowing && !data.analysis && createButton("Follow prompt", () => followPrompt(first.prompt), "follow"),
  );
  const promptIds = [...new Set(group.columns.filter((samples) => samples.length).map(([sample]) => sample.prompt))];
  const prompts =
    !isFollowing &&
    createElement(
      "div",
      { className: "row" },
      promptIds.map((id) => createPrompt(id, pattern)),
    );
  return createElement("div", { className: "group-header" }, meta, prompts);
}

function createFollowedPrompt(pattern) {
  const title = createElement("h2", {}, "One prompt over the steps");
  const button = createButton("Stop following", () => followPrompt(NONE), "follow");
  const meta = createElement("div", { className: "meta" }, title, button);
  const header = createElement("div", { className: "group-header" }, meta, createPrompt(state.followedPrompt, pattern));
  return createElement("section", { className: "group", id: "followed" }, header);
}

/** Append `entries`, each a group and one of its rows, to `parent`. Their details must be loaded. */
function appendRows(parent, entries, context) {
  for (const { group, row } of entries) {
    if (!group.element) {
      group.element = createElement("section", { className: "group" }, createGroupHeader(group, context.pattern));
      parent.append(group.element);
    }
    group.element.append(createRow(row, context));
  }
}

/** Append the rows from `start` to `end`, and a button for the next page. */
async function appendPage(parent, entries, start, end, context) {
  const page = entries.slice(start, end);
  await Promise.all(page.flatMap(({ row }) => row.filter(Boolean).map(loadDetails)));
  appendRows(parent, page, context);
  if (end >= entries.length) return;
  const button = createButton(`Show more (${formatCount(entries.length - end, "row")} left)`, showMore, "more");
  parent.append(button);

  async function showMore() {
    button.disabled = true;
    await appendPage(parent, entries, end, end + ROWS_PER_PAGE, context);
    button.remove();
    getElement(`sample-${entries[end].row.find(Boolean).id}`)?.focus({ preventScroll: true });
  }
}

/** Build the list of the rows that have a sample in `matches`. It extends at least to `targetSample`. */
async function buildGroupList(samples, matches, pattern, targetSample) {
  const entries = buildGroups(samples).flatMap((group) => {
    const rows = group.rows.filter((row) => row.some((sample) => matches.has(sample)));
    return sortRows(rows).map((row) => ({ group, row }));
  });
  const byStep = [...Map.groupBy(getSamples(), (sample) => sample.step)];
  const meanRewards = new Map(byStep.map(([step, all]) => [step, computeMean(all.map((sample) => sample.reward))]));
  const list = createElement("div", {}, state.followedPrompt !== NONE && createFollowedPrompt(pattern));
  const targetIndex = targetSample ? entries.findIndex(({ row }) => row.includes(targetSample)) : 0;
  await appendPage(list, entries, 0, targetIndex + ROWS_PER_PAGE, { matches, pattern, meanRewards });
  if (!entries.length) list.append(createEmptyMessage());
  return list;
}

function createEmptyMessage() {
  if (!getSamples().length) return createElement("p", { className: "empty" }, "This run has logged no samples.");
  const canWiden = !state.allSteps && state.followedPrompt === NONE && getSteps().length > 1;
  const button = canWiden && createButton("Search all steps", () => updateState({ allSteps: true }));
  return createElement("p", { className: "empty" }, "No completion matches. ", button);
}
