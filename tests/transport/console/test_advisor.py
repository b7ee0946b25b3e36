import subprocess
import sys

import pytest

from ledger.config.settings import load_settings
from ledger.errors import BadInput
from tests.transport.deepseek import API_KEY, DONE, KEEP_ALIVE, STALL, answer, chunk, deepseek
from transport.console import advisor
from transport.console.advisor import AdvisorFailed, Message, advise, check_connectivity

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(advisor, "_FIRST_RETRY_DELAY_S", 0.01)


def settings_for(mock, **variables):
    return load_settings({**mock.variables, **variables})


async def ask(mock, **variables):
    pieces = advise(settings_for(mock, **variables), [Message("user", "Why?")])
    return [(piece.kind, piece.text) async for piece in pieces]


def text_of(pieces):
    return "".join(text for kind, text in pieces if kind == "text")


async def test_streams_an_answer_after_keep_alives():
    with deepseek([KEEP_ALIVE, KEEP_ALIVE, *answer("Be", "cause\u2028é")]) as mock:
        pieces = await ask(mock)
    assert [kind for kind, _ in pieces] == ["waiting", "waiting", "text", "text"]
    assert text_of(pieces) == "Because\u2028é"
    (request,) = mock.requests
    assert request["messages"][1:] == [{"role": "user", "content": "Why?"}]
    assert request["thinking"] == {"type": "disabled"}
    assert request["max_tokens"] == 1024
    assert "tools" not in request


@pytest.mark.parametrize(
    ("status", "fix"),
    [(400, "DEEPSEEK_MODEL"), (401, "DEEPSEEK_API_KEY"), (402, "Top it up"), (422, "parameter")],
)
async def test_a_refusal_is_explained_and_not_retried(status, fix):
    with deepseek(status, answer("no")) as mock, pytest.raises(AdvisorFailed, match=fix):
        await ask(mock)
    assert len(mock.requests) == 1


@pytest.mark.parametrize("fault", [429, 500, 503, [KEEP_ALIVE]])
async def test_a_passing_fault_is_retried(fault):
    with deepseek(fault, fault, answer("yes")) as mock:
        assert text_of(await ask(mock)) == "yes"


async def test_retries_run_out():
    with deepseek(429, 503, answer("no")) as mock, pytest.raises(AdvisorFailed, match="overloaded"):
        await ask(mock, DEEPSEEK_MAX_RETRIES=1)


async def test_a_stall_times_out():
    with deepseek([KEEP_ALIVE, STALL]) as mock, pytest.raises(AdvisorFailed, match="_TIMEOUT"):
        await ask(mock, DEEPSEEK_TIMEOUT=0.2, DEEPSEEK_MAX_RETRIES=0)


async def test_half_an_answer_is_an_error_and_is_not_repeated():
    with deepseek([chunk("rm")], answer("no")) as mock, pytest.raises(AdvisorFailed, match="ended"):
        await ask(mock)
    assert len(mock.requests) == 1


async def test_a_queue_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(advisor, "MAX_QUEUED_S", -1)
    with deepseek([KEEP_ALIVE, STALL]) as mock, pytest.raises(AdvisorFailed, match="to an end"):
        await ask(mock)


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("length", "DEEPSEEK_MAX_TOKENS"),
        ("content_filter", "content filter"),
        ("insufficient_system_resource", "capacity"),
        ("aborted", "aborted"),
        ("a_later_reason", "a_later_reason"),
        (None, "no reason given"),
    ],
)
async def test_says_why_an_answer_was_cut(reason, cause):
    with deepseek(answer("Half", finish_reason=reason)) as mock:
        text, (kind, words) = await ask(mock)
    assert (text, kind) == (("text", "Half"), "cut") and cause in words


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ([chunk("rm"), b'data: {"error":{"message":"Busy %b"}}\n\n' % API_KEY.encode()], "Busy"),
        ([b'data: {"choices":[],"error":"Busy"}\n\n', DONE], "Busy"),
        ([b"event: error\r\ndata: Busy\r\n\r\n"], "Busy"),
        (answer(), "empty"),
        (answer("\n"), "empty"),
        (502, "gateway"),
        (504, "gateway"),
        (520, "fault of its own"),
    ],
)
async def test_a_fault_of_deepseeks_is_not_blamed_on_the_address(reply, cause):
    with deepseek(reply) as mock, pytest.raises(AdvisorFailed, match=cause) as caught:
        await ask(mock, DEEPSEEK_MAX_RETRIES=0)
    assert "BASE_URL" not in str(caught.value) and API_KEY not in str(caught.value)


async def test_a_stream_of_something_else_names_the_address():
    with deepseek([b"data: <html>\n\n"]) as mock, pytest.raises(AdvisorFailed, match="_BASE_URL"):
        await ask(mock)


async def test_an_error_never_repeats_the_key():
    with deepseek() as mock, pytest.raises(AdvisorFailed) as caught:
        await ask(mock, DEEPSEEK_API_KEY="sk-a-wrong-key")
    assert "Bearer [REDACTED]" in str(caught.value)


async def test_connectivity_asks_for_one_token():
    with deepseek(answer("OK", finish_reason="length")) as mock:
        assert "deepseek-flash answered" in await check_connectivity(settings_for(mock))
        with pytest.raises(AdvisorFailed, match=r"Model Not Exist.*DEEPSEEK_MODEL"):
            await check_connectivity(settings_for(mock, DEEPSEEK_MODEL="deepseek-chat"))
        for key in ("", "sk-“quoted”"):
            with pytest.raises(BadInput, match="DEEPSEEK_API_KEY"):
                await check_connectivity(settings_for(mock, DEEPSEEK_API_KEY=key))
    assert mock.requests[0]["max_tokens"] == 1
    with pytest.raises(AdvisorFailed, match="connection to DeepSeek failed"):
        await check_connectivity(settings_for(mock))


def test_the_client_cannot_reach_the_engine():
    code = "import sys, transport.console.advisor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-I", "-c", code], text=True).split()
    ours = {name for name in loaded if name.startswith(("ledger.", "projections"))}
    harmless = tuple(
        f"ledger.{name}" for name in ("errors", "files", "config", "format", "redaction")
    )
    assert ours and not [name for name in ours if not name.startswith(harmless)]


@pytest.mark.parametrize("scheme", ["socks", "socks5"])
async def test_a_proxy_that_cannot_be_used_is_explained(monkeypatch, scheme):
    monkeypatch.setitem(sys.modules, "socksio", None)
    with deepseek(answer("no")) as mock, pytest.raises(AdvisorFailed, match="ALL_PROXY"):
        monkeypatch.setenv("all_proxy", f"{scheme}://127.0.0.1:{mock.server_port}")
        await ask(mock)


async def test_missing_certificates_are_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with deepseek(answer("no")) as mock, pytest.raises(AdvisorFailed, match="SSL_CERT_FILE"):
        await ask(mock)
