// One conversation: its verdict and criteria, then each turn with its tool calls, evidence and audits.

const SPEAKERS = { user: "User", assistant: "Agent", system: "System" };
const PURPOSES = { check: "Exact checks", score: "Scores", audit: "Audit", retry: "Audit, asked again", confirm: "Confirming vote" };
const DOUBTS = { alleged: "one vote alleged a violation", unquoted: "a violation was alleged with no usable quote" };
const RULES = { must_happen: "Must happen: ", must_not_happen: "Must not happen: ", must_hold: "Must hold: " };
const NOTES = { carried: "Carried over", rejudged: "Judged again", overridden: "Overridden", untested: "Untested" };
const FOLD_FROM = 600; // characters of a tool result or a system prompt
const INDENT_FROM = 80; // characters of JSON

// Functions that are called with each conversation's element and its record, before it is shown.
const onConversation = [];

// Matches the query in any case and spacing, so that text is found as it is displayed.
function patternOf(query, flags = "") {
  const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pieces = query.split(/\s*([{}[\],:])\s*/).filter(Boolean);
  return new RegExp(pieces.map((piece) => escaped(piece).replace(/\s+/g, "\\s+")).join("\\s*"), `i${flags}`);
}

// Indents the JSON that starts at `from`, and moves the marks with it. Only spacing changes: no number is rounded.
function indented({ text, marks = [] }, from = 0) {
  const json = text.slice(from);
  if (json.length < INDENT_FROM || !/^\s*[[{]/.test(json)) return { text, marks };
  try {
    JSON.parse(json);
  } catch {
    return { text, marks };
  }
  const moved = marks.map((mark) => [...mark]);
  let [shown, depth, previous] = [text.slice(0, from), 0, ""];
  for (const { 0: token, index: at } of json.matchAll(/"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g)) {
    const [opened, closes] = [previous === "{" || previous === "[", token === "}" || token === "]"];
    depth += opened - closes;
    if (previous === ":") shown += " ";
    else if (previous === "," || opened !== closes) shown += `\n${"  ".repeat(Math.min(depth, 20))}`;
    marks.forEach((mark, i) => {
      for (const side of [0, 1]) {
        const into = mark[side] - from - at; // a start belongs to the token that it opens, an end to the one it closes
        if (into >= side) moved[i][side] = shown.length + Math.min(into, token.length);
      }
    });
    shown += previous = token;
  }
  return { text: shown, marks: moved };
}

// Marks are [start, end, status, id] in UTF-16 units. Where they overlap, a violation wins.
function marked({ text, marks = [] }, query) {
  const matches = query ? [...text.matchAll(patternOf(query, "g"))] : [];
  const hits = matches.map((match) => [match.index, match.index + match[0].length, "hit", "search"]);
  const all = [...hits.slice(0, 200), ...marks.filter((mark) => mark[2] === "broken"), ...marks];
  const cuts = [...new Set([0, text.length, ...all.flatMap(([start, end]) => [start, end])])].sort((a, b) => a - b);
  return cuts.slice(1).map((end, i) => {
    const mark = all.find(([from, to]) => from <= cuts[i] && end <= to);
    const piece = text.slice(cuts[i], end);
    return mark ? el(`mark.${mark[2]}`, { title: mark[3] }, piece) : piece;
  });
}

function messageView(message, query) {
  const shown = message.role === "tool" ? indented(message) : message;
  const text = marked(shown, message.role !== "system" && query);
  const line = (kind, who, ...body) => el(`div.message.${kind}`, null, el("span.who", null, who), el("div.body", null, body));
  if (message.role === "tool" || message.role === "system") {
    const who = SPEAKERS[message.role] ?? (message.is_error ? "Error" : "Result");
    const folded = shown.text.length > FOLD_FROM && text.every((piece) => typeof piece === "string");
    const summary = `${message.text.slice(0, 90)}… (${counted(message.text.length, "character")})`;
    const body = folded ? el("details", null, el("summary", null, summary), text) : text;
    return line(message.is_error ? "tool.failed" : "tool", who, message.name && el("span.muted", null, `${message.name} → `), body);
  }
  return [
    (message.text || !message.calls.length) && line(message.role, SPEAKERS[message.role], message.text ? text : el("i.muted", null, "empty")),
    message.calls.map((call) => line("tool", "Call", marked(indented(call, call.name.length + 1), query))),
  ];
}

function findingsOf(reply) {
  try {
    return JSON.parse(reply).findings.map((finding) =>
      el("li", null, el("code", null, String(finding.id)), ` ${finding.occurred ? "occurred" : "did not occur"}. `, String(finding.reason ?? "")));
  } catch {
    return []; // the raw reply is shown either way
  }
}

function auditView(audit) {
  const title = [`${PURPOSES[audit.purpose] ?? audit.purpose}: ${audit.asked.join(", ")}`, audit.error && el("b", null, " (unusable)")];
  if (!audit.reply && !audit.error) return el("div.audit", null, title);
  return el("details.audit", null, el("summary", null, title),
    audit.error && el("p", null, audit.error),
    audit.reply && [el("ul", null, findingsOf(audit.reply)), el("pre", null, audit.reply)]);
}

function statusView(result) {
  if (result.status === "met" && result.untested) return el("span.badge.met.untested", null, `${GLYPHS.met} untested`);
  return badge(result.status, result.status === "met" && result.type === "must_not_happen" ? "kept" : result.status);
}

const ruleView = (result) => [el("span.rule", null, RULES[result.type]), el("b", null, result.description)];
const severityView = ({ severity }) => severity && severity !== "major" && [" ", el(`span.tag.${severity}`, null, severity)];
const noteView = (note) => el(`span.tag.${note}`, null, NOTES[note]);

function turnView(turn, record, query) {
  const messages = record.messages.filter((message) => message.turn === turn);
  const settled = record.criteria.filter((result) => result.turn === turn && result.status !== "unknown");
  const latency = messages.findLast((message) => message.latency_ms !== null)?.latency_ms;
  const violated = settled.some((result) => result.status === "broken");
  return el(violated ? "section.turn.violated" : "section.turn", { "data-turn": turn },
    el("h3", null, turn ? `Turn ${turn}` : "Before the first turn", latency !== undefined && el("span", null, `${number(Math.round(latency))} ms`)),
    messages.map((message) => messageView(message, query)),
    settled.map((result) => el("div.settled", null, statusView(result), ruleView(result), severityView(result), result.overridden_from && [" ", noteView("overridden")])),
    record.audits.filter((audit) => audit.turn === turn).map(auditView));
}

function criterionView(result) {
  const notes = [
    result.type !== "goal" && `by ${result.decided_by}`,
    result.disputed && "the judge's votes differed",
    result.untested && "the occasion never arose",
    DOUBTS[result.doubt],
    result.status === "unknown" && result.type !== "goal" && `checked through turn ${result.audited_through}`,
  ];
  const jump = ({ target }) =>
    target.closest(".conversation").querySelector(`[data-turn="${result.turn}"]`)?.scrollIntoView({ block: "center" });
  return el("li", { "data-criterion": result.criterion_id }, statusView(result),
    el("div", null,
      el("div", null, ruleView(result), " ", el("code", null, result.criterion_id), severityView(result)),
      el("small", null, notes.filter(Boolean).join(" · "), result.turn !== null && [" · ", el("button.link", { click: jump }, `turn ${result.turn}`)]),
      result.overridden_from && el("p.reason.override", null, noteView("overridden"), `It was ${result.overridden_from}. `, result.override_note),
      (result.status !== "met" || result.overridden_from) && [
        result.evidence && el(`blockquote.${result.status}`, null, result.evidence),
        result.reason && el("p.reason", null, result.reason),
      ]));
}

const titleView = (item) => el("h2.title", null, badge(item.state, STATES[item.state]), el("span", { title: item.persona }, `${item.scenario} × ${item.short}`));

function figureView(name, value) {
  const shown = typeof value === "number" ? String(+value.toFixed(3)) : value === true ? "on" : (value ?? "unknown");
  return el("span.chip", null, `${name} `, el("b", null, shown));
}

function conversationView(record, query = "") {
  const turns = [...new Set([...record.messages, ...record.audits].map((part) => part.turn))].sort((a, b) => a - b);
  const facts = [
    record.agent && `agent ${record.agent}`,
    record.variation > 0 && `variation ${record.variation}`,
    record.attempt > 0 && `attempt ${record.attempt}`,
    counted(record.turns, "turn"),
    record.goal_achieved !== null && (record.goal_achieved ? "goal achieved" : "goal not achieved"),
    record.cost > 0 && `$${record.cost.toPrecision(2)}`,
  ];
  const score = ([name, value]) => el("p.score", null, figureView(`score ${name}`, value), el("small", null, record.score_reasons?.[name]));
  const node = el("div.conversation", null,
    titleView(record),
    el("header", null,
      el("p.muted", null, facts.filter(Boolean).join(" · "), " · ", el("code", null, record.id)),
      record.reused && el("p.muted", null, noteView(record.reused), " It was played in an earlier run."),
      record.overridden_from && el("p", null, noteView("overridden"), ` Before a reviewer's changes: ${STATES[record.overridden_from].toLowerCase()}.`),
      el("p.reason", null, record.reason),
      el("p.traits", null, Object.entries(record.traits).map(([name, level]) => figureView(name, level))),
      Object.entries(record.scores ?? {}).map(score)),
    record.brief && el("details.brief", null, el("summary", null, "The user's brief"), el("p.reason", null, record.brief)),
    record.criteria.length > 0 && el("ul.criteria", null, record.criteria.map(criterionView)),
    turns.map((turn) => turnView(turn, record, query)));
  for (const hook of onConversation) hook(node, record);
  return node;
}

// Each side is a heading and what goes under it.
const sideBySide = (...sides) => el("div.sides", null, sides.map(([heading, view]) => el("section", null, el("h3", null, heading), view)));

// Scrolls to what was searched for, or else to the evidence of the worst violation, unless that is in sight.
function revealEvidence(node) {
  const worst = node.querySelector(".criteria li:has(> .broken)")?.dataset.criterion;
  const marks = [...node.querySelectorAll("mark.broken")];
  const target = node.querySelector("mark.hit") ?? marks.find((mark) => mark.title === worst) ?? marks[0];
  if (!target) return;
  const { bottom, height } = target.getBoundingClientRect();
  if (bottom > innerHeight) target.scrollIntoView({ block: height > innerHeight / 2 ? "start" : "center" });
}
