// The map of the tiles, and the lists of the chosen tile's buffers.
const byId = (id) => document.getElementById(id);
const [map, chooser, complaint] = ["map", "tile", "complaint"].map(byId);
// Shades go by rank, or a few idle tiles would make all the others look alike.
const levels = [...new Set(peaks)].sort((a, b) => a - b);
const fullest = peaks.indexOf(levels.at(-1));
const colour = (share) => `oklch(${0.93 - 0.55 * share} ${0.1 + 0.07 * share} ${100 - 110 * share})`;
const KINDS = { parameter: "weights" };

// The buffers after the first `shown` are folded. One of `largest` bytes has a full bar.
function list(table, some, shown, largest) {
  const [body, fold, folded] = [table.tBodies[0], table.nextElementSibling, some.slice(shown)];
  body.replaceChildren();
  some.forEach((buffer, rank) => {
    const { name, role, address, size } = buffer;
    const row = draw(body, "tr", rank < shown ? {} : { class: "folded" });
    draw(draw(row, "td", {}, name), "div", { class: "quiet" }, remark(buffer));
    draw(row, "td", { class: "word" }, KINDS[role] ?? role);
    draw(row, "td", { class: "number" }, commas(size));
    draw(row, "td", { class: "number" }, hex(address));
    const stack = draw(draw(row, "td", { class: "bar" }), "span", { class: "stack" });
    draw(stack, "i", { class: role, style: `width: ${(100 * size) / largest}%` });
  });
  fold.firstChild.textContent = `${folded.length} more, of ${bytes(sizeOf(folded))} in all`;
  fold.hidden = !folded.length;
  table.hidden = !some.length;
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
  const taken = steps.map(() => 0);
  for (const { size, first, last } of own) for (let step = first; step <= last; step++) taken[step] += size;
  const moment = taken.indexOf(Math.max(...taken));
  drawTotal(byId("total"), taken, moment);
  drawBuffers(byId("buffers"), own, byId("touched"));
  const isLive = ({ first, last }) => first <= moment && moment <= last;
  const bySize = own.toSorted((a, b) => b.size - a.size);
  const others = bySize.filter((each) => !isLive(each));
  list(byId("live"), bySize.filter(isLive), 14, bySize[0].size);
  list(byId("others"), others, 4, bySize[0].size);
  const reserved = sizeOf(own.filter(({ role }) => role === "reserved"));
  byId("peak").textContent = `tile ${tile}: ${bytes(taken[moment])} at ${steps[moment]}; of those, ${bytes(reserved)} are reserved`;
  byId("count").textContent = `${others.length} of its ${own.length} buffers`;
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
byId("scale").style.background = `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(colour)})`;
peaks.forEach((peak, tile) => {
  const cell = map.appendChild(document.createElement("i"));
  cell.style.background = colour(levels.indexOf(peak) / (levels.length - 1 || 1));
  cell.title = `tile ${tile}: ${bytes(peak)}, ${Math.round((100 * peak) / capacity)}% full`;
  cell.onclick = () => choose(tile);
});
byId("fullest").onclick = () => choose(fullest);
chooser.oninput = window.onresize = window.onload = show;
choose(fullest);
