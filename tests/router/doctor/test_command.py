"""The command line, its JSON and its bundle."""

import asyncio
import json
import re
import tarfile

import pytest
from click.testing import CliRunner

from kvrouter.router.cli.main import main
from kvrouter.router.config.load import load_settings
from kvrouter.router.doctor.redaction import Redactor
from kvrouter.simulator.api import discovery
from tests.support.process import Command
from tests.support.rig import free_port, warm
from tests.support.stub import reply
from tests.support.waiting import eventually

PLACES = "worker client admin redis info nested argv url log bearer flag hub env tuple pem user echo"
SECRETS = {place: f"S3CRET{place}Value" for place in PLACES.split()}
LOG = """INFO non-default args: {{'api_key': ['{log}', '{tuple}'], 'max_model_len': 2048}}
INFO launched with --admin-api-key {flag} --port 8000
DEBUG headers: Authorization: Bearer {bearer}
HF_TOKEN={hub} and elsewhere, bare: {env} {info} {log}
remote_url: redis://cache:{url}@10.0.0.1:6379
-----BEGIN RSA PRIVATE KEY-----
{pem}
-----END RSA PRIVATE KEY-----
INFO Received request cmpl-1: prompt: 'my {user}', params: SamplingParams(n=1)
the key {worker} was accepted
""".format(**SECRETS)
OTHERS_TOKENS = list(range(171_000, 171_064))


async def test_the_bundle_has_everything_but_secrets(rig, tmp_path, monkeypatch):
    leaks = {
        "api_key": SECRETS["info"],
        "extra_config": json.dumps({"password": SECRETS["nested"]}),
        "launch_command": ["sglang", "--api-key", SECRETS["argv"], "--port", "1"],
    }
    describe = discovery.sglang_server_info
    monkeypatch.setattr(discovery, "sglang_server_info", lambda process: describe(process) | leaks)
    engine = await rig.engine(kind="sglang", api_key=SECRETS["worker"])

    async def echo(call):
        message = f"\x1b[2J[red] got {call.headers['authorization']} with password={SECRETS['echo']}"
        return reply({"error": {"message": message}}, 500)

    stub = await rig.stub(routes={"/v1/completions": echo})
    log, bundle, config = tmp_path / "sglang.log", tmp_path / "b.tar.gz", tmp_path / "kvrouter.yaml"
    log.write_text(LOG)
    config.write_text(
        f"worker: ['{engine.url},name=a', '{stub.url},name=b']\nadmin_key: {SECRETS['admin']}\n"
    )
    engine.pause()

    command = await Command.start(
        rig.stack,
        *("doctor", "--json", "--bundle", bundle, "--config", config, "--log", f"a={log}"),
        *("--api-key", SECRETS["client"], "--redis", f"redis://:{SECRETS['redis']}@127.0.0.1:{free_port()}"),
        KVROUTER_WORKER_KEY=SECRETS["worker"],
        DATABASE_PASSWORD=SECRETS["env"],
    )
    await eventually(lambda: engine.open_requests, within=60)
    headers = {"authorization": f"Bearer {SECRETS['worker']}"}
    anothers = asyncio.create_task(warm(engine, headers=headers, prompt=OTHERS_TOKENS))
    await eventually(
        lambda: any(each.json and each.json["prompt"] == OTHERS_TOKENS for each in engine.requests)
    )
    engine.resume()
    await anothers

    assert await command.ended() == 1
    with tarfile.open(bundle) as tarball:
        files = {
            each.name.removeprefix("kvrouter-doctor/"): tarball.extractfile(each).read().decode()
            for each in tarball
        }
    assert set(files) == {
        *("report.json", "report.txt", "config.json", "versions.json", "workers.json"),
        *("requests.jsonl", "replies.jsonl", "events.jsonl", "logs/1-a.log"),
        *(f"workers/{name}/metrics-{when}.txt" for name in "ab" for when in ("before", "after")),
        *(f"workers/a/{name}.json" for name in ("models", "model_info", "server_info")),
        "workers/b/models.json",
    }
    for name, text in {**files, "output": command.output}.items():
        # One token's digits alone turn up in times and hashes.
        assert not re.search(r"S3CRET|171001\D+171002|\x1b", text), name
    assert bundle.stat().st_mode & 0o077 == 0

    def lines(name):
        return [json.loads(line) for line in files[name].splitlines()]

    report = json.loads(command.output.rpartition("Wrote")[0])
    assert report == json.loads(files["report.json"])
    assert all(check.keys() >= {"name", "worker", "status", "detail", "fix"} for check in report["checks"])
    assert {check["status"] for check in report["checks"] if check["worker"] == "a"} == {"pass"}
    assert "[red] got Bearer [redacted]" in files["report.txt"]
    assert json.loads(files["workers/a/server_info.json"])["page_size"] == 16
    assert "'max_model_len': 2048" in files["logs/1-a.log"]
    assert "sglang:prompt_tokens_total" in files["workers/a/metrics-after.txt"]
    sent = [each["body"] for each in lines("requests.jsonl") if each["worker"] == "a"]
    assert sent == [each.json for each in engine.requests if isinstance(each.json["prompt"], str)]
    assert sorted(each["status"] for each in lines("replies.jsonl")) == [200, 200, 500]
    assert {each["our_hashes"] is None for each in lines("events.jsonl")} == {True, False}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("api_key='two words', x=1", "api_key=[redacted], x=1"),
        (r"{\"secret\": \"abc\"}", r"{\"secret\": [redacted]}"),
        ("https://u:p@ss@host/x?token=abc&y=1", "https://u:[redacted]@host/x?token=[redacted]&y=1"),
        ("Authorization: Basic abc=", "Authorization: Basic [redacted]"),
        ("['--api-key', 'abc']", "['--api-key', [redacted]]"),
        ("serve --api-key abc def --port 1", "serve --api-key [redacted] --port 1"),
        ("SECRET_KEY_BASE=abc #new-token: 610", "SECRET_KEY_BASE=[redacted] #new-token: 610"),
        ("sent k1, not k12", "sent [redacted], not k12"),
        ("api_key=None max_tokens=4 eos_token='</s>'", "api_key=None max_tokens=4 eos_token='</s>'"),
    ],
)
def test_secrets_are_found_in_any_form(text, expected):
    assert Redactor(load_settings({"worker_key": "k1"}, {}), {}).text(text) == expected


