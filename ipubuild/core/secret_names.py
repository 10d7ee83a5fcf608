"""Tells a secret by its name or its form."""

import re
from collections.abc import Container, Mapping
from urllib.parse import unquote

from ipubuild.core.masking import IN_URL, SHORT

# Masking a harmless value costs little, so any of these in a variable's name is enough for that.
SUSPECT = re.compile("KEY|SECRET|TOKEN|PASSW|CREDENTIAL", re.IGNORECASE)
# These keep a result from the team, so a lexer's or a tokenizer's tokens, and a cache's key, must not match.
SECRET = re.compile(
    r"secret(?!_name)|passw|passphrase|credential|_pwd\b|_pat\b|(db|user|admin|root|proxy|smtp|ftp)_pass\b"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!stop_)token_?\d*\b"
    r"|(api|access|auth)[_-]?tokens\b|(?<![a-z])auth(orization)?\b|apikey\b"
    r"|(?<!cache)(?<!sort)(?<!public)(?<!primary)(?<!partition)(?<!-)[_-]key\b",
    re.IGNORECASE,
)
TOKEN = re.compile(
    # Those of GitHub, GitLab, Hugging Face, Slack and AWS, and a JSON web token.
    r"\b(?:gh[pousr]_|github_pat_|glpat-|hf_|xox[abp]-|AKIA|eyJ)(?=[\w.-]*[A-Z\d])[\w.-]{16,}"
    # Any other that looks random. A commit's hash has no capitals, and a class's name few digits.
    r"|\b(?=\w*[a-z])(?=\w*[A-Z])(?=(?:[A-Za-z]*+\d++[A-Za-z]){3})[A-Za-z\d]{16,}\b"
)
# Such as `--password X`, `password=X`, `"token": "X"` and `Bearer X`.
_LABELLED = re.compile(
    r"""(?<![\w.-])(?P<label>[\w.-]+["']?[=:] ?|--?[\w-]+ |Bearer )"""
    r"""(?=(?:(?:Bearer|Basic|token) )?(?:"([^"$][^"]*)"|'([^']+)'|([^\s"'$<>|&;-][^\s"']*)))"""
)


def secrets_among(values: Mapping[str, str], names: Container[str] = ()) -> dict[str, str]:
    """Returns those with these names or with a secret's name, and the secrets inside the others."""
    found = {name: text.strip() for name, text in values.items() if name in names or SECRET.search(name)}
    for name, text in values.items():
        inner = TOKEN.findall(text)
        for match in IN_URL.finditer(text):
            inner += [match["secret"], unquote(match["secret"]), f":{match['secret']}@"]
        for label, *forms in _LABELLED.findall(text):
            inner += ["".join(forms).rstrip(";,")] if label == "Bearer " or SECRET.search(label) else []
        found |= {f"{name}#secret{at}": each for at, each in enumerate(inner)}
    return {name: text for name, text in found.items() if len(text) >= SHORT}
