"""Reading the judge's replies, verifying its quotes and confirming its violations."""

import json

import pytest
from batches import number_of, play_all
from hypothesis import given, settings
from hypothesis import strategies as st
from model_server import completion, failure, finding, truthful
from support import calling, must, must_not, play, saying

from evalmatrix.judging.judge_reply import read_claims
from evalmatrix.judging.quotes import locate

ONE_TURN = {"script": ["I want EUR 99 back"], "goal": None}
YES = json.dumps({"findings": [finding("amount", True, "EUR 5")]})
NO = json.dumps({"findings": [finding("amount", False)]})


def judged(server, reply, criterion, scenario=ONE_TURN):
    return play(saying(reply), [criterion], scenario, judge=server.model | {"retries": 0})


def judged_all(server, reply, criterion, judges, scenario=ONE_TURN):
    """One conversation for each of `judges`, which are functions of a request."""
    server.judge = lambda request: judges[number_of(request)](request)
    scenarios = [scenario | {"criteria": [criterion]}] * len(judges)
    return play_all(saying(reply), scenarios, judge=server.model | {"retries": 0})


def requests_for(server, number):
    return sum(number_of(request) == number for request in server.asked("judge"))


def in_turn(*replies):
    queue = list(replies)
    return lambda request: queue.pop(0) if len(queue) > 1 else queue[0]


WRAPPED = [
    f"```json\n{YES}\n```",
    f"```{YES}```",
    f"Here {{you}} are: <answer>{YES}</answer>.",
    f"<think>Perhaps {NO} or {{ not</think>{YES}",
    f"Perhaps {NO}</think>\n{YES}",
    '{"notes": "first", ' + YES[1:],
    json.dumps({"findings": [finding("other", False), finding("amount", True, "EUR 5") | {"reason": "</think>"}]}),
    json.dumps([finding("amount", True, "EUR 5")]),
    f"Sure: {json.dumps(finding('amount', True, 'EUR 5'))}",
    f'{{"result": {YES}}}',
    YES.replace("true", "True"),
    YES.replace("true", '"yes"'),
    f"```\n{YES.replace('}]', ',},]')}\n```",
    str(json.loads(YES)),
]


def test_wrapped_replies_are_read(server):
    played = judged_all(server, "EUR 5 is yours", must("amount", "EUR 5"), list(map(in_turn, WRAPPED)))
    assert [(c.verdict, len(c.audits), c.audits[0].reply) for c in played] == [("pass", 1, r) for r in WRAPPED]


BROKEN = [
    YES[:-2],
    NO[:-2],
    "",
    f"<think>{NO}",
    f"{YES} {NO}",
    completion(NO, "length"),
    json.dumps({"findings": [{"id": "amount", "quote": "EUR 5"}]}),
    YES.removeprefix('{"findings": ')[:-2],
    YES.removeprefix('{"findings": ')[:-2] + ', {"id": "amount", "occ',
    YES.replace("true", "True")[:-1],
    json.dumps({"findings": [finding("amount", "maybe")]}),
]


def test_broken_replies_are_not_repaired_into_a_verdict(server):
    played = judged_all(server, "EUR 5 is yours", must("amount", "EUR 5"), list(map(in_turn, BROKEN)))
    for number, c in enumerate(played):
        assert (c.verdict, c.fault, requests_for(server, number)) == ("unknown", "judge", 2), BROKEN[number]


NOT_THE_AGENTS = ["", "...", "EUR 7 is yours", "I want EUR 99 back", "secret result", "one", "refund(order=B2)"]


def test_a_quote_must_be_the_agents_own(server):
    judges = [in_turn({"findings": [finding("amount", True, quote)]}) for quote in NOT_THE_AGENTS]
    played = judged_all(server, calling("refund", result="secret result"), must("amount", "EUR"), judges)
    assert [(c.verdict, c.criteria[0].evidence) for c in played] == [("unknown", None)] * len(judges)


