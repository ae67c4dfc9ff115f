"""The registry of tasks that are defined outside the package."""

import ast
import dataclasses
import functools
import hashlib
import inspect
import json
import linecache
import typing
from collections.abc import Callable
from typing import Any, ClassVar

import pydantic

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.plugins import attribute_errors
from gmsa_jax.core.registry import Registry
from gmsa_jax.tasks.task import Task, TaskConfig


class PluginTaskConfig(TaskConfig):
    """The config section of a registered function. Its fields are the function's parameters."""

    task_function: ClassVar[Callable[..., Task]]
    source_file: ClassVar[str]
    source_hash: ClassVar[str]

    def build_task(self) -> Task:
        function = type(self).task_function
        with attribute_errors(self.source_file):
            task = function(**dict(self))
        if not isinstance(task, Task):
            raise GmsaError(f"{function.__name__} in {self.source_file} must return a Task, not {task!r:.100}.")
        description = task.description or (inspect.getdoc(function) or "").partition("\n\n")[0].replace("\n", " ")
        return dataclasses.replace(task, description=description, source_file=self.source_file)

    def describe_items(self) -> Any:
        # A changed target changes the scores. Objects that are not JSON data are covered by the code's hash.
        samples = [[s.id, s.messages, s.fields, s.target] for s in self.build_task().load_samples()]
        return json.dumps(samples, skipkeys=True, default=lambda value: type(value).__name__)

    def get_provenance(self) -> dict[str, Any]:
        # A run must not resume under changed code: its records would mix two versions of a scorer.
        return {"code_sha256": self.source_hash}


def _create_config_type(name: str, function: Callable[..., Task]) -> type[PluginTaskConfig]:
    if not (inspect.isfunction(function) and name.replace("-", "_").isidentifier() and name[0] != "_"):
        raise GmsaError(f"Cannot register the task {name!r}: it needs a function, and an identifier as its name.")
    annotations, fields = typing.get_type_hints(function, include_extras=True), dict[str, Any]()
    for key, parameter in inspect.signature(function).parameters.items():
        is_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not is_keyword or key[0] == "_" or hasattr(PluginTaskConfig, key) or key in PluginTaskConfig.__class_vars__:
            raise GmsaError(f"The parameter {key!r} of the task {name!r} cannot be a config key. Rename it.")
        default = ... if parameter.default is parameter.empty else parameter.default
        # Command-line values are strings, so a parameter without an annotation takes its default's type.
        fields[key] = (annotations.get(key, Any if default in (..., None) else type(default)), default)
    config_type = pydantic.create_model(name, __base__=PluginTaskConfig, __module__=function.__module__, **fields)
    config_type.__qualname__ = function.__qualname__
    config_type.task_function, config_type.source_file = function, inspect.unwrap(function).__code__.co_filename
    linecache.checkcache(config_type.source_file)
    code = ast.unparse(ast.parse("".join(linecache.getlines(config_type.source_file))))  # Without comments or layout.
    config_type.source_hash = hashlib.sha256(code.encode()).hexdigest()
    return config_type


_SOURCE_FILES: dict[str, str] = {}

TASKS = Registry[type[TaskConfig]]("task", "gmsa_jax.tasks", _create_config_type)


def register_task(function: Callable[..., Task] | None = None, *, name: str | None = None) -> Any:
    """Register a function that returns a `Task`. Use it as `@register_task` or `@register_task(name=...)`.

    The name becomes a section of the evaluation config, and the function's parameters become that section's keys.

    Args:
        function: Builds the task. The first paragraph of its docstring is the task's default description.
        name: The task's name (default: the function's).

    Returns:
        `function`, unchanged.
    """
    if function is None:
        return functools.partial(register_task, name=name)
    name = name or getattr(function, "__name__", str(function))
    config_type = _create_config_type(name, function)
    TASKS.register(name, config_type)
    _SOURCE_FILES[name] = config_type.source_file
    return function


def find_tasks_defined_in(source_file: str) -> list[str]:
    """Return the names of the tasks that the imported file `source_file` has registered."""
    return [name for name in TASKS if _SOURCE_FILES.get(name) == source_file]
