"""Finds the matrices that a quantization_config's lists of modules mean.

A list spells modules as the checkpoint does, with a prefix such as `model.language_model.`, which
the layers' names lack.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from aioinfer.checkpoint.patterns import look_up
from aioinfer.checkpoint.tensors import BACKBONE_PREFIXES
from aioinfer.quantization.format import HEAD

_OUTSIDE_BACKBONE = (HEAD, "mtp.")


def listed(
    names: Collection[str], entries: Iterable[str], tensor_name: Callable[[str], str], exact: bool
) -> set[str]:
    """The names that any entry matches.

    An entry is `re:` and a pattern for the start of a name, a glob, or a module. A module stands
    for all inside it too, unless `exact` is set. One that lacks the backbone's prefix may be any
    run of a name's dotted components, such as `mlp.down_proj`.
    """
    patterns: dict[str, dict[str, bool]] = defaultdict(dict)
    from_root = set()
    anywhere = set()
    for entry in entries:
        if entry.startswith("re:"):
            patterns[_prefix_in(entry)][f"^(?:{entry[3:]}).*"] = True
        elif "*" in entry:
            glob = ".*".join(map(re.escape, tensor_name(entry).split("*")))
            prefix = _prefix_in(entry) if entry.startswith("*") else ""
            patterns[prefix][rf"^{glob}(\..*)?"] = True
        elif exact or entry.startswith(BACKBONE_PREFIXES):
            from_root.add(tensor_name(entry).strip("."))
        else:
            anywhere.add(tensor_name(entry).strip("."))

    found = from_root.intersection(names)
    if not exact and (from_root or anywhere):
        found |= {name for name in names if _is_within(name, from_root, anywhere)}
    for prefix, own in patterns.items():
        spelled = {x if x.startswith(_OUTSIDE_BACKBONE) else prefix + x: x for x in names}
        found |= {spelled[x] for x, matches in look_up(own, spelled, False).items() if matches}
    return found


def _prefix_in(pattern: str) -> str:
    """The backbone's prefix that a pattern mentions, or else the usual one."""
    plain = pattern.replace("\\", "").replace("[.]", ".")
    return next((each for each in BACKBONE_PREFIXES if each.rstrip(".") in plain), "model.")


def _is_within(name: str, from_root: set[str], anywhere: set[str]) -> bool:
    components = name.split(".")
    return any(
        (run := ".".join(components[start:end])) in anywhere or (start == 0 and run in from_root)
        for end in range(len(components) + 1)
        for start in range(end)
    )
