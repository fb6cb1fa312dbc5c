// Sorts a table by the column whose heading is clicked. Cells without a number stay last in a column of numbers.
for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    heading.onclick = () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      headings.forEach((other) => (other.ariaSort = null));
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const text = (row) => row.cells[column]?.textContent ?? "";
      const rows = [...table.tBodies[0].rows];
      const isText = rows[0].cells[column]?.matches("th, .text");
      rows.sort((a, b) => {
        if (isText) return sign * text(a).localeCompare(text(b), undefined, { numeric: true });
        const [x, y] = [a, b].map((row) => parseFloat(text(row)));
        return isNaN(x) - isNaN(y) || sign * (x - y) || 0;
      });
      table.tBodies[0].append(...rows);
    };
  });
}
