"use strict";
const collator = new Intl.Collator(undefined, { numeric: true });
const POINT = ".flame div, svg [tabindex]";
const COPIED_MS = 2000;

// Once a table is sorted or filtered, a tree's rows show their full path, and the cumulative share is hidden.
function rearranged(holder) {
  const flat = holder.classList.contains("searched") || holder.querySelector("th[aria-sort]") !== null;
  holder.classList.toggle("rearranged", flat);
  for (const cell of holder.querySelectorAll("td[data-path]")) cell.textContent = cell.dataset[flat ? "path" : "label"];
}

// Each click on a header goes on to the next order: largest first, smallest first, and back to the original.
function sortBy(header) {
  const table = header.closest("table"), body = table.tBodies[0];
  table.original ??= [...body.rows];
  const keyed = table.original.map((row) => {
    const { dataset, textContent } = row.cells[header.cellIndex];
    return { row, text: dataset.path ?? textContent, value: "v" in dataset ? Number(dataset.v) : -Number.MAX_VALUE };
  });
  const numeric = keyed.some(({ value }) => value !== -Number.MAX_VALUE);
  const orders = numeric ? ["descending", "ascending", null] : ["ascending", "descending", null];
  const order = orders[(orders.indexOf(header.ariaSort) + 1) % orders.length];
  for (const other of header.parentNode.cells) other.ariaSort = other === header ? order : null;
  const sign = order === "ascending" ? 1 : -1;
  if (order) keyed.sort((a, b) => sign * (a.value - b.value || collator.compare(a.text, b.text)));
  body.replaceChildren();
  const rows = document.createDocumentFragment();
  for (const { row } of keyed) rows.append(row);
  body.append(rows);
  rearranged(header.closest(".table"));
}

function search(input) {
  const holder = input.closest(".table"), rows = [...holder.querySelector("tbody").rows];
  const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) {
    row.text ??= [...row.cells].map((cell) => cell.dataset.path ?? cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => row.text.includes(word));
  }
  const found = rows.filter((row) => !row.hidden), share = holder.querySelector("th[data-key=share]");
  let summary = `${found.length} of ${rows.length} rows`;
  if (share && !holder.querySelector("td[data-path]")) {
    const sum = found.reduce((total, row) => total + Number(row.cells[share.cellIndex].dataset.v ?? 0), 0);
    summary += `, ${(100 * sum).toFixed(1)}% of the total`;
  }
  holder.querySelector(".found").textContent = words.length ? summary : "";
  holder.classList.toggle("searched", words.length > 0);
  rearranged(holder);
}

function zoom(bar) {
  const left = Number(bar.dataset.l), width = Number(bar.dataset.w);
  for (const other of bar.parentNode.children) {
    const start = Math.max((other.dataset.l - left) / width, 0);
    const end = Math.min((other.dataset.l - left) / width + other.dataset.w / width, 1);
    other.hidden = end - start < 1e-4;
    other.style.left = `${100 * start}%`;
    other.style.width = `${100 * (end - start)}%`;
  }
}

// Shows a point's text. A chart is a single Tab stop, which is the point that was last shown.
function read(point) {
  const picture = point.closest(".points");
  picture.querySelector("[tabindex='0']").tabIndex = -1;
  picture.querySelector(".shown")?.classList.remove("shown");
  point.tabIndex = 0;
  point.classList.add("shown");
  picture.querySelector(".readout").textContent = point.title || point.textContent.trim();
}

// A chart answers anywhere, with the point that is nearest to the pointer. Distance across counts for more.
function readNearest({ target, clientX, clientY }) {
  let nearest, least = Infinity;
  for (const point of target.closest("svg")?.querySelectorAll(POINT) ?? []) {
    const box = point.getBoundingClientRect();
    const distance = Math.hypot(4 * (box.x + box.width / 2 - clientX), box.y + box.height / 2 - clientY);
    if (distance < least) [nearest, least] = [point, distance];
  }
  if (nearest) read(nearest);
}

function openLinked(hash) {
  const section = document.getElementById(hash.slice(1));
  if (section) section.open = true;
}

function move(point, step) {
  const points = [...point.closest(".points").querySelectorAll(POINT)].filter((each) => !each.hidden);
  points[points.indexOf(point) + step]?.focus();
}

// A page that is opened from a file or in a frame may be denied the clipboard.
async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  const isCopied = await navigator.clipboard?.writeText(command.textContent).then(() => true, () => false);
  button.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

function activate(target) {
  if (target.matches(POINT)) read(target);
  if (target.matches("th")) sortBy(target);
  else if (target.matches(".flame div")) zoom(target);
}

document.addEventListener("click", ({ target }) => {
  activate(target);
  if (target.matches(".command button")) copy(target);
  // A tap anywhere on a chart follows the link of the nearest point.
  const link = (target.closest("a") ?? target.closest("svg")?.querySelector("a.shown"))?.getAttribute("href");
  if (link) openLinked((location.hash = link));
});
document.addEventListener("pointermove", readNearest);
document.addEventListener("pointerdown", readNearest);
addEventListener("hashchange", () => openLinked(location.hash));
openLinked(location.hash);
document.addEventListener("keydown", (event) => {
  const { key, target } = event, step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[key];
  if (step && target.matches(POINT)) move(target, step);
  else if ((key === "Enter" || key === " ") && target.matches(`th, :is(${POINT}):not(a)`)) activate(target);
  else return;
  event.preventDefault();
});
document.addEventListener("focusin", ({ target }) => target.matches(POINT) && read(target));
document.addEventListener("input", ({ target }) => search(target));
