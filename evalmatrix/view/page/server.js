// Talking to the server. Addresses are relative, so each has the key that this page's has.

async function answerOf(request) {
  const response = await request;
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const get = (name, values, signal) => answerOf(fetch(`api/${name}?${new URLSearchParams(values)}`, { signal }));
const post = (name, values) => answerOf(fetch(`api/${name}`, { method: "POST", body: JSON.stringify(values) }));
const problemView = (error) => el("p.problem.reason", { role: "alert" }, error.message);

async function newerPage() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error("the page could not be made");
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Calls `changed` whenever the run, or else the store, has. It rests for longer than it works, so that a large
// run in progress seldom finds its store in use.
async function watch(values, version, changed) {
  const notice = el("p.offline", { role: "status", hidden: "" }, "This page is out of date: `evalmatrix view` does not answer.");
  document.body.append(notice);
  for (let took = 0; ; ) {
    await new Promise((done) => setTimeout(done, Math.max(1000, 3 * took)));
    if (document.hidden) continue;
    const started = performance.now();
    try {
      const latest = await get("version", values);
      if (latest !== version) await changed();
      [version, notice.hidden] = [latest, true];
    } catch {
      notice.hidden = false;
    }
    took = performance.now() - started;
  }
}
