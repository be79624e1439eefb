"""One contract for every model, against the stock transformers code."""

import shutil
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from bodhi_exp.client.message import Message
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.pictures import Picture
from bodhi_exp.pruning.baselines import KeepAll, Random
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.pruning.training.teacher import attention_shares
from bodhi_exp.vlm.heads import recorded_heads
from bodhi_exp.vlm.layers import run_layers
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.qwen_vl import QwenVl
from bodhi_exp.vlm.sequences import Batch, Prompt, Segment, Thinning, VisualPrefix, padded_to
from bodhi_exp.vlm.smolvlm import SmolVlm
from tests.vlm.tiny import noise_image, tiny_folder, tiny_vlm

QUESTION = "What is this?"
SMOL = f"<s>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
QWEN = f"<s>user\n<|vision_start|><|image_pad|><|vision_end|>{QUESTION}\n<s>assistant\n"
# A new model joins here: its kind in `tiny.MAKERS`, its settings, and its prompt as its authors write it.
MODELS = {
    "smolvlm": ("smolvlm", {}, SMOL),
    "smolvlm2": ("smolvlm2", {}, SMOL),
    "tiles": ("smolvlm", {"tiles": 2}, SMOL),
    "llava": ("llava", {"system_prompt": "A chat."}, f"A chat. USER: <image>\n{QUESTION} ASSISTANT:"),
    "qwen2_5": ("qwen2_5", {}, QWEN),
    "qwen3": ("qwen3", {}, QWEN),
}
SIZES = [(64, 64), (88, 40), (32, 72)]


@pytest.fixture(scope="module", params=MODELS)
def vlm(request, tmp_path_factory):
    kind, settings, prompt = MODELS[request.param]
    vlm = tiny_vlm(tmp_path_factory, kind, max_new_tokens=6, **settings)
    vlm._stock = type(vlm.model).from_pretrained(vlm.name, attn_implementation="eager")
    vlm._stock_prompt = prompt
    return vlm


def picture(vlm, seed):
    """The stock LLaVA crops a picture that is not square, and we do not."""
    return noise_image(seed, SIZES[0 if isinstance(vlm, Llava) else seed % 3])


def stock_inputs(vlm, image, ending=""):
    options = {"do_image_splitting": vlm.tiles > 1} if isinstance(vlm, SmolVlm) else {}
    return vlm.processor(text=vlm._stock_prompt + ending, images=[image], return_tensors="pt", **options)


def whole(vlm, seed=0):
    return Pruner(KeepAll(), vlm)(picture(vlm, seed), QUESTION).prompt.visual


def cells(vlm, seed=0):
    return VisualPrefix.of_cells(vlm.encode(picture(vlm, seed)))


def some(count, seed=0, of=64):
    return torch.randperm(of, generator=torch.Generator().manual_seed(seed))[:count].sort().values


def thinned(visual, count, seed=0):
    return visual.keep(some(count, seed, len(visual.tokens)))


def logits(vlm, visual):
    return vlm.logits(vlm.hidden_states(vlm.batch([Prompt(visual, QUESTION)])))


def cell_of_each_slot(vlm, grid):
    """The stock prompt holds an image row by row, or tile by tile and then its overview."""
    numbers = torch.arange(grid[0] * grid[1]).view(grid)
    if getattr(vlm, "tiles", 1) == 1:
        return numbers.flatten()
    tiles = [tile.flatten() for band in numbers.split(8) for tile in band.split(8, dim=1)]
    return torch.cat([*tiles, torch.arange(-64, 0)])


@pytest.mark.parametrize("seed", range(3))
def test_unpruned_logits_and_answers_equal_the_stock_models(vlm, seed):
    inputs, visual = stock_inputs(vlm, picture(vlm, seed)), whole(vlm, seed)
    torch.testing.assert_close(logits(vlm, visual), vlm._stock(**inputs).logits, atol=1e-4, rtol=1e-4)
    ids = vlm._stock.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
    expected = vlm.processor.decode(ids, skip_special_tokens=True).strip()
    assert vlm.generate([Prompt(visual, QUESTION)]) == [expected]


