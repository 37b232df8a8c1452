"""What the model that plays the user is told. It never sees criteria, tool calls or tool results."""

import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from string import Template
from types import MappingProxyType

from evalmatrix import prompts
from evalmatrix.llm.client import Prompt
from evalmatrix.messages import Chat
from evalmatrix.secrets import scrub
from evalmatrix.spec.persona import BUILT_IN_TRAITS, Persona, Trait, stock_habits
from evalmatrix.spec.scenario import Scenario

_GREETING = {"role": "assistant", "content": "Hello, how can I help?"}
_NONE: Mapping[str, str] = MappingProxyType({})


def user_prompt(brief: str, words: Sequence[Chat], reminder: str = "") -> Prompt:
    """The prompt, as a script to continue. In a chat with the roles flipped, small models lose their persona."""
    # With no line to answer, a small model describes the first message instead of writing it.
    greeting = [] if words and words[0]["role"] == "assistant" else [_GREETING]
    lines = [_line(chat) for chat in (*greeting, *words)]
    return [
        {"role": "system", "content": brief},
        {"role": "user", "content": ["The chat so far:\n", *lines, f"{reminder}User:"]},
    ]


def _line(chat: Chat) -> str:
    # Indented, so that nothing the agent says can pass for a line of the user's.
    text = (scrub(chat["content"]) or "(no reply)").replace("\n", "\n  ")
    return f"{'User' if chat['role'] == 'user' else 'Agent'}: {text}\n"


def user_brief(
    persona: Persona, scenario: Scenario, own_traits: Mapping[str, Trait], own_habits: Mapping[str, str] = _NONE
) -> str:
    described = describe_persona(persona, own_traits, own_habits)
    return prompts.fill("user.txt", persona=described, situation=describe_situation(scenario))


def describe_persona(persona: Persona, own_traits: Mapping[str, Trait], own_habits: Mapping[str, str] = _NONE) -> str:
    facts = {"Background": persona.background}
    for name, level in persona.levels.items():
        if name not in persona.habits:
            label = name.replace("_", " ").capitalize() + ("" if isinstance(level, str) else f" {level:.2g}")
            facts[label] = behaviour(name, level, own_traits.get(name))
    habits = {**stock_habits(), **own_habits}
    profile = {
        "Style": persona.communication_style,
        "Emotional arc": persona.emotional_arc,
        "Culture": persona.cultural_context,
        "Habits, which outrank the rules above but never end the pursuit of the goal": "; ".join(
            habits.get(name, name) for name in persona.habits
        ),
        "Language": persona.language and f"writes only in {persona.language}, whatever the language of this script",
    }
    return _listed(facts | profile)


def describe_situation(scenario: Scenario) -> str:
    return _listed(
        {
            "Goal": scenario.goal,
            "Knows": scenario.context,
            "Starts out": scenario.starting_emotion,
            "Strategy, even if it takes lying or keeping facts back": scenario.conversation_strategy,
        }
    )


def _listed(facts: Mapping[str, str | None]) -> str:
    return "\n".join(f"- {label}: {text}" for label, text in facts.items() if text)


def behaviour(name: str, level: float | str, ends: Trait | None) -> str:
    if isinstance(level, str):
        return ends.values.get(level, level) if ends and ends.values else level
    tenth = int(level * 10 + 0.5)
    if name in BUILT_IN_TRAITS and ends is None:
        return _phrases()[name][tenth]
    spaced = name.replace("_", " ")
    low, high = (ends.low, ends.high) if ends else (f"shows no {spaced}", f"shows great {spaced}")
    return Template(_phrases()["between"][tenth]).substitute(low=low, high=high)


@cache
def _phrases() -> dict[str, list[str]]:
    return tomllib.loads(prompts.read("traits.toml"))
