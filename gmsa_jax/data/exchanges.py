"""Independent question-and-answer pairs from instruction data or conversations."""

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data.conversations import Question
from gmsa_jax.data.dialogues import read_dialogues
from gmsa_jax.data.sources import open_source
from gmsa_jax.data.sources.files import prefix_errors


def read_exchanges(path: str) -> list[Question]:
    """Return the rows of Dolly-style data, or the first exchange of each conversation. A missing answer is "".

    Args:
        path: Any name that `open_source` takes. Dolly-style rows have `instruction`, and may have `context` or `input`,
            and `response` or `output`.
    """
    source = open_source(path)
    _, first_row = source.read_row(0)
    if not (isinstance(first_row, dict) and "instruction" in first_row):
        first_exchanges = (dialogue.exchanges[0] for dialogue in read_dialogues(path))
        return [Question(exchange.user, exchange.reply or "") for exchange in first_exchanges]
    exchanges = []
    for origin, row in map(source.read_row, range(len(source))):
        with prefix_errors(origin):
            instruction, context = _get_text(row, "instruction"), _get_text(row, "context", "input")
            if not instruction:
                raise GmsaError('The row has no "instruction".')
            exchanges.append(Question(f"{instruction}\n\n{context}".strip(), _get_text(row, "response", "output")))
    return exchanges


def _get_text(row: object, *keys: str) -> str:
    values = [row.get(key) or "" for key in keys] if isinstance(row, dict) else [""]
    if not all(isinstance(value, str) for value in values):
        raise GmsaError(f"{' or '.join(map(repr, keys))} must be a string.")
    return "\n\n".join(filter(None, map(str.strip, values)))
