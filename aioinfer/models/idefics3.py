"""SmolVLM and Idefics 3: Llama that sees an image as a grid of tiles, and then as a whole."""

from dataclasses import dataclass
from typing import Any

from aioinfer.models.llama import Llama, Switch
from aioinfer.models.vision import Cut, Process, Vision, up_to

_AROUND = "<fake_token_around_image>"
_MAX_EDGE = 4096  # transformers' own limit


class Idefics3Vision(Vision):
    MODULES = ("vision_model", "connector")
    PROCESSOR = "idefics3", "Idefics3ImageProcessorPil"

    @property
    def _side(self) -> int:
        vision_config = self.config.vision_config
        return int(vision_config.image_size // vision_config.patch_size // self.config.scale_factor)

    @property
    def settings(self) -> dict[str, Any]:
        switches = {"do_image_splitting": bool, "do_resize": bool}
        return super().settings | switches | {"size.longest_edge": up_to(_MAX_EDGE)}

    @property
    def largest(self) -> tuple[int, int]:
        return self._side**2, self.config.scale_factor**2

    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        made = process(return_row_col_info=True, do_pad=False)
        side = self._side
        [[rows]] = made["rows"]
        [[columns]] = made["cols"]
        tile = self.image_token * side**2
        tile_rows = (
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        grid = "\n".join(tile_rows) + "\n\n" if rows else ""
        cuts = [Cut({"pixel_values": x[None, None]}, side, side) for x in made["pixel_values"][0]]
        return f"{grid}{_AROUND}<global-img>{tile}{_AROUND}", cuts


@dataclass(frozen=True, kw_only=True)
class Idefics3(Llama):
    multimodal: bool = True
    vision: type[Vision] | None = Idefics3Vision
    attention_bias: Switch = "attention_bias"
    mlp_bias: Switch = "mlp_bias"
    ignored: tuple[str, ...] = ("vision_model.*", "connector.*")

    def tensor_name(self, key: str) -> str:
        return super().tensor_name(key).removeprefix("text_model.")
