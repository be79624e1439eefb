"""PyramidDrop and FastV against their published rules, written out with the stock layers."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import measure
from bodhi_exp.attacks.scoring.scores import NOT_DETECTED
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import InputError
from bodhi_exp.pruning.inside import FastV, PyramidDrop
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.training.paradigms import Centralized, Split, UShaped
from tests.training.small import final_weights, questions, trained

# A policy, how many tokens enter which layer, whether the layer before ranks them, and whether positions close up.
RULES = [
    (PyramidDrop(), {1: 32, 2: 16, 3: 8}, False, True),
    (FastV(layer=2), {2: 32}, True, False),
    (FastV(layer=1, ratio=1), {1: 0}, True, False),
]


@torch.no_grad()
def stock_logits(deep_vlm, question, reply, counts, by_last, renumbers):
    """Return the logits that predict each token of `reply`, and the one after."""
    model = hf.AutoModelForImageTextToText.from_pretrained(deep_vlm.name, attn_implementation="eager")
    inputs = deep_vlm.processor(
        text=deep_vlm.prompt_text(question.text), images=question.photo.load(), return_tensors="pt"
    )
    ids, decoder = torch.cat([inputs.input_ids[0], torch.tensor(reply).long()]), model.model.language_model
    hidden = model(ids[None], inputs.pixel_values, output_hidden_states=True).hidden_states[0]
    positions, visual = torch.arange(len(ids)), ids == model.config.image_token_id

    def run(layer, hidden):
        seen, mask = [], torch.full((len(positions),) * 2, -torch.inf).triu(1)[None, None]
        with layer.self_attn.register_forward_hook(lambda _, __, output: seen.append(output[1])):
            output = layer(hidden, mask, position_embeddings=decoder.rotary_emb(hidden, positions[None]))
        return output, seen[0][0, :, -1 - len(reply)].mean(dim=0)

    attention = None
    for index, layer in enumerate(decoder.layers):
        if index in counts:
            paid = attention if by_last else run(layer, hidden)[1]
            kept = (~visual).index_fill(0, paid.masked_fill(~visual, -1).topk(counts[index]).indices, True)
            hidden, visual = hidden[:, kept], visual[kept]
            positions = torch.arange(len(visual)) if renumbers else positions[kept]
        hidden, attention = run(layer, hidden)
    return model.lm_head(decoder.norm(hidden))[0, -1 - len(reply) :]


@pytest.mark.parametrize("rule", RULES)
@torch.no_grad()
def test_losses_and_answers_follow_the_published_rule(deep_vlm, rule):
    asked, tokenizer = questions(1, each=2), deep_vlm.processor.tokenizer
    prompts = [Pruner(rule[0], deep_vlm)(question.photo, question.text).prompt for question in asked]
    reply = tokenizer(" Yes</s>", add_special_tokens=False).input_ids
    losses, answers = deep_vlm.loss(prompts, ["Yes"] * 2), deep_vlm.generate(prompts)
    for question, loss, answer in zip(asked, losses, answers, strict=True):
        logits = stock_logits(deep_vlm, question, reply[:-1], *rule[1:])
        torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, torch.tensor(reply)))
        written = []
        while len(written) < deep_vlm.max_new_tokens and tokenizer.eos_token_id not in written:
            written.append(int(stock_logits(deep_vlm, question, written, *rule[1:])[-1].argmax()))
        assert answer == tokenizer.decode(written, skip_special_tokens=True).strip()


def test_the_default_layers_and_a_budget():
    assert PyramidDrop().thinning(32).layers == (8, 16, 24)
    assert PyramidDrop().thinning(32).mean_share(32) == (1 + 1 / 2 + 1 / 4 + 1 / 8) / 4
    assert FastV().keeping(0.4).thinning(30).share == pytest.approx((0.4 * 30 - 2) / 28)
    assert PyramidDrop().keeping(0.25).thinning(32).share == 0
    with pytest.raises(InputError, match=r"26\.7% of the tokens before its first drop"):
        PyramidDrop().keeping(0.25).thinning(30)


def test_a_drop_after_the_last_layer_is_refused(deep_vlm):
    with pytest.raises(InputError, match="must drop before the last"):
        FastV(layer=4).check(deep_vlm)


@pytest.mark.parametrize(("rule", "sent"), [(RULES[0], 32), (RULES[1], 32), (RULES[2], 0)])
def test_only_the_drops_before_a_cut_are_saved_and_training_is_unchanged_by_it(
    deep_vlm, tmp_path, rule, sent
):
    pipeline, request = VlmPipeline(deep_vlm, rule[0], cut=2), Request.of(questions(1)[0])
    assert pipeline.size(request, pipeline.visual(request)) == (sent, pipeline.send([request]).message.nbytes)
    whole, *divided = (
        final_weights(
            trained(deep_vlm, tmp_path / paradigm.name, paradigm, policy=rule[0], rounds=1, steps=2)
        )
        for paradigm in (Centralized(), Split(clients=1), UShaped(clients=1))
    )
    for weights in divided:
        torch.testing.assert_close(weights, whole, rtol=0, atol=1e-5)


@pytest.mark.parametrize("policy", [PyramidDrop(), FastV(layer=2, ratio=1)])
@pytest.mark.parametrize("attack", [Reidentify(), Attribute(), Inversion(side=16), Readout()])
def test_no_attack_credits_drops_that_the_text_has_read(deep_vlm, policy, attack):
    scenario = Scenario(VlmPipeline(deep_vlm, policy), questions(12, each=2), paradigm=(paradigm := Split()))
    finding = measure(attack, replace(scenario, pipeline=paradigm.client(scenario.pipeline)))
    assert finding.doubt and finding.conclusion != NOT_DETECTED