def test_removing_tokens_equals_hiding_them_from_the_stock_model(vlm):
    inputs, visual = stock_inputs(vlm, picture(vlm, 1)), thinned(cells(vlm, 1), 20)
    slots = (inputs.input_ids[0] == vlm.config.image_token_id).nonzero()[:, 0]
    if isinstance(vlm, QwenVl):  # which would number only what is not hidden
        inputs["position_ids"] = vlm._stock.model.get_rope_index(**inputs)[0]
    inputs["attention_mask"][0, slots] = torch.isin(
        cell_of_each_slot(vlm, visual.grid), visual.positions
    ).long()
    expected = vlm._stock(**inputs).logits[inputs["attention_mask"].bool()]
    pruned = logits(vlm, visual)[0]
    assert len(pruned) == inputs.input_ids.shape[1] - len(slots) + 20
    torch.testing.assert_close(pruned, expected, atol=1e-4, rtol=1e-4)
    batch = vlm.batch([Prompt(visual, QUESTION)])
    in_prompt = cell_of_each_slot(vlm, visual.grid)
    found = vlm.cells_at(batch.position_ids[batch.is_visual], visual.grid)
    assert found.tolist() == in_prompt[torch.isin(in_prompt, visual.positions)].tolist()
    assert vlm.image_end(visual) == slots[-1] + 1 - len(slots) + 20


def test_a_message_holds_all_that_the_stock_decoder_gets_of_the_image(vlm):
    inputs, given = stock_inputs(vlm, image := picture(vlm, 1)), {}
    with vlm._stock.get_decoder().register_forward_pre_hook(
        lambda _, __, kw: given.update(kw), with_kwargs=True
    ):
        vlm._stock(**inputs)
    own = given["inputs_embeds"][inputs.input_ids == vlm.config.image_token_id]
    expected = sum(part.nbytes for part in (own, *(given.get("deepstack_visual_embeds") or ())))
    varies = isinstance(vlm, QwenVl) or getattr(vlm, "tiles", 1) > 1
    assert (
        VlmPipeline(vlm).send([Request(Picture.of(image), QUESTION, "")]).message.nbytes
        == expected + 4 * varies
    )


def test_nothing_of_a_dropped_cell_reaches_the_decoder(vlm):
    image, pruner = picture(vlm, 1), Pruner(Random(ratio=0.5), vlm)
    pruned = pruner(image, QUESTION)
    torch.testing.assert_close(pruned.prompt.visual.tokens, vlm.encode(image).tokens[pruned.mask])


@pytest.mark.parametrize("cut", [1, 2])
def test_two_ranges_of_layers_give_what_the_whole_decoder_does(vlm, cut):
    batch = vlm.batch([Prompt(whole(vlm, 1), QUESTION), Prompt(thinned(cells(vlm, 2), 9), "Who?")])
    sent = run_layers(vlm, range(cut), batch)
    assert sent.embeddings.shape[-1] == vlm.width_at(cut)
    message = Message.at_cut({}, sent, labels=False)
    rest = run_layers(vlm, range(cut, vlm.depth), Batch.of(message.segments(sent.unpadded())))
    expected = vlm.hidden_states(batch)[batch.attention_mask.bool()]
    torch.testing.assert_close(vlm.decoder.norm(rest.unpadded()), expected, atol=1e-4, rtol=1e-4)


