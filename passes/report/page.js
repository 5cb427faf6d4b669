// Draws the JSON report. Text from the model reaches the page only through textContent.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const details = JSON.parse(byId("details").textContent);

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  if (power === 0) return `${Math.round(bytes)} B`;
  return `${(bytes / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB`;
}
const formatTime = (us) => (us >= 1000 ? `${(us / 1000).toFixed(2)} ms` : `${us.toFixed(1)} us`);
const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;
const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function describeBytes(copies) {
  const sized = copies.filter((copy) => copy.bytes !== null);
  if (sized.length === 0) return "size unknown";
  const total = formatBytes(sized.reduce((sum, copy) => sum + copy.bytes, 0));
  return sized.length < copies.length ? `over ${total}` : total;
}

// The table of nodes.

const PAGE_ROWS = 200;
const table = { subset: null, rows: PAGE_ROWS, byTime: false };
const searchable = report.nodes.map((node, position) => {
  const fields = [node.name, node.op, node.graph, node.target, node.stream, node.reason];
  const detail = details.nodes[position];
  const text = [...fields, ...node.inputs, ...node.outputs, ...detail.in, ...detail.out].join("\n").toLowerCase();
  return { node, detail, position, text };
});

const listTypes = (types) => clip(types.filter((type) => type).join(", "), 200);

function drawNodes() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const found = searchable.filter(({ node, text }) =>
    (!table.subset || table.subset(node)) && words.every((word) => text.includes(word)));
  if (table.byTime) found.sort((a, b) => b.detail.us - a.detail.us);
  byId("time").textContent = table.byTime ? "time ↓" : "time";
  byId("nodes").replaceChildren();
  for (const { node, detail, position } of found.slice(0, table.rows)) {
    const row = add(byId("nodes"), "tr", { title: `${node.inputs.join(", ")} → ${node.outputs.join(", ")}` });
    add(row, "td", { class: "number muted" }, position);
    add(add(row, "td", {}, node.name), "span", { class: "muted" }, node.graph && ` in ${node.graph}`);
    add(row, "td", {}, node.op);
    const shapes = add(row, "td", {}, listTypes(detail.out));
    if (detail.in.length > 0) add(shapes, "div", { class: "muted" }, `from ${listTypes(detail.in)}`);
    add(row, "td", { class: "number" }, detail.us === null ? "" : formatTime(detail.us));
    add(row, "td", { class: node.target === "cpu" ? "cpu" : "gpu" },
      Number.isInteger(node.gpu) ? `${node.target} gpu:${node.gpu}` : node.target);
    add(row, "td", {}, node.stream);
    const reason = add(row, "td", {}, node.reason);
    if (node.waits.length > 0) add(reason, "div", { class: "muted" }, `waits for ${node.waits.join(", ")}`);
  }
  byId("count").textContent = `${found.length} of ${report.nodes.length}`;
  byId("more-nodes").hidden = found.length <= table.rows;
}

function showSubset(label, subset) {
  Object.assign(table, { subset, rows: PAGE_ROWS });
  byId("clear").hidden = !subset;
  byId("clear").textContent = `${clip(label, 40)} ×`;
  drawNodes();
  if (subset) byId("nodes-section").scrollIntoView();
}

// Device regions: the GPU's in the upper lane, the host's in the lower one.

const BOX = { width: 156, height: 66, upper: 12, lower: 158, margin: 46 };

const roots = new Set(report.causes.flatMap((cause) => cause.nodes));

