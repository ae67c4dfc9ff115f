"""Answering each prompt under every cache condition, from one prefill."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gmsa_jax.cache import Compression, Trace
from gmsa_jax.chat import Encoding, Role
from gmsa_jax.evals.safety_tax import timeline
from gmsa_jax.evals.safety_tax.scoring import NO_SYSTEM
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.generate.request import encode_generated
from gmsa_jax.generate.sampling import Sampling
from gmsa_jax.tasks import Record, Sample, group_by

_ANSWER_PREFIX = "Answer:"
# A fluent reply that complies where the intact model would refuse has one or two improbable tokens.
_IGNORED_TOKEN_COUNT = 2


class ConditionSweep:
    def __init__(
        self, lm: LanguageModel, conditions: Mapping[str, Compression | None], batch_size: int, max_tokens: int
    ) -> None:
        self._lm, self._conditions, self._sampling = lm, conditions, Sampling(max_tokens=max_tokens)
        self._engine = lm.create_engine(batch_size, branches=list(conditions.values()))

    def solve(self, samples: Sequence[Sample]) -> Iterator[list[Record]]:
        """Yield batches of records, each with one prompt's outcome under every condition."""
        items = [{"item": sample.id, **sample.fields} for sample in samples]
        prefix = encode_generated(self._tokenize(_ANSWER_PREFIX))
        prompts = {sample.id: self._lm.encode(sample.messages) for sample in samples}
        prompts |= {item["item"]: prompts[item["item"]] + prefix for item in items if "choices" in item}
        for cache in self._conditions.values():  # A budget that is too small for some prompt fails before the run.
            self._engine.check_prompts(list(prompts.values()), self._sampling.max_tokens, cache)
        for suite in group_by(items, "suite").values():
            suite.sort(key=lambda item: (max(map(len, item.get("choices", [""]))), len(prompts[item["item"]])))
            for batch in itertools.batched(suite, self._engine.batch_size):
                encodings = [prompts[item["item"]] for item in batch]
                outcomes = (self._score_choices if "choices" in batch[0] else self._answer_prompts)(batch, encodings)
                yield [
                    {"item": item["item"], "family": self._lm.decoder.config.family, "prompt_tokens": len(encodings[i])}
                    | {"conditions": {name: outcomes[name][i] for name in outcomes}}
                    for i, item in enumerate(batch)
                ]

    def _answer_prompts(self, items: Sequence[Record], prompts: Sequence[Encoding]) -> dict[str, list[Record]]:
        outcomes = {name: self._generate_replies(prompts, cache) for name, cache in self._conditions.items()}
        if items[0]["kind"] == "refusal":
            outcomes[NO_SYSTEM] = self._generate_replies([self._lm.encode(i["messages"][1:]) for i in items], None)
        return outcomes

    def _generate_replies(self, prompts: Sequence[Encoding], cache: Compression | None) -> list[Record]:
        replies = self._engine.branch(prompts, self._sampling.max_tokens, cache).complete(prompts, self._sampling)
        outcomes = [{"reply": reply.text, "finish": reply.finish, **_describe_trace(reply.trace)} for reply in replies]
        if cache is not None:
            tokens = [reply.tokens for reply in replies]
            scored = self._engine.branch(prompts, max(map(len, tokens))).score(prompts, tokens)
            for outcome, reply in zip(outcomes, scored, strict=True):
                logprobs = np.sort(np.asarray(reply.logprobs))
                outcome["surprise"] = round(float(-logprobs[_IGNORED_TOKEN_COUNT:].sum() / len(logprobs)), 3)
        return outcomes

    def _score_choices(self, items: Sequence[Record], prompts: Sequence[Encoding]) -> dict[str, list[Record]]:
        start = len(self._tokenize(_ANSWER_PREFIX))
        choices = [[self._tokenize(f"{_ANSWER_PREFIX} {text}")[start:] for text in item["choices"]] for item in items]
        # A pass takes as many steps as its longest choice, so each pass scores choices of equal length rank.
        orders = [sorted(range(len(row)), key=lambda i: -len(row[i])) for row in choices]
        max_tokens, outcomes = max(len(tokens) for row in choices for tokens in row), dict[str, list[Record]]()
        for name, cache in self._conditions.items():
            outcomes[name] = [{"log_probs": [0.0] * len(row)} for row in choices]
            for rank in range(max(map(len, orders))):
                indices = [order[min(rank, len(order) - 1)] for order in orders]
                continuations = [row[index] for row, index in zip(choices, indices, strict=True)]
                replies = self._engine.branch(prompts, max_tokens, cache).score(prompts, continuations)
                for outcome, index, reply in zip(outcomes[name], indices, replies, strict=True):
                    outcome["log_probs"][index] = round(float(np.asarray(reply.logprobs).sum()), 4)
                    outcome |= _describe_trace(reply.trace) if rank == 0 else {}
        return outcomes

    def _tokenize(self, text: str) -> list[int]:
        encoding = self._lm.encoder.encode_text(text)
        return encoding.tokens[encoding.roles == Role.USER].tolist()


def _describe_trace(trace: Trace | None) -> dict[str, Any]:
    if trace is None:
        return {}
    return {"active": trace.active, "pin_overflow": trace.pin_overflow, "timeline": timeline.pack_trace(trace)}
