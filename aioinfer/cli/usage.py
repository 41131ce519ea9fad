"""`--help` and docs/flags.md, both from `Config`. As a program, it prints the latter."""

import itertools
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from msgspec import inspect

from aioinfer.cli import vllm_flags
from aioinfer.cli.flags import DEFAULT_TIME_LIMIT
from aioinfer.cli.options import Option, all_options

REGENERATE = "python -m aioinfer.cli.usage > docs/flags.md"

_USAGE = "aioinfer [serve | doctor | batch | tune] [MODEL...] [flags]"
_GENERAL = (
    ("MODEL...", "One is the same as --model. Several are served side by side, on one port."),
    ("bench URL", "Find how many users a server carries. See `aioinfer bench --help`."),
    ("--config FILE", "A YAML file of flags, as in `port: 8000`. The command line wins."),
    ("--json", "With `doctor`: print the findings as JSON."),
    ("--input-file, -i FILE", "With `batch`: requests in OpenAI's batch format."),
    ("--output-file, -o FILE", "With `batch`: their results. Running it again resumes."),
    (
        "--time-limit SECONDS",
        "With `tune`: the seconds after which it stops, keeping what it has found. "
        f"Default: `{DEFAULT_TIME_LIMIT:g}`.",
    ),
    ("--version", "Print the version."),
    ("--help, -h", "Print the flags."),
)
_PLACEHOLDERS = {
    "certfile": "FILE",
    "certs": "FILE",
    "config": "auto|vllm|DIR",
    "interval": "SECONDS",
    "keyfile": "FILE",
    "modules": "ADAPTER",
    "root": "DIR",
    "state": "FILE",
    "template": "FILE|TEXT",
    "timeout": "SECONDS",
    "uds": "PATH",
    "utilization": "FRACTION",
}
"""The placeholder for a flag's value is its name's last word, unless that word is listed here."""

_INTRODUCTION = f"""\
<!-- Generated from aioinfer/config/: {REGENERATE} -->
# Flags

    {_USAGE}

[Coming from vLLM](from-vllm.md) lists the differences from `vllm serve`.

## Spelling

| Kind | Accepted |
|---|---|
| Names | `--max-model-len 8192`, `--max_model_len=8192`, or any start that only one name has |
| Switches | `--enforce-eager`, `--no-enforce-eager`, `--enforce-eager=false` |
| Opposites | `--disable-x` for every `--enable-x`, and the reverse |
| Whole numbers | `32k` is 32,000 and `32K` is 32,768; likewise `m`, `g` and `t` |
| Lists | `--allowed-origins a b`, `--allowed-origins '["a", "b"]'`. Keys are never read as JSON |
| JSON | `--hf-overrides '{{"a": {{"b": 1}}}}'`, `--hf-overrides.a.b 1`; `.a+ x,y` adds to a list |
| Pasted text | typographic dashes in names, typographic quotes around values, non-breaking spaces |

If a flag is given twice, the later one wins. JSON objects are merged by their top-level keys.

## The config file

```yaml
model: Qwen/Qwen2.5-7B-Instruct
served-model-name: [qwen, 2.50]   # stays the text "2.50"
tensor_parallel_size: 2
enable-prefix-caching: false
hf-overrides:
  rope_scaling: {{rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}}
lora-modules:
  - sql=/srv/adapters/sql
  - {{name: legal, path: acme/legal-lora}}
```

The command line wins over the file, and the file over `AIOINFER_API_KEY` and `VLLM_API_KEY`. The
file is UTF-8 or UTF-16, and its paths are relative to the working folder. A name set twice is an
error. A blank value keeps the default, but is an error under Access and for `lora-root`. Inside a
JSON flag's mapping, `"4096"` and `"false"` are a number and a boolean even in quotes; to keep them
as text, write the whole value as a JSON string.
"""


