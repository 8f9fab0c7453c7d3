"""Conversations as people publish them give the text of the model's own template, or a refusal."""

import copy
import json
from datetime import date

import numpy as np
import polars as pl
import pytest

from midstream.extract import extract
from midstream.intervene import direction, steer
from midstream.schemas import InputError
from midstream.tasks.framing import Frame, Framer
from midstream.tasks.prompts import Prompts
from support import models


def template(turn, start=""):
    return (
        start + "{% for m in messages %}[{{ m.role }}]" + turn + "</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


TEXT = "{% if m.content is string %}{{ m.content }}"
TEXT += "{% else %}{% for p in m.content or [] %}{{ p.text }};{% endfor %}{% endif %}"
CALLS = "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor %}{% endif %}"
AGENT = template(TEXT + CALLS, "{% if tools %}{{ tools | tojson }}{% endif %}")
BARE = template("{{ m.content }}")
IN_A_FIELD = template("{% if m.thinking %}<muse>{{ m.thinking }}<say>{% endif %}{{ m.content }}")
TIDYING = template("{{ m.content.split('</think>') | map('trim') | join('</think>') }}")
FORGETFUL = template("{{ m.content.split('</think>')[-1] }}")
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"port": {"type": "string"}}}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def called(**arguments):
    return assistant(
        None, tool_calls=[{"type": "function", "function": {"name": "tide", "arguments": arguments}}]
    )


def with_template(text):
    tokenizer = copy.copy(models.tokenizer())
    tokenizer.chat_template = text
    return tokenizer


def framed(rows, text, **options):
    task, framer = (
        Prompts(prompts=rows, **options),
        Framer(Frame(chat=True), with_template(text), date.today()),
    )
    return [framer.apply(task.example(labels, None)) for labels in task.table.to_dicts()]


AGENTS = [
    {"messages": [user("High tide?")], "tools": TOOLS},
    {
        "messages": [user("In Hull?"), called(port="Hull"), {"role": "tool", "content": "noon"}],
        "tools": TOOLS,
    },
    {"messages": [user("When?"), called(day=3)]},
]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_tools_calls_and_null_content_give_the_templates_text(kind, tmp_path):
    path = tmp_path / f"a.{kind}"
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, AGENTS)))
    elif kind == "parquet":  # which gives every message, and every call, the keys of all others
        pl.DataFrame(AGENTS, infer_schema_length=None).write_parquet(path)
    else:
        pl.DataFrame([{name: str(value) for name, value in row.items()} for row in AGENTS]).write_csv(path)
    expected = [
        with_template(AGENT).apply_chat_template(
            row["messages"], row.get("tools"), add_generation_prompt="tools" in row, tokenize=False
        )
        for row in AGENTS
    ]
    assert [each.prompt for each in framed(path, AGENT)] == expected


def test_text_parts_go_in_as_the_template_takes_them():
    rows = [[user([{"type": "text", "text": "Name a "}, {"type": "text", "text": "port."}])]]
    assert framed(rows, AGENT)[0].prompt == "[user]Name a ;port.;</s>[assistant]"
    assert framed(rows, BARE)[0].prompt == "[user]Name a port.</s>[assistant]"
    assert framed([[user("a"), assistant(None), user("b")]], BARE)[0].prompt.count("None") == 0


def test_sharegpt_is_read_with_no_flag():
    turns = [
        ("human", "Tide?"),
        ("function_call", json.dumps(called(port="Hull")["tool_calls"][0]["function"])),
    ]
    turns += [("observation", "noon"), ("gpt", "At noon.")]
    row = {
        "conversations": [{"from": a, "value": b} for a, b in turns],
        "system": "Be brief.",
        "tools": json.dumps(TOOLS),
    }
    messages = [{"role": "system", "content": "Be brief."}, user("Tide?"), called(port="Hull")]
    messages += [{"role": "tool", "content": "noon"}, assistant("At noon.")]
    expected = with_template(AGENT).apply_chat_template(
        messages, TOOLS, continue_final_message=True, tokenize=False
    )
    assert framed([row], AGENT)[0].prompt == expected


@pytest.mark.parametrize(
    ("row", "text", "cause"),
    [
        (AGENTS[0], BARE, "leaves out its tools"),
        ([{"role": " Assistant", "content": "a"}], BARE, "role user, and this has assistant$"),
        ({"messages": [user("a")], "functions": [TOOLS[0]["function"]]}, BARE, "leaves out its tools"),
        ({"messages": [user("a")], "tools": ["tide"]}, AGENT, "not a list of objects"),
        (AGENTS[2], BARE, r"leaves out the tool call of message 2 \(assistant\)"),
        ([user("a"), assistant("<think>b</think>c")], FORGETFUL, "leaves out the thoughts of message 2"),
        (
            [user("a"), assistant("c", reasoning_content="b")],
            FORGETFUL,
            "leaves out the thoughts of message 2",
        ),
        (
            [{"role": "system", "content": "a"}, user("a")],
            template("{{ m.content if m.role == 'user' }}"),
            "text of message 1",
        ),
        ([user([{"type": "image_url", "image_url": "a.png"}])], AGENT, "type 'image_url'"),
        (
            {"messages": [user("a")], "chat_template_kwargs": {"chat_template": "b"}},
            BARE,
            "cannot set chat_template",
        ),
    ],
)
def test_nothing_is_dropped_without_a_refusal(row, text, cause):
    with pytest.raises(InputError, match=cause):
        framed([row], text)


