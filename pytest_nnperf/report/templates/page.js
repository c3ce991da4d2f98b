"use strict";
const collator = new Intl.Collator(undefined, { numeric: true });

// Each click on a header goes on to the next order: largest first, smallest first, and back to the original.
function sortBy(header) {
  const table = header.closest("table"), body = table.tBodies[0];
  table.original ??= [...body.rows];
  const numeric = header.classList.contains("n");
  const orders = numeric ? ["descending", "ascending", null] : ["ascending", "descending", null];
  const order = orders[(orders.indexOf(header.ariaSort) + 1) % orders.length];
  for (const other of header.parentNode.cells) other.ariaSort = other === header ? order : null;
  const keyed = table.original.map((row) => {
    const cell = row.cells[header.cellIndex];
    return { row, text: cell.textContent, value: "v" in cell.dataset ? Number(cell.dataset.v) : -Number.MAX_VALUE };
  });
  const sign = order === "ascending" ? 1 : -1;
  if (order) keyed.sort((a, b) => sign * (a.value - b.value || collator.compare(a.text, b.text)));
  body.replaceChildren();
  const rows = document.createDocumentFragment();
  for (const { row } of keyed) rows.append(row);
  body.append(rows);
}

function search(input) {
  const words = input.value.toLowerCase().split(/\s+/);
  for (const row of input.closest(".table").querySelector("tbody").rows) {
    row.text ??= [...row.cells].map((cell) => `${cell.textContent} ${cell.title}`).join(" ").toLowerCase();
    row.hidden = !words.every((word) => row.text.includes(word));
  }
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

document.addEventListener("click", ({ target }) => {
  if (target.matches("th")) sortBy(target);
  else if (target.matches(".flame div")) zoom(target);
  else if (target.closest("a")) document.querySelector(target.closest("a").getAttribute("href")).open = true;
});
document.addEventListener("keydown", ({ key, target }) => key === "Enter" && target.matches("th") && sortBy(target));
document.addEventListener("input", ({ target }) => search(target));
