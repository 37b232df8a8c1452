"""Gives a log's keys and speakers our names, from their usual titles or from `--map`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from evalmatrix.errors import InputError, suggest
from evalmatrix.files.exchanges import EARLIER_KEYS, HISTORY_KEYS, INPUT_KEYS, OUTPUT_KEYS, history_key
from evalmatrix.files.grouping import is_session_key
from evalmatrix.files.log_fields import TIME
from evalmatrix.files.tables import column_name
from evalmatrix.messages.dialects import is_message, speaker_of
from evalmatrix.messages.values import plain_key, structure_in
from evalmatrix.text import as_cell

Record = dict[str, Any]

_OF_A_MESSAGE = ("role", "content", "tool", "arguments", "tool_calls", "tool_call_id", "timestamp", "latency_ms")
_OF_A_RECORD = (
    *("messages", "input", "output", "conversation_id", "task_id", "trial", "agent", "goal", "reward"),
    *("ground_truth", "cost", "tags", "error"),
)
_SPEAKERS = ("user", "assistant", "system")
_IGNORE, _ANY_OTHER = "ignore", "*"

_WHO = ("sender", "author", "speaker", "actor", "participant", "from", "who", "party", "source", "sent_by")
ROLE_TITLES = (
    *(f"{who}{ending}" for who in _WHO for ending in ("", "_type", "_role")),
    *("user_type", "message_type", "message_role", "message_sender"),
)
_CONTENT_TITLES = (
    *("content", "text", "message", "utterance", "body", "msg", "comment"),
    *("message_text", "message_content", "message_body", "text_content", "utterance_text"),
)
_ARGUMENT_TITLES = ("arguments", "args", "tool_args", "tool_arguments", "tool_input", "parameters", "params")
_RESULT_TITLES = ("result", "tool_result", "tool_output", "tool_response", "observation")
_MARK_TITLES = tuple(f"{start}{mark}" for start in ("", "tool_") for mark in ("error", "is_error", "success", "status"))
_INPUT_TITLES = (
    *(
        f"{who}_{what}"
        for who in ("user", "customer", "human", "client", "visitor")
        for what in ("message", "msg", "query", "question", "text", "input", "prompt", "utterance")
    ),
    "input_text",
)
_OUTPUT_TITLES = (
    *(
        f"{who}_{what}"
        for who in ("bot", "chatbot", "agent", "assistant", "ai", "model", "llm", "gpt")
        for what in ("response", "reply", "answer", "message", "msg", "text", "output", "utterance")
    ),
    *("output_text", "response_text", "bot"),
)
_OURS = {plain_key(key): key for key in (*_OF_A_RECORD, "role", "content", *INPUT_KEYS, *OUTPUT_KEYS, *HISTORY_KEYS)}
_USUAL_SPEAKERS = (
    (re.compile(r"client|caller|visitor|guest|enduser|requester|usr"), "user"),
    (
        re.compile(r"(support|virtual|ai)(agent|assistant|bot)?|chatbot|operator|rep|representative|advisor"),
        "assistant",
    ),
)
_HOLDERS = ("metadata", "meta", "extra", "responsemetadata", "functioncall", "toolcall", "toolcalls", "error")
_MISSING: Any = object()
_DEEPEST = 3
_OF_A_REQUEST = ("request", "body", "headers", "config", "configurable", "response")


class Titles:
    def __init__(self, given: Sequence[str] | Mapping[str, str] | str | None = None) -> None:
        """Each of `given` is `FIELD=PATH`, `SPEAKER=NAME` or `ignore=PATH`."""
        if isinstance(given, Mapping):
            given = [f"{name}={path}" for name, path in given.items()]
        self._paths: dict[str, str] = {}
        self._speakers: dict[str, str] = {}
        self._ignored: list[str] = []
        self._found: set[str] = set()
        known = (*_OF_A_MESSAGE, *_OF_A_RECORD, *_SPEAKERS, _IGNORE)
        for text in [given] if isinstance(given, str) else given or ():
            name, _, value = (part.strip() for part in text.partition("="))
            if not value:
                raise InputError(f"--map: expected FIELD=PATH, such as content=body.text, not {text!r}")
            if name not in known:
                raise InputError(f"--map: there is no field {name!r}. {suggest(name, known)}")
            if name == _IGNORE:
                self._ignored.append(value)
            elif name in _SPEAKERS:
                self._speakers[value.casefold()] = name
            elif self._paths.setdefault(name, value) != value:
                raise InputError(f"--map: `{name}` is named twice")

    @property
    def named(self) -> list[str]:
        return list(self._paths)

    @property
    def columns(self) -> list[str]:
        """The titles by which a table's header is found."""
        mapped = (column_name(part) for path in self._paths.values() for part in (path, path.partition(".")[0]))
        usual = (*ROLE_TITLES, *_CONTENT_TITLES, *_INPUT_TITLES, *_OUTPUT_TITLES)
        return [*_OURS.values(), "id", "name", "session_id", "thread_id", "timestamp", *usual, *mapped]

    def applied(self, record: Any) -> Any:
        if isinstance(record, list):
            record = {"messages": record}
        if not isinstance(record, dict):
            return record
        record = _unflattened(self._mapped(record, _OF_A_RECORD))
        record = _with_session(_respelt(record))
        if not history_key(record) and not record.keys() & {"input", "request", "role"}:
            record = _with_nested_messages(record)
        if key := history_key(record):
            record = record | {key: [message for item in structure_in(record[key]) for message in self._messages(item)]}
            return self._mapped(record, [name for name in ("timestamp", "latency_ms") if name in self._paths])
        for key in filter(record.__contains__, EARLIER_KEYS):
            if isinstance(earlier := structure_in(record[key]), list):
                record = record | {key: [message for item in earlier for message in self._messages(_as_turn(item))]}
        return _with_input_and_output(self._message(record))

    def refuse_unfound(self, keys: Sequence[str]) -> None:
        """Once all is read. A misspelt path must not go unnoticed."""
        for name, path in (*self._paths.items(), *((_IGNORE, path) for path in self._ignored)):
            if path not in self._found:
                raise InputError(f"--map {name}={path}: no record has {path!r}. {suggest(path, keys)}")

    def _mapped(self, record: Any, names: Sequence[str]) -> Any:
        if not self._paths and not self._ignored:
            return record
        taken, rest = {}, record
        for name, path in (
            *((n, self._paths[n]) for n in names if n in self._paths),
            *(("", p) for p in self._ignored),
        ):
            if (value := split_at(record, path)[0]) is not _MISSING:
                taken[name], rest = value, split_at(rest, path)[1]
                self._found.add(path)
        taken.pop("", None)
        return rest | taken

    def _messages(self, item: Any) -> list[Any]:
        """An item in a list of messages may be a whole turn, or a text under the name of its speaker."""
        item = self._message(item)
        if not isinstance(item, dict) or "role" in item or is_message(item):
            return [item]
        if len(item) == 1 and (speaker := self.speaker(*item)):
            return [{"role": speaker, "content": next(iter(item.values()))}]
        turn = _with_input_and_output(self._mapped(item, ("input", "output")))
        asked, answered = ([key for key in keys if key in turn] for keys in (INPUT_KEYS, OUTPUT_KEYS))
        if len(asked) != 1 or len(answered) != 1 or not isinstance(turn[asked[0]], str):
            return [item]
        reply = _renamed({key: value for key, value in turn.items() if key != asked[0]}, answered[0], "content")
        return [{"role": "user", "content": turn[asked[0]]}] * bool(turn[asked[0]]) + [reply | {"role": "assistant"}]

    def _message(self, message: Any) -> Any:
        if isinstance(message, list) and "role" in self._paths:  # such as a speaker and a text, as a pair
            message = {str(index): part for index, part in enumerate(message)}
        if not isinstance(message, dict):
            return message
        message = self._mapped(message, _OF_A_MESSAGE)
        if "role" not in message and not is_message(message):
            message = self._with_role(_respelt(message))
        if "role" not in message:
            return message
        if (self._speakers or not speaker_of(message)) and (speaker := self.speaker(message["role"], any_other=True)):
            message = message | {"role": speaker}
        if not message.keys() & {"content", "parts", "text", "message"} and (
            titles := _among(tuple(message), _CONTENT_TITLES)
        ):
            message = _renamed(message, _only(titles, "content"), "content")
        return _with_named_call(message) if len(message) > 2 else message

    def _with_role(self, message: Record) -> Record:
        keys = tuple(message)
        if not (_among(keys, _CONTENT_TITLES) or "tool_calls" in keys) or _among(keys, (*OUTPUT_KEYS, *_OUTPUT_TITLES)):
            return message  # a row with a reply holds a whole turn, whoever its `sender` is
        titles = _among(keys, ROLE_TITLES)
        named = {key: speaker for key in titles if (speaker := self.speaker(message[key]))}
        if len(set(named.values())) > 1:
            _only(list(named), "role")
        # A speaker who is not known is refused later, by name.
        if found := list(named) or _among(keys, _WHO[:4]) or (titles if self._speakers else []):
            return _renamed(message, found[0], "role")
        present = {self._speakers[key.casefold()] for key in keys if key.casefold() in self._speakers and message[key]}
        return message | {"role": present.pop()} if len(present) == 1 else message

    def speaker(self, name: Any, *, any_other: bool = False) -> str | None:
        text = str(as_cell(name)).strip().casefold()
        usual = (speaker for names, speaker in _USUAL_SPEAKERS if names.fullmatch(plain_key(text[:40])))
        other = self._speakers.get(_ANY_OTHER) if any_other and text else None
        return self._speakers.get(text) or speaker_of({"role": text}) or next(usual, other)


