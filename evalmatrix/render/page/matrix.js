// The persona x scenario heatmap, one for each agent. A large one shows its worst rows and columns first.

const matrix = { rows: 24, columns: 16 };

// A run with very many cells does not list them, so each of its cases stands in for one.
async function allCells() {
  if (!index.cells) return (await allCases()).map((item) => ({ ...item, [item.state]: 1 }));
  return index.cells.map(([agent, persona, scenario, short, pass, fail, unknown, missing]) =>
    ({ agent, persona, scenario, short, pass, fail, unknown, missing }));
}

function tallyBy(cells, keyOf) {
  const tallies = new Map();
  for (const cell of cells) {
    const key = keyOf(cell);
    if (!tallies.has(key)) tallies.set(key, { pass: 0, fail: 0, unknown: 0, missing: 0, cases: 0 });
    const tally = tallies.get(key);
    for (const state in STATES) {
      tally[state] += cell[state] ?? 0;
      tally.cases += cell[state] ?? 0;
    }
  }
  return tallies;
}

function worstNames(cells, axis, names, limit) {
  // Personas keep their order where all fit, so that a sweep reads from low to high.
  if (axis === "persona" && names.length <= limit) return names;
  const tallies = tallyBy(cells, (cell) => cell[axis]);
  const share = (name, state) => tallies.get(name)[state] / tallies.get(name).cases;
  return [...names].sort((a, b) => share(b, "fail") - share(a, "fail") || share(a, "pass") - share(b, "pass")).slice(0, limit);
}

// A total always counts passes, so that any two can be compared.
function matrixCell(tally, view, isTotal = false) {
  if (!tally) return el("td.none", { title: "Not in the matrix" }, "·");
  const decided = tally.pass + tally.fail;
  const open = tally.cases - decided;
  const state = tally.fail ? "fail" : open ? "unknown" : "pass";
  const counts = Object.entries(STATES).filter(([key]) => tally[key]).map(([key, word]) => `${number(tally[key])} ${word.toLowerCase()}`);
  const label = `${[view.persona, view.scenario].filter(Boolean).join(" × ") || "All"}: ${counts.join(", ")}`;
  const counting = tally.fail && !isTotal ? "fail" : "pass";
  const heat = tally.fail ? `.heat${Math.ceil((4 * tally.fail) / decided)}` : "";
  return el(isTotal ? "td.total" : "td", null,
    el(isTotal ? "a.cell" : `a.cell.${state}${heat}`, { href: link(view), title: label, "aria-label": label, tabindex: -1 },
      decided > 0 && `${isTotal ? "" : `${GLYPHS[counting]} `}${number(tally[counting])}/${number(decided)}`,
      open > 0 && el("span.open", null, `? ${number(open)}`)));
}

function matrixTable(own, scope, personas, scenarios) {
  const cells = tallyBy(own, (cell) => `${cell.persona}\0${cell.scenario}`);
  const rows = tallyBy(own, (cell) => cell.persona);
  const columns = tallyBy(own, (cell) => cell.scenario);
  const short = shortNames(own);
  const header = (axis, name) =>
    el("th", { scope: axis === "persona" ? "row" : "col" }, el("a", { href: link({ ...scope, [axis]: name }), title: name, tabindex: -1 }, short(name)));
  const across = columns.size > 1;
  const table = el("table.matrix", { keydown: moveInMatrix, focusin: keepTabStop },
    el("thead", null, el("tr", null, el("td"), across && el("th.total", null, "Passed"), scenarios.map((name) => header("scenario", name)))),
    el("tbody", null,
      rows.size > 1 &&
        el("tr", null, el("th.total", null, "Passed"),
          across && matrixCell(tallyBy(own, () => 0).get(0), { ...scope, view: "list" }, true),
          scenarios.map((scenario) => matrixCell(columns.get(scenario), { ...scope, scenario }, true))),
      personas.map((persona) =>
        el("tr", null, header("persona", persona),
          across && matrixCell(rows.get(persona), { ...scope, persona }, true),
          scenarios.map((scenario) => matrixCell(cells.get(`${persona}\0${scenario}`), { ...scope, persona, scenario }))))));
  table.querySelector("td:not(.total) > a")?.setAttribute("tabindex", 0);
  return [scope.agent && el("h3", null, scope.agent), el("div.scroll", null, table)];
}

// A table is one stop for Tab, and the arrows move in it.
function keepTabStop({ currentTarget, target }) {
  currentTarget.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  target.tabIndex = 0;
}

function moveInMatrix(event) {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  let cell = event.target.closest("td, th");
  if (!move || !cell || event.altKey || event.metaKey) return;
  event.preventDefault();
  do cell = event.currentTarget.rows[cell.parentNode.rowIndex + move[0]]?.cells[cell.cellIndex + move[1]];
  while (cell && !cell.querySelector("a"));
  cell?.querySelector("a").focus();
}

async function drawMatrix() {
  if (!$("matrix")) return;
  const cells = await allCells();
  const names = Object.fromEntries(AXES.map((axis) => [axis, distinct(cells.map((cell) => cell[axis]))]));
  const personas = worstNames(cells, "persona", names.persona, matrix.rows);
  const scenarios = worstNames(cells, "scenario", names.scenario, matrix.columns);
  const table = (agent) =>
    matrixTable(cells.filter((cell) => cell.agent === agent), names.agent.length > 1 ? { agent } : {}, personas, scenarios);
  const more = (axis, shown, side) =>
    shown.length < names[axis].length &&
    el("button.more", { click: () => { matrix[side] *= 3; drawMatrix(); } },
      `The worst ${number(shown.length)} of ${counted(names[axis].length, axis)}: show more`);
  fill($("matrix"), names.agent.map(table), more("persona", personas, "rows"), more("scenario", scenarios, "columns"));
}
