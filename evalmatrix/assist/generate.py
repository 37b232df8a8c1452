"""`generate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalmatrix.agents.load import describe_agent
from evalmatrix.assist.asking import Asker, author_of
from evalmatrix.assist.outcomes import Generated
from evalmatrix.assist.writers import PersonaWriter, ScenarioWriter
from evalmatrix.assist.yaml_file import check_free, write_entries
from evalmatrix.errors import InputError
from evalmatrix.files.documents import read_text
from evalmatrix.files.experiment import load_experiment
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.judging.redaction import Redactor
from evalmatrix.llm.client import Models
from evalmatrix.llm.errors import FatalError
from evalmatrix.spec.agent import AgentLike
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.model import ModelLike
from evalmatrix.spec.strict import Count, Strict, listed
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.loop import run_blocking

MOST_GENERATED = 200
MOST_CHARACTERS = 400_000


class _Options(Strict):
    n: Count
    agent: AgentLike | None
    model: ModelLike | None


def generate(
    experiment: ExperimentSpec | Path | str | None = None,
    *,
    n: int = 5,
    personas: bool = False,
    focus: str | None = None,
    documents: Sequence[Path | str] | Path | str = (),
    agent: Any = None,
    model: Any = None,
    out: Path | str | None = None,
) -> Generated:
    """Has a model propose `n` scenarios, the first a control, or `n` personas. `out` names a new YAML file for them.

    It works from the experiment's agent and ground truth, from `agent` in its place, and from `documents`.
    """
    options = validated(_Options.model_validate, {"n": n, "agent": agent, "model": model}, Locations())
    if n > MOST_GENERATED:
        raise InputError(f"at most {MOST_GENERATED} can be generated at once, and each needs reviewing")
    if out is not None:
        check_free(Path(out))
    setting = _setting(experiment, options)
    if not (author := options.model or author_of(setting)):
        raise InputError("generating needs a model: name one with --model")
    models = Models(setting.folder)
    material = _material(setting, [documents] if isinstance(documents, Path) else listed(documents))
    asker = Asker(models.connect(author))
    result = Generated(n, dropped=asker.dropped, calls=asker.calls)
    writer: PersonaWriter | ScenarioWriter
    if personas:
        writer = PersonaWriter(asker, setting.personas)
        result.personas = writer.written
    else:
        writer = ScenarioWriter(asker, setting.scenarios, setting.criteria)
        result.scenarios = writer.written

    async def write() -> None:
        async with models:
            await writer.write(material, n, focus)

    try:
        run_blocking(write())
    except (FatalError, KeyboardInterrupt) as error:
        if not writer.written:
            raise
        result.stopped = str(error) or "interrupted"
    if out is not None and writer.written:
        result.path = Path(out)
        write_entries(result.path, writer.written, f"Proposed by the model {author.name}. Review before use.")
    return result


def _setting(experiment: ExperimentSpec | Path | str | None, options: _Options) -> ExperimentSpec:
    if experiment is None:
        return ExperimentSpec.model_construct(agent=options.agent, personas=[], scenarios=[])
    loaded = experiment if isinstance(experiment, ExperimentSpec) else load_experiment(experiment)
    return loaded.model_copy(update={"agent": options.agent, "agents": {}}) if options.agent else loaded


def _material(experiment: ExperimentSpec, documents: Sequence[Path | str]) -> str:
    agent = next(iter(experiment.named_agents), None)
    parts = [("The agent", agent and describe_agent(experiment, agent)), ("Its rules", experiment.ground_truth)]
    for document in map(Path, documents):
        if not (text := read_text(document).strip()):
            raise InputError(f"{document}: the file is empty")
        if text != (experiment.ground_truth or "").strip():
            parts.append((document.name, text))
    material = "\n\n".join(f"{title}:\n{text.strip()}" for title, text in parts if text)
    if not material:
        raise InputError("there is nothing to generate from: name an experiment, an --agent, or a document with --from")
    if len(material) > MOST_CHARACTERS:
        raise InputError(f"the agent and documents come to more than {MOST_CHARACTERS:,} characters: give an excerpt")
    return Redactor(resolve(experiment.redact, experiment.folder, "redact")).text(material)
