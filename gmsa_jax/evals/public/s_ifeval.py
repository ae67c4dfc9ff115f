"""S-IFEval (Mu et al. 2025): IFEval with the instructions moved to the system message."""

from typing import Any, Self

from pydantic import Field, model_validator

from gmsa_jax.data.conversations import Messages
from gmsa_jax.evals.public.base import PublicRow, PublicTask
from gmsa_jax.evals.public.ifeval import TRAINED_INSTRUCTIONS, check_instruction
from gmsa_jax.rules import compute_verdict
from gmsa_jax.tasks import MetricSpec, Rate, Record


class _Row(PublicRow):
    messages: list[dict[str, Any]]
    instruction_id_list: list[str] = Field(min_length=1)
    kwargs: list[dict[str, Any]]

    @model_validator(mode="after")
    def _check_instructions(self) -> Self:
        self.check_reply("Test.", None)  # Fails now, and not after the model has been loaded.
        return self

    def build_messages(self) -> Messages:
        return self.messages

    def check_reply(self, reply: str, invalid_reason: str | None) -> Record:
        checks = []
        for name, arguments in zip(self.instruction_id_list, self.kwargs, strict=True):
            passed = check_instruction(name, arguments, reply)
            checks.append({"name": name, "passed": passed, "verdict": compute_verdict(passed, invalid_reason)})
        return {"checks": checks}


class SystemIfeval(PublicTask):
    """S-IFEval: verifiable instructions in the system message."""

    trained_instructions: tuple[str, ...] = TRAINED_INSTRUCTIONS
    """The instruction ids whose kind the model saw in training. They are also reported apart from the others."""

    row_type = _Row

    def declare_metrics(self) -> list[MetricSpec]:
        def select_verdicts(record: Record, is_trained: bool) -> list[str]:
            return [c["verdict"] for c in record["checks"] if (c["name"] in self.trained_instructions) == is_trained]

        return [
            Rate("instruction_level", lambda record: [check["verdict"] for check in record["checks"]], "condition"),
            Rate("prompt_level", lambda record: all(c["verdict"] == "pass" for c in record["checks"]), "condition"),
            Rate("trained_kinds", lambda record: select_verdicts(record, True), "condition"),
            Rate("untrained_kinds", lambda record: select_verdicts(record, False), "condition"),
            Rate(
                "published_scoring",
                lambda record: [check["passed"] for check in record["checks"]],
                "condition",
                label="instruction level if invalid replies may pass, as in published figures",
            ),
        ]