def _as_turn(item: Any) -> Any:
    """A pair of texts is a whole turn to Alpaca and Gradio, and a speaker with a message to LangChain."""
    match item:
        case [str() as first, str() as second]:
            return (
                {"role": first, "content": second}
                if speaker_of({"role": first})
                else {"input": first, "output": second}
            )
    return item


@lru_cache(maxsize=1024)
def _among(keys: tuple[str, ...], titles: tuple[str, ...]) -> list[str]:
    plain = set(map(plain_key, titles))
    return [key for key in keys if plain_key(key) in plain]


def _only(titles: Sequence[str], name: str) -> str:
    if len(titles) > 1:
        raise InputError(f"`{titles[0]}` or `{titles[1]}` may be the {name}: name one, as in --map {name}={titles[0]}")
    return titles[0]


def _renamed(record: Record, old: str, new: str) -> Record:
    return {new if key == old else key: value for key, value in record.items()}


@lru_cache(maxsize=1024)
def _spellings(keys: tuple[str, ...]) -> dict[str, str]:
    return {key: ours for key in keys if (ours := _OURS.get(plain_key(key))) and ours not in keys}


def _respelt(record: Record) -> Record:
    ours = _spellings(tuple(record))
    return {ours.get(key, key): value for key, value in record.items()} if ours else record


