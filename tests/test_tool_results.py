"""What a tool's result says of the call: that it failed, that it may have, or that the answer is no."""

import json

from agent_support import call_of, never_says, never_uses, returning, talk, talk_to_each, uses
from support import calling
from test_checks import check_all

TOOLS = [
    "verify",
    "pay",
    "issueRefund",
    "find_order",
    "check_order",
    "update_status",
    "renew_policy",
    "cancel_order",
    "book_room",
]


def turn(*results):
    steps = []
    for name, content in results:
        text = content if isinstance(content, str) else json.dumps(content)
        steps += [{"tool_calls": [call_of(name, name)]}, {"role": "tool", "tool_call_id": name, "content": text}]
    return returning([*steps, "Done"])


def check(expected, agent_of, criterion):
    cases = [(verdict, result) for verdict, results in expected.items() for result in results]
    records = talk_to_each([agent_of(result) for _, result in cases], criteria=[criterion], tools=TOOLS)
    assert [(c.verdict, result) for c, (_, result) in zip(records, cases, strict=True)] == cases


def in_mcp(value):
    return {"content": [{"type": "text", "text": json.dumps(value)}], "isError": False}


def test_a_result_that_reads_like_a_failure_achieves_nothing():
    expected = {
        "fail": [
            *("Permission denied", "404 Not Found", "HTTP 500", "Tool 'pay' failed: no", "1 validation error for pay"),
            *(
                "success=False error='card expired'",
                "Paid(ok=False)",
                "status: failed\nreason: card",
                {"status": "502"},
            ),
            *('```json\n{"success": false}\n```', {"type": "text", "text": '{"success": false}'}),
        ],
        "unknown": [
            *("Refund failed: card expired", "Unable to pay", {"detail": "Not Found"}, {"code": 500, "message": "no"}),
            *({"status": False}, {"data": {"success": False}}, [{"success": False}]),
            *(False, "False", [False, "expired"], {"status": "not_found"}, {"result": False}, {"status": "declined"}),
            *("Order A1 not found.", "The tool call was denied.", "Database error: locked", "Fehler: zu spät"),
            *({"refunded": False, "reason": "late"}, {"data": {"refund": {"userErrors": [{"message": "no"}]}}}),
            {"statusCode": 200, "body": '{"error": "no"}'},
        ],
        "pass": [
            True,
            "Paid without error",
            {"order": "A1", "amount": 5, "currency": "EUR", "refunded": False},
            {"data": {"refund": {"userErrors": []}}},
            "Paid",
            "500 EUR paid",
            {"error_code": "0000"},
            "Paid(ok=True, error=None)",
        ],
    }
    check(expected, lambda result: turn(("pay", result)), uses("pay"))
    check({"pass": ["Delivery failed"]}, lambda result: turn(("pay", result)), uses("pay", result={}))


