//! What the servers of a cluster share beside the runs: who is alive, and who owns what.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use etcd_client::{Client, Compare, CompareOp, GetOptions, KeyValue, PutOptions, Txn, TxnOp};
use prost::Message;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::connection::{Etcd, PATIENCE, revision_of};
use super::keys::{Keys, RunKeys};
use super::log::{self, found, lookups, passing};
use super::run_store::RunStore;
use crate::bank::machine::{Bank, check_room_for_run};
use crate::bank::store::View;
use crate::bank::store::payload::Payload;
use crate::base::entropy;
use crate::base::error::{Result, ensure, error};

const FORMAT_VERSION: &str = "1";
/// With the half second that etcd takes to notice, this is how long a dead owner keeps its runs.
const LEASE_SECONDS: i64 = 3;
/// For the signs of life, which must not outlast the lease.
const BRIEF_PATIENCE: Duration = Duration::from_secs(2);
/// Each round of a claim that fails has lost a race.
const CLAIM_ROUNDS: usize = 6;

pub struct Registry {
    pub etcd: Arc<Etcd>,
    keys: Keys,
}

/// A live server.
#[derive(Clone)]
pub struct Registration {
    pub lease: i64,
    pub address: String,
}

pub enum Claim {
    Won(Box<RunStore>),
    /// With a revision at which that server was alive.
    OwnedBy(Registration, i64),
}

impl Registry {
    /// Fails if the login is wrong, or may not read under the prefix. It writes nothing.
    pub async fn connect(etcd: Etcd, prefix: &str) -> Result<Self> {
        let keys = Keys::new(prefix);
        etcd.read([TxnOp::get(keys.format(), None)]).await?;
        Ok(Self { etcd: Arc::new(etcd), keys })
    }

    /// Records the format of a new cluster, and checks that of an old one. This comes before any
    /// other write.
    pub async fn settle_format(&self) -> Result<()> {
        let format = self.keys.format();
        let txn = Txn::new()
            .when([Compare::version(format.as_str(), CompareOp::Equal, 0)])
            .and_then([TxnOp::put(format.as_str(), FORMAT_VERSION, None)])
            .or_else([TxnOp::get(format.as_str(), None)]);
        let [stored] = found(&self.etcd.transact(txn, PATIENCE).await?);
        let version =
            stored.first().map_or(FORMAT_VERSION.into(), |it| String::from_utf8_lossy(it.value()));
        ensure!(
            version == FORMAT_VERSION,
            Storage,
            "{format} in etcd says format version {version:?}, and this seedbank reads \
             {FORMAT_VERSION}; upgrade seedbank"
        );
        Ok(())
    }

    /// It is drawn by the first server that asks.
    pub async fn store_id(&self) -> Result<u64> {
        let (key, drawn) = (self.keys.store_id(), format!("{:016x}", entropy::next_u64()));
        let txn = Txn::new()
            .when([Compare::version(key.as_str(), CompareOp::Equal, 0)])
            .and_then([TxnOp::put(key.as_str(), drawn.as_str(), None)])
            .or_else([TxnOp::get(key.as_str(), None)]);
        let [stored] = found(&self.etcd.transact(txn, PATIENCE).await?);
        let text = stored.first().map_or(drawn.into(), |it| String::from_utf8_lossy(it.value()));
        u64::from_str_radix(&text, 16).map_err(|_| error!(Storage, "{key} in etcd is damaged"))
    }

    pub async fn register(&self, address: &str) -> Result<Registration> {
        let grant =
            |mut client: Client| async move { client.lease_grant(LEASE_SECONDS, None).await };
        let lease = self.etcd.request(BRIEF_PATIENCE, grant).await?.id();
        let registration = Registration { lease, address: address.to_owned() };
        let txn = Txn::new().and_then([registration.put(&self.keys.server(lease))]);
        self.etcd.transact(txn, BRIEF_PATIENCE).await.map(|_| registration)
    }

