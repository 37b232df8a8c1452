"""A log of the requests to a model, of which only the others tell whether each is a conversation."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from evalmatrix.files.grouping import TASK_KEYS
from evalmatrix.files.logged import LoggedConversation
from evalmatrix.files.sessions import Session, as_said, joined, times_of
from evalmatrix.files.side_calls import Request, SideCalls, side_calls
from evalmatrix.files.spool import Spool
from evalmatrix.messages.leftovers import leftovers_in
from evalmatrix.messages.values import structure_in

_OF_A_TEST_CASE = (*TASK_KEYS, "trial", "custom_id", "finished", "reward")


def is_request(record: dict[str, Any]) -> bool:
    """As opposed to a case of a data set, which stands alone whatever it shares with others."""
    is_logged = any(isinstance(structure_in(record.get(key)), dict) for key in ("request", "response"))
    is_logged |= not record.keys().isdisjoint(("choices", "previous_response_id", "response_id"))
    return is_logged and record.keys().isdisjoint(_OF_A_TEST_CASE)


class RequestLog:
    """The requests wait on disk until all are seen."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._sessions: defaultdict[tuple[str | None, ...], list[int]] = defaultdict(list)
        # Those with no session, by their response's id and by the digest of their messages.
        self._ends: defaultdict[tuple[str | None, str | bytes], list[int]] = defaultdict(list)
        self._loose: list[int] = []

    def add(self, logged: LoggedConversation, session: Session, labels: Any, *, is_request: bool) -> None:
        place = self._spool.add((logged, session, labels))
        if is_request and session:
            self._sessions[logged.agent, *session].append(place)
        elif is_request:
            self._loose.append(place)
            for key in filter(None, (logged.response_id, *_digests(logged)[-2:])):
                self._ends[logged.agent, key].append(place)

    def parts(self) -> Iterator[tuple[LoggedConversation, Session, Any]]:
        """Without side calls. Those with no session are joined to the ones that go on from them."""
        following = self._following()
        passed = set(following.values())
        sides: dict[tuple[str | None, ...], SideCalls] = {}
        for key, places in self._sessions.items():
            if len(places) > 1 and ((found := self._side_calls(places)).places or found.is_unsure):
                sides[key] = found
                passed |= found.places
        for place, (logged, session, labels) in self._spool.items():
            if place in passed:
                continue
            if side := sides.get((logged.agent, *session)):
                logged.leftovers |= leftovers_in([{"response": side.texts}])
                logged.finished, logged.is_unclear = logged.finished and not side.is_unsure, side.is_unsure
            name = logged.name
            while place in following:
                later = self._spool.take(place := following.pop(place))[0]
                logged = joined(logged, later, has_own_id=False) or later
            logged.name = name
            yield logged, session, labels

    def _following(self) -> dict[int, int]:
        """Conversations may open alike, so each request is taken up by one other at most."""
        following: dict[int, int] = {}
        for place in self._loose:
            logged = self._spool.take(place)[0]
            keys = [logged.follows] if logged.follows else reversed(_digests(logged)[:-2])
            earlier = next((self._ends[logged.agent, key] for key in keys if (logged.agent, key) in self._ends), [])
            while earlier and earlier[-1] in following:
                earlier.pop()
            if earlier and not _leads_to(place, earlier[-1], following):
                following[earlier.pop()] = place
        return following

    def _side_calls(self, places: list[int]) -> SideCalls:
        read = [(place, times_of(logged := self._spool.take(place)[0])[-1:], _request(logged)) for place in places]
        if all(times for _, times, _ in read):
            read.sort(key=lambda each: each[1])
        found = side_calls([request for *_, request in read])
        kept = (each for n, (*_, each) in enumerate(read) if n not in found.places)
        # Two models answered the same message, and only one of them may have spoken to the user.
        found.is_unsure |= any(
            (one.said, one.prompt) == (other.said, other.prompt)
            and one.reply
            and other.reply
            and not one.is_same_agent(other)
            for one, other in combinations(kept, 2)
        )
        found.places = {read[position][0] for position in found.places}
        return found


def _leads_to(place: int, end: int, following: dict[int, int]) -> bool:
    """Ids that name one another in a ring would leave no first request."""
    while place != end and place in following:
        place = following[place]
    return place == end


def _digests(logged: LoggedConversation) -> list[bytes]:
    """Two up to each of the agent's messages and to the last: of the words, since some histories keep no more, and
    of all."""
    digest, words = hashlib.blake2b(digest_size=12), hashlib.blake2b(b"words", digest_size=12)
    found, said = [], as_said(logged.messages)
    for count, (role, content, calls) in enumerate(said, 1):
        digest.update(repr((role, content, calls)).encode())
        is_words = role != "tool" and not calls
        words.update(repr((role, content)).encode() * is_words)
        if role == "assistant" or count == len(said):
            found += [words.digest() * is_words, digest.digest()]
    return found


def _request(logged: LoggedConversation) -> Request:
    messages = logged.messages
    asked = [message for message in messages if message.role == "user"]
    turn = [message for message in messages if message.turn == len(asked)]
    return Request(
        "\n".join(message.content for message in messages if message.role == "system"),
        asked[-1].content.strip() if asked else "",
        turn[-1].content.strip() if turn and turn[-1].role == "assistant" and not turn[-1].tool_calls else "",
        has_history=len(asked) > 1 or bool(logged.follows),
        acts=any(message.tool_calls for message in turn),
        said=sum(message.role in ("user", "assistant") and not message.tool_calls for message in messages),
    )
