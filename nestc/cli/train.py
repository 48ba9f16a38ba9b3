"""`nestc train`."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from nestc.cli import train_options as options
from nestc.cli.launch import local_ranks, run_job
from nestc.cli.machines import compile_for, job_clusters, kind_of
from nestc.cli.options import (
    AsJson,
    Device,
    Header,
    JobClusterFile,
    PlanFile,
    ProgramFile,
    Quote,
    Ranks,
    Settings,
    overrides,
    text_options,
)
from nestc.cli.output import check_writable, count, show, show_note
from nestc.cli.viz import draw_trace, trace_file
from nestc_runtime.checkpoints.series import refuse_as_run
from nestc_runtime.data.paths import local_files
from nestc_runtime.errors import NestError
from nestc_runtime.job.folder import Report
from nestc_runtime.job.tasks import KEEP, Training
from nestc_runtime.plan.timeline.breakdown import Breakdown


def train(
    file: ProgramFile,
    data: options.Data = None,
    epochs: options.Epochs = 1,
    shuffle: options.Shuffle = False,
    new_only: options.NewOnly = False,
    follow: options.Follow = False,
    restart_data: options.RestartData = False,
    held_out: options.Eval = None,
    eval_every: options.EvalEvery = None,
    keep_best: options.KeepBest = None,
    patience: options.Patience = None,
    checkpoint: options.Checkpoints = None,
    save_every: options.SaveEvery = None,
    keep: options.Keep = None,
    incremental: options.Incremental = False,
    resume_from: options.ResumeFrom = None,
    warm_start: options.WarmStart = None,
    log: options.Log = None,
    tensorboard: options.TensorBoard = None,
    trace: options.Trace = None,
    header: Header = None,
    quote: Quote = None,
    ranks: Ranks = None,
    seed: options.Seed = 0,
    device: Device = "auto",
    timeout: options.Timeout = None,
    plan: PlanFile = None,
    cluster: JobClusterFile = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Compile a program, train it, and report its loss and metrics."""
    options.check_together(locals())
    from nestc_dsl import load

    processes = local_ranks(ranks)
    save_steps, save_seconds = options.period("save_every", save_every)
    eval_steps, eval_seconds = options.period("eval_every", eval_every)
    task = Training(
        *(data, held_out, epochs, seed, shuffle),
        checkpoints=_text(checkpoint),
        save_steps=save_steps,
        save_seconds=save_seconds,
        keep=keep or KEEP,
        restart_data=restart_data,
        tensorboard=_text(tensorboard),
        log=_text(log),
        eval_steps=eval_steps,
        eval_seconds=eval_seconds,
        patience=patience,
        warm_start=_text(warm_start),
        resume_from=resume_from,
        incremental=incremental,
        new_only=new_only or follow,
        follow=follow,
        **text_options(header, quote),
    )
    program = load(file, overrides(settings))
    if keep_best is not None:
        metric, best_is = options.best_metric(keep_best, program)
        task = replace(task, keep_best=metric, best_is=best_is)
    read = [file, plan, cluster, *_check_early(task)]
    for written in (trace, log):
        check_writable(written, read)
    packages = compile_for(job_clusters(cluster, processes, device), program, plan)
    if data is None:
        show_note("there is no --data, so this trains on generated data")
    if (held_out or eval_every) and not program.metrics:
        show_note("the program has no `metric`, so --eval is not read")
    with trace_file(trace) as traced:
        task = replace(task, trace=_text(traced))
        if not (report := run_job(file, packages, task, processes, device, timeout)):
            return
        package = packages[kind_of(report["device"])]
        if trace and traced and traced != trace:
            draw_trace(traced, trace, program, package)
    fields = report | {"generated": data is None, "schedule": package.summary}
    show(_summary(package.name, report, task), fields, as_json)


def _text(path: Path | None) -> str | None:
    return None if path is None else str(path.expanduser())


def _check_early(task: Training) -> list[Path]:
    """These mistakes need not wait for torch. Gives the data's files."""
    files = local_files(task.data, show_note, task.follow) if task.data else []
    files += local_files(task.eval, show_note) if task.eval else []
    if task.checkpoints is not None:
        refuse_as_run(Path(task.checkpoints))
    if task.tensorboard is not None and not importlib.util.find_spec("tensorboard"):
        raise NestError("--tensorboard needs TensorBoard: pip install tensorboard")
    return files


def _summary(name: str, report: Report, task: Training) -> str:
    done = f"{count(report['steps'], 'step')}, {count(report['samples'], 'sample')}"
    time = f"{report['seconds']:.1f} s"
    if report["resumed_at"]:
        time += f" since resuming at step {report['resumed_at']:,}"
    lines = [f"trained {name} on {count(report['ranks'], 'rank')}: {done}, {time}"]
    metrics = report["metrics"]
    width = max(map(len, ["loss", *metrics]))
    if report["loss"] is not None:
        lines.append(f"  {'loss':{width}}  {report['loss']:.4f}  (last step)")
    source = "" if task.data or task.eval else "  (held-out generated data)"
    lines += [f"  {key:{width}}  {value:.4f}{source}" for key, value in metrics.items()]
    if report.get("stopped_early") and task.patience:
        lines.append(f"stopped early, after {count(task.patience, 'evaluation')} with no new best")
    if best := report.get("best"):
        score = f"{task.keep_best} {best['metrics'][task.keep_best]:.4f}"
        lines.append(f"{task.checkpoints}/best is step {best['step']:,}, with {score}")
    lines += [f"given up: {text}" for text in report.get("given_up", ())]
    if "trace" in report:
        traced = Breakdown.from_json(report["trace"])
        lines += [f"a traced step takes {traced.step_ms:,.2f} ms:", str(traced)]
    return "\n".join(lines)
