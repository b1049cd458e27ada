"""Structured answers, their repair and a reviewer's edit."""

import json
import socket

import pytest

from tidegate.core.calls import Reply
from tidegate.core.errors import ConfigError, InputError
from tidegate.operations import InvalidOutput

SECTION = '[operations.t]\nprompt = "{{ text }}"\nschema = "s.json"'
SCHEMA = {
    "type": "object",
    "properties": {"label": {"$ref": "#/$defs/label"}},
    "required": ["label"],
    "additionalProperties": {"type": "integer"},
    "$defs": {"label": {"enum": ["好", "bad"]}},
}


@pytest.fixture
def operation(project):
    return project(SECTION, {"s.json": SCHEMA})["t"]


@pytest.mark.parametrize(
    "form", ["{}", "```json\n{}\n```", "```\n{}```\n", "Here it is:\n```JSON\n{}\n```\nDone."]
)
def test_json_is_accepted_bare_or_in_a_fence(operation, answer, form):
    assert answer(operation, form.format('{"label": "好"}')) == {"label": "好"}


@pytest.mark.parametrize(
    ("text", "summary", "detail"),
    [
        ("secret", "not valid JSON", "line 1"),
        ('```json\n{"label": "bad"', "not valid JSON", "JSON"),
        ('{"label": NaN}', "not valid JSON", "JSON"),
        ('{"label": "secret"}', '`label` must be one of ["好", "bad"]', "$.label: 'secret'"),
        ('{"secret": 1}', "lacks `label`", "'label' is a required"),
        ('{"label": "bad", "secret": "x"}', '`*` must be of type "integer"', "$.secret"),
    ],
)
def test_an_invalid_answer_is_described_fully_to_the_model_and_safely_to_logs(
    operation, answer, text, summary, detail
):
    with pytest.raises(InvalidOutput) as raised:
        answer(operation, text)
    assert summary in raised.value.summary
    assert detail in raised.value.detail
    assert "secret" not in repr(raised.value)


def test_a_repair_shows_the_model_its_answer_and_the_fault(operation):
    request = operation.request(b"x")
    repair = operation.repair(request, Reply(text="oops"), InvalidOutput("Use a label."))
    *first, said, told = repair.body["messages"]
    assert first == request.body["messages"]
    assert said == {"role": "assistant", "content": "oops"}
    assert "Use a label." in told["content"]
    assert operation.repair(request, Reply(text=""), InvalidOutput("Empty.")) == request


@pytest.mark.parametrize(
    ("model", "schema", "expected"),
    [
        ('provider = "dashscope"', SCHEMA, "json_object"),
        ('provider = "dashscope"\nthinking_tokens = 9', SCHEMA, None),
        ('provider = "dashscope"\njson_mode = "schema"', SCHEMA, "json_schema"),
        ('provider = "openai"', SCHEMA, "json_schema"),
        ('provider = "openai"', {"type": "array", "title": "好"}, None),
        ('provider = "anthropic"', SCHEMA, None),
    ],
)
def test_the_model_is_told_the_schema_in_words_and_in_the_form_it_supports(project, model, schema, expected):
    operation = project(f'{model}\n{SECTION}\nsystem = "Be fair."', {"s.json": schema})["t"]
    body = operation.request(b"x").body
    system, _user = body["messages"]
    assert system["content"].startswith("Be fair.")
    assert all(word in system["content"] for word in ("JSON", '"好"'))
    assert body.get("response_format", {}).get("type") == expected


@pytest.mark.parametrize("output", [None, {"label": "好"}])
def test_a_reviewers_edit_must_match_the_schema(operation, edit, output):
    assert edit(operation, '{"label": "bad"}', output=output) == {"label": "bad"}
    for text, reason in (('{"label": 1}', '`label` must be one of ."好"'), ("words", "JSON"), ("", "empty")):
        with pytest.raises(InputError, match=f"not saved.*{reason}"):
            edit(operation, text, output=output)


@pytest.mark.parametrize("output", [None, "old"])
def test_a_reviewer_writes_a_top_level_string_as_plain_text(project, edit, output):
    operation = project(SECTION, {"s.json": {"type": "string", "maxLength": 9}})["t"]
    assert [edit(operation, text, output=output) for text in ("new", '"new"', "12")] == ["new", "new", "12"]
    with pytest.raises(InputError, match="maxLength = 9"):
        edit(operation, "far too many words", output=output)


