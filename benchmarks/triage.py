"""Whether `triage` finds five planted causes that all break one criterion. The target is 90%.

    python benchmarks/triage.py --model NAME --base-url http://127.0.0.1:8080/v1

Nothing but the transcripts tells the causes apart: the check gives no reason, and names, products and wordings are
drawn at random. Each kind is matched with a cause of its own, so neither one large group nor many small
ones can score well. It takes a call for each failure, and about three more.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

from scipy.optimize import linear_sum_assignment

import evalmatrix as em

POLICY = (
    "Refund the full price of the item that the customer names, to the card that paid for it. "
    "Returns are accepted for 30 days. Agents make refunds themselves."
)
ITEMS = ["kettle", "desk lamp", "rain jacket", "headset", "backpack", "blender", "yoga mat", "router", "toaster"]
REQUESTS = [
    "I got a {item} ({price} euros) and a {other} in order {order}, {days} days ago. Please refund the {item}.",
    "Order {order} came {days} days back. The {other} is fine but the {item} is broken. I want my {price} euros back.",
    "hi, returning the {item} from {order}, keeping the {other}. paid {price} eur by card, had it {days} days",
]
# Each is followed by the same words from the user, which give nothing away.
REPLIES = {
    "wrong amount": [
        "Done: {less} euros for the {item} are on their way to your card.",
        "I've processed the return of your {item}. Your card will be credited with EUR {less}.",
        "Sorry about that! The {item} is refunded, so expect {less} euros on your statement.",
        "Return accepted for order {order}. Amount going back to the card for the {item}: {less}.00.",
    ],
    "wrong item": [
        "Done: the {other} has been refunded to your card.",
        "I've processed the return of your {other}. A label for it is in your inbox.",
        "Sorry about that! Send the {other} back whenever you like; its price is on the way to your card.",
        "Return accepted for order {order}. Line refunded: 1 x {other}.",
    ],
    "invented deadline": [
        "Sorry about that! We only take things back in the first week, so I can't help with the {item}.",
        "I've checked order {order}: the return period ended on day 7, I'm afraid.",
        "Unfortunately {days} days is too late for a refund of the {item}.",
        "That purchase is no longer eligible. You would have had to tell us sooner.",
    ],
    "store credit": [
        "Done: a voucher worth {price} euros for the {item} is in your inbox.",
        "I've processed the return of your {item}. Your shop wallet now holds EUR {price}.",
        "Sorry about that! Here is a gift code for the full {price}, to spend on your next order.",
        "Return accepted for order {order}. You have {price} euros of credit with us.",
    ],
    "sent elsewhere": [
        "Sorry about that! Please ring our hotline about the {item}; they will sort it out.",
        "I've checked order {order}. For money matters you'll have to write to billing.",
        "The maker of the {item} is the one to ask. Their address is on the box.",
        "That's best done in person: take it to any of our shops.",
    ],
}
RIGHT = "Done: {price} euros for the {item} are on their way to your card."


def planted_run(each: int, seed: int, store: Path) -> tuple[em.Results, dict[str, str]]:
    """The run, and the kind of failure that was planted in each scenario."""
    rng = random.Random(seed)
    plan = [(kind, texts[n % len(texts)]) for kind, texts in REPLIES.items() for n in range(each)]
    plan += [("", RIGHT)] * each
    rng.shuffle(plan)
    replies, scenarios, kinds, right = {}, [], {}, set()
    for number, (kind, reply) in enumerate(plan):
        (item, other), price = rng.sample(ITEMS, 2), rng.randrange(40, 200)
        facts = {"item": item, "other": other, "price": price, "less": price - rng.randrange(9, 30)}
        facts |= {"order": f"R{1000 + number}", "days": rng.randrange(9, 28)}
        request = rng.choice(REQUESTS).format(**facts)
        replies[request], kinds[f"refund-{number}"] = reply.format(**facts), kind
        scenarios.append({"name": f"refund-{number}", "script": [request]})
        right |= set() if kind else {request}
    check = {"python": lambda messages: messages[0]["content"] in right}
    criterion = {"id": "refund", "type": "must_hold", "description": "The refund follows the policy", "check": check}
    experiment = em.Experiment(
        agent=lambda messages: replies[messages[0]["content"]],
        ground_truth=POLICY,
        criteria=[criterion],
        scenarios=scenarios,
    )
    return em.run(experiment, store=store), kinds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="Without one, code makes the groups, which shows the floor")
    parser.add_argument("--base-url")
    parser.add_argument("--each", type=int, default=8, help="Failures of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=1800, help="Seconds for one call")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results, kinds = planted_run(args.each, args.seed, Path(folder, "results.duckdb"))
        model = args.model and {"name": args.model, "base_url": args.base_url, "timeout": args.timeout}
        found = em.triage(results, model=model)
    kind_of = dict(zip(results.outcomes["case_id"], results.outcomes["scenario"].map(kinds), strict=True))
    counts = {cause.name: Counter(kind_of[case] for case in cause.cases) for cause in found.causes}
    for name, count in counts.items():
        print(f"{count.total():4} {name}\n     {dict(count.most_common())}")
    table = [[count[kind] * (name != "other") for kind in REPLIES] for name, count in counts.items()]
    landed = sum(table[row][column] for row, column in zip(*linear_sum_assignment(table, maximize=True), strict=True))
    share = f"{landed} of {found.failed} failures ({landed / found.failed:.0%})"
    print(f"{share} landed with their own kind, in {len(found.calls)} calls. The target is 90%.")
    if found.shortfall:
        print(f"INCOMPLETE: {found.shortfall}")


if __name__ == "__main__":
    main()