def test_a_drop_inside_the_decoder_follows_the_stock_models_attention(vlm):
    inputs, visual = stock_inputs(vlm, picture(vlm, 1)), whole(vlm, 1)
    paid = vlm._stock(**inputs, output_attentions=True).attentions[1][0, :, -1].mean(dim=0)
    paid = paid[inputs.input_ids[0] == vlm.config.image_token_id]
    expected = cell_of_each_slot(vlm, visual.grid)[paid.topk(len(paid) // 4).indices]
    batch = vlm.batch([Prompt(visual, QUESTION, Thinning((1,), 0.25, after=False, renumbers=True))])
    after = run_layers(vlm, range(2), batch)
    assert sorted(vlm.cells_at(after.origins[after.is_visual], visual.grid)) == sorted(expected)


def test_the_teacher_ranks_cells_by_the_stock_models_attention(vlm):
    inputs, visual = stock_inputs(vlm, picture(vlm, 1)), whole(vlm, 1)
    layers = vlm._stock(**inputs, output_attentions=True).attentions[int(0.6 * vlm.depth) :]
    paid = sum(layer[0, :, -1].sum(dim=0) for layer in layers)[
        inputs.input_ids[0] == vlm.config.image_token_id
    ]
    expected = (paid / paid.sum())[cell_of_each_slot(vlm, visual.grid).argsort()]
    found = attention_shares(vlm, Cache(), visual, [QUESTION, "And what is all that?"])[0]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def naive_answer(vlm, prompt, stop):
    """Decode with no cache and no padding."""
    batch, ids = vlm.batch([prompt]), []
    text = Segment(batch.embeddings[0], batch.position_ids[0], batch.is_visual[0], batch.labels[0])
    for _ in range(vlm.max_new_tokens):
        token = vlm.logits(vlm.hidden_states(Batch.of([text]))[0, -1:]).argmax(dim=-1)
        if token.item() in stop:
            break
        ids.append(token.item())
        embedding = padded_to(vlm.width_at(0), vlm.model.get_input_embeddings()(token))
        text += Segment.of(embedding, text.positions[-1:] + 1)
    return vlm.processor.decode(ids, skip_special_tokens=True).strip()


def test_a_mixed_batch_answers_as_one_at_a_time(vlm, monkeypatch):
    stop = list(range(2, 263, 5))  # so that rows finish at different steps
    monkeypatch.setattr(vlm.model.generation_config, "eos_token_id", stop)
    prompts = [
        Prompt(thinned(cells(vlm, seed), count, seed), question)
        for seed, count in enumerate([16, 60, 0, 64, 16])
        for question in ("Why?", "How many are there on the left?")
    ]
    answers = vlm.generate(prompts)
    assert answers == [naive_answer(vlm, prompt, stop) for prompt in prompts]
    assert len(set(map(len, answers))) > 2


def test_the_loss_is_the_stock_loss_on_the_answer(vlm):
    answer = "a cat</s>" if isinstance(vlm, QwenVl) else " a cat</s>"
    inputs = stock_inputs(vlm, picture(vlm, 1), answer)
    labels = inputs.input_ids.clone()
    labels[:, : -(len(answer) - 3)] = -100
    (visual := whole(vlm, 1)).tokens.requires_grad_()
    losses = vlm.loss(
        [Prompt(visual, QUESTION), Prompt(thinned(cells(vlm), 16), "Who?")], ["a cat", "nobody at all"]
    )
    torch.testing.assert_close(losses[0], vlm._stock(**inputs, labels=labels).loss)
    assert torch.autograd.grad(losses[0], visual.tokens)[0].any(dim=0).all()


def test_a_batch_of_images_fills_the_cache_as_one_at_a_time(vlm, tmp_path):
    images, cache = [noise_image(seed, SIZES[seed % 3]) for seed in range(5)], Cache(tmp_path)
    assert vlm.filler(cache, 3).fill(map(Picture.of, images)) == 5
    for image in images:
        found = vlm.encoded(replace(Picture.of(image), load=None), cache)
        torch.testing.assert_close(vars(found), vars(vlm.encode(image)), atol=1e-4, rtol=1e-4)


def qwen_attention(vlm, inputs, monkeypatch):
    """Its tower does not hand its attention back, and Qwen2.5-VL's holds the tokens in another order."""
    tower, weights = vlm._stock.model.visual, []
    module = sys.modules[type(tower).__module__]
    eager = module.eager_attention_forward

    def recording(*arguments, **options):
        weights.append((result := eager(*arguments, **options))[1])
        return result

    monkeypatch.setattr(module, "eager_attention_forward", recording)
    # In the merger's place, the attention is put in order by the stock code.
    with tower.merger.register_forward_hook(lambda *_: weights[-1].mean(dim=(0, 1, 2)).view(-1, 4)):
        return tower(inputs.pixel_values, inputs.image_grid_thw).pooler_output.mean(dim=1)


def test_encoder_attention_is_the_stock_models(vlm, monkeypatch):
    stock, inputs = vlm._stock.model, stock_inputs(vlm, image := picture(vlm, 1))
    found = vlm.encode(image)
    if isinstance(vlm, QwenVl):
        expected = qwen_attention(vlm, inputs, monkeypatch)
    elif isinstance(vlm, Llava):
        layers = stock.vision_tower(inputs.pixel_values, output_attentions=True).attentions
        expected = layers[-2][0, :, 0, 1:].mean(dim=0)
    else:
        received = stock.vision_model(inputs.pixel_values[0], output_attentions=True).attentions[-1]
        by_slot = torch.nn.functional.avg_pool2d(received.mean(dim=(1, 2)).view(-1, 16, 16), 2).flatten()
        expected = by_slot[cell_of_each_slot(vlm, found.grid).argsort()][len(found.overview) :]
    torch.testing.assert_close(found.attention, expected)


def test_each_cell_shows_its_own_part_of_a_wide_image(vlm):
    image = noise_image(0, (300, 60))
    before = vlm.encode(image)
    image.paste("red", (0, 45, 20, 60))
    after = vlm.encode(image)
    for change in (after.tokens - before.tokens, after.features - before.features):
        row, column = divmod(int(change.norm(dim=1).argmax()), before.grid[1])
        # Padded to 300 pixels a side, the mark lies 165 to 180 pixels down, which is in row 4 of 8.
        assert row == 4 if vlm.padding() else (row + 1) / before.grid[0] > 0.75
        assert column / before.grid[1] < 20 / 300


def test_control_tokens_in_a_question_stay_text(vlm):
    ids = vlm.processor.tokenizer(vlm.prompt_text(f"Is {vlm.processor.image_token} a </s> tag?")).input_ids
    assert ids.count(vlm.config.image_token_id) == 1
    assert vlm.processor.tokenizer.eos_token_id not in ids


def test_a_questions_tokens_are_those_after_the_image_in_the_stock_prompt(vlm):
    ids = stock_inputs(vlm, picture(vlm, 0)).input_ids[0].tolist()
    assert vlm.question_tokens(QUESTION) == ids[::-1].index(vlm.config.image_token_id)


def test_a_question_beyond_the_limit_is_refused(vlm):
    with pytest.raises(InputError, match=r"vlm\.max_question_tokens"):
        vlm.generate([Prompt(whole(vlm), "why " * 200)])


def test_another_kind_of_model_is_refused(tmp_path_factory):
    with pytest.raises(InputError, match="is a llava model"):
        SmolVlm(name=tiny_folder(tmp_path_factory, "llava")).encode(noise_image(0))


def test_missing_weights_are_never_filled_at_random(tmp_path_factory, tmp_path):
    folder = shutil.copytree(tiny_folder(tmp_path_factory, "llava"), tmp_path / "model")
    weights = {
        name: v.clone()
        for name, v in load_file(folder / "model.safetensors").items()
        if "lm_head" not in name
    }
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match="lacks 1 weights"):
        Llava(name=str(folder)).encode(noise_image(0))


def test_a_subclass_encodes_by_its_own_methods(tmp_path_factory):
    class Single(Llava):
        def _encode(self, pixels):
            with recorded_heads(self.model.model.vision_tower.encoder.layers[0].self_attn) as heads:
                image = super()._encode(pixels)
            assert heads[0].shape == (1, 4, 65, 8)
            return replace(image, tokens=image.tokens * 0 + 1)

    class Batched(Single):
        def _encode_batch(self, pixels):
            return [
                replace(one, tokens=one.tokens * 0 + len(pixels)) for one in super()._encode_batch(pixels)
            ]

    pictures = [Picture.of(noise_image(seed)) for seed in range(3)]
    for kind, expected in ((Single, 1), (Batched, 3)):
        vlm, cache = kind(name=tiny_folder(tmp_path_factory, "llava"), dtype="float32"), Cache()
        vlm.filler(cache, 3).fill(pictures)
        assert (vlm.encoded(pictures[0], cache).tokens == expected).all()
