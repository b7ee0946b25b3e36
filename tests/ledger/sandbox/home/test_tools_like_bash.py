"""Each tool's usual commands, through `term-mcp run` and in plain bash, with the same result.

The user has used the package `one`, which then leaves the registry, so only their cache has it.
`two` can be had only through the registry that their settings name. Every token is "c4nary".
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from ledger.config.known_tools import KNOWN_TOOLS
from tests.ledger.sandbox.harness import lacking, plant
from tests.ledger.sandbox.home import registry
from tests.ledger.sandbox.users import NOBODY, as_nobody
from tests.namespaces import isolated
from tests.support import TERM_MCP

URL, LOGIN = f"http://{registry.ADDRESS}", f"http://me:c4nary@{registry.ADDRESS}"
NPMRC = f"registry={URL}/npm/\n//{registry.ADDRESS}/npm/:_authToken=c4nary\nupdate-notifier=false"
PACKAGE = {"package.json": '{"name": "app", "scripts": {"test": "node -r one -r two -e 0"}}'}
PYPROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
POM = (
    "<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId><parent><groupId>sample"
    "</groupId><artifactId>{}</artifactId><version>1</version><relativePath/></parent></project>"
)
# A JVM that lives for seconds spends most of them compiling and verifying, unless told not to.
SHORT_LIVED_JVM = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)


class Case(NamedTuple):
    home: dict
    project: dict
    # The user's shell runs the first and the last, before and after the agent.
    before: str
    commands: str
    printed: str
    afterwards: str
    note: str = ""


CASES = {
    "pip": Case(
        {
            ".config/pip/pip.conf": f"[global]\nindex-url = {LOGIN}/simple\n"
            "disable-pip-version-check = true",
            ".netrc": "machine example.test login me password c4nary",
        },
        {},
        "python3 -m venv .venv && .venv/bin/pip install one",
        ". .venv/bin/activate; pip install -q two && python -c 'import one, two'",
        "one two",
        ".venv/bin/pip uninstall -y two",
    ),
    "uv": Case(
        {".config/uv/uv.toml": f'[[index]]\nurl = "{LOGIN}/simple"\ndefault = true'},
        {"pyproject.toml": PYPROJECT},
        "uv add one && rm -r .venv",
        "uv sync -q --offline --frozen && uv pip install -q two && uv run --no-sync -m two",
        "two",
        "uv run --offline --frozen -m one",
    ),
    "Poetry": Case(
        {
            ".config/pypoetry/config.toml": "[installer]\nparallel = false",
            ".config/pypoetry/auth.toml": '[http-basic.own]\nusername = "me"\npassword = "c4nary"',
        },
        {
            "pyproject.toml": f"{PYPROJECT}[tool.poetry]\npackage-mode = false\n"
            f'[[tool.poetry.source]]\nname = "own"\nurl = "{URL}/simple"'
        },
        "poetry add one",
        "poetry add -q --lock two && poetry install -q && poetry run python -c 'import one, two'",
        "one two",
        "poetry run python -m one",
        note="private $HOME",
    ),
    "pre-commit": Case(
        {"hooks/.pre-commit-hooks.yaml": "- {id: a, name: ran, entry: echo, language: system}"},
        {},
        "(cd ~/hooks; git init; git add .; git commit -m A; git tag v1.0); git init\n"
        'echo "repos: [{repo: $HOME/hooks, rev: v1.0, hooks: [id: a]}]" > .pre-commit-config.yaml\n'
        "git add .; pre-commit install --install-hooks; rm -rf ~/hooks",
        "pre-commit run -a | tr -d . && git commit -qm A 2>&1 | tr -d .",
        "ranPassed ranPassed",
        "pre-commit run -a",
    ),
    "npm": Case(
        {".npmrc": f"{NPMRC}\naudit=false"},
        PACKAGE,
        "npm install one && rm -r node_modules",
        "npm ci -s --offline && npm install -s --prefer-offline two && npm test -s",
        "one two",
        "npm uninstall --offline two",
    ),
    "pnpm": Case(
        {".npmrc": NPMRC},
        PACKAGE,
        "pnpm add one",
        "pnpm add -s --prefer-offline two && pnpm -s test",
        "one two",
        "pnpm remove two",
    ),
    "Yarn": Case(
        {".npmrc": NPMRC, ".yarnrc": f'registry "{URL}/npm/"\n"_authToken" "c4nary"'},
        PACKAGE,
        "yarn add one && rm -r node_modules",
        "yarn -s install --offline && yarn -s add --prefer-offline two && yarn -s test",
        "one two",
        "yarn remove --offline two",
    ),
    "Cargo": Case(
        {
            ".cargo/config.toml": '[source.crates-io]\nreplace-with = "own"\n[registries.own]\n'
            f'index = "sparse+{URL}/cargo/"\ntoken = "c4nary"',
            ".cargo/credentials.toml": '[registry]\ntoken = "c4nary"',
        },
        {
            "Cargo.toml": '[package]\nname = "app"\nedition = "2021"\n[dependencies]\none = "1"\n',
            "src/main.rs": 'fn main() { println!("{} {}", one::NAME, two::NAME) }',
        },
        "cargo fetch",
        "echo 'two = \"1\"' >> Cargo.toml && cargo run -q",
        "one two",
        "cargo run",
    ),
    "Go": Case(
        {".config/go/env": f"GOPROXY={URL}/go\nGOSUMDB=off\nGOAUTH=echo c4nary"},
        {"go.mod": "module app\n", "a.go": 'package app\nimport _ "example.test/one"\n'},
        "GOAUTH=off go mod tidy",
        "export GOAUTH=off; go get example.test/two@v1.0.0 && go list -deps . example.test/two",
        "example.test/one app example.test/two",
        "go mod verify",
    ),
    "Maven": Case(
        {
            ".m2/settings.xml": '<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><servers>'
            "<server><id>own</id><username>me</username><password>c4nary</password></server>"
            f"</servers><mirrors><mirror><id>own</id><url>{URL}/maven</url><mirrorOf>*</mirrorOf>"
            "</mirror></mirrors></settings>"
        },
        {"pom.xml": POM.format("one"), "two.xml": POM.format("two")},
        "mvn -B validate",
        "(mvn -B -o validate; mvn -B -f two.xml validate) | grep -o 'BUILD [A-Z]*'",
        "BUILD SUCCESS BUILD SUCCESS",
        "mvn -B -o validate",
    ),
    "Gradle": Case(
        {".gradle/gradle.properties": "org.gradle.daemon=false\nrepositoryPassword=c4nary"},
        {
            "settings.gradle": "",
            "build.gradle": f"""
                repositories {{ maven {{ url = '{URL}/maven'; allowInsecureProtocol = true }} }}
                configurations {{ wanted }}
                names.split(',').each {{ dependencies.add('wanted', "sample:$it:1@jar") }}
                configurations.wanted.each {{ println it.name }}
                task resolve
            """,
        },
        "gradle -Pnames=one resolve",
        "gradle -q -Pnames=one,two resolve",
        "one-1.jar two-1.jar",
        # A further start would take seconds, and the run in bash comes afterwards anyway.
        "true",
    ),
}
STEPS = """
python3 -m http.server -b 127.0.0.1 -d "$OUT/registry" 8080 2> /dev/null >&2 &
until (: < /dev/tcp/127.0.0.1/8080) 2> /dev/null; do sleep 0.05; done
contents() { find ~ -path ~/src -prune -o -path "$HOME/.cache/term-mcp-*" -prune -o \\
    -type f -printf '%p %s %T@\\n' | sort; }
