// One prompt at a time: the lens, a probe and a head. Text from the store is only ever set as text.
const BLUE = "86, 180, 233";
const SHADES = [BLUE, "230, 159, 0", "0, 158, 115", "204, 121, 167", "240, 228, 66", "153, 153, 153"];

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  element.className = className;
  return element;
}

function chooser(parent, title, names, chosen = 0) {
  const select = add(add(parent, "label", `${title} `), "select");
  for (const name of names) add(select, "option", name);
  select.selectedIndex = chosen;
  return select;
}

const visible = (token) => token.replaceAll(" ", "·").replaceAll("\n", "↵");
const percent = (share) => `${Math.round(100 * share)}%`;

function chip(parent, tag, token, below, shade, strength) {
  const element = add(parent, tag, "", "chip");
  add(element, "span", visible(token));
  add(element, "small", below);
  element.style.background = `rgba(${shade}, ${strength})`;
  return element;
}

// The grid is one stop of the Tab key, and the arrow keys move within it.
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

function moveFocus(event) {
  const [cell, move] = [event.target, MOVES[event.key]];
  if (!move || cell.tagName !== "TD") return;
  event.preventDefault();
  const next = cell.closest("table").rows[cell.parentNode.rowIndex + move[0]]?.cells[cell.cellIndex + move[1]];
  if (next?.tagName === "TD") next.focus();
}

// Each pane is set up once, and returns the function that shows a prompt in it.
function lensPane(holder, { sites, labels }) {
  add(holder, "h3", "What each layer would say next");
  const words =
    "Each cell is the next token that the model would give if it stopped at that layer. Darker is likelier. " +
    "The first layers often give nonsense. " +
    "Choose a cell, by a click or the arrow keys, for its top tokens. ";
  const help = add(holder, "p", words + (labels.length ? "A frame marks this prompt's value of: " : ""), "help");
  labels.forEach((label, i) => add(help, "span", label, `key marked-${i}`));
  const scroll = add(holder, "div", "", "scroll");
  const tops = add(holder, "p", "", "tops");
  tops.ariaLive = "polite";
  scroll.onkeydown = moveFocus;
  return (prompt) => {
    scroll.replaceChildren();
    const table = add(scroll, "table");
    const top = add(table, "tr");
    add(top, "th", "after");
    for (const place of prompt.stored) add(top, "th", visible(prompt.tokens[place]));
    for (let site = sites.length - 1; site >= 0; site--) {
      const row = add(table, "tr");
      add(row, "th", sites[site].replace("resid_post of ", "").replace("resid_pre of layer 0", "embedding"));
      prompt.lens[site].forEach((best, line) => {
        const [token, probability, spells] = best[0];
        const cell = add(row, "td", visible(token));
        cell.style.background = `rgba(${BLUE}, ${probability})`;
        labels.forEach((label, i) => cell.classList.toggle(`marked-${i}`, spells.split(", ").includes(label)));
        cell.title = best.map(([each, share]) => `${visible(each)} ${percent(share)}`).join(",  ");
        const after = visible(prompt.tokens[prompt.stored[line]]);
        cell.tabIndex = -1;
        cell.onfocus = cell.onclick = () => {
          table.querySelectorAll("[tabindex='0']").forEach((other) => (other.tabIndex = -1));
          cell.tabIndex = 0;
          tops.textContent = `At ${sites[site]}, after ${after}:  ${cell.title}`;
        };
      });
    }
    table.rows[1].lastChild.click();
    scroll.scrollLeft = scroll.scrollWidth;
  };
}

function probePane(holder, { probes }) {
  add(holder, "h3", "What a probe reads at each token");
  const select = chooser(holder, "Probe", probes.map((probe) => probe.name));
  const chips = add(holder, "div", "", "chips probe");
  const help = add(holder, "p", "", "help");
  return (prompt) => {
    const probe = probes[select.selectedIndex];
    const usual = probe.values.filter((_, line) => probe.tested[line] || !probe.tested.includes(true));
    const [low, high] = [Math.min(...usual), Math.max(...usual)];
    help.textContent =
      `Its accuracy was measured only at ${probe.at} (underlined); elsewhere it may be far too sure. ` +
      "It may have been fitted on this very prompt.";
    chips.replaceChildren();
    prompt.tokens.forEach((token, place) => {
      if (!prompt.stored.includes(place)) return chip(chips, "span", token, "", BLUE, 0);
      const line = prompt.first + prompt.stored.indexOf(place);
      const value = probe.values[line];
      let [below, shade, strength] = [value, BLUE, Math.min(Math.max((value - low) / (high - low || 1), 0), 1)];
      if (probe.classes.length) {
        const chance = probe.chances?.[line];
        below = probe.classes[value] + (chance ? ` ${percent(chance)}` : "");
        [shade, strength] = [SHADES[value % SHADES.length], chance ?? 0.6];
      }
      chip(chips, "span", token, below, shade, 0.7 * strength).classList.toggle("tested", probe.tested[line]);
    });
  };
}

function attentionPane(holder, { heads, head, all_heads }) {
  add(holder, "h3", "Where a head looks");
  const select = chooser(holder, "Head", heads, head);
  const chips = add(holder, "div", "", "chips attention");
  const help = add(holder, "p", "", "help");
  let [shown, asking] = [null, 0];
  return function show(prompt) {
    if (prompt !== shown) [shown, asking] = [prompt, prompt.stored.at(-1)];
    const bytes = atob(prompt.attention);
    const before = prompt.stored.filter((place) => place < asking).reduce((sum, place) => sum + place + 1, 0);
    const start = (select.selectedIndex * bytes.length) / heads.length + before;
    chips.replaceChildren();
    prompt.tokens.forEach((token, place) => {
      const share = place <= asking ? bytes.charCodeAt(start + place) / 100 : 0;
      const button = chip(chips, "button", token, place <= asking ? percent(share) : "", BLUE, share);
      button.classList.toggle("asking", place === asking);
      button.disabled = !prompt.stored.includes(place);
      button.onclick = () => {
        asking = place;
        show(prompt);
        chips.children[place].focus();
      };
    });
    help.textContent = "Its attention from the framed token. Choose another token to look from there.";
    if (prompt.cut) help.append(" The rest goes to earlier tokens.");
    if (heads.length < all_heads) help.append(` These are the ${heads.length} of ${all_heads} heads that attend most to the tokens shown, the first aside.`);
  };
}

function explore(holder, data) {
  const names = data.prompts.map(({ name, wrong }) => (wrong ? `${name} (answered wrongly)` : name));
  const select = chooser(holder, "Prompt", names, Math.max(data.prompts.findIndex(({ wrong }) => !wrong), 0));
  const example = add(holder, "div", "", "example");
  const remark = add(holder, "p", "", "help");
  const panes = [];
  if (data.sites.length) panes.push(lensPane(holder, data));
  if (data.probes.length) panes.push(probePane(holder, data));
  if (data.heads) panes.push(attentionPane(holder, data));
  function show() {
    const prompt = data.prompts[select.selectedIndex];
    example.replaceChildren();
    add(example, "p", prompt.text, "prompt");
    for (const [name, text] of Object.entries(prompt.answers ?? {})) add(add(example, "span", `${name}: `), "strong", text);
    remark.textContent = `${prompt.cut ? "Only its end is shown below. " : ""}· is a space. ${data.note ?? ""}`;
    for (const pane of panes) pane(prompt);
  }
  holder.addEventListener("change", show);
  show();
}
