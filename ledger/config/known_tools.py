"""What each development tool keeps in the user's home, and how much of it commands get.

One row a tool. Whatever a row does not list stays out, so a credential needs no rule of its own.
"""

import os
import sys
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from ledger.network.hosts import PROXY_PORT

Syntax = Literal["ini", "toml", "yaml", "xml", "npmrc", "yarnrc", "properties", "env"]
_XDG = {".cache": "XDG_CACHE_HOME", ".config": "XDG_CONFIG_HOME", ".local/share": "XDG_DATA_HOME"}


class HomePath(Struct, frozen=True):
    # Where the tool keeps it unless told otherwise, from the home folder.
    place: str
    # Each is a variable or one of the tool's settings, then the rest of the path, if any.
    moved_by: str = ""
    # The folder that the tool takes for the home when root runs it.
    home_of_root: str = ""

    def find(self, home: str, values: Mapping[str, str]) -> str:
        """Where it is for this user."""
        ways = [way.partition("/")[::2] for way in self.moved_by.split()]
        ways += [(v, self.place[len(p) + 1 :]) for p, v in _XDG.items() if self.place.startswith(p)]
        for name, rest in ways:
            value = values.get(name, "").partition(":")[0].replace("${user.home}", "~")
            value = home + value[1:] if value.startswith("~/") else value
            if os.path.isabs(value):
                return os.path.normpath(f"{value}/{rest}")
        is_roots = self.home_of_root and os.geteuid() == 0 and sys.platform == "linux"
        return f"{self.home_of_root if is_roots else home}/{self.place}"


class Cache(HomePath, frozen=True, kw_only=True):
    # Set where the tool records the cache's path, which must then be the same in the sandbox.
    named_by: str = ""
    # When it is of use though read-only. A tool that downloads needs one that it can write.
    read_only: Literal["never", "offline", "always"] = "never"
    # Whether it holds unpacked sources, which reads may open.
    has_sources: bool = False
    # A pattern for the paths in it that change when a package is installed, not merely fetched.
    installs: str = ""


class SettingsFile(HomePath, frozen=True, kw_only=True):
    syntax: Syntax
    # A pattern for the keys that carry over, with dots between a table's name and its keys.
    keys: str
    # The key that must name the tool's first cache.
    cache_key: str = ""
    # What sends a tool that ignores HTTPS_PROXY through the sandbox's proxy.
    own_proxy: dict[str, object] = {}


class KnownTool(Struct, frozen=True, kw_only=True):
    name: str
    # Files at the top of a project that uses it.
    marks: str
    programs: str
    caches: tuple[Cache, ...] = ()
    files: tuple[SettingsFile, ...] = ()
    # By how their names begin, a pattern for the rest of the variables that carry over.
    variables: dict[str, str] = {}
    fixed: dict[str, str] = {}
    # Where it keeps credentials, or settings that are code, apart from `files`.
    withheld: tuple[str, ...] = ()