def help_text() -> str:
    width = min(shutil.get_terminal_size().columns, 100)
    lines = [
        f"usage: {_USAGE}",
        "",
        "Serves a model through OpenAI's API. `doctor` checks that this machine can, `batch`",
        "answers a file of requests with no server, and `tune` times kernels on this GPU.",
    ]
    for title, rows in _groups():
        lines += ["", f"{title}:"]
        for flag, text in rows:
            lines.append(f"  {flag}")
            lines += textwrap.wrap(
                text, width, initial_indent=" " * 6, subsequent_indent=" " * 6,
                break_on_hyphens=False, break_long_words=False,
            )  # fmt: skip
    return "\n".join([*lines, "", "32k is 32,000 and 32K is 32,768. vLLM's flags are understood."])


def markdown() -> str:
    lines = [_INTRODUCTION]
    for title, rows in _groups():
        lines += _table(f"## {title}", ("Flag", "Meaning"), [(f"`{a}`", b) for a, b in rows])
    aliases = [
        (
            f"`--{name}`",
            f"`--{'no-' if alias.inverted else ''}{'.'.join((alias.name, *alias.keys))}`",
        )
        for name, alias in (vllm_flags.ALIASES | vllm_flags.KEY_ALIASES).items()
    ]
    aliases += [
        (f"`--task {task}`", f"`--{flag} {value}`")
        for task, (flag, value) in vllm_flags.TASKS.items()
    ]
    lines += _table("## vLLM's other names", ("Flag", "The same as"), aliases)
    for verdict, heading, columns in (
        ("adopted", "set ours", ("Here", "Flags")),
        ("ignored", "have no effect", ("About", "Flags")),
        ("missing", "ask for a missing feature, and get a warning", ("Here", "Flags")),
        ("refused", "are refused", ("Why", "Flags, and the values that are accepted")),
    ):
        flags = [flag for flag in vllm_flags.foreign_flags() if flag.verdict == verdict]
        rows = [
            (reason, _listed(run)) for reason, run in itertools.groupby(flags, lambda f: f.reason)
        ]
        if verdict == "ignored":
            keys = ", ".join(f"`--{key}`" for key in vllm_flags.IGNORED_KEYS)
            rows.append(("keys that choose kernels", keys))
        lines += _table(f"## vLLM's flags that {heading}", columns, rows)
    return "\n".join(lines)


def _groups() -> Iterator[tuple[str, list[tuple[str, str]]]]:
    yield "General", list(_GENERAL)
    for group, options in itertools.groupby(all_options(), lambda option: option.group):
        yield group.capitalize(), [(_synopsis(each), _meaning(each)) for each in options]


def _synopsis(option: Option) -> str:
    if option.arity == "switch":
        return f"--{'[no-]' if option.default else ''}{option.name}"
    names = ", ".join(filter(None, (f"--{option.name}", option.short)))
    return f"{names} {_placeholder(option)}{'...' if option.arity == 'many' else ''}"


def _placeholder(option: Option) -> str:
    word = option.name.rpartition("-")[2]
    match option.kind:
        case inspect.LiteralType(values=choices):
            return "|".join(map(str, choices))
        case inspect.DictType() | inspect.StructType():
            return "JSON"
        case inspect.IntType():
            return word.upper() if word in ("bytes", "port", "tokens") else "N"
    return _PLACEHOLDERS.get(word, word.upper())


def _meaning(option: Option) -> str:
    default = option.default
    if default is None or default is False or default == ():
        return option.description
    if isinstance(default, tuple):
        default = " ".join(default)
    return f"{option.description} Default: `{'on' if default is True else default}`."


def _listed(flags: Iterable[vllm_flags.ForeignFlag]) -> str:
    return ", ".join(
        f"`--{flag.name}`" + (f" ({', '.join(flag.harmless)})" if flag.harmless else "")
        for flag in flags
    )


def _table(heading: str, columns: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    def line(cells: tuple[str, ...]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return [heading, "", line(columns), "|---" * len(columns) + "|", *map(line, rows), ""]


if __name__ == "__main__":
    print(markdown(), end="")
