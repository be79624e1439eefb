from bodhi_exp.core import hub


def test_a_snapshot_with_only_its_weights_is_completed_once_at_its_own_revision(tmp_path, monkeypatch):
    (snapshot := tmp_path / "0123abc").mkdir()
    (snapshot / "model.safetensors").touch()
    fetched = []

    def snapshot_download(name, revision, allow_patterns, local_files_only):
        if not local_files_only:
            fetched.append(revision)
            (snapshot / "config.json").write_text("{}")
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path / "marks")
    (tmp_path / "marks").mkdir()
    for _ in range(2):
        assert (hub._snapshot.__wrapped__("owner/model", "") / "config.json").is_file()
    assert fetched == ["0123abc"]
