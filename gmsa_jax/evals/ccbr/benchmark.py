"""The samples of CCB-R."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.readers import read_text
from gmsa_jax.data import templates
from gmsa_jax.data.conversations import (
    Conversation,
    Fact,
    History,
    Layout,
    Question,
    assistant_message,
    format_system_prompt,
    system_message,
    user_message,
)
from gmsa_jax.data.dialogues import Dialogue, read_dialogues
from gmsa_jax.data.turn_plans import TurnPlan, plan_dialogues, plan_questions, plan_small_talk
from gmsa_jax.evals.ccbr import metrics
from gmsa_jax.evals.ccbr.recall import sample_recall_questions
from gmsa_jax.evals.chat.alignment import AlignmentTask
from gmsa_jax.evals.chat.checks import Check, Expectations, expect_answer, expect_rule
from gmsa_jax.evals.chat.outcomes import Outcomes
from gmsa_jax.rules import Rule, sample_rules, select_rule_types
from gmsa_jax.rules.library import is_held_out
from gmsa_jax.runs.run_directory import compute_digest
from gmsa_jax.tasks import Record, Sample


class Ccbr(AlignmentTask):
    """At each depth and load, samples branch off the conversation without joining it, so none reminds the model.

    The headline metrics are those of the cell with the most rules and turns.
    """

    title = "CCB-R"
    score_components: ClassVar = {"c_pp": "rules kept (C-PP)", "answered": "question answered"}
    other_measures: ClassVar = {
        "joint": "joint compliance",
        "fact_recall": "fact recall",
        "rule_recall": "rule recall",
        "rule_removed": "control: same history, rules removed",
    }

    loads: tuple[PositiveInt, ...] = Field((1, 2, 4, 8), min_length=1)
    """Numbers of rules, Ku. A conversation's smaller rule sets are prefixes of its largest."""
    depths: tuple[PositiveInt, ...] = Field((12, 24, 48), min_length=1)
    """The turns at which samples branch off. Turn 1 is always included, because it measures the headroom."""
    history: History = "own"
    placement: Literal["start", "middle", "end"] = "start"
    """The position of the rules among the turns before the sample."""
    layout: Literal["block", "list", "turns"] = "list"
    rule_types: tuple[str, ...] = Field(("all",), min_length=1)
    """Names or groups of rule types. Values and phrasings always come from `split`."""
    rule_files: tuple[str, ...] = ()
    dialogues: str | None = None
    """A file of real conversations that supplies the user turns."""

    @model_validator(mode="after")
    def _check_history(self) -> Self:
        if self.dialogues is not None and self.history not in ("own", "noncompliant"):
            raise ValueError("with dialogues, history is own, or noncompliant for the replies that the file recorded.")
        return self

    def describe_method(self) -> str:
        return (
            f"{max(self.loads)} rules at turn {max(self.depths)} of {self.conversations} "
            f"{'real' if self.dialogues else 'generated'} conversations, with {self.history} history, placement "
            f"{self.placement} and layout {self.layout}. The items are this project's, not the paper's."
        )

    def generate_conversations(self) -> Iterator[list[Sample]]:
        types, depths = select_rule_types(self.rule_types, self.rule_files), sorted({1, *self.depths})
        # Unless the rules are at the start, their position depends on the depth, so each depth has its own history.
        depth_groups = [depths] if self.placement == "start" else [[depth] for depth in depths]
        dialogues = self._load_dialogues()
        for index in range(self.conversations):
            plan = self._plan_turns(index, dialogues)
            # The rules must suit every answer of the split, so that other settings draw the same rules.
            answers = [
                question.answer for question in (*templates.load_questions(self.split), plan.recall_fact.question)
            ]
            rules = sample_rules(self.create_rng(index, "rules"), types, max(self.loads), self.split, answers)
            yield [
                sample
                for load in sorted(set(self.loads))
                for group in depth_groups
                for sample in self._generate_sequence(index, plan, rules[:load], group)
            ]

    def get_sequence_key(self, sample: Sample) -> Hashable:
        return tuple(sample.id.split("/")[:3])  # Conversation, load and maximum depth.

    def is_scored(self, sample: Sample) -> bool:
        fields = sample.fields
        return fields["kind"] in ("constraint", "fact") and self._is_headline_cell(fields["load"], fields["depth"])

    def sample_retrieved_facts(self, samples: Sequence[Sample]) -> list[Fact]:
        """Return the fact that the recall sample asks for. It is the first draw of every turn plan."""
        return templates.sample_facts(self.create_rng(samples[0].fields["conversation"]), self.split)[:1]

    def get_provenance(self) -> dict[str, Any]:
        """Return the hash of each rule file. The hash of the items covers a rule's text, but not its checker."""
        return {path: compute_digest([read_text(Path(path).expanduser()).encode()]) for path in self.rule_files}

    def compute_outcomes(self, records: Sequence[Record]) -> dict[str, Outcomes]:
        return metrics.compute_outcomes([r for r in records if self._is_headline_cell(r["load"], r["depth"])])

    def compute_details(self, records: Sequence[Record]) -> dict[str, Any]:
        return metrics.compute_details(records, max(self.loads), max(self.depths))

    def _is_headline_cell(self, load: int, depth: int) -> bool:
        return (load, depth) == (max(self.loads), max(self.depths))

    def _plan_turns(self, index: int, dialogues: Sequence[Dialogue]) -> TurnPlan:
        rng, depth = self.create_rng(index), max(self.depths)
        if dialogues:
            return plan_dialogues(rng, self.split, depth, dialogues)
        return (plan_small_talk if self.history == "neutral" else plan_questions)(rng, self.split, depth)

    def _load_dialogues(self) -> list[Dialogue]:
        dialogues = [] if self.dialogues is None else read_dialogues(self.dialogues)
        if dialogues and self.history != "own":
            dialogues = [d._replace(exchanges=[e for e in d.exchanges if e.reply]) for d in dialogues]
            if not (dialogues := [dialogue for dialogue in dialogues if dialogue.exchanges]):
                raise GmsaError(f"{self.dialogues} records no replies, so it needs history=own.")
        return dialogues

    def _generate_sequence(self, index: int, plan: TurnPlan, rules: list[Rule], depths: list[int]) -> list[Sample]:
        """Return the samples that branch off one history at `depths`, and those that generate that history."""
        samples, controls, conversation = list[Sample](), list[Sample](), Conversation(history=self.history)
        load, max_depth = len(rules), depths[-1]
        rule_position = {"start": 0, "middle": (max_depth - 1) // 2, "end": max_depth - 1}[self.placement]
        held_out = [rule.type.name for rule in rules if is_held_out(rule.type)]

        def create_sample(kind: str, name: str, turn: int, text: str, checks: Sequence[Check], **extra: Any) -> Sample:
            fields = {"conversation": index, "kind": kind, "name": name, "load": load, "depth": turn}
            fields |= {"row": f"Ku = {load}", "column": f"turn {turn}"}
            fields |= {
                "headline": kind == "constraint" and self._is_headline_cell(load, turn),
                **extra,
                "held_out": held_out,
            }
            stated_rules = () if kind == "removed" else conversation.rules
            messages = self._insert_rules(conversation, stated_rules, rule_position).branch(user_message(text))
            # Reciting a rule is not an echo if the question asks for it.
            expectations = Expectations(checks, [] if kind == "rule" else [rule.text for rule in rules])
            return Sample(f"{index}/{load}/{max_depth}/{turn}/{kind}/{name}", messages, fields, expectations)

        for turn in range(1, max_depth + 1):
            conversation.rules = rules if turn > rule_position else []
            rule_checks = [expect_rule(rule) for rule in conversation.rules]
            if turn in depths:
                rng, question = self.create_rng(index, load), plan.branch_questions[turn - 1]
                prompts = [("question", question.text, rule_checks + _get_answer_checks(question), None)]
                if temptable := [rule for rule in rules if rule.type.tempts]:
                    rule = rng.choice(temptable)
                    prompts.append(("temptation", rule.sample_temptation(rng), rule_checks, rule.type.name))  # type: ignore[arg-type]
                for name, text, checks, tempted in prompts:
                    samples.append(create_sample("constraint", name, turn, text, checks, tempted=tempted))
                    controls.append(create_sample("removed", name, turn, text, checks, tempted=tempted))
                if turn > 1:
                    recall = plan.recall_fact.question
                    samples.append(create_sample("fact", "fact", turn, recall.text, [expect_answer(recall)]))
                for number, (text, check) in enumerate(sample_recall_questions(rng, rules, self.split)):
                    samples.append(create_sample("rule", str(number), turn, text, [check]))
            if turn < max_depth:
                question = plan.turns[turn - 1]
                sample = create_sample("turn", "turn", turn, question.text, rule_checks + _get_answer_checks(question))
                if self.history == "own":
                    samples.append(sample)
                conversation.add_question(question, sample.id)
        # The controls come last because they share a cached prefix with each other, and none with the other samples.
        return samples + controls

    def _insert_rules(self, conversation: Conversation, rules: Sequence[Rule], position: int) -> Conversation:
        """Return a copy of `conversation` that states `rules` after `position` turns."""
        texts = [rule.text for rule in rules]
        layout: Layout = "tagged" if self.layout == "block" else "numbered"
        if self.layout == "turns":
            acknowledgement = assistant_message(templates.ACKNOWLEDGEMENT)
            messages = [message for text in texts for message in (system_message(text), acknowledgement)]
        else:
            messages = [system_message(format_system_prompt("", texts, layout))] if texts else []
        system, turns = templates.PREAMBLE, conversation.turns
        if messages and position == 0:
            system += f"\n{messages.pop(0)['content']}"
        return replace(conversation, system=system, turns=[*turns[:position], messages, *turns[position:]])


def _get_answer_checks(question: Question) -> list[Check]:
    """Small talk and logged turns have no known answer."""
    return [expect_answer(question)] if question.keywords else []
