"""The steps of a run, from a parsed config to a finished run folder. Every rank goes through all of them.

By default the backbone is frozen and runs once for each image. The head is fitted in closed form on those features,
as a linear probe, and a few epochs of gradient descent then try to improve on it.

What happens inside `trainer.fit` is the same as under a Trainer of your own. `TransferLearningModel` defines the step
and lists its callbacks, and `ImageDataModule` makes the batches. The callbacks that are added here only look after the
run: they choose the model to save, write the folder, and let training stop and resume.
"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytorch_lightning as pl
import torch

from finetune import run_folder
from finetune.config.run import RunConfig
from finetune.config.serialize import to_yaml
from finetune.errors import TrainingError
from finetune.model.engine import is_large_job
from finetune.run_folder import Run
from finetune.runs import build, finalize, folder
from finetune.runs.assessment import Assessment
from finetune.runs.auto_backbone import choose_backbone
from finetune.runs.checkpointing import LastCheckpoint, SeededSteps, StopRequests
from finetune.runs.idle_settings import warn_of_idle_settings
from finetune.runs.loggers import MetricsCSV
from finetune.runs.model_selection import ModelSelection
from finetune.runs.progress import EpochProgress
from finetune.runs.recorder import RunRecorder
from finetune.runs.resume import ResumeState
from finetune.runs.time_budget import TimeBudget, check_time_budget
from finetune.runs.trainer import build_fit_trainer, train_in_bf16_if_fast
from finetune.training import evaluation, lightning_compat
from finetune.training.callbacks.monitor import NotFiniteError
from finetune.training.datamodule import ImageDataModule, global_seed
from finetune.training.module import TransferLearningModel
from finetune.training.unlabelled import list_unlabelled
from finetune.utils import distributed, launcher
from finetune.utils.console import note
from finetune.utils.signals import Stopped
from finetune.utils.units import parse_seconds

# In pixels. On a CPU, torch's bf16 gives a wrong gradient for a strided convolution whose input has shrunk to 1 x 1.
_SMALLEST_SIDE_FOR_BF16 = 48
_ENOUGH_IMAGES_FOR_BF16 = 10_000  # a large job at any such size, so no more are listed to find that out


def fit(config: RunConfig, device: torch.device, changed: Sequence[str], stops: StopRequests, started: float) -> Run:
    """Train a model, and write its run folder.

    Args:
        config: What to do.
        device: The device of this process.
        changed: For a resumed run, the keys in which `config` differs from the stored one.
        stops: The handler of SIGINT and SIGTERM.
        started: The `time.perf_counter()` reading from which the run's time and its budget count.
    """
    with ExitStack() as stack:
        # 1. Build the Trainer, and join the other ranks.
        metrics_csv = MetricsCSV()
        trainer = build_fit_trainer(config, device, metrics_csv)
        if trainer.world_size > 1:
            trainer.strategy.setup_environment()
            stack.enter_context(launcher.together())

        # 2. List the images, and claim the run folder. No image is read yet.
        data = build.build_datamodule(config)
        out = distributed.on_rank_zero(lambda: stack.enter_context(_open_folder(config, data)))
        stack.enter_context(_saying_how_to_resume(out, config, stops))
        metrics_csv.folder = out

        # 3. Build the model: a pretrained one, or an empty one for a checkpoint's weights.
        resume_state = ResumeState.find(config, out, changed)
        budget = None if config.time_budget is None else parse_seconds(config.time_budget, "time_budget")
        if config.model.backbone == "auto" and resume_state:
            config.model.backbone = resume_state.architecture.backbone.name
            if isinstance(data, ImageDataModule) and not data.settings.given_size:
                data.settings.image_size = resume_state.architecture.image_size or "auto"
                data.settings.image_scale = 1.0
        elif config.model.backbone == "auto":
            if "model" not in config.user_classes:  # a wrong setting is refused before the ranking takes its minutes
                config.model.validate()
            winner = choose_backbone(config.model, data, trainer, budget)
            config.model.backbone = winner.backbone if winner else None
            if winner:
                assert isinstance(data, ImageDataModule)
                data.settings.image_scale = winner.image_scale
            pl.seed_everything(verbose=False)  # back to the run's seed, as if the backbone had been named
        model = resume_state.build_model(data) if resume_state else build.build_model(config, data)
        _complete_trainer(trainer, config, model, data, out)
        if config.model.engine == "fp32":
            model.settings.engine = "fp32"  # a subclass's constructor may not take that option
        elif _suits_bf16(model, data, resume_state):
            train_in_bf16_if_fast(trainer, config)

        # 4. Add the run's callbacks. They come before the module's own, so that `ModelSelection` scores the probe
        # before `LinearProbe` rescales it, and copies the averaged weights before `EMA` swaps them out again.
        recorder = RunRecorder(config, out, model, trainer, metrics_csv, resume_state, started)
        stack.enter_context(recorder.user_loggers.reporting_failure())
        selection = ModelSelection(model, metrics_csv, keeps_last=config.keep == "last")
        last_checkpoint = LastCheckpoint(model, out / run_folder.LAST, stops)
        saves_checkpoints = config.trainer["enable_checkpointing"] is not False
        shows_bars = config.trainer["enable_progress_bar"] is not False and trainer.progress_bar_callback is None
        seed = data.split_seed if isinstance(data, ImageDataModule) else global_seed()
        callbacks: list[pl.Callback] = [recorder, SeededSteps(seed), selection, EpochProgress(model, shows_bars)]
        if saves_checkpoints:
            callbacks.append(last_checkpoint)
        if budget and config.data.epoch_batches:
            note("time_budget: following its plan in data.epoch_batches. To plan anew, set that to null.")
        elif budget:
            check_time_budget(trainer, data)
            assert isinstance(data, ImageDataModule)
            data.has_time_budget = True
            callbacks.append(TimeBudget(model, data, budget, started, config.report, recorder.update_config))
        if resume_state:
            callbacks.insert(0, resume_state)
            resume_state.announce(trainer)
        lightning_compat.prepend_callbacks(trainer, callbacks)
        recorder.timer.end_phase("starting")

        # 5. Train. This decodes the images, fills the cache, fits the linear probe, and runs the epochs.
        open_loaders = stack.enter_context(ExitStack())
        if not isinstance(data, ImageDataModule):
            open_loaders.enter_context(lightning_compat.delaying_teardown(data))
        try:
            trainer.fit(
                model, datamodule=data, ckpt_path=resume_state.path if resume_state else None, weights_only=True
            )
        except NotFiniteError as error:
            raise TrainingError(f"{error}\n{recorder.save_last_good_model(selection)}".strip()) from error
        finally:
            lightning_compat.stop_loader_workers(trainer)
        model.to(trainer.strategy.root_device)  # Lightning has moved it to the CPU
        recorder.record_start()  # for a run without epochs
        if saves_checkpoints and not distributed.on_rank_zero(last_checkpoint.path.exists):
            last_checkpoint.save()
        recorder.timer.end_phase("epochs")

        # 6. Choose the best weights on validation, cross-validate a linear probe, and calibrate. A probe is then
        # refitted with the held-out images included, so its validation metrics are from before that.
        best = selection.finish()
        warn_of_idle_settings(config, model, best)
        validation = evaluation.predict_validation(trainer, model)
        open_loaders.close()
        assessment = Assessment(model, recorder.summary, validation)
        cross_validated = assessment.cross_validate(selection)
        finalize.finalize_model(model, best, None if assessment.find_teacher_leak() else validation, cross_validated)
        if config.report and isinstance(data, ImageDataModule):  # `report: false` also leaves out `predict --unknown`
            model.ood_detector = finalize.fit_ood_detector(model, data)

        # 7. Save the model. The run is whole before any test image is touched.
        recorder.save_model(best, selection.metric)
        if saves_checkpoints:
            trainer.save_checkpoint(out / run_folder.BEST, weights_only=True)
        assessment.record_validation(best)
        recorder.timer.end_phase("solving and saving")
        recorder.summary.write(best, selection.initial, "testing")

        # 8. Test.
        if _has_test_images(data):
            trainer.test(model, datamodule=data, verbose=False)
            model.to(trainer.strategy.root_device)
            assessment.record_test()
            recorder.timer.end_phase("testing")
            recorder.summary.write(best, selection.initial, "testing")

        # 9. Write the report, and choose the next steps.
        if config.report and isinstance(data, ImageDataModule):
            assessment.write_report(resume_state.path.parent.parent if resume_state else None)
            recorder.timer.end_phase("the report")
        elif config.report:
            note(f"There is no report, as {type(data).__name__} does not say which images it serves.")
        assessment.record_next_steps()
        recorder.summary.mark_finished()
        recorder.user_loggers.log_success(recorder.summary.content)
        return Run(out, recorder.summary.content)


@contextmanager
def _open_folder(config: RunConfig, data: pl.LightningDataModule) -> Iterator[Path]:
    if config.resume:
        opened = folder.reopen(Path(config.resume).expanduser())
    else:
        config_text = to_yaml(config.to_stored())
        train_source = data.sources.given["train"] if isinstance(data, ImageDataModule) else None
        path = Path(config.out).expanduser() if config.out else folder.make_new(train_source)
        opened = folder.claim(path, config_text)
    with opened as out:
        yield out


@contextmanager
def _saying_how_to_resume(out: Path, config: RunConfig, stops: StopRequests) -> Iterator[None]:
    try:
        yield
    except (Stopped, Exception) as error:
        # The signal may have ended a loader worker that was just starting. Then that error is how the stop arrives.
        if not stops.received or isinstance(error, TrainingError):
            raise
        if out.parent.name.startswith(run_folder.FOLDS):  # a fold is resumed through its run
            raise
        command = ["finetune", "fit", "--resume", str(out)]
        if config.folds:
            command += ["--folds", str(config.folds)]
        if config.user_classes:
            command.append("--trust_code")
        note(f"Stopped. To resume: {shlex.join(command)}")
        raise


def _complete_trainer(
    trainer: pl.Trainer, config: RunConfig, model: TransferLearningModel, data: pl.LightningDataModule, out: Path
) -> None:
    """Give the Trainer the settings that depend on the model and the folder."""
    if config.trainer["max_epochs"] is None and trainer.max_steps == -1:  # `fast_dev_run` sets max_steps too
        lightning_compat.set_max_epochs(trainer, build.choose_max_epochs(model, data, trainer))
    if not config.trainer["default_root_dir"]:
        lightning_compat.set_default_root_dir(trainer, str(out))
    lightning_compat.disable_hyperparameter_logging(model)  # the loggers get the run's whole config instead


def _suits_bf16(model: TransferLearningModel, data: pl.LightningDataModule, resume_state: ResumeState | None) -> bool:
    """Tell whether a run trains enough for bf16 to matter, with none of the user's code that could expect fp32."""
    if resume_state:
        return resume_state.run_state.get("precision") == "bf16-mixed"
    is_ours = type(model) is TransferLearningModel and not model.architecture.backbone.is_own_code
    if not is_ours or not model.freeze_plan.trains_backbone or not isinstance(data, ImageDataModule):
        return False
    settings = data.settings
    inherited_size = model.architecture.image_size if settings.image_scale == 1 else None
    size = settings.given_size or inherited_size or model.freeze_plan.structure.native_size
    smallest_scale = min([1, *(step.scale for step in settings.progressive)])
    if not settings.given_size:
        smallest_scale *= settings.image_scale
    if min(size) * smallest_scale < _SMALLEST_SIDE_FOR_BF16:
        return False
    unlabelled = list_unlabelled(model.settings.distill, limit=_ENOUGH_IMAGES_FOR_BF16)
    return is_large_job(model, len(data.sources.listing("train").images) + len(unlabelled), size)


def _has_test_images(data: pl.LightningDataModule) -> bool:
    if isinstance(data, ImageDataModule):
        return data.sources.has("test")
    return lightning_compat.defines_hook(data, "test_dataloader")
