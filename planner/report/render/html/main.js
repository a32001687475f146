// The controls, and what each of them draws again.
"use strict";

const state = {};
let queue = Promise.resolve();
let waiting = 0;

// Drawing is asynchronous, so changes take turns. The body is marked busy until the last has ended.
function inTurn(change) {
  waiting++;
  document.body.ariaBusy = "true";
  queue = queue.then(change).catch(reportError).then(() => (document.body.ariaBusy = String(--waiting > 0)));
}

function offer(select, texts) {
  const before = select.value;
  select.replaceChildren(...texts.map((text) => new Option(text)));
  return before;
}

async function showTrace() {
  const index = byId("trace").selectedIndex;
  const view = (state.view = DATA.views[index]);
  for (const selector of [".of-trace", ".heap-caption"]) {
    document.querySelectorAll(selector).forEach((part, at) => (part.hidden = at !== index));
  }
  [state.buffers, state.ids, state.heap] = await Promise.all([unpackEach(view.buffers), unpack(view.ids), view.heap && unpackEach(view.heap)]);
  offer(byId("layout"), view.layouts.map(({ name, peak }) => (peak === null ? name : `${name}, ${formatBytes(peak)}`)));
  const groupings = groupingsFor(state.buffers);
  const before = offer(byId("grouping"), groupings);
  if (groupings.includes(before)) byId("grouping").value = before;
  await showLayout();
}

async function showLayout() {
  state.layout = await loadLayout(state.view.layouts[byId("layout").selectedIndex], state.buffers.size);
  const { times, peak, peakRank } = state.layout;
  state.rank = peak === null && state.view.moment !== null ? positionOf(times, state.view.moment) : peakRank;
  byId("slider").max = Math.max(state.layout.times.length - 2, 0);
  await showGroups();
}

async function showGroups() {
  const { view } = state;
  state.grouping = byId("grouping").value;
  state.groups = groupBuffers(state.buffers, state.layout, state.grouping);
  await drawMemory(byId("memory"), state, pickMoment);
  byId("overhead-section").hidden = !view.overheads;
  if (view.overheads) await drawOverheads(byId("overhead"), view);
  await showFound();
}

async function showFound() {
  const { layout } = state;
  const found = (state.found = findBuffers(state, byId("search").value));
  const count = found && layout.buffer.reduce((sum, row) => sum + found[row], 0);
  byId("found").value = found ? `${count.toLocaleString("en")} of ${layout.buffer.length.toLocaleString("en")} blocks` : "";
  await showMoment();
  byId("arena-section").hidden = !layout.placed;
  byId("arena-title").textContent = layout.peak === null ? "Recorded addresses over time" : `The arena of ${layout.name}`;
  byId("arena-caption").textContent = "Each rectangle is a buffer at its address. Drag to zoom, and point at one for its details."
    + (layout.peak === null ? " Addresses that were never used are left out." : "");
  if (layout.placed) await redrawMap(byId("arena"), drawArena, layout);
  byId("heap-section").hidden = !state.heap;
  if (state.heap) await redrawMap(byId("heap"), drawHeap, state.heap);
}

// The zoom stays for as long as the map shows the same thing.
async function redrawMap(element, draw, subject) {
  const old = element.lastElementChild;
  const zoom = element.subject === subject && { "xaxis.range": old.layout.xaxis.range, "yaxis.range": old.layout.yaxis.range };
  if (old) Plotly.purge(old);
  element.subject = subject;
  await draw(element, state);
  if (zoom) await Plotly.relayout(element.lastElementChild, zoom);
}

async function showMoment() {
  const { view, layout, buffers, rank } = state;
  const time = layout.times[rank];
  const details = [buffers.operators[layout.schedule[time]], rank === layout.peakRank && "the peak"].filter(Boolean);
  byId("moment").textContent = `${formatBytes(layout.live[rank])} is live at ${view.timeName} ${time}`
    + (details.length ? ` (${details.join(", ")})` : "");
  byId("slider").value = rank;
  await drawFlame(byId("flame"), state);
}

function pickMoment(rank) {
  inTurn(async () => {
    state.rank = Math.min(rank, state.layout.times.length - 1);
    await Plotly.relayout(byId("memory"), { shapes: momentMarks(state) });
    await showMoment();
  });
}

async function showChanges() {
  const section = byId("changes");
  section.hidden = !DATA.bars.length;
  for (const [at, [heading, changes]] of DATA.bars.entries()) {
    await drawChanges(section.children[at + 1] ?? section.appendChild(document.createElement("div")), heading, changes);
  }
}

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  inTurn(async () => {
    await showChanges();
    if (DATA.views.length) await (state.view ? showGroups() : showTrace());
  });
}

function addCopyButton(lines) {
  const box = Object.assign(document.createElement("div"), { className: "copyable" });
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Copy" });
  lines.replaceWith(box);
  box.append(lines, button);
  button.onclick = async () => {
    getSelection().selectAllChildren(lines);
    try {
      await navigator.clipboard.writeText(lines.textContent.trim());
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // a page that is served without HTTPS has no clipboard
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
}

document.querySelectorAll("main pre").forEach(addCopyButton);
byId("trace").onchange = () => inTurn(showTrace);
byId("layout").onchange = () => inTurn(showLayout);
byId("grouping").onchange = () => inTurn(showGroups);
byId("search").oninput = ({ target }) => {
  const typed = target.value;
  inTurn(() => target.value === typed && showFound()); // of quick keystrokes, only the last counts
};
byId("slider").onchange = ({ target }) => pickMoment(Number(target.value));
byId("to-peak").onclick = () => pickMoment(state.layout.peakRank);
byId("theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
systemIsDark.onchange = ({ matches }) => setTheme(matches);
setTheme(systemIsDark.matches);
