"""Keeps secrets in arguments and the environment out of the trace."""

import os
import re
from collections.abc import Iterable

REDACTED = "[redacted]"

# What identifies a run and a rank, and the settings that change how torch computes.
ALLOWED_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "NODE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_PROCID",
    "PBS_JOBID",
    "LSB_JOBID",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "OMP_NUM_THREADS",
)

# `token` must end its word, so that --tokenizer and --max-tokens keep their values. The short words
# must begin theirs too, so that --bypass does.
_SECRET_NAME = (
    r"[\w.-]{0,64}"
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|auth|authorization|key|signature"
    r"|cookie|(?<![a-z])(?:pass|pw|sig|dbpass))"
    r"(?![a-z])[\w.-]{0,64}"
)
_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
_SECRET_FLAG = re.compile(rf"--?{_SECRET_NAME}", re.IGNORECASE)
_SECRET_ASSIGNMENT = re.compile(rf"((?:--?|\+*){_SECRET_NAME}=).*", re.IGNORECASE | re.DOTALL)
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(\bbearer\s+)\S+",
        # A header's value has a scheme before its secret, or several secrets.
        r"""((?:authorization|cookie)["']?\s*:\s*["']?)[^"'\n]+""",
        rf"""({_SECRET_NAME}["']?\s*[=:]\s*){_VALUE}""",
        rf"((?<!\S)--?{_SECRET_NAME}\s+)(?!-){_VALUE}",
        # A URL's user and password end at the last @, since people do not escape a password. After
        # a port and a slash, an @ is part of the path.
        r"(://)(?:[^/\s:]*:(?!\d{1,5}/)\S{0,512}|[^/\s]{1,512})(?=@)",
        r"()\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|eyJ)(?=[\w-]*[a-z0-9]{12})"
        r"[\w.-]+",
        r"()(?<![a-z0-9])(?=[a-z]*[0-9])[a-z0-9]{32,}",
    )
]


def allowed_environment() -> tuple[tuple[str, str], ...]:
    return tuple((name, os.environ[name]) for name in ALLOWED_VARIABLES if name in os.environ)


def redact(arguments: Iterable[str]) -> tuple[str, ...]:
    """Replace the secrets in a command line.

    An argument may itself be a whole command line, as after `sh -c`.
    """
    redacted = []
    follows_secret_flag = False
    for argument in arguments:
        hidden = follows_secret_flag and not argument.startswith("--")
        redacted.append(REDACTED if hidden else _redact_within(argument))
        follows_secret_flag = bool(_SECRET_FLAG.fullmatch(argument))
    return tuple(redacted)


def _redact_within(text: str) -> str:
    if text.startswith("-") and (assignment := _SECRET_ASSIGNMENT.fullmatch(text)):
        return assignment[1] + REDACTED
    for pattern in _SECRETS:
        text = pattern.sub(rf"\g<1>{REDACTED}", text)
    return text