def test_a_repair_names_the_same_faults_in_every_process(operation, answer):
    with pytest.raises(InvalidOutput) as raised:
        answer(operation, json.dumps({"label": "bad"} | dict.fromkeys("hgfedcba", "x")))
    assert [line[2] for line in raised.value.detail.splitlines()] == list("abcde")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({}, "cannot be read"),
        ({"s.json": "{"}, "not valid JSON"),
        ({"s.json": []}, "JSON object"),
        ({"s.json": {"type": "text"}}, "not a valid schema at"),
        ({"s.json": {"pattern": "("}}, "not a valid schema at"),
        ({"s.json": {"$ref": "#"}}, "cannot be followed"),
        ({"s.json": {"items": {"$ref": "#/$defs/absent"}}}, "outside the file"),
        ({"s.json": {"items": {"$ref": "other.json"}}, "other.json": {}}, "outside the file"),
    ],
)
def test_a_bad_schema_is_refused_at_the_start(project, files, complaint):
    with pytest.raises(ConfigError, match=complaint):
        project(SECTION, files)


def test_a_schema_must_lie_in_the_project(project):
    with pytest.raises(ConfigError, match="inside"):
        project(SECTION.replace("s.json", "../s.json"))


def test_a_schema_never_causes_a_fetch(project, answer):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/s.json"
        for schema in ({"items": {"$ref": url}}, {"$id": url, "items": {"$dynamicRef": "t.json"}}):
            with pytest.raises(ConfigError, match="outside the file"):
                project(SECTION, {"s.json": schema})
        assert answer(project(SECTION, {"s.json": {"$schema": url}})["t"], "[1]") == [1]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_schema_is_shipped_and_is_part_of_the_config_hash(project, tmp_path):
    first = project(SECTION, {"s.json": SCHEMA})
    second = project(SECTION, {"s.json": SCHEMA | {"required": []}})
    assert first.files() == [tmp_path / "s.json"]
    assert first["t"].config_hash("default") != second["t"].config_hash("default")


@pytest.mark.parametrize(
    "form",
    [
        "Here is the result:\n@\nAs {asked} in [1].",
        '<think>Maybe {"label": "bad"}</think>@',
        '<thinking>```json\n{"label": "bad"}\n```</thinking>\n@',
        "```json\n@",
        "@\nOnce more: @",
        'Not {"label": "bad"}, but:\n```json\n@\n```',
    ],
)
def test_the_one_object_in_a_reply_needs_no_repair(operation, answer, form):
    assert answer(operation, form.replace("@", '{"label": "好"}')) == {"label": "好"}


@pytest.mark.parametrize(
    "form", ['@ or {"label": "bad"}', '{"result": @', "{result: @}", "So: [@]", '@, "more": 1}', "<think>\n@"]
)
def test_an_object_that_may_not_be_the_answer_is_not_taken(operation, answer, form):
    with pytest.raises(InvalidOutput):
        answer(operation, form.replace("@", '{"label": "好"}'))


OPTIONAL = """
from pydantic import BaseModel, Field

class Buyer(BaseModel, populate_by_name=True):
    name: str | None = Field(None, alias="Name")

class Invoice(BaseModel):
    title: str | None = None
    buyers: list[Buyer] | None = None
"""


@pytest.mark.parametrize("is_file", [False, True])
def test_an_answer_with_none_of_the_schemas_fields_is_repaired(project, answer, edit, is_file):
    operation = project(SECTION.replace("s.json", "ops:Invoice"), {"ops.py": OPTIONAL})["t"]
    assert answer(operation, '{"buyers": [{"name": "Li"}]}')["buyers"] == [{"Name": "Li"}]
    if is_file:
        operation = project(SECTION, {"s.json": operation.schema})["t"]
    for wrong in ({}, operation.schema, {"Invoice": {"title": "a"}}, {"buyers": [{"Buyer": {"Name": "Li"}}]}):
        with pytest.raises(InvalidOutput, match="own fields"):
            answer(operation, json.dumps(wrong))
    assert answer(operation, '{"title": null, "note": 1}')["title"] is None
    assert len(answer(operation, '{"buyers": [{}]}')["buyers"]) == 1
    assert not any(edit(operation, "{}").values())
