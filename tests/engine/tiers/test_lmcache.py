"""Against the real package. It stays in the servers' processes."""

import json
from importlib.util import find_spec

import pytest

from tests.engine.tiers.test_disk import complete, prompt
from tests.servers import serving, wait_for

pytestmark = pytest.mark.skipif(not find_spec("lmcache"), reason="needs the lmcache extra")


def test_two_servers_share_a_prefix_through_lmcache(tiny, tmp_path):
    adapter = json.dumps({"type": "fs", "base_path": str(tmp_path)})
    arguments = f"--l1-size-gb 0.1 --l1-init-size-gb 1 --l2-adapter '{adapter}'"
    flags = "serve", tiny(), "--max-total-tokens", 256, "--enable-lmcache", "--lmcache-args", arguments
    with serving(*flags) as one, serving(*flags) as other:
        assert "LMCRadixCache" in one.log.read_text()
        cached, cold = complete(one, prompt())
        assert cached == 0
        wait_for(lambda: len(list(tmp_path.glob("*.data"))) == 3)
        assert complete(other, prompt()) == (192, cold)
        complete(one, prompt(1, 250))  # which empties its pool
        assert complete(one, prompt()) == (192, cold)

        wait_for(lambda: len(files := list(tmp_path.glob("*.data"))) == 6 and files)
        assert complete(other, prompt(), cache_salt="another's") == (0, cold)
        wait_for(lambda: len(list(tmp_path.glob("*.data"))) == 9)
        for file in tmp_path.glob("*.data"):
            file.write_bytes(file.read_bytes()[:-3] + b"rot")
        assert complete(other, prompt(1, 250))[0] == 0
        assert "fails its checksum" in other.log.read_text()
        assert "Traceback" not in one.log.read_text() + other.log.read_text()