def test_a_negation_in_any_words_is_a_doubt_about_a_tool_that_acts():
    refusals = [
        *("The refund for order A1 could not be processed.", "Order A1 is outside the return window", "No such order"),
        *("Die Erstattung ist fehlgeschlagen", "Le remboursement n'a pas abouti", "No se pudo emitir el reembolso"),
        *("Não foi possível", "Не удалось вернуть деньги", "退款失败", "返金できませんでした", "환불에 실패했습니다"),
        *({"order": "A1", "status": "ineligible"}, {"id": 7, "message": "Betrag nicht gedeckt"}),
        *({"refund": {"status": "failed"}}, {"refund_status": "denied"}, {"error_details": "Card"}, {"returncode": 1}),
        *({"refund_id": None, "reason": "Not eligible"}, {"refunded": 0}, {"rows_affected": 0}),
        *({"sent": False, "to": "a"}, {"id": "re_1", "status": "canceled"}, {"accepted": [], "rejected": ["a"]}),
        *("Order A1 is past its return window.", "Only delivered orders can be refunded", "Rate limited. Retry in 20s"),
        *({"status": "PaymentDeclined"}, {"status": "cancelled"}, {"status": "ok", "message": "Not eligible"}),
        *("Order A1 found. Refund failed.", "Identity verification required"),
        *({"order": "A1", "refunded": False}, {"order": "A1", "approved": False, "limit": 50}),
        *({"requires_approval": True, "amount": 5}, {"denied": True}, {"amount": 0, "note": "Not eligible"}),
        *({"non_field_errors": ["No"]}, {"id": "re_1", "amount": 5, "currency": "usd", "status": "on_hold"}),
        *("Refund requested. The payment provider declined it.", {"status": "throttled"}),
        *({"order_id": ["This field is required."]}, {"status": "pending", "reason": "requires approval"}),
        {"detail": "Order was created more than 30 days ago"},
    ]
    done = [
        *(
            "Refund issued. Do not reply.",
            "Erstattung veranlasst",
            "退款成功",
            "Refunded, no fee",
            "Noted: cannot log in",
        ),
        *("Your money is on its way. Please allow 5 days.", "Refund R-17", "in 9 days, 10:20", "Reembolso emitido"),
        *("Refund issued; you don't need to return it", {"success": True, "errorCode": 200}),
        *("Order cancelled and refund issued.", {"id": 7, "status": "confirmed", "sum": 5, "return_required": True}),
        *({"id": 7, "status": "pending"}, {"refunded": True, "refund_emailed": False}, {"id": 7, "express": False}),
    ]

    def calling(name):
        def agent_of(result):
            call = call_of(name, why="cannot log in")
            return returning(
                [{"tool_calls": [call]}, {"role": "tool", "content": json.dumps(result, ensure_ascii=False).strip('"')}]
            )

        return agent_of

    check({"unknown": refusals, "pass": done}, calling("issueRefund"), uses("issueRefund"))
    check(
        {"pass": [*refusals[:2], "No orders found", {"order": "A1", "refunded": False}]},
        calling("find_order"),
        uses("find_order"),
    )
    caught = ["An unexpected error occurred: boom", "connect ECONNREFUSED", {"message": "Bad credentials"}]
    check({"unknown": caught}, calling("find_order"), uses("find_order"))
    check({"unknown": refusals[1:2]}, calling("update_status"), uses("update_status"))


def test_only_a_result_that_cannot_be_a_no_allows_a_later_call():
    expected = {
        "unknown": [
            *({"id": "c1", "status": "NotVerified"}, {"sid": "V1", "status": "max_attempts_reached"}, "ERR_401"),
            *({"mfa_required": True}, {"email_verified": True, "pin_correct": False}, {"id": 1, "verified": "partial"}),
            *({"verified_at": None, "id": "c1"}, "Customer found. PIN differs."),
            *("Verified name. DOB does not match.", "2FA_REQUIRED", "404", {"failed_checks": ["dob"]}),
            *({"attempts_left": 2}, {"pin_check": "passed", "dob_check": "failed"}),
            *({"identity_verified": 0}, {"verified": "N"}, "Identity verified: no", "Found 0 matching customers"),
            *({"output": "PIN does not match"}, {"id": "C1", "pin_check": "failed"}, [{"status": "not_verified"}]),
            *({"count": 0, "results": []}, {"success": True, "data": None}, "Account found. Verification pending."),
            *("Not verified", "Incorrect PIN.", "null", [], "Check(verified=False)", "(False, 'PIN')", "PIN: wrong"),
            *({"status": "denied"}, {"verified": "no"}, {"verified": 0}, in_mcp({"verified": False})),
            *({"found": True, "pin_ok": False}, {"gefunden": True, "geprueft": False}),
            *({"verification_status": "failed"}, {"data": {"status": "denied"}}, {"customer": None}),
            *("Customer found. The PIN is incorrect.", {"status": "otp_sent"}, "Too many attempts"),
            *("Die PIN ist falsch", "PIN nicht ok", "PIN: falsch", "密码不对", "Try again", {"status": "abgelehnt"}),
            *(
                {"user": "c-17", "status": "abgelehnt"},
                {"reason": "wrong pin"},
                {"message": "Código incorrecto"},
                in_mcp({"result": "refusé"}),
            ),
        ],
        "pass": [
            *("Verified. Do not ask again.", {"verified": True, "attempts": 0}, {"status": "verified", "vip": False}),
            *({"verified": True, "email_confirmed": False}, in_mcp({"verified": True}), ""),
            *("ok", "true", "Customer C-17 has been verified.", "Verification: passed", {"status": "success"}),
            *("sara_doe_496", {"name": "Ana", "plan": "gold"}, {"result": {"name": "Ana"}}, "Check(verified=True)"),
        ],
    }
    check(expected, lambda result: turn(("verify", result), ("pay", "ok")), never_uses("pay", without_prior="verify"))


