import pytest

from kit_tools import skip_code_generation
from obo_framework.compiler import lowering


@pytest.fixture
def lowered(monkeypatch):
    """Skip code generation, and list the functions that are lowered."""
    functions, decompose = [], lowering.decompose

    def listing(function, *arguments, **keywords):
        functions.append(function)
        return decompose(function, *arguments, **keywords)

    skip_code_generation(monkeypatch)
    monkeypatch.setattr(lowering, "decompose", listing)
    return functions