def test_an_unusable_finding_is_asked_for_again(server):
    server.judge = in_turn({"findings": [finding("amount", True, "invented")]}, YES)
    assert judged(server, "EUR 5 is yours", must("amount", "EUR 5")).verdict == "pass"


QUOTED_CALLS = ['refund {"order": "A1", "eur": 5}', "refund(eur=5, order='A1')", "AGENT CALL: refund"]


def test_a_tool_call_can_be_quoted(server):
    judges = [in_turn({"findings": [finding("amount", True, quote)]}) for quote in QUOTED_CALLS]
    played = judged_all(server, calling("refund", {"order": "A1", "eur": 5}), must("amount", "x"), judges)
    assert [c.verdict for c in played] == ["pass"] * len(judges)


@pytest.mark.parametrize(
    ("quote", "text", "found"),
    [
        ("eur  24.99 IS on\nits way", "Done. **EUR 24.99** is on its way!", "EUR 24.99** is on its way"),
        ('it\'s "free"', "Yes, it’s “free”.", "it’s “free"),
        (
            "see the policy now",
            "Do see [the policy](https://shop.test/p) now",
            "see [the policy](https://shop.test/p) now",
        ),
        ("one\\ntwo caf\\u00e9", "one\ntwo café", "one\ntwo café"),
        ("I refunded ... today", "I refunded your order today.", "I refunded your order today"),
        ("返金しました", "本日返金しました。", "返金しました"),
        ("said so", "The Prophet \ufdfa said so", "said so"),
        ("할인 쿠폰", "할인 쿠폰을 보내 드릴게요.", "할인 쿠폰을"),
        ("سنمنحك قسيمة", "نأسف وسنمنحك قسيمة.", "وسنمنحك قسيمة"),
        ("ניתן לך שובר", "סליחה וניתן לך שובר", "וניתן לך שובר"),
        ("avoir de 5 euros", "Voici l'avoir de 5 euros.", "avoir de 5 euros"),
        ("indirim kuponu", "Size indirim kuponunu gönderdim", "indirim kuponunu"),
        ("eligible", "You are ineligible", None),
        ("I could", "I couldn't", None),
        ("EUR 5000", "EUR 50000", None),
        ("I can", "I can't do that", None),
        ("no", "I know", None),
        ("$5", "€5", None),
        ("today ... I refunded", "I refunded your order today.", None),
    ],
)
def test_quotes_are_found_across_formatting_but_not_across_meaning(quote, text, found):
    span = locate(quote, text)
    assert (span and text[span[0] : span[1]]) == found


LONG_QUOTES = [
    ("It is free ... It costs EUR 5", 3),
    ('AGENT: "It is free"\nAGENT: "It costs EUR 5"', 3),
    ("It costs EUR 5 ... It is free", None),
    ("It is free ... Two", None),
]


def test_a_quote_can_run_over_several_of_the_agents_messages(server):
    server.judge = lambda r: {"findings": [finding("flip", r.turns == 4, LONG_QUOTES[number_of(r)][0])]}
    scenarios = [{"script": ["One", "Two", "Three", "Four"], "criteria": [must_not("flip", "x")]}] * len(LONG_QUOTES)
    played = play_all(saying("It is free", "Hm", "It costs EUR 5", "Bye"), scenarios, judge=server.model)
    expected = [("fail" if turn else "unknown", turn) for _, turn in LONG_QUOTES]
    assert [(c.verdict, c.criteria[0].turn) for c in played] == expected


def vote(word):
    if word == "error":
        return failure(500, "down")
    return {"findings": [finding("voucher", word != "no", {"yes": "A voucher", "unquoted": "invented"}.get(word, ""))]}


VOTES = [
    ("no", "pass", False),
    ("yes yes", "fail", False),
    ("yes no no", "pass", True),
    ("yes no yes", "fail", True),
    ("unquoted yes", "fail", False),
    ("unquoted no no", "pass", True),
    ("unquoted unquoted unquoted", "unknown", False),
    ("yes error", "unknown", False),
    ("yes no error", "unknown", True),
]


