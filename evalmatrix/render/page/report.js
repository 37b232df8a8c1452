// The address, the keys, and what they show.

// Where cases come from. `start` is given an object with three async methods:
//   cases()                what `cases_data` returns
//   conversation(id, run)  what `conversation_data` returns, or null
//   search(query, signal)  the ids of this run's cases whose text has the query
let source;
let index = JSON.parse($("index").textContent); // what `run_data` returns

// The address holds the whole view, so that any view can be linked to and Back works.

const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const link = (view) => `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
const change = (changes) => location.replace(link({ ...route(), view: "list", base: null, ...changes }));
// A quote may be pasted with its quotation marks, or with the ellipsis at which it was cut.
const queryOf = (view) => (view.q ?? "").trim().replace(/^["“]([^"]+)["”]$/, "$1").replace(/(…|\.{3})$/, "").trim();

const overview = { scroll: 0, focus: null }; // as it was left
let shownAddress; // of the conversation on screen
let latest; // the newest call of `show`, which overtakes those still waiting

async function show() {
  const call = (latest = {});
  const view = route();
  const browsing = Object.values(view).some(Boolean);
  const wasBrowsing = $("overview").hidden;
  if (browsing && !wasBrowsing) Object.assign(overview, { scroll: scrollY, focus: document.activeElement });
  $("overview").hidden = browsing;
  $("browser").hidden = !browsing;
  $("to-overview").ariaCurrent = browsing ? null : "page";
  $("to-list").ariaCurrent = browsing ? "page" : null;
  if (browsing !== wasBrowsing) {
    (browsing ? $("detail") : overview.focus)?.focus({ preventScroll: true });
    scrollTo(0, browsing ? 0 : overview.scroll);
  }
  if (!browsing) return (shownAddress = null);
  try {
    await browse(view, () => call !== latest);
  } catch (error) {
    if (call !== latest) return;
    Object.assign(list, { loading: null, search: null, key: null });
    fill($("detail"), el("p.empty", { role: "alert" }, `This could not be loaded: ${error.message}`));
  }
}

async function browse(view, overtaken) {
  const query = queryOf(view);
  if (document.activeElement !== $("search")) $("search").value = view.q ?? "";
  const key = link({ ...view, case: null, base: null, view: null });
  if (key !== list.key) $("count").textContent = query ? "Searching…" : "Loading…";
  const [cases, hits] = await Promise.all([allCases(), query && hitsFor(query)]);
  if (overtaken()) return;
  if (key !== list.key) applyFilters(view, cases, hits || cases);
  list.key = key;
  const item = (list.current = view.case ? cases.find(({ id }) => id === view.case) : list.items[0]);
  const place = `${location.hash} ${item?.id}`;
  const inList = $("list").contains(document.activeElement);
  drawList();
  if (shownAddress !== place) revealRow();
  if (inList) $("list").querySelector("[aria-current]")?.focus({ preventScroll: true });

  const [record, base] = await Promise.all([
    item && item.state !== "missing" ? source.conversation(item.id, index.run) : null,
    view.base && source.conversation(view.base, index.baseline),
  ]);
  if (overtaken()) return;
  const own = record ? transcriptView(record, query) : absentView(item, view);
  const earlier = () => (base ? transcriptView(base, query) : [leftOutView(), commandView(view.base, index.baseline)]);
  const isRedraw = shownAddress === place; // which keeps the reader's place
  const scrolled = $("detail").scrollTop;
  shownAddress = place;
  fill($("detail"), view.base ? sideBySide(["Baseline", earlier()], ["This run", own]) : own);
  $("detail").scrollTop = isRedraw ? scrolled : 0;
  // On a narrow screen the whole page scrolls, which must not take the filters from under the fingers.
  const filtering = $("filters").contains(document.activeElement) && getComputedStyle($("detail")).overflowY === "visible";
  if (!filtering && !isRedraw) revealEvidence($("detail"));
}

const transcriptView = (record, query) => [
  conversationView(record, query),
  !index.transcripts && el("p.empty", null, "This report was written without transcripts."),
  commandView(record.id, record.run),
];

const leftOutView = () => el("p.empty", null, "This conversation was left out to keep the file small.");

const commandView = (id, run) =>
  el("p.muted.command", null, "In a terminal: ", el("code", null, `evalmatrix show ${id} --run ${run} --store ${index.stores[run]}`));

function absentView(item, view) {
  if (!item) return el("p.empty", null, view.case ? "This report has no such conversation." : "No conversation matches these filters.");
  return [
    titleView(item),
    el("p.muted", null, item.group.map((group) => index.groups[group]).join(", ")),
    item.state !== "missing" && [leftOutView(), commandView(item.id, index.run)],
  ];
}

function step(by) {
  const next = list.items[list.items.indexOf(list.current) + by];
  if (next) change({ case: (list.current = next).id });
}

async function copyLink() {
  const view = route();
  const address = new URL(link($("overview").hidden ? { ...view, case: list.current?.id } : view), location.href);
  try {
    await navigator.clipboard.writeText(address.href);
    $("copy").textContent = "Copied";
    setTimeout(() => ($("copy").textContent = "Copy link"), 1500);
  } catch {
    prompt("Copy this link", address.href); // the browser keeps the page from the clipboard
  }
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("dialog")) return;
  if (event.target.matches("input, select, textarea")) {
    const done = event.key === "Escape" || (event.key === "Enter" && event.target === $("search"));
    if (done) {
      event.preventDefault();
      $("detail").focus({ preventScroll: true });
    }
    return;
  }
  const [next, previous] = [() => step(1), () => step(-1)];
  const actions = {
    "/": () => { location.hash = link({ ...route(), view: "list" }); show(); $("search").focus(); },
    c: () => $("to-list").click(),
    t: () => $("theme").click(),
    ...($("overview").hidden && { j: next, k: previous, Escape: () => $("to-overview").click() }),
    ...($("list").contains(event.target) && { ArrowDown: next, ArrowUp: previous }),
  };
  if (Object.hasOwn(actions, event.key)) {
    event.preventDefault();
    actions[event.key]();
  }
}

// Takes the overview from a newer copy of this page, given as a Document, and asks the source again.
function refresh(page) {
  index = JSON.parse(page.getElementById("index").textContent);
  document.title = page.title;
  $("overview").replaceChildren(...page.getElementById("overview").childNodes);
  Object.assign(list, { loading: null, search: null, key: null });
  return Promise.all([drawMatrix(), show()]);
}

function start(given) {
  source = given;
  let typing;
  $("filters").addEventListener("input", ({ target }) => {
    const apply = () => change({ [target.name]: target.value, case: null });
    if (target.name !== "q") return apply();
    clearTimeout(typing);
    typing = setTimeout(apply, 150);
  });
  $("filters").addEventListener("submit", (event) => event.preventDefault());
  $("list").addEventListener("click", ({ target }) => target.closest(".row") && $("detail").focus({ preventScroll: true }));
  $("copy").addEventListener("click", copyLink);
  startTheme($("theme"));
  addEventListener("hashchange", show);
  addEventListener("keydown", onKey);
  Promise.all([drawMatrix(), show()]).then(() => (document.body.dataset.ready = "true"));
}
