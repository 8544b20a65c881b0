"""The released interface. A program that was written against it must keep working, so nothing is taken out of here.

The tests use public names only, and allow additions.
"""

import inspect
import json
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from kit import ROOT, TINY, make_table, rows

import finetune

# Each callable's arguments. Those before a `*` can be given by position, and those with a `!` have no default.
SIGNATURES = {
    "fit": "train * backbone config data model trainer",
    "load": "path! * device trust_code backbone",
    "freeze": "net! train_bn trainable frozen bn_stats",
    "frozen": "net! train_bn",
    "unfreeze": "net!",
    "Classifier.predict": "self! images! batch_size * tta min_confidence unknown",
    "Classifier.stream": "self! images! batch_size * tta min_confidence unknown",
    "Classifier.answers": "self! outputs!",
    "Prediction": "path! label! confidence! status! error probabilities labels values",
    "Run": "path! summary!",
    "ImageDataModule": "train val test * task table nested balance pixel_range image_size image_scale batch_size "
    "epoch_batches augment flip views mixup cutmix progressive num_workers seed",
    "TransferLearningModel": "backbone classes * task pretrained init_from train_bn freeze head cache cache_limit loss "
    "label_smoothing loss_weight extra_losses distill optimizer scheduler scheduler_interval rates lora ema compile",
    "TransferLearningModel.features": "self! images!",
    "TransferLearningModel.load_from_checkpoint": "checkpoint_path! map_location * trust_code",
    "DistillSettings": "teacher weight temperature trust_code",
    "FreezeSettings": "trainable frozen last_blocks stages bn_stats",
    "HeadSettings": "hidden activation dropout norm pooling features solve class_path init_args",
    "LoraSettings": "targets rank alpha",
    "LossTerm": "name! loss! weight",
    "RateSettings": "backbone layer_decay multipliers warmup",
    "SizeStep": "epoch! scale batch_size",
    "Stage": "epoch! trainable last_blocks",
    "TableSettings": "images path label group split delimiter",
}
BASE_CLASSES = {
    "Classifier": torch.nn.Module,
    "ImageDataModule": pl.LightningDataModule,
    "TransferLearningModel": pl.LightningModule,
    "InputError": ValueError,
    "TrainingError": RuntimeError,
}