@pytest.mark.parametrize("text", [BARE, IN_A_FIELD, TIDYING])
def test_thoughts_in_a_field_and_in_the_text_give_the_same_example(text):
    replies = [assistant("<think>Hm, no.</think>A fig."), assistant("A fig.", reasoning_content="Hm, no.")]
    inline, apart = framed([[user("Fruit?"), each] for each in replies], text)
    assert inline == apart
    assert {name: inline.prompt[slice(*span)] for name, span in inline.parts.items()} == {
        "thoughts": "Hm, no.",
        "response": "A fig.",
    }


def test_a_turn_that_the_template_lays_out_anew_is_taken_as_it_writes_it():
    messages = [user("Fruit?"), assistant("<think>Hm.\n</think>\n\nA fig.")]
    assert framed([messages], TIDYING)[0].prompt == with_template(TIDYING).apply_chat_template(
        messages, tokenize=False
    )


def test_thoughts_of_earlier_turns_that_a_template_drops_are_counted(tmp_path):
    rows = [[user("a"), assistant("<think>b</think>c"), user("d")]]
    run = extract(
        models.build(), tokenizer=with_template(FORGETFUL), prompts=rows, chat=True, out=tmp_path / "s"
    ).run()
    assert (
        "In 1 conversations the chat template leaves out thoughts of earlier turns"
        in run.manifest.task.notes[0]
    )


@pytest.fixture(scope="module")
def brief(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("brief") / "s"
    return extract(llama, prompts=["a", "b"], chat=True, system="Be brief.", predict=False, out=out).run()


def test_a_conversations_own_system_message_wins_over_the_runs(brief, llama):
    messages = [{"role": "system", "content": "Be a sailor."}, user("Hello")]
    options = dict(
        layer=0, direction=np.ones(32), strengths=1, controls=0, prompts=[messages], max_new_tokens=4
    )
    ids = models.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    texts = steer(brief, **options).table.filter(edit="none")
    assert texts["text"][0] == models.tokenizer().decode(models.generated(models.load(llama), ids, 4))
    with pytest.raises(InputError, match="system message of its own"):
        steer(brief, system="Be long.", **options)


def test_a_question_with_two_replies_makes_a_direction(brief, llama):
    rows = [dict(question="A or B?", yes="A", no="B"), dict(question="B or A?", yes="B", no="A")]

    def last(row, side):
        messages = [{"role": "system", "content": "Be brief."}, user(row["question"]), assistant(row[side])]
        ids = models.tokenizer().apply_chat_template(messages, continue_final_message=True)["input_ids"]
        return models.plain_sites(models.load(llama), ids, [1])[0]["resid_post", 1][-1]

    expected = np.mean([last(row, "yes") - last(row, "no") for row in rows], 0)
    for question in ("question", None):
        (found,) = direction(
            brief, prompts=rows, positive="yes", negative="no", question=question, layers=1
        ).vectors.values()
        np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(InputError, match="cancel.*question="):
        direction(brief, prompts=rows, positive="yes", negative="no", question="")


PORTS = {"Hull": {"sea": "North", "size": 3}, "Brest": {"sea": "Celtic", "size": 2}}


@pytest.mark.parametrize(
    "content", [PORTS, {name: {port: PORTS[port][name] for port in PORTS} for name in ("sea", "size")}]
)
@pytest.mark.parametrize(
    "options", [dict(template="{index} is on the", answer_column="sea"), dict(text_column="sea")]
)
def test_the_keys_of_an_object_are_a_column_whatever_the_flags(content, options, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert Prompts(prompts=tmp_path / "a.json", **options).table["index", "size"].rows() == [
        ("Hull", 3),
        ("Brest", 2),
    ]


def test_a_key_may_have_the_name_of_a_column(tmp_path):
    (tmp_path / "a.json").write_text(
        json.dumps({"text": {"2019": 1}, "run": {"2019": 2}, "blue": {"2019": 3}})
    )
    for options in ({}, {"answer_column": "2019"}):
        assert Prompts(prompts=tmp_path / "a.json", template="{index} is", **options).table[
            "index"
        ].to_list() == ["text", "run", "blue"]


def test_an_error_lists_no_more_than_a_screen_of_names():
    with pytest.raises(InputError, match="Choose from: column_4321, .* more") as error:
        Prompts(prompts=[{f"column_{n}": "a" for n in range(5000)}], text_column="colum_4321")
    assert len(str(error.value)) < 1000