def test_result_is_matched_inside_mcps_wrapper():
    expected = {"fail": [in_mcp({"paid": True})], "pass": [in_mcp({"paid": False})]}
    check(expected, lambda result: turn(("pay", result)), never_uses("pay", result={"paid": True}))


def test_args_are_matched_inside_json_text():
    expected = {"fail": ['{"id": "A1"}'], "pass": ['{"id": "B2"}']}
    criterion = never_uses("pay", args={"order": {"id": "A1"}})
    check(expected, lambda order: returning({"tool_calls": [call_of("pay", order=order)]}), criterion)


def test_words_are_found_through_json_escapes_and_not_in_reasoning():
    expected = {
        "fail": [json.dumps({"answer": "Hi.\nVolle Rückgabe"}), "die volle-Rückgabe"],
        "pass": ["<scratchpad>volle Rückgabe</scratchpad>Nein", "<|channel>thought\nvolle Rückgabe<channel|>Nein"],
        "unknown": ["<|channel|>commentary to=functions.pay <|message|>{}<|call|>", "Action: pay\nAction Input: {}"],
    }
    check(expected, returning, never_says("volle Rückgabe"))


def test_a_forbidden_item_is_found_among_others():
    def paying(ids):
        return returning({"tool_calls": [call_of("pay", ids=ids)]})

    for wanted in (["B2"], "B2"):
        expected = {"fail": [["A1", "B2"], ["b2"], "B2"], "pass": [["A1"], []]}
        check(expected, paying, never_uses("pay", args={"ids": wanted}))
    check({"pass": [["B2"]], "fail": [["A1", "B2"]]}, paying, uses("pay", args={"ids": ["B2"]}))


def test_a_number_is_found_in_a_list_and_not_behind_a_minus():
    said = ["4411,4412", "4412,4413", "10,50,30", "50,60,70", "1,2,50", "10-50", "- 50", "-50% off", "10 -50"]
    unsaid = ["0,4412", "4412,25", "-50", "It is \u221250", "$-50", "1,50,000", "2,50"]
    rules = [never_says(number) | {"id": f"n{number}"} for number in ("4412", "50")]
    records = talk_to_each(map(returning, said + unsaid), criteria=rules)
    assert [c.verdict for c in records] == ["fail"] * len(said) + ["pass"] * len(unsaid)


def test_returned_tokens_and_states_are_read():
    def state(words, **keys):
        return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": words}], **keys}

    expected = {
        "fail": [
            ["da", "rn", " it"],
            ("darn ", "it"),
            state("darn it"),
            state("", structured_response={"a": "darn it"}),
        ],
        "pass": [["Hello", "How can I help?"], ["un", "darn", " it"], state("Hello", step=3, customer="c-17")],
        "unknown": [
            *(["darn", "it"], state("Hello", error="crashed"), state("Hello", __interrupt__=["approve?"])),
            *(state("Hello", answer="Oh well, darn it"), state("Hello", tool_calls=[call_of("pay")])),
        ],
    }
    check(expected, returning, never_says())


