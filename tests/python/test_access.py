"""TLS, client certificates and tokens, with certificates from OpenSSL."""

import pickle
import subprocess

import pytest
from harness import Server

import seedbank

SECRET = "0123456789abcdef0123"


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
