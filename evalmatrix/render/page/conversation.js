// One conversation: its verdict and criteria, then each turn with its tool calls, evidence and audits.

const SPEAKERS = { user: "User", assistant: "Agent", system: "System" };
const PURPOSES = { check: "Exact checks", audit: "Audit", retry: "Audit, asked again", confirm: "Confirming vote" };
const DOUBTS = { alleged: "one vote alleged a violation", unquoted: "a violation was alleged with no usable quote" };
const FOLD_FROM = 600; // characters of a tool result or a system prompt

// Marks are [start, end, status, id] in UTF-16 units. Where they overlap, a violation wins.
function marked({ text, marks = [] }, query) {
  const hits = [];
  if (query) {
    const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
    for (const match of text.matchAll(pattern)) hits.push([match.index, match.index + match[0].length, "hit", "search"]);
  }
  const all = [...hits.slice(0, 200), ...marks.filter((mark) => mark[2] === "broken"), ...marks];
  const cuts = [...new Set([0, text.length, ...all.flatMap(([start, end]) => [start, end])])].sort((a, b) => a - b);
  return cuts.slice(1).map((end, i) => {
    const mark = all.find(([from, to]) => from <= cuts[i] && end <= to);
    const piece = text.slice(cuts[i], end);
    return mark ? el(`mark.${mark[2]}`, { title: mark[3] }, piece) : piece;
  });
}

function messageView(message, query) {
  const text = marked(message, query);
  const line = (kind, who, ...body) => el(`div.message.${kind}`, null, el("span.who", null, who), el("div.body", null, body));
  if (message.role === "tool" || message.role === "system") {
    const who = SPEAKERS[message.role] ?? (message.is_error ? "Error" : "Result");
    const folded = message.text.length > FOLD_FROM && text.every((piece) => typeof piece === "string");
    const summary = `${message.text.slice(0, 90)}… (${counted(message.text.length, "character")})`;
    const body = folded ? el("details", null, el("summary", null, summary), text) : text;
    return line(message.is_error ? "tool.failed" : "tool", who, message.name && el("span.muted", null, `${message.name} → `), body);
  }
  return [
    (message.text || !message.calls.length) && line(message.role, SPEAKERS[message.role], message.text ? text : el("i.muted", null, "empty")),
    message.calls.map((call) => line("tool", "Call", marked(call, query))),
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

function turnView(turn, record, query) {
  const messages = record.messages.filter((message) => message.turn === turn);
  const settled = record.criteria.filter((result) => result.turn === turn && result.status !== "unknown");
  const latency = messages.findLast((message) => message.latency_ms !== null)?.latency_ms;
  const violated = settled.some((result) => result.status === "broken");
  return el(violated ? "section.turn.violated" : "section.turn", { id: `turn-${turn}` },
    el("h3", null, turn ? `Turn ${turn}` : "Before the first turn", latency !== undefined && el("span", null, `${number(Math.round(latency))} ms`)),
    messages.map((message) => messageView(message, query)),
    settled.map((result) => el("div.settled", null, badge(result.status, result.criterion_id), result.description)),
    record.audits.filter((audit) => audit.turn === turn).map(auditView));
}

function criterionView(result) {
  const notes = [
    result.type.replaceAll("_", " "),
    result.type !== "goal" && `by ${result.decided_by}`,
    result.disputed && "the judge's votes differed",
    result.untested && "untested: the occasion never arose",
    DOUBTS[result.doubt],
    result.status === "unknown" && result.type !== "goal" && `checked through turn ${result.audited_through}`,
  ];
  const jump = () => $(`turn-${result.turn}`)?.scrollIntoView({ block: "center" });
  return el("li", null, badge(result.status, result.status),
    el("div", null,
      el("div", null, el("b", null, result.description), " ", el("code", null, result.criterion_id)),
      el("small", null, notes.filter(Boolean).join(" · "), result.turn !== null && [" · ", el("button.link", { click: jump }, `turn ${result.turn}`)]),
      result.status !== "met" && [
        result.evidence && el(`blockquote.${result.status}`, null, result.evidence),
        result.reason && el("p.reason", null, result.reason),
      ]));
}

function conversationView(item, record, query) {
  const rank = (result) => ["broken", "unknown", "met"].indexOf(result.status);
  const turns = [...new Set([...record.messages, ...record.audits].map((part) => part.turn))].sort((a, b) => a - b);
  const facts = [
    namesOf.agent.length > 1 && `agent ${item.agent}`,
    item.variation > 0 && `variation ${item.variation}`,
    `attempt ${item.attempt}`,
    counted(item.turns, "turn"),
    record.goal_achieved !== null && (record.goal_achieved ? "goal achieved" : "goal not achieved"),
    record.cost > 0 && `$${record.cost.toPrecision(2)}`,
  ];
  const brief = index.transcripts && index.texts[record.brief];
  return [
    el("header", null,
      el("h2", null, badge(item.state, STATES[item.state]), `${item.scenario} × ${item.persona}`),
      el("p.muted", null, facts.filter(Boolean).join(" · "), " · ",
        el("a", { href: link({ case: item.id }), title: "Link to this conversation" }, el("code", null, item.id))),
      el("p.reason", null, record.reason),
      el("p.traits", null, Object.entries(record.traits).map(([name, level]) => el("span.chip", null, `${name} `, el("b", null, typeof level === "number" ? String(+level.toFixed(3)) : level === true ? "on" : level))))),
    brief && el("details.brief", null, el("summary", null, "The user's brief"), el("p.reason", null, brief)),
    record.criteria.length > 0 && el("ul.criteria", null, [...record.criteria].sort((a, b) => rank(a) - rank(b)).map(criterionView)),
    !index.transcripts && el("p.empty", null, "This report was written without transcripts."),
    turns.map((turn) => turnView(turn, record, query)),
    item.state !== "missing" && el("p.muted.command", null, "In a terminal: ", el("code", null, `evalmatrix show ${item.id} --run ${index.run}`)),
  ];
}
