"""Holds the files of this folder against a real seedbank. `.ci/deploy` runs it.

Usage: check.py BINARY
"""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

DEPLOY = Path(__file__).resolve().parent
SECRET = os.urandom(16).hex()
ENV = {name: value for name, value in os.environ.items() if not name.startswith("SEEDBANK_")}
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"
VARIABLE = r"\bSEEDBANK_[A-Z_]+"
# Every flag is taken for one of `seedbank serve`, unless its line runs one of these.
OTHER_PROGRAMS = r"\b(apt-get|cargo|COPY|docker|kubectl|python|SBATCH|srun|systemctl|useradd) "
STAND_INS = {
    "hostname": "echo localhost",
    "srun": 'shift; for i in 0 1; do SLURM_PROCID=$i SLURM_STEP_NUM_TASKS=2 "$@" || exit; done',
    "python": "seedbank run list >&2 && "
    'echo "$RANK/$WORLD_SIZE $SEEDBANK_ENDPOINT${SEEDBANK_CA_CERT:+ TLS}"',
}


def require(holds: object, problem: str) -> None:
    if not holds:
        sys.exit(problem)


def attempt(*command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    env = ENV | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)


def run(*command: str | Path, **variables: str) -> str:
    done = attempt(*command, **variables)
    require(done.returncode == 0, f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def serve_command(binary: Path, work: Path, tokens: Path) -> list[str | Path]:
    """The example settings, moved to free ports and a scratch folder."""
    return [
        *(binary, "serve", "--config", DEPLOY / "seedbank.toml"),
        *("--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"),
        *("--data-dir", work / "data", "--tokens", tokens),
    ]


def reload_command(pid: int) -> list[str]:
    [line] = re.findall(
        r"^ExecReload=(.*)", (DEPLOY / "seedbank.service").read_text(), re.MULTILINE
    )
    return ["env", f"MAINPID={pid}", *shlex.split(line)]


@contextlib.contextmanager
def server(binary: Path, work: Path) -> Iterator[dict[str, str]]:
    """Starts, reloads and stops one as systemd would, and yields its `listening` line."""
    tokens = (DEPLOY / "tokens.example.toml").read_text()
    tokens = re.sub('""', lambda _: f'"{os.urandom(16).hex()}"', tokens)
    (work / "tokens.toml").write_text(tokens)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(work / "notify"))
        systemd.settimeout(30)
        command = serve_command(binary, work, work / "tokens.toml")
        env = ENV | {"NOTIFY_SOCKET": str(work / "notify")}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                line = ""
                for line in process.stderr:
                    if '"listening"' in line:
                        break
                require('"listening"' in line, f"the example settings do not start: {line}")
                require(b"READY=1" in systemd.recv(256), "the server did not say READY=1")
                # The other checks use this secret, which only the reload brings in.
                tokens = re.sub(r'(?<=secret = ")\w+', SECRET, tokens, count=1)
                (work / "tokens.toml").write_text(tokens)
                run(*reload_command(process.pid))
                outcome = process.stderr.readline()
                require('"reloaded' in outcome, f"the server did not reload: {outcome}")
                yield json.loads(line)
                process.terminate()
                require(b"STOPPING=1" in systemd.recv(256), "the server did not say STOPPING=1")
                require(process.wait(30) == 0, "the server did not stop cleanly")
            finally:
                process.kill()


def check_example_tokens(binary: Path, work: Path) -> None:
    done = attempt(*serve_command(binary, work, DEPLOY / "tokens.example.toml"))
    is_refused = done.returncode == 2 and "a secret is" in done.stderr
    require(is_refused, f"expected a refusal of the example's secrets, not: {done.stderr}")


def check_names(binary: Path, metrics: str) -> None:
    usage = run(binary, "serve", "--help")
    flags = set(re.findall(rf"^ {{2,6}}(?:-\w, )?({FLAG})", usage, re.MULTILINE))
    series = set(re.findall(r"^\w+", metrics, re.MULTILINE))
    protos = "".join(path.read_text() for path in DEPLOY.parent.glob("proto/**/*.proto"))
    methods = {*re.findall(r"\brpc (\w+)", protos), "Check", "Watch"}
    labels = {*re.findall(r'(\w+)="', metrics), "job", "instance"}

    problems = []
    for name in run("git", "-C", DEPLOY, "ls-files", "-co", "--exclude-standard").splitlines():
        if name == "check.py":
            continue
        for number, line in enumerate((DEPLOY / name).read_text().splitlines(), 1):
            line = line.replace('\\"', '"')
            uses = [
                ("variable", re.findall(VARIABLE, line), set(re.findall(VARIABLE, usage))),
                ("metric", re.findall(r"\b(?:seedbank|process)_\w+", line), series),
            ]
            if not re.search(OTHER_PROGRAMS, line):
                uses.append(("flag", re.findall(FLAG, line), flags))
            if name == "seedbank.toml":
                keys = re.findall(r"^#?([\w-]+) =", line)
                uses.append(("key", keys, {flag.removeprefix("--") for flag in flags}))
            if name.startswith("monitoring/"):
                chosen = "|".join(re.findall(r'\bmethod[=!]~?"([^"]*)"', line))
                uses.append(("method", re.findall(r"\w+", chosen), methods))
                uses.append(("label", re.findall(r'(\w+)(?:=|!=|=~|!~)"', line), labels))
            for kind, used, known in uses:
                unknown = (it for it in used if it not in known)
                problems += [f"deploy/{name}:{number}: there is no {kind} {it}" for it in unknown]
    require(not problems, "\n".join(problems))


def check_dashboard(work: Path) -> None:
    """promtool reads no dashboards, so it gets their queries as rules."""
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"query{index}", "expr": query.replace("$__rate_interval", "5m")}
        for index, query in enumerate(queries)
    ]
    (work / "rules.json").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    run("promtool", "check", "rules", work / "rules.json")


def check_slurm(binary: Path, work: Path, existing: str) -> None:
    programs = work / "bin"
    programs.mkdir()
    (programs / "seedbank").symlink_to(binary)
    for name, script in STAND_INS.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    job = ("bash", str(DEPLOY / "train.sbatch"), "exp42", "model.pt")
    node = {"PATH": f"{programs}:{ENV['PATH']}", "SLURM_JOB_ID": "1"}

    said = run(*job, **node, SEEDBANK_LISTEN="127.0.0.1:0")
    is_as_expected = re.fullmatch(r"0/2 (\S+ TLS)\n1/2 \1\n", said)
    require(is_as_expected, f"with its own server, the job said {said}")
    said = run(*job, **node, SEEDBANK_ENDPOINT=existing, SEEDBANK_TOKEN=SECRET)
    require(said == f"0/2 {existing}\n1/2 {existing}\n", f"with ours, the job said {said}")


def main() -> None:
    binary = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        check_example_tokens(binary, work)
        check_dashboard(work)
        with server(binary, work) as listening:
            # This comes first, since the metrics of calls appear only once there has been one.
            check_slurm(binary, work, listening["address"])
            url = f"http://{listening['metrics_address']}/metrics"
            with build_opener(ProxyHandler({})).open(url, timeout=30) as page:
                check_names(binary, page.read().decode())


if __name__ == "__main__":
    main()
