import json
import re
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from kvrouter.router.cli.bench import bench
from kvrouter.router.cli.bench_flags import PARAMETERS
from kvrouter.router.virtual import runner
from kvrouter.simulator.profiles import PROFILES
from tests.support.process import Command
from tests.support.rig import free_port
from tests.support.waiting import eventually

SMALL = "--num-documents 4 --docs-per-request 1 --document-size 2048 --output-tokens 4 --total-requests 30"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(bench, line, catch_exceptions=False)


def test_policies_are_compared_in_virtual_time_and_a_seed_repeats(run):
    line = f"{SMALL} --prefill 4 --decode 2 --warm-up-share 0 --policy kv_aware --policy round-robin --json -"
    result = run(line)
    aware, blind = json.loads(result.stdout)["runs"]
    assert (result.exit_code, aware["label"], blind["label"]) == (0, "kv_aware", "round_robin")
    assert aware["summary"]["hit_rate"] > blind["summary"]["hit_rate"] > 0
    assert {f"prefill-{number}" for number in range(4)} <= blind["summary"]["prefill_requests"].keys()
    assert re.search(rf"Hit rate, device +{aware['summary']['hit_rate']:.1%}", result.stderr)
    assert "takes 2, 4 and 8 requests" in result.stderr
    assert "Warning" not in result.stderr
    assert run(line).stdout == result.stdout != run(f"{line} --seed 1").stdout


def test_the_report_stands_alone_and_shows_an_earlier_run_beside(run):
    run(f"{SMALL} --policy kv_aware --label '<script>[/b]' --json old.json")
    result = run("--stages rag-hbm --duration 30 --policy kv_aware --beside old.json --html report.html")
    assert "<script>[/b]" in result.stdout
    assert "kv_aware: The run is shorter than its warm-up" in result.stdout
    page = Path("report.html").read_text()
    assert "These runs differ" in page
    assert not re.search(r"<script|src=|url\(|https?:", page)
    plots = [ElementTree.fromstring(each) for each in re.findall(r"<svg.*?</svg>", page, re.DOTALL)]
    assert len(plots) == 4
    for plot in plots:
        lines = [line.get("points").split() for line in plot.iter("polyline")]
        assert [len(line) > 1 for line in lines] == [True, True]
        points = [tuple(map(float, point.split(","))) for line in lines for point in line]
        assert all(0 < x < 526 and 0 < y < 280 for x, y in points)


def test_a_list_of_agents_is_plotted_as_a_line_for_each_policy(run):
    small = "--workers 2 --shrink 64 --block-size 8 --ramp-sec 5 --duration 100 --profile h200-8b"
    result = run(f"{small} --agents 8,2 --policy kv_aware --policy round_robin --json - --html report.html")
    runs = json.loads(result.stdout)["runs"]
    assert [each["label"] for each in runs] == ["kv_aware"] * 2 + ["round_robin"] * 2
    few, many = (each["agent_summaries"][0] for each in runs[:2])
    assert (few["agents"], many["agents"], many["turns_per_s"] > 2 * few["turns_per_s"]) == (2, 8, True)
    assert re.search(rf"kv_aware +8 +{many['turns_per_s']:.3f}", result.stderr)
    assert "Warning" not in result.stderr
    first = runs[0]["outcomes"][0]
    assert first["prefill_s"] == pytest.approx(PROFILES["h200-8b"].prefill_seconds(first["prompt_tokens"]))
    plot = ElementTree.fromstring(re.search(r"<svg.*?</svg>", Path("report.html").read_text(), re.DOTALL)[0])
    assert plot.get("aria-label") == "Throughput against agents"
    assert [len(line.get("points").split()) for line in plot.iter("polyline")] == [2, 2]


def test_each_stage_gets_its_own_figures(run):
    stages = [{"type": kind, "workload_params": {"total_requests": 5}} for kind in ("chat", "zipf")]
    Path("two.json").write_text(json.dumps({"workload": {"stages": stages}}))
    result = run("--stages two.json --workers 1 --policy kv_aware --json -")
    assert [each["requests"] for each in json.loads(result.stdout)["runs"][0]["stage_summaries"]] == [4, 4]
    assert "Stage 2" in result.stderr


def test_a_run_that_completes_nothing_reports_why_and_fails(run):
    result = run(f"{SMALL} --num-blocks 2 --policy kv_aware --html report.html")
    assert result.exit_code == 1
    assert "30 of all 30 requests failed" in result.stdout
    assert "30 of all 30 requests failed" in Path("report.html").read_text()


def test_an_interrupted_comparison_still_reports(run, monkeypatch):
    def interrupted_run(*arguments, on_progress, real_run=runner.run, **options):
        def interrupt(outcome):
            on_progress(outcome)
            raise KeyboardInterrupt

        real_run(*arguments, on_progress=interrupt, **options)

    monkeypatch.setattr(runner, "run", interrupted_run)
    result = run(f"{SMALL} --json - --html report.html")
    [partial] = json.loads(result.stdout)["runs"]
    assert (result.exit_code, len(partial["outcomes"])) == (130, 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "stage 1 would never end"),
        ("--duration 1 --docs-per-request 11", "docs_per_request (11) may not exceed num_documents (10)"),
        ("--jitter 2", "'--jitter': must be a number from 0 to 1"),
        ("--policy kv_awar", "did you mean 'kv_aware'"),
        ("--stages rag-hbm-dran", "did you mean 'rag-hbm-dram'"),
        ("--stages none.json", "cannot read none.json"),
        ("--stages rag-hbm --workload zipf", "not both"),
        ("--stages rag-hbm --html no/report.html", "there is no folder no"),
        ("--stages rag-hbm --model m", "--model needs --url"),
        ("--url 127.0.0.1:{port} --workers 2", "--workers is for virtual time"),
        ("--extra-body [1]", "must be a JSON object"),
        ("--agents 4,x", "'--agents': must be a whole number from 1 to 10,000, not 'x'"),
        ("--agents 4 --workload zipf", "--agents needs an agents workload"),
        ("--agents 4 --max-concurrent-requests 2", "--max-concurrent-requests needs a rag or"),
        ("--profile h200", "did you mean 'h200-8b'"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(run, line, message):
    result = run(line.format(port=free_port()))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_server_that_is_down_is_named(run):
    url = f"http://127.0.0.1:{free_port()}"
    result = run(f"--url {url} --stages rag-hbm")
    assert result.exit_code == 1
    assert f"{url}: no server answers: connection refused" in result.stderr


async def test_ctrl_c_still_reports(rig, tmp_path):
    engine, results = await rig.engine(), tmp_path / "results.json"
    flags = f"{SMALL} --total-requests 1000000 --request-rate 200 --max-concurrent-requests 1".split()
    command = await Command.start(rig.stack, "bench", "--url", engine.url, "--json", str(results), *flags)
    await eventually(lambda: len(engine.requests) > 3, within=60)
    command.process.send_signal(signal.SIGINT)
    assert await command.ended() == 130
    assert "TTFT p99" in command.output
    assert json.loads(results.read_text())["runs"][0]["summary"]["completed"] >= 3


def test_the_manual_names_every_flag_and_parameter():
    manual = (Path(__file__).parents[3] / "docs/bench.md").read_text()
    names = [each.name if each.name in PARAMETERS else each.opts[0] for each in bench.params]
    assert [name for name in names if not re.search(rf"`{name}[` ]", manual)] == []
