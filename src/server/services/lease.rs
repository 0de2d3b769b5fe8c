//! `LeaseService`.

use std::time::Duration;

use tokio::time::timeout;
use tonic::{Request, Response};

use super::Service;
use crate::bank::machine::{Offer, RunTransaction};
use crate::base::error::Result;
use crate::base::limits::LEASE_TERM;
use crate::server::calls::{Answer, Call};
use crate::server::committer::{Committer, Pace, stopping};
use crate::wire::pb::lease_service_server::LeaseService;
use crate::wire::pb::*;
use crate::wire::{generator_id, required};

const TERM_MS: u32 = LEASE_TERM.as_millis() as u32;

#[tonic::async_trait]
impl LeaseService for Service {
    async fn acquire_lease(
        &self,
        request: Request<AcquireLeaseRequest>,
    ) -> Answer<AcquireLeaseResponse> {
        let (call, request) = self.calls.accept(request);
        let committer = call.committer(&request.run).await?;
        if let Some(end) = request.previous {
            let (run, incarnation) = (request.run.clone(), request.incarnation);
            let request = ReleaseLeaseRequest { run, incarnation, end: Some(end) };
            release(&call, &committer, request).await?;
        }
        committer.recalls().give_way(&request.run).await;
        Ok(Response::new(call.command_at(&committer, Pace::Quick, request, lend).await?))
    }

    async fn renew_lease(&self, request: Request<RenewLeaseRequest>) -> Answer<RenewLeaseResponse> {
        let (call, request) = self.calls.accept(request);
        let committer = call.committer(&request.run).await?;
        let news = committer.recalls().news(&request.run, request.lease);
        let wait = LEASE_TERM.min(Duration::from_millis(request.wait_ms.into()));
        let mut reply = call.command_at(&committer, Pace::Quick, request, renew).await?;
        if !reply.recalled && !wait.is_zero() {
            tokio::select! {
                _ = timeout(wait, news.recalled.cancelled()) => {}
                () = self.stopping.cancelled() => return Err(stopping().into()),
            }
        }
        if news.recalled.is_cancelled() {
            reply = RenewLeaseResponse { recalled: true, mark: 0, term_ms: 0, ..reply };
        }
        Ok(Response::new(reply))
    }

    async fn release_lease(
        &self,
        request: Request<ReleaseLeaseRequest>,
    ) -> Answer<ReleaseLeaseResponse> {
        let (call, request) = self.calls.accept(request);
        let committer = call.committer(&request.run).await?;
        Ok(Response::new(release(&call, &committer, request).await?))
    }
}

fn lend(run: &mut RunTransaction, request: AcquireLeaseRequest) -> Result<AcquireLeaseResponse> {
    let LeaseEnd { lease: previous, offset: left_at } = request.previous.unwrap_or_default();
    let (id, skipped) = (generator_id(request.generator)?, run.skipped(previous, left_at)?);
    let blank = AcquireLeaseResponse { skipped, ..Default::default() };
    Ok(match run.lend(&id, request.lease, request.count, left_at)? {
        Offer::Granted(block) => {
            AcquireLeaseResponse { block: Some(block.into()), term_ms: TERM_MS, ..blank }
        }
        Offer::Declined { retry_after } => {
            AcquireLeaseResponse { retry_after_ms: retry_after.as_millis() as u32, ..blank }
        }
    })
}

fn renew(run: &mut RunTransaction, request: RenewLeaseRequest) -> Result<RenewLeaseResponse> {
    Ok(match run.move_mark(request.lease, request.mark)? {
        Some(mark) => RenewLeaseResponse { mark, term_ms: TERM_MS, ..Default::default() },
        None => RenewLeaseResponse { recalled: true, ..Default::default() },
    })
}

async fn release(
    call: &Call,
    committer: &Committer,
    request: ReleaseLeaseRequest,
) -> Result<ReleaseLeaseResponse> {
    let LeaseEnd { lease, offset } = required(request.end, "lease's end")?;
    let news = committer.recalls().news(&request.run, lease);
    let was_recalled = news.recalled.is_cancelled();
    let command = move |run: &mut RunTransaction, _| {
        run.release(lease, offset, was_recalled)?;
        Ok(ReleaseLeaseResponse { skipped: run.skipped(lease, offset)?, ..Default::default() })
    };
    let reply = call.command_at(committer, Pace::Quick, request, command).await?;
    // If the holder hangs up before this, its retry says so.
    news.ended.cancel();
    Ok(reply)
}