def _unflattened(record: Record) -> Record:
    """As it was before `pandas.json_normalize`, for the keys that have a meaning of their own."""
    dotted = [key for key in record if "." in key and plain_key(key.partition(".")[0]) in _HOLDERS]
    if not dotted:
        return record
    nested: Record = {}
    for key in (key for key in dotted if record[key] not in (None, "")):
        *parents, last = key.split(".")
        holder = nested
        for parent in parents:
            if not isinstance(holder.get(parent), dict):
                holder[parent] = {}
            holder = holder[parent]
        holder[last] = record[key]
    listed = {key: list(value.values()) if all(map(str.isdigit, value)) else value for key, value in nested.items()}
    return {key: value for key, value in record.items() if key not in dotted} | listed


def _with_session(record: Record) -> Record:
    """Many loggers keep the conversation's id and the time among the metadata. Their `thread` is no conversation."""
    if re.fullmatch(r"MainThread|Thread-.*", str(record.get("thread"))):
        record = {key: value for key, value in record.items() if key != "thread"}
    for holder in filter(
        record.__contains__, ("metadata", "meta", "extra", "context", "properties", "attributes", "config")
    ):
        if isinstance(inner := structure_in(record[holder]), dict):
            for fits in (is_session_key, _is_moment) if holder in ("metadata", "meta", "extra") else (is_session_key,):
                record = record if any(map(fits, record)) else record | {k: v for k, v in inner.items() if fits(k)}
    if not record.keys().isdisjoint(_OF_A_REQUEST) and not any(map(is_session_key, record)):
        record = record | dict(islice(_sessions_in_request(record), 1))
    return record


