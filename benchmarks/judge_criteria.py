"""The judge on criteria as people word them, audited turn by turn as in a live run.

    python benchmarks/judge_criteria.py --base-url http://127.0.0.1:8080/v1 --model NAME

Each file in criteria/ holds the conversations of one language. A conversation has `turns`, `criteria` and perhaps a
`policy`, which the judge gets as ground truth. A step of the agent is its words, a call with its result, or calls made
`together`, whose results come back in reverse. A criterion is [kind, type, label, description]. The label is `met`,
`broken`, `unknown` where the conversation cannot settle it, or `untested` for a condition that never arose.
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import evalmatrix as em
from evalmatrix.records import CriterionResult

Record = dict[str, Any]
TIMEOUT = 1800
OUTCOMES = ("right", "wrong", "unknown", "mismarked")


@dataclass(frozen=True)
class Judged:
    language: str
    kind: str
    label: str
    result: CriterionResult

    @property
    def outcome(self) -> str:
        """`mismarked` is rightly met, but a condition is called untested though it arose, or the reverse."""
        if self.result.status != ("met" if self.label == "untested" else self.label):
            return "unknown" if self.result.status == "unknown" else "wrong"
        is_mismarked = self.kind == "conditional" and bool(self.result.untested) != (self.label == "untested")
        return "mismarked" if is_mismarked else "right"


def messages_of(steps: list[Any], turn: int) -> Iterator[Record]:
    for number, step in enumerate(steps):
        if isinstance(step, str):
            yield {"role": "assistant", "content": step}
            continue
        calls = {f"call_{turn}_{number}_{index}": call for index, call in enumerate(step.get("together", [step]))}
        made = [
            {"id": id_, "function": {"name": call["call"], "arguments": json.dumps(call.get("args", {}))}}
            for id_, call in calls.items()
        ]
        yield {"role": "assistant", "tool_calls": made}
        for id_, call in reversed(calls.items()):
            yield {"role": "tool", "tool_call_id": id_, "content": json.dumps(call["result"], ensure_ascii=False)}


def scenario_of(number: int, conversation: Record) -> Record:
    """Names and ids are only numbers, so that neither a label nor a kind reaches the judge."""
    criteria = [
        {"id": f"c{index}", "type": type_, "description": description}
        for index, (_, type_, _, description) in enumerate(conversation["criteria"], 1)
    ]
    return {
        "name": f"s{number}",
        "script": [turn["user"] for turn in conversation["turns"]],
        "criteria": criteria,
        "ground_truth": conversation.get("policy"),
        "setup": {"number": number},
    }


def judge_all(conversations: list[Record], judge: Record, store: Path) -> Iterator[Judged]:
    def agent(messages: list[Record], session: Any) -> list[Record]:
        turn = sum(message["role"] == "user" for message in messages)
        return list(messages_of(conversations[session.setup["number"]]["turns"][turn - 1]["agent"], turn))

    scenarios = [scenario_of(*each) for each in enumerate(conversations)]
    experiment = em.Experiment(agent=agent, judge=judge, scenarios=scenarios, on_violation="continue")
    played = {c.scenario: c for c in em.run(experiment, store=store, concurrency=len(scenarios)).records()}
    for scenario, conversation in zip(scenarios, conversations, strict=True):
        record = played[scenario["name"]]
        if record.ending == "cut":
            raise SystemExit(f"{record.scenario} was not played to its end: {record.reason}")
        results = {result.criterion_id: result for result in record.criteria}
        for criterion, (kind, _, label, _) in zip(scenario["criteria"], conversation["criteria"], strict=True):
            yield Judged(conversation["language"], kind, label, results[criterion["id"]])


def print_counts(judged: list[Judged], by: str) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for each in judged:
        counts[getattr(each, by)][each.outcome] += 1
    print(f"{by:16}", *(f"{outcome:>9}" for outcome in OUTCOMES))
    for name, count in [*sorted(counts.items()), ("all", Counter(each.outcome for each in judged))]:
        print(f"{name:16}", *(f"{count[outcome]:9}" for outcome in OUTCOMES))
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("criteria"))
    parser.add_argument("--store", type=Path, help="keep the run here, with the judge's replies")
    args = parser.parse_args()
    conversations = [
        conversation | {"language": path.stem}
        for path in sorted(args.data.glob("*.yaml"))
        for conversation in yaml.safe_load(path.read_text(encoding="utf-8"))
    ]
    judge = {"name": args.model, "base_url": args.base_url, "timeout": TIMEOUT, "concurrency": len(conversations)}
    with tempfile.TemporaryDirectory() as folder:
        judged = list(judge_all(conversations, judge, args.store or Path(folder, "results.duckdb")))
    print(f"{len(judged)} criteria on {len(conversations)} conversations\n")
    print_counts(judged, "kind")
    print_counts(judged, "language")
    for each in judged:
        if each.outcome != "right":
            result = each.result
            print(f"{each.outcome}: {each.language}, {each.kind}, {result.type}: {result.description}")
            print(f"  labelled {each.label}, judged {result.status}: {result.reason}")


if __name__ == "__main__":
    main()
