"""Settings as people really type them."""

import pytest

from kvrouter.router.cli.settings_flags import describe
from kvrouter.router.config.load import load_settings, reload_settings, stray_variables
from kvrouter.router.config.values import ConfigError

FILE = """\
port: 9000
ttft-target: 2.5s
api_key: 0123
tokenizer:
  small: org/small
prefill:
  - gpu1:8000/v1/, name = p1
workers:
  - url: HTTP://GPU2:8000/
    role: Decode
    init_port: [7300, 7301]
    alloc_port: 53:10
"""
SELECTORS = ["app", "!canary", "llm-d.ai/role == decode, tier!=", "role in (a, b),zone notin(c),gpus>1"]


@pytest.fixture
def load_file(tmp_path):
    def load(content, flags=(), environ=()):
        path = tmp_path / "kvrouter.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings({"config": str(path), **dict(flags)}, dict(environ))

    return load


def workers_of(settings):
    return sorted((spec.role, spec.id, spec.address.url) for spec in settings.workers)


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n"),
        FILE.encode("utf-16"),
        FILE.replace("\n", " \t\n"),
        FILE.replace("port: 9000", "PORT: '9000'").replace("Decode", "DECODE"),
    ],
    ids=["plain", "bom and crlf", "utf-16", "trailing blanks", "letter case"],
)
def test_a_file_means_the_same_however_it_was_saved(load_file, content):
    settings = load_file(content)
    assert (settings.port, settings.ttft_target, settings.api_key) == (9000, 2.5, "0123")
    assert settings.tokenizers == {"small": "org/small"}
    assert workers_of(settings) == [
        ("decode", "gpu2-8000", "http://gpu2:8000"),
        ("prefill", "p1", "http://gpu1:8000"),
    ]
    assert (settings.workers[0].init_port, settings.workers[0].alloc_port) == ((7300, 7301), (53, 10))


