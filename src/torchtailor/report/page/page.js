"use strict";

const charts = JSON.parse(document.getElementById("charts").textContent);
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const options = { displayModeBar: false, responsive: true };
const base = { paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", font: { color: theme("--ink"), family: "system-ui, sans-serif" } };
// Okabe and Ito's palette, which stays distinct under colour blindness.
const colours = {
  parameters: "#0072b2", buffers: "#999999", inputs: "#f0e442", gradients: "#cc79a7",
  optimizer: "#56b4e9", activations: "#e69f00", temporary: "#009e73",
};

function drawMemory(element, step) {
  const { unit, scale, highest, limit } = charts.memory;
  const traces = step.kinds.map(([kind, levels]) => ({
    name: kind, x: step.ops, y: levels.map((bytes) => bytes / scale), stackgroup: "all", mode: "lines",
    line: { width: 0 }, fillcolor: colours[kind], hovertemplate: `%{y:.3~r} ${unit}`,
  }));
  if (step.offloaded.length) {
    traces.push({
      name: "off the device", x: step.ops, y: step.offloaded.map((bytes) => bytes / scale), mode: "lines",
      line: { color: theme("--ink"), width: 1.5, dash: "dashdot" }, hovertemplate: `%{y:.3~r} ${unit}`,
    });
  }
  traces.push({
    x: step.ops, y: step.ops.map(() => 0), text: step.places, mode: "lines", line: { width: 0 },
    showlegend: false, hovertemplate: "%{text}<extra></extra>",
  });
  const rule = (line) => ({ type: "line", line: { color: theme("--quiet"), width: 1, dash: "dot" }, ...line });
  const shapes = step.phases.slice(1).map(([, op]) => rule({ x0: op, x1: op, yref: "paper", y0: 0, y1: 1 }));
  const annotations = step.phases.map(([phase, op]) => ({
    text: phase, x: op, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, font: { color: theme("--quiet") },
    xanchor: op > 0.9 * step.ops.at(-1) ? "right" : "left",
  }));
  const isLate = step.peak.op > 0.5 * step.ops.at(-1);
  annotations.push({
    text: step.peak.label, x: step.peak.op, y: step.peak.bytes / scale, ay: -20, arrowcolor: theme("--ink"),
    ax: isLate ? -50 : 50,
  });
  if (limit) {
    const label = { xref: "paper", x: isLate ? 0 : 1, xanchor: isLate ? "left" : "right", showarrow: false };
    if (limit.bytes === null) {
      annotations.push({ ...label, text: `\u2191 ${limit.label}`, yref: "paper", y: 1, yanchor: "top" });
    } else {
      const y = limit.bytes / scale;
      shapes.push(rule({ xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: theme("--ink"), width: 1.5, dash: "dash" } }));
      annotations.push({ ...label, text: limit.label, y, yanchor: "bottom", bgcolor: theme("--paper"), yshift: 2 });
    }
  }
  return Plotly.newPlot(element, traces, {
    ...base, shapes, annotations, hovermode: "x unified", hoverlabel: { bgcolor: theme("--paper") },
    margin: { l: 55, r: 10, t: 25, b: 10 }, legend: { orientation: "h", y: -0.18, traceorder: "normal" },
    xaxis: { title: { text: "op", standoff: 2 }, showgrid: false, zeroline: false, range: [0, step.ops.at(-1) || 1] },
    yaxis: { title: { text: unit }, range: [0, (1.15 * highest) / scale], gridcolor: theme("--rule"), zeroline: false },
  }, options);
}

function drawIcicle(measure, chosen) {
  const { ids, parents, labels, levels } = charts.icicle;
  const shown = Math.min(levels, 8);
  document.getElementById("icicle").style.height = `${35 + 56 * shown}px`;
  for (const button of chosen.parentElement.children) button.setAttribute("aria-pressed", button === chosen);
  return Plotly.react("icicle", [{
    type: "icicle", ids, parents, labels, values: measure.own, text: measure.texts, branchvalues: "remainder",
    tiling: { orientation: "v" }, sort: false, maxdepth: shown, leaf: { opacity: 1 }, root: { color: "#b8c0cc" }, textfont: { color: "#1c2330" },
    marker: { line: { color: theme("--paper"), width: 2 } },
    textinfo: "label+text", hovertemplate: "%{label}<br>%{text}, %{percentRoot:.1%}<extra></extra>",
  }], {
    ...base, margin: { l: 0, r: 0, t: 25, b: 10 }, uniformtext: { minsize: 11, mode: "hide" },
    iciclecolorway: ["#8ecdf0", "#f3c566", "#73cdb3", "#e0aeca", "#f3eb8a"], extendiciclecolors: false,
  }, options);
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const isFigure = header.classList.contains("figure");
  const descending = header.ariaSort ? header.ariaSort === "ascending" : isFigure;
  for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
  header.ariaSort = descending ? "descending" : "ascending";
  const words = new Intl.Collator(undefined, { numeric: true });
  const compare = (a, b) => (isFigure ? a.dataset.order - b.dataset.order : words.compare(a.textContent, b.textContent));
  const rows = [...body.rows].sort(
    (a, b) => (descending ? -1 : 1) * compare(a.cells[header.cellIndex], b.cells[header.cellIndex]),
  );
  rows.forEach((row) => body.append(row));
}

document.querySelectorAll("th").forEach((header) => header.addEventListener("click", () => sortBy(header)));
const drawn = [...document.querySelectorAll(".memory")].map((element, index) => drawMemory(element, charts.memory.steps[index]));
charts.icicle.measures.forEach((measure, index) => {
  const button = document.createElement("button");
  button.textContent = measure.title;
  button.setAttribute("aria-pressed", false);
  button.addEventListener("click", () => drawIcicle(measure, button));
  document.getElementById("measures").append(button);
  if (index === 0) drawn.push(drawIcicle(measure, button));
});
document.getElementById("icicle").hidden = charts.icicle.measures.length === 0;
