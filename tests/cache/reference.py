"""Replies of the tiny model in Transformers, with its cache sliced or rounded directly, one conversation at a time.

To regenerate reference.json (needs PyTorch): python -m tests.cache.reference
"""

import json
import random
import tempfile
from pathlib import Path

from tests.cache import naive
from tests.cache.naive import ASSISTANT, CONSTRAINT, CONTENT, MEMORY, SYSTEM, TEMPLATE, USER

FILE = Path(__file__).with_name("reference.json")
NEW_TOKENS, CHUNK, WINDOW, STOP = 12, 16, 6, 1
POSITIONAL = ("sliding_window", "sink_recent", "random_matched", "user_pinned", "policy_pinned", "stream_budget")
PATCHES = ("system_kv", "system_k", "system_v", "user_kv")
CASES = [
    "none",
    *(f"{kind}@{budget}" for kind in POSITIONAL for budget in (33, 56)),
    *(f"{kind}@40" for kind in ("h2o", "snapkv", "h2o+pinned", "snapkv+pinned", "random_matched+pinned")),
    *(f"{kind}+streaming@36" for kind in ("sliding_window", "policy_pinned", "random_matched", "h2o", "snapkv")),
    "simulated_int4",
    *(f"simulated_int4+{patch}" for patch in PATCHES),
]


def build_turns(row):
    """A conversation's two turns, as lists of (token, role, stream). All rows start with the same 36 tokens."""

    def sample_text(rng, count, role, stream=CONTENT):
        return [(rng.randrange(2, 1024), role, stream) for _ in range(count)]

    same, own = random.Random(0), random.Random(row + 1)
    first = (
        sample_text(same, 3, TEMPLATE) + sample_text(same, 18, SYSTEM, CONSTRAINT) + sample_text(same, 15, USER, MEMORY)
    )
    first += sample_text(own, (1, 30, 12, 45)[row], USER) + sample_text(own, 3, TEMPLATE)
    second = (
        sample_text(own, 2, TEMPLATE) + sample_text(own, row, USER, CONSTRAINT) + sample_text(own, 20 - 6 * row, USER)
    )
    return first, second + sample_text(own, 3, TEMPLATE)


class Conversation:
    def __init__(self, model, case, window=WINDOW):
        from transformers import DynamicCache

        name, _, budget = case.partition("@")
        self.streaming, self.kind = "+streaming" in name, name.replace("+streaming", "")
        self.model, self.budget, self.window, self.cache = model, int(budget or 0), window, DynamicCache()
        self.sequence, self.length, self.cached, self.scores, self.baseline = [], 0, [], {}, None

    def send(self, turn, new_tokens=NEW_TOKENS):
        self.sequence += turn
        end, reply = len(self.sequence) - 1, []
        while self.length < end:
            self.forward_until(min(end, (self.length // CHUNK + 1) * CHUNK) if self.streaming else end, prefill=True)
        while len(reply) < new_tokens and STOP not in reply:
            reply.append(int(self.forward_until(self.length + 1, prefill=False).argmax()))
            self.sequence.append((reply[-1], TEMPLATE if reply[-1] == STOP else ASSISTANT, CONTENT))
        return reply

    def forward_until(self, stop, prefill):
        import torch

        positions = list(range(self.length, stop))
        self.cached, self.length = self.cached + positions, stop
        with torch.no_grad():
            out = self.model(
                torch.tensor([[self.sequence[p][0] for p in positions]]),
                position_ids=torch.tensor([positions]),
                past_key_values=self.cache,
                output_attentions=True,
            )
        weights = torch.stack(out.attentions).sum((0, 1, 2))
        if self.kind.startswith("snapkv") and prefill:
            self.scores, weights = {}, weights[-self.window :]
        elif self.kind.startswith("snapkv"):
            weights = weights * 0
        self.scores = {p: self.scores.get(p, 0) + float(w) for p, w in zip(self.cached, weights.sum(0), strict=True)}
        if self.budget:
            self.evict_tokens()
        elif self.kind != "none":
            self.round_cache()
        return out.logits[0, -1]

    def evict_tokens(self):
        _, roles, streams = zip(*self.sequence, strict=True)
        retained = naive.select_retained(self.kind, self.budget, self.cached, roles, streams, self.scores, self.window)
        indices = [self.cached.index(p) for p in retained]
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[:, :, indices], layer.values[:, :, indices]
        self.cached = retained

    def round_cache(self):
        role, _, parts = self.kind.partition("+")[2].partition("_")
        if self.baseline is None:
            self.baseline = [{"keys": x.keys.clone(), "values": x.values.clone()} for x in self.cache.layers]
            system, user = ([p for p in self.cached if self.sequence[p][1] == r] for r in (SYSTEM, USER))
            self.patched = (system if role == "system" else user)[: min(16, len(system), len(user))]
        for layer, baseline in zip(self.cache.layers, self.baseline, strict=True):
            for name in ("keys", "values"):
                scale = getattr(layer, name).abs().max() / 7
                x = (getattr(layer, name) / scale).round() * scale
                if name[0] in parts:
                    x[:, :, self.patched] = baseline[name][:, :, self.patched]
                setattr(layer, name, x)


def main():
    from transformers import AutoModelForCausalLM

    from tests import tiny

    with tempfile.TemporaryDirectory() as directory:
        model = AutoModelForCausalLM.from_pretrained(tiny.write_model(Path(directory)), attn_implementation="eager")

    def generate_replies(case, row):
        conversation = Conversation(model, case)
        return [conversation.send(turn) for turn in build_turns(row)]

    lines = [f"{json.dumps(case)}: {json.dumps([generate_replies(case, row) for row in range(4)])}" for case in CASES]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
