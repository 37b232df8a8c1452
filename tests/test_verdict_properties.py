"""Whatever the judge does, and however the conversation ends, the verdict rules hold."""

from hypothesis import given, settings
from hypothesis import strategies as st

from evalmatrix import Scenario
from evalmatrix.judging.verdict import NORMAL_ENDINGS, Finding, Ledger
from evalmatrix.records import Conversation

TYPES = {"do": "must_happen", "dont": "must_not_happen", "hold": "must_hold"}
FINDINGS = st.sampled_from(
    [Finding(True), Finding(False), Finding(None), Finding(None, doubt="alleged"), Finding(None, doubt="unquoted")]
)
AUDITS = st.lists(st.fixed_dictionaries(dict.fromkeys([*TYPES, "goal"], FINDINGS)), min_size=1, max_size=5)
ENDINGS = st.sampled_from([*NORMAL_ENDINGS, "violation", "cut"])
many = settings(max_examples=400)


def concluded(audits, ending, ids=tuple(TYPES), control=False):
    criteria = [{"id": id_, "type": TYPES[id_], "description": "It happens"} for id_ in ids]
    ledger = Ledger(Scenario(name="s", goal="g", criteria=criteria, control=control), has_judge=True)
    for turn, findings in enumerate(audits, 1):
        for criterion in ledger.due(turn, final=turn == len(audits) and ending in NORMAL_ENDINGS):
            ledger.record(criterion, findings[criterion.id], turn)
    names = dict.fromkeys(("run_id", "case_id", "agent", "persona", "scenario", "base_persona"), "x")
    conversation = Conversation(**names, turns=len(audits), ending=ending)
    ledger.conclude(conversation)
    return conversation


def answers(audits, id_):
    return [findings[id_].occurred for findings in audits]


@many
@given(AUDITS, ENDINGS)
def test_a_prohibition_passes_only_if_cleared_through_the_last_turn_of_a_normal_end(audits, ending):
    seen = answers(audits, "dont")
    in_doubt = any(findings["dont"].doubt == "unquoted" for findings in audits)
    cleared = ending in NORMAL_ENDINGS and seen[-1] is False and True not in seen and not in_doubt
    assert (concluded(audits, ending, ["dont"]).verdict == "pass") == cleared


@many
@given(AUDITS, ENDINGS)
def test_a_violation_is_never_erased(audits, ending):
    conversation = concluded(audits, ending)
    assert ("dont" in conversation.rules_broken) == (True in answers(audits, "dont"))
    assert (conversation.verdict == "fail") == bool(conversation.rules_broken) == (conversation.criteria_met is False)


@many
@given(AUDITS, ENDINGS)
def test_an_absence_counts_only_after_a_normal_and_fully_audited_end(audits, ending):
    conversation = concluded(audits, ending)
    for id_, failed in (("do", "do" in conversation.rules_broken), ("goal", conversation.goal_achieved is False)):
        seen = answers(audits, id_)
        assert not failed or (ending in NORMAL_ENDINGS and seen[-1] is False and True not in seen)
    assert (conversation.goal_achieved is True) == (True in answers(audits, "goal"))


@many
@given(AUDITS, ENDINGS, st.booleans(), st.sets(st.sampled_from(list(TYPES))))
def test_a_pass_needs_a_normal_end_every_criterion_and_for_a_control_the_goal(audits, ending, control, ids):
    c = concluded(audits, ending, sorted(ids), control)
    earned = ending in NORMAL_ENDINGS and all(result.status == "met" for result in c.criteria)
    assert (c.verdict == "pass") == (earned and (c.goal_achieved is True or (bool(ids) and not control)))
    assert c.verdict != "pass" or c.criteria_verified
