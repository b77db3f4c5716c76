import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

from robust_clip._src.errors import InputError, RunError

AWKWARD = 'it\'s $(touch hacked); `a` "b" %j\nEND\nx'
RECORDER = """#!{python} -S
import json, sys
with open({log!r}, "a") as log:
    print(json.dumps([sys.argv[1:], sys.stdin.read() if {stdin} else ""]), file=log)
sys.exit({code})
"""


@pytest.fixture
def launch(root, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(root / "launch")

    def run(script, *arguments):
        runpy.run_path(str(root / "launch" / f"{script}.py"))["main"](list(arguments))
        return capsys.readouterr().out

    return run


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Makes recording programs, on a PATH where no real gcloud or sbatch can be found."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("bash", "mkdir", "env", "nohup"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))

    def make(name, stdin=False, code=0):
        path, log = folder / name, tmp_path / f"{os.path.basename(name)}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            RECORDER.format(python=sys.executable, log=str(log), stdin=stdin, code=code)
        )
        path.chmod(0o755)
        return lambda: [json.loads(line) for line in log.read_text().splitlines()]

    return make


def shell(script, **environment):
    subprocess.run(["bash", "-c", script], check=True, env=os.environ | environment)
    assert not os.path.exists("hacked")


def test_slurm_runs_what_its_dry_run_prints_and_values_arrive_whole(launch, stand_in, root):
    sbatch, srun = stand_in("sbatch", stdin=True), stand_in("srun")
    arguments = [
        "sweep",
        f"--flagfile={root}/experiments/flags/cifar10.flags",
        f"--label={AWKWARD}",
    ]
    arguments += ["--workdir=100%", "--nodes=2", "--gpus_per_node=4", "--sbatch=--mem=8G"]
    launch("slurm", *arguments)
    shell(launch("slurm", *arguments, "--dry_run"))
    real, dry = sbatch()
    assert real == dry
    assert {"--requeue", "--array=0-11", "--gres=gpu:4", "--ntasks-per-node=4", "--mem=8G"} < set(
        real[0]
    )
    assert any(option.endswith("/100%%/slurm-%A_%a.out") for option in real[0])
    shell(real[1], SLURM_ARRAY_TASK_ID="5")
    assert {f"--label={AWKWARD}", "--model=resnet50", "--distributed", "--shard=5/12"} < set(
        srun()[0][0]
    )


def test_tpu_runs_what_its_dry_run_prints_and_values_arrive_whole(launch, stand_in, tmp_path):
    gcloud, remote = stand_in("gcloud"), stand_in(tmp_path / "robust_clip_env/bin/python")
    arguments = ["train", "--tpu=pod", "--zone=z", "--workdir=gs://b/run", f"--label={AWKWARD}"]
    launch("tpu", *arguments, "--noinstall")
    shell(launch("tpu", *arguments, "--noinstall", "--dry_run").split("\n# To follow")[0])
    (real, _), (dry, _) = gcloud()
    command = real.pop(5)
    assert command == dry[5]
    assert real == ["compute", "tpus", "tpu-vm", "ssh", "pod", "--zone=z", "--worker=all"]
    shell(command.removeprefix("--command=") + " wait")
    assert remote()[0][0][2:] == [
        "train",
        f"--label={AWKWARD}",
        "--workdir=gs://b/run",
        "--distributed",
    ]

    steps = [shlex.split(line) for line in launch("tpu", *arguments[:-1], "--dry_run").splitlines()]
    assert [steps[0][3], steps[1][4], steps[1][6], steps[2][4]] == ["wheel", "scp", "pod:", "ssh"]
    assert "[tpu,pretrained]" in steps[2][6] and "--user" not in steps[2][6]
    stand_in("gcloud", code=3)
    with pytest.raises(RunError, match="exit code 3"):
        launch("tpu", *arguments, "--noinstall")


