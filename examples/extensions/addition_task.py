"""A task in a file of its own: gmsa eval --model MODEL --task addition_task.py addition.count=8"""

import random
import re
from collections.abc import Iterator

import gmsa_jax as gmsa
from gmsa_jax.tasks import Mean, Rate, Sample, Task, generate_reply


def generate_sums(count: int, digit_counts: tuple[int, ...], seed: int) -> Iterator[Sample]:
    for digits in digit_counts:
        rng = random.Random(f"{seed} {digits}")
        for index in range(count):
            a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
            messages = [{"role": "user", "content": f"What is {a} + {b}? Reply with only the number."}]
            yield Sample(f"{digits}/{index}", messages, fields={"digits": digits}, target=a + b)


def score_correct(sample: Sample, record: dict) -> bool:
    numbers = re.findall(r"\d+", record["reply"].replace(",", ""))
    return record["finish"] == "stop" and numbers[-1:] == [str(sample.target)]


def score_words(sample: Sample, record: dict) -> int:
    return len(record["reply"].split())


@gmsa.register_task
def addition(count: int = 16, digits: tuple[int, ...] = (1, 2, 3), seed: int = 0, max_tokens: int = 96) -> Task:
    """Whether the last number in the reply is the sum of two random numbers."""
    return Task(
        dataset=generate_sums(count, digits, seed),
        solver=generate_reply(max_tokens=max_tokens),
        scorers=[score_correct, score_words],
        metrics=[Rate("correct"), Rate("correct", group_by="digits"), Mean("words", lower_is_better=True)],
    )
