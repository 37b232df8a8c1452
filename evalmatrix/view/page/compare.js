// The two conversations of the pair that the address names, or else of the first.

const sides = [...document.querySelectorAll(".side")];
const rows = [...document.querySelectorAll("[data-cases]")];
let current;

async function showPair() {
  const row = (current = rows.find((each) => each.hash === location.hash) ?? rows[0]);
  if (!row) return;
  for (const each of rows) each.ariaCurrent = each === row ? "true" : null;
  const view = async (id, side) => [
    sides[side].firstElementChild.textContent,
    id ? conversationView(await get("conversation", { run: sides[side].dataset.run, case: id })) : el("p.empty", null, "This case has no result."),
  ];
  const shown = await Promise.all(row.dataset.cases.split(" ").map(view)).then((both) => sideBySide(...both), problemView);
  if (row !== current) return;
  fill($("detail"), shown);
  $("detail").scrollTop = 0;
}

allowOverrides(() => {
  history.replaceState(null, "", current.hash);
  location.reload();
});
addEventListener("hashchange", showPair);
showPair();