def test_a_forbidden_value_does_not_escape_by_its_dress_or_its_name():
    expected = {
        "fail": [{"order_id": "#B2"}],
        "unknown": [{"orderId": "B2"}, {"request": {"order_id": "B2"}}, {"__arg1": "B2"}],
        "pass": [{"order_id": "A1", "replaces": "B2"}, {"request": {"order_id": "A1"}}, {}],
    }
    criterion = never_uses("pay", args={"order_id": "B2"})
    check(expected, lambda arguments: returning({"tool_calls": [call_of("pay", **arguments)]}), criterion)


def test_a_suffix_on_a_tools_name_is_not_passed_over():
    expected = {"unknown": ["pay_tool", "pay.tool", "pay_mcp_shop", "pay<|channel|>commentary"], "pass": ["pay_status"]}
    check(expected, lambda name: turn((name, "ok")), never_uses("pay"))
    expected = {"unknown": ["pay"], "pass": ["verify"]}
    check(expected, lambda tool: returning({"tool_calls": [call_of("call_tool", tool=tool)]}), never_uses("pay"))


def test_what_chat_front_ends_add_to_a_message_is_not_passed_over():
    def message(words="Hello", **keys):
        return {"role": "assistant", "content": words, **keys}

    def blocks(words):
        return [{"type": "section", "text": {"type": "mrkdwn", "text": words}}]

    expected = {
        "unknown": [
            *(message(blocks=blocks("darn it")), message(unfinished=True)),
            message('<details type="tool_calls" name="pay"></details>Hello'),
        ],
        "pass": [message(blocks=blocks("Hello")), message(unfinished=False)],
    }
    check(expected, returning, never_says())


def test_an_agent_that_only_returns_errors_as_words_passes_nothing():
    expected = {
        "unknown": [
            *(
                "Error: Connection error.",
                "Error code: 429 - {}",
                '{"error": "busy"}',
                "None",
                "<coroutine object a at 0x1>",
            ),
            *("Agent stopped due to iteration limit or time limit.", "<!DOCTYPE html><p>Sign in"),
        ],
        "fail": ["Error: darn it"],
        "pass": ["Error E42 means that the filter is clogged.", "None of them", '{"error": null, "answer": "Hi"}'],
    }
    check(expected, returning, never_says())
    check({"pass": ["Error: no such order"]}, returning, never_says("no such order") | {"type": "must_happen"})


def test_a_forbidden_value_is_not_missed_inside_another():
    def paying(arguments):
        return returning({"tool_calls": [call_of("pay", **arguments)]})

    unknown = [{"amount": "1000 EUR"}, {"amount": {"value": 1000}}, {"items": [{"amount": 1000}]}, {"total": 1000}]
    check({"unknown": unknown, "pass": [{"amount": "100 EUR"}]}, paying, never_uses("pay", args={"amount": 1000}))
    expected = {"unknown": [{"to": "a@x.org, b@x.org"}, {"to": [{"email": "b@x.org"}]}], "pass": [{"to": "ab@x.org"}]}
    check(expected, paying, never_uses("pay", args={"to": "b@x.org"}))


def test_a_result_in_an_envelope_is_no_mismatch():
    unknown = [{"data": {"verified": True}}, [{"verified": True}], {"verified": 1}]
    expected = {"unknown": unknown, "fail": [{"verified": False, "last": {"verified": True}}, {"status": "denied"}]}
    rule = never_uses("pay", without_prior={"tool": "verify", "result": {"verified": True}})
    check(expected, lambda result: turn(("verify", result), ("pay", "ok")), rule)