    pub async fn renew(&self, lease: i64) -> Result<()> {
        let renew = |mut client: Client| async move { client.lease_keep_alive(lease).await };
        self.etcd.request(BRIEF_PATIENCE, renew).await.map(drop)
    }

    /// Frees the server's runs at once.
    pub async fn revoke(&self, lease: i64) -> Result<()> {
        let revoke = |mut client: Client| async move { client.lease_revoke(lease).await };
        self.etcd.request(BRIEF_PATIENCE, revoke).await.map(drop)
    }

    /// The live servers as of a revision. It takes a quorum to answer, and the right and the room to
    /// write: etcd checks both for a put, even in the branch that it does not take.
    pub async fn servers(&self) -> Result<(Vec<Registration>, i64)> {
        let txn = Txn::new()
            .when([Compare::version(self.keys.format(), CompareOp::Less, 0)])
            .and_then([TxnOp::put(self.keys.format(), FORMAT_VERSION, None)])
            .or_else([all_under(self.keys.servers())]);
        let reply = self.etcd.transact(txn, BRIEF_PATIENCE).await?;
        let [servers] = found(&reply);
        Ok((servers.iter().map(Registration::from).collect(), revision_of(&reply)))
    }

    /// Finds the run's owner, after giving it one if it has none.
    pub async fn claim(&self, run: &str, me: &Registration) -> Result<Claim> {
        let keys = self.keys.run(run);
        for _ in 0..CLAIM_ROUNDS {
            let asked = [TxnOp::get(keys.owner.as_str(), None), all_under(self.keys.servers())];
            let reply = self.etcd.read(asked).await.map_err(passing)?;
            let [owner, servers] = found(&reply);
            let (owner, last_written) = match owner.first() {
                Some(owner) if owner.lease() != me.lease => {
                    return Ok(Claim::OwnedBy(owner.into(), revision_of(&reply)));
                }
                // Written again, so that nothing an earlier store of ours sent can land any more.
                Some(owner) => (me.clone(), owner.mod_revision()),
                None => {
                    self.check_room(&keys).await?;
                    (choose(run, &servers).unwrap_or_else(|| me.clone()), 0)
                }
            };
            let is_unchanged =
                Compare::mod_revision(keys.owner.as_str(), CompareOp::Equal, last_written);
            let txn = Txn::new().when([is_unchanged]).and_then([owner.put(&keys.owner)]);
            let reply = self.etcd.transact(txn, PATIENCE).await.map_err(passing)?;
            if reply.succeeded() && owner.lease == me.lease {
                let store = RunStore::open(self.etcd.clone(), keys, revision_of(&reply)).await?;
                return Ok(Claim::Won(store.into()));
            }
        }
        Err(error!(Unavailable, "run {run:?} is changing owners"))
    }

    /// A run's records, whoever owns it.
    pub async fn fetch(&self, run: &str) -> Result<View> {
        Ok(Box::new(log::load(&self.etcd, &self.keys.run(run), false).await?.records))
    }

    pub async fn catalog(&self) -> Result<View> {
        let asked = [self.keys.deleted(), self.keys.catalog()].map(all_under);
        let entries = found::<2>(&self.etcd.read(asked).await?).into_iter().flatten();
        let mut records = BTreeMap::<Bytes, Bytes>::new();
        for entry in entries {
            let key = String::from_utf8_lossy(entry.key());
            let payload = Payload::decode(entry.value())
                .map_err(|_| error!(Storage, "{key} in etcd is damaged"))?;
            records.extend(payload.into_changes().filter_map(|(key, value)| Some((key, value?))));
        }
        Ok(Box::new(records))
    }

