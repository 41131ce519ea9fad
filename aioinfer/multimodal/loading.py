"""Makes a checkpoint's recipes for media. torch is imported only for a checkpoint that has any."""

from aioinfer.loader import Checkpoint
from aioinfer.multimodal.recipes import Recipes
from aioinfer.text.tokenizer import Tokenizer


def recipe_for_checkpoint(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Recipes | None:
    """Return the checkpoint's recipes, or None if it has no encoder for media."""
    if (spec := checkpoint.spec).vision is None:
        return None
    from aioinfer.layers.vision_encoder import config_of
    from aioinfer.models.registry import FAMILIES

    vision_class = FAMILIES[spec.model_type].vision
    assert vision_class is not None
    vision = vision_class(
        config_of(spec.vision.settings), lambda id: tokenizer.backend.id_to_token(id) or f"<{id}>"
    )
    return Recipes(vision, spec.vision, checkpoint.processors)
