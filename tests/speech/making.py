"""Tiny speech models with their publishers' layouts, sounds for them, and a rank to run them on."""

import json
from array import array
from contextlib import nullcontext
from itertools import cycle

import numpy as np
import requests
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    PreTrainedTokenizerFast,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)
from transformers.generation import (
    GenerationConfig,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
    WhisperTimeStampLogitsProcessor,
)

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.distributed.collectives import Collectives
from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.request import Request
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.machine.device import Device
from aioinfer.runner.startup import Startup
from aioinfer.specs.messages import SamplingParams
from aioinfer.specs.parallel import ParallelState
from aioinfer.speech.recognizer import SpeechOptions
from aioinfer.speech.whisper import WhisperRecognizer
from aioinfer.text.loading import load_tokenizer
from tests.tiny import byte_tokenizer

RATE = 16000
CLIP_SECONDS = 2
_CONTROL = "endoftext startoftranscript en de fr translate transcribe startoflm startofprev"
CONTROL = [f"<|{name}|>" for name in [*_CONTROL.split(), "nospeech", "notimestamps"]]
EOS, START, ENGLISH, GERMAN, FRENCH, TRANSLATE, TRANSCRIBE = range(256, 263)
PREVIOUS, NO_SPEECH, NO_TIMESTAMPS, FIRST_TIMESTAMP = range(264, 268)
SUPPRESSED = [*range(9), *range(128, 256), *range(START, NO_TIMESTAMPS)]
SUPPRESSED = [token for token in SUPPRESSED if not ENGLISH <= token <= FRENCH]