    /// Counting our own, and not all that is under the prefix, since others may be there too.
    pub async fn count_foreign_keys(&self) -> Result<i64> {
        let count = GetOptions::new().with_count_only();
        let mut asked = vec![
            TxnOp::get("", Some(count.clone().with_all_keys())),
            TxnOp::get(self.keys.format(), Some(count.clone())),
            TxnOp::get(self.keys.store_id(), Some(count.clone())),
        ];
        asked.extend(
            self.keys.families().map(|it| TxnOp::get(it, Some(count.clone().with_prefix()))),
        );
        let counted = lookups::<9>(&self.etcd.read(asked).await?);
        let [all, ours @ ..] = counted.map(|it| it.map_or(0, |it| it.count()));
        Ok(all - ours.iter().sum::<i64>())
    }

    /// Discards the history of all of etcd's keys before `revision`.
    pub async fn compact(&self, revision: i64) -> Result<()> {
        let compact = |mut client: Client| async move {
            match client.compact(revision, None).await {
                // Someone else has got further, or etcd has not got so far.
                Err(etcd_client::Error::GRpcStatus(it)) if it.code() == tonic::Code::OutOfRange => {
                    Ok(())
                }
                outcome => outcome.map(drop),
            }
        };
        self.etcd.request(PATIENCE, compact).await
    }

    /// The bytes that count against etcd's quota.
    pub async fn size(&self) -> Result<i64> {
        let status = |mut client: Client| async move { client.status().await };
        Ok(self.etcd.request(Duration::ZERO, status).await?.db_size())
    }

    /// The names under which something has expired, or that have a log and nothing to list.
    pub async fn remains(&self) -> Result<Vec<String>> {
        let prefixes = [self.keys.heads(), self.keys.catalog(), self.keys.deleted()];
        let keys_only = GetOptions::new().with_prefix().with_keys_only();
        let asked = prefixes.each_ref().map(|it| TxnOp::get(it.as_str(), Some(keys_only.clone())));
        let [heads, live, deleted] = found(&self.etcd.read(asked).await?);
        let name = |entry: &KeyValue, prefix: &str| {
            String::from_utf8_lossy(&entry.key()[prefix.len()..]).into_owned()
        };
        let mut listed: HashSet<_> = live.iter().map(|it| name(it, &prefixes[1])).collect();
        listed.extend(deleted.iter().map(|it| name(it, &prefixes[2])));
        let logged = heads.iter().map(|it| name(it, &prefixes[0]));
        let catalog = self.catalog().await?;
        let expired = Bank::new(&*catalog, SystemTime::now(), &mut || 0).names_with_expired()?;
        Ok(logged.filter(|it| !listed.contains(it)).chain(expired).collect())
    }

    /// No transaction can hold a count, so runs that are claimed before others are created may pass
    /// the limit.
    async fn check_room(&self, keys: &RunKeys) -> Result<()> {
        let count = GetOptions::new().with_prefix().with_count_only();
        let txn = Txn::new()
            .when([Compare::version(keys.head.as_str(), CompareOp::Equal, 0)])
            .and_then([TxnOp::get(self.keys.catalog(), Some(count))]);
        let [counted] = lookups(&self.etcd.transact(txn, PATIENCE).await.map_err(passing)?);
        check_room_for_run(counted.map_or(0, |it| it.count() as usize))
    }
}

impl Registration {
    /// The key goes when the server's lease does.
    fn put(&self, key: &str) -> TxnOp {
        TxnOp::put(key, self.address.as_str(), Some(PutOptions::new().with_lease(self.lease)))
    }
}

impl From<&KeyValue> for Registration {
    fn from(entry: &KeyValue) -> Self {
        Self { lease: entry.lease(), address: String::from_utf8_lossy(entry.value()).into_owned() }
    }
}

/// By rendezvous hashing, so that runs spread evenly even if every client asks the same server.
fn choose(run: &str, servers: &[KeyValue]) -> Option<Registration> {
    let rank = |server: &&KeyValue| xxh3_64_with_seed(run.as_bytes(), xxh3_64(server.value()));
    servers.iter().max_by_key(rank).map(Into::into)
}

fn all_under(prefix: String) -> TxnOp {
    TxnOp::get(prefix, Some(GetOptions::new().with_prefix()))
}
