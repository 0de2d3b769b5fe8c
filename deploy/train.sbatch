#!/usr/bin/env bash
# From the repository's root: sbatch deploy/train.sbatch RUN CHECKPOINT
# CHECKPOINT is on a file system that all nodes share. If it exists, the job resumes from it.
#SBATCH --job-name=seedbank-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:30:00
#SBATCH --requeue
set -euo pipefail

run=${1:?name the run}
checkpoint=${2:?name the checkpoint file}
host=$(hostname)

# The store may go with the job, since a checkpoint restores its run on an empty server.
start_server() {
  work=$(mktemp -d)
  SEEDBANK_TOKEN=$(openssl rand -hex 32)
  cat >"$work/tokens.toml" <<EOF
[[token]]
name = "job"
secret = "$SEEDBANK_TOKEN"
role = "worker"
runs = ["*"]
EOF
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=seedbank \
    -addext "subjectAltName=DNS:$host" -addext basicConstraints=CA:FALSE \
    -keyout "$work/tls.key" -out "$work/tls.crt" 2>"$work/log" || { cat "$work/log" >&2; exit 1; }
  : >"$work/log"
  # Port 0, since another job may share the node.
  seedbank serve --listen "${SEEDBANK_LISTEN:-0.0.0.0:0}" --data-dir "$work/data" \
    --tokens "$work/tokens.toml" --tls-cert "$work/tls.crt" --tls-key "$work/tls.key" \
    --log-format json 2>"$work/log" &
  server=$!
  trap stop_server EXIT

  local listening='"address":"[^"]*:([0-9]+)"'
  until [[ $(<"$work/log") =~ $listening ]]; do
    kill -0 "$server" 2>/dev/null || exit 1
    sleep 0.1
  done
  export SEEDBANK_ENDPOINT=$host:${BASH_REMATCH[1]} SEEDBANK_TOKEN
  # The other nodes cannot read $work, so the certificate travels as the token does.
  JOB_CERTIFICATE=$(<"$work/tls.crt")
  export JOB_CERTIFICATE
  unset SEEDBANK_CLIENT_CERT SEEDBANK_CLIENT_KEY
}

stop_server() {
  kill "$server" 2>/dev/null || true
  wait "$server" || true
  cat "$work/log" >&2
  rm -rf "$work"
}

# What each task runs its command in.
task() {
  export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_STEP_NUM_TASKS
  [[ -n ${JOB_CERTIFICATE:-} ]] || exec "$@"
  SEEDBANK_CA_CERT=$(mktemp)
  export SEEDBANK_CA_CERT
  trap 'rm -f "$SEEDBANK_CA_CERT"' EXIT
  echo "$JOB_CERTIFICATE" >"$SEEDBANK_CA_CERT"
  "$@"
}

[[ -n ${SEEDBANK_ENDPOINT:-} ]] || start_server

# seedbank reads Slurm's own variables, but torch.distributed needs these two, and the two in task.
export MASTER_ADDR=$host MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
srun --kill-on-bad-exit bash -c "$(declare -f task); task \"\$@\"" task \
  python examples/train.py --name "$run" --checkpoint "$checkpoint"
