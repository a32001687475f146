// A flame graph of what is live at one moment.
"use strict";

const THINNEST_FRAME = 0.002; // of the live bytes
const FRAME_HEIGHT = 24, LETTER_WIDTH = 7.2; // pixels

function liveTree({ buffers, layout, groups, grouping, rank, found }) {
  const { buffer, start, end } = layout;
  const byOrigin = new Map();
  for (let copy = 0; copy < buffer.length; copy++) {
    const row = buffer[copy];
    if (start[copy] > rank || end[copy] <= rank || (found && !found[row])) continue;
    if (!byOrigin.has(buffers.origin[row])) byOrigin.set(buffers.origin[row], new Map());
    const forms = byOrigin.get(buffers.origin[row]);
    const form = buffers.forms[buffers.form[row]] || buffers.size[row];
    forms.set(form, (forms.get(form) ?? 0) + buffers.size[row]);
  }
  const newNode = () => ({ bytes: 0, children: new Map(), groups: new Set() });
  const root = newNode();
  const descend = (node, name) => node.children.get(name) ?? node.children.set(name, newNode()).get(name);
  for (const [origin, forms] of byOrigin) {
    const chain = [root];
    for (const name of GROUPINGS[grouping].path(buffers.origins[origin])) {
      if (name) chain.push(descend(chain.at(-1), name));
    }
    for (const [form, bytes] of forms) {
      const isVisible = bytes >= THINNEST_FRAME * layout.live[rank];
      const leaf = isVisible ? [descend(chain.at(-1), typeof form === "string" ? form : `blocks of ${formatBytes(form)}`)] : [];
      for (const node of [...chain, ...leaf]) {
        node.bytes += bytes;
        node.groups.add(groups.ofOrigin[origin]);
      }
    }
  }
  return root;
}

// As much as fits: the name and the size, the name, or its start.
function frameLabel(name, bytes, pixels) {
  const room = Math.floor((pixels - 8) / LETTER_WIDTH), short = withoutFolders(name);
  const fitting = [`${short} · ${formatBytes(bytes)}`, short].find((text) => text.length <= room);
  return asLabel(fitting ?? (room > 3 ? `${short.slice(0, room - 1)}…` : " "));
}

// A click on a frame makes it the base, and a click on the base goes back.
async function drawFlame(element, state, path = [[state.found ? "found" : "live", liveTree(state)]]) {
  const [rootName, root] = path.at(-1), total = path[0][1].bytes || 1;
  const frames = [];
  const pending = [{ node: root, name: rootName, parent: "", depth: 1, path }];
  while (pending.length) {
    const frame = { ...pending.pop(), id: `n${frames.length}` };
    frames.push(frame);
    for (const [name, node] of frame.node.children) {
      if (node.bytes >= THINNEST_FRAME * root.bytes) pending.push({ node, name, parent: frame.id, depth: frame.depth + 1, path: [...frame.path, [name, node]] });
    }
  }
  const colourOf = ({ node }) => (node.groups.size === 1 ? state.groups.list[[...node.groups][0]].colour : "#b4bdc7");
  const height = FRAME_HEIGHT * largest(frames.map(({ depth }) => depth)) + 10;
  element.style.height = `${height}px`;
  await Plotly.newPlot(element, [{
    type: "icicle",
    ids: frames.map(({ id }) => id),
    parents: frames.map(({ parent }) => parent),
    labels: frames.map(({ name, node }) => frameLabel(name, node.bytes, element.clientWidth * (node.bytes / root.bytes || 1))),
    hovertext: frames.map(({ name, node }) => `${asLabel(name)}<br>${formatBytes(node.bytes)}, ${((100 * node.bytes) / total).toFixed(1)}%`),
    values: frames.map(({ node }) => node.bytes),
    branchvalues: "total",
    hoverinfo: "text",
    tiling: { orientation: "v", flip: "y" },
    pathbar: { visible: false },
    leaf: { opacity: 1 },
    textfont: { color: "#10151b", size: 12 },
    textposition: "middle left",
    marker: { colors: frames.map(colourOf), line: { color: themed("card"), width: 1 } },
  }], chartLayout({
    height,
    margin: { l: 0, r: 0, t: 6, b: 4 },
    uniformtext: { minsize: 10, mode: "hide" },
  }), { ...CONFIG, displayModeBar: false });
  element.on("plotly_icicleclick", ({ points: [{ id }] }) => {
    const clicked = frames[Number(id.slice(1))];
    inTurn(() => drawFlame(element, state, clicked.depth > 1 ? clicked.path : path.slice(0, Math.max(path.length - 1, 1))));
    return false;
  });
}
