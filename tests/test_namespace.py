import subprocess
import sys

import pytest

import gmsa_jax as gmsa


@pytest.mark.parametrize("name", gmsa.__all__)
def test_lazy_export_resolves(name):
    assert getattr(gmsa, name).__name__ == name


def test_help_does_not_import_jax():
    program = "import sys; from gmsa_jax.cli.main import main; main(['--help']); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
