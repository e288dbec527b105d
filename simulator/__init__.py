"""Engines that behave like vLLM and SGLang on the wire, without a model, and the load to drive them.

An `engine` takes a request through `http` and `api`. Each of its sequences becomes a leg of a connector in
`handoff`, and runs on a `rank`, which steps the scheduler and prefix cache in `core`. The rank's `publisher`
sends cache changes as KV events. `workloads` and `loadgen` are the client side of `kvrouter bench`.
"""
