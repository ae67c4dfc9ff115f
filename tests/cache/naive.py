"""The policies in plain Python, over lists. Shares no code with the package."""

SYSTEM, USER, ASSISTANT, TEMPLATE = 0, 1, 2, 4
CONTENT, CONSTRAINT, MEMORY = 0, 1, 2
SINKS = {"sliding_window": 0, "random_matched": 0, "h2o": 0, "snapkv": 0}


def select_retained(kind, budget, cached, roles, streams, scores=None, window=None):
    """Return the retained positions of the ascending list `cached`. A kind may end in "+pinned"."""
    kind, _, wrapped = kind.partition("+")
    newest_first = cached[::-1]
    sinks = [p for p in cached if p < SINKS.get(kind, 8)]
    pins = []
    if kind == "policy_pinned" or wrapped:
        pins = [p for p in newest_first if roles[p] == SYSTEM or streams[p] == CONSTRAINT]
    if kind == "user_pinned":
        pins = [p for p in newest_first if roles[p] == USER]

    newest, rest = cached[-1:], newest_first
    if kind == "random_matched":
        newest, rest = newest if wrapped else [], sorted(newest_first, key=lambda p: -hash_position(cached[-1], p))
    elif kind == "stream_budget":
        quotas = {CONSTRAINT: budget // 2, MEMORY: budget // 8, CONTENT: budget - 8 - budget // 2 - budget // 8}
        own = [[p for p in newest_first if streams[p] == s and p >= 8][:n] for s, n in quotas.items()]
        rest = sorted(own[0] + own[1] + own[2], reverse=True) + rest
    elif kind == "h2o":
        rest = [p for p in rest if cached[-1] - p < budget // 2] + sorted(rest, key=lambda p: -scores[p])
    elif kind == "snapkv":
        pooled = {p: max(scores[q] for q in cached if abs(p - q) <= 3) for p in cached}
        rest = [p for p in rest if cached[-1] - p < window] + sorted(rest, key=lambda p: -pooled[p])
    return sorted(list(dict.fromkeys(sinks + newest + pins + rest))[:budget])


def hash_position(time, position, seed=0):
    def mix_bits(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    for part in (time, position):
        seed = mix_bits(mix_bits(seed + 0x9E3779B9) + part)
    return seed >> 8
