import sys

import pytest

from gmsa_jax import GmsaError
from gmsa_jax.core.registry import Registry

MODULES = {
    "example_host": "from gmsa_jax.core.registry import Registry\nREGISTRY = Registry('shape', 'example.shapes')",
    "example_values": "SQUARE = 4",
    "example_hooks": "from example_host import REGISTRY\nREGISTRY.register('triangle', 3)",
    "example_broken": "raise RuntimeError('no licence')",
}
ENTRY_POINTS = """[example.shapes]
square = example_values:SQUARE
triangle = example_hooks
broken = example_broken
silent = example_values
"""


@pytest.fixture
def registry(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(source)
    (tmp_path / "example-1.dist-info").mkdir()
    (tmp_path / "example-1.dist-info/METADATA").write_text("Name: example\nVersion: 1\n")
    (tmp_path / "example-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    from example_host import REGISTRY

    yield REGISTRY
    for name in MODULES:
        sys.modules.pop(name, None)


def test_entry_point_is_imported_only_when_looked_up(registry):
    assert list(registry) == ["broken", "silent", "square", "triangle"] and "square" in registry
    assert "example_values" not in sys.modules
    assert (registry["square"], registry["triangle"], registry.get("circle"), len(registry)) == (4, 3, None, 4)
    assert "example_broken" not in sys.modules


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sqare", "Unknown shape 'sqare'. Did you mean 'square'"),
        ("broken", "Cannot load the shape 'broken' from example_broken.*no licence"),
        ("silent", "did not register the shape 'silent'"),
    ],
)
def test_failed_lookup_names_the_cause(registry, name, message):
    with pytest.raises(GmsaError, match=message):
        registry[name]


def test_name_can_be_registered_again_only_by_the_same_definition():
    def define_function():
        def square(): ...

        return square

    registry = Registry("shape", "example.none")
    registry.register("square", define_function())
    assert registry.register("square", define_function()) is registry["square"]
    with pytest.raises(GmsaError, match="already registered"):
        registry.register("square", define_function)
