import os

import pytest

from ledger.config.secret_files import SecretFiles, is_env_file, is_private_key

ENV_NAMES = """.env .env~ .env-local .env_prod .env2 .ENV.Local prod.env prod.env.bak prod.env~
    #.env# .env.swp .prod.env.swp .env.~1~ prod.env.txt app.env.local .envrc.local .dev.vars
    .env.example.local"""
OTHER_SECRETS = "id_rsa.old id_ed25519_work server.key.bak .netrc~ tls.key.1 .aws/credentials.bak"
HARMLESS = """.env.example .env-sample .env_template .env.schema example.env prod.env.dist
    .env.example~ app.sample.env env.py .environment process.env.d.ts webpack.env.js id_rsa.pub
    id_rsa.pub.bak keys.txt notes~ 1"""


@pytest.mark.parametrize("name", [*ENV_NAMES.split(), ".env copy 2", "prod.env (1)"])
def test_policy_and_redaction_agree_on_env_files(name):
    assert SecretFiles(()).has(f"/w/{name}") and is_env_file(name)


@pytest.mark.parametrize("name", HARMLESS.split())
def test_templates_and_source_are_not_secret(name):
    assert not SecretFiles(()).has(f"/w/{name}") and not is_env_file(name)


@pytest.mark.parametrize("name", [*OTHER_SECRETS.split(), "prod.tfvars.orig"])
def test_a_copy_of_a_secret_file_is_secret(name):
    assert SecretFiles(("*.tfvars",)).has(f"/w/{name}")


def test_a_private_key_is_known_by_its_start(tmp_path):
    header = "-----BEGIN OPENSSH PRIV" + "ATE KEY-----\n"
    (tmp_path / "deploy").write_text(f"\n{header}AAAA\n")
    (tmp_path / "parser.py").write_text(f"HEADER = '''{header}'''")
    os.mkfifo(tmp_path / "pipe")
    names = ("deploy", "parser.py", "pipe", "absent", ".")
    assert [name for name in names if is_private_key(str(tmp_path / name))] == ["deploy"]