function drawRegion(svg, box) {
  const group = add(svg, "g", { class: box.nodes ? `region ${box.y === BOX.upper ? "gpu" : "cpu"}` : "" });
  add(group, "rect", { x: box.x - BOX.width / 2, y: box.y, width: BOX.width, height: BOX.height, rx: 6 });
  const line = (row, text, style) =>
    add(group, "text", { x: box.x, y: box.y + 20 + 17 * row, class: style }, text);
  if (!box.nodes) return line(1, box.title, "muted");
  // The operators that put a region on the CPU come first. A fused one ends in a number of its own.
  const weight = ([, nodes]) =>
    nodes.length + (box.y === BOX.lower && nodes.some((node) => roots.has(node.name)) ? 1e9 : 0);
  const ops = [...groupBy(box.nodes, (node) => node.op.replace(/^(Fused\w+)_\d+$/, "$1"))]
    .sort((a, b) => weight(b) - weight(a))
    .map(([op, nodes]) => (nodes.length > 1 ? `${nodes.length} ${op}` : op));
  line(0, counted(box.nodes.length, "node"), "strong");
  line(1, clip(ops[0], 22), "");
  line(2, clip(ops.slice(1).join(", "), 21), "muted");
  add(group, "title", {}, ops.join(", "));
  group.onclick = () => showSubset(`region ${box.region}`, (node) => node.region === box.region);
}

// Only copies between neighbours get a label, so that labels never overlap.
function drawCopies(svg, from, to, copies) {
  const upload = copies[0].direction === "from_host";
  const near = Math.abs(to.column - from.column) === 1;
  const end = (box, shift) =>
    [box.x + shift * (near ? 1 : 0.3), box.y === BOX.upper ? box.y + BOX.height : box.y];
  const [[x1, y1], [x2, y2]] = [end(from, 44), end(to, -44)];
  const middle = (BOX.upper + BOX.height + BOX.lower) / 2;
  const group = add(svg, "g", { class: upload ? "gpu" : "cpu" });
  const back = y2 < middle ? 8 : -8;
  const path = add(group, "path", {
    d: `M${x1},${y1} C${x1},${middle} ${x2},${middle} ${x2},${y2 + back}`,
    class: near ? "" : "far",
    "stroke-width": Math.min(4, 1.2 + Math.log2(copies.length) / 2),
  });
  add(group, "polygon", { points: `${x2},${y2} ${x2 - 5},${y2 + back} ${x2 + 5},${y2 + back}` });
  const label = [counted(copies.length, "copy", "copies"), describeBytes(copies)];
  add(path, "title", {}, `${label.join(", ")}: ${clip(copies.map((copy) => copy.value).join(", "), 400)}`);
  if (!near) return;
  label.forEach((text, row) =>
    add(group, "text", { x: (x1 + x2) / 2, y: middle - 2 + 13 * row, class: "label" }, text));
}

function drawRegions() {
  const svg = byId("regions");
  const regions = [...groupBy(report.nodes.filter((node) => node.region !== null), (node) => node.region)]
    .sort((a, b) => a[0] - b[0])
    .map(([region, nodes]) => ({ region, nodes, y: region % 2 ? BOX.upper : BOX.lower }));
  const boxes = [{ title: "inputs", y: BOX.lower }, ...regions, { title: "outputs", y: BOX.lower }];
  const room = svg.parentNode.clientWidth - BOX.width - BOX.margin - 12;
  const stride = Math.max(BOX.width * 0.62, Math.min(260, Math.floor(room / (boxes.length - 1))));
  let x = BOX.margin + BOX.width / 2;
  boxes.forEach((box, column) => {
    if (column > 0) x += box.y === boxes[column - 1].y ? Math.max(stride, BOX.width + 12) : stride;
    Object.assign(box, { x, column });
  });
  svg.setAttribute("width", x + BOX.width / 2 + 12);
  svg.setAttribute("height", BOX.lower + BOX.height + 12);
  add(svg, "text", { x: 22, y: BOX.upper + 37, class: "strong" }, "GPU");
  add(svg, "text", { x: 22, y: BOX.lower + 37, class: "strong" }, "CPU");
  for (const box of boxes) drawRegion(svg, box);

  const byRegion = new Map(regions.map((box) => [box.region, box]));
  const loose = [];
  const crossings = report.copies.filter((copy) => copy.kind !== "weight" && copy.kind !== "peer");
  const edges = groupBy(crossings, (copy) => `${copy.from_region} ${copy.to_region} ${copy.direction}`);
  for (const copies of edges.values()) {
    const from = copies[0].from_region === -1 ? boxes[0] : byRegion.get(copies[0].from_region);
    const to = copies[0].to_region === -1 ? boxes.at(-1) : byRegion.get(copies[0].to_region);
    if (from && to && from !== to) drawCopies(svg, from, to, copies);
    else loose.push(copies.length);
  }
  const arithmetic = report.nodes.filter((node) => node.reason === "shape arithmetic").length;
  const undrawn = loose.reduce((sum, count) => sum + count, 0);
  if (arithmetic + undrawn > 0) {
    byId("arithmetic").textContent = `Not drawn: ${counted(arithmetic, "node")} of shape arithmetic, ` +
      `and ${counted(undrawn, "copy", "copies")} of sizes, counters and conditions.`;
  }
  byId("regions-section").hidden = regions.length === 0;
}