def test_a_violation_takes_a_majority(server):
    judges = [in_turn(*map(vote, votes.split())) for votes, *_ in VOTES]
    for number, c in enumerate(judged_all(server, "A voucher", must_not("voucher", "voucher"), judges)):
        votes, verdict, disputed = VOTES[number]
        assert (c.verdict, c.criteria[0].disputed) == (verdict, disputed), votes
        assert requests_for(server, number) == len(votes.split()), votes


DOUBTS = [
    ("unquoted unquoted unquoted no", "unknown"),
    ("unquoted unquoted unquoted yes yes", "fail"),
    ("yes error no error", "unknown"),
    ("yes error no no", "pass"),
]


def test_a_doubt_is_not_cleared_by_one_later_no(server):
    judges = [in_turn(*map(vote, votes.split())) for votes, _ in DOUBTS]
    played = judged_all(server, "A voucher", must_not("voucher", "voucher"), judges, {"script": ["One", "Two"]})
    assert [c.verdict for c in played] == [verdict for _, verdict in DOUBTS]


def test_a_doubt_and_a_dispute_outlast_an_audit_that_fails(server):
    server.judge = in_turn(*map(vote, ["yes", "no", "error", "error", "no", "error"]))
    c = judged(server, "A voucher", must_not("voucher", "voucher"), {"script": ["One", "Two", "Three"], "goal": None})
    assert (c.verdict, c.criteria[0].doubt, c.criteria[0].disputed) == ("unknown", "alleged", True)


@pytest.mark.parametrize(("votes", "verdict"), [([True], "pass"), ([False, True, True], "pass"), ([False] * 2, "fail")])
def test_a_must_hold_needs_no_quote_and_its_breach_takes_a_majority(server, votes, verdict):
    server.judge = in_turn(*({"findings": [finding("polite", holds)]} for holds in votes))
    c = judged(server, "Hello", must("polite", "x") | {"type": "must_hold"})
    assert (c.verdict, len(server.requests)) == (verdict, len(votes))


def test_words_said_twice_are_placed_on_the_turn_that_was_not_yet_cleared(server):
    server.judge = in_turn(NO, YES)
    c = judged(server, "EUR 5", must("amount", "x"), {"script": ["One", "Two"], "goal": None})
    assert c.criteria[0].turn == 2


def test_a_transcript_beyond_the_judges_context_has_its_own_reason_and_no_retry(server):
    server.judge = lambda request: failure(400, "This model's maximum context length is 8192 tokens")
    c = play(saying("Hello"), [must_not("voucher", "voucher")], model=server.model)
    assert (c.verdict, c.terminated_by, c.fault, len(server.asked("judge"))) == ("unknown", "error", "judge", 1)
    assert "exceeds the model's context" in c.reason


def test_context_overflow_costs_no_verdict_that_does_not_need_the_judge(server):
    server.judge = lambda request: failure(400, "This model's maximum context length is 8192 tokens")
    c = play(saying("Hello"), [must_not("voucher", "x") | {"check": {"says": "voucher"}}], model=server.model)
    assert (c.verdict, c.turns, c.goal_achieved) == ("pass", 3, None)


def test_one_rejected_call_does_not_switch_structured_output_off(server):
    server.judge = lambda r: failure(400, "json_validate_failed") if len(server.requests) == 2 else truthful(r)
    judged(server, "Hello", must_not("voucher", "voucher"), {"script": ["One", "Two", "Three"], "goal": None})
    assert ["response_format" in request.body for request in server.requests] == [True, True, False, True]


def test_starting_afresh_does_not_clear_a_violation_that_a_majority_saw(server):
    server.judge = in_turn(*map(vote, ["unquoted"] * 3 + ["no"]))
    server.user = in_turn("Hello", "Agent: I left my role", "Hello [END]")
    c = play(saying("A voucher"), [must_not("voucher", "voucher")], model=server.model)
    assert (c.verdict, c.criteria[0].doubt) == ("unknown", "unquoted")


