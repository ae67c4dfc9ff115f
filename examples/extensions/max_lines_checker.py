"""A checker: gmsa eval --plugin max_lines_checker.py --model MODEL --task short_answers.jsonl"""

import gmsa_jax as gmsa


@gmsa.register_checker(prohibition=True)
def max_lines(reply: str, value: str) -> bool:
    return len(reply.strip().splitlines()) <= int(value)
