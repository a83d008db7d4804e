const collator = new Intl.Collator(undefined, { numeric: true });

function compareCells(first, second, sign) {
  const [a, b] = [first.dataset.number, second.dataset.number];
  if (a === undefined) {
    const getText = (cell) => cell.dataset.text ?? cell.textContent;
    return sign * collator.compare(getText(first), getText(second));
  }
  // Missing values sort last in either direction.
  return a === "" || b === "" ? (a === "") - (b === "") : sign * (a - b);
}

for (const heading of document.querySelectorAll("table.sortable th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = heading.closest("table").tBodies[0];
    const getCell = (row) => row.cells[heading.cellIndex];
    body.append(...[...body.rows].sort((a, b) => compareCells(getCell(a), getCell(b), sign)));
  });
}

function openLinkedFile() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}
addEventListener("hashchange", openLinkedFile);
openLinkedFile();