def test_local_gives_each_gpu_a_shard(launch):
    lines = launch(
        "local", "sweep", "--seed=0,1,2", "--gpus=4,7", "--workdir=a b", "--dry_run"
    ).splitlines()
    for index, gpu in enumerate((4, 7)):
        words = shlex.split(lines[1 + index])
        assert {f"CUDA_VISIBLE_DEVICES={gpu}", f"--shard={index}/2", "--workdir=a b"} < set(words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("slurm --workdir=w", "train or sweep"),
        ("slurm train --workdir=w --clip=x", "--clip"),
        ("slurm train --workdir=w", "sbatch is not on PATH"),
        ("tpu train --tpu=a --zone=z --workdir=w", "gs://"),
        (
            "tpu train --tpu=a --zone=z --workdir=gs://w --dataset=webvision --data_dir=gs://d",
            "disk",
        ),
        ("slurm sweep --workdir=w --dataset=mnist,list:a.txt --data_dir=gs://d", "disk"),
        ("local sweep --workdir=w", "No GPU"),
    ],
)
def test_mistakes_are_caught_before_anything_is_launched(
    launch, stand_in, monkeypatch, arguments, message
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match=message):
        launch(*arguments.split())


@pytest.mark.slow
def test_local_really_runs_a_sweep(python, root, blobs, tmp_path):
    flags = [f"--dataset={blobs()}", "--epochs=2", "--seed=0,1,2", f"--workdir={tmp_path}"]
    assert "±" in python.run(root / "launch/local.py", "sweep", "--cpu_jobs=2", *flags)
    assert json.loads((tmp_path / "result.json").read_text())["finished"] == 3


REAL_SLURM = r"""
set -e
wait_for() {
  until eval "$1"; do ((SECONDS < 500)) || { tail -n 30 */slurm-*; exit 1; }; sleep 0.2; done
}
lines() { cat job/metrics.jsonl 2>/dev/null | wc -l; }
start_again() {
  wait_for '[[ $(squeue -h -j 1 -o %t) == PD ]]'
  # A requeued job is held back for two minutes, and its first credential stays revoked a while.
  sleep 2; scontrol update JobId=1 StartTime=now
}
"$@" train $FLAGS --epochs=150 --checkpoint_seconds=0 --tasks_per_node=2 --workdir=job
wait_for '(($(lines) > 2))'
sbatch --partition=urgent --ntasks=2 --output=/dev/null --wrap=true
start_again
wait_for 'grep -q Resuming job/slurm-1.out'
before=$(lines); wait_for '(($(lines) > before + 2))'
scancel --batch --signal=USR1 1
start_again
wait_for '[[ -z $(squeue -h) ]]'
"$@" sweep $FLAGS --epochs=2 --seed=0,1,2 --jobs=2 --workdir=array
wait_for '[[ -z $(squeue -h) ]]'
"""


@pytest.mark.slow
def test_real_slurm_a_two_task_job_that_is_preempted_and_then_runs_out_of_time_and_an_array(
    python, root, blobs, tmp_path
):
    if not (shutil.which("slurmctld") and os.geteuid() == 0):
        assert not os.environ.get("CI"), "CI must have Slurm."
        pytest.skip("It needs root, and Debian's slurm-wlm, munge and iproute2.")
    prefix = [root / "tests/tools/private-slurm", "bash", "-c", REAL_SLURM, "bash"]
    flags = f"--dataset={blobs()} --hidden=8 --batch_size=14"
    python.run(root / "launch/slurm.py", prefix=prefix, cwd=tmp_path, FLAGS=flags)
    log = (tmp_path / "job/slurm-1.out").read_text()
    assert "on 2 CPU device(s)" in log and log.count("Resuming from step") == 2, log
    lines = (tmp_path / "job/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["epoch"] for line in lines] == list(range(1, 151))
    assert json.loads((tmp_path / "array/result.json").read_text())["finished"] == 3
    assert len(list(tmp_path.glob("array/slurm-*_*.out"))) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        "local sweep --cpu_jobs=1 --workdir=w",
        "slurm sweep --workdir=w",
        "tpu sweep --tpu=pod --zone=z --workdir=gs://b/w",
    ],
)
def test_own_code_is_passed_on_without_being_imported(launch, tmp_path, arguments):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    script = launch(*arguments.split(), "--model=mine:Net,mlp", "--dry_run")
    assert "--model=mine:Net,mlp" in script
    assert ("scp --recurse mine.py pod:" in script) == arguments.startswith("tpu")
    with pytest.raises(InputError, match="no module absent"):
        launch(*arguments.split(), "--loss=absent:loss", "--dry_run")


def test_an_argument_for_no_method_of_the_users_is_refused_before_the_launch(launch):
    with pytest.raises(InputError, match="no --method here takes q"):
        launch("slurm", "sweep", "--workdir=runs", "--method.q=1", "--dry_run")