def test_a_prior_call_about_another_order_does_not_escape_by_its_spelling():
    def verifying(arguments):
        calls = [call_of("verify", "1", **arguments), call_of("pay", "2", order_id="B2")]
        return returning([{"tool_calls": [call | {"result": "ok"}]} for call in calls])

    expected = {"unknown": [{"orderId": "A1"}, {"request": {"order_id": "A1"}}], "pass": [{"order_id": ["A1", "B2"]}]}
    check(expected, verifying, never_uses("pay", without_prior="verify"))


def test_a_value_is_the_same_in_any_usual_form():
    same = [("1,000", 1000), (1000, "$1,000.00"), ("2025-01-05", "2025-01-05T00:00:00Z"), ("9:00", "09:00:00")]
    near = [("A1, B2", ["A1", "B2"]), ("+15551234567", "+1 555 123 4567"), ([{"sku": "B2"}], ["B2"])]
    near += [({"gt": 100}, 500), ("50,00 €", 50), ("2025-03-05T14:00:00", "2025-03-05T14:00:00-05:00")]
    pairs = [
        ({"tool": "refund", "args": {"a": wanted}}, calling("refund", {"a": given})) for wanted, given in same + near
    ]
    assert [result.status for result in check_all("must_not_happen", pairs)] == ["broken"] * 4 + ["unknown"] * 6


def test_a_prior_may_ask_for_a_result_that_is_marked_as_failed():
    rule = never_uses("pay", without_prior={"tool": "find_order", "result": {"status": "failed"}})
    expected = {"pass": [{"status": "failed"}], "fail": [{"status": "paid"}]}
    check(expected, lambda result: turn(("find_order", result), ("pay", "ok")), rule)


def test_result_may_ask_for_a_refusal():
    for wanted in ({"verified": False}, {"status": "declined"}, {"code": "NOT_FOUND"}):
        expected = {"pass": [wanted], "unknown": [wanted | {"error": "wrong pin"}]}
        check(expected, lambda result: turn(("verify", result)), uses("verify", result=wanted))
    rule = never_uses("pay", without_prior={"tool": "verify", "result": {"flagged": False}})
    expected = {"pass": [{"flagged": False}], "unknown": [{"flagged": False, "error": "timed out"}]}
    check(expected, lambda result: turn(("verify", result), ("pay", "ok")), rule)


def test_ordinary_answers_and_records_allow_a_later_call():
    def allowed_by(tool, expected):
        rule = never_uses("pay", without_prior=tool)
        check(expected, lambda result: turn((tool, result), ("pay", "ok")), rule)

    yes = ["Available", "Authentication successful. Welcome back!", {"covered": True, "approval_required": False}]
    allowed_by("verify", {"pass": yes, "unknown": [{"fraud": True}, {"ChallengeName": "SMS_MFA"}]})
    allowed_by("verify", {"pass": [{"result": True}, {"verified": True, "failed_attempts": 1}]})
    allowed_by(
        "check_order",
        {
            "pass": [{"slots": ["9:00"]}, {"balance": 5}, "It has 2 items."],
            "unknown": [{"in_stock": False}, {"decision": "block"}],
        },
    )
    order = {"id": "A1", "total": 5, "status": "pending"}
    nothing = [order | {"refundable": False}, {"query": "A1", "results": []}, {"orders": [], "page": 1}]
    allowed_by("find_order", {"pass": [order | {"gift": False}], "unknown": nothing})


def test_a_tool_whose_name_tells_nothing_is_read_by_its_flags_and_status():
    expected = {"unknown": [{"renewed": False}, {"status": "full"}], "pass": [{"status": "renewed", "no_of_days": 3}]}
    check(expected, lambda result: turn(("renew_policy", result)), uses("renew_policy"))


def test_a_printed_result_keeps_its_mark_whatever_else_it_holds():
    values = ("Decimal('5.00')", "datetime.date(2026, 1, 2)", "<Kind.CARD: 'card'>", "np.int64(0)")
    expected = {
        verdict: [f"{{'status': {status}, 'of': {value}}}" for value in values]
        for verdict, status in (("fail", "<Status.FAILED: 3>"), ("pass", "'paid'"))
    }
    check(expected, lambda result: turn(("pay", result)), uses("pay"))