def babble(seconds, seed=0):
    """Notes of a tenth of a second, which rise and fall in loudness as syllables do."""
    random = np.random.default_rng(seed)
    notes = round(10 * seconds) + 1
    hertz, loudness = random.uniform(150, 3500, notes), random.uniform(0.05, 0.5, notes)
    wave = np.sin(2 * np.pi * np.cumsum(hertz.repeat(RATE // 10)) / RATE)
    samples = wave * loudness.repeat(RATE // 10) + random.normal(0, 0.003, len(wave))
    return samples[: round(seconds * RATE)].astype(np.float32)


def post_form(server, file, route="transcriptions", headers=None, **fields):
    """Upload with the `requests` library, as Open WebUI does. Return the status and the text."""
    files = {"file": ("recording.wav", file)}
    with requests.Session() as session:
        session.trust_env = False
        session.headers.update(headers or {})
        reply = session.post(f"{server.url}/v1/audio/{route}", fields, files=files, timeout=600)
    return reply.status_code, reply.text


def tokenizer_with(special, plain=(), **settings):
    """The 256 bytes, and then these tokens."""
    backend = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    backend |= {"added_tokens": [], "post_processor": None}
    bare = type(byte_tokenizer().backend_tokenizer).from_str(json.dumps(backend))
    bare.add_special_tokens(list(special))
    bare.add_tokens(list(plain))
    return PreTrainedTokenizerFast(tokenizer_object=bare, **settings)


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if name.endswith(("norm.weight", "ln_post.weight")):
                weight.copy_(1 + 0.3 * noise)
            else:
                weight.copy_(noise * (0.5 if "embed_" in name else 1.5 * weight[0].numel() ** -0.5))
                weight *= 0.1 if name.endswith("bias") else 1
    return model.eval()


def make_whisper(folder, is_multilingual=True, **overrides):
    """A Whisper for clips of two seconds, whose 100 encoder tokens fill no whole last block."""
    times = [f"<|{step / 50:.2f}|>" for step in range(50 * CLIP_SECONDS + 1)]
    tokenizer = tokenizer_with(CONTROL, times, eos_token=CONTROL[0])
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], EOS)
    settings = {
        "vocab_size": len(tokenizer),
        "d_model": 48,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 64,
        "decoder_layers": 2,
        "decoder_attention_heads": 3,
        "decoder_ffn_dim": 80,
        "max_source_positions": 50 * CLIP_SECONDS,
        "max_target_positions": 96,
        "decoder_start_token_id": START,
    }
    config = AutoConfig.for_model("whisper", **settings | ends | overrides)
    model = randomize(WhisperForConditionalGeneration(config))
    model.generation_config = GenerationConfig(
        is_multilingual=is_multilingual,
        suppress_tokens=SUPPRESSED,
        begin_suppress_tokens=[ord(" "), EOS],
        no_timestamps_token_id=NO_TIMESTAMPS,
        max_initial_timestamp_index=50,
        **ends,
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    model.folder = folder
    return model


@torch.no_grad()
def whisper_logits(model, samples, tokens):
    """transformers' logits after each of the decoder's tokens."""
    seconds = model.config.max_source_positions // 50
    extractor = WhisperFeatureExtractor(model.config.num_mel_bins, chunk_length=seconds)
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    return model(features, decoder_input_ids=torch.tensor([tokens])).logits[0]


def shortfall(model, samples, tokens, text_start):
    """The most that a token from `text_start` on is below the best that transformers allows."""
    settings = model.generation_config
    rules = [
        SuppressTokensLogitsProcessor(settings.suppress_tokens),
        SuppressTokensAtBeginLogitsProcessor(settings.begin_suppress_tokens, text_start),
    ]
    if tokens[text_start - 1] != settings.no_timestamps_token_id:
        rules.append(WhisperTimeStampLogitsProcessor(settings, text_start))
    logits = whisper_logits(model, samples, tokens[:-1])
    worst = 0
    for position in range(text_start, len(tokens)):
        scores = logits[position - 1 : position]
        for rule in rules:
            scores = rule(torch.tensor([tokens[:position]]), scores)
        worst = max(worst, float(scores.max() - scores[0, tokens[position]]))
    return worst


def options(max_tokens=None, temperature=0, **settings):
    sampling = SamplingParams(temperature=temperature)
    request = Request(prompts=[], sampling=sampling, max_tokens=max_tokens)
    return SpeechOptions(request=request, **settings)


class ClipRig:
    """One rank of Whisper under the real scheduler, with overlapped steps."""

    def __init__(self, folder, device=None, **flags):
        config, progress = Config(model=str(folder), **{"dtype": "float32", **flags}), Progress()
        checkpoint = find_checkpoint(config, progress)
        index = find_weights(config, checkpoint, progress)
        self._device = device = device or Device()
        alone = Collectives(ParallelState(), device, progress)
        with getattr(device, "active", nullcontext)():
            self.runner = Startup(config, checkpoint.spec, ParallelState(), device, alone).run(
                index
            )
        self.limits = self.runner.limits
        tokenizer = load_tokenizer(config, checkpoint.tokenizer_folder, checkpoint.spec.vocab_size)
        self.recognizer = WhisperRecognizer(checkpoint, tokenizer, self.limits.max_length)
        self._eos = checkpoint.eos_token_ids
        self._arena = []
        self.stats = Stats()
        self.scheduler = Scheduler(
            self.limits, KVCacheManager(self.limits), self._store, self.stats
        )
        self.steps = []

    def _store(self, values):
        self._arena.append(np.array(values, np.int32))
        return len(self._arena) - 1

    def transcribe(self, clips, *each_options):
        """Return a finished sequence for each clip. The options are used in turn."""
        sequences = []
        for number, (clip, asked) in enumerate(zip(clips, cycle(each_options or [options()]))):
            request = self.recognizer.request(clip, asked, "")
            [prompt] = request.prompts
            length = min(len(prompt) + (request.max_tokens or 999), self.limits.max_length)
            sequences.append(
                Sequence(
                    tokens=array("i", prompt),
                    max_length=length,
                    order=(0, number),
                    sampling=request.sampling,
                    media=request.media,
                    stop_tokens=self._eos,
                )
            )
            self.scheduler.add(sequences[-1])
        pending = None
        with getattr(self._device, "active", nullcontext)():
            while (step := self.scheduler.schedule()) or pending:
                if step:
                    self.steps.append(step)
                    self.runner.forward(step, lambda id, _: self._arena[id])
                if pending:
                    assert not self.scheduler.confirm(pending.wait())
                pending = step and self.runner.sample(step)
        return sequences


QWEN_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_SPECIAL += ["<|audio_start|>", "<|audio_end|>", "<|audio_pad|>"]
QWEN_TEMPLATE = (
    "<|im_start|>system\n{% for m in messages if m.role == 'system' %}"
    "{{ m.content if m.content is string else m.content[0].text }}{% endfor %}<|im_end|>\n"
    "<|im_start|>user\n{% for m in messages if m.content is not string %}"
    "{% for part in m.content if part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% endfor %}{% endfor %}<|im_end|>\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    "{% for m in messages if m.role == 'assistant' %}<|im_start|>assistant\n"
    "{{ m.content[0].text }}{% endfor %}"
)


def make_qwen3_asr(folder):
    """Return a tiny model and its processor, which are saved in transformers' layout."""
    from transformers import (
        Qwen3ASRFeatureExtractor,
        Qwen3ASRForConditionalGeneration,
        Qwen3ASRProcessor,
    )

    names = ["audio_bos_token", "audio_eos_token", "audio_token"]
    roles = dict(zip(names, QWEN_SPECIAL[3:], strict=True))
    tokenizer = tokenizer_with(
        QWEN_SPECIAL,
        ["<asr_text>"],
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=roles,
    )
    audio = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2}
    audio |= {"encoder_ffn_dim": 48, "downsample_hidden_size": 8, "output_dim": 64}
    text = {"model_type": "qwen3", "vocab_size": len(tokenizer), "hidden_size": 64, "head_dim": 16}
    text |= {"intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config = AutoConfig.for_model(
        "qwen3_asr",
        audio_config=audio | {"n_window_infer": 200},
        text_config=text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        audio_token_id=tokenizer.audio_token_id,
        eos_token_id=[256, 258],
        pad_token_id=256,
    )
    model = randomize(Qwen3ASRForConditionalGeneration(config))
    with torch.no_grad():  # or a tied head would only repeat its input
        model.get_input_embeddings().weight *= 0.3
    processor = Qwen3ASRProcessor(Qwen3ASRFeatureExtractor(), tokenizer, QWEN_TEMPLATE)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    model.folder = folder
    return model, processor


def to_qwens_own_layout(folder):
    """Rewrite a checkpoint as Qwen published it: under `thinker`, with M-RoPE and a stored head."""
    renames = {
        "model.language_model.": "thinker.model.",
        "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
        "model.audio_tower.": "thinker.audio_tower.",
    }
    tensors = {
        new + key.removeprefix(old): tensor.clone()
        for key, tensor in load_file(folder / "model.safetensors").items()
        for old, new in renames.items()
        if key.startswith(old)
    }
    tensors["thinker.lm_head.weight"] = tensors["thinker.model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    text, audio = config["text_config"], config["audio_config"]
    text["rope_theta"] = text.pop("rope_parameters")["rope_theta"]
    text["rope_scaling"] = {"rope_type": "default", "type": "default", "mrope_section": [4, 2, 2]}
    text["rope_scaling"] |= {"interleaved": True, "mrope_interleaved": True}
    del audio["max_position_embeddings"]
    audio |= {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500}
    thinker = {"model_type": "qwen3_asr", "audio_config": audio, "text_config": text}
    thinker |= {"audio_token_id": config["audio_token_id"], "dtype": "float32"}
    outer = {key: config[key] for key in ("architectures", "model_type")}
    (folder / "config.json").write_text(json.dumps(outer | {"thinker_config": thinker}))
    (folder / "processor_config.json").unlink()
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128}
    (folder / "preprocessor_config.json").write_text(json.dumps(extractor))
