#!/usr/bin/env bash
# How the fixtures beside this file were made. They stand for what users have stored, so never
# make them again: a new format version gets a folder of its own.
set -euo pipefail
cd "$(dirname "$0")"
[ ! -e data ] || { echo "the fixtures exist" >&2; exit 1; }
export SEEDBANK_RUN=fixture SEEDBANK_LISTEN=127.0.0.1:50071 SEEDBANK_ENDPOINT=127.0.0.1:50071
serve() { seedbank serve --data-dir data & server=$!; sleep 1; }

serve
seedbank seed --all --distinct --value 1234
seedbank seed --all --type xpu --value -1
seedbank node declare cuda=2 --node node0
seedbank reserve --device cuda:1 --node node0 --count 50257 --align 4
seedbank reserve --device cpu --count 1
seedbank reserve --device xpu:0 --node node1 --count 1
seedbank generator create zero --seed 0
seedbank generator create dropout --seed 42
seedbank generator random dropout
seedbank reserve dropout --count 5 --align 4 --key step1/a
seedbank snapshot create early
seedbank snapshot restore --label early --rename-node node1=spare

# A clean stop moves all that into the database. The rest stays in the journal.
kill -TERM "$server" && wait "$server"
serve
seedbank reserve dropout --count 5 --align 4 --key step2/a
seedbank reserve dropout --count 5 --align 4 --key step2/é
seedbank generator retire-keys dropout --prefix step1/
seedbank generator register-state-index dropout
seedbank seed dropout --value 9007199254740993
seedbank generator set-state-index dropout --index 0
seedbank snapshot create stored
seedbank snapshot save snapshot.json --label stored
seedbank state export dropout --file state.json
kill -KILL "$server"
