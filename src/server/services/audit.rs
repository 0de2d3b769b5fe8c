//! `AuditService`.

use itertools::Itertools;
use tonic::Request;

use super::Service;
use crate::bank::machine::{self, PageRequest, RunTransaction};
use crate::base::error::Result;
use crate::base::limits::{AUDIT_RECORDS, HISTORY_BYTES};
use crate::rng::PathElement::Integer;
use crate::server::calls::Answer;
use crate::wire::pb::audit_service_server::AuditService;
use crate::wire::pb::*;
use crate::wire::step;

#[tonic::async_trait]
impl AuditService for Service {
    async fn record_audit(
        &self,
        request: Request<RecordAuditRequest>,
    ) -> Answer<RecordAuditResponse> {
        let command = |run: &mut RunTransaction, request: RecordAuditRequest| {
            let records = request.records.into_iter().map(TryInto::try_into).try_collect()?;
            run.record_audit(records, request.incomplete, AUDIT_RECORDS)?;
            if !request.steps.is_empty() {
                run.record_steps(request.steps, HISTORY_BYTES)?;
            }
            Ok(RecordAuditResponse::default())
        };
        self.calls.unary(request, command).await
    }

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Answer<ListAuditResponse> {
        self.calls.unary(request, list_audit).await
    }

    async fn list_audit_steps(
        &self,
        request: Request<ListAuditStepsRequest>,
    ) -> Answer<ListAuditStepsResponse> {
        self.calls.unary(request, list_audit_steps).await
    }

    async fn list_steps(&self, request: Request<ListStepsRequest>) -> Answer<ListStepsResponse> {
        self.calls.unary(request, list_steps).await
    }

    async fn get_tensor_names(
        &self,
        request: Request<GetTensorNamesRequest>,
    ) -> Answer<GetTensorNamesResponse> {
        self.calls.unary(request, get_tensor_names).await
    }

    async fn get_history(&self, request: Request<GetHistoryRequest>) -> Answer<GetHistoryResponse> {
        self.calls.unary(request, get_history).await
    }

    async fn open_history(
        &self,
        request: Request<OpenHistoryRequest>,
    ) -> Answer<OpenHistoryResponse> {
        let command = |run: &mut RunTransaction, request: OpenHistoryRequest| {
            run.open_history(request.history, request.branch_at_step)?;
            Ok(OpenHistoryResponse::default())
        };
        self.calls.unary(request, command).await
    }
}

pub fn list_steps(
    run: &mut RunTransaction,
    request: ListStepsRequest,
) -> Result<ListStepsResponse> {
    let page = run.list_steps(request)?;
    Ok(ListStepsResponse { pieces: page.items, next_page_token: page.next_token, incarnation: 0 })
}

pub fn get_tensor_names(
    run: &mut RunTransaction,
    request: GetTensorNamesRequest,
) -> Result<GetTensorNamesResponse> {
    let names = run.tensor_names(request.history, request.list)?;
    Ok(GetTensorNamesResponse { names, incarnation: 0 })
}

pub fn get_history(
    run: &mut RunTransaction,
    request: GetHistoryRequest,
) -> Result<GetHistoryResponse> {
    run.get_history(request.history)
}

pub fn list_audit(
    run: &mut RunTransaction,
    request: ListAuditRequest,
) -> Result<ListAuditResponse> {
    let (size, token) = (request.page_size, request.page_token);
    let from_step = step(request.from_step.as_ref())?;
    let (page, incomplete) =
        run.list_audit(request.history, from_step, PageRequest { size, token })?;
    let records = page.items.into_iter().map(Into::into).collect();
    Ok(ListAuditResponse { records, incomplete, next_page_token: page.next_token, incarnation: 0 })
}

pub fn list_audit_steps(
    run: &mut RunTransaction,
    request: ListAuditStepsRequest,
) -> Result<ListAuditStepsResponse> {
    let (size, token) = (request.page_size, request.page_token);
    let (page, incomplete) = run.list_audit_steps(request.history, &PageRequest { size, token })?;
    let stream = |machine::AuditStream { name, source, sum, records, blank_records, order }| {
        AuditStream { name, source, sum, records, blank_records, order }
    };
    let digest = |(step, digest): (Option<i128>, machine::AuditStep)| AuditStep {
        step: step.map(|it| Integer(it).into()),
        folded: digest.folded_received_at_ms.is_some(),
        streams: digest.streams.into_iter().map(stream).collect(),
    };
    let (steps, next_page_token) = (page.items.into_iter().map(digest).collect(), page.next_token);
    Ok(ListAuditStepsResponse { steps, incomplete, next_page_token, incarnation: 0 })
}
