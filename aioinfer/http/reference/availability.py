"""Which of its routes a running server can serve, and with which models."""

from aioinfer.app.assembly import Model
from aioinfer.app.catalog import Catalog, ServedModel, SingleModel
from aioinfer.config.server import Config
from aioinfer.http.routes import Route

_CHAT_PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def is_available(route: Route, catalog: Catalog) -> bool:
    """While the server starts, its models' tasks are unknown, and every route counts."""
    if route.needs == "catalog" and route.method != "GET":
        config = catalog.config
        return not isinstance(catalog, SingleModel) and _is_on(config.allow_runtime_models, config)
    needs_model = route.needs == "model" or route.path.startswith(_CHAT_PATHS)
    return not (needs_model and catalog.is_ready) or bool(models_for(route, catalog))


def models_for(route: Route, catalog: Catalog) -> list[ServedModel]:
    """The models that can serve the route, starting with those that were made for its task."""
    able = [model for model in catalog.models if catalog.is_ready and _can_serve(model, route)]
    return sorted(able, key=lambda model: model.tasks.index(route.task) if route.task else 0)


def can_chat(model: ServedModel) -> bool:
    """A model that is not loaded is assumed to have a chat template."""
    loaded = _loaded(model)
    has_template = loaded is None or bool(loaded.tokenizer.pretrained.chat_template)
    return "generate" in model.tasks and has_template


def _can_serve(model: ServedModel, route: Route) -> bool:
    config = model.config
    tasks = set(model.tasks)
    match route.path:
        case path if path.startswith(_CHAT_PATHS):
            return can_chat(model)
        case "/v1/audio/translations" if loaded := _loaded(model):
            return loaded.recognizer is not None and loaded.recognizer.can_translate
        case "/pooling":
            return bool(tasks & {"embed", "classify"})
        case "/invocations":
            return bool(tasks - {"transcribe"})
        case "/v1/load_lora_adapter" | "/v1/unload_lora_adapter":
            return bool(config.adapter_slots) and _is_on(config.allow_runtime_lora, config)
        case "/reset_prefix_cache":
            return _is_on(config.allow_reset_prefix_cache or config.server_dev_mode, config)
    return bool(tasks) and route.task in (None, *tasks)


def _is_on(has_flag: bool, config: Config) -> bool:
    """An administrative route needs its flag, or a keys file that can name an administrator."""
    return has_flag or config.keys_file is not None


def _loaded(model: ServedModel) -> Model | None:
    return model.app.model if model.app else None
