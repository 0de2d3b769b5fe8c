//! Whether to compact etcd's history. That discards the history of all who use the etcd, and
//! without it the etcd fills up, so where neither is safe the operator has to choose.

use crate::bank::store::etcd::Registry;
use crate::base::error::{ErrorKind, Result, ensure, error};
use crate::server::settings::EtcdSettings;

const LEAVE_IT: &str = "start etcd with --auto-compaction-mode=periodic \
                        --auto-compaction-retention=1m and this server with --etcd-no-compaction";

#[derive(Clone, Copy, PartialEq)]
pub enum Compaction {
    Never,
    WhileAlone,
    Always,
}

impl Compaction {
    /// Fails unless what the settings ask for can be done. This writes nothing to etcd.
    pub async fn choose(settings: &EtcdSettings, registry: &Registry) -> Result<Self> {
        if settings.no_compaction {
            return Ok(Self::Never);
        }
        // No revision is that late, so this asks only for the right.
        ensure!(
            unless_refused(registry.compact(i64::MAX).await)?.is_some(),
            InvalidArgument,
            "this login may not compact etcd's history, so etcd would fill up; grant it the role \
             root, or {LEAVE_IT}"
        );
        let chosen = if settings.compaction { Self::Always } else { Self::WhileAlone };
        chosen.check_harmless(registry).await.map(|()| chosen)
    }

    /// Another user may have come since the last time.
    pub async fn compact(self, registry: &Registry, revision: i64) -> Result<()> {
        if self == Self::Never {
            return Ok(());
        }
        self.check_harmless(registry).await?;
        registry.compact(revision).await
    }

    async fn check_harmless(self, registry: &Registry) -> Result<()> {
        if self == Self::Always {
            return Ok(());
        }
        let doubt = match unless_refused(registry.count_foreign_keys().await)? {
            Some(0) => return Ok(()),
            Some(count) => format!("etcd has keys that are not this cluster's ({count})"),
            None => "this login cannot see whether others use the etcd".to_owned(),
        };
        Err(error!(
            InvalidArgument,
            "{doubt}, and compacting would discard their history too; to do so all the same, give \
             --etcd-compaction, or else {LEAVE_IT}"
        ))
    }
}

/// None if the login lacks the right.
pub fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::Storage => Ok(None),
        outcome => outcome.map(Some),
    }
}
