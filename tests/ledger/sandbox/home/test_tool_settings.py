"""What carries over from the user's settings files and variables."""

import pytest

from ledger.config.monorepo import monorepo_root
from ledger.sandbox.home.tool_settings import ToolSettings, without_login
from tests.ledger.sandbox.harness import plant

FILES = {
    ".npmrc": (
        '; mine\n@a:registry = "https://me:SECRET@a.test/"\nregistry=${MIRROR}/npm # work\n'
        "//a.test/:_authToken=SECRET\n_auth=SECRET\nkey=SECRET\n",
        "@a:registry=https://a.test/\nregistry=https://mirror.test/npm\n",
    ),
    ".config/pip/pip.conf": (
        "[global]\nextra-index-url =\n  https://SECRET@a.test/\n  https://b.test/?t=SECRET\n"
        "client-cert = /SECRET.pem\nproxy = me:SECRET@p.test:3128\n",
        "[global]\nextra-index-url = \n    https://a.test/\n    https://b.test/\n"
        "proxy = p.test:3128\n",
    ),
    ".cargo/config.toml": (
        '[registries.a]\nindex = "ssh://git@a.test/i"\ntoken = "SECRET"\n[env]\nA = "SECRET"\n',
        '"registries" = {"a" = {"index" = "ssh://git@a.test/i"}}\n',
    ),
    ".yarnrc.yml": (
        "npmScopes:\n  a:\n    npmRegistryServer: https://a.test\n    npmAuthToken: SECRET\n",
        "npmScopes:\n  a:\n    npmRegistryServer: https://a.test\n\n",
    ),
    ".m2/settings.xml": (
        "<settings>\n<proxies><proxy><host>p.test</host><password>SECRET</password></proxy></proxies>"
        "<profiles><profile><properties><a>SECRET</a></properties></profile></profiles></settings>",
        "<settings>\n<proxies>\n<proxy>\n<host>p.test</host>\n</proxy>\n</proxies>\n</settings>\n",
    ),
    ".gradle/gradle.properties": (
        "systemProp.https.proxyHost : p.test\nsystemProp.https.proxyPassword=SECRET\n",
        "systemProp.https.proxyHost=p.test\n",
    ),
}


@pytest.fixture
def carried(make_settings, tmp_path):
    def carried(network=True, **environ):
        return ToolSettings(make_settings(ALLOW_NETWORK=network), str(tmp_path), environ)

    return carried


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize("place", FILES)
def test_a_file_keeps_its_registry_and_loses_its_login(carried, tmp_path, place, saved):
    path = plant(tmp_path / place, saved(FILES[place][0]))
    tools = carried(MIRROR="https://me:SECRET@mirror.test")
    assert tools.files[place].decode() == FILES[place][1]
    assert list(tools.withheld.values()) == [[path]]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("https://me@a.test:p@ss@b.test/x", "https://b.test/x"),
        ("https://me:a/b,c@b.test/x", "https://b.test/x"),
        (
            "https://a:b@one.test,https://c:d@two.test|direct",
            "https://one.test,https://two.test|direct",
        ),
        ("https://a.test:8080/@scope/x", "https://a.test:8080/@scope/x"),
    ],
)
def test_an_address_loses_its_login(given, kept):
    assert without_login("index", given) == kept


def test_the_users_proxy_is_for_the_whole_network_only(carried, tmp_path):
    plant(tmp_path / ".gradle/gradle.properties", FILES[".gradle/gradle.properties"][0])
    environ = {"HTTPS_PROXY": "http://me:SECRET@p.test", "GOPROXY": "off", "NPM_TOKEN": "SECRET"}
    whole, listed = carried(**environ), carried("listed", **environ)
    assert {n: whole.variables.get(n) for n in environ} == {
        "HTTPS_PROXY": "http://p.test",
        "GOPROXY": "off",
        "NPM_TOKEN": None,
    }
    assert environ.keys() & listed.variables.keys() == {"GOPROXY"}
    properties = listed.files[".gradle/gradle.properties"]
    assert b"https.proxyHost=127.0.0.1" in properties and b"p.test" not in properties


def test_a_certificate_is_shown_unless_a_key_is_in_its_file(carried, tmp_path):
    plain = plant(tmp_path / "ca.pem", "-----BEGIN CERTIFICATE-----")
    plant(tmp_path / "both.pem", "-----BEGIN CERTIFICATE-----\n-----BEGIN PRIVATE KEY-----")
    plant(tmp_path / ".npmrc", "cafile=~/both.pem")
    tools = carried(PIP_CERT=plain)
    assert (tools.certificates, tools.variables["PIP_CERT"]) == ([plain], plain)


def test_a_faulty_file_is_named_and_none_of_it_carries_over(carried, tmp_path):
    path = plant(tmp_path / ".cargo/config.toml", 'token = "SECRET')
    tools = carried()
    assert tools.faulty == [path] and b"could not read" in tools.files[".cargo/config.toml"]


def test_a_cache_is_found_where_the_user_moved_it(carried, tmp_path):
    plant(tmp_path / ".npmrc", "store-dir=~/store")
    caches = carried(XDG_CACHE_HOME="/fast", GOPATH="/go:/more").caches
    assert (caches["pnpm"][0], caches["uv"]) == (f"{tmp_path}/store", ["/fast/uv"])
    assert caches["Go"] == ["/go/pkg/mod"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("package.json", '{"dependencies": {"a": "*"}, "workspaces": {"packages": ["libs/*"]}}'),
        ("pnpm-workspace.yaml", "packages:\r\n  # ours\r\n  - 'libs/**'\r\ncatalog:\r\n  a: '*'"),
        ("Cargo.toml", '[workspace]\nmembers = [\n  "libs/app",\n]'),
        ("go.work", "go 1.22\nuse (\n\t./libs/app\n)"),
        ("pom.xml", "<modules><module>libs/app</module></modules>"),
        ("settings.gradle.kts", 'include(":libs:app")'),
    ],
)
def test_a_monorepo_must_list_the_workspace(tmp_path, name, text):
    plant(tmp_path / name, text)
    for folder, root in (("libs/app", str(tmp_path)), ("other", None)):
        (tmp_path / folder).mkdir(parents=True)
        assert monorepo_root(tmp_path / folder, "/home/me") == root
    assert monorepo_root(tmp_path / "libs/app", str(tmp_path)) is None
