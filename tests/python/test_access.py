"""Other users of the host, and TLS, client certificates and tokens, with OpenSSL's certificates."""

import os
import pickle
import shutil
import subprocess
import tempfile

import pytest
from harness import BINARY, Server, in_child, need

import seedbank

SECRET = "0123456789abcdef0123"
STRANGER = 12345


@pytest.fixture
def secured(tmp_path):
    def certify(name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command, *options], cwd=tmp_path, check=True, capture_output=True)

    certify("ca")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    certify("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    certify("worker", *signed)
    entry = f"[[token]]\nname='job'\nsecret='{SECRET}'\nrole='worker'\nruns=['job']"
    (tmp_path / "tokens.toml").write_text(entry)
    flags = "--tls-cert server.pem --tls-key server.key --tls-client-ca ca.pem --tokens tokens.toml"
    server = Server(tmp_path, *flags.split())
    yield server
    server.kill()


def files(folder):
    names = {"ca_cert": "ca.pem", "client_cert": "worker.pem", "client_key": "worker.key"}
    return {argument: folder / name for argument, name in names.items()}


def test_a_worker_checkpoints_and_restores_its_own_run_and_no_more(secured):
    connection = {"endpoint": secured.endpoint, **files(secured.folder)}
    with seedbank.join("job", 1, token=SECRET, **connection) as run:
        noise = run.set_random_seed_generator("noise", 7)
        checkpoint = run.checkpoint("c")
        noise.reserve(8)
        run.restore(checkpoint)
        with pickle.loads(pickle.dumps(run)) as copy:
            assert copy.get_random_seed_generator("noise").reserve(4).offset == 0
        with pytest.raises(seedbank.AccessError, match="needs the role operator"):
            noise.delete()
        assert SECRET not in repr(vars(run))

    with pytest.raises(seedbank.AccessError, match="not for run"):
        seedbank.join("other", token=SECRET, **connection)
    with pytest.raises(PermissionError) as refusal:
        seedbank.join("job", **connection)
    assert refusal.value.reason == "UNAUTHENTICATED"
    with pytest.raises(seedbank.UnavailableError):
        seedbank.join("job", token=SECRET, endpoint=secured.endpoint)


def test_credentials_come_from_the_environment_and_stay_out_of_a_pickle(secured, monkeypatch):
    for name, value in {
        "token": SECRET,
        "endpoint": secured.endpoint,
        **files(secured.folder),
    }.items():
        monkeypatch.setenv(f"SEEDBANK_{name.upper()}", str(value))
    with seedbank.join("job", 1) as run:
        assert run.root_seed == 1
        assert SECRET.encode() not in pickle.dumps(run)


def test_a_token_goes_to_another_host_without_tls_only_when_that_is_allowed(secured):
    secured.kill()
    secured.flags = ["--tokens", "tokens.toml"]
    secured.start()
    # The resolver takes this for 127.0.0.1, and the client for some host's name.
    connection = {"endpoint": secured.endpoint.replace("127.0.0.1", "127.1"), "token": SECRET}
    with pytest.raises(seedbank.InvalidArgumentError, match="would reach 127.1 as plain text"):
        seedbank.join("job", 1, **connection)
    with seedbank.join("job", 1, allow_plaintext=True, **connection) as run:
        assert in_child(run.list_snapshots).result() == []


@pytest.fixture
def grpcurl():
    """Calls a method as a user, which takes root. Others may not be able to reach the original."""
    need("grpcurl", root=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        program = shutil.copy(shutil.which("grpcurl"), folder)

        def call(user, endpoint, method):
            command = [program, "-plaintext", "-d", "{}", endpoint, method]
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            return subprocess.run(command, user=user, cwd=folder, check=False, **output).stdout

        yield call


@pytest.mark.parametrize("kind", ["a job's own", "seedbank serve"])
def test_a_server_without_tokens_is_for_its_own_user_alone(kind, tmp_path, request, grpcurl):
    if kind == "a job's own":
        run, folder = seedbank.join(seed=4321, data_dir=tmp_path), tmp_path / "_seedbank"
    else:
        endpoint = request.getfixturevalue("server").endpoint
        run, folder = seedbank.join(seed=4321, endpoint=endpoint), tmp_path / "data"
    for method in ("GetRun", "DeleteRun"):
        said = grpcurl(STRANGER, run.endpoint, f"seedbank.v1.RunService/{method}")
        assert "PermissionDenied" in said and f"the caller is uid {STRANGER}" in said
    assert '"SERVING"' in grpcurl(STRANGER, run.endpoint, "grpc.health.v1.Health/Check")
    assert '"4321"' in grpcurl(os.geteuid(), run.endpoint, "seedbank.v1.RunService/GetRun")
    assert folder.stat().st_mode & 0o777 == 0o700
    run.close()


@pytest.mark.parametrize("mapping", [[], ["--map-user=65534"]])
def test_the_overflow_uid_does_not_make_every_user_the_owner(mapping, tmp_path, request, grpcurl):
    need("unshare", "nsenter")
    server = Server(tmp_path, under=["unshare", "--user", *mapping])
    request.addfinalizer(server.kill)
    said = grpcurl(STRANGER, server.endpoint, "seedbank.v1.RunService/ListRuns")
    assert "only for the user who started it" in said
    inside = ["nsenter", "--user", "--preserve-credentials", f"--target={server.process.pid}"]
    subprocess.run([*inside, BINARY, "run", "list", "--endpoint", server.endpoint], check=True)


def test_allow_unauthenticated_lets_other_users_in(tmp_path, request, grpcurl):
    server = Server(tmp_path, "--allow-unauthenticated")
    request.addfinalizer(server.kill)
    seedbank.join(seed=4321, endpoint=server.endpoint).close()
    assert '"4321"' in grpcurl(STRANGER, server.endpoint, "seedbank.v1.RunService/GetRun")
