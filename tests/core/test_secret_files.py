"""Credentials are found wherever a file writes them out, and ordinary files are let be."""

import json
import string
from pathlib import Path
from random import Random

import pytest

from evograft.core.secrets import SCANNED_BYTES, is_secret_file

KEY, HEX = "Zq807xT4mK9vB2nL7pW", "9f86d081884c7d659a2feaa0c55ad015"
SECRET = [
    ("config.yaml", "openai_key: KEY_\n"),
    ("config.yaml", 'password: "KEY_$x"\n'),
    ("config.yaml", "password: $KEY_\n"),
    ("keys.json", '{"azure_openai_key":"KEY_"}'),
    ("mcp.json", '{"headers":{"Authorization":"Bearer KEY_"}}'),
    ("task.json", '{"env": [{"name": "API_TOKEN", "value": "KEY_"}]}'),
    ("app.ini", "db_pass = KEY_\n"),
    ("k8s.yaml", "env:\n- name: API_TOKEN\n  value: KEY_\n"),
    ("config.py", 'DB_PASSWORD = "KEY_"\n'),
    ("config.py", 'api_key: str = "KEY_"\n'),
    ("config.py", 'os.environ["OPENAI_KEY"] = "KEY_"\n'),
    ("config.py", 'key = os.getenv("API_KEY", "KEY_")\n'),
    ("db.py", 'URL="postgres://app:KEY_@db.internal/prod"\n'),
    ("cache.py", 'URL="redis://:KEY_@cache"\n'),
    ("settings.js", 'module.exports={apiKey:"KEY_"}\n'),
    ("env.txt", "API_KEY=KEY_\n"),
    ("web.config", '<add name="db" connectionString="Server=x;Password=KEY_;"/>'),
    ("app.config", '<add key="ApiKey" value="KEY_"/>'),
    ("pom.xml", "<password>KEY_</password>"),
    ("run.ps1", '$env:API_KEY="KEY_"\n'),
    ("Dockerfile", "ENV API_TOKEN KEY_\n"),
    ("notes.md", "curl -H 'X-Api-Key: KEY_' localhost\n"),
    ("try.ipynb", json.dumps({"source": ['password = "KEY_"\n']})),
]
ORDINARY = [
    ("lexer.py", "token = next_token(x)\nsecret = b64decode(blob64)\ntoken = self.tok2id_v2[i]\n"),
    ("client.py", 'api_key = os.environ["KEY"]\npassword = args.password\nkey = "user_id"\n'),
    ("client.py", 'auth = f"Bearer {token}"\nurl = f"postgres://{user}:{pw2use}@db"\n'),
    ("model.py", 'hf_wav2vec2_pretrained_model = 1\nkey = "Wav2Vec2ForSequenceClassification"\n'),
    ("frame.pyi", "def put(key: _SetItemValueNotDataFrame) -> None: ...\n"),
    ("client_secret_response.py", "class Response: ...\n"),
    ("ru.json", '{"password": "Пароль", "token": "Contraseña"}'),
    ("key.rs", "use EcPrivateKey::toPkcs8Der::asV1Key;\n"),
    ("test_login.py", 'login(password="testpass123")\n'),
    ("build.yaml", f"cache_key: sha256:{HEX}\nkey: {HEX}\nartifact_key: {HEX}\n"),
    ("build.yaml", f"cache_key: {KEY}\npublic_key: {KEY}\nssh_key: ~/.ssh/id_ed25519\n"),
    ("ci.yml", "token: ${{ secrets.GH2TOKEN }}\npassword: $DB2PASSWORD\n"),
    ("tokenizer.json", '{"eos_token": "<|reserved200k|>", "vocab": {"password": 123456789}}'),
    ("vocab.json", json.dumps([{"token": f"word2vec{n}"} for n in range(9)])),
    ("package-lock.json", f'{{"auth-token": "^5.0.2-beta25", "integrity": "sha512-{KEY}"}}'),
    ("records.json", json.dumps([{"key": f"{KEY}{n}"} for n in range(9)])),
    ("cases.jsonl", json.dumps({"question": f"Redact this. password: {KEY}"})),
    ("README.md", "API_KEY=your-key-1a2b3c\nBearer <token>\npostgres://user:password@host\n"),
]


def judged(name, text):
    Path(name).write_text(text, "utf-8")
    return is_secret_file(Path(name))


@pytest.mark.parametrize(("name", "text"), SECRET)
def test_a_credential_that_is_written_out_is_found(name, text):
    assert all(judged(name, text.replace("KEY_", key)) for key in (KEY, HEX.title()))
    assert not judged(name, text.replace("KEY_", "your_key_goes_here"))


@pytest.mark.parametrize(("name", "text"), ORDINARY)
def test_an_ordinary_file_is_let_be(name, text):
    assert not judged(name, text)


@pytest.mark.parametrize(
    ("line", "alphabet", "length"),
    [
        ("openai_key: {}", string.ascii_letters + string.digits, 19),
        ("azure_key: {}", "0123456789abcdef", 32),
        ('password: "{}"', string.ascii_letters + string.digits + "!@#$%^&*()-_", 19),
    ],
)
def test_nearly_all_random_credentials_are_found(line, alphabet, length):
    random = Random(0)
    keys = ("".join(random.choices(alphabet, k=length)) for _ in range(200))
    assert sum(judged("config.yaml", line.format(key)) for key in keys) >= 198


@pytest.mark.thorough
@pytest.mark.parametrize(
    "unit", ["a", " ", "://a:", "key" + " " * 90, "key=" + "a" * 90], ids=range(5)
)
def test_a_long_repetitive_file_is_read_to_its_end(unit):
    filler = unit * (SCANNED_BYTES // 2 // len(unit))
    assert not judged("a.yaml", filler)
    assert judged("a.yaml", f"{filler}\npassword: {KEY}")
