"""Credentials inside URLs and connection strings."""

import pytest
from dotenv import dotenv_values

from ledger.redaction.redactor import Redactor
from ledger.redaction.values import EnvFiles
from tests.ledger.redaction.test_redaction import MARK, OPAQUE

PASTED = "ab/cd+" + "ef99=="
# These are known by their shape, wherever they come from.
SHAPES = [
    ("postgres://u:{}@h/db", PASTED),
    ("mongodb+srv://u:{}@h/db?appName=a@b", "a#b?c:1"),
    ("https://discord.com/api/webhooks/1234567890123456/{}", "abcDEF123456" * 3),
    ("https://hooks.slack.com/triggers/{}", f"T01/123/{OPAQUE}"),
    ("https://acme.webhook.office.com/webhookb2/{}", f"1a-2b@3c-4d/IncomingWebhook/{OPAQUE}/5e"),
    ("https://hooks.zapier.com/hooks/catch/{}", "1234567/" + "b2x9kq1/"),
    ("https://api.telegram.org/bot123456:{}", OPAQUE * 2),
    ("https://{}@o1.ingest.sentry.io/42", "9c1e" + "07b5d3a8" * 3),
]
IN_ENV_FILES = [
    *(("https://u:{}@h/db", f"Zk4{sign}q9Lm{sign}2x") for sign in "/#?@:;"),
    ("postgres://u:{}@h/db", "Zk4@q9/Lm#2x"),
    ("redis://:{}@h:6379/0", "Zk4q9Lm2x/"),
    ("app:{}@tcp(db:3306)/app", PASTED),
    ("jdbc:postgresql://h/db?user=app&password={}", "horse-battery"),
    ("https://api.example.com/v1?apikey={}", OPAQUE),
    ("https://app.azurewebsites.net/api/run?code={}", f"{OPAQUE}=="),
    ("Server=h;User Id=app;Password={};Pooling=true", "horse&battery (staple)"),
    ("Driver=x;Uid=app;Pwd={};", PASTED),
    ("host=h password={} dbname=app", "horse-battery"),
    ("h:6380,ssl=True,password={}", PASTED),
    ("Endpoint=sb://h/;SharedAccessKey={}", OPAQUE),
    ("https://chat.example.com/hooks/{}", OPAQUE),
    ("https://mainnet.infura.io/v3/{}", OPAQUE),
]


def redactor_in(folder):
    """Without the environment, in which pytest names the test and so its credentials."""
    return Redactor((), EnvFiles(str(folder)))


@pytest.mark.parametrize(("template", "secret"), SHAPES)
def test_a_url_of_a_known_shape_loses_its_credential(tmp_path, template, secret):
    assert redactor_in(tmp_path).text(template.format(secret)) == template.format(MARK)


@pytest.mark.parametrize(("template", "secret"), [SHAPES[0], SHAPES[2], SHAPES[-1], *IN_ENV_FILES])
def test_an_env_files_url_loses_its_credential_and_no_more(tmp_path, template, secret):
    (tmp_path / ".env.local").write_text(f"SERVICE_URL={template.format(secret)}\n")
    redactor = redactor_in(tmp_path)
    printed = str(dict(dotenv_values(tmp_path / ".env.local")))
    assert redactor.text(printed) == str({"SERVICE_URL": template.format(MARK)})
    assert redactor.text(f"<{secret}>") == f"<{MARK}>"


@pytest.mark.parametrize(
    "url",
    [
        "http://localhost:3000/@vite/client",
        "http://[::1]:3000/node_modules/@vite/client",
        "http://localhost:$PORT/node_modules/vue@3",
        "https://registry.npmjs.org:443/@scope/x",
        "https://example.com:8443/users/someone1@example.com",
        "postgres://db:5432/app?user=someone1@server",
        "mongodb://db1:27017,db2:27017/app?appName=a@b",
        "ssh://git@example.com:team1/project@v1.2",
        "file://C:/Users/me1/node_modules/@types/node",
        "https://example.com/api/webhooks/stripe-events-v2-handler",
        "https://discord.com/api/webhooks/1234567890123456/your-webhook-token",
        "https://example.com/search?sort=created_at&code=en-US&token_type=bearer",
        "https://login.example.com/3f786850-e387-550f-dab8-36ed7e6dc881/v2.0",
        "Server=h;Password=${DB_PASSWORD};Pooling=true",
    ],
)
def test_an_ordinary_url_stays(tmp_path, url):
    (tmp_path / ".env").write_text(f"SERVICE_URL={url}\n")
    assert redactor_in(tmp_path).text(url) == url