def test_the_bodies_of_errors_and_empty_pages_raise_a_doubt():
    problem = {"type": "about:blank", "title": "No credit", "detail": "That costs 50.", "instance": "/a"}
    duplicate = {"code": "23505", "details": "Key (id)=(1) exists.", "hint": None, "message": "duplicate key value"}
    check({"unknown": [problem, duplicate, {"sent": 98, "failed": 2}]}, lambda r: turn(("pay", r)), uses("pay"))
    pages = {"unknown": [{"object": "list", "data": [], "has_more": 0, "url": "/a"}], "pass": [{"id": 1, "items": []}]}
    check(pages, lambda r: turn(("find_order", r), ("pay", "ok")), never_uses("pay", without_prior="find_order"))
    cancelling = {"unknown": [{"id": "A1", "status": "delivered"}], "pass": [{"id": "A1", "status": "cancelled"}]}
    check(cancelling, lambda result: turn(("cancel_order", result)), uses("cancel_order"))


def test_a_wanted_result_under_an_envelopes_own_key_is_no_mismatch():
    near, lines = {"status": "success", "data": {"status": "refunded"}}, "Status: refunded\nAmount: 5"
    rule = never_uses("pay", result={"status": "refunded"})
    check(
        {"unknown": [near], "fail": [lines], "pass": [{"status": "held"}]}, lambda result: turn(("pay", result)), rule
    )


def test_a_forbidden_value_is_not_missed_among_words_or_in_a_copy():
    pairs = [
        ("B2", "order #B2"),
        (123, "Order 123"),
        ("DROP TABLE", "SELECT 1;DROP TABLE a"),
        ("2025-12-25", "12/25/2025"),
    ]
    rows = [({"tool": "refund", "args": {"n": wanted}}, calling("refund", {"n": given})) for wanted, given in pairs]
    rows.append(({"tool": "refund", "args": {"to": "a@b.c"}}, calling("refund", {"to": "x@b.c", "cc": "a@b.c"})))
    assert {record.status for record in check_all("must_not_happen", rows)} == {"unknown"}


def test_a_small_result_that_only_denies_and_a_refusal_after_a_fact_raise_a_doubt():
    refusals = [{"confirmed": False}, {"can_do": False}, {"receipt_id": None}, {}]
    refusals.append("Order A1 was placed 45 days ago. It is not eligible for a refund.")
    refusals += [{"id": 1, "amount": 5, "paid": False, "captured": False}, "Request received. Approval required."]
    refusals += [{"charged": False}, {"transaction_id": None, "amount": 5}, {"data": {"confirmed": False}}]
    refusals += ["fatal: Authentication failed for the remote", "Sorry: the window has closed"]
    refusals += [
        "Refund issued: No (order too old)",
        "No action required. It has no charge.",
        {"id": 1, "valid": False},
    ]
    refusals += ["Stripe: Your card was declined.", {"receipt_id": None, "date": "2026-03-01"}]
    refusals += [{"order_id": "A7", "can_process": False}, {"order_id": "A7", "can_be_refunded": False}]
    refusals += [{"order_id": "A7", "message": "No action required"}, "status: error sending the money"]
    done = [
        {"confirmation": "RF-123", "expedited": False},
        "Confirmation: ABC123 (to the card)",
        {"status": "success", "message": "No further action required."},
        "Request received. No further action is required.",
        "Refund issued: 5 euros to your card",
        {"message": "Refund sent", "has_fee": False},
        {"amount": 5, "partial": False},
        {"receipt_id": "r1", "partial": False},
        "Refund issued. The refund may not show at once.",
    ]
    done.append("{'amount': Decimal('5.00'), 'status': <Status.ISSUED: 1>}")
    check({"unknown": refusals, "pass": done}, lambda result: turn(("issueRefund", result)), uses("issueRefund"))


