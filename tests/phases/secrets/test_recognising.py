"""What counts as a secret, and what does not. All of these are made up."""

import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpoctl import UsageError
from grpoctl.core.scrubbing import remember, scrubbed, scrubbed_error
from grpoctl.core.secret_settings import comparable, hidden, restored, revealed
from grpoctl.core.settings import Settings

KEY = "Zq81madeUp7Wx40"
SECRET = [
    *({name: "sesame"} for name in ("api_key", "apiKey", "access_key_id", "PGPASSWORD", "token", "client_secret")),
    *({name: KEY} for name in ("key", "openai_key", "slack_token", "auth", "api_key_2")),
    {"password": 90210},
    {"api_keys": ["sesame", KEY]},
    {"credentials": {"user": "me", "word": "sesame"}},
    {"headers": {"X-Api-Key": "sesame", "Authorization": f"Bearer {KEY}", "X-Other": f"Bearer {KEY}"}},
    {"db": "postgres://me:sesame@db/shop"},
    {"db": "redis://:open@sesame@db:6379/0"},
    {"db": "mysql://me:open/sesame@db"},
    {"db": "host=db password=sesame user=me"},
    {"repo": f"https://{KEY}@git.example/a.git"},
    {"url": f"http://h.example/v1?a=1&key={KEY}&access_token=sesame"},
    {"flags": ["--verbose", "--api-key", "sesame", "--hf-token=sesame", "-e", "DB_PASSWORD=sesame"]},
    {"anything": f"sk-{KEY}{KEY}"},
    {"body": json.dumps({"api_key": KEY})},
]
ORDINARY = {
    **{"max_tokens": 4096, "tokens": "abc12345", "eos_token_id": 151643, "eos_token": "<|im_end|>", "secret": 7},
    **{"key": "ground_truth", "answer_key": "GoldAnswer2024", "group_key": "level", "stop_token": "END_OF_TURN"},
    **{
        "password_file": "a.txt",
        "secret_word": "banana",
        "use_auth": True,
        "api_key": None,
        "token": "",
        "monkey": KEY,
    },
    **{"repo": "ssh://git@git.example/a.git", "url": "http://h.example:80/a@b?api-version=2024-10-21&page=2"},
    **{"instructions": "The password: is hidden. Bearer of news, sort(key=len).", "note": "env: the world"},
}


@pytest.mark.parametrize("arguments", SECRET, ids=str)
def test_a_secret_is_taken_out_of_the_settings_and_comes_back_from_its_variable(arguments, monkeypatch):
    settings = {"env": {"args": arguments}}
    stored, secrets = hidden(settings)
    assert not any(secret in json.dumps(stored) for secret in ("sesame", KEY, "90210"))
    assert hidden(stored) == (stored, {})
    assert restored(stored, secrets) == settings
    for variable, secret in secrets.items():
        with pytest.raises(UsageError, match=f"export {variable}="):
            revealed(stored)
        monkeypatch.setenv(variable, secret)
    assert revealed(stored) == settings


def test_ordinary_settings_stay_as_they_are():
    settings = Settings(
        env={"args": ORDINARY},
        reward={"args": {"password": {"column": "gold"}}},
        rollout={"system": "Parse URLs like postgres://user:pass@host, with token=abc123456."},
    ).model_dump()
    assert hidden(settings) == (settings, {})


values = st.recursive(
    st.sampled_from(["", "a", KEY, "x://u:p@h", "password=pw", "--token", "<secret removed>"])
    | st.text()
    | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["token", "a", "A", "a_token", "key"]), inner),
)


@given(values)
def test_hiding_loses_nothing_and_happens_once(value):
    stored, secrets = hidden(settings := {"env.args.a": value, "api.extra_body": {"token": value}})
    assert restored(stored, secrets) == settings
    assert hidden(stored) == (stored, {})


def test_a_variables_secret_is_known_under_any_name(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    assert KEY not in str(hidden({"env.args.header": f"X {KEY}", "rollout.system": f"Use {KEY}."})[0])


def test_only_what_is_not_secret_makes_settings_differ():
    def of(key, db):
        return comparable({"env.args.api_key": key, "env.args.db": db})

    assert of("one", "pg://me:one@a") == of("two", "pg://me:two@a") == of("env:KEY", "pg://me:one@a")
    assert of("one", "pg://me:one@a") != of("one", "pg://me:one@b")
    assert of("one", "env:A") != of("one", "env:B")


def test_a_reference_is_text_whatever_it_looks_like_and_needs_its_variable(monkeypatch):
    monkeypatch.setenv("PIN", "0071")
    assert revealed({"env.args.a": {"b": ["env:PIN"]}, "rollout.system": "env:PIN"}) == {
        "env.args.a": {"b": ["0071"]},
        "rollout.system": "env:PIN",
    }
    monkeypatch.setenv("PIN", "")
    with pytest.raises(UsageError, match="a is env:PIN"):
        revealed({"env.args.a": "env:PIN"})
    with pytest.raises(UsageError, match=r"without a \$: env:API_KEY$"):
        revealed({"env.args.a": f"env:sk-{KEY}"})


def test_a_short_or_common_secret_is_left_in_users_text():
    remember("x", "none", "EMPTY", "password", "anything", "12345678", "hunter2", "open sesame")
    text = "x is none. EMPTY password, anything: 12345678, hunter2, open sesame. pg://user:pass@host sk-" + KEY * 2
    assert scrubbed({"content": text, "n": 12345678}) == {"content": text, "n": 12345678}
    assert scrubbed_error("none: bad password 'hunter2', x") == "none: bad password '<secret removed>', x"


def test_a_secret_is_found_however_it_is_quoted():
    odd, long = "pä\\ss/w\"ord 9+9'", "Ab3" * 20
    remember(odd, long, "pg://admin:pw1@db")
    for form in (odd, repr(odd)[1:-1], json.dumps(odd)[1:-1], quote(odd, safe=""), "admin:pw1"):
        assert scrubbed({f"({form})": [ValueError(form)]}) == {"(<secret removed>)": ["<secret removed>"]}
    assert scrubbed_error(f"No: {long:.20}, for Basic {base64.b64encode(b'admin:pw1').decode()}") == (
        "No: <secret removed>, for Basic <secret removed>"
    )


@pytest.mark.parametrize(
    "form",
    ["Bearer {}", "Incorrect API key: {}.", "{{'x-api-key': '{}'}}", "GET /a?key={}&b", 'API_KEY = "{}"', "a://u:{}@h"],
)
def test_an_error_loses_a_key_that_nobody_declared(form):
    assert KEY not in scrubbed_error(form.format(KEY))


def test_an_error_keeps_its_code_and_its_advice():
    text = """Client(api_key=api_key, token=self.token, password=os.environ["P"]); max(a, key=lambda b: b)
        KeyError: 'token'. Unexpected token: something. max_tokens=4096. Use --env-arg api_key=env:NAME or token=...
        --env-arg KEY=VALUE, task-0123456789abcdef0123, sk-learn-is-a-library-name"""
    assert scrubbed_error(text) == text
