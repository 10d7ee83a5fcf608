// Draws the map of the tiles, and the chosen tile's buffers. Names reach the page only as textContent.
const { base, capacity, peaks, steps, blocks, buffers } = JSON.parse(document.getElementById("data").textContent);
const [map, chart, chooser, complaint] = ["map", "buffers", "tile", "complaint"].map((id) => document.getElementById(id));
// Shades go by rank, or a few idle tiles would make all the others look alike.
const levels = [...new Set(peaks)].sort((a, b) => a - b);
const fullest = peaks.indexOf(levels.at(-1));
const commas = (count) => count.toLocaleString("en");
const bytes = (count) => `${commas(count)} B`;
const hex = (address) => `0x${address.toString(16)}`;
const colour = (share) => `oklch(${0.93 - 0.55 * share} ${0.1 + 0.07 * share} ${100 - 110 * share})`;
const KINDS = { parameter: "weights" };
const SHOWN = 22; // Buffers, before the fold.
let width; // Of the chart, in pixels, so that its text keeps its size in a narrow window.
const x = (step) => 52 + ((width - 54) * step) / steps.length;
const y = (offset) => 250 - (244 * offset) / capacity;

function draw(tag, attributes, text = "", parent = chart) {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function drawAxes() {
  for (let quarter = 0; quarter <= 4; quarter++) {
    const offset = (capacity * quarter) / 4;
    draw("text", { x: 48, y: y(offset) + 4, "text-anchor": "end" }, hex(base + offset));
  }
  let first = 0;
  for (const block of blocks) {
    const [left, right] = [x(first), x((first += block.steps))];
    const label = block.count > 1 ? `${block.name} ×${block.count}` : `${block.steps} steps`;
    draw("path", { class: "axis", d: `M${left} ${y(capacity)} V${y(0) + 6} M${left} ${y(0)} H${right}` });
    if (right - left > 6 * label.length) draw("text", { x: (left + right) / 2, y: 265, "text-anchor": "middle" }, label);
  }
}

function drawChart(own, used) {
  width = Math.max(240, chart.parentElement.clientWidth);
  chart.replaceChildren();
  chart.setAttribute("viewBox", `0 0 ${width} 270`);
  for (const { name, role, address, size, first, last } of own) {
    const [top, bottom] = [y(address + size - base), y(address - base)];
    const box = draw("rect", { class: role, x: x(first), y: top, width: x(last + 1) - x(first), height: bottom - top });
    draw("title", {}, `${name}\n${bytes(size)} at ${hex(address)}\nfrom ${steps[first]}\nto ${steps[last]}`, box);
  }
  drawAxes();
  draw("path", { class: "used", d: `M${x(0)} ${y(used[0])}` + used.map((total, step) => `V${y(total)}H${x(step + 1)}`).join("") });
}

function list(live) {
  const body = document.querySelector("#live tbody");
  body.replaceChildren();
  live.sort((a, b) => b.size - a.size).forEach(({ name, role, address, size, first, last }, rank) => {
    const row = draw("tr", rank < SHOWN ? {} : { class: "folded" }, "", body);
    const cell = draw("td", {}, name, row);
    if (last - first < steps.length - 1) draw("div", { class: "quiet" }, `${steps[first]} → ${steps[last]}`, cell);
    draw("td", { class: "word" }, KINDS[role] ?? role, row);
    draw("td", { class: "number" }, commas(size), row);
    draw("td", { class: "number" }, hex(address), row);
    const stack = draw("span", { class: "stack" }, "", draw("td", { class: "bar" }, "", row));
    draw("i", { class: role, style: `width: ${(100 * size) / live[0].size}%` }, "", stack);
  });
  const [rest, folded] = [document.getElementById("rest"), live.slice(SHOWN)];
  rest.textContent = `${folded.length} more, of ${bytes(folded.reduce((sum, each) => sum + each.size, 0))} in all`;
  rest.parentElement.hidden = !folded.length;
}

// Shows the tile whose number is in the box. If there is none, no other tile may stay under that number.
function show() {
  const tile = chooser.valueAsNumber;
  const exists = tile in peaks;
  map.querySelector(".chosen")?.classList.remove("chosen");
  for (const part of document.querySelectorAll(".of-tile")) part.hidden = !exists;
  chooser.ariaInvalid = !exists;
  complaint.hidden = exists;
  complaint.textContent = exists ? "" : `${chooser.value ? `There is no tile ${chooser.value}. ` : ""}Give a number from 0 to ${peaks.length - 1}.`;
  if (!exists) return;
  const own = buffers.filter(({ tiles }) => tiles.some(([start, stop]) => start <= tile && tile < stop));
  const used = steps.map(() => 0);
  for (const { size, first, last } of own) for (let step = first; step <= last; step++) used[step] += size;
  const moment = used.indexOf(Math.max(...used));
  drawChart(own, used);
  list(own.filter(({ first, last }) => first <= moment && moment <= last));
  document.getElementById("peak").textContent = `tile ${tile}: ${bytes(used[moment])} at ${steps[moment]}`;
  map.children[tile].classList.add("chosen");
}

function choose(tile) {
  chooser.value = tile;
  show();
}

for (const each of document.querySelectorAll(".map")) {
  const tiles = each === map ? peaks.length : each.children.length;
  each.style.gridTemplateColumns = `repeat(${2 ** Math.ceil(Math.log2(Math.sqrt(2 * Math.max(tiles, 64))))}, 1fr)`;
}
document.getElementById("scale").style.background = `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(colour)})`;
peaks.forEach((peak, tile) => {
  const cell = map.appendChild(document.createElement("i"));
  cell.style.background = colour(levels.indexOf(peak) / (levels.length - 1 || 1));
  cell.title = `tile ${tile}: ${bytes(peak)}, ${Math.round((100 * peak) / capacity)}% full`;
  cell.onclick = () => choose(tile);
});
document.getElementById("fullest").onclick = () => choose(fullest);
chooser.oninput = window.onresize = window.onload = show;
choose(fullest);
