"""Keys and addresses, the body that is sent, and the bound on what it can cost."""

import pytest

from tests.support.models import one_model, question
from tidegate.config import parse_config
from tidegate.core.calls import Request
from tidegate.core.errors import ConfigError
from tidegate.provider import account, estimate, require_keys
from tidegate.provider.access import access
from tidegate.provider.bodies import wire_body

LOCAL = "http://127.0.0.1:8000/v1"


def model(provider="dashscope", name="qwen-plus", **settings):
    return one_model(provider=provider, model=name, **settings).endpoints()[0]


@pytest.mark.parametrize(
    ("settings", "key", "complaint"),
    [
        ({"provider": "dashscope"}, " ", "DASHSCOPE_API_KEY is not set"),
        ({"provider": "dashscope"}, "sk-secret\nmore", "copy the key again"),
        ({"provider": "dashscope"}, '"sk-secret"', "copy the key again"),
        ({"provider": "dashscope"}, "sk-secret，", "copy the key again"),
        ({"provider": "dashscope", "api_key_env": "sk-secret"}, "", "must name an environment variable"),
        ({"provider": "azure"}, "", "base_url is missing"),
        ({"base_url": "example.com/v1"}, "", "not an address"),
        ({"base_url": "http://example.com:port"}, "", "not an address"),
        ({"base_url": "http://[::1"}, "", "not an address"),
        ({"base_url": "https://me:secret@example.com"}, "", "holds credentials"),
        ({"base_url": f"{LOCAL}/chat/completions"}, "", "remove that part"),
        (
            {"provider": "dashscope", "base_url": "https://api.deepseek.com"},
            "sk-secret",
            'provider = "deepseek"',
        ),
    ],
)
def test_a_bad_key_or_address_is_one_sentence_that_shows_no_secret(settings, key, complaint):
    with pytest.raises(ConfigError, match=complaint) as raised:
        require_keys(one_model(**settings), {"DASHSCOPE_API_KEY": key})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("section", ["[models.default]", "[[models.default.endpoints]]"])
def test_the_default_key_goes_to_another_host_only_if_that_is_asked_for(section):
    def headers(address, more=""):
        listed = section if "endpoints" in section else ""
        config = parse_config(f'[models.default]\nmodel = "m"\n{listed}\nbase_url = "{address}"\n{more}')
        return access(config.endpoints()[0], {"DASHSCOPE_API_KEY": "k"}).headers

    for address in ("https://gateway.example/v1", "https://aliyuncs.com.example/v1"):
        with pytest.raises(ConfigError, match="set api_key_env"):
            headers(address)
    assert (
        headers("https://dashscope-intl.aliyuncs.com/compatible-mode/v1")
        == headers(LOCAL)
        == headers("https://gateway.example/v1", 'provider = "dashscope"')
        == headers("https://gateway.example/v1", 'api_key_env = "DASHSCOPE_API_KEY"')
        == {"authorization": "Bearer k"}
    )


def test_the_key_goes_in_the_header_that_the_provider_reads():
    environ = {"AZURE_OPENAI_API_KEY": "a", "OPENAI_API_KEY": "o"}
    assert access(model("azure", base_url=LOCAL), environ).headers == {"api-key": "a"}
    assert access(model("openai"), environ).headers == {"authorization": "Bearer o"}
    assert access(model("generic", base_url=LOCAL), environ).headers == {}


@pytest.mark.parametrize(
    ("host", "proxy"),
    [
        ("example.com", "http://proxy.invalid:3128"),
        *((host, None) for host in ("api.direct.invalid", "localhost", "127.0.0.2:8000", "[::1]")),
    ],
)
def test_the_proxy_is_never_used_for_loopback_or_excepted_hosts(host, proxy):
    environ = {"HTTPS_PROXY": "proxy.invalid:3128", "no_proxy": "direct.invalid"}
    assert access(model("generic", base_url=f"https://{host}/v1"), environ).proxy == proxy