def test_a_flag_beats_a_variable_which_beats_the_file(load_file):
    environ = {
        "KVROUTER_PORT": "9001",
        "KVROUTER_TTFT_TARGET": "500ms",
        "KVROUTER_DECODE": "a:1,name=x b:2,c:3",
    }
    settings = load_file(FILE, {"port": "9002"}, environ)
    assert (settings.port, settings.ttft_target, settings.api_key) == (9002, 0.5, "0123")
    assert [name for _, name, _ in workers_of(settings)] == ["b-2", "c-3", "x", "p1"]


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" http://gpu:8000// ", "http://gpu:8000"),
        ("gpu:8000/v1/chat/completions", "http://gpu:8000"),
        ("https://gpu:443/team/v1", "https://gpu/team"),
        ("[::1]:8000", "http://[::1]:8000"),
    ],
)
def test_urls(typed, url):
    assert load_settings({"worker": [typed]}, {}).workers[0].address.url == url


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\npolcy: kv_aware", "line 2: unknown key 'polcy'; did you mean 'policy'?"),
        ("policy: roundrobin", "policy: unknown value 'roundrobin'; did you mean 'round_robin'?"),
        ("port: 80a", "line 1: port: '80a' is not a port number"),
        ("port: [1, 2]", "port takes a single value"),
        ("port: 1\nport: 2", "line 2: 'port' is given twice"),
        ("port: 1\nadmin_port: 1", "admin_port must differ from port"),
        ("ttft_target: 2,5", "ttft_target: '2,5' is not a time"),
        ("ttft_target: nan", "ttft_target: 'nan' is not a time"),
        ("ttft_target: 1h30", "ttft_target: '1h30' is not a time"),
        ("ttft_target: 2 weeks", "ttft_target: '2 weeks' is not a time"),
        ("ttft_target: 0m", "ttft_target: '0m' is not a time above 0"),
        ("max_body_bytes: 1.5", "max_body_bytes: '1.5' is not a size"),
        ("max_body_bytes: 0MiB", "max_body_bytes: '0MiB' is not a size above 0"),
        ("max_open_requests: 1Ki", "max_open_requests: '1Ki' is not a whole number"),
        ("port: 1\napi_key: ${TEAM_KEY}", "line 2: api_key: the variable TEAM_KEY is not set"),
        ("worker:\n- a:1\n- url: ${GPU}:1", "line 3: worker: the variable GPU is not set"),
        ("api_key: ${TEAM_KEY:-}", "api_key is empty"),
        ("api_key: ${TEAM_KEY", "api_key: write ${NAME}"),
        ("api_key: ${env:TEAM_KEY}", "api_key: write ${NAME}"),
        ("api_key: $TEAM_KEY", "must be written as ${NAME}"),
        ("api_key: $(TEAM_KEY)", "must be written as ${NAME}"),
        ("api_key: '{{ team_key }}'", "must be written as ${NAME}"),
        ("api_key: os.environ/TEAM_KEY", "must be written as ${NAME}"),
        ("api_key: !env TEAM_KEY", "a variable is written as ${NAME}"),
        ("worker: [${GPU}:1]", "put quotes around a value that holds ${NAME}"),
        ("worker_selector: !canary", "put quotes around a value that starts with !"),
        ("host: localhost:80", "host: 'localhost:80' is not a host name"),
        ("api_key:", "api_key is empty"),
        ("tokenizer: ./nowhere", "tokenizer: nowhere does not exist"),
        ("worker:\n\t- a:1", "line 2: YAML allows no tabs"),
        ("port:9000", "with a space after the colon"),
        (b"port: 1\n# caf\xe9", "line 2: not UTF-8"),
        ("port: 1\nhost:\xa0a\nshed: no", "line 2: remove the invisible character U+00A0 (no-break space)"),
        ("tokenizer:\n\xa0\xa0small: org/small", "line 2: remove the invisible character U+00A0"),
        ("tokenizer: org/small\u200b", "line 1: remove the invisible character U+200B"),
        ("port: 1".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a: &a [*a]", "nested too deeply"),
        ("worker: a:1,evnts=5557", "worker: unknown key 'evnts'; did you mean 'events'?"),
        ("worker: a:1,events=http://a:1", "events: 'http://a:1' is not a ZMQ address"),
        ("worker: a:1,events:5557", "'events:5557' is neither a URL nor key=value"),
        ("worker: {url: 'a:1', URL: 'b:1'}", "a key is given twice for one worker"),
        ("worker: a:1,prefill", "'prefill' is neither a URL nor key=value"),
        ("worker_selector: 'app: vllm'", "worker_selector: 'app: vllm' is not a label selector"),
        ("decode_selector: app=vllm role=decode", "is not a label selector"),
        ("decode_selector: app=vllm,", "is not a label selector"),
        ("prefill_selector: role in (a,b", "is not a label selector"),
        ("prefill_selector: ''", "prefill_selector is empty"),
        ("namespace: ../x", "namespace: '../x' is not a Kubernetes namespace"),
        ("fleet: a:b", "fleet: 'a:b' must be letters"),
        ("worker: a:99999", "url: 'a:99999' has an invalid host or port"),
        ("worker: 8000", "a port without a host"),
        ("worker: ftp://a:1", "must start with http:// or https://"),
        ("worker: http//a:1", "is not a URL"),
        ("prefill: a:1\ndecode: http://a:1/", "url http://a:1 is already used by"),
        ("prefill: {url: 'a:1', role: decode}", "role: 'decode' contradicts 'prefill'"),
        ("workers:\n  - {url: 'a:1', role: decoder}", "line 2: workers: role: unknown value 'decoder'"),
    ],
)
def test_a_mistake_is_named_with_its_key(load_file, content, message):
    with pytest.raises(ConfigError) as raised:
        load_file(content)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        *(f"api_key: {each}" for each in ("'hunter2", "hunter2é", "*hunter2", "!hunter2", "!hunter2!x")),
        *(f"api_key: {each}" for each in ("$HUNTER2", "a${hunter2", "${SECRET}é")),
        *(f"{key}: ${{SECRET}}" for key in ("port", "policy", "redis", "max_body_bytes")),
        "worker: http://me:hunter2@a:1",
        "worker: http://me:${SECRET}@a:1",
        "workers: [{url: 'a:1', role: '${SECRET}'}]",
        "tokenizer: /${SECRET}",
    ],
)
def test_no_error_repeats_a_secret(load_file, content):
    with pytest.raises(ConfigError) as raised:
        load_file(content, environ={"SECRET": "hunter2:x"})
    assert "hunter2" not in str(raised.value).lower()


