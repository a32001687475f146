// Up to millions of rectangles. Plotly gives the axes and the zoom, but is far too slow for so many
// shapes, so they are painted on a canvas beneath it.
"use strict";

const PLAIN = 0, SLANTED = 1, DOTTED = 2;

// As a canvas stores a pixel: red is the low byte.
function pixelOf(hex, towards = "#000000", share = 0) {
  const channel = (at) => {
    const [own, other] = [hex, towards].map((colour) => parseInt(colour.slice(at, at + 2), 16));
    return Math.round(own + share * (other - own));
  };
  return (255 << 24) | (channel(5) << 16) | (channel(3) << 8) | channel(1);
}

function legendOf(groups, patterns) {
  const entry = (name, marker) => ({ type: "bar", name, x: [null], y: [null], marker, hoverinfo: "skip" });
  const patterned = (shape) => ({ color: OTHER_COLOUR, pattern: { shape, fillmode: "overlay", fgcolor: "#000000", size: 5 } });
  return [
    ...groups.map(({ name, colour }) => entry(legendLabel(name), { color: colour })),
    ...Object.entries(patterns).map(([name, pattern]) => entry(name, patterned(pattern === SLANTED ? "/" : "."))),
  ];
}

// `blocks` has a `count`, the `colours`, and typed arrays: the corners `left`, `right`, `bottom` and
// `top` in the axes' units, `colour`, `pattern`, and `dimmed`. `describe(block)` gives a tooltip.
async function drawBlockMap(element, blocks, traces, layout) {
  element.replaceChildren();
  const canvas = element.appendChild(document.createElement("canvas"));
  const plot = element.appendChild(document.createElement("div"));
  plot.style.height = "100%";
  const legend = { itemclick: false, itemdoubleclick: false };
  await Plotly.newPlot(plot, traces, chartLayout({ legend, hovermode: false, ...layout }), CONFIG);

  let blockAt, scale;
  const paint = (event = {}) => {
    const range = (name) => [0, 1].map((end) => event[`${name}.range[${end}]`] ?? plot.layout[name].range[end]);
    const width = Math.max(element.clientWidth - MARGIN.l - MARGIN.r, 1);
    const height = Math.max(element.clientHeight - MARGIN.t - MARGIN.b, 1);
    scale = Math.min(window.devicePixelRatio, 2);
    canvas.style.cssText = `left:${MARGIN.l}px;top:${MARGIN.t}px;width:${width}px;height:${height}px`;
    [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];
    blockAt = paintBlocks(canvas, blocks, range("xaxis"), range("yaxis"));
  };
  paint();
  plot.on("plotly_relayout", () => paint());
  plot.on("plotly_relayouting", (event) => plot.layout.dragmode === "pan" && paint(event));

  const tooltip = byId("tooltip");
  element.onmouseleave = () => (tooltip.hidden = true);
  element.onmousemove = ({ clientX, clientY }) => {
    const box = canvas.getBoundingClientRect();
    const [x, y] = [clientX - box.left, clientY - box.top].map((value) => Math.floor(value * scale));
    const block = x >= 0 && x < canvas.width ? (blockAt[y * canvas.width + x] ?? -1) : -1;
    tooltip.hidden = block < 0;
    if (block < 0) return;
    tooltip.textContent = blocks.describe(block).filter(Boolean).join("\n");
    tooltip.style.left = "0";
    tooltip.style.left = `${Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${clientY + 16 + tooltip.offsetHeight > innerHeight ? clientY - 16 - tooltip.offsetHeight : clientY + 16}px`;
  };
}

// Returns the block at each pixel. A row of pixels shows only the blocks that cross its middle, so that
// a sparse region looks sparse. What a search found is always painted, and last.
function paintBlocks(canvas, blocks, [xFrom, xTo], [yFrom, yTo]) {
  const { width, height } = canvas;
  const { left, right, bottom, top, colour, pattern, dimmed } = blocks;
  const image = new ImageData(width, height);
  const pixels = new Int32Array(image.data.buffer);
  const blockAt = new Int32Array(pixels.length).fill(-1);
  const card = themed("card");
  const fills = blocks.colours.map((each) => [pixelOf(each), pixelOf(each, card, 0.85)]);
  const inks = blocks.colours.map((each) => [pixelOf(each, "#000000", 0.65), pixelOf(each, card, 0.7)]);
  const edge = pixelOf(card);
  const xScale = width / (xTo - xFrom), yScale = height / (yTo - yFrom);
  for (const faded of [1, 0]) {
    for (let block = 0; block < blocks.count; block++) {
      if (dimmed[block] !== faded) continue;
      const xLow = (left[block] - xFrom) * xScale, xHigh = (right[block] - xFrom) * xScale;
      const yA = (yTo - top[block]) * yScale, yB = (yTo - bottom[block]) * yScale;
      const yLow = Math.min(yA, yB), yHigh = Math.max(yA, yB);
      if (xHigh <= 0 || xLow >= width || yHigh <= 0 || yLow >= height || xHigh === xLow) continue;
      const x0 = Math.min(Math.max(Math.round(xLow), 0), width - 1), x1 = Math.min(Math.max(Math.round(xHigh), x0 + 1), width);
      if (Math.round(yLow) === Math.round(yHigh) && (faded || !blocks.searched)) continue;
      const y0 = Math.min(Math.max(Math.round(yLow), 0), height - 1), y1 = Math.min(Math.max(Math.round(yHigh), y0 + 1), height);
      const fill = fills[colour[block]][faded], ink = inks[colour[block]][faded], marks = pattern[block];
      const rightEdge = x1 - x0 > 3 ? x1 - 1 : -1, topEdge = y1 - y0 > 3 ? y0 : -1;
      for (let y = y0; y < y1; y++) {
        if (marks === PLAIN && x1 - x0 > 8) {
          pixels.fill(y === topEdge ? edge : fill, y * width + x0, y * width + x1);
          pixels[y * width + rightEdge] = edge;
          blockAt.fill(block, y * width + x0, y * width + x1);
          continue;
        }
        for (let x = x0, at = y * width + x0; x < x1; x++, at++) {
          const marked = marks === SLANTED ? (x + y) % 5 === 0 : marks === DOTTED && x % 4 < 2 && y % 4 < 2;
          pixels[at] = x === rightEdge || y === topEdge ? edge : marked ? ink : fill;
          blockAt[at] = block;
        }
      }
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return blockAt;
}

function newBlocks(count, colours, searched, describe) {
  const [left, right, bottom, top] = [0, 0, 0, 0].map(() => new Float64Array(count));
  const [colour, pattern, dimmed] = [0, 0, 0].map(() => new Uint8Array(count));
  return { count, colours, searched, describe, left, right, bottom, top, colour, pattern, dimmed };
}
