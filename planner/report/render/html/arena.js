// The arena: address against time.
"use strict";

// In the order of series.Made.
const MADE = [null, "recomputed", "fetched from the host"];

function describeCopy(state, copy) {
  const { view, layout, buffers } = state;
  const { times, start, end, schedule } = layout;
  const flights = layout.flights.filter(([own]) => own === copy);
  const operator = layout.made[copy] === SLANTED && buffers.operators[schedule[times[start[copy]]]];
  return [
    ...describeBuffer(state, layout.buffer[copy]),
    `${view.timeName}s ${times[start[copy]]} to ${times[end[copy]]}, at ${formatBytes(layout.offset[copy])}`,
    operator && `recomputed by ${operator}`,
    ...flights.map(([, toHost, from, to]) => `copied ${toHost ? "to" : "from"} the host during ${view.timeName}s ${from} to ${to}`),
  ];
}

function flightTraces({ layout, buffers }, unit) {
  return [1, 0].flatMap((toHost) => {
    const flights = layout.flights.filter((flight) => flight[1] === toHost);
    const middle = (copy) => (layout.offset[copy] + buffers.size[layout.buffer[copy]] / 2) / unit.bytes;
    const colour = themed("ink");
    return flights.length ? [{
      x: flights.flatMap(([, , from, to]) => [from, to, null]),
      y: flights.flatMap(([copy]) => [middle(copy), middle(copy), null]),
      mode: "lines",
      line: { color: colour, width: 1 },
      showlegend: false,
    }, {
      name: toHost ? "copy to the host" : "copy to the device",
      x: flights.map(([, , from]) => from),
      y: flights.map(([copy]) => middle(copy)),
      mode: "markers",
      marker: { color: colour, symbol: toHost ? "triangle-up" : "triangle-down", size: 8 },
    }] : [];
  });
}

function drawArena(element, state) {
  const { view, layout, buffers, groups, found } = state;
  const { times, buffer, start, end, offset, made } = layout;
  let height = 1;
  for (let copy = 0; copy < buffer.length; copy++) {
    if (offset[copy] >= 0) height = Math.max(height, offset[copy] + buffers.size[buffer[copy]]);
  }
  const unit = unitFor(height);
  const blocks = newBlocks(buffer.length, groups.list.map(({ colour }) => colour), found !== null, (copy) => describeCopy(state, copy));
  for (let copy = 0; copy < buffer.length; copy++) {
    if (offset[copy] < 0) continue; // it stays in the caller's memory
    blocks.left[copy] = times[start[copy]];
    blocks.right[copy] = times[end[copy]];
    blocks.bottom[copy] = offset[copy] / unit.bytes;
    blocks.top[copy] = (offset[copy] + buffers.size[buffer[copy]]) / unit.bytes;
    blocks.colour[copy] = groups.of(buffer[copy]);
    blocks.pattern[copy] = made[copy];
    blocks.dimmed[copy] = found !== null && !found[buffer[copy]];
  }
  const patterns = Object.fromEntries([SLANTED, DOTTED].filter((each) => made.includes(each)).map((each) => [MADE[each], each]));
  return drawBlockMap(element, blocks, [...legendOf(groups.list, patterns), ...flightTraces(state, unit)], {
    xaxis: axis({ title: { text: view.timeName }, range: [times[0], times.at(-1)], showgrid: false, exponentformat: "none" }),
    yaxis: axis({ ticksuffix: ` ${unit.name}`, range: [0, (1.02 * height) / unit.bytes], showgrid: false }),
  });
}
