FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY kvrouter kvrouter
COPY events events
COPY state state
COPY router router
COPY simulator simulator
RUN python -m venv /opt/kvrouter \
    && /opt/kvrouter/bin/pip install --no-cache-dir --constraint constraints.txt '.[otel]'
# A simulated engine keeps its tokenizer in its own container, where a router cannot read it.
RUN /opt/kvrouter/bin/python -I -c "import pathlib, kvrouter.simulator.tokenizer as t; t.write_tokenizer(pathlib.Path('/opt/kvrouter/sim-tokenizer'))"

FROM python:3.11-slim
COPY --from=build /opt/kvrouter /opt/kvrouter
RUN useradd --uid 10001 --home-dir /tmp --no-create-home kvrouter
# A number, so that Kubernetes can tell that it is not root. Only /tmp need be writable.
USER 10001
ENV PATH=/opt/kvrouter/bin:$PATH KVROUTER_HOST=0.0.0.0 HF_HOME=/tmp/huggingface
EXPOSE 8080
ENTRYPOINT ["kvrouter"]
CMD ["serve"]
