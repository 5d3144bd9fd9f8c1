// Draws the page from the facts. A model's texts only ever become text nodes and titles.
"use strict";

const byId = (id) => document.getElementById(id);
const facts = JSON.parse(byId("facts").textContent);
const { kernels = [], tensors = [], untimed } = facts.plan ?? {};
const sum = (numbers) => numbers.reduce((total, number) => total + (number ?? 0), 0);
const most = (numbers) => numbers.reduce((top, number) => Math.max(top, number ?? 0), 0);
const totalSeconds = sum(kernels.map((kernel) => kernel.seconds));
const mostSeconds = most(kernels.map((kernel) => kernel.seconds));
const SLOWEST = 5, MOST_CHIPS = 12, ROW = 32, WIDEST_LANE = 14, WIDEST_GUTTER = 210;
let chosen = null;

for (const [number, kernel] of kernels.entries()) Object.assign(kernel, { number, readers: [], marks: [] });
for (const kernel of kernels) for (const source of kernel.reads) kernels[source].readers.push(kernel.number);

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function tinted(element, kind) {
  element.style.setProperty("--kind", `var(--${kind}, var(--other))`);
  return element;
}

// An element that stands for a kernel: a click chooses it, and it shows when it is chosen.
function mark(element, kernel) {
  kernel.marks.push(element);
  element.addEventListener("click", () => choose(kernel));
  return tinted(element, kernel.kind);
}

function amount(number, unit) {
  let power = 0;
  while (number >= 999.5 * 1000 ** power && power < 5) power++;
  return `${Number((number / 1000 ** power).toPrecision(3))} ${" kMGTP"[power].trim()}${unit}`.trim();
}

