"""`bmoe serve`, through OpenAI's client. The server also tests the internals that `bmoe_cli._compat` relies on."""

import json
import socket
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers
from packaging.version import Version
from tokenizers import AddedToken

import tiny
from bmoe_cli.main import main
from bmoe_cli.serving import MemoryEstimate, choose_cache_tokens
from bmoe_conversion.training.methods import add_lora
from bmoe_hf import ButterflyMoeConfig
from servers import find_free_port, wait_until_listening

pytestmark = pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="bmoe serve needs 5.27")

TOOLS = [{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object", "properties": {}}}}]
TOOL_CALL = '<tool_call>{"name": "get_time", "arguments": {"city": "Oslo"}}</tool_call>'
#: The format for which Transformers' server has a parser of Qwen3's tool calls.
CHAT_TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }}{% endif %}"
    "{% for message in messages %}{{ message.content }}{% endfor %}<|im_start|>assistant\n{{ '' }}"
)
VOCAB_SIZE = 4096
MEMORY = MemoryEstimate(fixed_bytes=10**9, token_bytes=10**5)


def make_messages(text):
    return [{"role": "user", "content": text}]


def generate_token_ids(model, tokenizer, text, max_new_tokens, tools=None):
    inputs = tokenizer.apply_chat_template(make_messages(text), tools=tools, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, cache_config={"dtype": "bfloat16"})
    return output[0, inputs.input_ids.shape[1] :].tolist()


@pytest.fixture(scope="module")
def served_model(tmp_path_factory):
    """A random model with LoRA, its tokenizer and the adapter's directory. "Time?" with TOOLS gets a tool call."""
    base_directory = tmp_path_factory.mktemp("base")
    directory = tmp_path_factory.mktemp("serving")
    model = tiny.make_butterfly_model("qwen3_moe", packed=True, vocab_size=VOCAB_SIZE)
    model.save_pretrained(base_directory)
    model = add_lora(model, base_directory, rank=2).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    (tool_call_id,) = generate_token_ids(model, tokenizer, "Time?", 1, TOOLS)
    assert tool_call_id >= tiny.VOCAB_SIZE
    texts = [TOOL_CALL if index == tool_call_id else f"[{index}]" for index in range(tiny.VOCAB_SIZE, VOCAB_SIZE)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts])
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer, directory


@pytest.fixture(scope="module")
def create_completion(served_model):
    """A function that sends a greedy chat request to a running `bmoe serve`."""
    _, _, directory = served_model
    port = find_free_port()
    command = [sys.executable, "-m", "bmoe_cli", "serve", directory, "--port", str(port), "--context", "512"]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def create(text, **options):
        messages = make_messages(text)
        return client.chat.completions.create(model=str(directory), messages=messages, temperature=0, **options)

    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            wait_until_listening(server, port)
            yield create
        finally:
            server.terminate()


def test_concurrent_streams_match_generate(served_model, create_completion):
    model, tokenizer, _ = served_model
    # The long prompts share more than a page of the cache.
    texts = ["Hi", "Another question", *(f"{'A shared prefix. ' * 5}{index}" for index in range(4))]

    def read_stream(text):
        chunks = create_completion(text, max_tokens=6, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(read_stream, texts))
    for text, content in zip(texts, actual, strict=True):
        expected = tokenizer.decode(generate_token_ids(model, tokenizer, text, 6), skip_special_tokens=True)
        assert content == expected.replace(TOOL_CALL, "")


@pytest.mark.parametrize("stream", [False, True])
def test_tool_call_is_parsed_in_the_format_of_the_source(stream, create_completion):
    response = create_completion("Time?", tools=TOOLS, max_tokens=1, stream=stream)
    messages = [chunk.choices[0].delta for chunk in response] if stream else [response.choices[0].message]
    (call,) = [call for message in messages for call in message.tool_calls or []]
    assert call.function.name == "get_time"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}


def test_prompt_longer_than_cache_is_rejected(create_completion):
    with pytest.raises(openai.BadRequestError) as error:
        create_completion("x" * 600)
    assert "at most 512" in error.value.response.text


def test_port_in_use_is_reported(served_model, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert main(["serve", str(served_model[2]), "--port", str(port)]) == 1
    assert f"cannot listen on 127.0.0.1 with --port {port}" in capsys.readouterr().err


def choose_tokens(command="", free_bytes=10**10, context=None, ram=None):
    config = ButterflyMoeConfig(tiny.make_source_config(), origin={"command": command})
    return choose_cache_tokens(Namespace(model="model", context=context, ram=ram), config, MEMORY, free_bytes)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 16384),
        ({"free_bytes": 1_100_000_000}, 992),
        ({"command": "bmoe convert SOURCE OUT --ram 2GB"}, 2048),
        ({"command": "bmoe convert SOURCE OUT --ram 2GB --context 300"}, 300),
        ({"context": 50_000}, 50_000),
        ({"ram": "1.2GB"}, 2000),
    ],
)
def test_cache_is_sized_to_options_model_and_free_memory(options, expected):
    assert choose_tokens(**options) == expected


def test_insufficient_memory_is_rejected():
    with pytest.raises(ValueError, match=r"--ram 1GB is too low: serving model needs about 1\.00 GB"):
        choose_tokens(ram="1GB")
    with pytest.raises(MemoryError, match=r"100,000 tokens needs about 11\.00 GB, but 10\.00 GB is free"):
        choose_tokens(context=100_000)
