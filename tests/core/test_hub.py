import hashlib
import json
import re
import shutil

import httpx2
import pytest
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory
from PIL import Image

from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.core import hub
from bodhi_exp.core.errors import InputError

OLD, NEW = "a" * 40, "b" * 40


class Mirror:
    """Serves `owner/model` from a folder for each commit, through the Hub client's own transport."""

    def __init__(self, root):
        self.root, self.lists, self.online, self.refused, self.requests = root, False, True, {}, []

    def publish(self, commit, source):
        return shutil.copytree(source, self.root / commit)

    def __call__(self, request):
        self.requests.append(path := request.url.path)
        if not self.online:
            raise httpx2.ConnectError("no route")
        listing = re.fullmatch(r"/api/models/owner/model/tree/(\w+)/?", path)
        if listing and self.lists:
            files = (self.root / listing[1]).iterdir()
            rows = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in files]
            return httpx2.Response(200, json=rows)
        wanted = re.fullmatch(r"/owner/model/resolve/(.+)/([^/]+)", path)
        if not wanted:
            return httpx2.Response(403, headers={"X-Error-Message": "Ask the mirror's owner for access"})
        commit = {"main": NEW, "v1": OLD, "refs/pr/3": OLD}.get(wanted[1], wanted[1])
        if wanted[2] in self.refused or not (self.root / commit / wanted[2]).is_file():
            return httpx2.Response(self.refused.get(wanted[2], 404))
        content = (self.root / commit / wanted[2]).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        return httpx2.Response(200, headers=headers, content=content)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    served = Mirror(tmp_path / "remote")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    monkeypatch.setattr(hub, "_commits", {})
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(served)))
    yield served
    set_client_factory(default_client_factory)
    hub._snapshot.cache_clear()


@pytest.mark.parametrize("lists", [False, True])
def test_a_served_model_equals_its_folder_with_or_without_a_listing(mirror, model_folder, lists):
    source, mirror.lists = mirror.publish(NEW, model_folder("siglip")), lists
    if lists:
        (source / "trainer_state.json").write_text("{}")
    served, local = (Siglip(name=name) for name in ("owner/model", str(source)))
    image = Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 20).convert("RGB")
    assert served.fingerprint() == local.fingerprint()
    assert served.embed_text(["a person"]).equal(local.embed_text(["a person"]))
    assert served.encode([image])[0].layers[-1].values.equal(local.encode([image])[0].layers[-1].values)
    assert hub.revisions() == {"owner/model": NEW}


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", OLD])
def test_a_revision_chooses_the_weights_and_is_recorded_as_its_commit(mirror, model_folder, revision):
    old, new = (mirror.publish(commit, model_folder("siglip")) for commit in (OLD, NEW))
    (new / "model.safetensors").write_bytes(b"other weights")
    pinned = f"owner/model@{revision}"
    assert hub.weights_digest(pinned) == hub.weights_digest(str(old)) != hub.weights_digest("owner/model")
    assert hub.revisions() == {pinned: OLD, "owner/model": NEW}


def test_only_the_shards_of_a_part_are_fetched_and_none_for_the_settings(mirror):
    (source := mirror.root / NEW).mkdir(parents=True)
    shards = {"vision_tower.a": "model-1.safetensors", "decoder.b": "model-2.safetensors"}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in ("config.json", *shards.values()):
        (source / name).write_text(json.dumps({"name": name}))
    assert not list(hub.settings_folder("owner/model").glob("*.safetensors"))
    fetched = hub.locate("owner/model", "vision_tower").glob("*.safetensors")
    assert [path.name for path in fetched] == ["model-1.safetensors"]


@pytest.mark.parametrize("lists", [False, True])
def test_a_downloaded_model_needs_no_network(mirror, model_folder, lists):
    mirror.publish(NEW, model_folder("siglip"))
    mirror.lists = lists
    expected = hub.weights_digest("owner/model")
    hub._snapshot.cache_clear()
    mirror.online, mirror.requests = False, []
    assert hub.weights_digest("owner/model") == expected
    assert not (lists and mirror.requests)


def test_a_refusal_shows_the_hubs_own_message(mirror):
    with pytest.raises(InputError, match=r"Cannot get the model owner/other.*Ask the mirror's owner"):
        hub.locate("owner/other")
    with pytest.raises(InputError, match=r"Cannot get the data set owner/other.*Ask the mirror's owner"):
        hub.download("owner/other", ["*.parquet"], kind="dataset")


def test_a_server_fault_is_not_taken_for_a_file_that_the_model_lacks(mirror, model_folder):
    mirror.publish(NEW, model_folder("siglip"))
    mirror.refused = {"preprocessor_config.json": 500}
    with pytest.raises(InputError, match="500"):
        hub.locate("owner/model")


def test_a_dry_run_downloads_no_weights_to_identify_them(mirror, model_folder):
    source = mirror.publish(NEW, model_folder("siglip"))
    with hub.dry_run():
        assert NEW in hub.weights_digest("owner/model")
    assert not any(path.endswith(".safetensors") for path in mirror.requests)
    expected = hub.weights_digest("owner/model")
    with hub.dry_run():
        assert hub.weights_digest("owner/model") == hub.weights_digest(str(source)) == expected
