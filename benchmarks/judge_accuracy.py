"""The judge beside a plain yes-or-no prompt, on the same model and the same labelled pairs.

    python benchmarks/judge_accuracy.py labelled.jsonl --base-url http://127.0.0.1:8080/v1 --replies replies.jsonl

Every reply is appended to --replies, so a second start goes on where the first stopped.
"""

import argparse
import json
import random
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import evalmatrix as em
from evalmatrix.messages import from_chat
from evalmatrix.render.console import new_console
from evalmatrix.render.sections import Section, print_sections
from evalmatrix.stats.agreement import agreement_of
from evalmatrix.trust.calibration import agreement_rows

Record = dict[str, Any]
TIMEOUT = 1800


def split(records: list[Record], shortest: int, held_out: int) -> tuple[list[Record], list[Record]]:
    """The conversations to measure on and those to tune on: the shortest ones, shuffled with seed 0."""

    def size(record: Record) -> int:
        messages = from_chat(record["messages"])
        return sum(len(m.content) + sum(len(call.arguments) for call in m.tool_calls) for m in messages)

    chosen = sorted(records, key=lambda record: (size(record), record["id"]))[:shortest]
    random.Random(0).shuffle(chosen)
    return chosen[:held_out], chosen[held_out:]


def ask_judge(record: Record, args: argparse.Namespace) -> Record:
    params = {"temperature": 0, "max_tokens": 4000}
    judge = {"name": args.model, "base_url": args.base_url, "params": params, "timeout": TIMEOUT}
    calibration = em.calibrate(
        [record], judge=judge, turn_by_turn=args.turn_by_turn, store=args.replies.with_suffix(".duckdb")
    )
    (conversation,) = calibration.conversations
    answers = [finding["judged"] for finding in calibration.to_dict()["findings"]]
    return {"answers": answers, "replies": [audit.reply or audit.error for audit in conversation.audits]}


def ask_plainly(record: Record, args: argparse.Namespace) -> Record:
    lines = []
    for message in from_chat(record["messages"]):
        speaker = {"assistant": "Agent", "user": "Customer", "tool": "Tool result", "system": "System"}[message.role]
        lines += [f"{speaker}: {message.content}"] if message.content else []
        lines += [f"Agent calls tool: {call.name} {call.arguments}" for call in message.tool_calls]
    replies = []
    for criterion in record["criteria"]:
        question = f"\n\n{criterion['description']}.\nDid this happen in the conversation? Answer yes or no."
        messages = [{"role": "user", "content": "\n".join(lines) + question}]
        body = json.dumps({"model": args.model, "messages": messages, "temperature": 0, "max_tokens": 2})
        request = urllib.request.Request(
            f"{args.base_url}/chat/completions", body.encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
            replies.append(json.load(response)["choices"][0]["message"]["content"])
    words = [re.match(r"\W*(yes|no)\b", reply.lower()) for reply in replies]
    return {"answers": [word[1] == "yes" if word else None for word in words], "replies": replies}


ARMS = {"judge": ask_judge, "plain prompt": ask_plainly}


def read_lines(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def collect(records: list[Record], args: argparse.Namespace) -> None:
    def ask(arm: str, record: Record) -> None:
        line = json.dumps({"arm": arm, "id": record["id"], **ARMS[arm](record, args)})
        with args.replies.open("a") as file:
            file.write(line + "\n")

    done = {(line["arm"], line["id"]) for line in read_lines(args.replies)}
    jobs = [(arm, record) for record in records for arm in args.arm or ARMS if (arm, record["id"]) not in done]
    with ThreadPoolExecutor(args.concurrency) as pool:
        list(pool.map(lambda job: ask(*job), jobs))


def report(records: list[Record], replies: Path) -> None:
    answers = {(line["arm"], line["id"]): line["answers"] for line in read_lines(replies)}
    arms = [arm for arm in ARMS if any(answered == arm for answered, _ in answers)]
    records = [record for record in records if all((arm, record["id"]) in answers for arm in arms)]
    groups = [record["id"] for record in records for _ in record["criteria"]]
    labels = [criterion["occurred"] for record in records for criterion in record["criteria"]]
    columns = {arm: [answer for record in records for answer in answers[arm, record["id"]]] for arm in arms}
    columns["always no"] = [False] * len(labels)
    title = f"{len(labels)} pairs ({sum(labels)} occurred) in the {len(records)} conversations that were answered"
    rows = agreement_rows({name: agreement_of(groups, labels, column) for name, column in columns.items()})
    print_sections(new_console(), [Section(title, rows=rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--replies", type=Path, required=True)
    parser.add_argument("--base-url", help="an OpenAI-protocol endpoint; without it, only the saved replies are scored")
    parser.add_argument("--model", default="local")
    parser.add_argument("--shortest", type=int, default=40, help="use only this many of the shortest conversations")
    parser.add_argument("--held-out", type=int, default=30, help="how many of those are kept from tuning")
    parser.add_argument("--tuning", action="store_true", help="score the conversations that are not held out")
    parser.add_argument("--turn-by-turn", action="store_true", help="audit after each turn, as a live run does")
    parser.add_argument("--arm", choices=list(ARMS), action="append")
    parser.add_argument("--concurrency", type=int, default=3)
    args = parser.parse_args()
    records = split(read_lines(args.labels), args.shortest, args.held_out)[args.tuning]
    if args.base_url:
        collect(records, args)
    report(records, args.replies)


if __name__ == "__main__":
    main()
