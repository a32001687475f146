// Reading what packing.py stored, and writing sizes for people.
"use strict";

const byId = (id) => document.getElementById(id);
const DATA = JSON.parse(byId("data").textContent);
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

const unpacked = new Map();

function unpack(reference) {
  const key = `${reference.type}${reference.blob}`;
  if (!unpacked.has(key)) unpacked.set(key, inflate(reference));
  return unpacked.get(key);
}

async function inflate({ blob, type }) {
  const text = atob(byId(`blob${blob}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  if (type === "json") return new Response(stream).json();
  const buffer = await new Response(stream).arrayBuffer();
  if (type === "floats") return new Float64Array(buffer);
  const values = new Int32Array(buffer);
  for (let at = 1; at < values.length; at++) values[at] += values[at - 1];
  return values;
}

async function unpackEach(references) {
  const pairs = Object.entries(references).map(async ([name, each]) => [name, await unpack(each)]);
  return Object.fromEntries(await Promise.all(pairs));
}

function unitFor(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(Math.abs(bytes), 1)) / 10), UNITS.length - 1);
  return { name: UNITS[power], bytes: 1024 ** power };
}

function formatBytes(bytes) {
  const unit = unitFor(bytes);
  return `${(bytes / unit.bytes).toFixed(unit.bytes > 1 ? 2 : 0)} ${unit.name}`;
}

function largest(values) {
  return values.reduce((most, value) => Math.max(most, value), 0);
}

// The last position whose value is at most `wanted`, or 0.
function positionOf(sorted, wanted) {
  let low = 0;
  for (let high = sorted.length; high - low > 1; ) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= wanted) low = middle;
    else high = middle;
  }
  return low;
}

// A layout's columns, with the live bytes from each of its times on, and the rank of their peak.
async function loadLayout(packed, size) {
  const columns = await unpackEach(packed.columns);
  const { times, buffer, start, end } = columns;
  const live = new Float64Array(times.length);
  for (let copy = 0; copy < buffer.length; copy++) {
    live[start[copy]] += size[buffer[copy]];
    live[end[copy]] -= size[buffer[copy]];
  }
  let peakRank = 0;
  for (let rank = 1; rank < live.length; rank++) {
    live[rank] += live[rank - 1];
    if (live[rank] > live[peakRank]) peakRank = rank;
  }
  return { ...packed, ...columns, live, peakRank };
}

// What a tooltip says of any buffer.
function describeBuffer({ buffers, ids }, row) {
  const origin = buffers.origins[buffers.origin[row]];
  return [
    `${ids[row]}: ${formatBytes(buffers.size[row])}`,
    buffers.forms[buffers.form[row]],
    origin.kind,
    origin.module && `module ${origin.module}`,
    origin.line,
    origin.inside && `in ${origin.inside}`,
    origin.library && `called from ${origin.source}`,
  ];
}
