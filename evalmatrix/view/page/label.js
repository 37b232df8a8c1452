// Labelling a blind sample, one conversation at a time.

const { run } = document.querySelector("main").dataset;
const ANSWERS = { Yes: true, No: false, Unsure: null };

function showQuestion(question) {
  $("labelled").textContent = `${counted(question.labelled, "conversation")} labelled.`;
  if (!question.case) return fill($("question"), el("p.card", null, "There is nothing left to label."));
  const outcome = el("div");
  async function save(event) {
    event.preventDefault();
    event.submitter.disabled = true;
    const answers = [...new FormData(event.target).values()].map((word) => ANSWERS[word]);
    try {
      showQuestion(await post("answer", { run, case: question.case, answers }));
    } catch (error) {
      event.submitter.disabled = false;
      fill(outcome, problemView(error));
    }
  }
  const asked = (criterion, name) =>
    el("fieldset", null,
      el("legend", null, el("span.muted", null, criterion.holds ? "Is this true of the whole conversation? " : "Did this occur? "), el("b", null, criterion.description)),
      Object.keys(ANSWERS).map((value) => el("label", null, el("input", { type: "radio", name, value, required: "" }), ` ${value}`)));
  const background = (title, text) => text && el("p.reason.muted", null, el("b", null, `${title}: `), text);
  fill($("question"),
    el("section.card", null,
      background("The user knew", question.context),
      background("Ground truth", question.ground_truth),
      question.messages.map((message) => messageView(message, ""))),
    el("form.card", { submit: save }, question.criteria.map(asked), outcome, el("p.buttons", null, el("button.primary", null, "Save, and next"))));
  scrollTo(0, 0);
  $("question").querySelector("input").focus({ preventScroll: true });
}

get("question", { run }).then(showQuestion, (error) => fill($("question"), problemView(error)));
