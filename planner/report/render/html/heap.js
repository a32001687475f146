// The allocator's segments at one moment: a row for each, with its blocks and the holes between.
// A row is as tall as its segment is large, so that area stands for bytes.
"use strict";

function drawHeap(element, state) {
  const { heap, groups, found } = state;
  const segments = Array.from(heap.segmentSize.keys()).sort((a, b) => heap.segmentSize[b] - heap.segmentSize[a]);
  let reserved = 0;
  const endOf = new Map(segments.map((segment) => [segment, (reserved += heap.segmentSize[segment])]));
  const pinned = new Set(heap.pinned);
  const unit = unitFor(reserved);
  const across = (segment, offset) => offset / heap.segmentSize[segment];
  const down = (segment, share) => (endOf.get(segment) - (1 - share) * heap.segmentSize[segment]) / unit.bytes;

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
    [blocks.left[at], blocks.right[at]] = [across(segment, from), across(segment, to)];
    [blocks.bottom[at], blocks.top[at]] = [down(segment, 0), down(segment, 1)];
    blocks.colour[at] = isHole ? groups.list.length : groups.of(heap.buffer[block]);
    blocks.pattern[at] = !isHole && heap.pending[block] ? DOTTED : PLAIN;
    blocks.dimmed[at] = found !== null && (isHole || !found[heap.buffer[block]]);
  });
  const pins = pieces.filter(({ segment, block }) => block !== undefined && pinned.has(segment));
  const traces = legendOf(list, heap.pending.includes(1) ? { "in use on another stream": DOTTED } : {});
  if (pins.length) {
    traces.push({
      name: "pins a mostly free segment",
      x: pins.map(({ segment, from, to }) => across(segment, (from + to) / 2)),
      y: pins.map(({ segment }) => down(segment, 0.5)),
      mode: "markers",
      marker: { symbol: "circle-open", size: 12, color: themed("bad"), line: { width: 2 } },
    });
  }
  return drawBlockMap(element, blocks, traces, {
    xaxis: axis({ title: { text: "place in the segment" }, range: [0, 1], tickformat: "~%", showgrid: false }),
    yaxis: axis({ range: [reserved / unit.bytes || 1, 0], showgrid: false, ticksuffix: ` ${unit.name}` }),
  });
}
