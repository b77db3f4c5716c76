"""Installs this checkout on every worker of an existing Cloud TPU, and starts a command there.

The command goes on after the connection closes. After a preemption, create the TPU again and
repeat this: the run resumes from its gs:// workdir.
"""

import dataclasses
import pathlib
import re
import shlex
import sys
from typing import Annotated

from launcher import Launcher, LaunchFlags

import robust_clip
from robust_clip._src.errors import InputError
from robust_clip._src.fields import Flag, Text
from robust_clip.cli import runtime

CHECKOUT = pathlib.Path(__file__).resolve().parents[1]
WHEEL = f"robust_clip-{robust_clip.__version__}-py3-none-any.whl"
PYTHON = "robust_clip_env/bin/python"
LOG = "robust_clip.log"
UV = "robust_clip_uv/bin/uv"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(LaunchFlags):
    tpu: Annotated[Text, Flag("The name of the TPU.")]
    zone: Annotated[Text, Flag("Its zone.")]
    project: Annotated[Text | None, Flag("Its project; by default, gcloud's.")] = None
    install: Annotated[bool, Flag("With --noinstall, use what an earlier launch installed.")] = True
    extras: Annotated[
        Text, Flag("The extras to install. An --encoder that runs in PyTorch needs `encoders` too.")
    ] = "tpu,pretrained"


def installing(extras: str) -> list[list[str]]:
    """What each worker runs. The Python of its image may be older than 3.11, so uv brings one."""
    package = f"./{WHEEL}[{extras}]"
    return [
        # Ubuntu 24.04 refuses --user, and lets pip install only into a folder that is named.
        [
            "python3",
            "-m",
            "pip",
            "install",
            "--quiet",
            "--upgrade",
            "--target=robust_clip_uv",
            "uv",
        ],
        [UV, "venv", "--allow-existing", "--python=3.12", "robust_clip_env"],
        [UV, "pip", "install", f"--python={PYTHON}", "--reinstall-package=robust_clip", package],
    ]


def main(arguments: list[str]) -> None:
    launcher = Launcher("tpu", __doc__, Flags, arguments)
    flags = launcher.flags
    if not flags.workdir.startswith("gs://"):
        raise InputError("--workdir must be a gs:// URL: a TPU's own disk is lost with it.")
    if not re.fullmatch(r"[a-z][a-z0-9-]*", flags.tpu):
        raise InputError(f"--tpu={flags.tpu}: a name has lower-case letters, digits and hyphens.")
    place = [f"--zone={flags.zone}"] + ([f"--project={flags.project}"] if flags.project else [])

    def gcloud(verb: str, *rest: str, worker: str = "all") -> list[str]:
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, *rest, *place, f"--worker={worker}"]

    def ssh(command: str, worker: str = "all") -> list[str]:
        return gcloud("ssh", flags.tpu, f"--command={command}", worker=worker)

    if code := launcher.user_code():
        launcher.execute(gcloud("scp", "--recurse", *map(str, code), f"{flags.tpu}:"))
    if flags.install:
        dist = CHECKOUT / "dist"
        build = ["-m", "pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={dist}", str(CHECKOUT)]
        launcher.execute([sys.executable, *build])
        launcher.execute(gcloud("scp", str(dist / WHEEL), f"{flags.tpu}:"))
        launcher.execute(ssh(" && ".join(map(shlex.join, installing(flags.extras)))))
    command = shlex.join([PYTHON, *launcher.arguments, "--distributed"])
    launcher.execute(ssh(f"nohup {command} >> {LOG} 2>&1 < /dev/null &"))
    print(f"# To follow it: {shlex.join(ssh(f'tail -f {LOG}'))}")


if __name__ == "__main__":
    runtime.run(main)
