#!/usr/bin/env bash
# How etcd/ was made: the keys of a cluster of one, left by SIGKILL. Never make it again.
set -euo pipefail
cd "$(dirname "$0")"
[ ! -e etcd/keys.json ] || { echo "the fixture exists" >&2; exit 1; }
work=$(mktemp -d)
export SEEDBANK_RUN=golden SEEDBANK_LISTEN=127.0.0.1:50072 SEEDBANK_ENDPOINT=127.0.0.1:50072
url=http://127.0.0.1:50073
etcd --data-dir "$work" --listen-client-urls $url --advertise-client-urls $url \
  --listen-peer-urls http://127.0.0.1:50074 &
member=$!
seedbank serve --etcd $url &
server=$!
until seedbank health; do sleep 1; done

seedbank snapshot restore snapshot.json
# Enough commits for the log to be swept, so that its first one is no longer number 1.
seedbank bench --generator dropout --reservations 270
seedbank snapshot create s
seedbank reserve dropout --count 5 --key step3/a
seedbank snapshot save etcd/expected.json
kill -KILL "$server"
# The server's lease ends, and takes its own keys with it.
sleep 5
etcdctl --endpoints $url get --prefix / --write-out json >etcd/keys.json
kill "$member"
wait
rm -r "$work"
