"""The config of an OpenAI-compatible endpoint."""

import os
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from gmsa_jax.core.config import Config
from gmsa_jax.core.errors import GmsaError, UnknownNameError

_PARAMETERS = (
    *("model", "max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "seed", "stop"),
    *("response_format", "tools"),
)


class Endpoint(Config):
    """A model behind an OpenAI-compatible API. Configs are stored in run directories, so it never holds the key."""

    url: str
    """Up to and including the version, such as http://127.0.0.1:8080/v1."""
    model: str
    """The model's name on the server."""
    key_env: str | None = None
    """The environment variable that holds the key. Without it no key is sent."""
    length_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The request parameter that carries the token limit."""
    omit: tuple[str, ...] = ()
    """Request parameters that this server rejects."""

    # These change no reply. They are left out of a run's config, so that a resumed run may change them.
    concurrency: PositiveInt = Field(default=8, exclude=True)
    """Requests in flight."""
    retries: NonNegativeInt = Field(default=6, exclude=True)
    """Further attempts per request."""
    timeout: PositiveFloat = Field(default=120.0, exclude=True)
    """Seconds per attempt."""
    cache: str | None = Field(default="api_cache", exclude=True)
    """The directory of a run's cached replies, relative to the run directory. None disables the cache."""
    check_truncation: bool = Field(default=True, exclude=True)
    """Stop if `usage.prompt_tokens` shows that the server dropped part of a conversation."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError("the url cannot hold a login or a query. Name the key's variable with key_env.")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
            raise ValueError("the url must look like https://HOST/v1.")
        return url.rstrip("/")

    @field_validator("key_env", mode="before")
    @classmethod
    def _check_key_env(cls, name: Any) -> Any:
        # Checked here because pydantic's own message would print the value.
        if isinstance(name, str) and not (name.isidentifier() and name.isascii() and name == name.upper()):
            raise ValueError("key_env takes the name of an environment variable, such as OPENAI_API_KEY, not the key.")
        return name

    @field_validator("omit")
    @classmethod
    def _check_omit(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in _PARAMETERS:
                raise UnknownNameError("request parameter", name, _PARAMETERS)
        return names

    @property
    def is_openai(self) -> bool:
        """Whether `url` is OpenAI's own API, global or regional."""
        parts = urlsplit(self.url)
        return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")

    def read_key(self) -> str:
        """Return the key from the variable `key_env`, or "" if none is named. An error never shows the key."""
        if self.key_env is None:
            return ""
        key = os.environ.get(self.key_env, "").strip()
        subject = f"The environment variable {self.key_env}, the key for {self.url},"
        if not key:
            raise GmsaError(f"{subject} is not set.")
        for index, character in enumerate(key):
            if not "!" <= character <= "~" or character in "\"'":
                raise GmsaError(
                    f"{subject} has the character {character!r} (U+{ord(character):04X}) at index {index}. "
                    "Set it again without quotes, spaces or non-ASCII characters."
                )
        return key
