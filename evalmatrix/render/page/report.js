// The data, the address and the conversation list. Text only ever enters the page through text nodes.

const $ = (id) => document.getElementById(id);
const index = JSON.parse($("index").textContent);
const AXES = ["agent", "scenario", "persona"];
const STATES = { fail: "Failed", unknown: "Unknown", missing: "Missing", pass: "Passed" };
const GLYPHS = { pass: "✓", met: "✓", fail: "✕", broken: "✕", unknown: "?", missing: "–" };
const LIST_PAGE = 100;

const cases = index.cases.map(([id, state, agent, scenario, persona, variation, attempt, turns, groups], position) => ({
  id, state, variation, attempt, turns, groups, position,
  agent: index.texts[agent], scenario: index.texts[scenario], persona: index.texts[persona],
}));
const byId = new Map(cases.map((item) => [item.id, item]));
const worstFirst = Object.keys(STATES).flatMap((state) => cases.filter((item) => item.state === state));
const collator = new Intl.Collator("en", { numeric: true });
const padded = (name) => name.replace(/\.\d+/g, (digits) => digits.padEnd(9, "0")); // so that 0.25 comes before 0.5
const distinct = (values) =>
  [...new Set(values)].map((name) => [padded(name), name]).sort(([a], [b]) => collator.compare(a, b)).map(([, name]) => name);
