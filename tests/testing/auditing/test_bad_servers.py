"""Servers that refuse, hang or talk nonsense. None of these tests needs a model."""

import gzip
import itertools
import json
import subprocess
import threading
import time

import pytest
from typer.testing import CliRunner

from tenspan import testing as tt
from tenspan.cli.app import app
from tenspan.testing.servers import transport
from tests.support.common import needs_program
from tests.support.real_servers import free_port
from tests.support.runs import contents, toy_run
from tests.support.stand_ins import VLLM, Raw, serving, toy_engine

KEY = 'sk-se/cret&"1'
MARKUP = "<script>alert(1)</script>\x1b[2J\u202e$(touch pwned)'`"


def command(url, *options):
    return CliRunner().invoke(app, ["audit", url, "--quick", *map(str, options)])


def after(count, make, times=None):
    """From completion number `count` on, `make(reply)` is the reply, or only so many `times`."""
    numbers = itertools.count()

    def tamper(path, body, reply):
        if body is not None and count <= next(numbers) < count + (times or 1e9):
            return make(reply)
        return None

    return tamper


def changed(edit):
    def make(reply):
        edit(reply["choices"][0])
        return reply

    return make


def test_without_a_model_a_correct_server_is_inconclusive():
    with serving(VLLM()) as url:
        done = command(f"{url}/v1/", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ok"], report["findings"]) == (3, False, [])
    assert set(report["skipped"]) == {"prose", "copy", "length", "sampling", "template", "stop"}
    assert report["server"] == {"kind": "vLLM", "model": "served"}


def in_a_batch(requests):
    replies = toy_engine(requests)
    return replies[::-1] if len(requests) > 1 else replies


def when_warm():
    seen = set()

    def engine(requests):
        replies = toy_engine(requests)
        for request, reply in zip(requests, replies, strict=True):
            if request.use_cache and tuple(request.prompt) in seen:
                reply["top_log_probs"] = [
                    {t: 3 * v for t, v in top.items()} for top in reply["top_log_probs"]
                ]
            seen.update([tuple(request.prompt)] * request.use_cache)
        return replies

    return engine


def with_one_seed(requests):
    return toy_engine([type(request)(**vars(request) | {"seed": 1}) for request in requests])


@pytest.mark.parametrize(
    ("engine", "probe"),
    [(in_a_batch, "batch"), (when_warm(), "cache"), (with_one_seed, "sampling")],
)
def test_without_a_model_a_server_can_still_contradict_itself(engine, probe, tmp_path):
    with serving(stand_in := VLLM(engine)) as url:
        (finding,) = tt.audit(url, quick=True).findings
        stand_in.received.clear()
        needs_program("curl")
        shown = subprocess.run(finding.curl, shell=True, capture_output=True, check=True).stdout
    assert finding.probe == probe
    assert json.loads(shown)["choices"][0]["token_ids"]
    assert len(stand_in.received) == {"batch": 4, "cache": 2, "sampling": 1}[probe]


def test_a_refused_connection_is_bad_input():
    done = command(f"127.0.0.1:{free_port()}")
    assert done.exit_code == 2
    assert "cannot connect to http://127.0.0.1:" in done.stderr


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1", "http://me:word@127.0.0.1:1", "http://", "nowhere"]
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    done = command(url)
    assert (done.exit_code, "word@" in done.output) == (2, False)
    assert "URL" in done.stderr


BROKEN = {
    "401": (lambda reply: Raw(401), "set TENSPAN_API_KEY"),
    "429": (lambda reply: Raw(429), "on each of 4 tries"),
    "503": (lambda reply: Raw(503, b"busy"), "on each of 4 tries"),
    "cut": (lambda reply: Raw(200, b'{"choi', length=99), "cut short"),
    "oversized": (lambda reply: Raw(200, b" " * (17 << 20)), "over the limit of 16 MiB"),
    "compressed": (
        lambda reply: Raw(200, gzip.compress(b" " * (17 << 20)), [("Content-Encoding", "gzip")]),
        "over the limit of 16 MiB",
    ),
    "not JSON": (lambda reply: Raw(200, b"<html>"), "not JSON"),
    "too deep": (lambda reply: Raw(200, b"[" * 100_000), "not JSON"),
    "no choice": (lambda reply: {"choices": []}, "choices[0].text is missing"),
    "ids as text": (changed(lambda c: c.update(token_ids=["a"])), "is not an integer"),
    "negative id": (changed(lambda c: c.update(token_ids=[-1])), "is out of range"),
    "values as text": (
        changed(lambda c: c["logprobs"].update(token_logprobs=["x"] * 99)),
        "is not a number",
    ),
}


@pytest.mark.parametrize(("make", "words"), BROKEN.values(), ids=BROKEN)
def test_a_server_that_never_works_is_bad_input(make, words):
    with serving(stand_in := VLLM(tamper=after(0, make))) as url:
        done = command(url)
    assert done.exit_code == 2
    assert words in done.stderr
    assert len(stand_in.received) <= 5


@pytest.mark.parametrize(("make", "words"), BROKEN.values(), ids=BROKEN)
def test_a_server_that_breaks_later_loses_no_reply(make, words, tmp_path):
    with serving(stand_in := VLLM(tamper=after(24, make))) as url:
        report = tt.audit(url, quick=True, save=tmp_path)
    assert report.verdict == "inconclusive"
    assert words in report.doubts[0]
    assert len(stand_in.received) < 40
    assert len(tt.Run.load(tmp_path).outputs) == 3
    assert tt.audit(tmp_path).to_dict() == report.to_dict()


@pytest.mark.parametrize("status", [400, 404])
def test_a_server_that_begins_to_refuse_everything_has_not_declined_a_probe(status):
    with serving(VLLM(tamper=after(24, lambda reply: Raw(status, b"no such model")))) as url:
        report = tt.audit(url, quick=True)
    assert "now refuses what it answered before" in report.doubts[0]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_passing_error_is_retried(status):
    with serving(VLLM(tamper=after(22, lambda reply: Raw(status), times=3))) as url:
        assert "cache" not in tt.audit(url, quick=True).skipped


def test_the_wait_that_a_server_asks_for_is_bounded(monkeypatch):
    monkeypatch.setattr(transport, "MAX_RETRY_AFTER", 0.01)
    busy = Raw(429, headers=[("Retry-After", "86400")])
    with serving(VLLM(tamper=after(22, lambda reply: busy, times=1))) as url:
        assert "cache" not in tt.audit(url, quick=True).skipped


def test_a_hang_ends_at_the_timeout():
    released = threading.Event()
    with serving(VLLM(tamper=after(0, lambda reply: released.wait(60) and None))) as url:
        done = command(url, "--timeout", 0.2)
        released.set()
    assert done.exit_code == 2
    assert "no whole reply in 0.2 s" in done.stderr


def test_a_redirect_is_not_followed():
    with serving(elsewhere := VLLM()) as target:
        moved = Raw(307, headers=[("Location", f"{target}/v1/models")])
        with serving(VLLM(tamper=lambda *_: moved)) as url:
            done = command(url)
    assert (done.exit_code, elsewhere.received) == (2, [])
    assert "no redirect is followed" in done.stderr


def test_a_proxy_of_the_environment_gets_nothing_meant_for_this_machine(monkeypatch):
    with serving(proxy := VLLM()) as target, serving(VLLM()) as url:
        monkeypatch.setenv("HTTP_PROXY", target)
        monkeypatch.setenv("NO_PROXY", "")
        monkeypatch.setenv("no_proxy", "")
        assert command(url).exit_code == 3
    assert not proxy.received


def test_no_more_than_eight_requests_are_open_at_once():
    sizes = []

    def engine(requests):
        sizes.append(len(requests))
        time.sleep(0.02 * (requests[0].max_tokens == 12))
        return toy_engine(requests)

    with serving(VLLM(engine)) as url:
        tt.audit(url)
    assert 1 < max(sizes) <= 8


@pytest.mark.parametrize("count", [0, 24])
def test_the_key_is_sent_and_reaches_no_output(count, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSPAN_API_KEY", KEY)
    echo = Raw(401, json.dumps({"error": f"{KEY} is wrong"}).encode())
    with serving(stand_in := VLLM(in_a_batch, tamper=after(count, lambda reply: echo))) as url:
        done = command(url, "--save", tmp_path / "saved", "--html", tmp_path / "page.html")
    assert {headers["Authorization"] for _, headers, _ in stand_in.received} == {f"Bearer {KEY}"}
    assert "$TENSPAN_API_KEY is wrong" in done.output
    written = b"".join(filter(None, contents(tmp_path).values()))
    assert b"cret" not in written + done.output.encode()


def test_what_a_server_says_stays_text(tmp_path):
    def tamper(path, body, reply):
        if body is None:
            reply["data"][0]["id"] = MARKUP
        elif body["temperature"] > 0:
            return Raw(500, MARKUP.encode())
        return None

    with serving(stand_in := VLLM(when_warm(), tamper=tamper)) as url:
        report = tt.audit(url, quick=True)
        stand_in.received.clear()
        needs_program("curl")
        subprocess.run(report.findings[0].curl, shell=True, cwd=tmp_path, capture_output=True)
    assert [body["model"] for _, _, body in stand_in.received] == [MARKUP] * 2
    assert not list(tmp_path.iterdir())
    assert all(line.isprintable() for line in str(report).splitlines())
    assert "alert(1)" in report.to_html()
    assert not any(part in report.to_html() for part in ("<script", "\x1b", "\u202e"))


def test_one_of_several_models_must_be_chosen():
    cards = {"data": [{"id": name, "owned_by": "vllm"} for name in ("one", "two")]}
    with serving(stand_in := VLLM(tamper=lambda path, body, _: None if body else cards)) as url:
        assert "--served-model with one of one, two" in command(url).stderr
        assert command(url, "--served-model", "two").exit_code == 3
    assert {body["model"] for _, _, body in stand_in.received if body} == {"two"}


@pytest.mark.parametrize(
    "options",
    [["--probe", "speed"], ["--precision", "int3"], ["--max-context", 4], ["--timeout", 0]],
)
def test_a_bad_option_is_refused_before_anything_is_sent(options):
    with serving(stand_in := VLLM()) as url:
        assert command(url, *options).exit_code == 2
    assert not stand_in.received


def test_a_golden_is_neither_replaced_nor_taken_for_an_audit(tmp_path):
    toy_run().save(tmp_path)
    before = contents(tmp_path)
    with serving(VLLM()) as url:
        assert "no audit saved" in command(url, "--save", tmp_path).stderr
    assert "tenspan verify" in command(str(tmp_path)).stderr
    assert contents(tmp_path) == before