function duration(seconds) {
  const [scale, unit] = seconds >= 0.9995 ? [1, "s"] : seconds >= 0.9995e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

const share = (seconds) => `${((100 * seconds) / totalSeconds).toFixed(1)}%`;
const operatorOf = (node) => node.split(" node ")[0];
const nameOf = (node) => node.slice(node.indexOf(" node ") + " node '".length, -1);
const summaryOf = (kernel) => `${kernel.number} ${kernel.kind}: ${kernel.nodes.slice(0, 4).map(operatorOf).join(", ")}`;
const byCount = (counts) => Object.entries(counts).sort((a, b) => b[1] - a[1]);

// The path that the names of all its nodes start with, as in /encoder/layer.2/.
function scopeOf(kernel) {
  const [first = "", ...others] = kernel.nodes.map(nameOf);
  const common = others.reduce((path, name) => {
    while (!name.startsWith(path)) path = path.slice(0, -1);
    return path;
  }, first);
  return common.lastIndexOf("/") > 0 ? common.slice(0, common.lastIndexOf("/") + 1) : "";
}

function table(rows, ...classes) {
  const body = make("tbody", "");
  for (const row of rows) body.append(make("tr", "", ...row.map((cell, n) => make("td", classes[n] ?? "", cell))));
  return make("table", "", body);
}

function drawHeader() {
  const compiled = facts.compiled ?? {}, weights = Object.values(facts.weights);
  const opsets = Object.entries(facts.opsets).map(([domain, version]) => `${domain} ${version}`).join(", ");
  const targets = compiled.targets && `compiled for ${compiled.targets.join(", ")}, precision ${compiled.precision}`;
  const shapes = Object.entries(compiled.shapes ?? {}).map(([name, extents]) => `${name} [${extents.join(", ")}]`);
  const at = shapes.length && `sizes at ${shapes.slice(0, 3).join(", ")}${shapes.length > 3 ? ", …" : ""}`;
  byId("about").textContent = [facts.producer, opsets, targets, at].filter(Boolean).join("  ·  ");

  const figure = (title, value, remark) =>
    byId("figures").append(make("div", "", make("dt", "", title), make("dd", "", value), make("dd", "quiet", remark)));
  const nodes = sum(Object.values(facts.operators));
  const operations = totalSeconds ? sum(kernels.map((x) => x.launches && x.operations)) : compiled.operations;
  if (totalSeconds) figure("One run", duration(totalSeconds), "its kernels' median times");
  if (compiled.kernels) figure("Kernels", sum(Object.values(compiled.kernels)), `from ${nodes} ONNX nodes`);
  else figure("ONNX nodes", nodes, `of ${Object.keys(facts.operators).length} operators`);
  if (operations) {
    const bound = compiled.operations_are_all ? "in one run" : "at least";
    figure("Arithmetic", amount(operations, "FLOP"), totalSeconds ? `at ${amount(operations / totalSeconds, "FLOP/s")}` : bound);
  }
  figure("Weights", amount(sum(weights.map((x) => x.bytes)), "B"), `${amount(sum(weights.map((x) => x.elements)), "")} values`);
  if (compiled.arena_bytes != null) figure("Arena", amount(compiled.arena_bytes, "B"), "on one thread");

  let notice = facts.format === "kiln" && "A .kiln keeps only these totals. For the graph, the memory plan and the times, inspect its .onnx.";
  if (facts.refusal) notice = `It does not compile: ${facts.refusal}`;
  if (untimed) notice = `There are no times, since it did not run: ${untimed}`;
  Object.assign(byId("notice"), { hidden: !notice, textContent: notice || "" });
}

function rowOf(kernel, tag) {
  const chip = (className, text) => make("span", `chip ${className}`, text);
  const operators = kernel.nodes.map(operatorOf), hidden = operators.length - MOST_CHIPS;
  const chips = make("span", "chips",
    ...kernel.inside.map((region) => chip("nested", `${region} ›`)),
    ...kernel.inputs.slice(0, 2).map((name) => chip("port", `${name} →`)),
    ...operators.slice(0, MOST_CHIPS).map((name) => chip("", name)),
    hidden > 0 ? `and ${hidden} more ` : "",
    ...kernel.outputs.slice(0, 2).map((name) => chip("port", `→ ${name}`)),
    make("span", "code quiet", ` ${scopeOf(kernel)}`));
  const bar = make("div", "");
  bar.style.width = `${(100 * (kernel.seconds ?? 0)) / (mostSeconds || 1)}%`;
  return mark(make(tag, "row",
    make("span", "kind", make("span", "", kernel.number), kernel.kind),
    chips,
    make("span", "code quiet", kernel.results[0] ?? ""),
    make("span", "bar", bar),
    make("span", "number", kernel.launches ? duration(kernel.seconds) : totalSeconds ? "not run" : "")), kernel);
}

function drawTime() {
  const ran = kernels.filter((kernel) => kernel.launches), kinds = {};
  for (const kernel of ran) {
    const stripe = mark(make("div", ""), kernel);
    stripe.style.flexGrow = (1000 * kernel.seconds) / totalSeconds;
    stripe.title = `${summaryOf(kernel)}\n${duration(kernel.seconds)}, ${share(kernel.seconds)}`;
    byId("timeline").append(stripe);
    kinds[kernel.kind] = (kinds[kernel.kind] ?? 0) + kernel.seconds;
  }
  for (const [kind, seconds] of byCount(kinds)) {
    byId("kinds").append(make("li", "", tinted(make("span", "dot"), kind), `${kind} `, make("span", "quiet", share(seconds))));
  }
  ran.sort((a, b) => b.seconds - a.seconds);
  byId("slowest").append(...ran.slice(0, SLOWEST).map((kernel) => rowOf(kernel, "button")));
}

function drawArena() {
  // In thousandths, since a browser keeps coordinates in single precision.
  const size = most(tensors.map((tensor) => tensor.offset + tensor.bytes)), scale = 1000 / size;
  const picture = shape("svg", { viewBox: `0 0 ${kernels.length} 1000`, preserveAspectRatio: "none", role: "img" });
  for (const { first, last, offset, bytes, scratch } of tensors) {
    const [y, height] = [size - offset - bytes, bytes].map((length) => length * scale);
    const block = shape("rect", { x: first, y, width: last - first + 1, height, class: scratch ? "scratch" : "" });
    const life = scratch ? "scratch" : `needed until kernel ${last}`;
    block.appendChild(shape("title", {})).textContent = `${summaryOf(kernels[first])}\n${amount(bytes, "B")}, ${life}`;
    picture.append(mark(block, kernels[first]));
  }
  const axis = (...labels) => make("div", "", ...labels.map((label) => make("span", "", label)));
  byId("arena").append(axis(amount(size, "B"), amount(size / 2, "B"), "0"), picture, axis("kernel 0", kernels.length - 1));
}

// As in a commit graph: a result keeps the leftmost free lane from its kernel down to its last reader.
function assignLanes() {
  const busyUntil = [];
  for (const kernel of kernels) {
    const free = busyUntil.findIndex((end) => end <= kernel.number);
    kernel.lane = free < 0 ? busyUntil.length : free;
    busyUntil[kernel.lane] = most([kernel.number, ...kernel.readers]);
  }
  return busyUntil.length;
}

function drawGraph() {
  const lanes = assignLanes(), step = Math.min(WIDEST_LANE, WIDEST_GUTTER / lanes), gutter = lanes * step + 18;
  const x = (kernel) => 14 + kernel.lane * step, y = (kernel) => (kernel.number + 0.5) * ROW;
  const wires = shape("svg", { width: gutter, height: kernels.length * ROW, "aria-hidden": true });
  for (const to of kernels) {
    for (const from of to.reads.map((number) => kernels[number]).filter((from) => from.number < to.number)) {
      const turn = y(to) - ROW * 0.7;
      const wire = shape("path", { d: `M${x(from)} ${y(from)}V${turn}Q${x(from)} ${y(to)} ${x(to)} ${y(to)}` });
      for (const end of [from, to]) end.marks.push(wire);
      wires.append(wire);
    }
  }
  byId("rows").style.setProperty("--gutter", `${gutter}px`);
  for (const kernel of kernels) {
    kernel.row = Object.assign(rowOf(kernel, "div"), { role: "option", id: `kernel-${kernel.number}` });
    byId("rows").append(kernel.row);
    wires.append(tinted(shape("circle", { cx: x(kernel), cy: y(kernel), r: 6 }), kernel.kind));
  }
  byId("rows").append(wires);
  byId("rows").addEventListener("keydown", (event) => {
    const next = kernels[chosen.number + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
    if (next) event.preventDefault(), goTo(next, "nearest");
  });
}

function listenToSearch() {
  let found = [];
  byId("search").addEventListener("input", (event) => {
    const wanted = event.target.value.trim().toLowerCase();
    const matches = (kernel) =>
      [kernel.kind, ...kernel.nodes, ...kernel.inputs, ...kernel.outputs].some((text) => text.toLowerCase().includes(wanted));
    for (const kernel of kernels) kernel.row.classList.toggle("faded", !matches(kernel));
    found = wanted ? kernels.filter(matches) : [];
    const time = totalSeconds && found.length ? `, ${share(sum(found.map((kernel) => kernel.seconds)))} of the time` : "";
    const hint = found.length ? ". Enter goes to the next." : "";
    byId("matches").textContent = wanted && `${found.length} of ${kernels.length} kernels${time}${hint}`;
  });
  byId("search").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && found.length) goTo(found.find((kernel) => kernel.number > chosen.number) ?? found[0]);
  });
}

