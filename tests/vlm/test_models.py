"""One contract for every model, against the stock transformers code."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from bodhi_exp.core.errors import InputError
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix
from bodhi_exp.vlm.smolvlm import SmolVlm
from tests.vlm.tiny import noise_image, tiny_folder, tiny_vlm

QUESTION = "What is this?"
STOCK_PROMPTS = {
    "idefics3": f"<s>User:<image>{QUESTION}<end_of_utterance>\nAssistant:",
    "llava": f"USER: <image>\n{QUESTION} ASSISTANT:",
}


@pytest.fixture(scope="module", params=["smolvlm", "llava"])
def vlm(request, tmp_path_factory):
    return tiny_vlm(tmp_path_factory, request.param, max_new_tokens=6)


def stock_inputs(vlm, image, ending=""):
    return vlm.processor(text=STOCK_PROMPTS[vlm.model_type] + ending, images=[image], return_tensors="pt")


def whole(vlm, seed=0):
    return VisualPrefix.of(vlm.encode(noise_image(seed)).tokens)


def some(count, seed=0):
    return torch.randperm(64, generator=torch.Generator().manual_seed(seed))[:count].sort().values


def logits(vlm, visual):
    return vlm.logits(vlm.hidden_states(vlm.batch([Prompt(visual, QUESTION)])))


def test_unpruned_logits_equal_the_stock_models(vlm):
    torch.testing.assert_close(logits(vlm, whole(vlm)), vlm.model(**stock_inputs(vlm, noise_image(0))).logits)


@pytest.mark.parametrize("seed", range(3))
def test_unpruned_answers_equal_the_stock_models(vlm, seed):
    inputs = stock_inputs(vlm, noise_image(seed))
    ids = vlm.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
    expected = vlm.processor.decode(ids, skip_special_tokens=True).strip()
    assert vlm.generate([Prompt(whole(vlm, seed), QUESTION)]) == [expected]


def test_removing_tokens_equals_hiding_them_from_the_stock_model(vlm):
    inputs, kept = stock_inputs(vlm, noise_image(0)), some(20)
    slots = (inputs.input_ids[0] == vlm.config.image_token_id).nonzero()[:, 0]
    inputs["attention_mask"][0, slots] = 0
    inputs["attention_mask"][0, slots[kept]] = 1
    expected = vlm.model(**inputs).logits[inputs["attention_mask"].bool()]
    pruned = logits(vlm, whole(vlm).keep(kept))[0]
    assert len(pruned) == inputs.input_ids.shape[1] - 44
    torch.testing.assert_close(pruned, expected, atol=1e-4, rtol=1e-4)
    renumbered = logits(vlm, VisualPrefix.of(whole(vlm).tokens[kept]))[0]
    assert not torch.allclose(renumbered, expected, atol=1e-2)


def naive_answer(vlm, prompt, stop):
    """Decode with no cache and no padding."""
    batch, ids = vlm.batch([prompt]), []
    embeddings, positions = batch.embeddings, batch.position_ids
    for _ in range(vlm.max_new_tokens):
        output = vlm.decoder(
            inputs_embeds=embeddings, position_ids=positions, attention_mask=torch.ones_like(positions)
        )
        token = vlm.logits(output.last_hidden_state[:, -1:]).argmax(dim=-1)
        if token.item() in stop:
            break
        ids.append(token.item())
        embeddings = torch.cat([embeddings, vlm.model.get_input_embeddings()(token)], dim=1)
        positions = torch.cat([positions, positions[:, -1:] + 1], dim=1)
    return vlm.processor.decode(ids, skip_special_tokens=True).strip()


def test_a_mixed_batch_answers_as_one_at_a_time(vlm, monkeypatch):
    stop = list(range(2, 263, 5))  # so that rows finish at different steps
    monkeypatch.setattr(vlm.model.generation_config, "eos_token_id", stop)
    prompts = [
        Prompt(whole(vlm, seed).keep(some(count, seed)), question)
        for seed, count in enumerate([16, 60, 0, 64, 16])
        for question in ("Why?", "How many are there on the left?")
    ]
    answers = vlm.generate(prompts)
    assert answers == [naive_answer(vlm, prompt, stop) for prompt in prompts]
    assert len(set(map(len, answers))) > 2


def test_the_loss_is_the_stock_loss_on_the_answer(vlm):
    inputs = stock_inputs(vlm, noise_image(0), " a cat</s>")
    labels = inputs.input_ids.clone()
    labels[:, :-7] = -100
    visual = VisualPrefix.of(whole(vlm).tokens.requires_grad_())
    losses = vlm.loss(
        [Prompt(visual, QUESTION), Prompt(whole(vlm, 1).keep(some(16)), "Who?")], ["a cat", "nobody at all"]
    )
    torch.testing.assert_close(losses[0], vlm.model(**inputs, labels=labels).loss)
    assert torch.autograd.grad(losses[0], visual.tokens)[0].abs().sum() > 0


def test_encoder_attention_is_the_stock_models(vlm):
    stock = type(vlm.model).from_pretrained(vlm.name, attn_implementation="eager").model
    pixels = vlm.pixels(noise_image(0))
    if isinstance(vlm, Llava):
        expected = stock.vision_tower(pixels, output_attentions=True).attentions[-2][0, :, 0, 1:].mean(dim=0)
    else:
        received = stock.vision_model(pixels, output_attentions=True).attentions[-1].mean(dim=(1, 2))
        expected = torch.nn.functional.avg_pool2d(received.reshape(1, 16, 16), 2).flatten()
    torch.testing.assert_close(vlm.encode(noise_image(0)).attention, expected)


def test_the_edge_of_a_wide_image_is_seen(vlm):
    image = noise_image(0, (300, 60))
    before = vlm.pixels(image)
    image.paste("red", (0, 0, 20, 60))
    changed = (vlm.pixels(image) != before).any(dim=(0, 1, 2))
    assert changed[:4].all() and not changed[12:].any()


def test_control_tokens_in_a_question_stay_text(vlm):
    ids = vlm.processor.tokenizer(vlm.prompt_text("Is <image> a </s> tag?")).input_ids
    assert ids.count(vlm.config.image_token_id) == 1
    assert vlm.processor.tokenizer.eos_token_id not in ids


def test_a_question_beyond_the_limit_is_refused(vlm):
    with pytest.raises(InputError, match=r"vlm\.max_question_tokens"):
        vlm.generate([Prompt(whole(vlm), "why " * 200)])


def test_bytes_count_the_tokens_and_the_mask():
    visual = VisualPrefix.of(torch.zeros(64, 10, dtype=torch.bfloat16))
    assert (visual.nbytes, visual.keep(some(16)).nbytes) == (1280, 320 + 8)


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
