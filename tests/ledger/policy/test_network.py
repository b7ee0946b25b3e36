"""What the command line shows of the network: publishing, and staying on the loopback."""

import pytest

from tests.support import git

PUBLISHING = """
git push
git -C src push --force origin main
git add a && git commit -m x && git push
for remote in a b; do git push "$remote"; done
git $(cat a)
env CI=1 npm publish
pnpm -r publish
yarn npm publish
npx vsce@2 publish
python3 -m twine upload a
uv run twine upload a
uv run --with twine twine upload a
python3 -u -m twine upload a
pnpm changeset publish
bunx vsce publish
cargo publish
gh pr create --fill
./gradlew clean :app:publishToSonatype
mvn clean deploy
"""
NOT_PUBLISHING = """
git fetch
git stash push
git commit -m push
git -C "$(cat a)" fetch
npm install publish
pnpm add changeset
npm run build
gh pr view 1
./gradlew publishToMavenLocal
python3 -m
curl https://example.invalid/publish
"""


@pytest.mark.parametrize("network", ["listed", "ask", "true"])
def test_publishing_asks_in_trusted_mode_where_hosts_are_limited(make_policy, network):
    policy = make_policy(APPROVAL_MODE="trusted", ALLOW_NETWORK=network)
    lines = (PUBLISHING + NOT_PUBLISHING.lstrip()).strip().splitlines()
    decisions = {line: policy.judge(line).decision for line in lines}
    asking = {line: (d.verdict, d.codes) for line, d in decisions.items() if d.verdict != "run"}
    expected = PUBLISHING.strip().splitlines() if network != "true" else ()
    assert asking == dict.fromkeys(expected, ("ask", ("publishes",)))


def test_the_operator_can_allow_publishing_and_inspect_mode_blocks_it(decide, tmp_path):
    assert decide("git push", ALLOW_NETWORK="listed").verdict == "block"
    policy = tmp_path / "policy.toml"
    policy.write_text('[[rule]]\naction = "allow"\nprogram = "git"\nsubcommand = "push"\n')
    settings = {"APPROVAL_MODE": "trusted", "ALLOW_NETWORK": "ask", "POLICY_FILE": policy}
    assert decide("git push", **settings).verdict == "run"


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("curl -s -H 'Origin: http://example.invalid' localhost:3000/a", "run"),
        ("wget -qO- 'http://[::1]:3000'", "run"),
        ("for port in 1 2; do curl http://127.0.0.1:$port; done", "run"),
        ('for page in a b; do curl "http://localhost:3000/$page"; done', "run"),
        ('base=http://localhost:3000; curl "$base/a"', "run"),
        ('curl "https://example.invalid/$page" -o "$page"', "block"),
        ("nc -z localhost 5432", "run"),
        ("pip install --index-url=http://localhost:8080/simple a", "run"),
        ("curl http://localhost.example.invalid", "block"),
        ("curl http://localhost:1@example.invalid", "block"),
        ("curl http://localhost https://example.invalid", "block"),
    ],
)
def test_a_command_aimed_at_the_private_loopback_needs_no_network(make_policy, command, verdict):
    decision = make_policy(APPROVAL_MODE="trusted").judge(command).decision
    assert (decision.verdict, decision.network) == (verdict, False)
    weaker = make_policy("partial", APPROVAL_MODE="trusted").judge(command).decision
    assert weaker.codes == ("network_off",)


@pytest.mark.anyio
async def test_a_remote_that_is_a_folder_needs_no_network(make_terminal, files):
    git(files, "init", "--quiet", "--bare", "bare.git")
    git(files, "remote", "add", "origin", "./bare.git")
    offline = await make_terminal(APPROVAL_MODE="trusted")
    for command in ("git push -u origin HEAD", "git -C src fetch", "git pull", "git fetch ."):
        assert (await offline.run(command)).exit_code == 0, command
    assert git(files / "bare.git", "rev-parse", "--all") == git(files, "rev-parse", "HEAD")
    git(files, "remote", "add", "far", "https://example.invalid/a")
    for command in ("git push far", "git fetch --all", "git push git@example.invalid:a"):
        assert offline.policy.judge(command).decision.codes == ("network_off",), command
    online = await make_terminal(APPROVAL_MODE="trusted", ALLOW_NETWORK="true")
    assert (await online.run("git remote add new ./bare.git && git fetch new")).exit_code == 0


def test_a_blocked_install_is_told_of_the_cache(make_policy):
    policy = make_policy(APPROVAL_MODE="trusted")
    for command in ("npm ci", "pnpm install", "uv sync"):
        assert "With --offline" in policy.judge(command).decision.reasons[0]
        assert policy.judge(f"{command} --offline").decision.verdict == "run"
    assert "--offline" not in policy.judge("npm publish").decision.reasons[0]
