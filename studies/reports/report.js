// Draws the report's charts and lens explorers. Text from the store is only ever set as text.
const data = JSON.parse(document.getElementById("data").textContent);

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function explore(holder, { labels, examples }) {
  const select = add(holder, "select");
  select.setAttribute("aria-label", "Prompt");
  for (const example of examples) add(select, "option", example.prompt.slice(-100));
  labels.forEach((label, i) => (add(holder, "span", label).className = `marked-${i}`));
  const scroll = add(holder, "div");
  scroll.className = "scroll";

  function show() {
    scroll.replaceChildren();
    const table = add(scroll, "table");
    for (const [site, cells] of examples[select.selectedIndex].sites) {
      const row = add(table, "tr");
      add(row, "td", site);
      for (const [token, probability, spells] of cells) {
        const cell = add(row, "td", token.replaceAll(" ", "·").replaceAll("\n", "↵"));
        cell.title = `probability ${probability}`;
        cell.style.background = `rgba(86, 180, 233, ${probability})`;
        labels.forEach((label, i) => cell.classList.toggle(`marked-${i}`, spells.split(", ").includes(label)));
      }
    }
  }
  select.addEventListener("change", show);
  show();
}

for (const holder of document.querySelectorAll("[data-explorer]")) {
  explore(holder, data.explorers[holder.dataset.explorer]);
}
(async () => {
  for (const holder of document.querySelectorAll("[data-chart]")) {
    const actions = { export: true, source: false, compiled: false, editor: false };
    const options = { actions, renderer: "svg", downloadFileName: holder.dataset.chart };
    await vegaEmbed(holder, data.charts[holder.dataset.chart], options).catch(console.error);
  }
  document.body.dataset.drawn = "true";
})();
