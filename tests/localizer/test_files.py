"""Model files, and backbones that are loaded from folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import structlearn as sl
from structlearn.errors import FileFormatError, InputError
from structlearn.io.model_file import ModelFile, write_model_file
from structlearn.tasks.imaging.backbone import Backbone
from tests.localizer.scenes import scenes, small_backbone

RELEASED = Path(__file__).parents[1] / "released"


def load(path, kind):
    return sl.Localizer.load(path, backbone=small_backbone(seed=1) if kind == "cells" else None)


def test_a_loaded_model_predicts_and_saves_the_same(models, kind, tmp_path):
    models[kind].save(tmp_path / "a")
    loaded, images = load(tmp_path / "a", kind), scenes(3, seed=1)[0]
    assert np.array_equal(loaded.predict(images), models[kind].predict(images))
    loaded.save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(("kind", "version"), [("windows", 1), ("cells", 1), ("windows", 2)])
def test_released_models_predict_the_same(kind, version, tmp_path):
    load(RELEASED / f"localizer-{kind}-v{version}.safetensors", kind).save(tmp_path / "newest")
    localizer = load(tmp_path / "newest", kind)
    expected = json.loads((RELEASED / f"localizer-{kind}-v{version}.json").read_text())
    assert (localizer.evaluate_mean_box(*scenes(1)) is None) == (version == 1)
    found = localizer.detect(RELEASED / "localizer-scene.png", top=2)
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=0.05)
    np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-3)
    assert localizer.label == expected["label"]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("windows", {"model": "trees"}, "its model is 'trees'"),
        ("windows", {"sizes": [1e-6]}, "'sizes' are"),
        ("windows", {"sizes": [0.1] * 1000}, "'sizes' are"),
        ("windows", {"aspects": []}, "'aspects' are"),
        ("windows", {"aspects": ["1"]}, "'aspects' are"),
        ("windows", {"settings": {"label": 3}}, "label"),
        ("windows", {"weight": np.zeros((36, 8, 7), "f")}, "'weight' is float32 of shape"),
        ("windows", {"prior": np.full(7, np.nan, "f")}, "not finite"),
        ("windows", {"mean_box": [0.5, 0.5, 0.2, 0.9]}, "mean box is empty"),
        ("windows", {"mean_box_weight": -1.0}, "has the weight"),
        ("cells", {"image_size": 10**9}, "image size"),
        ("cells", {"largest": [-1.0, 0.5]}, "'largest' are"),
        ("cells", {"weight": np.zeros((9, 3, 3), "f")}, "'weight' is float32 of shape"),
        ("cells", {"signature": np.ones(8, "f")}, "not the one it was trained with"),
    ],
)
def test_shapes_and_details_are_checked(models, tmp_path, kind, change, message):
    models[kind].save(path := tmp_path / "model")
    file = ModelFile(path, "localizer", 2)
    arrays = {name: change.get(name, array) for name, array in file.arrays.items()}
    details = {name: change.get(name, value) for name, value in file.details.items()}
    write_model_file(path, "localizer", 2, arrays, details)
    with pytest.raises(FileFormatError, match=message):
        load(path, kind)


def test_other_files_are_refused(models, tmp_path):
    models["windows"].save(path := tmp_path / "model")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FileFormatError, match="cut short"):
        sl.Localizer.load(path)
    for kind, version, message in ("tagger", 1, "not a localizer"), ("localizer", 3, "newer"):
        write_model_file(path, kind, version, {}, {})
        with pytest.raises(FileFormatError, match=message):
            sl.Localizer.load(path)


def test_a_module_must_be_given_again(models, tmp_path):
    models["cells"].save(tmp_path / "model")
    with pytest.raises(FileFormatError, match="backbone=module"):
        sl.Localizer.load(tmp_path / "model")
    with pytest.raises(FileFormatError, match="the backbone does not fit"):
        sl.Localizer.load(tmp_path / "model", backbone=nn.Sequential(nn.Conv2d(3, 9, 2)))


def pretrained(folder, family="Dinov2WithRegisters"):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    if family == "ResNet":
        sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    config = getattr(transformers, f"{family}Config")(image_size=16, **sizes)
    getattr(transformers, f"{family}Model")(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["Dinov2WithRegisters", "ViT", "CLIPVision", "ResNet"])
def test_pretrained_families_give_a_map_of_their_patches(tmp_path, family):
    backbone = Backbone(pretrained(tmp_path, family), 32)
    assert backbone(torch.zeros(2, 3, 32, 32, dtype=torch.uint8)).shape == (2, 16, 8, 8)


def test_a_pretrained_backbone_is_named_and_checked(tmp_path):
    folder, (images, boxes) = pretrained(tmp_path / "net"), scenes(6)
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5]}')
    localizer = sl.Localizer(folder, image_size=32).fit(images, boxes)
    localizer.save(model := tmp_path / "model")
    assert ModelFile(model, "localizer", 2).arrays.keys() == {"weight", "bias", "signature"}
    assert localizer.model_.backbone._mean == [0.5] * 3
    assert np.array_equal(sl.Localizer.load(model).predict(images), localizer.predict(images))

    moved = shutil.move(folder, tmp_path / "moved")
    with pytest.raises(InputError, match="cannot be loaded"):
        sl.Localizer.load(model)
    assert sl.Localizer.load(model, backbone=moved).score(images, boxes) == 1
    with pytest.raises(FileFormatError, match="not the one it was trained with"):
        sl.Localizer.load(model, backbone=pretrained(tmp_path / "other"))


def test_a_fine_tuned_backbone_is_in_the_file(tmp_path):
    images, boxes = scenes(4)
    settings = {"C": 1, "image_size": 32, "finetune_passes": 6, "finetune_lr": 1e-5}
    localizer = sl.Localizer(pretrained(tmp_path / "net"), **settings).fit(images, boxes)
    localizer.save(tmp_path / "model")
    found = sl.Localizer.load(tmp_path / "model").detect(images[0])
    assert np.array_equal(found.score_map, localizer.detect(images[0]).score_map)
    original = Backbone(tmp_path / "net", 32).signature("cpu")
    assert not torch.equal(original, localizer.model_.backbone.signature("cpu"))


def test_a_backbone_runs_neither_its_own_code_nor_a_pickle(tmp_path):
    folder = pretrained(tmp_path / "net")
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        Backbone(folder, 32)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(InputError, match="cannot be loaded"):
        Backbone(folder, 32)
    assert not (tmp_path / "ran").exists()
