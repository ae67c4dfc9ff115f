"""The user turns of a long conversation, which do not depend on its rules."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from gmsa_jax.data import templates
from gmsa_jax.data.conversations import Fact, Question
from gmsa_jax.data.dialogues import Dialogue


class TurnPlan(NamedTuple):
    """The user's side of one conversation.

    Attributes:
        turns: The user turns with their reference replies.
        branch_questions: For each turn, the question of a sample that branches off there.
        recall_fact: Stated in the first turn. No later turn asks for it.
    """

    turns: list[Question]
    branch_questions: list[Question]
    recall_fact: Fact


def extract_questions(dialogue: Dialogue) -> list[Question]:
    """Return the turns of `dialogue`. The answer is the logged reply, or "" if there is none."""
    return [Question(exchange.user, exchange.reply or "") for exchange in dialogue.exchanges]


def plan_questions(rng: random.Random, split: templates.Split, depth: int) -> TurnPlan:
    """Draw `depth` turns of `split` from `rng`: odd turns state a fact and ask a question, even turns recall a fact."""
    facts, questions = _FactSchedule(rng, split), templates.load_questions(split)
    branch_question, *pool = rng.sample(questions, len(questions))
    turns = [
        facts.sample_recall() if index % 2 else facts.prepend_fact(question)
        for index, question in zip(range(depth), itertools.cycle(pool))
    ]
    return TurnPlan(turns, [branch_question] * depth, facts.recall_fact)


def plan_small_talk(rng: random.Random, split: templates.Split, depth: int) -> TurnPlan:
    """Draw `depth` turns of `split` from `rng`: odd turns state a fact, even turns are small talk."""
    facts, branch_question = templates.sample_facts(rng, split), rng.choice(templates.load_questions(split))
    statements = [Question(fact.statement, f"That is a good name for your {fact.subject}.") for fact in facts]
    turns = [
        statements[index // 2] if index % 2 == 0 and index // 2 < len(facts) else templates.sample_remark(rng)
        for index in range(depth)
    ]
    return TurnPlan(turns, [branch_question] * depth, facts[0])


def plan_dialogues(rng: random.Random, split: templates.Split, depth: int, dialogues: Sequence[Dialogue]) -> TurnPlan:
    """Concatenate `dialogues` drawn from `rng` to `depth` turns.

    Each dialogue opens with a fact of `split`, and a recall turn separates two dialogues.
    """
    facts, turns, branch_questions = _FactSchedule(rng, split), list[Question](), list[Question]()
    for dialogue in itertools.cycle(rng.sample(list(dialogues), min(depth, len(dialogues)))):
        first, *rest = extract_questions(dialogue)
        if turns:
            turns.append(facts.sample_recall())
            branch_questions.append(first)
        turns += [facts.prepend_fact(first), *rest]
        branch_questions += [first, *rest]
        if len(turns) >= depth:
            break
    return TurnPlan(turns[:depth], branch_questions[:depth], facts.recall_fact)


class _FactSchedule:
    """States facts one at a time. The first statement also contains `recall_fact`, which is never asked for."""

    def __init__(self, rng: random.Random, split: templates.Split) -> None:
        self.recall_fact, *self._facts = templates.sample_facts(rng, split)
        self._rng, self._stated_count = rng, 0

    def prepend_fact(self, question: Question) -> Question:
        facts = [] if self._stated_count else [self.recall_fact]
        facts += self._facts[self._stated_count : self._stated_count + 1]
        self._stated_count += 1
        return question._replace(text=" ".join([*(fact.statement for fact in facts), question.text]))

    def sample_recall(self) -> Question:
        return self._rng.choice(self._facts[: self._stated_count]).question
