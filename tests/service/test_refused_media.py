"""A model whose media is not served says why, on every route."""

import json
import shutil

import pytest

from tests.render import conformance
from tests.support.media import image, image_part, user
from tests.support.service import Refused, service


@pytest.mark.parametrize("route", ["turns", "v1/chat/completions"])
async def test_the_refusal_names_the_model(tmp_path, route):
    model = shutil.copytree(conformance.model("smolvlm"), tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"model_type": "phi4mm"}))
    async with service(f"unix:{tmp_path}/none", tmp_path / "data", model, ready=False) as api:
        body = {"parent": None, "messages": [user(image_part(image()))]}
        with pytest.raises(Refused, match="Phi-4-multimodal is served for text only") as refused:
            await api.call("POST", f"/rollouts/{await api.create()}/{route}", body)
    assert refused.value.param == "messages[0].content[0]"
