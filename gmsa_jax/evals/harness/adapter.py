"""A `LanguageModel` behind lm-evaluation-harness's model interface. Pass it to `lm_eval.simple_evaluate(model=…)`."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import LM

from gmsa_jax.chat import Encoding
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.generate.engine import Engine
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.generate.sampling import Sampling

_CHAT_PREFIX = "\0chat\0"


class HarnessModel(LM):
    """With `apply_chat_template=True` the messages reach the model's own encoder, so system text keeps its stream.

    Prompts are never truncated.

    Args:
        lm: The model.
        batch_size: The number of requests that run at once.
        system: Maps a chat's last user message to the system prompt to prepend, or "" for none.
    """

    def __init__(self, lm: LanguageModel, batch_size: int = 16, system: Callable[[str], str] = lambda _: "") -> None:
        super().__init__()
        self.lm, self.batch_size, self.system = lm, batch_size, system

    @property
    def tokenizer_name(self) -> str:
        return "gmsa"

    def chat_template(self, chat_template: bool | str = False) -> str:
        return ""

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The harness requires a string. Rendering the template would lose the roles, so this returns JSON."""
        return _CHAT_PREFIX + json.dumps(chat_history)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return self._score_texts([request.args for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [total for total, _ in self._score_texts([("", request.args[0]) for request in requests])]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        engine = self._create_engine(len(requests))
        request_ids = (
            engine.add_request(self._encode_context(request.args[0]), _parse_sampling(request.args[1]), sample_index=i)
            for i, request in enumerate(requests)
        )
        replies = dict(engine.iterate_replies(request_ids))
        return [replies[index].text for index in range(len(requests))]

    def _create_engine(self, request_count: int) -> Engine:
        return self.lm.create_engine(min(self.batch_size, max(request_count, 1)))

    def _score_texts(self, texts: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        pairs = [self._encode_pair(context, continuation) for context, continuation in texts]
        prompts, continuations = [pair[0] for pair in pairs], [pair[1].tokens.tolist() for pair in pairs]
        replies = self._create_engine(len(pairs)).score(prompts, continuations)
        return [(float(np.asarray(reply.logprobs).sum()), bool(reply.is_greedy)) for reply in replies]

    def _encode_pair(self, context: str, continuation: str) -> tuple[Encoding, Encoding]:
        if context.startswith(_CHAT_PREFIX) or not context.strip():
            return self._encode_context(context), self._encode_without_bos(continuation)
        # A word's token includes the preceding space, so both are tokenized together and split before that space.
        whole, split = self.lm.encoder.encode_text(context + continuation), len(self._encode_context(context.rstrip()))
        return whole[:split], whole[split:]

    def _encode_context(self, context: str) -> Encoding:
        if not context.startswith(_CHAT_PREFIX):
            end_of_text = Encoding(np.array(self.lm.encoder.stop_ids[:1]), *np.zeros((4, 1), np.int32))
            return self.lm.encoder.encode_text(context) or end_of_text
        messages = json.loads(context.removeprefix(_CHAT_PREFIX))
        reply_prefix = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        if system := self.system(messages[-1]["content"]):
            if messages[0]["role"] == "system":
                system += "\n\n" + messages.pop(0)["content"]
            messages.insert(0, {"role": "system", "content": system})
        return self.lm.encode(messages) + self._encode_without_bos(reply_prefix)

    def _encode_without_bos(self, text: str) -> Encoding:
        encoding = self.lm.encoder.encode_text(text)
        return encoding[encoding.message >= 0]


def _parse_sampling(options: dict[str, Any]) -> Sampling:
    options = dict(options)
    do_sample, temperature = options.pop("do_sample", None), options.pop("temperature", None)
    lengths = [options.pop(key) for key in ("max_gen_toks", "max_new_tokens", "max_tokens") if key in options]
    if unsupported := options.keys() - {"until", "top_p", "top_k"}:
        raise GmsaError(f"The task uses unsupported generation options: {', '.join(sorted(unsupported))}.")
    stop = options.pop("until", None) or ()
    temperature = 0.0 if do_sample is False else temperature or float(bool(do_sample))
    return Sampling.parse({"max_tokens": (lengths or [256])[0], "temperature": temperature, "stop": stop, **options})