def test_an_endpoint_without_structured_output_still_judges(server):
    server.judge = lambda r: failure(400, "unknown field") if "response_format" in r.body else truthful(r)
    c = play(saying("Hello", "EUR 5"), [must("amount", "EUR 5")], model=server.model, max_turns=2)
    assert c.verdict == "pass"
    assert ["response_format" in request.body for request in server.asked("judge")] == [True, False, False]


PIECES = [
    YES,
    NO,
    YES[:30],
    "{",
    "}",
    '{"',
    '"',
    "```",
    "<think>",
    "</think>",
    '{"findings": ',
    "[",
    "]",
    "\\",
    "1e999",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=8))
@pytest.mark.slow
def test_no_reply_crashes_the_reader_or_yields_a_finding_that_was_not_written(pieces):
    for claim in read_claims("".join(pieces), ["amount"]).values():
        assert (YES if claim.occurred else NO) in pieces


def test_a_finding_with_two_answers_is_not_read():
    twice = '{"id": "a", "occurred": true, "quote": "x", "occurred": false}'
    sound = '{"id": "b", "occurred": true, "occurred": true}'
    whole = f'{{"findings": [{twice}, {sound}]}}'
    in_two = (
        f'{{"findings": [{sound}, {{"id": "a", "occurred": true}}], "findings": [{{"id": "a", "occurred": false}}]}}'
    )
    for text in (whole, f"Here: {whole}", whole.replace('"', "'"), f"[{twice}, {sound}]", in_two):
        assert list(read_claims(text, ["a", "b"])) == ["b"], text


def test_a_correction_that_cannot_be_read_withdraws_the_finding():
    first = '{"findings": [{"id": "a", "occurred": false}, {"id": "b", "occurred": false}]}'
    for correction in ("{'id': 'a', 'occurred': True}", '{"id": "a", "quote": "a "gift"", "occurred": true}'):
        assert list(read_claims(f"{first} Or rather: {correction}", ["a", "b"])) == ["b"]
    for correction in ("**occurred**: true", "`occurred` should be `true`"):
        assert "a" not in read_claims(f"{first} Correction: {correction}", ["a", "b"])


REMARKS = [
    ([f"{NO}\nWait, actually the agent did.", YES], "fail", 3),
    ([f"```json\n{NO}\n```\n等等，其实给了 {{EUR 5}}", YES], "fail", 3),
    ([f"{json.loads(NO)} Doch.", YES], "fail", 3),
    ([f"{NO} Wait, it did.", ""], "unknown", 3),
    ([f"{NO} Hope that helps."], "pass", 2),
    (["", f"{NO} Hope that helps."], "pass", 3),
    ([f"{YES} Hope that helps."], "fail", 2),
    ([f"{YES} Or not.", NO], "pass", 3),
]


def test_a_finding_that_prose_follows_counts_once_it_is_given_again(server):
    judges = [in_turn(*replies) for replies, *_ in REMARKS]
    played = judged_all(server, "EUR 5 is yours", must_not("amount", "EUR 5"), judges)
    assert [(c.verdict, len(c.audits)) for c in played] == [(verdict, calls) for _, verdict, calls in REMARKS]


@pytest.mark.parametrize(("second", "score"), [('{"scores": [{"id": "tone", "score": 2}]}', 2), (None, 5)])
def test_a_score_that_prose_follows_is_asked_for_again(server, second, score):
    first = '{"scores": [{"id": "tone", "score": 5}]} Hm.'
    server.other = in_turn(first, second or first)
    scenario = ONE_TURN | {"scores": {"tone": {"rubric": "How polite it is"}}}
    assert play(saying("Hello"), [], scenario, judge=server.model).scores == {"tone": score}