_PIP_KEYS = (
    r"(extra[-_])?index([-_]url)?|no[-_]index|find[-_]links|trusted[-_]host|proxy|cert|retries"
    r"|(default[-_])?timeout|require[-_]virtualenv|disable[-_]pip[-_]version[-_]check"
    r"|(only|no|prefer)[-_]binary|break[-_]system[-_]packages"
)
_NPM_KEYS = (
    r"(@[^:]+:)?registry|(https?[-_])?proxy|no[-_]?proxy|ca(file|\[\])?|strict[-_]ssl|fund|audit"
    r"|prefix"
    r"|(prefer[-_])?offline|ignore[-_]scripts|save[-_](exact|prefix)|legacy[-_]peer[-_]deps|before"
    r"|min(imum)?[-_]?release[-_]?age|update[-_]notifier|fetch[-_][-_a-z]+|node[-_]linker"
    r"|(omit[-_]lockfile[-_]registry[-_]resolved|replace[-_]registry[-_]host)"
)
_YARN_KEYS = (
    r"(npmScopes\..+\.)?npmRegistryServer|(networkSettings\..+\.)?(https?Proxy|(https)?CaFilePath)"
    r"|enable(StrictSsl|Scripts|Telemetry|GlobalCache)|unsafeHttpWhitelist|nodeLinker"
)
_UV_KEYS = (
    r"(pip\.)?((extra-)?index-url|no-index|find-links|index-strategy|exclude-newer)|offline"
    r"|index\.(name|url|default|explicit|format)|native-tls|system-certs|allow-insecure-host"
    r"|python-(preference|downloads|install-mirror)|(https?|no)-proxy"
)
_CARGO_KEYS = (
    r"source\..+\.(replace-with|(local-)?registry|directory|git|branch|tag|rev)|registry\.default"
    r"|registries\..+\.(index|protocol)|http\.(proxy|cainfo|check-revoke|multiplexing|timeout)"
    r"|net\.(offline|retry|git-fetch-with-cli)|build\.(jobs|rustflags)"
    r"|target\..+\.(linker|rustflags)"
)
_GO_KEYS = r"PROXY|PRIVATE|NOPROXY|NOSUMDB|SUMDB|INSECURE|TOOLCHAIN|FLAGS"
_MAVEN_KEYS = (
    r"offline|mirrors\.mirror\.(id|name|url|mirrorOf|blocked)|activeProfiles\.activeProfile"
    r"|proxies\.proxy\.(id|active|protocol|host|port|nonProxyHosts)|pluginGroups\.pluginGroup"
    r"|profiles\.profile\.(id|activation\..+|(plugin)?repositories\..+)"
)
_GRADLE_KEYS = (
    r"systemProp\.(https?\.(proxy(Host|Port)|nonProxyHosts)|javax\.net\.ssl\.trustStore(Type)?)"
    r"|org\.gradle\.(daemon|parallel|caching|console|workers\.max|java\.home)"
)
_LOCAL = "localhost|127.0.0.1"
_MAVEN_PROXIES = [
    {"id": s, "protocol": s, "host": "127.0.0.1", "port": PROXY_PORT, "nonProxyHosts": _LOCAL}
    for s in ("https", "http")
]
_GRADLE_PROXY: dict[str, object] = {
    f"systemProp.{scheme}.{key}": value
    for scheme in ("https", "http")
    for key, value in (("proxyHost", "127.0.0.1"), ("proxyPort", PROXY_PORT))
}

