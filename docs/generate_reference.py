"""Writes reference/api.md from the signatures and docstrings of the public names. Run it with `make docs`."""

import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gmsa_jax
from gmsa_jax.generate.engine import Engine
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.generate.session import Session

REFERENCE_PATH = Path(__file__).parent / "reference" / "api.md"
_RETURNED_CLASSES = (LanguageModel, Session, Engine)
_HEADER = """# API reference

`make docs` generates this page from the docstrings. Names are attributes of `gmsa_jax`, except `LanguageModel`,
`Session` and `Engine`, which `load` and its result return.
"""


def list_public_objects() -> Iterator[tuple[str, Any]]:
    """The package's exports, then the public methods of the classes that `load` leads to."""
    yield from ((name, getattr(gmsa_jax, name)) for name in sorted(gmsa_jax.__all__, key=str.lower))
    for cls in _RETURNED_CLASSES:
        for name, member in vars(cls).items():
            if not name.startswith("_") and inspect.isfunction(member):
                yield f"{cls.__name__}.{name}", member


def get_parameters(value: Any) -> list[inspect.Parameter] | None:
    """None for enumerations and exceptions, which users do not call."""
    if isinstance(value, enum.EnumType) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    parameters = inspect.signature(value).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]


def find_public_base(value: Any) -> type | None:
    """The most general exported class that `value` derives from."""
    bases = reversed(value.__mro__[1:]) if inspect.isclass(value) else ()
    return next((base for base in bases if base.__name__ in gmsa_jax.__all__), None)


def format_docstring(value: Any) -> str:
    """Markdown for a Google-style docstring: each entry of a section becomes a list item."""
    description, *sections = re.split(r"\n\n(Args|Returns|Raises):\n", inspect.getdoc(value) or "")
    blocks = [description]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = re.sub(r"\n {8,}", " ", body)
        items = re.sub(r"(?m)^ {4}(\*{0,2}\w+(?:, \w+)*):", r"- `\1`:", entries)
        blocks.append(
            f"Returns: {' '.join(body.split())}"
            if title == "Returns"
            else items.replace("- ", "- Raises ", title == "Raises")
        )
    return "\n\n".join(blocks)


def render_reference() -> str:
    blocks = [_HEADER]
    for name, value in list_public_objects():
        blocks.append(f"## {name}\n")
        if (parameters := get_parameters(value)) is not None:
            signature = re.sub(r"<function .*? at 0x\w+>", "...", str(inspect.Signature(parameters)))
            blocks.append(f"```text\n{name}{signature}\n```\n")
        blocks.append(format_docstring(value) + "\n")
        if base := find_public_base(value):
            blocks.append(f"The other arguments are those of [`{base.__name__}`](#{base.__name__.lower()}).\n")
        if isinstance(value, enum.EnumType):
            blocks.append(f"Members: {', '.join(f'`{member}`' for member in value.__members__)}.\n")
    return "\n".join(blocks)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
