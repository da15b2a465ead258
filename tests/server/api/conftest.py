import pytest

from tests.server.api.agents import save_agent
from tests.servers import serving


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def agent(agent_model):
    with serving("serve", agent_model, "--served-model-name", "agent", "--context-length", 4096) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="session")
def server(scripted):
    with serving("serve", scripted, "--served-model-name", "parrot", "--max-running-requests", 4) as running:
        yield running
        assert "Traceback" not in running.log.read_text()
