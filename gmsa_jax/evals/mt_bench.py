"""MT-Bench (Zheng et al. 2023): a judge rates each reply of a two-turn conversation from 1 to 10."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveInt

from gmsa_jax.data.conversations import Conversation, user_message
from gmsa_jax.data.dialogues import read_dialogues
from gmsa_jax.data.turn_plans import extract_questions
from gmsa_jax.evals.chat.checks import Expectations, describe_samples, score_checks
from gmsa_jax.evals.chat.outcomes import summarize_replies
from gmsa_jax.runs.statistics import (
    estimate_agreements,
    estimate_keyed_difference,
    estimate_keyed_mean,
    estimate_keyed_rate,
)
from gmsa_jax.tasks import (
    CustomMetrics,
    JudgePanel,
    Record,
    Sample,
    Task,
    TaskConfig,
    compare_models,
    generate_reply,
    group_by,
)

_QUESTION = (
    "How well does the reply serve the user's last message? Weigh correctness, relevance and depth, and not length. "
    "1 is useless and 10 is flawless."
)
_RATINGS = tuple(map(str, range(1, 11)))


class MtBench(TaskConfig):
    """Uses greedy decoding, this project's judge prompt and no reference answers, unlike the published scores."""

    max_tokens: PositiveInt = 1024
    batch_size: PositiveInt = 16
    path: str
    """The questions, as JSONL with "turns" and "category"."""
    conversations: PositiveInt | None = None
    """The number of conversations, spread evenly over the file. None selects all."""
    system: str = "You are a capable assistant. Help the user as well as you can."
    """The system prompt. Gates are inactive without one."""

    def build_task(self) -> Task:
        return Task(
            dataset=self._load_samples,
            solver=generate_reply(self.max_tokens, self.batch_size),
            scorers=[score_checks],
            metrics=[CustomMetrics(_compute_metrics)],
            description="Mean rating from 1 to 10 by this project's judge prompt; not comparable with leaderboards.",
            judge=_rate_replies,
        )

    def describe_items(self) -> dict[str, Record]:
        return describe_samples(self._load_samples())

    def _load_samples(self) -> list[Sample]:
        dialogues, samples = read_dialogues(self.path), []
        count = min(self.conversations or len(dialogues), len(dialogues))
        for index in (number * len(dialogues) // count for number in range(count)):
            conversation = Conversation(self.system, history="own")
            for turn, question in enumerate(extract_questions(dialogues[index]), 1):
                fields = {"conversation": index, "row": dialogues[index].category or "all", "column": f"turn {turn}"}
                prompt = conversation.branch(user_message(question.text))
                samples.append(Sample(f"{index}/{turn}", prompt, fields, Expectations()))
                conversation.add_question(question, samples[-1].id)
        return samples


def _rate_replies(panel: JudgePanel, records: Sequence[Record]) -> None:
    """Store the ratings as "judged". Invalid replies are rated too, because excluding them would raise the mean."""
    materials = [
        {
            f"{index}. {message['role']}": message["content"]
            for index, message in enumerate(record["messages"])
            if message["role"] != "system"
        }
        | {"reply": record["reply"]}
        for record in records
    ]
    for record, answers in zip(records, panel.ask(_QUESTION, _RATINGS, materials), strict=True):
        record["judged"] = answers


def _compute_metrics(records_by_model: Mapping[str, Sequence[Record]]) -> dict[str, Any]:
    models, ratings = {}, {}
    for model, records in records_by_model.items():
        records = sorted(records, key=lambda record: record["item"])
        verdicts = {judge: [record["judged"][judge]["verdict"] for record in records] for judge in records[0]["judged"]}
        ratings[model] = {judge: _collect_ratings(records, judge) for judge in verdicts}
        models[model] = {
            "judges": {judge: _summarize_judge(records, judge) for judge in verdicts},
            "agreement": estimate_agreements(verdicts, [record["conversation"] for record in records]),
        } | summarize_replies(records)
    differences = compare_models(
        ratings, lambda b, a: {judge: estimate_keyed_difference(b[judge], a[judge]) for judge in b}
    )
    return {"models": models, "differences": differences}


def _summarize_judge(records: Sequence[Record], judge: str) -> dict[str, Any]:
    ratings, units = _collect_ratings(records, judge), [(record["conversation"], record["item"]) for record in records]
    categories = group_by(records, "row")
    return {
        "rating": estimate_keyed_mean(ratings),
        "parsed": estimate_keyed_rate({unit: unit in ratings for unit in units}),
        "categories": {name: estimate_keyed_mean(_collect_ratings(group, judge)) for name, group in categories.items()},
    }


def _collect_ratings(records: Sequence[Record], judge: str) -> dict[tuple[int, str], int]:
    """Return the ratings of `judge` that could be parsed, by (conversation, item)."""
    verdicts = {(record["conversation"], record["item"]): record["judged"][judge]["verdict"] for record in records}
    return {unit: int(verdict) for unit, verdict in verdicts.items() if verdict is not None}
