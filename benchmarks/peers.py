"""Where `install-peers.sh` puts the routers that we compare against."""

from pathlib import Path

_PEERS = Path(__file__).parents[1] / ".peers"

VLLM_ROUTER = _PEERS / "vllm-router/bin/vllm-router"
DYNAMO_PYTHON = _PEERS / "dynamo/bin/python"
