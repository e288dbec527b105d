import gc
import os
from contextlib import AsyncExitStack

import pytest
import uvloop

# The tests use no network, and no settings of the machine that runs them.
os.environ["HF_HUB_OFFLINE"] = "1"
for name in [name for name in os.environ if name.startswith(("KVROUTER_", "OTEL_"))]:
    del os.environ[name]
# Or each command that a test starts would compile the whole source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
pytest.register_assert_rewrite("tests.support")


def pytest_collection_finish():
    # As `kvrouter serve` does. A full collection would otherwise stop every router of a test for 0.3 s.
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def tokenizer_dir(tmp_path_factory):
    from kvrouter.simulator.tokenizer import write_tokenizer

    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tokenizer_loaded_once(tokenizer_dir):
    """Compiling the simulator's chat template took a fifth of a short test. Any other is loaded as usual."""
    from kvrouter.router.tokenize.local import load_tokenizers

    loaded = load_tokenizers(str(tokenizer_dir), may_download=False)

    def load(source, may_download):
        return loaded if source == str(tokenizer_dir) else load_tokenizers(source, may_download)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("kvrouter.router.tokenize.model.load_tokenizers", load)
        yield


@pytest.fixture
async def rig(tokenizer_dir, tokenizer_loaded_once):
    from tests.support.rig import Rig

    async with AsyncExitStack() as stack:
        rig = Rig(stack, tokenizer_dir)
        # Or on a slow machine, a paused engine would get canaries, and a held stream its headers too early.
        rig.default_flags |= {"hang_timeout": "600", "keep_alive_interval": "600"}
        yield rig


@pytest.fixture(params=["memory", "redis"])
async def each_store(request, rig):
    """Runs a test once for each store. Its routers must not be able to tell them apart."""
    if request.param == "redis":
        rig.default_flags["redis"] = (await rig.redis()).url
