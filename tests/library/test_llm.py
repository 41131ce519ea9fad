"""The blocking `LLM`, called as vLLM's scripts call theirs."""

import asyncio
import gc
import json
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import torch
from aioinfer.lora.request import LoRARequest
from aioinfer.sampling_params import StructuredOutputsParams
from aioinfer.utils.argparse_utils import FlexibleArgumentParser

import aioinfer
from aioinfer import LLM, EngineArgs, PoolingParams, SamplingParams, TokensPrompt
from tests import reference
from tests.models.lora.making import make_adapter
from tests.text.templates import QWEN
from tests.tiny import make_checkpoint, make_scripted

PROMPT = [*range(40)]
HI = [{"role": "user", "content": "Hi"}]
COMPACT = StructuredOutputsParams(json_object=True, disable_any_whitespace=True)


def greedy(max_tokens=4, **more):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **more)


def ids(outputs):
    return [output.outputs[0].token_ids for output in outputs]


@pytest.fixture(scope="module")
def llm(tiny):
    keywords = {"max_num_seqs": 4, "max_queued_requests": 2, "max_logprobs": -1, "max_cpu_loras": 2}
    with LLM(tiny.folder, dtype=torch.float32, enable_lora=True, max_loras=2, **keywords) as llm:
        yield llm


def test_outputs_keep_the_prompts_order_whatever_the_queue_holds(llm, tiny):
    texts = [chr(97 + n % 7) * (1 + n % 3) for n in range(300)]
    params = [greedy(1 + n % 5) for n in range(300)]
    outputs = llm.generate((text for text in texts), params, use_tqdm=False)
    expected = {text: reference.greedy(tiny, [256, *text.encode()], 5) for text in set(texts)}
    assert ids(outputs) == [expected[text][: 1 + n % 5] for n, text in enumerate(texts)]
    assert [output.prompt for output in outputs] == texts
    assert len({output.request_id for output in outputs}) == 300
    [completion] = outputs[4].outputs
    assert completion.text == llm.get_tokenizer().decode(completion.token_ids)
    assert (completion.finish_reason, completion.logprobs) == ("length", None)
    assert pickle.loads(pickle.dumps(outputs[4])) == outputs[4]


def test_each_form_of_a_prompt(llm, tiny):
    expected = reference.greedy(tiny, [256, 97], 4)
    forms = ["a", {"prompt": "a"}, [256, 97], np.array([256, 97]), torch.tensor([256, 97])]
    forms.append(TokensPrompt(prompt_token_ids=[256, 97]))
    for form in forms:
        assert ids(llm.generate(form, greedy())) == [expected]
    assert ids(llm.generate(forms, greedy())) == [expected] * 6
    assert ids(llm.generate(np.array([[256, 97]] * 2), greedy())) == [expected] * 2
    assert llm.generate([]) == []
    cut = {"truncation": True, "max_length": 2}
    assert llm.generate("abc", tokenization_kwargs=cut)[0].prompt_token_ids == [256, 97]


def test_a_cache_salt_keeps_prefixes_apart(llm):
    prompts = [{"prompt_token_ids": [9] * 80, "cache_salt": salt} for salt in "aab"]
    hits = [llm.generate(prompt, greedy(1))[0].num_cached_tokens > 0 for prompt in prompts]
    assert hits == [False, True, False]


def test_logprobs_in_vllms_shape(llm, tiny):
    [output] = llm.generate(PROMPT, greedy(logprobs=2, prompt_logprobs=-1, n=2))
    completion = output.outputs[1]
    tokens = PROMPT + completion.token_ids
    truth = reference.logprobs(tiny, tokens)
    assert output.prompt_logprobs[0] is None and len(output.prompt_logprobs) == len(PROMPT)
    for position, listed in enumerate(output.prompt_logprobs[1:] + completion.logprobs):
        assert next(iter(listed)) == tokens[position + 1]
        assert len(listed) == (truth.shape[1] if position < len(PROMPT) - 1 else 2)
        values = [each.logprob for each in listed.values()]
        assert values == pytest.approx(truth[position, [*listed]].tolist(), abs=1e-3)
    assert [each.rank for each in completion.logprobs[0].values()] == [1, 2]
    assert output.prompt_logprobs[1][97].decoded_token == "a"
    total = truth[range(39, 43), completion.token_ids].sum()
    assert completion.cumulative_logprob == pytest.approx(total.item(), abs=1e-3)


