// What every Plotly chart shares, and the two that need nothing more.
"use strict";

// After Okabe and Ito, so that readers with any common colour blindness can tell them apart.
const PALETTE = ["#2b86c5", "#e69f00", "#12a579", "#cc79a7", "#6cc0ee", "#d9621c", "#d9cc32", "#8a76d8", "#a67c52"];
const OTHER_COLOUR = "#939ca6";
const MARGIN = { l: 76, r: 290, t: 26, b: 44, autoexpand: false };
const CONFIG = {
  displaylogo: false,
  responsive: true,
  doubleClick: "reset",
  showTips: false,
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]],
};

function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// Plotly reads tags in any label, and a name from a trace must stay text.
function asLabel(text, longest = Infinity) {
  const short = text.length > longest ? `…${text.slice(1 - longest)}` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// A source line loses its folders, which a legend has no room for.
function withoutFolders(name) {
  return name.replace(/^\S*\/(?=[^/\s]+:\d)/, "");
}

function legendLabel(name) {
  return asLabel(withoutFolders(name), 34);
}

function axis(more) {
  return { gridcolor: themed("rule"), linecolor: themed("rule"), zeroline: false, ...more };
}

function chartLayout(more) {
  return {
    margin: MARGIN,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif", size: 12, color: themed("ink") },
    hoverlabel: { bgcolor: themed("card"), bordercolor: themed("faint"), font: { color: themed("ink") }, namelength: -1 },
    modebar: { bgcolor: "rgba(0,0,0,0)", color: themed("faint"), activecolor: themed("ink") },
    showlegend: true,
    ...more,
  };
}

function upright(x, colour, dash) {
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: colour, width: 1.5, dash } };
}

function drawOverheads(element, { overheads: { curves, bound, checkpointing }, budget, budgetName }) {
  const all = [...Object.values(curves).flat(), ...bound, ...(checkpointing ? [checkpointing] : [])];
  const unit = unitFor(largest(all.map(([bytes]) => bytes)));
  const series = (name, points, more) => ({
    name: legendLabel(name),
    x: points.map(([bytes]) => bytes / unit.bytes),
    y: points.map(([, overhead]) => overhead),
    hovertemplate: `%{y:.1%} at %{x:.2f} ${unit.name}`,
    ...more,
  });
  const traces = Object.entries(curves).reverse().map(([name, points], index) =>
    series(name, points, { mode: "lines+markers", line: { color: PALETTE[index % PALETTE.length] } }));
  const ink = themed("ink");
  if (bound.length) {
    traces.push(series("lower bound in the recorded order", bound, { mode: "lines", line: { color: ink, dash: "dash", width: 1 } }));
  }
  if (checkpointing) {
    const marker = { color: ink, symbol: "star", size: 14 };
    traces.push(series("checkpointing every block", [checkpointing], { mode: "markers", marker }));
  }
  const highest = Math.min(Math.max(largest(all.map(([, overhead]) => overhead)), 0.01), 1);
  return Plotly.newPlot(element, traces, chartLayout({
    xaxis: axis({ title: { text: `budget (${unit.name})` }, rangemode: "tozero" }),
    yaxis: axis({ title: { text: "overhead" }, tickformat: "~%", range: [-0.03 * highest, 1.08 * highest] }),
    shapes: budget === null ? [] : [{ ...upright(budget / unit.bytes, themed("faint"), "dot"), name: budgetName, showlegend: true }],
  }), CONFIG);
}

function drawChanges(element, heading, changes) {
  const unit = unitFor(largest(changes.map(([, growth]) => Math.abs(growth))));
  const rows = changes.map((_, row) => row);
  const ends = [Math.min, Math.max].map((end) => end(0, ...changes.map(([, growth]) => growth / unit.bytes)));
  const room = 0.15 * (ends[1] - ends[0]); // for a label beside a short bar
  const bars = {
    type: "bar",
    orientation: "h",
    x: changes.map(([, growth]) => growth / unit.bytes),
    y: rows,
    text: changes.map(([, growth]) => (growth > 0 ? "+" : "") + formatBytes(growth)),
    hoverinfo: "skip",
    marker: { color: changes.map(([, growth]) => (growth > 0 ? PALETTE[5] : PALETTE[0])) },
  };
  element.style.height = `${76 + 26 * rows.length}px`;
  return Plotly.newPlot(element, [bars], chartLayout({
    margin: { l: 330, r: 80, t: 30, b: 40 },
    showlegend: false,
    title: { text: `by ${heading}`, x: 0, font: { size: 13 } },
    xaxis: axis({ range: [ends[0] - room, ends[1] + room], ticksuffix: ` ${unit.name}`, zeroline: true, zerolinecolor: themed("faint"), fixedrange: true }),
    yaxis: axis({ tickvals: rows, ticktext: changes.map(([label]) => asLabel(label, 48)), autorange: "reversed", showgrid: false, fixedrange: true, ticklabelstandoff: 8 }),
  }), { ...CONFIG, displayModeBar: false });
}
