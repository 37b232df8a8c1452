// The persona x scenario heatmap, one for each agent. A large one shows its worst rows and columns first.

const matrix = { rows: 24, columns: 16 };
const newTally = () => ({ pass: 0, fail: 0, unknown: 0, missing: 0, cases: 0 });

function tallyBy(items, keyOf) {
  const tallies = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!tallies.has(key)) tallies.set(key, newTally());
    tallies.get(key)[item.state]++;
    tallies.get(key).cases++;
  }
  return tallies;
}

function worstNames(axis, limit) {
  const tallies = tallyBy(cases, (item) => item[axis]);
  const share = (name, state) => tallies.get(name)[state] / tallies.get(name).cases;
  const ranked = [...namesOf[axis]].sort((a, b) => share(b, "fail") - share(a, "fail") || share(a, "pass") - share(b, "pass"));
  // Personas keep their order where all fit, so that a sweep reads from low to high.
  return axis === "persona" && ranked.length <= limit ? namesOf[axis] : ranked.slice(0, limit);
}

function matrixCell(tally, view, extra = "") {
  if (!tally) return el("td.none", { title: "Not in the matrix" }, "·");
  const decided = tally.pass + tally.fail;
  const open = tally.cases - decided;
  const state = tally.fail ? "fail" : open ? "unknown" : "pass";
  const counts = Object.entries(STATES).filter(([key]) => tally[key]).map(([key, word]) => `${number(tally[key])} ${word.toLowerCase()}`);
  const label = `${[view.persona, view.scenario].filter(Boolean).join(" × ") || "All"}: ${counts.join(", ")}`;
  const counting = tally.fail ? "fail" : "pass";
  const heat = tally.fail ? `.heat${Math.ceil((4 * tally.fail) / decided)}` : "";
  return el(`td${extra}`, null,
    el(`a.cell.${state}${heat}`, { href: link(view), title: label, "aria-label": label },
      decided > 0 && `${GLYPHS[counting]} ${number(tally[counting])}/${number(decided)}`,
      open > 0 && el("span.open", null, `? ${number(open)}`)));
}

function matrixTable(agent, personas, scenarios) {
  const own = cases.filter((item) => item.agent === agent);
  const cells = tallyBy(own, (item) => `${item.persona}\0${item.scenario}`);
  const rows = tallyBy(own, (item) => item.persona);
  const columns = tallyBy(own, (item) => item.scenario);
  const scope = namesOf.agent.length > 1 ? { agent } : {};
  const header = (axis, name) =>
    el("th", { scope: axis === "persona" ? "row" : "col" }, el("a", { href: link({ ...scope, [axis]: name }), title: name }, name));
  const across = namesOf.scenario.length > 1;
  return el("table.matrix", { keydown: moveInMatrix },
    scope.agent && el("caption", null, agent),
    el("thead", null, el("tr", null, el("td"), scenarios.map((name) => header("scenario", name)), across && el("th.total", null, "All"))),
    el("tbody", null,
      personas.map((persona) =>
        el("tr", null, header("persona", persona),
          scenarios.map((scenario) => matrixCell(cells.get(`${persona}\0${scenario}`), { ...scope, persona, scenario })),
          across && matrixCell(rows.get(persona), { ...scope, persona }, ".total"))),
      namesOf.persona.length > 1 &&
        el("tr", null, el("th.total", null, "All"),
          scenarios.map((scenario) => matrixCell(columns.get(scenario), { ...scope, scenario }, ".total")),
          across && matrixCell(tallyBy(own, () => agent).get(agent), { ...scope, view: "list" }, ".total"))));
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

function drawMatrix() {
  const personas = worstNames("persona", matrix.rows);
  const scenarios = worstNames("scenario", matrix.columns);
  const more = (axis, shown, side) =>
    shown.length < namesOf[axis].length &&
    el("button.more", { click: () => { matrix[side] *= 3; drawMatrix(); } },
      `The worst ${number(shown.length)} of ${counted(namesOf[axis].length, axis)}: show more`);
  fill($("matrix"),
    el("div.scroll", null, namesOf.agent.map((agent) => matrixTable(agent, personas, scenarios))),
    more("persona", personas, "rows"), more("scenario", scenarios, "columns"));
}