def test_listed_tokens_beside_rows_that_want_the_likeliest(llm, tiny):
    params = [greedy(1, logprob_token_ids=[200, 7]), greedy(1, logprobs=3), greedy(1, logprobs=-1)]
    listed, top, every = (x.outputs[0].logprobs[0] for x in llm.generate([PROMPT] * 3, params))
    truth = reference.logprobs(tiny, PROMPT)[-1]
    assert [*listed] == [truth.argmax(), 200, 7] and listed[7].rank is None
    assert (len(top), len(every)) == (3, len(truth))
    for found in (listed, top, every):
        values = [each.logprob for each in found.values()]
        assert values == pytest.approx(truth[[*found]].tolist(), abs=1e-3)


def test_chat_renders_as_transformers_does(llm, tiny):
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(HI, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    outputs = llm.chat(HI, greedy()) + llm.chat([HI, HI], greedy(), use_tqdm=False)
    assert [(x.prompt, x.prompt_token_ids) for x in outputs] == [(text, prompt)] * 3
    assert ids(outputs) == [reference.greedy(tiny, prompt, 4)] * 3


def test_a_call_chooses_how_its_template_gets_the_content(llm):
    template = (
        "{% for m in messages %}{% if m.content is string %}text {{ m.content }}"
        "{% else %}parts {{ m.content[0].text }}{% endif %}{% endfor %}"
    )
    for form, text in ("string", "text Hi"), ("openai", "parts Hi"):
        [output] = llm.chat(HI, greedy(), chat_template=template, chat_template_content_format=form)
        assert output.prompt == text


def test_structured_outputs_differ_by_prompt(llm):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    formats = [{"choice": ["yes", "no"]}, {"regex": "[0-9]{3}"}]
    formats.append({"json": schema | {"additionalProperties": False}})
    params = [
        SamplingParams(seed=0, max_tokens=200, structured_outputs=StructuredOutputsParams(**each))
        for each in formats
    ]
    choice, number, data = (x.outputs[0].text for x in llm.chat([HI] * 3, params))
    assert choice in ("yes", "no") and number.isdigit() and json.loads(data)["a"] in (1, 2)


def test_adapters_load_on_first_use_and_old_ones_are_unloaded(llm, tiny, tmp_path):
    adapted = [make_adapter(tiny, tmp_path / str(n), seed=n) for n in range(4)]
    expected = [reference.greedy(model, PROMPT, 4) for model in (*adapted, tiny)]
    loras = [LoRARequest("same name", n + 1, str(tmp_path / str(n))) for n in range(4)]
    outputs = llm.generate([PROMPT] * 5, greedy(), lora_request=[*loras, None])
    assert ids(outputs) == expected and outputs[2].lora_request == loras[2]

    make_adapter(tiny, tmp_path / "3", seed=0)
    assert ids(llm.generate(PROMPT, greedy(), lora_request=loras[3])) == [expected[3]]
    again = LoRARequest("same name", 4, str(tmp_path / "3"), load_inplace=True)
    assert ids(llm.generate(PROMPT, greedy(), lora_request=again)) == [expected[0]]
    assert len([*llm._model.engine.adapters]) == 2


def test_embed_takes_any_mixture_of_prompts(llm, tiny):
    prompts = [[256, *[97] * (1 + n % 9)] for n in range(300)]
    given = [x if n % 4 else "a" * (len(x) - 1) for n, x in enumerate(prompts)]
    outputs = llm.embed(given)
    assert [output.prompt_token_ids for output in outputs] == prompts
    for n in (0, 5, 299):
        last = tiny.model(torch.tensor([prompts[n]])).last_hidden_state[0, -1].detach()
        assert outputs[n].outputs.embedding == pytest.approx((last / last.norm()).numpy(), abs=1e-4)
    [short] = llm.embed("a", pooling_params=PoolingParams(dimensions=8))
    assert short.outputs.hidden_size == 8


def test_classify_and_score(tmp_path):
    from transformers import AutoModelForSequenceClassification as Classifier

    model = make_checkpoint(tmp_path, kind=Classifier, num_labels=1, pad_token_id=0)
    with LLM(tmp_path, dtype="float32", runner="pooling", enforce_eager=True) as llm:
        classified = llm.classify(["a", "bcd"])
        scored = llm.score("q", ["a", "bcd"]) + llm.score(["q", "r"], ["a", "bcd"])
        with pytest.raises(aioinfer.RequestError, match="cannot generate"):
            llm.generate("a")
    values = [x.outputs.probs[0] for x in classified] + [x.outputs.score for x in scored]
    prompts = [output.prompt_token_ids for output in classified + scored]
    assert [bytes(x for x in ids if x < 256) for ids in prompts[3:]] == [b"qbcd", b"qa", b"rbcd"]
    truth = [model(torch.tensor([ids])).logits.sigmoid().item() for ids in prompts]
    assert values == pytest.approx(truth, abs=1e-4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate(["a", [999]]), "Prompt 1: `prompt` has token id 999"),
        (lambda llm: llm.embed(["a", "b", [999], [1]]), "Prompt 2: `prompt` has token id 999"),
        (lambda llm: llm.generate("a", SamplingParams(top_p=2)), "`top_p` is invalid"),
        (lambda llm: llm.generate("a", SamplingParams(top_p=np.nan)), "`top_p` is invalid"),
        (lambda llm: llm.generate("a", {"n": 2}), "needs SamplingParams"),
        (lambda llm: llm.generate(["a"] * 3, [greedy()] * 2), "2 items for 3 prompts"),
        (lambda llm: llm.generate({"promt": "a"}), "Did you mean `prompt`"),
        (lambda llm: llm.generate("\ud800"), "surrogate"),
        (lambda llm: llm.generate([None]), "needs `prompt`"),
        (lambda llm: llm.generate("a", tokenization_kwargs={"padding": True}), "`padding`"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("a", 1, "/no")), "no adapter at"),
        (lambda llm: llm.generate("a", lora_request="a"), "must be a LoRARequest"),
        (lambda llm: llm.chat([{"role": "user"}]), "no `content`"),
        (lambda llm: llm.chat("Hi"), "list of messages"),
        (lambda llm: llm.chat(HI, chat_template_content_format="text"), "must be `auto`"),
        (lambda llm: llm.generate("a", greedy(structured_outputs=COMPACT)), "not supported"),
        (lambda llm: llm.update_weights({}, 0), "must be a string"),
    ],
)
def test_a_bad_call_is_a_typed_error(llm, call, words):
    with pytest.raises(aioinfer.RequestError, match=words):
        call(llm)


