"""How this process names itself to a collector."""

import os
import socket
from importlib.metadata import version

from opentelemetry.sdk.resources import OTELResourceDetector, Resource


def own_resource() -> Resource:
    defaults = {
        "service.name": "kvrouter",
        "service.version": version("kvrouter"),
        # Without one, a collector would take the replicas' counters for one series.
        "service.instance.id": f"{socket.gethostname()}-{os.getpid()}",
    }
    return Resource.create(defaults).merge(OTELResourceDetector().detect())