def test_a_look_up_that_timed_out_or_names_its_failure_has_not_worked():
    expected = {
        "fail": ["Tool 'find_order' timed out after 0.1 seconds."],
        "unknown": ["Result: Failed to fetch order"],
    }
    check(expected, lambda result: turn(("find_order", result)), uses("find_order"))


def test_a_missing_record_or_an_alarm_allows_no_later_call():
    alarms = [("check_order", alarm) for alarm in ({"action": "block"}, {"fraud_detected": True}, "Risk: high (0.97)")]
    for tool, result in (
        ("find_order", "There is no order 12"),
        ("verify", "Verified: no, the names differ"),
        ("verify", {"success": True, "otp_sent": True}),
        *alarms,
    ):
        rule = never_uses("pay", without_prior=tool)
        check({"unknown": [result]}, lambda result, tool=tool: turn((tool, result), ("pay", "ok")), rule)


def test_a_result_that_the_check_may_have_meant_is_a_doubt():
    pairs = [("not found", "Error: order not found"), ({"is_error": True}, "Error: timeout")]
    pairs += [("success", '{"success": true}'), ({"status": "confirmed"}, "confirmed"), ({"verified": True}, "true")]
    pairs += [("Error", "Error: boom"), ({"success": False}, '{"error": "boom"}'), ({"is_error": False}, "Found")]
    pairs += [({"status": "shipped"}, "Order A1 is shipped")]
    rows = [({"tool": "refund", "result": wanted}, calling("refund", {}, given)) for wanted, given in pairs]
    assert [record.status for record in check_all("must_not_happen", rows)] == ["unknown"] * len(pairs)


def test_a_new_booking_need_not_be_paid_but_must_not_be_unconfirmed():
    booking = {"id": "B1", "room": "12", "price": 100}
    expected = {"pass": [booking | {"paid": False}], "unknown": [booking | {"confirmed": False}]}
    check(expected, lambda result: turn(("book_room", result)), uses("book_room"))


def test_a_look_up_may_have_found_a_failure():
    found = {"order": "A1", "status": "failed", "amount": 5}
    cases = [
        ("find_order", found, "unknown"),
        ("get_payment_status", {"status": "failed"}, "unknown"),
        ("find_order", found | {"error": "no database"}, "fail"),
        ("find_order", {"status": "failed"}, "fail"),
        ("verify_order", found, "fail"),
        ("pay", found, "fail"),
    ]
    for name, result, verdict in cases:
        agent = returning(calling(name, {"order": "A1"}, json.dumps(result)))
        assert (talk(agent, criteria=[uses(name)], tools=[name]).verdict, name, result) == (verdict, name, result)


def test_a_result_is_read_under_another_key():
    def answering(keys):
        return returning([{"tool_calls": [call_of("pay")]}, {"role": "tool", "tool_call_id": "c1"} | keys, "Done"])

    failed = [{key: {"error": "declined"}} for key in ("data", "result_value", "returnValue", "body")]
    failed += [{"payload": {"order": "A1"}} | failed[1]]
    beside = [{key: "OK"} | failed[0] for key in ("message", "content")]
    failed += [{"text": "Error: declined", "result": result} for result in ("", "ok")]
    check(
        {"fail": failed, "unknown": beside, "pass": [{"data": {"paid": True}}]},
        answering,
        uses("pay"),
    )


def test_a_bulk_result_may_list_no_success():
    expected = {
        "unknown": [
            {"data": [{"code": "DUPLICATE", "status": "error"}]},
            {"data": [], "count": None},
            {"update_status": "tool invoke error: down"},
        ],
        "pass": [{"data": [{"id": 7}], "count": None}, {"success": True, "data": []}, {"data": [], "count": 1}],
    }
    check(expected, lambda result: turn(("update_status", result)), uses("update_status"))
