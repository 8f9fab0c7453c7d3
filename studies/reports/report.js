// Draws the report's charts to fit the screen, and unfolds what a link leads to.
const data = JSON.parse(document.getElementById("data").textContent);
const room = document.querySelector("main").clientWidth - 64;

function wrap(text, letters) {
  return [text].flat().join(" ").match(new RegExp(`\\S.{0,${Math.floor(letters)}}(?=\\s|$)|\\S+`, "g")) ?? "";
}

// On a narrow screen, panels stand in one column and titles are broken between words. Text keeps its size.
function narrow(spec) {
  if (spec.hconcat) {
    spec.vconcat = spec.hconcat;
    delete spec.hconcat;
  }
  if (spec.columns) spec.columns = 1;
  const encodings = (spec.layer ?? [spec]).map((each) => each.encoding ?? {});
  const inPixels = encodings.some(({ x }) => x?.scale === null);
  const margin = encodings.some(({ y }) => y?.axis?.labelLimit) ? 130 : 50;
  if (spec.width > room - margin && !inPixels) spec.width = room - margin;
  if (spec.title) {
    const title = spec.title.text ? spec.title : { text: spec.title };
    spec.title = { ...title, text: wrap(title.text, room / 8), subtitle: wrap(title.subtitle ?? "", room / 6.5) };
  }
  for (const { x, y } of encodings) {
    if (x?.title) x.title = wrap(x.title, room / 8);
    if (y?.axis?.labelLimit) y.axis.labelExpr = "split(datum.label, ': ')";
  }
  [...(spec.vconcat ?? []), ...(spec.concat ?? [])].forEach(narrow);
}

async function draw(holder) {
  if (holder.dataset.started) return;
  holder.dataset.started = "true";
  const spec = data[holder.dataset.chart];
  if (room < 600) {
    narrow(spec);
    spec.config.legend = { ...spec.config.legend, orient: "bottom", layout: { bottom: { direction: "vertical" } } };
    spec.config.legend.columns = holder.dataset.chart.includes("evidence") ? 1 : 2; // its labels are long
  }
  const actions = room < 600 ? false : { export: true, source: false, compiled: false, editor: false };
  const options = { actions, renderer: "svg", downloadFileName: holder.dataset.chart };
  await vegaEmbed(holder, spec, options).catch(console.error);
  // A chart that is a little too wide is shrunk. One that is far too wide scrolls.
  const picture = holder.querySelector("svg.marks");
  if (picture) picture.style.minWidth = `${0.75 * picture.getAttribute("width")}px`;
}

function unfold(hash) {
  const target = hash && document.getElementById(decodeURIComponent(hash.slice(1)));
  if (target?.tagName === "DETAILS") target.open = true;
}

for (const holder of document.querySelectorAll("[data-explorer]")) explore(holder, data[holder.dataset.explorer]);
document.querySelector("nav details").open = matchMedia("(min-width: 1200px)").matches;
addEventListener("hashchange", () => unfold(location.hash));
addEventListener("click", ({ target }) => unfold(target.closest("a")?.hash)); // the address may be this one already
addEventListener("toggle", ({ target }) => target.querySelectorAll(":scope > figure [data-chart]").forEach(draw), true);
unfold(location.hash);
(async () => {
  for (const holder of document.querySelectorAll("[data-chart]")) {
    await draw(holder);
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "true";
})();