WITH_VARIABLES = """\
api_key: ${TEAM_KEY}
admin_key: pa$$w0rd$x$${TEAM_KEY}
worker_key: ${UNSET}
port: ${PORT:-9000}
redis: redis://:${PASSWORD}@cache
tokenizer:
  ${MODEL}: org/${MODEL}
worker:
  - ${HOST}:1
  - {url: "${HOST}:2"}
"""
VARIABLES = {"TEAM_KEY": "a: #${HOST}\n", "PORT": "", "PASSWORD": "hunter2", "MODEL": "small", "HOST": "gpu"}


def test_any_value_in_the_file_may_come_from_a_variable(load_file):
    settings = load_file(WITH_VARIABLES, {"worker_key": "${flag}"}, VARIABLES)
    assert (settings.api_key, settings.admin_key) == ("a: #${HOST}", "pa$$w0rd$x${TEAM_KEY}")
    assert (settings.worker_key, settings.port, settings.redis.options["password"]) == (
        "${flag}",
        9000,
        "hunter2",
    )
    assert settings.tokenizers == {"small": "org/small"}
    assert [spec.id for spec in settings.workers] == ["gpu-1", "gpu-2"]
    assert "hunter2" not in repr(settings) + repr(settings.origin) + describe(settings).decode()


def test_a_reload_fills_in_the_same_variables(load_file):
    origin = load_file("worker: a:1", environ=VARIABLES).origin
    assert reload_settings(origin, b"worker: ${HOST}:3").workers[0].id == "gpu-3"
    with pytest.raises(ConfigError, match="the variable PORT is empty"):
        reload_settings(origin, b"worker: a:${PORT}")


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("request_timeout", "2m", 120),
        ("request_timeout", "1h", 3600),
        ("request_timeout", "1h 30m", 5400),
        ("request_timeout", "1.5 Minutes", 90),
        ("request_timeout", "1m500ms", 60.5),
        ("request_timeout", "1e3", 1000),
        ("shutdown_grace", "0m", 0),
        ("max_body_bytes", "64MiB", 2**26),
        ("max_body_bytes", "4096", 4096),
        ("max_open_bytes", "1.5Gi", 3 * 2**29),
        ("max_event_bytes", "64 MB", 64_000_000),
    ],
)
def test_units_in_a_flag_a_variable_and_the_file(load_file, key, typed, value):
    loaded = [
        load_settings({key: typed}, {}),
        load_settings({}, {f"KVROUTER_{key.upper()}": typed}),
        load_file(f"{key}: {typed}"),
    ]
    assert [getattr(settings, key) for settings in loaded] == [value] * 3


@pytest.mark.parametrize("selector", SELECTORS)
def test_selectors(selector):
    assert load_settings({}, {"KVROUTER_DECODE_SELECTOR": selector}).selectors == {"decode": selector}


def test_a_misspelt_variable_is_pointed_out_but_those_of_kubernetes_are_not():
    environ = {
        "KVROUTER_POLCY": "x",
        "KVROUTER_PORT": "tcp://10.0.0.1:8080",
        "KVROUTER_SERVICE_HOST": "10.0.0.1",
        "KVROUTER_SERVICE_PORT_HTTP": "8080",
        "KVROUTER_PORT_8080_TCP_PROTO": "tcp",
        "KVROUTER_ADMIN_PORT": "udp://10.0.0.2:8081",
        "KVROUTER_REDIS_PORT": "tcp://10.0.0.3:6379",
        "KVROUTER_WORKER_SERVICE_PORT": "8000",
    }
    assert stray_variables(environ) == ["KVROUTER_POLCY is not a setting; did you mean 'policy'?"]
    assert load_settings({}, environ) == load_settings({}, {})


def test_an_empty_key_variable_is_pointed_out():
    assert stray_variables({"KVROUTER_API_KEY": ""}) == ["KVROUTER_API_KEY is empty, so no such key is set"]
