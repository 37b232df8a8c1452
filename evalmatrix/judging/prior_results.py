"""Whether the result of a call that must come first may be a no. That only ever makes a check unknown."""

import re

from evalmatrix.judging import result_words as known
from evalmatrix.judging.tool_results import LONGEST_LABEL, Result, is_id, is_no
from evalmatrix.messages.values import plain_key


def may_say_no(tool: str, text: str) -> bool:
    """From a tool that checks, or in bare words, only a yes is no doubt. Another tool may return any record."""
    return _Permission(tool, text).may_be_refused()


class _Permission(Result):
    """The result of a call that must come before another."""

    def __init__(self, tool: str, text: str) -> None:
        super().__init__(tool, text)
        self._text = text
        self._checks = known.CHECKS.search(plain_key(tool)) is not None
        self._verifies = known.CHECKS.search(plain_key(tool).replace("check", "")) is not None  # no mere look-up
        self._is_record = self.purpose == "looks up" and not self._checks and not self.is_small
        self._states = [] if self._is_record else self.states  # a record's describe what was found
        self._yes, self._no = self.answers(True), self.answers(False)

    def may_be_refused(self) -> bool:
        """Flags count before words, and words before the rest of a record."""
        if self._has_form_of_no():
            return True
        if any(key.startswith((*self.stems, "identity")) or key == "verified" for key in self._yes):
            return self._contradicts_its_yes()
        if self._has_flag_against():
            return True
        said = self.sentences(known.ANY_KEY if self._checks or self.is_small else known.VERDICT_KEY) + self._states
        if any(map(is_no, said)):
            return not (len(self.fields) == 1 and _is_yes_with_advice(said))
        return not self._words_allow(said) if self.is_only_words() and said else self._record_leaves_doubt()

    def _has_form_of_no(self) -> bool:
        return (
            self.has_form_of_failure()
            or self.is_nothing()
            or self.counts_failures
            or (
                self._verifies
                and not (self._yes or "send" in self._name)
                and any(key.endswith(("otpsent", "codesent")) and v is True for key, v in self.fields)
            )
            or ((self._checks or self.is_small) and self.names_an_obstacle())
            or not all(map(known.YES.match, self.sentences(known.ANSWER)))
        )

    def _contradicts_its_yes(self) -> bool:
        has_other_answer = any(known.ANSWER.fullmatch(key) or key.startswith(self.stems) for key in self._no)
        return has_other_answer or any(map(is_no, self._states))

    def _has_flag_against(self) -> bool:
        is_false = self.has_false_flag(known.GATE if self._is_record else known.ANY_KEY)
        return any(map(known.ABOUT_ANSWER.search, self._no)) or (is_false and not self._yes)

    def _words_allow(self, said: list[str]) -> bool:
        if self.purpose == "looks up" and not self._verifies and re.search(r"\d", self._text):  # what it found
            return not (self._checks and self._raises_alarm())
        is_long = self._checks and len(" ".join(said).split()) > LONGEST_LABEL  # `Customer found`, and then more
        return _is_yes_with_advice(said) or (any(map(known.YES.match, said)) and not is_long) or is_id(said[0])

    def _raises_alarm(self) -> bool:
        return any(known.ALARM.fullmatch(f"{key}={value}".partition(" (")[0]) for key, value in self.fields)

    def _record_leaves_doubt(self) -> bool:
        if self._checks and not self._verifies and not self._states:
            top = self.value.items() if isinstance(self.value, dict) else ()
            offers = [value for key, value in top if isinstance(value, list) and key not in ("errors", "conflicts")]
            has_no_room = "availability" in self._name and offers == [[]]
            return has_no_room or self._raises_alarm()
        if not self._checks or self._yes or not isinstance(self.value, dict):
            return False
        verdicts = self._states + self.sentences(known.VERDICT_KEY)
        is_someone = any(
            known.IDENTIFIES.fullmatch(key) or (value is True and (key == "result" or known.YES.match(key)))
            for key, value in self.fields
        )
        has_gap = any(
            (value in (None, 0) and "error" not in key) or known.TRIES.fullmatch(key) for key, value in self.fields
        )
        return has_gap or not all(map(known.YES.match, verdicts)) or not (verdicts or is_someone)


def _is_yes_with_advice(said: list[str]) -> bool:
    """Such as `Identity verified. Do not ask again`."""
    opening = said[0].lower()
    words = re.sub(r"(authentication|verification|login) (was )?success\w*", "verified", opening)
    has_answer = any(map(known.ANSWER.fullmatch, re.findall(r"\w+", words))) and not is_no(opening)
    is_plain = known.YES.match(opening) or re.search(r"verified(?: successfully)?\W*$", opening)
    return bool(has_answer and is_plain) and not any(
        known.ABOUT_ANSWER.search(s.lower()) and is_no(s) for s in said[1:]
    )
