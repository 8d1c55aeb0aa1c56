#pragma once

#include <string_view>

namespace cohort::tools {

// The plan page. ForecastPage fills in the @NAMES@. The script writes text only through
// textContent and the canvas, and paints only the rows in view, so any number of ranks stays quick.
inline constexpr std::string_view kPage = R"page(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>Cohort plan: @HEADLINE@</title>
<style>
:root { color-scheme: light dark; --paper: #fff; --ink: #17202a; --soft: #5b6673; --line: #dde2e8;
        --tint: #f3f5f8; --warn: #fff4dc; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14181d; --ink: #f2f5f8; --soft: #9ba7b4; --line: #333c46; --tint: #1e252d;
          --warn: #3b2f14; }
}
body { margin: 0 auto; padding: 16px 24px; max-width: 1500px; background: var(--paper);
       color: var(--ink); font: 14px/1.45 system-ui, sans-serif; }
h1 { font-size: 22px; margin: 0; }
h2 { font-size: 15px; margin: 20px 0 6px; }
p { margin: 4px 0; overflow-wrap: anywhere; }
.soft, th { color: var(--soft); }
.warning { background: var(--warn); border-left: 4px solid #d99a1c; padding: 6px 10px; }
form { display: flex; flex-wrap: wrap; gap: 8px 20px; align-items: center; margin: 14px 0 8px; }
select, input { font: inherit; max-width: 20em; vertical-align: middle; }
#rank { width: 6em; }
main { display: grid; grid-template-columns: minmax(0, 1fr) 420px; gap: 0 24px; }
@media (max-width: 950px) { main { grid-template-columns: minmax(0, 1fr); } }
#view { overflow-y: auto; scrollbar-gutter: stable; border: 1px solid var(--line); }
canvas { position: sticky; top: 0; display: block; cursor: pointer; }
#hover { min-height: 3em; }
aside h2 { margin-top: 0; }
section, aside { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 14px 3px 6px; text-align: left; vertical-align: top;
         border-bottom: 1px solid var(--line); }
aside table { width: 100%; font-size: 13px; }
aside th, aside td { padding-right: 6px; }
#groups tr { cursor: pointer; }
#groups tr:hover, #groups .chosen { background: var(--tint); }
#groups .chosen { font-weight: 600; }
</style>
<h1>@HEADLINE@</h1>
<p class="soft">@SIZES@</p>
@WARNINGS@
<noscript><p>The map needs JavaScript; the tables below do not.</p></noscript>
<form id="controls">
  <label>Colour by <select id="kind"></select></label>
  <label>Rank <input id="rank" type="number"></label>
  <label>Zoom <input id="zoom" type="range" min="2" max="56"></label>
  <label><input id="only" type="checkbox"> Only this rank's group</label>
</form>
<main>
  <div>
    <div id="view"><div id="sheet"><canvas id="map" role="img"
      aria-label="Ranks on nodes, coloured by group"></canvas></div></div>
    <p id="hover" class="soft"></p>
  </div>
  <aside>
    <h2 id="title"></h2>
    <p id="members" aria-live="polite"></p>
    <table><thead><tr><th>group<th>place<th>nodes<th>communicator</thead>
      <tbody id="groups"></tbody></table>
  </aside>
</main>
<section><h2>Resources</h2>@COSTS@</section>
<section><h2>Groups</h2>@KINDS@<p class="soft">@SINGLETONS@</p></section>
<p class="soft">cohort-plan @VERSION@</p>
<script id="data" type="application/json">@DATA@</script>
<script>
"use strict";
const $ = (id) => document.getElementById(id);
const {offset, count, gpus, kinds, rank: firstChoice} = JSON.parse($("data").textContent);
const firstNode = Math.floor(offset / gpus);
const nodeCount = Math.floor((offset + count - 1) / gpus) - firstNode + 1;
const columns = gpus <= 2 ? gpus : gpus <= 8 ? Math.ceil(gpus / 2) : Math.ceil(Math.sqrt(gpus));
const kGutter = 74, kPad = 8;
const inLayout = (r) => Number.isInteger(r) && r >= offset && r < offset + count;
const plural = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;

function expand(runs) {
  const values = new Int32Array(count);
  for (let i = 0, at = 0, value = 0; i < runs.length; i += 2) {
    for (let n = 0; n < runs[i + 1]; n++) values[at++] = value += runs[i];
  }
  return values;
}

// Numbers each kind's groups from 0, by their first members.
for (const kind of kinds) {
  const numbers = new Map();
  kind.communicator = expand(kind.communicator);
  kind.group = expand(kind.first).map((first) => {
    if (first >= 0 && !numbers.has(first)) numbers.set(first, numbers.size);
    return numbers.get(first) ?? -1;
  });
  $("kind").add(new Option(`${kind.name}: ${plural(kind.groups, "group")}`, kind.id));
}

const byId = (id) => kinds.find((kind) => kind.id === id);
const asked = new URLSearchParams(location.hash.slice(1));
let kind = byId(asked.get("kind")) ?? ["tp", "pp", "dp"].map(byId).find((k) => k.size > 1) ??
           kinds.find((k) => k.size > 1) ?? byId("tp");
let rank = inLayout(parseInt(asked.get("rank"))) ? parseInt(asked.get("rank")) : firstChoice;
let shape;

function membersOf(of, r) {
  const group = of.group[r - offset], members = [];
  of.group.forEach((g, i) => g === group && g >= 0 && members.push(offset + i));
  return members;
}

function listed(members) {
  const runs = [];
  for (const r of members) {
    if (runs.at(-1)?.[1] === r - 1) runs.at(-1)[1] = r; else runs.push([r, r]);
  }
  const texts = runs.map(([a, b]) => a === b ? `${a}` : `${a}\u2013${b}`);
  return (texts.length > 8 ? [...texts.slice(0, 6), "\u2026", texts.at(-1)] : texts).join(", ");
}

function measure(cell) {
  const gap = Math.max(2, Math.round(cell / 3)), width = $("view").clientWidth;
  const stepX = columns * cell + gap, stepY = Math.ceil(gpus / columns) * cell + gap;
  // A power of two to a row lines up groups whose strides are powers of two.
  const across = 2 ** Math.floor(Math.log2(Math.max(1, (width - kGutter) / stepX)));
  const height = Math.ceil(nodeCount / across) * stepY - gap + 2 * kPad;
  return {cell, stepX, stepY, across, width, height};
}

const maxHeight = () => Math.max(320, innerHeight - 190);

function arrange() {
  shape = measure(+$("zoom").value);
  $("sheet").style.height = shape.height + "px";
  $("view").style.height = Math.min(shape.height, maxHeight()) + "px";
  paint();
}

function cornerOf(r) {
  const node = Math.floor(r / gpus) - firstNode, gpu = r % gpus;
  return [kGutter + node % shape.across * shape.stepX + gpu % columns * shape.cell,
          kPad + Math.floor(node / shape.across) * shape.stepY +
              Math.floor(gpu / columns) * shape.cell];
}

function rankAt(event) {
  const x = event.offsetX - kGutter, y = event.offsetY + $("view").scrollTop - kPad;
  const across = Math.floor(x / shape.stepX), column = Math.floor(x % shape.stepX / shape.cell);
  const gpu = Math.floor(y % shape.stepY / shape.cell) * columns + column;
  if (x < 0 || y < 0 || across >= shape.across || column >= columns || gpu >= gpus) return -1;
  return (firstNode + Math.floor(y / shape.stepY) * shape.across + across) * gpus + gpu;
}

function paint() {
  const {cell, stepY, across, width} = shape, canvas = $("map"), pen = canvas.getContext("2d");
  const top = $("view").scrollTop, height = $("view").clientHeight;
  const style = getComputedStyle(document.body);
  const [paper, ink, soft, line] =
      ["--paper", "--ink", "--soft", "--line"].map((name) => style.getPropertyValue(name));
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  canvas.style.cssText = `width: ${width}px; height: ${height}px`;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(0, -top);
  pen.textBaseline = "middle";
  const chosen = kind.group[rank - offset], side = cell >= 6 ? cell - 1 : cell;
  const letters = Math.min(13, (cell - 4) / (0.62 * String(offset + count - 1).length));
  const labelEvery = 2 ** Math.max(0, Math.ceil(Math.log2(18 / stepY)));
  for (let row = Math.max(0, Math.floor(top / stepY) - 1); row * stepY < top + height; row++) {
    const node = firstNode + row * across;
    if (row % labelEvery === 0 && row * across < nodeCount) {
      Object.assign(pen, {fillStyle: soft, font: "11px system-ui", textAlign: "right"});
      pen.fillText(`node ${node}`, kGutter - 6, kPad + row * stepY + Math.max(5, cell / 2));
    }
    Object.assign(pen, {font: `${letters}px system-ui`, textAlign: "center"});
    for (let r = node * gpus; r < (node + across) * gpus; r++) {
      if (!inLayout(r)) continue;
      const group = kind.group[r - offset], mine = group >= 0 && group === chosen;
      const grey = group < 0 || (!mine && $("only").checked), [x, y] = cornerOf(r);
      pen.fillStyle = mine ? ink : grey ? line :
          `hsl(${(group * 137.5 + 70) % 360} 58% ${[71, 80, 64][group % 3]}%)`;
      pen.fillRect(x, y, side, side);
      if (letters < 8 || cell < 14) continue;
      pen.fillStyle = mine ? paper : grey ? soft : "#10151a";
      pen.fillText(r, x + side / 2, y + side / 2 + 1);
    }
  }
  const [x, y] = cornerOf(rank);
  Object.assign(pen, {strokeStyle: "#e5322d", lineWidth: 2});
  pen.strokeRect(x - 1, y - 1, side + 2, side + 2);
}

const placeOf = (r) => `Rank ${r} (node ${Math.floor(r / gpus)}, GPU ${r % gpus})`;

function describe() {
  $("kind").value = kind.id;
  $("rank").value = rank;
  $("title").textContent = placeOf(rank);
  const own = membersOf(kind, rank);
  $("members").textContent =
      own.length ? `Its ${kind.name} group: ${listed(own)}` : `It has no ${kind.name} group.`;
  $("groups").replaceChildren();
  for (const each of kinds) {
    const members = membersOf(each, rank);
    if (members.length < 2) continue;
    const row = $("groups").insertRow(), host = kinds[each.communicator[rank - offset]];
    for (const text of [each.name, `${members.indexOf(rank)} of ${members.length}`,
                        new Set(members.map((r) => Math.floor(r / gpus))).size,
                        host === each ? "own" : `shares ${host.id}`]) {
      row.insertCell().textContent = text;
    }
    row.className = each === kind ? "chosen" : "";
    row.onclick = () => choose(each, rank);
  }
}

function reveal() {
  const y = cornerOf(rank)[1], view = $("view");
  if (y < view.scrollTop || y + shape.cell > view.scrollTop + view.clientHeight) {
    view.scrollTop = y - view.clientHeight / 2;
  }
  paint();
}

function choose(newKind, newRank) {
  kind = newKind;
  if (inLayout(newRank)) rank = newRank;
  history.replaceState(null, "", `#kind=${kind.id}&rank=${rank}`);
  describe();
  reveal();
}

const legend = "Each block is a node and each square a GPU. The chosen rank has a red outline and " +
               "its group is solid. Click a square to choose it.";
$("map").onmousemove = (event) => {
  const r = rankAt(event), members = inLayout(r) ? membersOf(kind, r) : [];
  $("hover").textContent = !inLayout(r) ? legend :
      `${placeOf(r)}: ${members.length ? listed(members) : "no such group"}`;
};
$("map").onmouseleave = () => { $("hover").textContent = legend; };
$("map").onclick = (event) => choose(kind, rankAt(event));
$("kind").onchange = () => choose(byId($("kind").value), rank);
$("rank").onchange = () => choose(kind, $("rank").valueAsNumber);
$("controls").onsubmit = (event) => event.preventDefault();
$("only").onchange = $("view").onscroll = paint;
$("zoom").oninput = () => { arrange(); reveal(); };
matchMedia("(prefers-color-scheme: dark)").onchange = paint;
onresize = arrange;

Object.assign($("rank"), {min: offset, max: offset + count - 1});
$("hover").textContent = legend;
// The largest squares that show all ranks and can still be told apart, or a little less if that
// fills the width.
let cell = 44;
while (cell > 5 && measure(cell).height > maxHeight()) cell--;
for (let less = cell - 1; less >= Math.max(5, 0.8 * cell); less--) {
  if (measure(less).across === measure(cell).across) continue;
  cell = less;
  break;
}
$("zoom").value = asked.get("zoom") ?? cell;
describe();
arrange();
reveal();
</script>
</html>
)page";

}  // namespace cohort::tools
