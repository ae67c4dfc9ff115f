"""Tokens with their labels."""

from dataclasses import dataclass, fields

import numpy as np
from jaxtyping import Bool, Int32


@dataclass(frozen=True, eq=False)
class Encoding:
    """A token sequence with the role, stream, message index and target flag of each token."""

    tokens: Int32[np.ndarray, " length"]
    roles: Int32[np.ndarray, " length"]
    streams: Int32[np.ndarray, " length"]
    message: Int32[np.ndarray, " length"]
    """The index of the token's message in the list that was encoded; -1 for template text. `+` does not renumber."""
    targets: Bool[np.ndarray, " length"]
    """True where the assistant would generate the token. Not shifted: `targets[i]` describes `tokens[i]`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            column = np.asarray(getattr(self, field.name), bool if field.name == "targets" else np.int32)
            object.__setattr__(self, field.name, column)
            if column.ndim != 1 or len(column) != len(self.tokens):
                raise ValueError(f"{field.name} has shape {column.shape}; it needs one entry for each token.")

    def _get_columns(self) -> tuple[np.ndarray, ...]:
        return self.tokens, self.roles, self.streams, self.message, self.targets

    def __len__(self) -> int:
        return len(self.tokens)

    def __add__(self, other: "Encoding") -> "Encoding":
        if not isinstance(other, Encoding):
            return NotImplemented
        return Encoding(*(np.concatenate(pair) for pair in zip(self._get_columns(), other._get_columns(), strict=True)))

    def __getitem__(self, index: slice | np.ndarray) -> "Encoding":
        if isinstance(index, int | np.integer):
            raise TypeError("An Encoding takes a slice or an index array; for one token use .tokens[i].")
        return Encoding(*(column[index] for column in self._get_columns()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and all(map(np.array_equal, self._get_columns(), other._get_columns()))
