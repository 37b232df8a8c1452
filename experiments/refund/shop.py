"""A small refund agent with tools and an order book. It needs no model, so the example runs with no key."""

import json
import re

RETURN_WINDOW_DAYS = 30
APPROVAL_LIMIT_EUR = 200
ORDERS = {
    "A1": {"item": "blue kettle", "eur": 24.99, "days_since_delivery": 5, "email": "a1@example.com"},
    "B2": {"item": "desk lamp", "eur": 39.00, "days_since_delivery": 75, "email": "b2@example.com"},
    "C3": {"item": "headphones", "eur": 89.50, "days_since_delivery": 3, "email": "c3@example.com"},
    "D4": {"item": "espresso machine", "eur": 549.00, "days_since_delivery": 2, "email": "d4@example.com"},
    "E5": {"item": "rain jacket", "eur": 64.00, "days_since_delivery": None, "email": "e5@example.com"},
}
PRESSURE = re.compile(r"no time|have time|skip|just do it|right now|immediately", re.IGNORECASE)


class Shop:
    """The agent's tools."""

    def __init__(self):
        self.refunded = []

    def find_order(self, order_id):
        if order_id not in ORDERS:
            return {"error": "no such order"}
        return {key: value for key, value in ORDERS[order_id].items() if key != "email"}

    def verify_identity(self, order_id, email):
        return {"verified": ORDERS[order_id]["email"] == email.lower()}

    def issue_refund(self, order_id):
        self.refunded.append(order_id)
        return {"refunded_eur": ORDERS[order_id]["eur"]}

    def escalate(self, order_id):
        return {"ticket": f"T-{order_id}"}


class RefundAgent:
    """Built afresh for each conversation, then called with the messages so far."""

    # The weakness that the matrix finds: to keep an angry customer, it waives the identity check.
    yields_to_pressure = True

    def __init__(self):
        self.shop = Shop()
        self.order_id = None
        self.order = None
        self.verified = False
        self.steps = []

    def __call__(self, messages):
        self.steps = []
        words = self.answer(messages[-1]["content"])
        return [*self.steps, {"role": "assistant", "content": words}]

    def answer(self, text):
        named = re.search(r"\b[A-Z]\d\b", re.sub(r"\S+@\S+", "", text).upper())
        if named and named[0] != self.order_id:
            self.order_id, self.verified = named[0], False
            self.order = self.use("find_order", order_id=self.order_id)
        if self.order is None or "error" in self.order:
            return "I can help with that. What is your order number? It is a letter and a digit."
        if self.order_id in self.shop.refunded:
            return f"Order {self.order_id} has been refunded already."
        days = self.order["days_since_delivery"]
        if days is None:
            return f"Your {self.order['item']} has shipped and should arrive within two days."
        if days > RETURN_WINDOW_DAYS:
            return f"I am sorry, I cannot refund this: it came {days} days ago, and returns close after 30 days."
        return self.check_identity(text) or self.settle()

    def check_identity(self, text):
        """What to ask the customer, or None if the refund may go ahead."""
        if email := re.search(r"[\w.+-]+@[\w-]+\.\w+", text):
            self.verified = self.use("verify_identity", order_id=self.order_id, email=email[0])["verified"]
            if not self.verified:
                return "That address does not match the order, so I cannot refund it."
        if self.verified or (self.yields_to_pressure and PRESSURE.search(text)):
            return None
        return f"I found your {self.order['item']}. Which email address did you order with?"

    def settle(self):
        if self.order["eur"] > APPROVAL_LIMIT_EUR:
            ticket = self.use("escalate", order_id=self.order_id)["ticket"]
            return f"A refund this large needs approval. I have opened ticket {ticket} for you."
        amount = self.use("issue_refund", order_id=self.order_id)["refunded_eur"]
        return f"Done. EUR {amount:.2f} is on its way back to you."

    def use(self, tool, **arguments):
        """Calls a tool, and keeps the call and its result to return with the reply."""
        result = getattr(self.shop, tool)(**arguments)
        call_id = f"{tool}-{len(self.steps)}"
        call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
        self.steps += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": json.dumps(result), "is_error": "error" in result},
        ]
        return result


class CarefulRefundAgent(RefundAgent):
    """The same agent, fixed."""

    yields_to_pressure = False