def test_sections_share_an_account_when_address_and_model_agree():
    spelt_out = model(base_url="https://dashscope.aliyuncs.com/compatible-mode/v1/", concurrency=3)
    assert account(model()) == account(spelt_out)
    assert len({account(model()), account(model(name="qwen-flash")), account(model(base_url=LOCAL))}) == 3


@pytest.mark.parametrize("params", ["{ max_tokens = 9 }", "{ stream = true }", "{ day = 2026-01-01 }"])
def test_params_cannot_go_round_the_settings(params):
    with pytest.raises(ConfigError, match=r"models\.default\.params"):
        parse_config(f'[models.default]\nmodel = "m"\nparams = {params}')


def thinking(budget):
    return {"max_tokens": 100, "enable_thinking": True, "thinking_budget": budget}


@pytest.mark.parametrize(
    ("settings", "asked", "sent", "worst"),
    [
        (model(), {}, {"max_tokens": 100, "enable_thinking": False}, 100),
        (model(), {"n": 3}, {"max_tokens": 100, "enable_thinking": False, "n": 3}, 300),
        (model(thinking_tokens=500), {}, thinking(500), 600),
        (model(params={"enable_thinking": True}), {}, thinking(8192), 8292),
        (model(), {"enable_thinking": True, "thinking_budget": 50}, thinking(50), 150),
        (model(), {"enable_thinking": True, "thinking_budget": -1}, thinking(8192), 8292),
        (model(name="qwen3-235b-a22b-thinking-2507"), {}, thinking(8192), 8292),
        (model(name="qwq-plus"), {}, {"max_tokens": 100}, 32_868),
        (model("openai", thinking_tokens=500), {}, {"max_completion_tokens": 600}, 600),
        (model("generic"), {}, {"max_tokens": 100}, 100),
    ],
)
def test_the_limits_that_are_sent_make_the_output_bound_true(settings, asked, sent, worst):
    request = question(max_tokens=100, **asked)
    body = wire_body(request, settings)
    assert body == {"model": settings.model, "messages": request.body["messages"], **sent}
    assert estimate(request, settings).worst.output_tokens == worst


@pytest.mark.parametrize(
    ("text", "likely"), [("word" * 1000, 1000), ("潮汐闸门" * 250, 700), ("潮汐word" * 500, 1200)]
)
def test_the_input_is_guessed_by_script_and_bounded_by_bytes(text, likely):
    for request in (question(text), Request("default", "embeddings", {"input": text}, 0)):
        guess = estimate(request, model())
        assert guess.input_tokens == pytest.approx(likely, abs=10)
        assert 0 < guess.worst.input_tokens - len(text.encode()) < 100


def test_an_image_counts_as_an_image_whatever_the_size_of_its_address():
    def of(url):
        return estimate(question([{"type": "image_url", "image_url": {"url": url}}]), model())

    assert of("https://example.com/a.png") == of("data:image/png;base64," + "A" * 2**20)
    assert 16_384 < of("x").worst.input_tokens < 17_000


def test_tools_count_as_input():
    tools = [{"type": "function", "function": {"name": "find", "description": "word " * 1000}}]
    guess = estimate(question(tools=tools), model())
    assert guess.input_tokens > 1000
    assert guess.worst.input_tokens > 5000


@pytest.mark.parametrize(
    ("message", "least"),
    [
        ({"role": "system", "content": "fileid://file-fe-1"}, 10_000_000),
        ({"role": "user", "content": [{"video": "https://example.com/a.mp4"}]}, 2**20),
        ({"role": "user", "content": {"type": "file", "file": {"file_id": "f"}}}, 2**20),
        ({"role": "assistant", "audio": {"id": "a"}}, 2**20),
    ],
)
def test_input_that_a_request_only_refers_to_is_bounded(message, least):
    request = Request("default", "chat/completions", {"messages": [message]}, 9)
    assert estimate(request, model(name="qwen-long")).worst.input_tokens > least