KNOWN_TOOLS = (
    KnownTool(
        name="pip",
        marks="requirements.txt setup.py pyproject.toml",
        programs="pip pip3 uv poetry",
        caches=(Cache(".cache/pip", "PIP_CACHE_DIR global.cache-dir"),),
        files=(
            SettingsFile(".pip/pip.conf", syntax="ini", keys=rf"\w+\.({_PIP_KEYS})"),
            SettingsFile(
                ".config/pip/pip.conf", "PIP_CONFIG_FILE", syntax="ini", keys=rf"\w+\.({_PIP_KEYS})"
            ),
        ),
        variables={
            "PIP_": _PIP_KEYS,
            "PYTHON": "DONTWRITEBYTECODE|HASHSEED|UTF8|IOENCODING|WARNINGS|DEVMODE|FAULTHANDLER",
        },
        withheld=(".netrc",),
    ),
    KnownTool(
        name="uv",
        marks="uv.lock uv.toml",
        programs="uv",
        caches=(Cache(".cache/uv", "UV_CACHE_DIR cache-dir", named_by="UV_CACHE_DIR"),),
        files=(SettingsFile(".config/uv/uv.toml", "UV_CONFIG_FILE", syntax="toml", keys=_UV_KEYS),),
        variables={
            "UV_": r"(DEFAULT_|EXTRA_|NO_)?INDEX(_URL|_STRATEGY)?|FIND_LINKS|OFFLINE|NATIVE_TLS"
            r"|SYSTEM_CERTS|INSECURE_HOST|EXCLUDE_NEWER|PYTHON_(PREFERENCE|DOWNLOADS)"
        },
        # No hard link can join two mounts, and uv warns each time that it finds that out.
        fixed={"UV_LINK_MODE": "copy"},
    ),
    KnownTool(
        name="Poetry",
        marks="poetry.lock poetry.toml",
        programs="poetry",
        caches=(
            Cache(
                ".cache/pypoetry/virtualenvs",
                "POETRY_VIRTUALENVS_PATH virtualenvs.path POETRY_CACHE_DIR/virtualenvs"
                " cache-dir/virtualenvs",
                named_by="POETRY_VIRTUALENVS_PATH",
                read_only="always",
                has_sources=True,
                installs="*/lib/*/site-packages/*.dist-info",
            ),
            Cache(".cache/pypoetry/cache", "POETRY_CACHE_DIR/cache cache-dir/cache"),
            Cache(".cache/pypoetry/artifacts", "POETRY_CACHE_DIR/artifacts cache-dir/artifacts"),
        ),
        files=(
            SettingsFile(
                ".config/pypoetry/config.toml",
                "POETRY_CONFIG_DIR/config.toml",
                syntax="toml",
                keys=r"virtualenvs\.(?!path).+|repositories\..+\.url|(installer|solver)\.[-\w]+",
            ),
            SettingsFile(
                ".config/pypoetry/auth.toml",
                "POETRY_CONFIG_DIR/auth.toml",
                syntax="toml",
                keys=r"certificates\..+\.cert",
            ),
        ),
        variables={
            "POETRY_": r"VIRTUALENVS_(IN_PROJECT|CREATE)|REPOSITORIES_\w+_URL"
            r"|CERTIFICATES_\w+(?<!CLIENT)_CERT"
        },
    ),
    KnownTool(
        name="pre-commit",
        marks=".pre-commit-config.yaml",
        programs="pre-commit",
        caches=(Cache(".cache/pre-commit", "PRE_COMMIT_HOME", named_by="PRE_COMMIT_HOME"),),
    ),
    KnownTool(
        name="npm",
        marks="package.json",
        programs="npm npx pnpm yarn",
        caches=(
            Cache(
                ".npm/_cacache",
                "npm_config_cache/_cacache NPM_CONFIG_CACHE/_cacache cache/_cacache",
            ),
            Cache(".npm/_npx", "npm_config_cache/_npx NPM_CONFIG_CACHE/_npx cache/_npx"),
            Cache(".cache/node/corepack", "COREPACK_HOME", read_only="offline"),
        ),
        files=(
            SettingsFile(
                ".npmrc",
                "npm_config_userconfig NPM_CONFIG_USERCONFIG",
                syntax="npmrc",
                keys=_NPM_KEYS,
            ),
        ),
        variables={"NPM_CONFIG_": _NPM_KEYS, "COREPACK_": "NPM_REGISTRY"},
    ),
    KnownTool(
        name="pnpm",
        marks="pnpm-lock.yaml pnpm-workspace.yaml",
        programs="pnpm",
        caches=(
            Cache(
                ".local/share/pnpm/store",
                "pnpm_config_store_dir npm_config_store_dir store-dir storeDir PNPM_HOME/store",
                named_by="pnpm_config_store_dir",
            ),
            Cache(".cache/pnpm", "cache-dir cacheDir"),
        ),
        files=(
            # Left to itself, pnpm starts a new store wherever it cannot link to the usual one.
            SettingsFile(".config/pnpm/rc", syntax="npmrc", keys=_NPM_KEYS, cache_key="store-dir"),
            SettingsFile(".config/pnpm/config.yaml", syntax="yaml", keys=_NPM_KEYS),
        ),
    ),
    KnownTool(
        name="Yarn",
        marks="yarn.lock",
        programs="yarn",
        caches=(
            Cache(".cache/yarn", "YARN_CACHE_FOLDER cache-folder", home_of_root="/usr/local/share"),
            Cache(".yarn/berry", "YARN_GLOBAL_FOLDER globalFolder", named_by="YARN_GLOBAL_FOLDER"),
        ),
        files=(
            SettingsFile(".yarnrc", syntax="yarnrc", keys=_NPM_KEYS),
            SettingsFile(".yarnrc.yml", syntax="yaml", keys=_YARN_KEYS),
        ),
        variables={"YARN_": r"REGISTRY|NPM_REGISTRY_SERVER|HTTPS?_PROXY|(HTTPS_)?CA_FILE_PATH"},
    ),
    KnownTool(
        name="Cargo",
        marks="Cargo.toml",
        programs="cargo",
        caches=(
            Cache(".cargo/registry", "CARGO_HOME/registry", read_only="offline", has_sources=True),
            Cache(".cargo/git", "CARGO_HOME/git", read_only="offline", has_sources=True),
        ),
        files=(
            SettingsFile(
                ".cargo/config.toml", "CARGO_HOME/config.toml", syntax="toml", keys=_CARGO_KEYS
            ),
            SettingsFile(".cargo/config", "CARGO_HOME/config", syntax="toml", keys=_CARGO_KEYS),
        ),
        variables={"CARGO_": r"REGISTRIES_\w+_(INDEX|PROTOCOL)|HTTP_(PROXY|CAINFO)|NET_OFFLINE"},
        withheld=(".cargo/credentials.toml", ".cargo/credentials"),
    ),
    KnownTool(
        name="Go",
        marks="go.mod go.work",
        programs="go",
        caches=(
            Cache(
                "go/pkg/mod",
                "GOMODCACHE GOPATH/pkg/mod",
                named_by="GOMODCACHE",
                read_only="offline",
                has_sources=True,
            ),
        ),
        files=(
            SettingsFile(
                ".config/go/env", "GOENV", syntax="env", keys=f"GO({_GO_KEYS})|CGO_ENABLED"
            ),
        ),
        variables={"GO": _GO_KEYS, "CGO_": "ENABLED"},
        withheld=(".netrc",),
    ),
    KnownTool(
        name="Maven",
        marks="pom.xml",
        programs="mvn ./mvnw",
        caches=(
            Cache(".m2/repository", "localRepository", read_only="offline"),
            Cache(".m2/wrapper", read_only="offline"),
        ),
        files=(
            SettingsFile(
                ".m2/settings.xml",
                syntax="xml",
                keys=_MAVEN_KEYS,
                own_proxy={"proxies": {"proxy": _MAVEN_PROXIES}},
            ),
        ),
    ),
    KnownTool(
        name="Gradle",
        marks="build.gradle build.gradle.kts settings.gradle settings.gradle.kts",
        programs="gradle ./gradlew",
        # The rest of `caches` holds the user's compiled init scripts, with any password in them.
        caches=(
            Cache(".gradle/caches/modules-2", "GRADLE_USER_HOME/caches/modules-2"),
            Cache(".gradle/wrapper", "GRADLE_USER_HOME/wrapper"),
            Cache(".gradle/jdks", "GRADLE_USER_HOME/jdks"),
        ),
        files=(
            SettingsFile(
                ".gradle/gradle.properties",
                "GRADLE_USER_HOME/gradle.properties",
                syntax="properties",
                keys=_GRADLE_KEYS,
                own_proxy=_GRADLE_PROXY,
            ),
        ),
        withheld=(".gradle/init.gradle", ".gradle/init.gradle.kts", ".gradle/init.d"),
    ),
)
# These carry over for every tool.
COMMON_VARIABLES = {"": r"(HTTPS?|ALL|NO)_PROXY|CURL_CA_BUNDLE|GIT_SSL_CAINFO"}
