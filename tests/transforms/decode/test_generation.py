"""`generate` on a preallocated cache and in graphs, against transformers' own."""

import threading

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, StoppingCriteria

import optpipe
from optpipe.families.decoder.fused import DecoderBlocks
from optpipe.loading.seeded_language import placeholder_tokenizer
from optpipe.runtime.probe import find_uncapturable
from optpipe.runtime.watch import Watch
from optpipe.transforms.decode import decoding
from optpipe.transforms.decode.blocks import Pass
from optpipe.transforms.decode.own_blocks import OwnBlocks
from tests.support import fake_graphs
from tests.support.calls import count_calls, distance
from tests.support.llamas import assert_same_text, generate, prompts, tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(name="pair")
def stock_and_fast(monkeypatch):
    monkeypatch.setattr("optpipe.transforms.decode.cache.LEAST_ROOM", 2)  # So that caches grow.
    stock, fast = tiny().to(DEVICE), tiny().to(DEVICE)
    optpipe.optimize(fast, "llm_fast", strict=True)
    return stock, fast


@pytest.fixture(name="graph_device")
def device_with_graphs_and_kernels(triton_device, monkeypatch):
    if triton_device == "cpu":
        fake_graphs.see_kernels(monkeypatch)
    return triton_device


class Diary(StoppingCriteria):
    """A streamer, a logits processor and a stopping criterion, which note what they are given."""

    def __init__(self):
        self.entries = []

    def put(self, tokens):
        self.entries.append(("put", tokens.tolist()))

    def end(self):
        self.entries.append(("end",))

    def process(self, tokens, scores):
        self.entries.append(("process", tokens.tolist()))
        return scores.roll(1, -1)

    def __call__(self, tokens, scores, **_):
        self.entries.append(("stop?", tokens.tolist()))
        return tokens.shape[1] >= tokens.new_tensor([7, 10])


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.3, "top_p": 0.9, "num_return_sequences": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"eos_token_id": list(range(1, 30)), "max_new_tokens": 200},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 2},
        {"max_new_tokens": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_keep_their_meaning(pair, options):
    expected, actual = (generate(model, (6, 2), 9, **options) for model in pair)
    assert_same_text(actual, expected)


def test_streamers_processors_and_criteria_see_what_they_would_and_when(pair):
    diaries = Diary(), Diary()
    for model, diary in zip(pair, diaries, strict=True):
        users = {"logits_processor": [diary.process], "stopping_criteria": [diary]}
        generate(model, (5, 3), 20, streamer=diary, eos_token_id=96, **users)
    assert diaries[1].entries == diaries[0].entries
    assert len(diaries[0].entries) == 2 + 5 * 3


def test_embeddings_as_a_prompt(pair):
    batch = prompts((6, 2), DEVICE)
    embeddings = pair[0].model.embed_tokens(batch["input_ids"]).detach()
    given = {"input_ids": None, "inputs_embeds": embeddings}
    assert_same_text(*(generate(model, (6, 2), **given) for model in pair))


def test_a_conversation_goes_on_from_its_cache(pair):
    def converse(model):
        cache = DynamicCache(config=model.config)
        first = generate(model, (5,), 30, past_key_values=cache, eos_token_id=list(range(1, 20)))
        assert cache.get_seq_length() == first.sequences.shape[1] - 1 < 30
        tokens = torch.cat([first.sequences, first.sequences[:, :3]], dim=1)
        given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return generate(model, past_key_values=cache, **given), cache

    (expected, stock_cache), (actual, cache) = map(converse, pair)
    assert_same_text(actual, expected)
    for ours, theirs in zip(cache.layers, stock_cache.layers, strict=True):
        assert ours.keys.is_contiguous()
        assert distance(ours.keys, theirs.keys) < 1e-5
        assert distance(ours.values, theirs.values) < 1e-5


def test_a_call_that_fails_midway_harms_no_later_one(pair):
    def fail(tokens, scores):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(pair[1], stopping_criteria=[fail])
    assert_same_text(*map(generate, pair))


def test_a_criterion_may_generate_too(pair):
    def nested(model):
        inner = []
        criterion = lambda *_: bool(inner.append(generate(model, (3,), 3)))  # noqa: E731
        return generate(model, stopping_criteria=[criterion]), inner[-1]

    for actual, expected in zip(*map(nested, pair), strict=True):
        assert_same_text(actual, expected)


def test_threads_get_their_own_text(pair):
    results = {}

    def call(length):
        results[length] = generate(pair[1], (length,), 8)

    threads = [threading.Thread(target=call, args=(length,)) for length in (2, 5, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for length in (2, 5, 9):
        assert_same_text(results[length], generate(pair[0], (length,), 8))


def test_inference_mode_and_back(pair):
    with torch.inference_mode():
        assert_same_text(*map(generate, pair))
    assert_same_text(*map(generate, pair))


RIGHT_PADDED = {"attention_mask": torch.tensor([[1, 1, 1, 0, 0]], device=DEVICE)}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}}


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({}, {"num_beams": 2}, "beam search"),
        ({}, {"prompt_lookup_num_tokens": 2}, "assisted decoding"),
        ({}, {"use_cache": False}, "use_cache is off"),
        ({}, {"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
        ({}, {"output_hidden_states": True}, "output_hidden_states"),
        ({"family": "Doge"}, {}, "a mask of its own"),
        (
            {"family": "RecurrentGemma", "num_hidden_layers": 3, "lru_width": 64},
            {},
            "between steps",
        ),
        ({}, RIGHT_PADDED, "pad on the left"),
        (DYNAMIC | {"max_position_embeddings": 6}, {}, "dynamic rope"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_fast_path_cannot_do_runs_the_stock_way_and_says_so_once(
    caplog, config, options, reason
):
    model = tiny(**config).to(DEVICE)
    expected, applied = generate(model, **options), optpipe.optimize(model, "llm_fast")
    for _ in range(2):
        assert_same_text(generate(model, **options), expected)
    assert [reason in cause for cause in applied.stats.reasons] == [True]
    assert applied.stats.fallbacks == 2
    assert sum("slower path" in message for message in caplog.messages) == 1


def test_stop_strings_take_the_fast_path(pair):
    options = {
        "stop_strings": [chr(n) for n in range(65, 90)],
        "tokenizer": placeholder_tokenizer(256),
    }
    assert_same_text(*(generate(model, (4,), 9, **options) for model in pair))


def test_a_compiled_model_returns_its_whole_cache():
    model = tiny().to(DEVICE)
    applied = optpipe.optimize(model, "llm_fast")
    model.compile(backend=lambda graph, _: graph)
    with torch.compiler.set_stance("force_eager"):  # Tracing would take seconds.
        assert generate(model, (6,), 6).past_key_values.get_seq_length() == 11
    assert list(applied.stats.reasons) == ["model.compile() is in force"]


def test_a_changed_config_is_not_replayed(graph_device):
    stock, fast = (tiny("Granite", num_hidden_layers=1).to(graph_device) for _ in range(2))
    optpipe.optimize(fast, "llm_fast", strict=True)
    generate(fast, (3,), 2)
    stock.config.logits_scaling = fast.config.logits_scaling = 8.0
    assert_same_text(generate(fast, (3,), 2), generate(stock, (3,), 2))


def test_the_model_itself_keeps_its_attention_during_a_step(monkeypatch):
    model, seen, attend = tiny("GPT2"), [], decoding.decode_attention

    def noting(*arguments):
        seen.append(model.config._attn_implementation)
        return attend(*arguments)

    monkeypatch.setattr(decoding, "decode_attention", noting)
    optpipe.optimize(model, "llm_fast", strict=True)
    generate(model, new=2)
    assert seen == ["sdpa", "sdpa"]


def test_an_optimized_model_may_be_an_assistant():
    model, assistant = tiny(), tiny(max_position_embeddings=8)
    optpipe.optimize(assistant, "llm_fast")
    assert_same_text(generate(model, new=9, assistant_model=assistant), generate(model, new=9))


def test_rotary_positions_go_on_past_the_context():
    model = tiny(max_position_embeddings=8)
    requests = [((5, 2), 9), ((11,), 3)]
    expected = [generate(model, *request) for request in requests]
    optpipe.optimize(model, "llm_fast", strict=True)
    for request, text in zip(requests, expected, strict=True):
        assert_same_text(generate(model, *request), text)


@pytest.mark.parametrize("lengths", [(5, 2), (8,)])
def test_a_text_may_use_a_table_of_positions_to_its_end(lengths):
    stock, fast = (tiny("GPT2", max_position_embeddings=8) for _ in range(2))
    optpipe.optimize(fast, "llm_fast", strict=True)
    until_full = {"stopping_criteria": [lambda tokens, _: tokens.shape[1] > 8]}
    assert_same_text(*(generate(model, lengths, 100, **until_full) for model in (fast, stock)))
    for model in (stock, fast):
        with pytest.raises(IndexError):
            generate(model, lengths, 100)


def test_one_graph_serves_a_bucket_at_every_length(graph_device, monkeypatch):
    monkeypatch.setattr("optpipe.transforms.decode.cache.LEAST_ROOM", 2)
    stock, fast = (tiny(num_hidden_layers=1).to(graph_device) for _ in range(2))
    applied = optpipe.optimize(fast, "llm_fast", strict=True)
    for lengths in (2,), (2, 2, 2):
        applied.warmup(**prompts(lengths, graph_device), max_new_tokens=100)
    compiles, calls = applied.stats.compiles, count_calls(monkeypatch, DecoderBlocks, "logits")
    for lengths, new in ((1,), 7), ((16,), 2), ((3, 1, 2, 4), 3), ((1, 2, 3), 3), ((1,), 3):
        assert_same_text(generate(fast, lengths, new), generate(stock, lengths, new))
    assert (applied.stats.captures, applied.stats.compiles, calls) == (2, compiles, [])


@pytest.mark.gpu
@pytest.mark.parametrize("profile", ["llm_fast", "llm_int8"])
def test_no_length_compiles_anything_in_16_bits(profile):
    model = tiny(hidden_size=256, intermediate_size=512).to("cuda", torch.bfloat16)
    applied = optpipe.optimize(model, profile, strict=True)
    applied.warmup(**prompts([5], "cuda"))
    warm = applied.stats
    for length in (1, 2, 16, 17, 100, 300):
        assert generate(model, (length,), 70).logits[-1].isfinite().all()
    assert applied.stats == warm


def test_without_its_kernel_a_step_is_no_graph(device, monkeypatch):
    monkeypatch.setenv("INFERENCE_OPTIMIZE_TRITON", "off")
    model = tiny().to(device)
    expected, applied = generate(model), optpipe.optimize(model, "llm_fast")
    assert_same_text(generate(model), expected)
    assert applied.stats.captures == 1  # The prefill.
    assert "INFERENCE_OPTIMIZE_TRITON is off" in next(iter(applied.stats.reasons))


@pytest.mark.parametrize("profile", ["llm_int8", "llm_int4"])
def test_a_quantized_model_decodes_as_its_rounded_weights_would(graph_device, profile):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 128}
    stock, fast = (tiny(**sizes).to(graph_device) for _ in range(2))
    applied = optpipe.optimize(fast, profile, strict=True)
    assert len(applied.report["quantize"].sites) == 7
    for path in applied.report["quantize"].sites:
        unquantized, narrow = (
            model.get_submodule(path.removeprefix("model.")) for model in (stock, fast)
        )
        unquantized.weight.data = narrow.decode(narrow.weight_q, narrow.scales)
    assert_same_text(generate(fast, (2,), 3), generate(stock, (2,), 3))
    assert applied.stats.captures == 1


@pytest.mark.parametrize("family", ["GPT2", "Qwen3", "Phi3", "GPTNeoX", "Granite"])
def test_other_models_decode_in_one_graph_of_their_own_blocks(graph_device, family):
    model = tiny(family, num_hidden_layers=1, head_dim=16).to(graph_device)
    expected = [generate(model, lengths, 3) for lengths in ((5, 2), (1, 7))]
    applied = optpipe.optimize(model, "llm_fast", strict=True)
    for lengths, text in zip(((5, 2), (1, 7)), expected, strict=True):
        assert_same_text(generate(model, lengths, 3), text)
    assert applied.stats.captures == 1
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("length", [1, 16])
@torch.no_grad()
def test_a_pass_of_gpt2_reads_nothing_on_the_host(length):
    model = tiny("GPT2").to("meta")  # It stands for a GPU.
    tokens = torch.ones(1, length, dtype=torch.long, device="meta")
    seen, last = tokens[0, 0], tokens[:, 0]
    asked = Pass(tokens, tokens, lambda _, heads: heads.query.flatten(2), seen, last)
    blocks = OwnBlocks(model, Watch(model, "model"))
    assert find_uncapturable(lambda: blocks.logits(asked)) is None


def test_int8_takes_experts_and_lets_go_of_the_checkpoint(tmp_path):
    tiny("Mixtral").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    applied = optpipe.optimize(model, "llm_int8", keep_originals=False)
    assert sum("experts" in site for site in applied.report["quantize"].sites) == 4
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())


def test_gpt2_in_int8():
    model = tiny("GPT2").to(DEVICE)
    expected = generate(model, (5, 2))
    assert len(optpipe.optimize(model, "llm_int8", strict=True).report["quantize"].sites) == 8
    assert 0 < distance(generate(model, (5, 2)).logits[0], expected.logits[0]) < 0.05


def test_a_model_whose_attention_is_its_own_is_skipped_and_one_with_no_head_refused():
    model = tiny("Bloom").to(DEVICE)
    assert {entry.status for entry in optpipe.optimize(model, "llm_fast").report} == {"skipped"}
    with pytest.raises(optpipe.OptpipeError, match="preallocate_cache found no site"):
        optpipe.optimize(tiny().model, "llm_fast")