function drawCauses(limit) {
  byId("causes").replaceChildren();
  for (const cause of report.causes.slice(0, limit)) {
    const row = add(byId("causes"), "tr");
    add(add(row, "td", {}, cause.cause), "div", { class: "muted" }, cause.remedy);
    const names = new Set([...cause.nodes, ...cause.followers]);
    const known = `${cause.unsized > 0 ? "over " : ""}${formatBytes(cause.bytes)}`;
    const bytes = cause.unsized > 0 && cause.bytes === 0 ? "unknown" : known;
    const cells = [formatTime(cause.estimated_us), names.size, cause.copies, bytes, cause.loop_depth];
    for (const cell of cells) add(row, "td", { class: "number" }, cell);
    row.onclick = () => showSubset(cause.cause, (node) => names.has(node.name));
  }
  byId("more-causes").hidden = report.causes.length <= limit;
  byId("more-causes").textContent = `Show all ${report.causes.length}`;
  byId("causes-section").hidden = report.causes.length === 0;
}

// Weights, where some are streamed: a strip for each GPU, and a table with the largest first.

function drawStrips() {
  for (const [gpu, weights] of groupBy(report.weights, (weight) => weight.gpu)) {
    const runs = [];
    for (const weight of weights) {
      if (runs.length === 0 || runs.at(-1)[0].uploads > 0 !== weight.uploads > 0) runs.push([]);
      runs.at(-1).push(weight);
    }
    const strip = add(byId("strips"), "div", { class: "strip" });
    for (const run of runs) {
      const title = `gpu:${gpu}, ${describeBytes(run)}: ${clip(run.map((each) => each.weight).join(", "), 400)}`;
      const part = add(strip, "span", { class: run[0].uploads > 0 ? "cpu" : "gpu", title });
      part.style.flexGrow = run.reduce((sum, each) => sum + each.bytes, 0);
    }
  }
  const { bytes, upload_us, added_us } = report.streaming;
  byId("streaming").textContent = `Uploading ${formatBytes(bytes)} takes about ${formatTime(upload_us)} ` +
    `in each run. Nodes wait for ${formatTime(added_us)} of that, and work during the rest.`;
}

function drawWeights(limit) {
  byId("weights").replaceChildren();
  const largest = [...report.weights].sort((a, b) => b.bytes - a.bytes);
  for (const { weight, gpu, bytes, uploads } of largest.slice(0, limit)) {
    const row = add(byId("weights"), "tr");
    add(row, "td", {}, weight);
    for (const cell of [gpu, formatBytes(bytes)]) add(row, "td", { class: "number" }, cell);
    add(row, "td", { class: uploads > 0 ? "cpu" : "gpu" },
      uploads > 0 ? `streamed, ${counted(uploads, "upload")}` : "resident");
  }
  byId("more-weights").hidden = largest.length <= limit;
  byId("more-weights").onclick = () => drawWeights(limit * 10);
}

// Buffers: one rectangle each, from its writer to its last reader.

const placed = groupBy(
  [...report.input_buffers, ...report.buffers].filter((buffer) => buffer.offset !== null && buffer.bytes > 0),
  (buffer) => buffer.space);