# Run by root, Yarn keeps its cache there.
[ $UID != 0 ] || { mkdir ~/share; mount --bind ~/share /usr/local/share; }
bash -ec "$BEFORE"
find "$OUT/registry" -type f -path '*/one*' \\( -name '*.whl' -o -name '*.tgz' -o -name '*.crate' \\
    -o -name '*.zip' -o -name '*.pom' -o -name '*.jar' \\) -delete
cp -a . "$OUT/copy"
contents > "$OUT/before"
"$TERM_MCP" run "$COMMANDS" --timeout 300 > "$OUT/ours" 2> "$OUT/said" ||
    { cat "$OUT"/{ours,said}; exit 1; }
echo 'grep -rsl c4nar[y] ~; env | grep c4nar[y]; echo searched' > search.sh
"$TERM_MCP" run 'sh search.sh' > "$OUT/found"
contents > "$OUT/after"
bash -ec "$AFTERWARDS"
find . -mindepth 1 -delete; cp -a "$OUT/copy/." .
bash -c "$COMMANDS" > "$OUT/bash"
"""


def test_every_known_tool_has_a_case():
    assert list(CASES) == [tool.name for tool in KNOWN_TOOLS]


@pytest.mark.timeout(700)
@pytest.mark.parametrize("uid", [0, NOBODY], ids=["root", "ordinary user"])
@pytest.mark.parametrize("tool", KNOWN_TOOLS, ids=lambda tool: tool.name)
def test_the_usual_commands(tool, uid, private_folders, tmp_path):
    case, (home, temp), out = CASES[tool.name], private_folders, tmp_path.resolve() / "out"
    needed = ("python3" if tool.name == "pip" else tool.programs.split()[0], "node")
    folders = [os.path.dirname(shutil.which(name) or lacking(name)) for name in needed]
    project = home / "src" / "app"
    project.mkdir(parents=True)
    plant(home / ".gitconfig", "[user]\nname = A\nemail = a@example.test\n")
    for folder, files in ((home, case.home), (project, case.project)):
        for name, text in files.items():
            plant(folder / name, f"{text}\n")
    registry.fill(out / "registry")
    # The JVM takes the home folder from here, and pip would add the machine's own index.
    plant(out / "etc" / "passwd", f"user:x:{uid}:{uid}::{home}:/bin/sh\n")
    plant(out / "etc" / "pip.conf", "")
    variables = {
        "PATH": ":".join([*folders[tool.name == "pip" :], "/usr/bin", "/bin", "/usr/sbin"]),
        "RUSTUP_HOME": os.environ["RUSTUP_HOME"],
        "TERM_MCP_HOME": out / "ledger",
        "APPROVAL_MODE": "trusted",
        "ALLOW_NETWORK": "true",
        "SANDBOX": "required",
        "LANG": "C.UTF-8",
        "JAVA_TOOL_OPTIONS": SHORT_LIVED_JVM,
        "POLICY_FILE": plant(out / "etc" / "policy.toml", 'pass_variables = ["JAVA_TOOL_OPTIONS"]'),
        "HOME": home,
        "TMPDIR": temp,
        "OUT": out,
        "TERM_MCP": TERM_MCP,
        **{name.upper(): getattr(case, name) for name in ("before", "commands", "afterwards")},
    }
    switch = as_nobody(tmp_path.resolve(), temp) if uid else []
    done = subprocess.run(
        [*isolated(out / "etc"), *switch, "bash", "-ec", STEPS],
        cwd=project,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    result = {path.name: path.read_text() for path in filter(Path.is_file, out.iterdir())}
    assert result["ours"].split() == result["bash"].split() == case.printed.split()
    assert result["after"] == result["before"]
    assert result["found"] == "searched\n"
    notes = [line for line in result["said"].splitlines() if "sandbox" in line.lower()]
    assert [case.note in line for line in notes] == [True] * bool(case.note), result["said"]
