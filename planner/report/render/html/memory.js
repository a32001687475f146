// Live memory over time, stacked by group.
"use strict";

const MOST_MOMENTS = 900;

// The ranks to draw between two times. A crowded stretch is drawn at its fullest, so no peak is lost.
function momentsBetween({ times, live }, from, to) {
  const first = positionOf(times, from);
  const last = Math.min(positionOf(times, to) + 1, times.length - 1);
  const stride = Math.ceil((last - first + 1) / MOST_MOMENTS);
  const ranks = [first];
  for (let low = first + 1; low < last; low += stride) {
    let fullest = low;
    for (let rank = low; rank < Math.min(low + stride, last); rank++) {
      if (live[rank] > live[fullest]) fullest = rank;
    }
    ranks.push(fullest);
  }
  return last > first ? [...ranks, last] : ranks;
}

function stackedBytes({ buffers, layout, groups }, ranks) {
  const { times, buffer, start, end } = layout;
  const firstFrom = new Int32Array(times.length);
  for (let rank = 0, next = 0; rank < times.length; rank++) {
    if (ranks[next] < rank) next++;
    firstFrom[rank] = next;
  }
  const rows = groups.list.map(() => new Float64Array(ranks.length + 1));
  for (let copy = 0; copy < buffer.length; copy++) {
    const row = rows[groups.of(buffer[copy])], size = buffers.size[buffer[copy]];
    row[firstFrom[start[copy]]] += size;
    row[firstFrom[end[copy]]] -= size;
  }
  for (const row of rows) for (let at = 1; at < row.length; at++) row[at] += row[at - 1];
  return rows.map((row) => Array.from(row.subarray(0, ranks.length)));
}

function momentMarks({ view, layout, rank }) {
  const failures = layout.peak === null ? view.failures : [];
  return [
    { ...upright(layout.times[rank], themed("faint"), "dot"), layer: "below" }, // or it hides a narrow peak
    ...failures.slice(-50).map((time, index) => ({ ...upright(time, themed("bad"), "dash"), name: "out of memory", showlegend: !index })),
  ];
}

async function drawMemory(element, state, pick) {
  const { view, layout, groups } = state;
  const whole = [layout.times[0], layout.times.at(-1)];
  const lines = { ...layout.lines };
  if (view.budget !== null) lines[view.budgetName] = { times: whole, values: [view.budget, view.budget] };
  const highest = Math.max(layout.live[layout.peakRank], ...Object.values(lines).map(({ values }) => largest(values)), 1);
  const unit = unitFor(highest);
  const scaled = (values) => values.map((bytes) => bytes / unit.bytes);
  const stack = (from, to) => {
    const ranks = momentsBetween(layout, from, to);
    const x = ranks.map((rank) => layout.times[rank]);
    return { x: groups.list.map(() => x), y: stackedBytes(state, ranks).map(scaled) };
  };

  const hovertemplate = `%{y:.2f} ${unit.name}`;
  const { x, y } = stack(...whole);
  const traces = groups.list.map(({ name, colour }, at) => ({
    name: legendLabel(name), x: x[at], y: y[at], hovertemplate,
    stackgroup: "live", mode: "lines", fillcolor: colour,
    line: { shape: "hv", width: 0, color: colour },
  }));
  // A peak of a few operators is narrower than a pixel, so only an outline can show it.
  if (traces.length) Object.assign(traces.at(-1).line, { width: 1, color: themed("ink") });
  for (const [name, { times, values }] of Object.entries(lines)) {
    const line = { shape: "hv", width: 1.5, color: themed("ink"), dash: { [view.budgetName]: "dash", reserved: "solid" }[name] ?? "dot" };
    traces.push({ name, x: times, y: scaled(values), mode: "lines", line, hoverinfo: "skip" });
  }
  const peak = layout.live[layout.peakRank], peakTime = layout.times[layout.peakRank];
  const peakLabel = {
    x: peakTime, y: peak / unit.bytes, text: `peak ${formatBytes(peak)}`,
    ax: 2 * peakTime > whole[0] + whole[1] ? -64 : 64, ay: -14, arrowhead: 2, arrowwidth: 1, arrowcolor: themed("ink"),
  };
  await Plotly.newPlot(element, traces, chartLayout({
    hovermode: "x unified",
    legend: { traceorder: "reversed" },
    xaxis: axis({ title: { text: view.timeName }, range: [...whole], showgrid: false, exponentformat: "none" }),
    yaxis: axis({ ticksuffix: ` ${unit.name}`, range: [0, (1.1 * highest) / unit.bytes], fixedrange: true }),
    shapes: momentMarks(state),
    annotations: peak ? [peakLabel] : [],
  }), CONFIG);
  element.on("plotly_click", ({ points }) => pick(positionOf(layout.times, points[0].x)));
  element.on("plotly_relayout", (changed) => {
    if (!groups.list.length || !Object.keys(changed).some((key) => key.startsWith("xaxis"))) return;
    Plotly.restyle(element, stack(...element.layout.xaxis.range), groups.list.map((_, at) => at));
  });
}
