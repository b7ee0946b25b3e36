import pytest

from ledger.config.policy_file import read_operator_policy
from ledger.errors import BadInput
from ledger.network.hosts import is_local, parse_pattern, parse_target


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        (
            "Example.org.",
            "example.org:443 EXAMPLE.ORG.:80",
            "example.org:22 a.example.org:443 badexample.org:443 example.org.test:443",
        ),
        (
            "*.example.org",
            "a.example.org:443 a.b.example.org:80",
            "example.org:443 badexample.org:443 a.example.org:8080",
        ),
        ("*.example.org:8443", "a.example.org:8443", "a.example.org:443"),
        ("192.0.2.10:8080", "192.0.2.10:8080 [::ffff:192.0.2.10]:8080", "192.0.2.10:80"),
        ("[2001:DB8:0::1]", "[2001:db8::1]:443", "[2001:db8::2]:443"),
        ("127.0.0.1:5432", "localhost:5432 [::1]:5432 a.localhost:5432", "localhost:5433"),
    ],
)
def test_a_pattern_matches_every_spelling_of_its_hosts_and_no_other(pattern, matching, others):
    parsed = parse_pattern(pattern)
    assert all(parsed.matches(parse_target(text)) for text in matching.split())
    assert not any(parsed.matches(parse_target(text)) for text in others.split())
    assert parse_pattern(str(parsed)) == parsed


@pytest.mark.parametrize(
    "authority",
    ["2130706433:80", "0x7f.1:80", "127.1:80", "a..b:80", "a b:80", "a:0", "a", "a\n:80", "é:80"],
)
def test_a_host_that_a_resolver_could_read_otherwise_is_no_target(authority):
    with pytest.raises(ValueError):
        parse_target(authority)


def test_local_addresses_in_either_family():
    local = "127.8.0.1 ::1 0.0.0.0 :: 169.254.7.7 fe80::1%lo ::ffff:127.0.0.1 224.0.0.1"
    assert all(map(is_local, local.split()))
    assert not any(map(is_local, ["192.0.2.1", "10.0.0.1", "2001:db8::1", "example.org"]))


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("https://example.org", "no scheme"),
        ("10.0.0.0/8", "range"),
        ("*", "leading *."),
        ("a.*.org", "leading *."),
        (".example.org", "leading *."),
        ("*example.org", "leading *."),
        ("a.org, b.org", "of its own"),
        ("example.org:*", "one port"),
        ("example.org:70000", "one port"),
        ("2001:db8::1", "[2001:db8::1]"),
        ("localhost", "needs its port"),
        ("bücher.example", "xn--"),
        ("192.0.2", "neither"),
    ],
)
def test_a_faulty_pattern_is_named_with_its_line(tmp_path, pattern, advice):
    file = tmp_path / "policy.toml"
    lines = ["allowed_hosts = [", f'  "example.org", # not "{pattern}"', f'  "{pattern}",', "]"]
    file.write_text("\r\n".join([f'# allowed_hosts = ["{pattern}"]', *lines]), encoding="utf-8")
    with pytest.raises(BadInput) as problem:
        read_operator_policy(file)
    assert f"{pattern!r} in `allowed_hosts` (line 4)" in str(problem.value)
    assert advice in str(problem.value)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('forward_ports = ["3000"]', "without quotes"),
        ("forward_ports = [0]", "from 1 to 65535"),
        ('forward_ports = 5432\nallowed_hosts = "localhost:5432"', "port 5432 is in"),
    ],
)
def test_faulty_forward_ports(tmp_path, text, fault):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(BadInput, match=fault):
        read_operator_policy(tmp_path / "policy.toml")
