"""Makes a checkpoint's image processor. torch is imported only for a checkpoint that has one."""

from aioinfer.loader import Checkpoint
from aioinfer.multimodal.processing import Recipe
from aioinfer.text.tokenizer import Tokenizer


def recipe_for_checkpoint(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Recipe | None:
    """Return the checkpoint's image processor, or None if it has no vision encoder."""
    if (spec := checkpoint.spec).vision is None:
        return None
    from aioinfer.layers.vision_encoder import config_of
    from aioinfer.models.registry import FAMILIES

    vision_class = FAMILIES[spec.model_type].vision
    assert vision_class is not None
    vision = vision_class(
        config_of(spec.vision.settings), lambda id: tokenizer.backend.id_to_token(id) or f"<{id}>"
    )
    return Recipe(vision, spec.vision, checkpoint.image_processor)
