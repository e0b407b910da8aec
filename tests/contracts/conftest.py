import pytest

from jaxnb.runtime import force


@pytest.fixture(autouse=True)
def forced_path(request):
    """Force the execution path that the test's `path` parameter names, if it has one."""
    callspec = getattr(request.node, "callspec", None)
    with force(callspec.params.get("path") if callspec else None):
        yield
