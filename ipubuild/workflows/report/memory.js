// Draws the map of the tiles, and the chosen tile's buffers. Names reach the page only as textContent.
const { base, capacity, peaks, steps, blocks, buffers } = JSON.parse(document.getElementById("data").textContent);
const [map, chart, chooser] = ["map", "buffers", "tile"].map((id) => document.getElementById(id));
// Shades go by rank, or a few idle tiles would make all the others look alike.
const levels = [...new Set(peaks)].sort((a, b) => a - b);
const bytes = (count) => `${count.toLocaleString("en")} B`;
const hex = (address) => `0x${address.toString(16)}`;
const colour = (share) => `oklch(${0.93 - 0.55 * share} ${0.1 + 0.07 * share} ${100 - 110 * share})`;
const x = (step) => 52 + (546 * step) / steps.length;
const y = (offset) => 250 - (244 * offset) / capacity;

function draw(tag, attributes, text = "", parent = chart) {
  const element = parent.appendChild(document.createElementNS(chart.namespaceURI, tag));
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

function show(tile) {
  chart.replaceChildren();
  const used = steps.map(() => 0);
  for (const { name, role, address, size, first, last, tiles } of buffers) {
    if (!tiles.some(([start, stop]) => start <= tile && tile < stop)) continue;
    for (let step = first; step <= last; step++) used[step] += size;
    const [top, bottom] = [y(address + size - base), y(address - base)];
    const box = draw("rect", { class: role, x: x(first), y: top, width: x(last + 1) - x(first), height: bottom - top });
    draw("title", {}, `${name}\n${bytes(size)} at ${hex(address)}\nfrom ${steps[first]}\nto ${steps[last]}`, box);
  }
  drawAxes();
  draw("path", { class: "used", d: `M${x(0)} ${y(used[0])}` + used.map((total, step) => `V${y(total)}H${x(step + 1)}`).join("") });
  const peak = Math.max(...used);
  document.getElementById("peak").textContent = `peak ${bytes(peak)} at ${steps[used.indexOf(peak)]}`;
  map.querySelector(".chosen")?.classList.remove("chosen");
  map.children[tile].classList.add("chosen");
  chooser.value = tile;
}

map.style.gridTemplateColumns = `repeat(${2 ** Math.ceil(Math.log2(Math.sqrt(2 * Math.max(peaks.length, 64))))}, 1fr)`;
document.getElementById("scale").style.background = `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(colour)})`;
peaks.forEach((peak, tile) => {
  const cell = map.appendChild(document.createElement("i"));
  cell.style.background = colour(levels.indexOf(peak) / (levels.length - 1 || 1));
  cell.title = `tile ${tile}: ${bytes(peak)}, ${Math.round((100 * peak) / capacity)}% full`;
  cell.onclick = () => show(tile);
});
chooser.oninput = () => chooser.valueAsNumber in peaks && show(chooser.valueAsNumber);
show(peaks.indexOf(levels.at(-1)));