def test_a_bad_last_prompt_ends_the_call_before_the_others_have_run(llm):
    with pytest.raises(aioinfer.PromptError, match="maximum context length") as caught:
        llm.generate(["a"] * 600 + [[1] * 40_000], greedy(30_000))
    assert (caught.value.index, caught.value.code) == (600, "context_length_exceeded")
    assert len(caught.value.outputs) == 601
    assert llm._model.engine.state().running == 0


def test_ctrl_c_aborts_the_call_and_the_model_serves_on(llm, tiny):
    engine = llm._model.engine

    class Interrupting(aioinfer.base.bar.Bar):
        def update(self, _):
            if engine._backlog().running:
                os.kill(os.getpid(), signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a"] * 1000, greedy(30_000), use_tqdm=Interrupting)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert engine._backlog() == (0, 0, 0)
    assert ids(llm.generate(PROMPT, greedy())) == [reference.greedy(tiny, PROMPT, 4)]


async def test_it_blocks_inside_a_running_loop_and_on_several_threads(llm, tiny, capsys):
    outputs = llm.generate([PROMPT] * 3, greedy())
    assert "3/3" in capsys.readouterr().err
    calls = (asyncio.to_thread(llm.generate, PROMPT, greedy(), use_tqdm=False) for _ in range(3))
    for more in await asyncio.gather(*calls):
        outputs += more
    assert ids(outputs) == [reference.greedy(tiny, PROMPT, 4)] * 6
    assert capsys.readouterr().err == ""


def test_a_script_repeats_and_its_model_is_freed_with_its_name(tiny):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(tiny.folder))
    args = parser.parse_args(["--dtype", "float32", "--max_model_len", "1K", "--swap-space", "4"])
    before = [thread for thread in threading.enumerate() if thread.name == "aioinfer"]
    runs = []
    for _ in range(2):
        llm = LLM(**vars(args))
        assert llm.max_length == 1024
        params = SamplingParams(max_tokens=8, ignore_eos=True)
        runs.append(ids(llm.generate(["a"] * 3, params) + llm.generate("a", params)))
        [thread] = (x for x in threading.enumerate() if x.name == "aioinfer" and x not in before)
        gc.disable()
        del llm
        gc.enable()
        thread.join()
    assert runs[0] == runs[1] and len({*map(tuple, runs[0])}) == 4


