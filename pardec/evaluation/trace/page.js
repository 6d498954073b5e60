"use strict";
// Text of users and models only ever goes into textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const CHARACTER = 7.9, ROW = 28, TALL_ROW = 42, MARGIN = 34;
const SHAPE_LOOK = ["fill", "stroke", "stroke-dasharray"], TEXT_LOOK = ["fill", "font-family", "font-size", "dominant-baseline"];
let run, current, sweepCell;

function draw(parent, tag, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function clear(id, width, height) {
  const svg = byId(id);
  svg.replaceChildren();
  svg.setAttribute("width", width);
  svg.setAttribute("height", height);
  return svg;
}

function label(token) {
  const visible = { " ": "·", "\n": "↵", "\t": "⇥" };
  const characters = [...run.labels[token].replace(/[\x00-\x20\x7f\ud800-\udfff\ufffe\uffff]/gu, (c) => visible[c] ?? "�")];
  return characters.length > 14 ? characters.slice(0, 13).join("") + "…" : characters.join("") || `#${token}`;
}

const probability = (value) => (value >= 0.01 || !value ? value.toFixed(2) : value.toExponential(0));

const gained = (pass) => run.token_passes.flatMap((by, position) => (by === pass ? [position] : []));

function showText() {
  const spans = [];
  let shade = 0;
  run.pieces.forEach((piece, position) => {
    const pass = run.token_passes[position];
    if (pass !== run.token_passes[position - 1]) {
      const span = document.createElement("span"), count = gained(pass).length;
      span.dataset.pass = pass;
      span.title = pass ? `pass ${pass}: ${count} token${count > 1 ? "s" : ""}` : "given";
      if (run.unmasks ? pass : count > 1) span.className = `shade${(run.unmasks ? pass : shade++) % 4}`;
      span.onclick = () => showPass(pass);
      spans.push(span);
    }
    spans.at(-1).textContent += piece;
  });
  byId("text").replaceChildren(...spans);
}

// One column per position. A node shares the line of its first child, and the accepted path comes first.
function showTree(pass, last) {
  const nodes = pass.tokens.map((token, i) => ({
    token, position: pass.positions[i], parent: pass.parents[i],
    kind: !pass.accepted[i] ? "rejected" : pass.parents[i] < 0 ? "root" : "accepted",
    figures: pass.parents[i] >= 0 && i < pass.scores?.length ? `${probability(pass.scores[i])} → ${probability(pass.probabilities[i])}` : "",
  }));
  if (last !== undefined) {
    const parent = nodes.findIndex((node) => node.kind !== "rejected" && node.position === last - 1);
    // An output may end on a draft token, which then needs no bonus token.
    const drafted = nodes.find((node) => node.parent === parent && node.token === run.tokens[last]);
    const figures = pass.gained ? `→ ${probability(pass.gained[gained(current).length - 1])}` : "";
    if (drafted && last === run.tokens.length - 1) drafted.kind = "accepted";
    else nodes.push({ token: run.tokens[last], position: last, parent, kind: "bonus", figures });
  }
  const height = pass.scores ? TALL_ROW : ROW;
  let lines = 0;
  const place = (parent) => {
    const children = [...nodes.keys()].filter((i) => nodes[i].parent === parent);
    children.sort((a, b) => (nodes[a].kind === "rejected") - (nodes[b].kind === "rejected"));
    if (parent >= 0) nodes[parent].y = 20 + height * (children.length ? lines : lines++);
    children.forEach(place);
  };
  place(-1);

  let right = 4;
  const columns = [...new Set(nodes.map((node) => node.position))].sort((a, b) => a - b).map((position) => {
    const column = nodes.filter((node) => node.position === position), x = right;
    const width = 14 + CHARACTER * Math.max(...column.map((node) => Math.max(label(node.token).length, 0.7 * node.figures.length)));
    column.forEach((node) => Object.assign(node, { x, width }));
    right += width + 22;
    return { position, middle: x + width / 2 };
  });
  const svg = clear("tree", right, 20 + height * lines);
  for (const { position, middle } of columns) {
    const [label, x] = position < 0 ? ["prompt", Math.max(middle, 22)] : [position, middle];
    draw(svg, "text", { x, y: 8, class: "axis", "text-anchor": "middle" }, label);
  }
  for (const node of nodes) {
    const from = nodes[node.parent];
    if (from) draw(svg, "path", { class: "edge", d: `M${from.x + from.width},${from.y + 11}h11V${node.y + 11}H${node.x}` });
    const group = draw(svg, "g", { class: node.kind });
    draw(group, "title", {}, `token ${node.token}, ${node.kind}`);
    draw(group, "rect", { x: node.x, y: node.y, width: node.width, height: 22, rx: 4 });
    draw(group, "text", { x: node.x + 7, y: node.y + 11 }, label(node.token));
    if (node.figures) draw(svg, "text", { x: node.x + 2, y: node.y + 30, class: "figures" }, node.figures);
  }
}

// What a pass did to the canvas, by position. A token of -1 is a mask.
function changes(pass) {
  return new Map(pass.changes.map(([position, before], i) => {
    const token = pass.canvas[position], figures = pass.confidences && probability(pass.confidences[i]);
    if (token < 0) return [position, { kind: "remasked", text: label(before), note: `${label(before)} re-masked` }];
    if (before < 0) return [position, { kind: "bonus", text: label(token), note: label(token), figures }];
    return [position, { kind: "rewritten", text: label(token), note: `${label(before)} rewritten as ${label(token)}`, figures }];
  }));
}

// The positions of this pass that follow the prompt, in lines, as the pass left them.
function showCanvas(pass) {
  const width = Math.max(300, byId("tree").parentElement.clientWidth - 20), svg = clear("tree", width, 0);
  const changed = changes(pass);
  let x = 0, y = 2;
  for (const position of pass.positions.filter((at) => at >= 0)) {
    const token = pass.canvas[position];
    const { kind, text, note, figures } = changed.get(position) ?? (
      token === undefined ? { kind: "hidden", text: " ", note: "beyond the end" }
      : token < 0 ? { kind: "masked", text: "□", note: "masked" }
      : { kind: "root", text: label(token), note: "known" });
    const size = Math.max(figures ? 28 : 0, 12 + CHARACTER * text.length);
    if (x + size > width) [x, y] = [0, y + TALL_ROW];
    const group = draw(svg, "g", { class: kind });
    draw(group, "title", {}, `position ${position}: ${note}`);
    draw(group, "rect", { x, y, width: size, height: 22, rx: 4 });
    draw(group, "text", { x: x + 6, y: y + 11 }, text);
    if (figures) draw(svg, "text", { x: x + 2, y: y + 30, class: "figures" }, figures);
    x += size + 3;
  }
  svg.setAttribute("height", y + TALL_ROW);
}

// Each pixel is the token that is settled there, or else the first that this pass was run on.
function showPicture(pass, number) {
  const { width, shades } = run.picture, cell = 24, svg = clear("picture", width * cell, width * cell);
  for (let at = 0; at < width * width; at++) {
    const by = run.token_passes[at], isSettled = run.unmasks ? pass.canvas[at] >= 0 : by <= number;
    const token = isSettled ? (pass.canvas ?? run.tokens)[at] : pass.tokens[pass.positions.indexOf(at)];
    const kind = !(token in shades) ? "masked" : !isSettled ? "drafted" : by === number ? "now" : "settled";
    const square = { x: (at % width) * cell + 1, y: Math.floor(at / width) * cell + 1, width: cell - 2, height: cell - 2 };
    draw(svg, "rect", { ...square, class: kind, fill: `hsl(0 0% ${96 * (1 - (shades[token] ?? 0))}%)` });
  }
}

function showMask(pass) {
  const size = pass.tokens.length, cell = Math.max(size > 128 ? 1 : 3, Math.min(22, Math.floor(210 / size))), labelled = cell >= 13;
  const left = labelled ? 8 + CHARACTER * Math.max(...pass.tokens.map((token) => label(token).length)) : 0;
  const svg = clear("mask", left + 44 + size * cell, 16 + size * cell);
  draw(svg, "text", { x: left + 2, y: 7, class: "axis" }, "cache");
  let bits;
  pass.mask.forEach((own, row) => {
    bits = own || bits;
    const y = 16 + row * cell, gap = cell > 1 ? 1 : 0, square = { y, width: cell - gap, height: cell - gap };
    if (labelled) draw(svg, "text", { x: left - 6, y: y + cell / 2, "text-anchor": "end" }, label(pass.tokens[row]));
    draw(svg, "rect", { ...square, x: left, width: 36, class: "cached" });
    const sees = (column) => Boolean(parseInt(bits[column >> 2], 16) & (8 >> (column & 3)));
    for (let column = 0, end = 1; column < size; column = end++) {
      while (!gap && end < size && sees(end) === sees(column)) end++; // one bar for many tiny squares
      const width = (end - column) * cell - gap;
      draw(svg, "rect", { ...square, width, x: left + 40 + column * cell, class: sees(column) ? "seen" : "hidden" });
    }
  });
}

// After Santilli et al.: a draft token that is right before its prefix is shows a dependency that was skipped.
function draftCells(pass, number) {
  const cells = new Map();
  pass.positions.forEach((at, i) => {
    if (!(run.token_passes[at] >= number) || cells.get(at)?.kind === "early") return;
    cells.set(at, { kind: pass.tokens[i] === run.tokens[at] ? "early" : "rejected", note: label(pass.tokens[i]) });
  });
  for (const at of gained(number)) cells.set(at, { kind: "bonus", note: label(run.tokens[at]) });
  return cells;
}

function canvasCells(pass) {
  const masks = pass.positions.filter((at) => pass.canvas[at] < 0).map((at) => [at, { kind: "masked", note: "□" }]);
  return new Map([...masks, ...changes(pass)]);
}

function showSweeps() {
  const length = run.tokens.length, count = run.passes.length;
  const cell = (sweepCell = Math.max(4, Math.min(18, Math.floor(1040 / length)))), tick = cell < 8 ? 20 : 10;
  const svg = clear("sweeps", MARGIN + length * cell + 20, MARGIN + count * cell + 8);
  draw(svg, "text", { x: MARGIN, y: 7, class: "axis" }, "position in the output →");
  draw(svg, "text", { x: 0, y: 22, class: "axis" }, "pass");
  for (let at = 0; at < length; at += tick) draw(svg, "text", { x: MARGIN + at * cell, y: 24, class: "axis" }, at);
  run.passes.forEach((pass, sweep) => {
    const y = MARGIN + sweep * cell;
    if ((sweep + 1) % tick === 0) draw(svg, "text", { x: MARGIN - 6, y: y + cell / 2, class: "axis", "text-anchor": "end" }, sweep + 1);
    for (const [at, { kind, note }] of run.unmasks ? canvasCells(pass) : draftCells(pass, sweep + 1)) {
      const square = draw(svg, "rect", { x: MARGIN + at * cell, y, width: cell - 0.5, height: cell - 0.5, class: kind });
      draw(square, "title", {}, `pass ${sweep + 1}, position ${at}: ${note}`);
    }
  });
  draw(svg, "rect", { id: "cursor", x: MARGIN, width: length * cell, height: cell });
  svg.onclick = (event) => showPass(Math.ceil((event.clientY - svg.getBoundingClientRect().top - MARGIN) / cell));
}

function reveal(frame, top) {
  if (top < frame.scrollTop || top > frame.scrollTop + frame.clientHeight - ROW) frame.scrollTop = top - frame.clientHeight / 2;
}

function outcome(pass, number) {
  if (!run.unmasks) return `gained ${gained(number).length}`;
  const count = (kind) => [...changes(pass).values()].filter((change) => change.kind === kind).length;
  const revisions = [["re-masked", count("remasked")], ["rewrote", count("rewritten")]].filter(([, times]) => times);
  return [["gained", count("bonus")], ...revisions].map((part) => part.join(" ")).join(", ");
}

function showPass(number) {
  current = Math.max(1, Math.min(run.passes.length, number));
  const pass = run.passes[current - 1], positions = gained(current);
  byId("slider").value = current;
  byId("status").textContent = `pass ${current} of ${run.passes.length}: ran ${pass.tokens.length}, ${outcome(pass, current)}`;
  for (const span of byId("text").children) {
    if (span.classList.toggle("current", Number(span.dataset.pass) === current)) reveal(byId("text"), span.offsetTop);
  }
  if (run.unmasks) showCanvas(pass);
  else showTree(pass, positions.at(-1));
  if (run.picture) showPicture(pass, current);
  showMask(pass);
  byId("cursor").setAttribute("y", MARGIN + (current - 1) * sweepCell);
  reveal(byId("sweeps-frame"), MARGIN + (current - 1) * sweepCell);
}

// A file has no style sheet, and drawing programs know little CSS, so each shape takes its look along.
function save(id) {
  const svg = byId(id), copy = svg.cloneNode(true), shapes = "rect, path, text", copies = copy.querySelectorAll(shapes);
  svg.querySelectorAll(shapes).forEach((shape, i) => {
    const style = getComputedStyle(shape), names = shape.matches("text") ? TEXT_LOOK : SHAPE_LOOK;
    for (const name of names) copies[i].setAttribute(name, style.getPropertyValue(name));
    if (shape.closest(".remasked") && shape.matches("text")) copies[i].setAttribute("text-decoration", "line-through");
  });
  copy.querySelector("#cursor")?.remove();
  copy.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([new XMLSerializer().serializeToString(copy)], { type: "image/svg+xml" }));
  link.download = `${run.name}-${id}${id === "sweeps" ? "" : `-${current}`}.svg`;
  link.click();
}

function showRun(index) {
  run = data.runs[index];
  byId("picture-part").hidden = !run.picture;
  document.body.classList.toggle("unmasks", run.unmasks);
  const tokens = run.token_passes.filter(Boolean).length, passes = run.passes.length;
  byId("summary").textContent = `${run.guarantee} · ${tokens} tokens in ${passes} ${passes === 1 ? "pass" : "passes"} · ${(tokens / passes).toFixed(2)} tokens per pass`;
  for (const name of ["name", "strategy", "prompt"]) byId(name).textContent = run[name];
  byId("slider").max = passes;
  showText();
  showSweeps();
  showPass(1);
}

byId("runs").append(...data.runs.map((each) => new Option(each.title)));
byId("runs").hidden = data.runs.length < 2;
byId("runs").onchange = (event) => showRun(event.target.selectedIndex);
byId("slider").oninput = (event) => showPass(Number(event.target.value));
for (const button of document.querySelectorAll(".save")) button.onclick = () => save(button.dataset.picture);
byId("previous").onclick = () => showPass(current - 1);
byId("next").onclick = () => showPass(current + 1);
document.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && !event.target.matches("input, select")) showPass(current + step);
};
showRun(0);
