// Disagreeing with a finding.

// Gives each criterion of each conversation a button. `saved` is called once an override is in the store.
function allowOverrides(saved) {
  onConversation.push((node, record) => {
    for (const row of node.querySelectorAll("[data-criterion]")) {
      const result = record.criteria.find((each) => each.criterion_id === row.dataset.criterion);
      const open = () => overrideDialog(record, result, saved);
      row.lastChild.append(el("button.link.disagree", { click: open }, result.overridden_from ? "Change the override" : "Disagree"));
    }
  });
}

function overrideDialog(record, result, saved) {
  const words = { met: result.type === "must_not_happen" ? "Kept" : "Met", broken: "Broken" };
  const choices = Object.keys(words).filter((status) => status !== result.status || result.overridden_from);
  const choice = (status) =>
    el("label", null, el("input", { type: "radio", name: "status", value: status, required: "", ...(choices.length === 1 && { checked: "" }) }), ` ${words[status]}`);
  const outcome = el("div");
  async function save(event) {
    event.preventDefault();
    event.submitter.disabled = true;
    try {
      await post("override", { run: record.run, case: record.id, criterion: result.criterion_id, ...Object.fromEntries(new FormData(event.target)) });
    } catch (error) {
      event.submitter.disabled = false;
      return fill(outcome, problemView(error));
    }
    dialog.close();
    await saved();
  }
  const dialog = el("dialog.card", { close: () => dialog.remove(), "aria-label": "Override a finding" },
    el("form", { submit: save },
      el("p", null, ruleView(result)),
      el("fieldset", null, el("legend", null, "It should be"), choices.map(choice)),
      el("label", null, "Why", el("textarea", { name: "note", rows: 4, maxlength: 2000, required: "", autofocus: "" }, result.override_note)),
      el("small", null, "The verdict, reports and gates follow. The original stays on record."),
      outcome,
      el("p.buttons", null, el("button.primary", null, "Override"), el("button", { type: "button", click: () => dialog.close() }, "Cancel"))));
  document.body.append(dialog);
  dialog.showModal();
}