def test_keywords_are_treated_as_flags(caplog):
    from aioinfer.library.keywords import to_config

    config = to_config(
        {"task": "embed", "max_model_len": -1, "quantization": None, "cpu_offload_gb": 4}
        | {"rope_scaling": {"factor": 2}, "swap_space": 0, "disable_custom_all_reduce": True}
    )
    assert (config.convert, config.max_model_len) == ("embed", None)
    assert config.hf_overrides == {"rope_scaling": {"factor": 2}}
    assert "--cpu-offload-gb is not supported" in caplog.text
    with pytest.raises(aioinfer.ConfigError, match="code written for vLLM cannot be loaded"):
        LLM(worker_extension_cls="a.B")


def test_a_prompts_seed_gives_its_reply_in_any_group(llm):
    params = [SamplingParams(seed=n % 3, n=2, max_tokens=8, ignore_eos=True) for n in range(6)]
    outputs = llm.generate([PROMPT] * 6, params)
    body = {"max_tokens": 8, "ignore_eos": True, "n": 2, "return_token_ids": True}
    for seed, output in enumerate(outputs):
        posted = llm._llm.post("/v1/completions", body | {"prompt": PROMPT, "seed": seed % 3})
        expected = [choice["token_ids"] for choice in llm._thread.run(posted)["choices"]]
        assert [(x.index, x.token_ids) for x in output.outputs] == [*enumerate(expected)]


def test_a_prompt_that_fails_as_it_runs_is_named(tmp_path):
    model = make_checkpoint(tmp_path)
    model.model.embed_tokens.weight.data[77] = torch.nan
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, dtype="float32") as llm, pytest.raises(aioinfer.PromptError) as caught:
        llm.generate([[n] for n in range(100)], greedy(1))
    assert (caught.value.index, caught.value.code) == (77, "non_finite_values")


def test_requests_for_all_logprobs_take_turns(llm, monkeypatch):
    """With these limits, a group's request is split into single prompts, of which two may run."""
    engine = llm._model.engine
    for module in ("request", "client"):
        monkeypatch.setattr(f"aioinfer.engine.{module}.MAX_LOGPROBS", 600)
    monkeypatch.setattr("aioinfer.engine.request._MAX_NARROW_LOGPROBS", 100)
    generate = engine.generate
    under_way = []

    def counting(request):
        generation = generate(request)
        under_way.append(sum(engine._backlog()[:2]))
        return generation

    monkeypatch.setattr(engine, "generate", counting)
    outputs = llm.generate(["a"] * 8, greedy(2, logprobs=-1))
    assert [len(output.outputs[0].logprobs) for output in outputs] == [2] * 8
    assert len(under_way) == 8 and max(under_way) <= 2


@pytest.mark.slow
def test_over_replicas_and_stages(llm, tiny):
    params = [
        greedy(logprobs=-1, bad_words=["a"], logit_bias={97: 100, 98: 50}),
        SamplingParams(seed=1, logprob_token_ids=[5], max_tokens=4, ignore_eos=True),
    ]
    prompts = [PROMPT] * 8
    ranks = {"data_parallel_size": 2, "pipeline_parallel_size": 2}
    with LLM(tiny.folder, dtype="float32", max_logprobs=-1, **ranks) as spread:
        outputs = spread.generate(prompts, params * 4)
        again = [spread.generate(PROMPT, greedy())[0] for _ in range(2)]
    assert any(output.num_cached_tokens for output in again)  # whichever replicas they went to
    assert ids(outputs) == ids(llm.generate(prompts, params * 4)) and ids(outputs)[0] == [98] * 4
    assert [len(x.outputs[0].logprobs[0]) for x in outputs[:2]] == [tiny.config.vocab_size, 2]


def test_a_thought_stays_in_the_text(tmp_path):
    make_scripted(tmp_path, ["<think>", "Hmm.", "</think>", "Yes.", "END"], template=QWEN)
    with LLM(tmp_path) as llm:
        for budget in (None, 10):
            params = SamplingParams(temperature=0, stop="END", thinking_token_budget=budget)
            [completion] = llm.chat(HI, params)[0].outputs
            assert (completion.text, completion.stop_reason) == ("<think>Hmm.</think>Yes.", "END")
    with pytest.raises(aioinfer.UnavailableError, match="shut down"):
        llm.generate("a")
