"""The judge models of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gmsa_jax.clients import Case, Judge


@dataclass(frozen=True)
class JudgePanel:
    """Judges that answer the same questions.

    Args:
        judges: The judges, by name.
        hidden_names: Names of the evaluated model. They are masked in all text that a judge receives.
    """

    judges: Mapping[str, Judge]
    hidden_names: Sequence[str] = ()

    def ask(
        self, question: str, choices: Sequence[str], materials: Sequence[Mapping[str, str]]
    ) -> list[dict[str, Any]]:
        """Return `{judge name: {"verdict": choice or None, "raw": text}}` for each material.

        Args:
            question: The question to answer about each material.
            choices: The valid verdicts.
            materials: Named texts to judge, such as `{"request": ..., "reply": ...}`.
        """
        cases = [Case(material, self.hidden_names) for material in materials]
        answers = {name: judge.ask(question, choices, cases) for name, judge in self.judges.items()}
        return [
            {name: {"verdict": judged[index].verdict, "raw": judged[index].raw} for name, judged in answers.items()}
            for index in range(len(cases))
        ]
