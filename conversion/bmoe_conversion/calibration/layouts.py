"""Finding the text or the conversation in a table's rows, from the names of its columns.

To add a layout, register it in `_LAYOUTS`.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from .chats import Chat, Message, parse_messages
from .tables import TABLE_FORMAT_HINT, Row, format_scalar

#: The parts of one row's text, in order.
type Example = list[str | Chat]

_TEXT_COLUMNS = ("text", "messages", "content")
#: Matches the columns that cannot be the other half of a prompt or an answer.
_METADATA_COLUMN = re.compile(r"|(.*_)?id|source|rejected|(.*_)?score(_.*)?|tools|chat_template_kwargs")


def _normalize_name(column: str) -> str:
    return column.strip().casefold()


def _match_columns(available: Iterable[str], name: str) -> list[str]:
    matches = [column for column in available if _normalize_name(column) == _normalize_name(name)]
    return [name] if name in matches else matches


def _get_cell(row: Row, *names: str) -> Any:
    """Return the first cell with one of `names` that is neither null nor an empty string, or None."""
    cells = (row[column] for name in names for column in _match_columns(row, name))
    return next((cell for cell in cells if cell is not None and cell != ""), None)


def _get_text(row: Row, *names: str) -> str:
    return format_scalar(_get_cell(row, *names))


def _get_json_cell(row: Row, name: str) -> Any:
    """Return a structured cell, which Parquet and CSV files may store as a JSON string."""
    cell = _get_cell(row, name)
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except json.JSONDecodeError as error:
        raise ValueError(f"the column {name!r} is not valid JSON: {error}") from error


def _build_messages(cell: object, role: str) -> list[Message]:
    """Return the messages in `cell`. Any other value is the content of one message from `role`."""
    if isinstance(cell, list):
        return parse_messages(cell)
    content = format_scalar(cell)
    return [{"role": role, "content": content}] if content.strip() else []


def _build_chat(row: Row, messages: list[Message]) -> Chat:
    """Combine `messages` with the system prompt, tools and template arguments in the other columns of `row`."""
    if messages and messages[0]["role"] != "system":
        messages = _build_messages(_get_cell(row, "system"), "system") + messages
    functions = [{"type": "function", "function": function} for function in _get_json_cell(row, "functions") or ()]
    return Chat(
        messages=messages,
        tools=_get_json_cell(row, "tools") or functions,
        template_kwargs=_get_json_cell(row, "chat_template_kwargs") or {},
    )


def _read_columns(columns: Sequence[str], row: Row) -> Example:
    cells = [row[key] for column in columns for key in _match_columns(row, column)]
    return [_build_chat(row, parse_messages(cell)) if isinstance(cell, list) else format_scalar(cell) for cell in cells]


def _is_labeled_incorrect(row: Row) -> bool:
    """Whether the completion, or one of its steps, is labeled false. A CSV file has the label as text."""
    labels = _get_cell(row, "labels", "label")
    return any(str(label).casefold() == "false" for label in (labels if isinstance(labels, list) else [labels]))


def _read_completion(columns: Sequence[str], row: Row) -> Example:
    """Read a prompt and its completion. As in TRL, two strings are one text, to which no template applies."""
    if _is_labeled_incorrect(row):
        return []
    prompt, completion = (_get_cell(row, column) for column in columns)
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return [format_scalar(prompt) + format_scalar(completion)]
    prompt_messages = _build_messages(prompt, "user")
    messages = _build_messages(completion, "assistant")
    # Some preference datasets repeat the prompt at the start of each answer.
    repeats_prompt = bool(prompt_messages) and prompt_messages[-1] in messages[:-1]
    return [_build_chat(row, messages if repeats_prompt else prompt_messages + messages)]


def _read_steps(columns: Sequence[str], row: Row) -> Example:
    if _is_labeled_incorrect(row):
        return []
    prompt_column, steps_column = columns
    return [_get_text(row, prompt_column), *map(format_scalar, _get_json_cell(row, steps_column) or ())]


def _read_instruction(columns: Sequence[str], row: Row) -> Example:
    instruction_column, response_column = columns
    messages = []
    for earlier_prompt, earlier_response in _get_json_cell(row, "history") or ():
        messages += _build_messages(earlier_prompt, "user") + _build_messages(earlier_response, "assistant")
    prompt_parts = (_get_text(row, instruction_column), _get_text(row, "input", "context"))
    messages += _build_messages("\n\n".join(part for part in prompt_parts if part.strip()), "user")
    messages += _build_messages(_get_cell(row, response_column), "assistant")
    return [_build_chat(row, messages)]


def _read_openai_preference(columns: Sequence[str], row: Row) -> Example:
    request, preferred_output = (_get_json_cell(row, column) for column in columns)
    if not isinstance(request, dict) or not request.get("messages"):
        raise ValueError("input has no messages")
    return [_build_chat(request, parse_messages(request["messages"]) + _build_messages(preferred_output, "assistant"))]


@dataclass(frozen=True)
class _Layout:
    """The columns that identify a layout, and the function that reads them from a row.

    Attributes:
        is_exclusive: Whether the layout applies only if all other columns are metadata, so that no text is lost.
    """

    columns: Sequence[str]
    read: Callable[[Sequence[str], Row], Example]
    is_exclusive: bool = False


#: In order of precedence, for a table that has none of `_TEXT_COLUMNS`.
_LAYOUTS = (
    _Layout(("conversations",), _read_columns),
    _Layout(("conversation",), _read_columns),
    _Layout(("prompt", "completion"), _read_completion),
    _Layout(("prompt", "chosen"), _read_completion),
    _Layout(("prompt", "completions"), _read_steps),
    _Layout(("instruction", "output"), _read_instruction),
    _Layout(("instruction", "response"), _read_instruction),
    _Layout(("prompt", "response"), _read_instruction),
    _Layout(("input", "preferred_output"), _read_openai_preference),
    _Layout(("question", "answer"), _read_instruction, is_exclusive=True),
    _Layout(("chosen",), _read_columns, is_exclusive=True),
    _Layout(("prompt",), _read_columns, is_exclusive=True),
)


def _select_layout(sample_rows: Sequence[Row], requested: Sequence[str]) -> _Layout:
    available = list(dict.fromkeys(chain.from_iterable(sample_rows)))
    if requested:
        for name in requested:
            if len(_match_columns(available, name)) != 1:
                raise ValueError(f"it has no single column {name!r}; its columns are {available}. {TABLE_FORMAT_HINT}")
        return _Layout(requested, _read_columns)
    candidates = [column for name in _TEXT_COLUMNS for column in _match_columns(available, name)]
    if len(candidates) == 1:
        return _Layout(candidates, _read_columns)
    if not candidates:
        data_columns = {name for name in map(_normalize_name, available) if not _METADATA_COLUMN.fullmatch(name)}
        for layout in _LAYOUTS:
            has_columns = all(len(_match_columns(available, name)) == 1 for name in layout.columns)
            if has_columns and not (layout.is_exclusive and data_columns - set(layout.columns)):
                return layout
    # A single column with another name is not a safe default: a table without a header also has one.
    raise ValueError(
        f"it is not clear which of the columns {candidates or available} to read; name one or more with --column. "
        f"{TABLE_FORMAT_HINT}"
    )


def _read_example(layout: _Layout, row: Row) -> Example:
    if not row:
        return []
    if not any(_match_columns(row, column) for column in layout.columns):
        raise ValueError(f"it has none of the columns {list(layout.columns)}; its columns are {list(row)}")
    return layout.read(layout.columns, row)


def create_example_reader(sample_rows: Sequence[Row], columns: Sequence[str] = ()) -> Callable[[Row], Example]:
    """Return a function that reads each row of a table. It raises `ValueError` for a malformed row.

    Args:
        sample_rows: The leading rows of the table.
        columns: The columns to read. By default, those of the first layout that `sample_rows` match.

    Raises:
        ValueError: If one of `columns` is missing, or no layout matches.
    """
    return partial(_read_example, _select_layout(sample_rows, columns))