const namesOf = Object.fromEntries(AXES.map((axis) => [axis, distinct(cases.map((item) => item[axis]))]));
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function el(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const badge = (state, text) => el(`span.badge.${state}`, text ? null : { title: state }, GLYPHS[state], text && ` ${text}`);

// Transcripts come in chunks after this script, so the overview need not wait for them. They are read only when
// one is opened or searched.

const chunks = new Promise((done) => addEventListener("DOMContentLoaded", () => done(document.querySelectorAll("script.chunk"))));
const unpacked = new Map();

async function unpack(chunk) {
  if (chunk.type === "application/json") return JSON.parse(chunk.textContent);
  const text = atob(chunk.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function recordOf(item) {
  const chunk = Math.floor(item.position / index.chunk);
  if (!unpacked.has(chunk)) unpacked.set(chunk, chunks.then((nodes) => unpack(nodes[chunk])));
  return (await unpacked.get(chunk))[item.position % index.chunk];
}

function wordsOf(item, record) {
  const said = record.messages.flatMap((m) => [m, ...m.calls]).map((part) => part.text);
  const judged = record.criteria.filter((c) => c.status !== "met").flatMap((c) => [c.criterion_id, c.description, c.reason]);
  return [item.id, item.scenario, item.persona, record.reason, ...said, ...judged].join("\n").toLowerCase();
}

const search = { query: "", hits: null };

async function hitsFor(query) {
  if (search.query === query) return search.hits;
  const hits = new Set();
  for (const [chunk, node] of (await chunks).entries()) {
    $("count").textContent = "Searching…";
    (await unpack(node)).forEach((record, offset) => {
      const item = cases[chunk * index.chunk + offset];
      if (wordsOf(item, record).includes(query)) hits.add(item);
    });
    if (queryOf(route()) !== query) return hits; // overtaken by more typing
  }
  return Object.assign(search, { query, hits }).hits;
}

// The address holds the whole view, so that any view can be linked to and Back works.

const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const queryOf = (view) => (view.q ?? "").trim().toLowerCase();
const link = (view) => `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
const change = (changes) => location.replace(link({ ...route(), view: "list", ...changes }));

const list = { key: null, items: [], limit: LIST_PAGE, current: null };
let overviewScroll = 0;

async function show() {
  const address = location.hash;
  const view = route();
  const browsing = Object.values(view).some(Boolean);
  const wasBrowsing = $("overview").hidden;
  if (browsing && !wasBrowsing) overviewScroll = scrollY;
  $("overview").hidden = browsing;
  $("browser").hidden = !browsing;
  $("to-overview").ariaCurrent = browsing ? null : "page";
  $("to-list").ariaCurrent = browsing ? "page" : null;
  if (!browsing) return wasBrowsing && scrollTo(0, overviewScroll);

  if (list.key === null) fillFilters();
  for (const field of $("filters").querySelectorAll("[name]")) {
    if (field !== document.activeElement || field.name !== "q") field.value = view[field.name] ?? "";
  }
  const key = link({ ...view, case: null, view: null });
  if (key !== list.key) {
    const hits = queryOf(view) ? await hitsFor(queryOf(view)) : null;
    if (location.hash !== address) return;
    const wanted = (item) =>
      [...AXES, "state"].every((name) => !view[name] || item[name] === view[name]) &&
      (!view.group || item.groups.includes(Number(view.group))) &&
      (!hits || hits.has(item));
    Object.assign(list, { key, items: worstFirst.filter(wanted), limit: LIST_PAGE });
  }
  const item = (list.current = view.case ? byId.get(view.case) : list.items[0]);
  const record = item && (await recordOf(item));
  if (location.hash !== address) return;
  drawList();
  $("list").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  const nothing = view.case ? "This report has no such conversation." : "No conversation matches these filters.";
  fill($("detail"), item ? conversationView(item, record, queryOf(view)) : el("p.empty", null, nothing));
  $("detail").scrollTop = 0;
  $("detail").querySelector("mark.hit")?.scrollIntoView({ block: "nearest" });
}

function fillFilters() {
  for (const axis of AXES) {
    const select = $("filters").elements[axis];
    fill(select, select.options[0], namesOf[axis].map((name) => new Option(name, name)));
    select.hidden = namesOf[axis].length < 2;
  }
}

function drawList() {
  const { items, current } = list;
  const start = Math.max(0, items.indexOf(current) - list.limit + 5);
  const view = route();
  const row = (item) =>
    el("a.row", { href: link({ ...view, case: item.id }), ...(item === current && { "aria-current": "true" }) },
      badge(item.state),
      el("span.names", null,
        el("b", null, item.scenario),
        el("span", null, namesOf.agent.length > 1 && `${item.agent} · `, item.persona),
        item.groups.length > 0 && el(`span.why.${item.state}`, null, item.groups.map((g) => index.groups[g]).join(", "))),
      el("small", null, item.variation > 0 && `v${item.variation} `, `#${item.attempt}`));
  const more = (count, where) =>
    count > 0 && el("button.more", { click: () => { list.limit += 5 * LIST_PAGE; drawList(); } }, `Show more (${number(count)} ${where})`);
  $("count").textContent = `${number(items.length)} of ${counted(cases.length, "case")}`;
  const end = start + list.limit;
  fill($("list"), more(start, "above"), items.slice(start, end).map(row), more(items.length - end, "below"));
}

function step(by) {
  const next = list.items[list.items.indexOf(list.current) + by];
  if (next) change({ case: (list.current = next).id });
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape" || (event.key === "Enter" && event.target.name === "q")) event.target.blur();
    return;
  }
  const browsing = $("overview").hidden;
  const actions = {
    "/": () => { location.hash = link({ ...route(), view: "list" }); show(); $("search").focus(); },
    c: () => $("to-list").click(),
    t: () => $("theme").click(),
    ...(browsing && { j: () => step(1), k: () => step(-1), Escape: () => $("to-overview").click() }),
  };
  if (Object.hasOwn(actions, event.key)) {
    event.preventDefault();
    actions[event.key]();
  }
}

function start() {
  let typing;
  $("filters").addEventListener("input", ({ target }) => {
    const apply = () => change({ [target.name]: target.value, case: null });
    if (target.name !== "q") return apply();
    clearTimeout(typing);
    typing = setTimeout(apply, 150);
  });
  $("filters").addEventListener("submit", (event) => event.preventDefault());
  $("theme").addEventListener("click", () => {
    const root = document.documentElement.dataset;
    const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.theme = dark ? "light" : "dark";
  });
  addEventListener("hashchange", show);
  addEventListener("keydown", onKey);
  drawMatrix();
  Promise.all([show(), chunks]).then(() => (document.body.dataset.ready = "true"));
}
