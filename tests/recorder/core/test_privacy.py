import pytest
from tracerec.recorder.core.privacy import allowed_environment, redact


@pytest.mark.parametrize(
    "arguments",
    [
        ["--hub-token", "swordfish"],
        ["--api_key=swordfish"],
        ["wandb.password=swordfish"],
        ["sh", "-c", "HF_TOKEN=swordfish python train.py"],
        ["sh", "-c", "python train.py --secret 'a swordfish' --lr 3"],
        ["--data", "https://me:swordfish@example.org/set"],
        ["hf_swordfish0123456789abc"],
        ["--config", '{"auth": "swordfish"}'],
        ["--db-pass", "swordfish"],
        ["--db_pw=swordfish"],
        ["env", "DB_PASS=swordfish", "python"],
        ["curl", "-H", "Authorization: Basic swordfish"],
        ["sh", "-c", "curl -H 'Cookie: a=1; session=swordfish' host"],
        ["https://example.org/set?sv=1&sig=swordfish"],
        ["https://example.org/set?X-Amz-Signature=swordfish"],
        ["postgres://me:a@swordfish@example.org/set"],
        ["postgres://me:a/swordfish@example.org/set"],
        ["postgres://me:swordfish/a@example.org/set"],
    ],
)
def test_secrets_are_redacted(arguments):
    assert "swordfish" not in " ".join(redact(arguments))


def test_ordinary_arguments_are_kept():
    arguments = ("train.py", "--tokenizer", "gpt2", "--max-tokens", "512", "--lr=3e-4")
    arguments += ("--bypass", "1", "--passes", "2", "--sigma=0.1", "http://host:8000/models/a@v2")
    assert redact(arguments) == arguments


def test_only_listed_variables_are_kept(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "swordfish")
    kept = dict(allowed_environment())
    assert kept["RANK"] == "3"
    assert "swordfish" not in kept.values()
