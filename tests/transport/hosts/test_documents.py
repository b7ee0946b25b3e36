import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger.errors import BadInput
from transport.hosts.documents import Document, with_additions
from transport.hosts.known import Addition

SERVER = Addition("server", ("servers", "term"), {"command": "/x", "env": {"A": 'é "\\ \x7f 😀'}})
DENY = Addition("shell", ("permissions", "deny"), "Bash", is_item=True)
SWITCH = Addition("shell", ("features", "shell"), False)
ROW = Addition("server", (), {"insert": [{"id": "ours", "config": {"a": ["b"]}}]}, is_item=True)
ADDITIONS = {".json": [SERVER, DENY, SWITCH], ".toml": [SERVER, SWITCH], ".yml": [ROW]}


def there_and_back(suffix, text):
    """The text with our additions, and the text after they were taken out one by one."""
    path = Path(f"settings{suffix}")
    added = with_additions(path, text, ADDITIONS[suffix])
    assert with_additions(path, added, ADDITIONS[suffix]) == added
    document, original = Document(path, added), Document(path, text)
    for addition in ADDITIONS[suffix]:
        found = document.at(addition.place)
        assert addition.value in found if addition.is_item else found == addition.value
        document.take_back(addition, original)
    assert document.data == original.data
    return added, document.text


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".json", '{\n\t"a": 1 // why\n}\n'),
        (".json", '\ufeff{\r\n  /* "servers": { */\r\n  "url": "http://x/*y*/",\r\n}\r\n'),
        (".json", '{"permissions": {"deny": ["Read"]}, "n": 1.50}'),
        (".json", '// top\n{\n  "permissions": {\n    "deny": [\n      // none\n    ]\n  }\n}'),
        (".json", '{\n  "servers": {},\n  "features": {"shell": true},\n  "x": "\\ud83d"\n}\n'),
        (".json", '{\n  "permissions": {"deny": ["Bash"]},\n  "features": {"shell": false}\n}\n'),
        (".toml", 'model = "m"  # why\nfeatures = { a = false }\n'),
        (".toml", "# top\r\n[features]\r\nshell = true # mine\r\n"),
        (".toml", 'servers = { other = { command = "y" } }\nfeatures.a = 1\n'),
        (".yml", "# top\n- id: a  # why\n  config:\n    key: !!js process.env.KEY\n# end\n"),
        (".yml", "---\n  - id: a\n    text: |\n      - no row\n"),
        (".yml", "- id: a\r- id: b\r"),
        (".yml", "# none yet\n[]\n"),
    ],
)
def test_other_content_comments_and_formatting_stay(suffix, text):
    added, back = there_and_back(suffix, text)
    assert back == text
    assert "\r\n" not in text or added.count("\n") == added.count("\r\n")


@pytest.mark.parametrize(
    "text",
    [
        '[servers.other]\ncommand = "y" # why\n\n# next\n[ui]\na = 1\n\n[servers.third]\nb = 2',
        '[servers.term]\ncommand = "old"\n[ui] # why\n',
        'servers.other.command = "y" # why\n\n[ui]\n',
    ],
)
def test_tables_in_any_order_keep_their_lines(text):
    for result in there_and_back(".toml", text):
        assert set(text.splitlines()) - set(result.splitlines()) <= {'command = "old"', ""}


gaps = st.sampled_from(["", " ", "\n", "\n    ", ' /* c, "} */ ', " // c ] \n", "\n// c\n"])


@st.composite
def jsonc(draw, value):
    if not isinstance(value, dict | list):
        return draw(gaps) + json.dumps(value) + draw(gaps)
    is_list = isinstance(value, list)
    parts = [
        draw(jsonc(each)) if is_list else f"{draw(jsonc(each))}:{draw(jsonc(value[each]))}"
        for each in value
    ]
    comma = "," * (bool(parts) and draw(st.booleans()))
    return "{["[is_list] + ",".join(parts) + comma + draw(gaps) + "}]"[is_list] + draw(gaps)


@settings(max_examples=150)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "servers": st.dictionaries(st.sampled_from(["term", "x"]), st.just({"a": "//"})),
            "permissions": st.dictionaries(st.just("deny"), st.lists(st.just("a,]"), max_size=2)),
            "features": st.dictionaries(st.sampled_from(["shell", "y"]), st.booleans()),
        },
    )
    .filter(lambda data: "term" not in data.get("servers", ()))
    .flatmap(jsonc)
)
def test_no_comment_of_json_is_lost_wherever_it_stands(text):
    for result in there_and_back(".json", text):
        assert (result.count("/* c"), result.count("// c")) == (
            text.count("/* c"),
            text.count("// c"),
        )


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        (".json", '{\n"a": 1\n"b": 2}', "line 3"),
        (".json", "{} /* open", "line 1"),
        (".json", "{,}", "line 1"),
        (".json", "[]", "its content must be a table"),
        (".json", '{"permissions": {"deny": "Bash"}}', "`permissions.deny` must be a list"),
        (".json", "[" * 100_000, "nests too deeply"),
        (".json", '"' + '\\"' * 200_000, "line 1"),
        (".toml", "a = 1\na = 2", "already exists"),
        (".toml", "features = 3", "`features` must be a table"),
        (".yml", "- a: [\n", "line 2"),
        (".yml", "a: 1\n", "must be a list"),
        (".yml", "[{id: a}]", "in brackets"),
        (".yml", "- insert:\n  - id: ours\n  - id: theirs\n", "both term-mcp's entry and another"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(suffix, text, cause):
    with pytest.raises(BadInput, match=f"Cannot use settings{suffix}: .*{cause}"):
        with_additions(Path(f"settings{suffix}"), text, ADDITIONS[suffix])
