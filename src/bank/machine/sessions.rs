//! Making a retried change take effect once.
//!
//! A session has a fixed number of lanes, each of which carries one call at a time. The outcome
//! of a lane's last call is stored in the same commit as its effects, and overwritten by the
//! next. So the bookkeeping is bounded without acknowledgements. Sessions are no part of a
//! snapshot: they outlive a restore, which is how a retried restore counts once.

use prost::Message;

use super::RunTransaction;
use super::activity::LAST_USE_LAG_MS;
use super::records::{LastUse, Receipt, Session, SessionCount};
use super::row_key::RowKey;
use crate::base::error::{Error, Result, bail, ensure, error};
use crate::base::limits::{LANES_PER_SESSION, NAMES_WITH_SESSIONS, SESSION_IDLE, SESSIONS_PER_RUN};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallId {
    pub session: u64,
    pub lane: u32,
    pub sequence: u64,
    /// A hash of the request, which tells a retry from another call under the same id.
    pub fingerprint: u64,
}

impl RunTransaction<'_, '_> {
    pub fn open_session(&mut self) -> Result<u64> {
        let open = self.open_sessions()?;
        ensure!(
            open < SESSIONS_PER_RUN,
            LimitExceeded,
            "run {:?} has {SESSIONS_PER_RUN} open sessions, which is the limit",
            self.name
        );
        if open == 0 && self.incarnation()? == 0 {
            ensure!(
                self.txn.count::<SessionCount>(&RowKey::default())? < NAMES_WITH_SESSIONS,
                LimitExceeded,
                "{NAMES_WITH_SESSIONS} run names have open sessions, which is the limit"
            );
        }
        // Random, so that no other server or earlier data directory has issued it.
        let id = self.random_token();
        let session = Session { last_used_ms: self.now_ms, actor: self.actor() };
        self.txn.put(&self.row.number(id), &session);
        self.txn.put(&self.row, &SessionCount { open: open + 1 });
        Ok(id)
    }

    pub fn close_session(&mut self, id: u64) -> Result<()> {
        let row = self.row.number(id);
        if self.txn.delete_under::<Session>(&row)? > 0 {
            self.txn.delete_under::<Receipt>(&row)?;
            match self.open_sessions()? - 1 {
                0 => self.txn.delete::<SessionCount>(&self.row),
                open => self.txn.put(&self.row, &SessionCount { open }),
            }
        }
        Ok(())
    }

    /// Like [`RunTransaction::command`], but a repeat of `id` gets the first outcome and changes nothing.
    ///
    /// Refusals are remembered too. Otherwise a delayed copy could succeed after its caller had
    /// been told that nothing changed. One that asks for a retry is not, or no retry could succeed.
    pub fn command_once<T: Message + Default>(
        &mut self,
        id: CallId,
        incarnation: u64,
        command: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        ensure!(
            id.lane < LANES_PER_SESSION && id.sequence > 0,
            InvalidArgument,
            "a call id needs a lane below {LANES_PER_SESSION} and a sequence of 1 or more"
        );
        let session_row = self.row.number(id.session);
        let Some(last_use) = self.txn.get::<LastUse>(&session_row)? else {
            bail!(
                SessionExpired,
                "session {} has expired, so it is unknown whether an earlier attempt at this call \
                 took effect",
                id.session
            );
        };
        let lane_row = session_row.number(id.lane);
        if let Some(receipt) = self.txn.get::<Receipt>(&lane_row)?
            && id.sequence <= receipt.sequence
        {
            return replay(id, receipt);
        }

        let outcome = self.command(incarnation, command);
        if outcome.as_ref().is_err_and(|cause| cause.kind().is_passing()) {
            return outcome;
        }
        self.txn.put(&lane_row, &receipt(id, &outcome));
        if self.now_ms.abs_diff(last_use.at_ms) > LAST_USE_LAG_MS {
            self.txn.put(&session_row, &Session { last_used_ms: self.now_ms, actor: self.actor() });
        }
        outcome
    }

    /// Closes the sessions of callers that went away without doing so.
    pub(super) fn expire_sessions(&mut self) -> Result<()> {
        for (mut rest, session) in self.txn.scan::<Session>(&self.row)? {
            if session.is_idle(self.now_ms) {
                self.close_session(rest.number()?)?;
            }
        }
        Ok(())
    }

    pub(super) fn open_sessions(&self) -> Result<u64> {
        Ok(self.txn.get::<SessionCount>(&self.row)?.map_or(0, |count| count.open))
    }
}

impl Session {
    pub(super) fn is_idle(&self, now_ms: u64) -> bool {
        now_ms.saturating_sub(self.last_used_ms) > SESSION_IDLE.as_millis() as u64 + LAST_USE_LAG_MS
    }
}

fn receipt(id: CallId, outcome: &Result<impl Message>) -> Receipt {
    let blank =
        Receipt { sequence: id.sequence, fingerprint: id.fingerprint, ..Receipt::default() };
    match outcome {
        Ok(reply) => Receipt { reply: Some(reply.encode_to_vec().into()), ..blank },
        Err(refusal) => Receipt {
            refusal_reason: refusal.kind().reason().to_owned(),
            refusal_message: refusal.to_string(),
            ..blank
        },
    }
}

fn replay<T: Message + Default>(id: CallId, receipt: Receipt) -> Result<T> {
    let CallId { lane, sequence, .. } = id;
    ensure!(
        sequence == receipt.sequence,
        SessionExpired,
        "call {sequence} has expired: lane {lane} has moved on to call {}",
        receipt.sequence
    );
    ensure!(
        id.fingerprint == receipt.fingerprint,
        InvalidArgument,
        "call {sequence} of lane {lane} was already made with a different request"
    );
    match receipt.reply {
        Some(reply) => T::decode(reply).map_err(|cause| error!(Internal, "bad receipt: {cause}")),
        None => Err(Error::from_reason(&receipt.refusal_reason, receipt.refusal_message)),
    }
}