function drawBuffers() {
  const canvas = byId("buffers");
  const buffers = placed.get(byId("space").value);
  const memory = report.memory[byId("space").value];
  const [left, top, width, height] = [76, 8, canvas.clientWidth - 80, canvas.clientHeight - 28];
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const colour = (name) => getComputedStyle(canvas).getPropertyValue(name);
  const rectangleOf = ({ live, offset, bytes }) => [
    left + (width * live[0]) / report.nodes.length,
    top + height * (1 - (offset + bytes) / memory.arena_bytes),
    Math.max(1, (width * (live[1] - live[0] + 1)) / report.nodes.length),
    Math.max(1, (height * bytes) / memory.arena_bytes),
  ];
  pen.fillStyle = colour("--shade");
  pen.fillRect(left, top, width, height);
  buffers.forEach((buffer, index) => {
    pen.fillStyle = `hsl(${170 + ((index * 47) % 110)} 55% ${48 + ((index * 13) % 22)}%)`;
    pen.fillRect(...rectangleOf(buffer));
  });
  pen.font = "12px system-ui, sans-serif";
  pen.fillStyle = colour("--muted");
  pen.textAlign = "right";
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    pen.fillText(formatBytes(memory.arena_bytes * share), left - 6, top + height * (1 - share) + 4);
    pen.fillText(Math.round(report.nodes.length * share), left + width * share + 3, top + height + 16);
  }

  const overview = `Arena ${formatBytes(memory.arena_bytes)}, lower bound ` +
    `${formatBytes(memory.lower_bound_bytes)}, without reuse ${formatBytes(memory.unshared_bytes)}.`;
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const buffer = buffers.findLast((candidate) => {
      const [x, y, across, down] = rectangleOf(candidate);
      return offsetX >= x && offsetX <= x + across && offsetY >= y && offsetY <= y + down;
    });
    byId("buffer-info").textContent = !buffer ? overview :
      `${buffer.value}: ${formatBytes(buffer.bytes)} at ${buffer.offset}, nodes ${buffer.live.join(" to ")}` +
      (buffer.alias_of === null ? "" : `, alias of ${buffer.alias_of}`);
  };
  canvas.onmouseleave = () => (byId("buffer-info").textContent = overview);
  canvas.onmouseleave();
}

// An alias has no bytes of its own, and a partly lowered model has no chart.
const unsized = report.buffers.filter((buffer) =>
  buffer.bytes === null && buffer.alias_of === null && report.memory.gpu.arena_bytes !== null);

function describeLeftOut() {
  const spaces = [...groupBy(unsized, (buffer) => buffer.space)]
    .map(([space, buffers]) => `${buffers.length} ${space}`);
  return `The chart and its figures leave out ${counted(unsized.length, "buffer")} of unknown size ` +
    `(${spaces.join(", ")}), such as ${clip(unsized[0].value, 60)}: ${clip(unsized[0].type, 80)}. ` +
    "--dim or --shape sizes those that follow from an input's axes; the others are sized at run time.";
}

if (byId("file").textContent !== report.model) byId("model").textContent = report.model;
for (const [label, line] of Object.entries(report.summary)) {
  add(byId("summary"), "dt", {}, label);
  add(byId("summary"), "dd", {}, line);
}
drawRegions();
drawCauses(6);
byId("more-causes").onclick = () => drawCauses(Infinity);

if (report.streaming) {
  byId("weights-section").hidden = false;
  drawStrips();
  drawWeights(10);
}

const gpuSpaces = Object.keys(report.memory).filter((space) => space.startsWith("gpu"));
for (const space of [...gpuSpaces, "pinned", "host"]) {
  if (placed.has(space)) add(byId("space"), "option", {}, space);
}
byId("buffers-section").hidden = placed.size === 0 && unsized.length === 0;
if (unsized.length > 0) byId("left-out").textContent = describeLeftOut();
if (placed.size === 0) {
  byId("buffers").remove();
  byId("space").remove();
}
if (placed.size > 0) {
  byId("space").onchange = window.onresize = drawBuffers;
  drawBuffers();
}

byId("search").oninput = drawNodes;
byId("time").onclick = () => {
  table.byTime = !table.byTime;
  drawNodes();
};
byId("clear").onclick = () => showSubset("", null);
byId("more-nodes").onclick = () => {
  table.rows *= 4;
  drawNodes();
};
drawNodes();
