from tests.vlm.tiny import deep_vlm as vlm  # noqa: F401