# Each config key, which is also a flag of `finetune fit`, with the values that it is known to take.
CONFIG_KEYS = {
    "out": ["elsewhere"],
    "seed_everything": [1],
    "time_budget": ["10m"],
    "restart_epoch": [True],
    "report": [False],
    "ckpt_path": ["last.ckpt"],
    "format_version": [1],
    "data.train": ["photos"],
    "data.val": [0.15, 0, "held-out"],
    "data.test": ["later"],
    "data.task": ["auto", "multiclass", "multilabel", "regression"],
    "data.table.images": ["pictures"],
    "data.table.path": ["file", 0],
    "data.table.label": ["kind", 1, ["red", "blue"]],
    "data.table.group": ["patient"],
    "data.table.split": ["side", False],
    "data.table.delimiter": [";"],
    "data.nested": ["top", "path"],
    "data.balance": ["none", "weights", "sampling"],
    "data.pixel_range": ["auto", None, [0, 4095]],
    "data.image_size": ["auto", 64, [32, 48]],
    "data.image_scale": [0.5],
    "data.batch_size": ["auto", 8],
    "data.epoch_batches": [[3, 4]],
    "data.augment": ["auto", "none", "flip", "light", "medium", "strong"],
    "data.flip": [False],
    "data.views": ["auto", None, 2],
    "data.mixup": [0.2],
    "data.cutmix": [1.0],
    "data.progressive": [[{"epoch": 0.5, "scale": 0.5, "batch_size": 64}]],
    "data.num_workers": ["auto", 2],
    "data.seed": [3],
    "model.backbone": ["auto", "resnet18", "torchvision/resnet18", "hf/facebook/dinov2-small"],
    "model.pretrained": [False, "weights.pt"],
    "model.init_from": ["earlier"],
    "model.train_bn": [True],
    "model.freeze.trainable": ["all", ["layer4"]],
    "model.freeze.frozen": [["layer4.0"]],
    "model.freeze.last_blocks": [2, 0.5],
    "model.freeze.stages": [[{"epoch": 1, "trainable": ["layer3"], "last_blocks": 2}]],
    "model.freeze.bn_stats": [True],
    "model.head.hidden": [[256, 32]],
    "model.head.activation": ["gelu"],
    "model.head.dropout": [0.5],
    "model.head.norm": ["batch", "layer", "none"],
    "model.head.pooling": ["auto", "avg", "max", "avgmax", "token"],
    "model.head.features": ["auto", "last", "all"],
    "model.head.solve": ["auto", False],
    "model.head.class_path": ["kit.OwnHead"],
    "model.head.init_args": [{"scale": 2.0}],
    "model.cache": ["auto", False],
    "model.cache_limit": ["5GB"],
    "model.loss": [{"class_path": "torch.nn.MultiMarginLoss"}],
    "model.label_smoothing": [0.1],
    "model.loss_weight": [0.5],
    "model.extra_losses": [[{"name": "margin", "loss": "torch.nn.MultiMarginLoss", "weight": 0.5}]],
    "model.distill.teacher": ["teacher"],
    "model.distill.weight": [0.5],
    "model.distill.temperature": [4.0],
    "model.distill.trust_code": [True],
    "model.optimizer": [{"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}],
    "model.scheduler": [
        "cosine",
        "constant",
        {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 5}},
    ],
    "model.scheduler_interval": ["auto", "epoch", "step"],
    "model.rates.backbone": ["auto", 0.1],
    "model.rates.layer_decay": [0.8],
    "model.rates.multipliers": [{"layer4": 2.0}],
    "model.rates.warmup": [0.1],
    "model.lora.targets": ["all", ["blocks.11"]],
    "model.lora.rank": [4],
    "model.lora.alpha": [8.0],
    "model.ema": [0.99],
    "model.compile": [True],
    "trainer.accelerator": ["cpu"],
    "trainer.devices": ["auto"],
    "trainer.max_epochs": [7],
}
RECIPES = ["best", "classic", "demo", "distill", "finetune", "gpu", "lora", "multilabel", "stages"]
EXTRAS = ["heic", "mlflow", "onnx", "tensorboard"]

# Together, these use every command and every flag that is not a config key.
MINIATURE = "--model.backbone test_resnet --model.pretrained false --data.image_size 32"
TABLE = (
    "--data.table.images set --data.table.path id --data.table.label colours --data.table.group scene "
    "--data.table.split false --data.table.delimiter + --data.task multilabel --data.nested top --data.pixel_range auto"
)
COMMAND_LINES = [
    "--help",
    "--version",
    f"demo --out demo {MINIATURE} --report false --trainer.max_epochs 0",
    f"fit --data.train photos --out new {MINIATURE} --model.optimizer.lr 0.01 -c multilabel",
    "fit --resume run",
    "validate run --data.val photos --trust_code",
    "test run --data.test photos --trust_code",
    "test --ckpt_path run/checkpoints/last.ckpt --data.test photos",
    "predict run photos --output out.csv --batch_size 4 --top_k 2 --tta --min_confidence 0.5 --unknown --device cpu",
    "predict run photos/red photos/blue/1-0.png --output out.jsonl --trust_code",
    "check photos --data.val more --data.test most --output found.json --json",
    "check photos --strict",
    f"check set/colours.csv {TABLE}",
    "rank photos --backbones test_resnet test_vit --time_budget 1m --data.image_size 32 --model.pretrained false "
    "--model.cache_limit 1GB --seed 1 --output rank.json --device cpu",
    f"rank set/colours.csv {TABLE} --backbones test_resnet --data.image_size 32 --model.pretrained false",
    "report run --trust_code",
    "export run --format pt2 --output model.pt2 --images photos/red --trust_code",
    "layers test_resnet --all",
]

RUN_FILES = (
    "config.yaml model.json model.safetensors checkpoints/last.ckpt checkpoints/best.ckpt metrics.csv summary.json "
    "images.csv report.html scored.csv mistakes.csv suspect_labels.csv training_batch.jpg"
)
COLUMNS = {
    "images.csv": "path label split digest",
    "scored.csv": "path split label predicted confidence probabilities",
    "mistakes.csv": "path split label predicted confidence",
    "suspect_labels.csv": "path given_label suggested_label score",
    "metrics.csv": "epoch train_loss val_accuracy val_balanced_accuracy val_log_loss val_loss grad_norm "
    "images_per_second lr_head peak_memory_mb",
}
SUMMARY_KEYS = (
    "format_version status task metric backbone licence classes train.images kept frozen_tensors_verified temperature "
    "val.images val.method val.accuracy val.balanced_accuracy val.log_loss val.joined "
    "test.images test.method test.accuracy test.balanced_accuracy test.log_loss "
    "start.images start.accuracy start.balanced_accuracy start.log_loss blocks unfreezes skipped seconds phases "
    "versions.python versions.finetune-vision versions.torch versions.torchvision versions.pytorch-lightning "
    "versions.timm versions.transformers versions.pillow "
    "hardware.device hardware.processes hardware.machine hardware.system hardware.cores"
)
CHECK_KEYS = (
    "format_version task images classes sizes pixel_range problems warnings unreadable missing no_label not_an_image "
    "empty_class_folder duplicates conflicts leaks label_variants unknown_class rare_classes absent_classes"
)
RANK_KEYS = "backbone score interval images images_per_second parameters licence note"


def look_up(settings, key):
    for name in key.split("."):
        settings = settings[name]
    return settings


def header(path):
    return Path(path).read_text(encoding="utf-8").splitlines()[0].split(",")


def absent(names, present):
    return [name for name in names.split() if name not in present]


def contains(whole, part):
    """Whether a parsed setting holds the given one. Parsing may add defaults to it."""
    if isinstance(part, dict):
        return all(contains(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return all(contains(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


def test_every_name_is_exported():
    released = {name.partition(".")[0] for name in (*SIGNATURES, *BASE_CLASSES)}
    assert released <= set(finetune.__all__)
    assert finetune.__version__[0].isdigit()


@pytest.mark.parametrize("name", BASE_CLASSES)
def test_a_class_keeps_its_base(name):
    assert issubclass(getattr(finetune, name), BASE_CLASSES[name])


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_callable_keeps_its_arguments(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(finetune, owner), method) if method else getattr(finetune, owner)
    parameters = inspect.signature(function).parameters
    arguments = SIGNATURES[name].replace("!", "")
    assert absent(arguments.replace("*", ""), parameters) == []

    positional = arguments.partition("*")[0].split()
    either_way = [each.name for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert either_way[: len(positional)] == positional

    named = [each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = {f"{each.name}!" for each in named if each.default is each.empty}
    assert required <= set(SIGNATURES[name].split())


def test_a_run_and_its_classifier_keep_their_attributes(run, other_photos):
    assert isinstance(run.path, Path)
    assert isinstance(run.summary, dict)
    classifier = finetune.load(run.path)
    assert classifier.classes == ["blue", "green", "red"]
    assert classifier.image_size == (32, 32)
    assert classifier.answers(classifier(torch.zeros(1, 3, 32, 32))).sum().item() == pytest.approx(1)

    path = other_photos / "red" / "1-0.png"
    prediction = next(classifier.stream([path]))
    assert prediction.path == str(path)
    assert prediction.label == "red"
    assert prediction.labels == ("red",)
    assert prediction.confidence == prediction.probabilities["red"]
    assert prediction.status == "ok"
    assert prediction.error is None
    assert prediction.values == {}


def test_the_module_and_the_datamodule_keep_their_attributes(photos):
    data = finetune.ImageDataModule(photos)
    assert data.classes == ["blue", "green", "red"]
    model = finetune.TransferLearningModel(classes=data.classes, head={"features": "last"}, **TINY).eval()
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model(images), model.fc(model.features(images)))
    torch.testing.assert_close(model(images), model.fc(model.feature_extractor(images)))


def test_fit_keeps_its_top_level_settings(photos):
    settings = {"out": "run", "seed_everything": 1, "time_budget": None, "report": False, "ckpt_path": None}
    first = finetune.fit(photos, model=TINY, data={"image_size": 32}, trainer={"max_epochs": 1}, **settings)
    assert finetune.fit(resume="run", restart_epoch=True).summary == first.summary


@pytest.mark.parametrize("way", ["flags", "config"])
@pytest.mark.parametrize("turn", range(max(map(len, CONFIG_KEYS.values()))))
def test_every_config_key_takes_its_values(turn, way, cli):
    given = {key: values[turn] for key, values in CONFIG_KEYS.items() if turn < len(values)}
    if way == "flags":
        args = [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in given.items()]
    else:
        config = {}
        for key, value in given.items():
            *sections, name = key.split(".")
            holder = config
            for section in sections:
                holder = holder.setdefault(section, {})
            holder[name] = value
        Path("config.yaml").write_text(yaml.safe_dump(config))
        args = ["--config", "config.yaml"]
    done = cli("fit", *args, "--print_config")
    assert done.status == 0, done.err
    parsed = yaml.safe_load(done.out)
    assert [key for key, value in given.items() if not contains(look_up(parsed, key), value)] == []


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_keeps_its_name(recipe, cli):
    assert cli("fit", "--config", recipe, "--print_config").status == 0


def test_the_extras_keep_their_names():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(EXTRAS) <= project["optional-dependencies"].keys()


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: line[:24])
def test_a_command_line_still_works(line, cli, run, photos, other_photos):
    shutil.copytree(run.path, "run")
    shutil.copytree(other_photos, "photos")
    for folder, number in (("more", 0), ("most", 1)):
        for path in photos.glob(f"*/0-{number}.png"):
            Path(folder, path.parent.name).mkdir(parents=True)
            shutil.copy(path, Path(folder, path.parent.name))
    table = rows(make_table(Path("set"), 12))
    lines = [f"{row['id']},{'red+warm' if row['red'] == '1' else 'cold'},{row['id']}" for row in table]
    Path("set/colours.csv").write_text("\n".join(["id,colours,scene", *lines]))
    done = cli(*shlex.split(line))
    assert done.status == 0, done.out + done.err


def test_a_run_folder_keeps_its_files_and_their_columns(run):
    assert [name for name in RUN_FILES.split() if not (run.path / name).is_file()] == []
    for name, columns in COLUMNS.items():
        assert absent(columns, header(run.path / name)) == [], name


def test_the_summary_keeps_its_keys(run):
    stored = json.loads((run.path / "summary.json").read_text(encoding="utf-8"))
    for key in SUMMARY_KEYS.split():
        section, _, name = key.rpartition(".")
        assert name in (stored[section] if section else stored), key
    assert absent("block parameters trains rate cached", stored["blocks"][0]) == []


def test_what_only_some_runs_write_keeps_its_names(fit, photos):
    shutil.copytree(photos, "photos")
    Path("photos/red/empty.png").touch()
    terms = [{"name": "margin", "loss": "torch.nn.MultiMarginLoss"}]
    flags = ["--model.freeze.last_blocks=1", "--model.extra_losses", terms, "--data.epoch_batches=[1]"]
    assert fit("--data.train=photos", "--data.val", photos, *flags, "--trainer.max_epochs=1").status == 0
    assert absent("path reason detail", header("run/skipped.csv")) == []
    assert absent("lr_backbone train_loss_labels train_loss_margin", header("run/metrics.csv")) == []
    stored = json.loads(Path("run/summary.json").read_text(encoding="utf-8"))
    assert absent("seen leaked", stored["val"]) == []
    assert stored["batches_per_epoch"] == [1]
    assert stored["skipped"] == {"unreadable": 1}


@pytest.mark.parametrize(
    ("task", "labels", "metrics"),
    [
        ("multilabel", ["red", "blue"], "mean_average_precision macro_f1 micro_f1 accuracy log_loss"),
        ("regression", ["price", "share"], "r2 mae rmse"),
    ],
)
def test_the_other_tasks_keep_their_metrics_and_columns(task, labels, metrics, fit, cli):
    table = make_table(Path("set"), 24)
    assert fit("--data.train", table, "--data.task", task, "--data.table.label", labels).status == 0
    assert absent(metrics, json.loads(Path("run/summary.json").read_text(encoding="utf-8"))["val"]) == []
    assert [name for name in metrics.split() if f"val_{name}" not in header("run/metrics.csv")] == []
    assert cli("predict", "run", "set", "--output=out.csv").status == 0
    assert absent(" ".join(labels), header("out.csv")) == []


def test_predictions_keep_their_columns(cli, run, other_photos):
    columns = "path label confidence status label_1 confidence_1 label_2 confidence_2 error"
    for output in ("out.csv", "out.jsonl"):
        assert cli("predict", run.path, other_photos, "--top_k=2", "--output", output).status == 0
    assert header("out.csv")[:4] == columns.split()[:4]
    assert header("out.csv")[-1] == "error"
    assert absent(columns, header("out.csv")) == []
    assert absent(columns, json.loads(Path("out.jsonl").read_text().splitlines()[0])) == []


def test_check_and_rank_keep_their_keys(cli, photos):
    assert absent(CHECK_KEYS, json.loads(cli("check", photos, "--json").out)) == []
    flags = ["--backbones=test_resnet", "--model.pretrained=false", "--data.image_size=32", "--output=rank.json"]
    assert cli("rank", photos, *flags).status == 0
    ranking = json.loads(Path("rank.json").read_text())
    assert ranking["metric"] == "accuracy"
    assert absent(RANK_KEYS, ranking["backbones"][0]) == []
