"""Workers that have been scraped, without a router around them."""

import gzip

from prometheus_client.parser import text_string_to_metric_families

from kvrouter.router.config.worker_spec import Role, parse_spec
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.engines.scrapes import Scrape
from kvrouter.router.exporters.engine_series import unified_text
from kvrouter.router.workers.worker import Worker
from tests.support.recordings import DATA

RECORDED = sorted(path.name.removesuffix(".txt.gz") for path in (DATA / "scrapes").glob("*.txt.gz"))


def recorded_scrape(name):
    return gzip.decompress((DATA / "scrapes" / f"{name}.txt.gz").read_bytes()).decode()


def kind_of(recording):
    return "sglang" if recording.startswith("sglang") else "vllm"


def scraped(body, name="w", kind="vllm", role="worker"):
    spec = parse_spec({"url": "127.0.0.1:1", "name": name}, Role(role), None)
    worker = Worker(spec, EngineFacts(kind, ()))
    worker.healthy = True
    worker.scrapes.last = Scrape(body if isinstance(body, bytes) else body.encode())
    return worker


def recorded_worker(name):
    return scraped(recorded_scrape(name), name, kind_of(name), name.partition("-")[2])


async def served(*workers):
    return b"".join(await unified_text(workers)).decode()


def samples_of(text, name=None, **labels):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if name in (None, sample.name) and labels.items() <= sample.labels.items()
    ]


def values_of(text, name, **labels):
    return [sample.value for sample in samples_of(text, name, **labels)]
