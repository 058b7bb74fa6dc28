import json

import pyarrow.parquet
import pytest

import tiny
from bmoe_conversion.calibration.datasets import read_text_chunks

TOKENIZER = tiny.make_tokenizer()
USER = {"role": "user", "content": "Q"}
ASSISTANT = {"role": "assistant", "content": "A"}
REJECTED = {"role": "assistant", "content": "wrong"}
CHAT = "<|user|>Q</s><|assistant|>A</s>"
SYSTEM = "<|system|>S</s>"
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
#: By test ID, a row and its expected text.
LAYOUTS = {
    "ShareGPT": ({"id": "x", "conversations": SHAREGPT}, CHAT),
    "ShareGPT with system": ({"conversations": SHAREGPT, "system": "S"}, SYSTEM + CHAT),
    "conversation": ({"conversation": [USER, ASSISTANT]}, CHAT),
    "Alpaca": ({"instruction": "Q", "input": "", "output": "A"}, CHAT),
    "Alpaca with input": ({"Instruction": "Q", "Input": 0, "Output": "A"}, CHAT.replace("Q", "Q\n\n0")),
    "Alpaca with history": (
        {"system": "S", "history": [["Q", "A"]], "instruction": "Q", "output": "A"},
        SYSTEM + CHAT + CHAT,
    ),
    "Dolly": ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, CHAT.replace("Q", "Q\n\nC")),
    "prompt and response": ({"prompt": "Q", "response": "A"}, CHAT),
    "question and answer": ({"id": "x", "question": "Q", "answer": "A"}, CHAT),
    "prompt only": ({"id": "x", "prompt": "Q"}, "Q"),
    "chat prompt only": ({"prompt": [USER]}, "<|user|>Q</s>"),
    "completion": ({"prompt": "One, two,", "completion": " three"}, "One, two, three"),
    "chat completion": ({"prompt": [USER], "completion": [ASSISTANT]}, CHAT),
    "preference": ({"prompt": "Q", "chosen": " A", "rejected": " wrong"}, "Q A"),
    "chat preference": ({"prompt": [USER], "chosen": [ASSISTANT], "rejected": [REJECTED]}, CHAT),
    "repeated prompt": ({"prompt": "Q", "chosen": [USER, ASSISTANT], "rejected": [USER, REJECTED]}, CHAT),
    "implicit prompt": ({"chosen": [USER, ASSISTANT], "rejected": [USER, REJECTED], "score_chosen": 9.0}, CHAT),
    "desirable": ({"prompt": [USER], "completion": [ASSISTANT], "label": True}, CHAT),
    "undesirable": ({"prompt": [USER], "completion": [REJECTED], "label": False}, ""),
    "correct steps": ({"prompt": "Q", "completions": ["A", "B"], "labels": [True, True]}, "Q\nA\nB"),
    "incorrect step": ({"prompt": "Q", "completions": ["A", "B"], "labels": [True, False]}, ""),
    "OpenAI preference": (
        {"input": {"messages": [USER]}, "preferred_output": [ASSISTANT], "non_preferred_output": [REJECTED]},
        CHAT,
    ),
    "OpenAI fields": (
        {
            "messages": [
                {"role": "developer", "content": "S"},
                {"role": "user", "name": "x", "content": [{"type": "text", "text": "Q"}]},
                {"role": "assistant", "content": None, "refusal": "A", "weight": 1},
            ]
        },
        SYSTEM + CHAT,
    ),
}
FUNCTION = {"name": "add"}
CALL = {"name": "add", "arguments": '{"x": 1}'}
TOOL_ROWS = {
    "tools": {
        "messages": [USER, {"role": "assistant", "tool_calls": [{"id": "0", "type": "function", "function": CALL}]}],
        "tools": json.dumps([{"type": "function", "function": FUNCTION}]),
    },
    "functions": {"messages": [USER, {"role": "assistant", "function_call": CALL}], "functions": [FUNCTION]},
}


def read_row(row, directory, tokenizer=TOKENIZER):
    (directory / "a.jsonl").write_text(json.dumps(row))
    return "".join(read_text_chunks(directory / "a.jsonl", tokenizer)).removesuffix("\n\n")


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_recognized_from_its_columns(name, tmp_path):
    row, expected = LAYOUTS[name]
    assert read_row(row, tmp_path) == expected


def test_layout_is_recognized_in_a_spreadsheet_export(tmp_path):
    (tmp_path / "a.csv").write_bytes("\ufeffInstruction;Input;Output\r\nQ;;A\r\n;;\r\nQ;;007\r\n".encode())
    assert list(read_text_chunks(tmp_path / "a.csv", TOKENIZER)) == [f"{CHAT}\n\n", f"{CHAT.replace('A', '007')}\n\n"]


@pytest.mark.parametrize("name", TOOL_ROWS)
def test_tools_calls_and_template_arguments_reach_the_template(name, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = (
        "{{ mode }} {{ tools[0].function.name }}{% for message in messages if 'tool_calls' in message %}"
        "{{ message.content + ' x=' }}{{ message.tool_calls[0].function.arguments.x }}{% endfor %}"
    )
    row = TOOL_ROWS[name] | {"chat_template_kwargs": {"mode": "fast"}}
    assert read_row(row, tmp_path, tokenizer) == "fast add x=1"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert list(read_text_chunks(tmp_path / "a.parquet", tokenizer)) == ["fast add x=1\n\n"]


def test_tools_and_calls_are_kept_as_json_if_the_template_omits_them(tmp_path):
    tools = TOOL_ROWS["tools"]["tools"]
    call = '{"name": "add", "arguments": {"x": 1}}'
    assert read_row(TOOL_ROWS["tools"], tmp_path) == f"<|user|>{tools}\nQ</s><|assistant|>{call}</s>"
    assert read_row(TOOL_ROWS["tools"], tmp_path, tokenizer=None) == f"user: {tools}\nQ\nassistant: {call}"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "answer": "A"}, "--column"),
        ({"prompt": "Q", "answer": 4}, "--column"),
        ({"question": "Q", "chosen": "A", "rejected": "wrong"}, "--column"),
        ({"conversations": [{"from": "human"}]}, "row 1: .* is not a chat message"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "row 1: .*'image'.* is not text"),
        ({"messages": [USER], "tools": "add"}, "row 1: the column 'tools' is not valid JSON"),
        ({"input": {}, "preferred_output": [ASSISTANT]}, "row 1: input has no messages"),
    ],
)
def test_row_that_would_lose_text_is_rejected(row, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_row(row, tmp_path)
