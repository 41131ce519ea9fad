"""Measured tiles: how the sweep picks them, and how they reach the kernels."""

import math
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from aioinfer.errors import ConfigError
from aioinfer.kernels.triton import attention, tiling
from aioinfer.kernels.triton.tiling import Tile, Tiling, Winner, read_winners, reasoned_tiling
from bench.gpu import sweep
from bench.gpu.attention import TOY_STEPS
from bench.gpu.parts import Options
from bench.gpu.trials import Shape, Trials
from bench.report import write_json
from tests.kernels.dry_run import GPUS, recording, start
from tests.kernels.shapes import LLAMA

pytestmark = pytest.mark.offline

MEASURED = Tiling(Tile(16, 32, 2, 3), Tile(64, 128, 4, 3), dims=128, shares=2, long_shares=5)
WINNER = Winner(4, 128, MEASURED, "a card", "3.7.1", {"decode": 1.0}, {"decode": 2.0})


@pytest.fixture
def file(tmp_path, monkeypatch):
    file = tmp_path / "tiles.json"
    write_json(file, {90: [WINNER]})
    monkeypatch.setattr(tiling, "TILES_FILE", file)
    tiling.tiling_for.cache_clear()
    yield file
    tiling.tiling_for.cache_clear()


def test_the_package_ships_a_file_with_no_toy_figures():
    assert 0 not in read_winners(tiling.TILES_FILE)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    data = project["tool"]["setuptools"]["package-data"]
    assert tiling.TILES_FILE.name in data[tiling.__package__]


def test_only_the_measured_architecture_and_shape_get_a_winner(file):
    for dtype in torch.bfloat16, torch.float16:
        assert tiling.tiling_for(GPUS[90], 4, 128, dtype) == MEASURED
    for other in (
        (GPUS[100], 4, 128, torch.bfloat16),
        (GPUS[90], 8, 128, torch.bfloat16),
        (GPUS[90], 4, 80, torch.bfloat16),
        (GPUS[90], 4, 128, torch.float32),
    ):
        assert tiling.tiling_for(*other) == reasoned_tiling(*other) != MEASURED


def test_a_server_launches_the_winner(file):
    with recording(90) as recorder:
        start(LLAMA, max_num_batched_tokens=9)
    tiles = {
        Tile(*(launch.options[key] for key in ("ROWS", "KEYS", "num_warps", "num_stages")))
        for launch in recorder.launches
        if launch.name == "_paged_attention"
    }
    assert tiles == {MEASURED.short, MEASURED.long}
    shares = {launch.args[-2:] for launch in recorder.launches if launch.name == "_map_tiles"}
    assert shares == {(2 * 132 // 8, 5 * 132 // 8)}


@pytest.mark.parametrize("text", ["", '{"90": [{"group": 4}]}', '{"sm_90": []}', None])
def test_a_damaged_file_is_named(file, text):
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises(ConfigError, match=r"tiles\.json cannot be read"):
        tiling.tiling_for(GPUS[90], 4, 128, torch.bfloat16)


class Scripted:
    """Stands in for `Trials`. A number of shares has a time, an error, and may spill or raise."""

    dtype = torch.bfloat16

    def __init__(self, times, wrong=(), spilling=(), broken=()):
        self.times, self.wrong, self.spilling, self.broken = times, wrong, spilling, broken

    def error(self, tiling):
        self.last = tiling.shares
        if self.last in self.broken:
            raise RuntimeError("out of resource: shared memory")
        return math.inf if self.last in self.wrong else 0.0

    def spills(self):
        return self.last in self.spilling

    def microseconds(self, tiling, steps):
        return {"step": self.times[tiling.shares]}

    def tune(self, deadline=math.inf):
        rows, stage = [], sweep.Stage("shares", list(self.times), {})
        tuning = sweep.tune("shape", self, MEASURED, stage, deadline)
        try:
            while True:
                rows.append(next(tuning))
        except StopIteration as end:
            return end.value.shares, rows


def test_the_fastest_sound_candidate_wins():
    trials = Scripted({2: 10, 3: 1, 4: 1, 5: 1, 6: 8, 7: 9}, wrong=[3], spilling=[4], broken=[5])
    shares, (_, wrong, spilling, broken, best, _) = trials.tune()
    assert shares == 6 and best.figures["speedup"] == pytest.approx(1.25)
    assert "differs from torch" in wrong.problem
    assert "spills" in spilling.note and "shared memory" in broken.note
    assert not (wrong.figures or spilling.figures or broken.figures)


def test_noise_does_not_win():
    assert Scripted({2: 100, 3: 99}).tune()[0] == 2


def test_nothing_wins_against_a_faulty_start():
    with pytest.raises(ArithmeticError, match="differs from torch"):
        Scripted({2: 2, 3: 1}, wrong=[2]).tune()
    with pytest.raises(RuntimeError, match="shared memory"):
        Scripted({2: 2, 3: 1}, broken=[2]).tune()


def test_trials_see_a_wrong_window(monkeypatch):
    trials = Trials(Options(toy=True), Shape(2, 1, 16), {"decode": TOY_STEPS["decode"]})
    sizes, real = replace(MEASURED, dims=16), attention.map_tiles
    assert trials.error(sizes) < 4e-3
    monkeypatch.setattr(
        attention, "map_tiles", lambda batch, cut: real(batch, replace(cut, behind=cut.behind - 1))
    )
    assert trials.error(sizes) > 3e-2


def test_a_sweep_replaces_only_what_it_measured(file, monkeypatch):
    stale = replace(WINNER, group=2, head_dim=16)
    write_json(file, {0: [stale, WINNER], 90: [stale]})
    before = file.read_bytes()
    [row] = sweep.run(Options(toy=True, seconds=0, tiles_file=str(file)))
    assert "No time was left" in row.problem and file.read_bytes() == before

    monkeypatch.setattr(sweep, "Trials", lambda *args: Scripted({6: 2, 2: 1}))
    list(sweep.run(Options(toy=True, seconds=600, tiles_file=str(file))))
    winners = read_winners(file)
    fresh, kept = winners[0]
    assert (winners[90], kept) == ([stale], WINNER)
    assert (fresh.head_dim, fresh.tiling.shares) == (16, 2)
    assert (fresh.microseconds, fresh.reasoned_microseconds) == ({"step": 1}, {"step": 2})
