// Draw curves with Plotly. It interprets markup in labels, so no logged text is passed to it.
"use strict";

const CHART_HEIGHT = 130;
const MAX_MARKED_POINTS = 40;
const PLOT_CONFIG = { displayModeBar: false, responsive: true, showTips: false };

let selectionChart = null;

function createTrace(runIndex, { x, y }) {
  const colour = getRunColour(runIndex);
  const mode = x.length <= MAX_MARKED_POINTS ? "lines+markers" : "lines";
  return {
    x,
    y,
    mode,
    line: { color: colour, width: 1.6 },
    marker: { size: 4 },
    hovertemplate: "%{y:.4~g}<extra></extra>",
  };
}

function buildLayout(traces, xAxis) {
  // The colours are translucent greys, which suit both themes.
  const axis = { gridcolor: "rgba(128,128,128,.16)", zerolinecolor: "rgba(128,128,128,.35)", automargin: true };
  const isShort = traces.every(({ x }) => x.at(-1) - x[0] < 6);
  return {
    height: CHART_HEIGHT,
    margin: { l: 30, r: 10, t: 4, b: 20 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 10, color: "#80868f" },
    showlegend: false,
    hovermode: "x",
    hoverdistance: -1,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a touch must scroll the page
    xaxis: { ...axis, showgrid: false, zeroline: false, ...(isShort && { dtick: 1 }), ...xAxis },
    yaxis: { ...axis, nticks: 5, fixedrange: true },
  };
}

/** A solid line at the selected step, and a dotted line where each fork begins. */
function buildStepShapes() {
  const createLine = (step, color, dash) => ({
    type: "line",
    x0: step,
    x1: step,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color, dash, width: 1.2 },
  });
  const forks = data.runs.flatMap((run, index) =>
    run.fork_step === null ? [] : [createLine(run.fork_step, getRunColour(index), "dot")],
  );
  const hasStep = !state.allSteps && state.followedPrompt === NONE && data.samples.length;
  return hasStep ? [...forks, createLine(state.step, "#80868f", "solid")] : forks;
}

function createChart(...caption) {
  const plot = createElement("div", { className: "plot" });
  const figure = createElement("figure", {}, createElement("figcaption", {}, caption), plot);
  getElement("charts").append(figure);
  return { figure, plot };
}

/** Draw curves against the step. `chart.onSelect` receives the step that is clicked. */
function drawStepChart(chart, traces) {
  const isNew = !chart.plot.data;
  Plotly.react(chart.plot, traces, { ...buildLayout(traces), shapes: buildStepShapes() }, PLOT_CONFIG);
  if (isNew) chart.plot.on("plotly_click", ({ points }) => chart.onSelect(points[0].x));
}

function getMetricNames() {
  return [...new Set(data.runs.flatMap((run) => Object.keys(run.curves)))].sort();
}

/** Return a function that draws the chart. Charts are drawn once all are in the grid, which sets their width. */
function addMetricChart(name) {
  const select = createElement("select", { ariaLabel: "Metric", onchange: drawMetric });
  setOptions(
    select,
    getMetricNames().map((metric) => [metric, metric]),
  );
  select.value = name;
  const closeButton = Object.assign(createButton("×", removeChart, "remove"), { ariaLabel: "Remove chart" });
  const chart = createChart(select, closeButton);
  chart.onSelect = (step) => selectStep(step, select.value.startsWith("eval/") ? "evaluation" : "training");

  function drawMetric() {
    const getCurve = (run) => (Object.hasOwn(run.curves, select.value) ? run.curves[select.value] : null);
    const traces = data.runs.map((run, index) => getCurve(run) && createTrace(index, getCurve(run)));
    // A fork repeats its parent's first steps, so the earlier run is drawn on top.
    drawStepChart(chart, traces.filter(Boolean).reverse());
  }

  function removeChart() {
    Plotly.purge(chart.plot);
    chart.figure.remove();
    getElement("add-chart").focus();
  }

  return drawMetric;
}

function addUnusedMetricChart() {
  const shown = [...getElement("charts").querySelectorAll("select")].map((select) => select.value);
  const names = getMetricNames();
  addMetricChart(names.find((name) => !shown.includes(name)) ?? names[0])();
}

function renderAnalysisCharts({ k, base, trained, difference, low, high }) {
  const xAxis = { type: "log", dtick: undefined, tickvals: k };
  const band = { x: k, mode: "lines", line: { width: 0 }, hoverinfo: "skip", fillcolor: "rgba(128,128,128,.2)" };
  const curves = [base, trained].map((y, index) => createTrace(index, { x: k, y }));
  const interval = [
    { ...band, y: low },
    { ...band, y: high, fill: "tonexty" },
    createTrace(1, { x: k, y: difference }),
  ];
  const charts = [createChart("pass@k against k"), createChart("trained − base, with its 95% interval")];
  [curves, interval].forEach((traces, index) =>
    Plotly.react(charts[index].plot, traces, buildLayout(traces, xAxis), PLOT_CONFIG),
  );
}

function renderCharts() {
  if (!data.analysis) data.metrics.map(addMetricChart).forEach((drawMetric) => drawMetric());
  else if (data.analysis.pass_at_k) renderAnalysisCharts(data.analysis.pass_at_k);
  // Adding or removing a chart changes the width of the others.
  new MutationObserver(() => {
    for (const plot of getElement("charts").querySelectorAll(".js-plotly-plot")) Plotly.Plots.resize(plot);
  }).observe(getElement("charts"), { childList: true });
}

function updateStepMarkers() {
  const shapes = buildStepShapes();
  const getKey = (lines) => JSON.stringify((lines ?? []).map((line) => line.x0));
  for (const plot of data.analysis ? [] : getElement("charts").querySelectorAll(".js-plotly-plot")) {
    if (getKey(plot.layout.shapes) !== getKey(shapes)) Plotly.relayout(plot, { shapes: buildStepShapes() });
  }
}

/** Plot the followed prompt's reward, or else the fraction of each step's `samples` that are in `matches`. */
function renderSelectionChart(samples, matches) {
  const isFollowing = state.followedPrompt !== NONE;
  if (!(isFollowing || hasFilters()) || getSteps().length < 2) {
    if (selectionChart) Plotly.purge(selectionChart.plot);
    selectionChart?.figure.remove();
    selectionChart = null;
    return;
  }
  selectionChart ??= createChart();
  selectionChart.figure.id = "selection-chart";
  selectionChart.figure.firstChild.textContent = isFollowing ? "reward of this prompt" : "fraction matching";
  selectionChart.onSelect = (step) => selectStep(step, state.split);
  const getValue = (sample) => (isFollowing ? sample.reward : Number(matches.has(sample)));
  const traces = getShownRuns().map((run) => {
    const byStep = Map.groupBy(
      samples.filter((sample) => sample.run === run),
      (sample) => sample.step,
    );
    return createTrace(run, {
      x: [...byStep.keys()],
      y: [...byStep.values()].map((all) => computeMean(all.map(getValue))),
    });
  });
  drawStepChart(selectionChart, traces.reverse());
}
