"""CDPruner and VisionZip against plain statements of their rules, on the stock models' own outputs."""

import pytest
import torch
import transformers as hf
from torch.nn.functional import cosine_similarity

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.pruning.peers import CdPruner, VisionZip
from bodhi_exp.pruning.pruner import Pruner
from tests.vlm.tiny import Varying, noise_image, tiny_folder, tiny_vlm

IMAGE = noise_image(3)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return tiny_vlm(tmp_path_factory, "deep")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return tiny_folder(tmp_path_factory, "clip_of_deep")


@pytest.fixture(scope="module")
@torch.no_grad()
def stock(llava):
    """The projector; and of CLIP's last layer but one, the output, the class token's attention and the keys."""
    model = hf.LlavaForConditionalGeneration.from_pretrained(llava.name, attn_implementation="eager").model
    pixels = hf.AutoProcessor.from_pretrained(llava.name).image_processor(IMAGE, return_tensors="pt")
    output = model.vision_tower(pixels.pixel_values, output_hidden_states=True, output_attentions=True)
    layer = model.vision_tower.encoder.layers[-2]
    keys = layer.self_attn.k_proj(layer.layer_norm1(output.hidden_states[-3][0])).view(65, 4, 8).mean(dim=1)
    attention = output.attentions[-2][0, :, 0].sum(dim=0)
    return model.multi_modal_projector.requires_grad_(False), output.hidden_states[-2][0], attention, keys


def most_volume(tokens, relevance, count):
    relevance = ((relevance - relevance.min() + 1e-6) / (relevance.max() - relevance.min())).double()
    kernel = relevance[:, None] * cosine_similarity(tokens[:, None], tokens, dim=2).double() * relevance
    chosen = []
    for _ in range(count):
        trials = [[*chosen, i] for i in range(len(tokens)) if i not in chosen]
        chosen = max(trials, key=lambda trial: kernel[trial][:, trial].det())
    return sorted(chosen)


@pytest.mark.parametrize(
    "question", ["Who is it?", "What is written on the sign behind the man on the left?"]
)
@torch.no_grad()
def test_cdpruner_weighs_by_the_negated_clip_cosine(llava, clip, stock, question):
    (project, states, *_), model = stock, hf.CLIPModel.from_pretrained(clip)
    ids = hf.AutoTokenizer.from_pretrained(clip)(question).input_ids
    pieces = torch.tensor(ids + [0] * (-len(ids) % 24)).view(-1, 24)
    text = model.text_projection(model.text_model(pieces, attention_mask=pieces > 0).pooler_output)
    patches = model.visual_projection(model.vision_model.post_layernorm(states[1:]))
    relevance = -cosine_similarity(patches[:, None], text, dim=2).mean(dim=1)
    found = Pruner(CdPruner(text_encoder=clip, ratio=0.75), llava)(IMAGE, question)
    expected = most_volume(project(states[1:]), relevance, 16)
    assert found.cells.tolist() == expected != most_volume(project(states[1:]), -relevance, 16)


@torch.no_grad()
def test_adapted_cdpruner_weighs_by_the_decoders_embeddings(llava, stock):
    tokens, ids = stock[0](stock[1][1:]), llava.processor.tokenizer("Who?").input_ids[1:]
    relevance = cosine_similarity(tokens, llava.model.get_input_embeddings().weight[ids].mean(dim=0)[None])
    found = Pruner(CdPruner(ratio=0.75), llava)(IMAGE, "Who?")
    assert found.cells.tolist() == most_volume(tokens, relevance, 16)


@pytest.mark.parametrize(("dominant", "contextual"), [(1, 0), (3, 0), (22, 4), (27, 5), (53, 10)])
def test_visionzip_sends_the_class_token_and_merges_before_the_projector(llava, stock, dominant, contextual):
    project, states, attention, keys = stock
    kept = [0, *sorted(sorted(range(1, 65), key=lambda i: -attention[i])[: dominant - 1])]
    rest = [i for i in range(65) if i not in kept]
    groups = {target: [] for target in rest[:: len(rest) // max(contextual, 1)][:contextual]}
    for i in (i for i in rest if groups and i not in groups):
        groups[max(groups, key=lambda target: cosine_similarity(keys[i], keys[target], dim=0))].append(i)
    merged = [
        states[target] + (states[group].mean(dim=0) if group else 0) for target, group in groups.items()
    ]
    expected, cells = project(torch.stack([*states[kept], *merged])), torch.tensor([*kept, *groups]) - 1

    def pruned(keep_positions):
        count = dominant + contextual
        policy = VisionZip(ratio=1, min_tokens=count, keep_positions=keep_positions)
        return Pruner(policy, llava)(IMAGE, "Who?")

    renumbered, placed = pruned(False), pruned(True)
    torch.testing.assert_close(renumbered.prompt.visual.tokens, expected)
    torch.testing.assert_close(placed.prompt.visual.tokens, expected[cells.argsort()])
    assert renumbered.cells.equal(cells) and renumbered.prompt.visual.span == len(cells)
    assert placed.prompt.visual.positions.tolist() == placed.cells.tolist() == sorted(cells.tolist())
    assert placed.mask.nonzero()[:, 0].equal(placed.cells[1:])
    assert placed.sent.all() if contextual else placed.sent.equal(placed.mask)


def test_visionzip_changes_nothing_if_it_drops_nothing(llava):
    found = Pruner(VisionZip(adapted=False, ratio=0), llava)(IMAGE, "Who?")
    assert found.prompt.visual.tokens.equal(llava.encode(IMAGE).tokens)


def test_a_cached_choice_loads_no_model(llava, clip, tmp_path):
    for make in (lambda: VisionZip(adapted=False), lambda: CdPruner(text_encoder=clip)):
        first = Pruner(make(), llava, Cache(tmp_path))(IMAGE, "Who?")
        second = Pruner(make(), other := llava.unloaded(), Cache(tmp_path))(IMAGE, "Who?")
        assert first.prompt.visual.tokens.equal(second.prompt.visual.tokens) and "model" not in vars(other)


def test_the_label_says_which_rule_runs(tmp_path_factory, llava, clip):
    for other in (tiny_vlm(tmp_path_factory, "smolvlm"), Varying(name=llava.name)):
        assert VisionZip().on(other).label == "visionzip (adapted)"
        for published in (VisionZip(adapted=False), CdPruner(text_encoder=clip)):
            with pytest.raises(InputError, match="as published needs LLaVA's CLIP encoder"):
                Pruner(published, other)
    policies = VisionZip(), VisionZip(adapted=True), CdPruner(text_encoder=clip), CdPruner()
    labels = [policy.on(llava).label for policy in policies]
    assert labels == ["visionzip", "visionzip (adapted)", "cdpruner", "cdpruner (adapted)"]


def test_cdpruner_refuses_another_clip_and_settings_that_disagree(tmp_path_factory, llava, clip):
    for kind, seed in [("dinov2", 0), ("clip", 0), ("clip_of_deep", 1)]:
        with pytest.raises(InputError, match="is not the CLIP of"):
            Pruner(CdPruner(text_encoder=tiny_folder(tmp_path_factory, kind, seed)), llava)(IMAGE, "Who?")
    with pytest.raises(InputError, match="needs CLIP"):
        CdPruner(adapted=False)
    with pytest.raises(InputError, match="uses no CLIP"):
        CdPruner(adapted=True, text_encoder=clip)
