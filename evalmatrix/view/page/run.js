// The page of one run: report.html's own, with its cases fetched as they are needed.

// The conversation that is being read stays as it is, and where it is, unless its verdict has changed.
async function update({ redraw = false } = {}) {
  const page = await newerPage();
  const reading = $("overview").hidden && $("detail").querySelector(".conversation") && list.current;
  if (reading) history.replaceState(null, "", link({ ...route(), case: reading.id }));
  const [address, shown, scrolled, pageScrolled] = [location.hash, [...$("detail").childNodes], $("detail").scrollTop, scrollY];
  await refresh(page);
  if (!reading || location.hash !== address) return;
  if (!redraw && list.current?.state === reading.state) fill($("detail"), shown);
  $("detail").scrollTop = scrolled;
  scrollTo(0, pageScrolled);
}

function startRun(version) {
  const { run } = index;
  document.querySelector("nav").prepend(el("a", { id: "to-runs", href: "./" }, "All runs"));
  $("to-list").after(el("a", { href: `label?run=${run}` }, "Label"));
  allowOverrides(() => update({ redraw: true }));
  start({
    cases: () => get("cases", { run }),
    conversation: (id, run) => get("conversation", { run, case: id }),
    search: (query, signal) => get("search", { run, pattern: patternOf(query).source }, signal),
  });
  watch({ run }, version, update);
}