@pytest.mark.parametrize(
    ("kept", "cut"),
    [
        ("Generated response cmpl-1 details: output_token_ids: ", "[9, 8]"),
        ("Request resp-1 JSON body: ", '{"model":"m","instructions":"be kind","input":"my diary"}'),
        ("Receive OpenAI: obj=", "ResponsesRequest(input='my diary')"),
        ('{"event": "request.received.openai", "obj": ', '{"query": "my diary"}}'),
        ("Req(rid=1, input_ids=", "array('q', [9, 8]))"),
        ("{'type': 'missing', 'input': ", "{'content': 'my diary'}}"),
        ('{"log":"Request 1 details: prompt: ', r'\"my friend\u0027s diary\""}'),
    ],
)
def test_a_log_loses_what_users_wrote(kept, cut):
    rest = "\nSamplingParams(stop_token_ids=[2], max_tokens=4), prompt: None\n"
    assert Redactor(load_settings({}, {}), {}).log(kept + cut + rest) == f"{kept}[redacted]{rest}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--timeout", "soon"], "not a time above 0"),
        (["--worker", "a:b"], "invalid host or port"),
        (["--log", "missing.log"], "missing.log is not a file"),
        (["--log", "~no-such-user/x.log"], "x.log is not a file"),
        (["--log", "x" * 300], "name too long"),
        (["--worker", "127.0.0.1:1,name=gpu1", "--log", "gpu=x.log"], "did you mean 'gpu1'?"),
        (["--bundle", "no/such/folder.tar.gz"], "cannot write"),
    ],
)
def test_bad_input_is_refused_before_any_check(arguments, message):
    result = CliRunner().invoke(main, ["doctor", *arguments])
    assert (result.exit_code, message in result.output) == (2, True), result.output


async def test_a_working_fleet_exits_with_0(rig):
    prefill, decode = await rig.pair()
    command = await Command.start(rig.stack, "doctor", "--prefill", prefill.url, "--decode", decode.url)
    assert await command.ended() == 0
    assert command.lines[-1] == "21 passed"
