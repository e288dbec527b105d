"""Advice that several checks give. An engine's or a connector's own is in its profile or its module."""

SEE_LOG = "Its log has the cause; give it as --log, and doctor names the causes that it knows."
HUNG = (
    "Restart the engine. If it is only slow or overloaded, raise --timeout, and --hang-timeout if it is set."
)
OTHER_NODES = (
    "Give the hosts of its other nodes as nodes= in its SPEC, or let the selector match all the pods of its "
    "LeaderWorkerSet."
)
IPV6_EVENTS = (
    'An engine binds tcp://*:PORT on IPv4 alone. Give vLLM "endpoint":"tcp://*:0" and its IPv6 address as '
    "VLLM_HOST_IP. SGLang needs an IPv4 address, given as events=tcp://HOST:PORT."
)
MORE_TIME = "Run doctor again, with a longer --timeout if need be."
