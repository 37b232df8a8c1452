// The page of one run: report.html's own, with its cases fetched as they are needed.

const recordOf = new WeakMap(); // of each conversation's element, as JSON
onConversation.push((node, record) => recordOf.set(node, JSON.stringify(record)));

// The conversation that is being read stays open, and unless it has changed, so does whatever was unfolded in it.
async function update() {
  const page = await newerPage();
  const shown = () => $("detail").querySelector(".conversation");
  const [before, scrolled] = [$("overview").hidden && shown(), $("detail").scrollTop];
  if (before && list.current) history.replaceState(null, "", link({ ...route(), case: list.current.id }));
  const address = location.hash;
  await refresh(page);
  if (!before || location.hash !== address || recordOf.get(before) !== recordOf.get(shown())) return;
  shown().replaceWith(before);
  $("detail").scrollTop = scrolled;
}

function startRun(version) {
  const { run } = index;
  document.querySelector("nav").prepend(el("a", { id: "to-runs", href: "./" }, "All runs"));
  $("to-list").after(el("a", { href: `label?run=${run}` }, "Label"));
  allowOverrides(update);
  start({
    cases: () => get("cases", { run }),
    conversation: (id, run) => get("conversation", { run, case: id }),
    search: (query, signal) => get("search", { run, pattern: patternOf(query).source }, signal),
  });
  watch({ run }, version, update);
}
