// The cases, their filters and their list. Cases are loaded when they are first needed.

const AXES = ["agent", "scenario", "persona"];
const FILTERS = ["state", "group", "note", ...AXES];
const LIST_PAGE = 100;
const MOST_CHOICES = 1000; // a filter with more offers only some of those that have a case

const collator = new Intl.Collator("en", { numeric: true });
const padded = (name) => name.replace(/\.\d+/g, (digits) => digits.padEnd(9, "0")); // so that 0.25 comes before 0.5
const distinct = (values) =>
  [...new Set(values)].map((name) => [padded(name), name]).sort(([a], [b]) => collator.compare(a, b)).map(([, name]) => name);

// A sampled persona's full name lists all its traits.
function shortNames(items) {
  const names = new Map(items.map((item) => [item.persona, item.short]));
  return (name) => names.get(name) ?? name;
}

const list = { loading: null, choices: null, search: null, key: null, items: [], total: 0, limit: LIST_PAGE, current: null };

// Failures come first, and among them those that broke the worst criterion.
async function loadCases() {
  const { names, short, rows } = await source.cases();
  const cases = rows.map(([id, state, agent, scenario, persona, variation, attempt, groups, note]) => ({
    id, state, variation, attempt, note, group: groups.map(String),
    agent: names[agent], scenario: names[scenario], persona: names[persona], short: short[persona],
  }));
  const shortName = shortNames(cases);
  list.choices = {
    state: Object.entries(STATES),
    group: Object.entries(index.groups),
    note: Object.entries(NOTES).filter(([note]) => cases.some((item) => item.note.includes(note))),
    ...Object.fromEntries(AXES.map((axis) => [axis, distinct(cases.map((item) => item[axis])).map((name) => [name, shortName(name)])])),
  };
  const comparing = (filter) => {
    const places = new Map(list.choices[filter].map(([value], place) => [value, place]));
    const place = (item) => places.get(filter === "group" ? item.group[0] : item[filter]) ?? places.size;
    return (a, b) => place(a) - place(b);
  };
  return ["persona", "scenario", "agent", "group", "state"].reduce((sorted, filter) => sorted.sort(comparing(filter)), cases);
}

const allCases = () => (list.loading ??= loadCases());
const valuesOf = (item, filter) => (Array.isArray(item[filter]) ? item[filter] : [item[filter]]);

function hitsFor(query) {
  if (list.search?.query === query) return list.search.hits;
  list.search?.typing.abort();
  const typing = new AbortController();
  const hits = Promise.all([allCases(), source.search(query, typing.signal)]).then(([cases, ids]) => {
    const found = new Set(ids);
    const pattern = patternOf(query);
    const severalAgents = cases.some((item) => item.agent !== cases[0].agent);
    const names = (item) => [severalAgents ? item.agent : "", item.scenario, item.persona, item.short, ...item.group.map((g) => index.groups[g])];
    const hasId = (item) => query.length >= 6 && item.id.startsWith(query);
    return cases.filter((item) => found.has(item.id) || hasId(item) || pattern.test(names(item).join("\0")));
  });
  list.search = { query, typing, hits };
  return hits;
}

// Each filter's choices are counted among the cases that pass all the other filters.
function applyFilters(view, cases, hits) {
  const counts = Object.fromEntries(FILTERS.map((filter) => [filter, new Map()]));
  const active = FILTERS.filter((filter) => view[filter]);
  const items = [];
  for (const item of hits) {
    const unmet = active.filter((filter) => !valuesOf(item, filter).includes(view[filter]));
    if (unmet.length > 1) continue;
    if (!unmet.length) items.push(item);
    for (const filter of unmet.length ? unmet : FILTERS) {
      for (const value of valuesOf(item, filter)) counts[filter].set(value, (counts[filter].get(value) ?? 0) + 1);
    }
  }
  for (const filter of FILTERS) {
    const select = $("filters").elements[filter];
    const option = ([value, name]) => new Option(`${name} (${number(counts[filter].get(value) ?? 0)})`, value);
    const choices = list.choices[filter];
    const offered = choices.filter(([value]) => choices.length <= MOST_CHOICES || counts[filter].has(value) || value === view[filter]);
    fill(select, select.options[0], offered.filter(([value], place) => place < MOST_CHOICES || value === view[filter]).map(option));
    select.value = view[filter] ?? "";
    select.hidden = choices.length < (AXES.includes(filter) ? 2 : 1);
  }
  Object.assign(list, { items, total: cases.length, limit: LIST_PAGE });
}

// The list is one stop for Tab, and the arrows move in it.
function drawList() {
  const { items, current } = list;
  const position = items.indexOf(current);
  const start = Math.max(0, position - list.limit + 5);
  const view = route();
  const severalAgents = !$("filters").elements.agent.hidden;
  const row = (item) =>
    el("a.row", {
      href: link({ ...view, case: item.id, base: null }),
      tabindex: item === items[Math.max(position, 0)] ? 0 : -1,
      ...(item === current && { "aria-current": "true" }),
    },
      badge(item.state),
      el("span.names", null,
        el("b", null, item.scenario),
        el("span", null, severalAgents && `${item.agent} · `, item.short),
        item.group.length > 0 && el(`span.why.${item.state}`, null, item.group.map((g) => index.groups[g]).join(", ")),
        item.note.length > 0 && el("span", null, item.note.map(noteView))),
      el("small", null, item.variation > 0 && `v${item.variation} `, item.attempt > 0 && `#${item.attempt}`));
  const more = (count, where) =>
    count > 0 && el("button.more", { click: () => { list.limit += 5 * LIST_PAGE; drawList(); } }, `Show more (${number(count)} ${where})`);
  $("count").textContent = `${number(items.length)} of ${counted(list.total, "case")}`;
  const end = start + list.limit;
  const scrolled = $("list").scrollTop;
  fill($("list"), more(start, "above"), items.slice(start, end).map(row), more(items.length - end, "below"));
  $("list").scrollTop = scrolled;
}

// Unlike `scrollIntoView`, this never moves the page.
function revealRow() {
  const row = $("list").querySelector("[aria-current]")?.getBoundingClientRect();
  const frame = $("list").getBoundingClientRect();
  if (row) $("list").scrollTop += Math.min(row.top - frame.top, 0) + Math.max(row.bottom - frame.bottom, 0);
}
