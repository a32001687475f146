// The allocator's segments at one moment: a row for each, with its blocks and the holes between.
"use strict";

function drawHeap(element, state) {
  const { heap, groups, found } = state;
  const segments = Array.from(heap.segmentSize.keys()).sort((a, b) => heap.segmentSize[b] - heap.segmentSize[a]);
  const rowOf = new Map(segments.map((segment, row) => [segment, row]));
  const pinned = new Set(heap.pinned);
  const unit = unitFor(largest(heap.segmentSize));

  // The blocks come in order of address, so each one's hole lies between it and the one before.
  const pieces = [], reached = new Float64Array(segments.length);
  const addHole = (segment, until) => {
    if (until > reached[segment]) pieces.push({ segment, from: reached[segment], to: until });
  };
  heap.segment.forEach((segment, block) => {
    addHole(segment, heap.offset[block]);
    reached[segment] = heap.offset[block] + heap.size[block];
    pieces.push({ segment, from: heap.offset[block], to: reached[segment], block });
  });
  for (const segment of segments) addHole(segment, heap.segmentSize[segment]);
  pieces.sort((a, b) => ("block" in a) - ("block" in b)); // a thin block is painted over its holes

  const describe = (at) => {
    const { segment, from, to, block } = pieces[at];
    const where = `the segment of ${formatBytes(heap.segmentSize[segment])} at ${heap.address[segment]}, stream ${heap.stream[segment]}`;
    if (block === undefined) return [`Free: ${formatBytes(to - from)}`, `in ${where}`];
    return [
      ...describeBuffer(state, heap.buffer[block]),
      heap.pending[block] && "freed, but in use on another stream",
      `${pinned.has(segment) ? "it pins" : "in"} ${where}`,
    ];
  };
  const list = [...groups.list, { name: "free", colour: themed("hole") }];
  const blocks = newBlocks(pieces.length, list.map(({ colour }) => colour), found !== null, describe);
  pieces.forEach(({ segment, from, to, block }, at) => {
    const isHole = block === undefined;
    [blocks.left[at], blocks.right[at]] = [from / unit.bytes, to / unit.bytes];
    [blocks.bottom[at], blocks.top[at]] = [rowOf.get(segment) + 0.58, rowOf.get(segment) + 1.42];
    blocks.colour[at] = isHole ? groups.list.length : groups.of(heap.buffer[block]);
    blocks.pattern[at] = !isHole && heap.pending[block] ? DOTTED : PLAIN;
    blocks.dimmed[at] = found !== null && (isHole || !found[heap.buffer[block]]);
  });
  const pins = pieces.filter(({ segment, block }) => block !== undefined && pinned.has(segment));
  const traces = legendOf(list, heap.pending.includes(1) ? { "in use on another stream": DOTTED } : {});
  if (pins.length) {
    traces.push({
      name: "pins a mostly free segment",
      x: pins.map(({ from, to }) => (from + to) / 2 / unit.bytes),
      y: pins.map(({ segment }) => rowOf.get(segment) + 1),
      mode: "markers",
      marker: { symbol: "circle-open", size: 12, color: themed("bad"), line: { width: 2 } },
    });
  }
  return drawBlockMap(element, blocks, traces, {
    xaxis: axis({ title: { text: `offset in the segment (${unit.name})` }, range: [0, largest(heap.segmentSize) / unit.bytes || 1], showgrid: false }),
    yaxis: axis({ title: { text: "segments, largest first" }, range: [segments.length + 0.6, 0.4], showgrid: false, tickformat: "d" }),
  });
}