function goTo(kernel, block = "center") {
  choose(kernel);
  kernel.row.scrollIntoView({ block });
}

function choose(kernel) {
  for (const element of chosen?.marks ?? []) element.classList.remove("chosen");
  for (const element of kernel.marks) element.classList.add("chosen");
  // Wires share their lanes and blocks their edges, so the chosen ones go on top of the others.
  for (const drawn of kernel.marks.filter((element) => element instanceof SVGElement)) {
    drawn.parentNode.insertBefore(drawn, drawn.parentNode.querySelector("circle"));
  }
  byId("rows").setAttribute("aria-activedescendant", kernel.row.id);
  chosen = kernel;

  const link = (other, text = summaryOf(other)) => Object.assign(make("button", "", text), { onclick: () => goTo(other) });
  const list = (title, items) =>
    items.length ? [make("h3", "", title), make("ul", "", ...items.map((item) => make("li", "", item)))] : [];
  const scope = scopeOf(kernel), code = (text) => make("span", "code quiet", text);
  const node = (text) => make("span", "", make("b", "", operatorOf(text)), code(nameOf(text).slice(scope.length)));
  const { seconds, launches, operations, bytes } = kernel;
  const measures = [
    seconds && ["Time", `${duration(seconds)}, ${share(seconds)}`],
    launches > 1 && ["Launches", launches],
    operations && ["Arithmetic", amount(operations, "FLOP")],
    operations && seconds && ["Speed", amount(operations / seconds, "FLOP/s")],
    bytes && seconds && ["Traffic", `${amount(bytes, "B")}, ${amount(bytes / seconds, "B/s")}`],
    kernel.weight_bytes && ["Weights", amount(kernel.weight_bytes, "B")],
    ...kernel.results.map((type) => [kernel.joined ? "Part of a Concat" : "Result", make("span", "code", type)]),
  ];
  byId("detail").replaceChildren(
    make("h2", "", tinted(make("span", "dot"), kernel.kind), `Kernel ${kernel.number}: ${kernel.kind}`),
    make("p", "", link(kernel, "Show in the graph")),
    table(measures.filter(Boolean), "quiet"),
    ...list("ONNX nodes", [...(scope ? [code(scope)] : []), ...kernel.nodes.map(node)]),
    ...list("Reads", [...kernel.inputs.map((name) => `input ${name}`), ...kernel.reads.map((n) => link(kernels[n]))]),
    ...list("Is read by", [...kernel.readers.map((n) => link(kernels[n])), ...kernel.outputs.map((name) => `output ${name}`)]));
}

function drawContents() {
  const ports = (list) => list.map((port) => [port.name, port.type]);
  const weights = Object.entries(facts.weights).map(([type, x]) => [type, x.elements.toLocaleString("en"), amount(x.bytes, "B")]);
  const metadata = [...(facts.description ? [["Description", facts.description]] : []), ...Object.entries(facts.metadata)];
  for (const [title, rows, ...classes] of [
    ["Inputs", ports(facts.inputs), "", "code"],
    ["Outputs", ports(facts.outputs), "", "code"],
    ["Operators", byCount(facts.operators), "", "number"],
    ["Kernels", byCount(facts.compiled?.kernels ?? {}), "", "number"],
    ["Weights", weights, "", "number", "number"],
    ["Metadata", metadata],
  ]) {
    if (rows.length) byId("contents").append(make("div", "", make("h2", "", title), make("div", "scroll", table(rows, ...classes))));
  }
}

drawHeader();
drawContents();
if (kernels.length) {
  drawGraph();
  listenToSearch();
  if (totalSeconds) drawTime();
  if (tensors.length) drawArena();
  byId("time").hidden = !totalSeconds;
  byId("memory").hidden = !tensors.length;
  byId("graph").hidden = byId("detail").hidden = false;
  choose(kernels.find((kernel) => kernel.seconds === mostSeconds) ?? kernels[0]);
}
