// Grouping buffers for colour, and finding those that match a search.
"use strict";

// Each gives an origin's group, and its path from the root of the flame graph.
const GROUPINGS = {
  kind: {
    group: (origin) => origin.kind,
    path: (origin) => [origin.kind ?? "unknown", ...modulePath(origin, true), origin.line],
  },
  module: {
    group: (origin) => origin.module && modulePath(origin, true).join("."),
    path: (origin) => [...(origin.module ? modulePath(origin, false) : ["(no module)"]), origin.inside ?? origin.line],
  },
  "source line": {
    group: (origin) => origin.line,
    path: (origin) => [...(origin.calls ?? [origin.source]), origin.inside],
  },
};

// The same colours as in the figures.
const KIND_COLOURS = {
  parameter: PALETTE[0],
  "optimizer-state": PALETTE[3],
  input: PALETTE[6],
  "parameter-gradient": PALETTE[2],
  activation: PALETTE[4],
  gradient: PALETTE[1],
  workspace: PALETTE[5],
};

function modulePath(origin, layersAsOne) {
  const parts = origin.module?.split(".") ?? [];
  return layersAsOne ? parts.map((part) => (/^\d+$/.test(part) ? "*" : part)) : parts;
}

function groupingsFor({ origins }) {
  const known = Object.keys(GROUPINGS).filter((name) => origins.some(GROUPINGS[name].group));
  return known.length ? known : ["source line"];
}

// The groups that hold most, each with a colour, and one for all the rest. Long-lived ones come first.
function groupBuffers(buffers, layout, grouping) {
  const { buffer, start, end, peakRank, times } = layout;
  const names = buffers.origins.map(GROUPINGS[grouping].group);
  const [mean, atPeak, bytes] = [0, 0, 0].map(() => new Float64Array(names.length));
  for (let copy = 0; copy < buffer.length; copy++) {
    const origin = buffers.origin[buffer[copy]], size = buffers.size[buffer[copy]];
    bytes[origin] += size;
    mean[origin] += (size * (end[copy] - start[copy])) / times.length;
    if (start[copy] <= peakRank && peakRank < end[copy]) atPeak[origin] += size;
  }
  const totals = new Map();
  names.forEach((name, origin) => {
    if (!bytes[origin]) return;
    const total = totals.get(name) ?? { name, weight: 0, mean: 0, bytes: 0 };
    total.weight += mean[origin] + atPeak[origin];
    total.mean += mean[origin];
    total.bytes += bytes[origin];
    totals.set(name, total);
  });
  const shown = [...totals.values()].filter(({ name }) => name).sort((a, b) => b.weight - a.weight).slice(0, PALETTE.length);
  shown.forEach((group, rank) => (group.colour = grouping === "kind" ? KIND_COLOURS[group.name] : PALETTE[rank]));
  shown.sort((a, b) => b.mean / b.bytes - a.mean / a.bytes);
  const position = new Map(shown.map(({ name }, at) => [name, at]));
  const ofOrigin = names.map((name) => position.get(name) ?? shown.length);
  const list = totals.size > shown.length ? [...shown, { name: "other", colour: OTHER_COLOUR }] : shown;
  return { list, ofOrigin, of: (row) => ofOrigin[buffers.origin[row]] };
}

// A flag for each buffer whose texts hold every word, or null if there is no word.
function findBuffers({ buffers, ids }, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return null;
  const found = new Uint8Array(ids.length).fill(1);
  const originTexts = buffers.origins.map((origin) => Object.values(origin).join("\n").toLowerCase());
  for (const word of words) {
    const inOrigin = originTexts.map((text) => text.includes(word));
    const inForm = buffers.forms.map((text) => text.toLowerCase().includes(word));
    for (let row = 0; row < found.length; row++) {
      found[row] &&= inOrigin[buffers.origin[row]] || inForm[buffers.form[row]] || ids[row].toLowerCase().includes(word);
    }
  }
  return found;
}
