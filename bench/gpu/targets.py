"""The targets on one H100, for Llama-3.1-8B in bfloat16 unless named, beside a run's figures."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct

from bench.gpu.isolation import Outcome
from bench.report import Row


class _Target(NamedTuple):
    part: str
    rows: str
    """A pattern of their names."""
    figure: str
    unit: str
    value: float
    at_most: bool = False


FLASH_ATTENTION_3_US = {
    "decode 1 x 1k": 13.6,
    "decode 1 x 32k": 67.7,
    "decode 256 x 256": 130,
    "decode 512 x 256": 223,
    "prefill 2k": 89,
    "prefill 8k": 912,
    "prefill 16k": 3310,
}
"""One layer of 32 and 8 heads of 128 on an H100, as NVIDIA measured it for aiconfigurator."""

RIVALS_US = {
    "latent attention": 600,  # an estimate for the unabsorbed form; absorbed, 1,928 was measured
    "sparse indexer": 3900,  # the slower of two servers; the other takes 3,400
    "heads of 256": 792,
    "FP8 experts": 1337,
    "NVFP4": 245,
}
"""Other servers' kernels, for 8,192 new tokens, from the same source. NVFP4's is on a B200."""

_BANDWIDTH_PERCENT = {
    "Qwen3.5-27B": 80,
    "Qwen3.6-35B-A3B": 60,
    "Qwen3.8-Flash-Next": 60,
    "GLM-5.3-Flash": 60,
    "gpt-oss-20b": 60,
    "DeepSeek-V4-Flash": 60,
}

_TARGETS = (
    _Target("serve", "one stream", "per_token_p50_ms", "ms a token", 5.9, at_most=True),
    _Target("serve", "200 in, 200 out, 512 streams", "tokens_per_s", "output tokens/s", 17_000),
    _Target("serve", "second start", "ready_s", "s until ready", 15, at_most=True),
    *(
        _Target("attention", step, "triton_us", f"us, {times}x FA3's", round(times * us, 1), True)
        for step, us in FLASH_ATTENTION_3_US.items()
        for times in [1.1 if step.startswith("decode") else 1.3]
    ),
    # 6 ms for 32 layers, the upper end of what vLLM is estimated to take.
    _Target("attention", "turn 32 on 32k", "triton_us", "us", 187, at_most=True),
    _Target("attention", "turn 128 on 32k", "triton_us", "us", 187, at_most=True),
    *(
        _Target("rivals", name, "triton_us", f"us, 1.3x the rival's{card}", round(1.3 * us), True)
        for name, us in RIVALS_US.items()
        for card in [" on a B200" if name == "NVFP4" else ""]
    ),
    _Target("drafters", "DFlash", "speedup_at_4.8", "one stream, speed at 4.8 tokens a step", 3.3),
    _Target("formats", "FP8", "speedup", "one stream, speed over bfloat16's", 1.5),
    _Target("formats", "4-bit", "speedup", "one stream, speed over bfloat16's", 2),
    _Target("formats", "experts", "per_token_p50_ms", "Qwen3-30B-A3B, ms a token", 5.5, True),
    *(
        _Target("families", name, "ceiling_percent", "% of the bandwidth's limit", share)
        for name, share in _BANDWIDTH_PERCENT.items()
    ),
    _Target("waking", "wake", "share_of_cold_start", "share of a cold start", 0.2, at_most=True),
    _Target("invariance", "speed*", "cost_percent", "% more time", 25, at_most=True),
    _Target("matrices", "resident*", "excess_percent", "% over the checkpoint", 5, at_most=True),
)


class Standing(Struct, frozen=True):
    name: str
    target: float
    at_most: bool
    measured: float | None = None
    met: bool | None = None


def standings(outcomes: Sequence[Outcome]) -> list[Standing]:
    """For the parts that ran. The figures of a row that failed do not count."""
    parts = {outcome.name: outcome.rows for outcome in outcomes}
    found = []
    for target in (target for target in _TARGETS if target.part in parts):
        rows = [row for row in parts[target.part] if fnmatchcase(row.name, target.rows)]
        found += [_standing(target, row) for row in rows or [Row(target.rows.rstrip("*"))]]
    return found


def _standing(target: _Target, row: Row) -> Standing:
    name, measured = f"{row.name}: {target.unit}", row.figures.get(target.figure)
    if measured is None or row.problem:
        return Standing(name, target.value, target.at_most)
    met = measured <= target.value if target.at_most else measured >= target.value
    return Standing(name, target.value, target.at_most, measured, met)


def table(standings: Sequence[Standing]) -> str:
    width = max(len(each.name) for each in standings)
    lines = []
    for each in standings:
        measured = "" if each.measured is None else f"{round(each.measured, 3):,g}"
        target = f"{'at most' if each.at_most else 'at least'} {each.target:,g}"
        verdict = {True: "met", False: "missed", None: "not measured"}[each.met]
        lines.append(f"{each.name:{width}}  {measured:>9}  {target:15}  {verdict}")
    return "\n".join(lines)
