// Draws one tile's memory. Names reach the page only as textContent.
const { base, capacity, peaks, steps, blocks, buffers } = JSON.parse(document.getElementById("data").textContent);
const commas = (count) => count.toLocaleString("en");
const bytes = (count) => `${commas(count)} B`;
const hex = (address) => `0x${address.toString(16)}`;
const sizeOf = (some) => some.reduce((sum, each) => sum + each.size, 0);
const remark = ({ note, first, last }) => note ?? (last - first < steps.length - 1 ? `${steps[first]} → ${steps[last]}` : "");
const [MARGIN, HEIGHT, CUT, LINE, LETTER] = [64, 260, 16, 12, 6.5]; // In pixels.

function draw(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// Empties a chart, and returns the x of a step. A unit is a pixel, so that text keeps its size in a narrow window.
function clear(chart, height) {
  const width = Math.max(240, chart.parentElement.clientWidth);
  chart.replaceChildren();
  chart.setAttribute("viewBox", `0 0 ${width} ${height}`);
  return (step) => MARGIN + ((width - MARGIN - 2) * step) / steps.length;
}

const tick = (chart, y, text) => draw(chart, "text", { x: MARGIN - 4, y: y + 4, "text-anchor": "end" }, text);

function label(chart, left, right, y, text, attributes = {}) {
  if (right - left > LETTER * text.length) draw(chart, "text", { x: (left + right) / 2, y: y + 4, "text-anchor": "middle", ...attributes }, text);
}

function drawTotal(chart, taken, moment) {
  const x = clear(chart, 56);
  const y = (total) => 48 - (40 * total) / taken[moment];
  draw(chart, "path", { class: "taken", d: `M${x(0)} ${y(0)}` + taken.map((total, step) => `V${y(total)}H${x(step + 1)}`).join("") + `V${y(0)}Z` });
  draw(chart, "circle", { cx: x(moment + 0.5), cy: y(taken[moment]), r: 3 });
  for (const total of [0, taken[moment]]) tick(chart, y(total), bytes(total));
  label(chart, x(0), x(steps.length), y(0) - 9, "total by step");
}

// Most of a small model's tile is never used, so the axis leaves out each long stretch that no buffer touches.
function addressAxis(own) {
  const gaps = [];
  let reached = base;
  for (const { address, size } of [...own, { address: base + capacity, size: 0 }].sort((a, b) => a.address - b.address)) {
    if (address > reached) gaps.push({ address: reached, size: address - reached });
    reached = Math.max(reached, address + size);
  }
  const cuts = gaps.filter(({ size }) => size / (capacity - sizeOf(gaps)) > CUT / HEIGHT);
  const scale = HEIGHT / (capacity - sizeOf(cuts));
  const y = (address) => {
    const below = cuts.filter((cut) => cut.address < address);
    return 8 + HEIGHT + CUT * (cuts.length - below.length) - scale * (address - base - sizeOf(below));
  };
  return { cuts, y };
}

function drawBuffers(chart, own, caption) {
  const { cuts, y } = addressAxis(own);
  const x = clear(chart, y(base) + 20);
  caption.textContent = "Click or tap a buffer to name it.";
  for (const buffer of own) {
    const { name, role, address, size, first, last } = buffer;
    const [left, right, top, bottom] = [x(first), x(last + 1), y(address + size), y(address)];
    const box = draw(chart, "rect", { class: role, x: left, y: top, width: right - left, height: Math.max(1.5, bottom - top) });
    const words = [`${name}: ${bytes(size)} at ${hex(address)}`, remark(buffer)].filter(Boolean).join("; ");
    draw(box, "title", {}, words);
    box.onclick = () => {
      chart.querySelector(".chosen")?.classList.remove("chosen");
      box.classList.add("chosen");
      caption.textContent = words;
    };
    if (bottom - top >= LINE) label(chart, left, right, (top + bottom) / 2, name, { class: "inside" });
  }
  for (const { address, size } of cuts) {
    draw(chart, "path", { class: "cut", d: [address, address + size].map((edge) => `M${x(0)} ${y(edge)}H${x(steps.length)}`).join("") });
    label(chart, x(0), x(steps.length), y(address) - CUT / 2, `${bytes(size)} unused`);
  }
  const marked = [];
  const lasting = own.filter(({ first, last }) => last - first === steps.length - 1);
  for (const address of [base, base + capacity, ...[...cuts, ...lasting].flatMap((each) => [each.address, each.address + each.size])]) {
    if (marked.some((other) => Math.abs(y(other) - y(address)) < LINE + 2)) continue;
    marked.push(address);
    tick(chart, y(address), hex(address));
  }
  let first = 0;
  for (const block of blocks) {
    const [left, right] = [x(first), x((first += block.steps))];
    draw(chart, "path", { d: `M${left} ${y(base + capacity)} V${y(base) + 6} M${left} ${y(base)} H${right}` });
    label(chart, left, right, y(base) + 11, block.count > 1 ? `${block.name} ×${block.count}` : `${block.steps} steps`);
  }
}