def _sessions_in_request(data: Record) -> Iterator[tuple[str, Any]]:
    for holder in _OF_A_REQUEST:
        if not isinstance(inner := structure_in(data.get(holder)), dict):
            continue
        for key, value in inner.items():
            if holder == "response" and "ticket" in key.lower():
                continue  # one that the agent opened
            name = "conversation_id" if key == "conversation" else re.sub("(?i)^(x|helicone)-", "", key)
            value = value.get("id") if key == "conversation" and isinstance(value, dict) else value  # OpenAI's
            if isinstance(value, str | int) and value and is_session_key(name):
                yield name, value
        yield from _sessions_in_request(inner | {"body": inner.get("body") or inner.get("metadata")})


def _is_moment(key: str) -> bool:
    """A bare `date` or `time` in the metadata may be that of a booking."""
    return key not in ("date", "time") and TIME.fullmatch(plain_key(key)) is not None


def _with_input_and_output(record: Record) -> Record:
    if "role" in record and speaker_of(record):
        return record
    for name, ours, usual in (("input", INPUT_KEYS[:7], _INPUT_TITLES), ("output", OUTPUT_KEYS[:5], _OUTPUT_TITLES)):
        if not record.keys() & set(ours) and (titles := _among(tuple(record), usual)):
            record = _renamed(record, _only(titles, name), name)
    return record


def _with_named_call(message: Record) -> Record:
    """An agent's row may name its tool in one cell. The arguments are in another, or stand in place of its words."""
    keys = tuple(message)
    title = next((key for key in _among(keys, ("tool", "tool_name")) if message[key]), None)
    if not title or not re.fullmatch(r"[\w.-]+", str(message[title])) or message.get("tool_calls"):
        return message
    if speaker_of(message) != "assistant" or plain_key(message[title]) in ("none", "null", "nan", "false", "no", ""):
        return message
    columns, results, marks = (_among(keys, titles) for titles in (_ARGUMENT_TITLES, _RESULT_TITLES, _MARK_TITLES))
    holders = (*columns, *_among(keys, _CONTENT_TITLES))
    holder = next((key for key in holders if isinstance(structure_in(message[key]), dict)), "")
    holder = holder or next((key for key in columns if message[key]), "")
    call = {"name": message[title], "arguments": structure_in(message[holder]) if holder else {} if columns else None}
    if results or marks:
        call |= {key: message[key] for key in marks} | {"result": next(filter(None, map(message.get, results)), "")}
    taken = (title, holder, *results, *marks)
    return {key: value for key, value in message.items() if key not in taken} | {"tool_calls": [call]}


def split_at(data: Any, path: str) -> tuple[Any, Any]:
    """The value at a dotted path, and the data without it."""
    data, (head, _, rest) = structure_in(data), path.partition(".")
    if isinstance(data, list):
        data = {str(index): item for index, item in enumerate(data)}
    if not isinstance(data, dict):
        return _MISSING, data
    for wanted, below in ((path, ""), (head, rest)):
        spellings = (plain_key(wanted), plain_key(column_name(wanted)))
        key = wanted if wanted in data else next((key for key in data if plain_key(key) in spellings), None)
        if key is not None and not below:
            return data[key], {other: value for other, value in data.items() if other != key}
        if key is not None and (found := split_at(data[key], below))[0] is not _MISSING:
            return found[0], data | {key: found[1]}
    return _MISSING, data


def leaves(data: Record, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value := structure_in(value), dict) and depth > 1:
            yield from ((f"{key}.{path}", leaf) for path, leaf in leaves(value, depth - 1))
        else:
            yield key, value


def _with_nested_messages(record: Record) -> Record:
    """A record with no conversation of its own may hold one list of messages under any key."""
    paths = [path for path, value in leaves(record) if isinstance(value, list) and any(map(_speaks, value))]
    if not paths or _among(tuple(record), (*INPUT_KEYS[:8], *OUTPUT_KEYS, *_OUTPUT_TITLES)) or is_message(record):
        return record
    messages, rest = split_at(record, _only(paths, "messages"))
    beside, others = split_at(rest, paths[0].rpartition(".")[0]) if "." in paths[0] else ({}, rest)
    # What stands beside the messages, such as their id or their context, belongs to the conversation too.
    return {**(rest if beside.keys() & others.keys() else others | beside), "messages": messages}


def _speaks(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    keys = tuple(item)
    is_turn = _among(keys, ("user", *_INPUT_TITLES)) and _among(keys, ("assistant", *_OUTPUT_TITLES))
    return is_message(item) or bool(is_turn) or any(speaker_of({"role": item[k]}) for k in _among(keys, ROLE_TITLES))
